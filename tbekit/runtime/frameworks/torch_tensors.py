"""PyTorch tensors. tvm-ffi passes PyTorch's current stream on by itself."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import _C
from torch.autograd import forward_ad

from tbekit.descriptors.tensors import TensorSpec
from tbekit.errors import TbeError
from tbekit.runtime.binary import Binary, Binding, Call
from tbekit.runtime.frameworks.base import (
    Description,
    Framework,
    check_contiguous,
    dense_order,
    is_aligned,
)
from tbekit.runtime.frameworks.short_path import Dialect, Parameter, write_call

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_IS_PLAIN = (
    "type({a}) in plain_types and not ({a}.requires_grad and is_grad_enabled() or {a}.is_neg())"
)
is_tracing = _C._is_tracing
is_transforming = _C._are_functorch_transforms_active
dispatch_modes = _C._len_torch_dispatch_stack


def in_forward_mode() -> bool:
    return bool(forward_ad._current_level >= 0)


def has_tangent(tensor: Any) -> bool:
    return in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None


def _before_dispatch() -> bool:
    """Whether `make_fx(pre_dispatch=True)` or `torch.export` records. They set a function mode."""
    key = _C.DispatchKey.PreDispatch
    is_included = _C._dispatch_tls_is_dispatch_key_included(key)
    return bool(is_included and not _C._dispatch_tls_is_dispatch_key_excluded(key))


def _is_recorded() -> bool:
    """Whether a mode records or fakes operators. Others, such as a flop counter, only watch."""
    keys = _C._TorchDispatchModeKey.__members__.values()
    return any(_C._get_dispatch_mode(key) is not None for key in keys) or _before_dispatch()


_DIALECT = Dialect(
    {
        "plain_types": PLAIN_TYPES,
        "is_grad_enabled": torch.is_grad_enabled,
        "is_tracing": is_tracing,
        "dispatch_modes": dispatch_modes,
        "is_transforming": is_transforming,
        "forward_ad": forward_ad,
        "has_function_mode": _C._is_torch_function_mode_enabled,
        "before_dispatch": _before_dispatch,
        "empty_like": torch.empty_like,
        "increment_version": _C._increment_version,
    },
    lambda name: getattr(torch, name),
    condition=(
        "not (is_tracing() or dispatch_modes() or is_transforming() "
        "or forward_ad._current_level >= 0 or has_function_mode() and before_dispatch())"
    ),
    written="increment_version(({},))",
)
_USE_AN_OPERATOR = "use tbekit.torch, or wrap the call with torch.library.custom_op"


class TorchTensors(Framework):
    name = "PyTorch"
    unsigned_total = "int64"  # few of its operators take uint64
    _dialect = _DIALECT

    def describe(self, array: Any) -> Description:
        if array.layout != torch.strided or array.is_nested:
            raise TbeError(f"is sparse or nested ({array.layout}); give a dense tensor")
        if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TbeError(
                f"is a {type(array).__name__}, which wraps its data; give a plain tensor"
            )
        self._check_unobserved(array)
        if array.requires_grad and torch.is_grad_enabled():
            raise TbeError(
                "requires grad, but a kernel records no gradient; "
                "give tensor.detach(), or call under torch.no_grad()"
            )
        return Description(tuple(array.shape), name_of(array.dtype), str(array.device))

    def _check_unobserved(self, array: Any) -> None:
        """PyTorch sees a result being allocated, but not the kernel that fills it."""
        if is_tracing():
            raise TbeError(
                "is being traced, and a trace would not record the kernel; call it outside"
            )
        if _is_recorded():
            raise TbeError(
                "is used under a tracing dispatch mode, such as make_fx's, which would not see "
                "the kernel; " + _USE_AN_OPERATOR
            )
        if _C._functorch.is_functorch_wrapped_tensor(array):
            raise TbeError(
                "is wrapped by a torch.func transform, which would not see the kernel; "
                + _USE_AN_OPERATOR
            )
        if has_tangent(array):
            raise TbeError(
                "has a forward-mode tangent, which a kernel would drop; give tensor.detach()"
            )

    def readable(self, array: Any) -> Any:
        if array.is_contiguous() and not self.is_misaligned(array) and not array.is_neg():
            return array
        return array.clone(memory_format=torch.contiguous_format)

    def check_writable(self, array: Any) -> None:
        if array.is_neg():
            raise TbeError("is a negated view; give a plain tensor")
        check_contiguous(array.is_contiguous())

    def data_address(self, array: Any) -> int:
        return int(array.data_ptr())

    def is_misaligned(self, array: Any) -> bool:
        return array.is_cuda and not is_aligned(array.data_ptr())

    def empty(self, spec: TensorSpec, like: Any) -> Any:
        return torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device=like.device)

    def launching(self, like: Any, *others: Any) -> AbstractContextManager[Any]:
        # These tensors are constants to a transform, but it would wrap their copies and results.
        return _C._DisableFuncTorch() if is_transforming() else nullcontext()

    def mark_written(self, arrays: Sequence[Any]) -> None:
        _C._increment_version(arrays)  # so that autograd refuses values that it saved before

    def short_path(
        self, source: Binding | Binary, array_type: type, checked: Call, copies: bool
    ) -> Call | None:
        if array_type not in PLAIN_TYPES:
            return None
        inputs = [Parameter(_IS_PLAIN, "{a}.contiguous()" if copies else "{a}")] * len(
            source.inputs
        )
        outputs = [
            Parameter(_IS_PLAIN, "{a}", _allocation(spec, source.inputs[0], copies))
            for spec in source.outputs
        ]
        return write_call(self._dialect, source, inputs + outputs, checked)

    def traits(self, array: Any) -> Hashable:
        return array.shape, array.dtype, array.device, array.is_contiguous() or array.stride()

    def is_ready(self, array: Any) -> bool:
        return bool(array.is_contiguous())

    def memory_order(self, array: Any) -> tuple[int, ...] | None:
        return None if array.is_contiguous() else dense_order(array.shape, array.stride(), 1)

    def permuted(self, array: Any, order: Sequence[int]) -> Any:
        return array.permute(*order)

    def cast(self, array: Any, dtype: str) -> Any:
        return array.to(getattr(torch, dtype), memory_format=torch.contiguous_format)


class OperatorTensors(TorchTensors):
    """Tensors inside an operator, where tracers, modes and transforms have had their turn."""

    _dialect = replace(_DIALECT, condition="True")

    def _check_unobserved(self, array: Any) -> None:
        pass


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _allocation(spec: TensorSpec, first: TensorSpec, copies: bool) -> str:
    """The quickest way to an empty `spec` beside the first input: each argument costs time."""
    shape = "*shape{i}" if spec.shape else "()"  # PyTorch parses a tuple 0.7 us more slowly
    if spec.dtype != first.dtype:
        return f"a0.new_empty({shape}, dtype=dtype{{i}})"
    # empty_like takes over the strides too.
    return (
        "empty_like(a0)" if spec.shape == first.shape and not copies else f"a0.new_empty({shape})"
    )


FRAMEWORK = TorchTensors()
