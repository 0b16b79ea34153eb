"""PyTorch's rules for each function's dims and dtypes. Each function here states a Job.

They read only shapes, dtypes and devices, so they serve fake tensors too.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from tbekit.descriptors import dtypes
from tbekit.descriptors.attributes import parse_axis, parse_order, parse_real
from tbekit.descriptors.shapes import reduced_shape
from tbekit.errors import TbeError
from tbekit.runtime.prepared import entry_of
from tbekit.torch.jobs import Axes, Job, Shape, Span

_FLOATS = tuple(getattr(torch, name) for name in dtypes.FLOATS)
_ALL = tuple(getattr(torch, name) for name in dtypes.ALL)
_HALVES = (torch.float16, torch.bfloat16)


def axes_of(shape: Sequence[int], dim: Any) -> Axes:
    """None and an empty list mean all. A scalar takes 0 and -1, and has no axes all the same."""
    given = dim if isinstance(dim, list | tuple) else [] if dim is None else [dim]
    known = tuple(shape) or (1,)
    # Under torch.compile a dim may be symbolic, and operator.index settles it.
    axes = sorted([operator.index(parse_axis(each, known, "dim")) for each in given])
    if len(set(axes)) < len(axes):
        raise TbeError(f"dim {dim} names a dimension twice; give each once")
    return tuple(axes if axes and len(shape) else range(len(shape)))


def is_widening(source: torch.dtype, dtype: torch.dtype) -> bool:
    """Whether a float type holds every value of another, so that a kernel needs no cast first."""
    return source == dtype or (source in _FLOATS and dtype.itemsize > source.itemsize)


def _require(dtype: Any, allowed: Sequence[torch.dtype], what: str = "the input's dtype") -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in allowed:
        names = ", ".join([str(each) for each in allowed])
        raise TbeError(f"{what} {dtype} is not supported; use one of {names}")


def _require_one(dim: Any) -> None:
    if dim is None or isinstance(dim, list | tuple):
        raise TbeError(f"dim {dim} is not a dimension; give one integer")


def _require_elements(job: Job) -> Job:
    for axis in job.axes:
        if guard_or_false(job.shape[axis] == 0):  # a size that the data decides is checked later
            raise TbeError(f"dim {axis} of shape {job.shape} is empty, so it has no such value")
    return job


def _job(kernel: str, x: Tensor, axes: Axes, shape: Shape, dtype: Any, **more: Any) -> Job:
    _require(x.dtype, _ALL)
    _, source, result, axes_name = entry_of(kernel)
    inputs, outputs = {source: Span.WHOLE}, {result: (shape, dtype)}
    return Job(kernel, tuple(x.shape), axes, inputs, outputs, axes_name, **more)


def _reduction(kernel: str, x: Tensor, axes: Axes, keepdim: Any, dtype: Any, **more: Any) -> Job:
    if not isinstance(keepdim, bool):
        raise TbeError(f"keepdim {keepdim!r} is not a flag; use True or False")
    shape = reduced_shape(x.shape, axes, keepdim)
    return _job(kernel, x, axes, shape, dtype, reduces=True, **more)


def _float_result(x: Tensor, dtype: Any) -> tuple[torch.dtype, torch.dtype | None]:
    """The result's type, and the one that the input is converted to first."""
    if dtype is None:
        _require(x.dtype, _FLOATS)
        return x.dtype, None
    _require(dtype, _FLOATS, "dtype")
    return dtype, None if is_widening(x.dtype, dtype) else dtype


def accumulation(kernel: str, x: Tensor, dim: Any, keepdim: Any, dtype: Any) -> Job:
    """A sum or a product."""
    axes = axes_of(x.shape, dim)
    if dtype is not None:
        _require(dtype, _ALL, "dtype")
    if (dtype or x.dtype).is_floating_point:
        result, first = _float_result(x, dtype)
        return _reduction(kernel, x, axes, keepdim, result, cast_first=first)
    first = dtype if x.is_floating_point() or dtype == torch.bool else None
    if kernel == "reduce_prod_d" and (first or x.dtype) == torch.bool:
        kernel = "reduce_all_d"
    # PyTorch's integers wrap. Of a kernel's, only int64 does.
    last = None if dtype == torch.int64 else dtype
    return _reduction(kernel, x, axes, keepdim, torch.int64, cast_first=first, cast_last=last)


def mean(x: Tensor, dim: Any, keepdim: Any, dtype: Any) -> Job:
    result, first = _float_result(x, dtype)
    return _reduction("reduce_mean_d", x, axes_of(x.shape, dim), keepdim, result, cast_first=first)


def extreme(kernel: str, x: Tensor, dim: Any = None, keepdim: Any = False) -> Job:
    return _require_elements(_reduction(kernel, x, axes_of(x.shape, dim), keepdim, x.dtype))


def extreme_and_index(kernel: str, x: Tensor, dim: Any, keepdim: Any) -> Job:
    _require_one(dim)
    job = extreme(kernel, x, dim, keepdim)
    shape, dtype = job.outputs["y"]
    outputs = {"index": (shape, torch.int64), "value": (shape, dtype)}
    return job._replace(outputs=outputs, axes_name="dimension")


def index(kernel: str, x: Tensor, dim: Any, keepdim: Any) -> Job:
    _require(x.dtype, [dtype for dtype in _ALL if dtype != torch.bool])
    if dim is not None:
        _require_one(dim)
    return _require_elements(_reduction(kernel, x, axes_of(x.shape, dim), keepdim, torch.int64))


def truth(kernel: str, x: Tensor, dim: Any, keepdim: Any) -> Job:
    axes = () if isinstance(dim, list | tuple) and not dim else axes_of(x.shape, dim)
    return _reduction(kernel, x, axes, keepdim, x.dtype if x.dtype == torch.uint8 else torch.bool)


def vector_norm(x: Tensor, order: Any, dim: Any, keepdim: Any, dtype: Any) -> Job:
    _require(x.dtype, _FLOATS)
    result, first = _float_result(x, dtype)
    if first:
        raise TbeError(f"dtype {dtype} cannot hold the input's {x.dtype}; give a wider one")
    order = parse_order(order)
    attributes = {"p": order, "epsilon": 0.0}
    job = _reduction("lp_norm", x, axes_of(x.shape, dim), keepdim, result, attributes=attributes)
    return _require_elements(job) if order == math.inf or order < 0 else job


def logsumexp(x: Tensor, dim: Any, keepdim: Any, dtype: Any) -> Job:
    if dtype is None and not x.is_floating_point():
        dtype = torch.float32
    result, first = _float_result(x, dtype)
    axes = axes_of(x.shape, dim)
    return _reduction("reduce_log_sum_exp_d", x, axes, keepdim, result, cast_first=first)


def normalization(kernel: str, x: Tensor, dim: Any, dtype: Any) -> Job:
    """A softmax or its logarithm."""
    _require_one(dim)
    result, first = _float_result(x, dtype)
    return _job(kernel, x, axes_of(x.shape, dim), tuple(x.shape), result, cast_first=first)


def layer_norm(
    x: Tensor, normalized_shape: Any, weight: Any, bias: Any, eps: Any, dtype: Any
) -> Job:
    _require(x.dtype, _FLOATS)
    shape = tuple(x.shape)
    if not isinstance(normalized_shape, list | tuple):
        raise TbeError(
            f"normalized_shape {normalized_shape} is not a sequence; give a tuple of sizes"
        )
    trailing = tuple(normalized_shape)
    if not trailing or shape[-len(trailing) :] != trailing:
        raise TbeError(f"normalized_shape {normalized_shape} is not the end of shape {shape}")
    if parse_real(eps, "eps") < 0:
        raise TbeError(f"eps {eps} is negative; give 0 or more")
    result, first = _float_result(x, dtype)
    allowed = _FLOATS if dtype else (x.dtype, torch.float32) if x.dtype in _HALVES else (x.dtype,)
    inputs = {"x": Span.WHOLE}
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            if not isinstance(parameter, Tensor):
                raise TbeError(f"{name} is a {type(parameter).__name__}; give a tensor or None")
            _require(parameter.dtype, allowed, f"{name}'s dtype")
            if tuple(parameter.shape) != trailing or parameter.device != x.device:
                raise TbeError(
                    f"{name} has shape {tuple(parameter.shape)} on {parameter.device}; "
                    f"give {trailing} on {x.device}"
                )
            inputs[name] = Span.REDUCED
    axes = tuple(range(len(shape) - len(trailing), len(shape)))
    outputs, attributes = {"y": (shape, result)}, {"epsilon": float(eps)}
    kernel = "backward.affine_layer_norm"
    return Job(kernel, shape, axes, inputs, outputs, attributes=attributes, cast_first=first)
