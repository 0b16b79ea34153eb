"""PyTorch tensors. tvm-ffi passes PyTorch's current stream on by itself."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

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
_DIALECT = Dialect(
    {
        "plain_types": PLAIN_TYPES,
        "is_grad_enabled": torch.is_grad_enabled,
        "is_tracing": torch._C._is_tracing,
        "empty_like": torch.empty_like,
    },
    lambda name: getattr(torch, name),
    condition="not is_tracing()",
)


class TorchTensors(Framework):
    name = "PyTorch"
    unsigned_total = "int64"  # few of its operators take uint64

    def describe(self, array: Any) -> Description:
        if array.layout != torch.strided or array.is_nested:
            raise TbeError(f"is sparse or nested ({array.layout}); give a dense tensor")
        if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TbeError(
                f"is a {type(array).__name__}, which wraps its data; give a plain tensor"
            )
        if torch.jit.is_tracing():
            raise TbeError(
                "is being traced, and a trace would not record the kernel; call it outside"
            )
        if array.requires_grad and torch.is_grad_enabled():
            raise TbeError(
                "requires grad, but a kernel records no gradient; "
                "give tensor.detach(), or call under torch.no_grad()"
            )
        return Description(tuple(array.shape), name_of(array.dtype), str(array.device))

    def readable(self, array: Any) -> Any:
        if array.is_contiguous() and not self.is_misaligned(array) and not array.is_neg():
            return array
        return array.clone(memory_format=torch.contiguous_format)

    def check_writable(self, array: Any) -> None:
        if array.is_neg():
            raise TbeError("is a negated view; give a plain tensor")
        check_contiguous(array.is_contiguous())

    def is_misaligned(self, array: Any) -> bool:
        return array.is_cuda and not is_aligned(array.data_ptr())

    def empty(self, spec: TensorSpec, like: Any) -> Any:
        return torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device=like.device)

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
        return write_call(_DIALECT, source, inputs + outputs, checked)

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
