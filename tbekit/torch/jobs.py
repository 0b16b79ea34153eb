"""What an operator asks of a kernel, and the call that does it."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tbekit.config import current_config
from tbekit.runtime.forms import Form, merged
from tbekit.runtime.frameworks.torch_tensors import OperatorTensors, name_of
from tbekit.runtime.prepared import Operand, Result, bind, call_of

Axes = tuple[int, ...]
Shape = tuple[int, ...]
_FRAMEWORK = OperatorTensors()


class Span(enum.Enum):
    """The axes that an input runs along."""

    WHOLE = enum.auto()
    KEPT = enum.auto()
    REDUCED = enum.auto()


class Job(NamedTuple):
    """Inputs and outputs go by the names of the entry point's parameters."""

    kernel: str
    shape: Shape
    axes: Axes
    inputs: Mapping[str, Span]  # for the tensors that are given, in their order
    outputs: Mapping[str, tuple[Shape, torch.dtype]]  # in the kernel's order
    axes_name: str | None = "axes"
    attributes: Mapping[str, Any] = {}
    reduces: bool = False  # it has one input, and each output has a value for each row
    cast_first: torch.dtype | None = None
    cast_last: torch.dtype | None = None


def results_of(job: Job) -> list[tuple[Shape, torch.dtype]]:
    return [(shape, job.cast_last or dtype) for shape, dtype in job.outputs.values()]


def prepare(job: Job, tensors: Sequence[Tensor]) -> Callable[..., Any]:
    """A function of tensors that have the shapes, strides, dtypes and device of these."""
    x = tensors[0]
    if job.cast_first not in (None, x.dtype):
        source = job.cast_first
        cast = prepare(job, [x.to(source), *tensors[1:]])
        return lambda x, *others: cast(x.to(source), *others)
    if job.cast_last:
        wide, dtype = prepare(job._replace(cast_last=None), tensors), job.cast_last
        return lambda *tensors: wide(*tensors).to(dtype)
    if order := _order_in_memory(job, x):
        return _in_order(job, x, order)
    return _call(job, tensors)


def _order_in_memory(job: Job, x: Tensor) -> Axes | None:
    """The permutation that makes `x` contiguous, where it spares a reduction the copy."""
    is_flat_index = job.axes_name == "dimension" and len(job.axes) > 1
    if not job.reduces or is_flat_index or current_config().batch_invariant:
        return None
    return _FRAMEWORK.memory_order(x)


def _in_order(job: Job, x: Tensor, order: Axes) -> Callable[..., Any]:
    view = x.permute(order)
    moved = job._replace(shape=tuple(view.shape), axes=tuple(map(order.index, job.axes)))
    kept = [axis for axis in order if axis not in job.axes and x.shape[axis] != 1]
    call = _call(moved, [view])
    if kept == sorted(kept):
        return lambda x: call(x.permute(order))
    sizes, back = [x.shape[axis] for axis in kept], [kept.index(axis) for axis in sorted(kept)]

    def restored(y: Tensor) -> Tensor:
        result = torch.empty_like(y)
        source = y.view(sizes).permute(back)
        result.view(source.shape).copy_(source)
        return result

    if len(job.outputs) > 1:
        return lambda x: tuple(map(restored, call(x.permute(order))))
    return lambda x: restored(call(x.permute(order)))


def _call(job: Job, tensors: Sequence[Tensor]) -> Callable[..., Any]:
    form = merged(job.shape, job.axes, tensors[0].element_size())
    arguments = dict(job.attributes)
    for (name, span), tensor in zip(job.inputs.items(), tensors, strict=True):
        arguments[name] = Operand(tuple(tensor.shape), name_of(tensor.dtype), _along(span, form))
    for name, (shape, dtype) in job.outputs.items():
        arguments[name] = Result(tuple(shape), name_of(dtype))
    if job.axes_name:
        arguments[job.axes_name] = form.axes[0] if job.axes_name == "dimension" else form.axes
    binding = bind(job.kernel, str(tensors[0].device), **arguments)
    copies = len(tensors) > 1 or not tensors[0].is_contiguous()
    return call_of(binding, _FRAMEWORK, Tensor, copies)


def _along(span: Span, form: Form) -> Form:
    if span is Span.WHOLE:
        return form
    sizes, shape = (
        tuple(n if (axis in form.axes) == (span is Span.REDUCED) else 1 for axis, n in enumerate(s))
        for s in (form.sizes, form.shape)
    )
    return Form(sizes, shape)
