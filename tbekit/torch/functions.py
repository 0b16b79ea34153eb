"""The functions, with the argument names, defaults and result types of PyTorch's."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tbekit.torch import operators as ops

Dims = int | Sequence[int] | None
Dtype: TypeAlias = torch.dtype | None


def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Dtype = None) -> Tensor:
    """The sum. Integers and bools give int64 unless `dtype` says otherwise."""
    return ops.SUM.call(input, dim, keepdim, dtype)


def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Dtype = None) -> Tensor:
    """The arithmetic mean, which is NaN over nothing."""
    return ops.MEAN.call(input, dim, keepdim, dtype)


def prod(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Dtype = None) -> Tensor:
    """The product. Integers and bools give int64 unless `dtype` says otherwise."""
    return ops.PROD.call(input, dim, keepdim, dtype)


def max(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The maximum of all elements, or the pair (values, indices) along `dim`."""
    if dim is None:
        return ops.AMAX.call(input, None, keepdim) if keepdim else ops.MAX.call(input)
    return torch.return_types.max(ops.MAX_DIM.call(input, dim, keepdim))


def min(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The minimum of all elements, or the pair (values, indices) along `dim`."""
    if dim is None:
        return ops.AMIN.call(input, None, keepdim) if keepdim else ops.MIN.call(input)
    return torch.return_types.min(ops.MIN_DIM.call(input, dim, keepdim))


def amax(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    """The maximum. Equal elements share its gradient evenly."""
    return ops.AMAX.call(input, dim, keepdim)


def amin(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    """The minimum. Equal elements share its gradient evenly."""
    return ops.AMIN.call(input, dim, keepdim)


def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether any element is non-zero: bool, or uint8 for uint8."""
    return ops.ANY.call(input, dim, keepdim)


def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether every element is non-zero: bool, or uint8 for uint8."""
    return ops.ALL.call(input, dim, keepdim)


def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first NaN, or else of the first maximum. None means the flattened input."""
    return ops.ARGMAX.call(input, dim, keepdim)


def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first NaN, or else of the first minimum. None means the flattened input."""
    return ops.ARGMIN.call(input, dim, keepdim)


def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Dtype = None
) -> Tensor:
    """The norm of order `ord`. Order 0 counts the non-zero elements."""
    return ops.VECTOR_NORM.call(x, ord, dim, keepdim, dtype)


def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """The logarithm of the sum of exponentials, without overflow."""
    is_whole = isinstance(input, Tensor) and not input.is_floating_point()
    return ops.LOGSUMEXP.call(input, dim, keepdim, torch.get_default_dtype() if is_whole else None)


def softmax(input: Tensor, dim: int, dtype: Dtype = None) -> Tensor:
    """The exponentials, divided by their sum along `dim`."""
    return ops.SOFTMAX.call(input, dim, dtype)


def log_softmax(input: Tensor, dim: int, dtype: Dtype = None) -> Tensor:
    """The logarithm of `softmax`."""
    return ops.LOG_SOFTMAX.call(input, dim, dtype)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """The input normalized over its last dimensions, times `weight`, plus `bias`."""
    return ops.LAYER_NORM.call(input, normalized_shape, weight, bias, eps, None)
