"""The backward pass of each operator. None saves a tensor that PyTorch's own does not save.

A gradient that will itself be differentiated gets its derivatives from PyTorch's formula.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tbekit.descriptors.shapes import reduced_shape
from tbekit.torch import gradient_operators as kernels
from tbekit.torch.jobs import Axes
from tbekit.torch.library import Gradient, in_forward_mode, is_transforming
from tbekit.torch.rules import axes_of, is_widening


def _is_differentiated() -> bool:
    return bool(torch.is_grad_enabled() or in_forward_mode() or is_transforming())


def _by_pytorch(function: Callable[..., Tensor], grad: Tensor, *inputs: Any) -> tuple[Any, ...]:
    """The gradients of PyTorch's `function`, for those inputs that need one."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Without the views, an input's hooks would run, and a path between inputs would count.
        views = [x if x is None else x.view_as(x) for x in inputs]
        needed = [x is not None and x.requires_grad for x in views]
        wanted = [x for x, need in zip(views, needed, strict=True) if need]
        found = iter(torch.autograd.grad(function(*views), wanted, grad, create_graph=create_graph))
    return tuple(next(found) if need else None for need in needed)


class _Revalued(torch.autograd.Function):
    """The second tensor's values, with the first one's derivatives."""

    @staticmethod
    def forward(ctx: Any, recorded: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _with_own_values(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Under `create_graph`, PyTorch's formula gives only the derivatives: it may overflow."""

    def both(*arguments: Any) -> Any:
        theirs = backward(*arguments)
        if not torch.is_grad_enabled() or in_forward_mode() or is_transforming():
            return theirs
        with torch.no_grad():
            ours = backward(*arguments)
        pairs = zip(*(g if isinstance(g, tuple) else (g,) for g in (theirs, ours)), strict=True)
        return tuple(t if t is None else _Revalued.apply(t, o) for t, o in pairs)

    return both


def _in_rows(ctx: Any, dim: Any, *tensors: Tensor) -> tuple[Any, ...]:
    """The tensors with their reduced dimensions kept, and then those dimensions."""
    axes = axes_of(ctx.shape, dim)
    shape = reduced_shape(ctx.shape, axes, True)
    return (*[t if t.dim() == len(shape) else t.reshape(shape) for t in tensors], axes)


def _as_read(x: Tensor, grad: Tensor) -> Tensor:
    """The input, rounded as the forward pass's `dtype` rounded it."""
    return x if is_widening(x.dtype, grad.dtype) else x.to(grad.dtype)


def _sum(ctx: Any, grad: Tensor, dim: Any, *_: Any) -> Tensor:
    """A view of one value for each row, which no kernel could write faster."""
    return _in_rows(ctx, dim, grad.to(ctx.dtype))[0].expand(ctx.shape)


def _mean(ctx: Any, grad: Tensor, dim: Any, *_: Any) -> Tensor:
    return _sum(ctx, grad / math.prod([ctx.shape[a] for a in axes_of(ctx.shape, dim)]), dim)


def _prod(ctx: Any, grad: Tensor, x: Tensor, dim: Any, *_: Any) -> Any:
    grad, axes = _in_rows(ctx, dim, grad)
    if _is_differentiated():
        return _by_pytorch(lambda x: _product(x.to(grad.dtype), axes), grad, x)
    return kernels.PROD.call(_as_read(x, grad), grad, axes)


def _product(x: Tensor, axes: Axes) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x


def extreme(name: str) -> Gradient:
    """For amax and amin, and for max and min of a whole tensor, where NaNs tie with each other."""
    is_whole = not name.startswith("a")

    def backward(ctx: Any, grad: Tensor, x: Tensor, y: Tensor, *options: Any) -> Any:
        if _is_differentiated():
            given = [() if option is None else option for option in options]
            return _by_pytorch(lambda x: getattr(torch, name)(x, *given), grad, x)
        dim = None if is_whole else options[0]
        return kernels.EXTREME.call(x, *_in_rows(ctx, dim, y, grad), is_whole)

    return Gradient(_input_and_result, backward)


def _chosen(ctx: Any, grad: Tensor, indices: Tensor, dim: int, _: bool) -> Any:
    indices, grad, axes = _in_rows(ctx, dim, indices, grad)
    if not axes:
        return grad
    if _is_differentiated():
        return grad.new_zeros(ctx.shape).scatter(dim, indices, grad)
    return kernels.INDEX.call(_places(ctx.shape[dim], grad), indices, grad, axes)


def _places(count: int, like: Tensor) -> Tensor:
    """0, 1, 2, ... as the kind of tensor that `like` is, which may be distributed."""
    if type(like) is Tensor:
        dtype = torch.int32 if count < 2**31 else torch.int64  # narrow ones fill more lanes
        return torch.arange(count, dtype=dtype, device=like.device)
    return like.new_ones(count, dtype=torch.int64).cumsum(0) - 1


def _vector_norm(
    ctx: Any, grad: Tensor, x: Tensor, order: float, dim: Any, keepdim: bool, dtype: Any
) -> Any:
    if order == 0:
        return None
    if _is_differentiated():
        norm = torch.linalg.vector_norm
        return _by_pytorch(lambda x: norm(x, order, dim, keepdim, dtype=dtype), grad, x)
    return kernels.VECTOR_NORM.call(x, *_in_rows(ctx, dim, grad), order)


def _logsumexp(ctx: Any, grad: Tensor, x: Tensor, dim: Any, *_: Any) -> Any:
    grad, axes = _in_rows(ctx, dim, grad)
    x = _as_read(x, grad)
    if _is_differentiated():
        shifted = x - x.detach().amax(axes, keepdim=True) if x.numel() else x
        return grad * (shifted - shifted.logsumexp(axes, keepdim=True)).exp()
    return kernels.LOGSUMEXP.call(x, grad, axes)


def _softmax(ctx: Any, grad: Tensor, y: Tensor, dim: int, _: Any) -> Any:
    if _is_differentiated():
        return torch._softmax_backward_data(grad, y, dim, y.dtype)
    return kernels.SOFTMAX.call(y, grad, axes_of(ctx.shape, dim), ctx.dtype)


def _log_softmax(ctx: Any, grad: Tensor, y: Tensor, dim: int, _: Any) -> Any:
    if _is_differentiated():
        return torch._log_softmax_backward_data(grad, y, dim, y.dtype)
    return kernels.LOG_SOFTMAX.call(y, grad, axes_of(ctx.shape, dim), ctx.dtype)


def _layer_norm(
    ctx: Any,
    grad: Tensor,
    x: Tensor,
    weight: Any,
    bias: Any,
    shape: Any,
    eps: float,
    _: Any,
) -> tuple[Any, ...]:
    if _is_differentiated():
        wide = torch.promote_types(grad.dtype, torch.float32)

        def theirs(*inputs: Any) -> Tensor:
            x, weight, bias = (t if t is None else t.to(wide) for t in inputs)
            return torch.layer_norm(x, shape, weight, bias, eps).to(grad.dtype)

        return _by_pytorch(theirs, grad, x, weight, bias)
    x, axes = _as_read(x, grad), tuple(range(x.dim() - len(shape), x.dim()))
    grad = grad.contiguous()  # once for both kernels
    grad_x, *moments = kernels.LAYER_NORM.call(x, grad, weight, axes, eps)
    needed = ctx.needs_input_grad[3:5]
    trained = [t.dtype for t, need in zip((weight, bias), needed, strict=True) if need]
    if not trained:
        return grad_x, None, None
    dtype = torch.promote_types(trained[0], trained[-1])
    grad_weight, grad_bias = kernels.AFFINE.call(x, grad, *moments, axes, dtype)
    return grad_x, None if weight is None else grad_weight, None if bias is None else grad_bias


def _nothing(arguments: Any, result: Any) -> tuple[()]:
    return ()


def _input(arguments: Any, result: Tensor) -> tuple[Tensor]:
    return (arguments[0],)


def _result(arguments: Any, result: Tensor) -> tuple[Tensor]:
    return (result,)


def _input_and_result(arguments: Any, result: Tensor) -> tuple[Tensor, Tensor]:
    return arguments[0], result


SUM = Gradient(_nothing, _sum)
MEAN = Gradient(_nothing, _mean)
PROD = Gradient(_input, _with_own_values(_prod))
CHOSEN = Gradient(lambda _, result: (result[1],), _chosen)
VECTOR_NORM = Gradient(_input, _with_own_values(_vector_norm))
LOGSUMEXP = Gradient(_input, _with_own_values(_logsumexp))
SOFTMAX = Gradient(_result, _with_own_values(_softmax))
LOG_SOFTMAX = Gradient(_result, _with_own_values(_log_softmax))
LAYER_NORM = Gradient(
    lambda arguments, _: (arguments[0], *arguments[2:4]), _with_own_values(_layer_norm)
)
