"""Building blocks for compute functions: elementwise stages, reductions and their reducers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx

from tbekit.descriptors.dtypes import integer_range, is_float
from tbekit.descriptors.shapes import reduced_shape
from tbekit.schedules.tensors import dtype_of, expression_of, shape_of

Expr = Any
Axes = Sequence[int]


def extents(shape: Sequence[int]) -> list[Expr]:
    return list(map(expression_of, shape))


def like(value: Expr, number: float) -> Expr:
    """A constant of the same type as `value`."""
    dtype = dtype_of(value)
    return tirx.const(float(number) if is_float(dtype) else number, dtype)


def elementwise(function: Callable[..., Expr], *tensors: te.Tensor) -> te.Tensor:
    """Apply `function` to tensors of one rank. Later ones broadcast to the first one's shape."""

    def element(*at: Expr) -> Expr:
        places = (zip(at, shape_of(tensor), strict=True) for tensor in tensors)
        indices = [tuple(0 if extent == 1 else i for i, extent in place) for place in places]
        return function(*(t(*index) for t, index in zip(tensors, indices, strict=True)))

    return te.compute(extents(shape_of(tensors[0])), element)


def cast(x: te.Tensor, dtype: str) -> te.Tensor:
    return x if dtype_of(x) == dtype else elementwise(lambda v: v.astype(dtype), x)


def by_row(
    function: Callable[[list[Expr]], Expr],
    x: te.Tensor,
    axes: Axes,
    keepdims: bool,
    inner: Any = None,
) -> Any:
    """Compute `function(position in x)` for each row, with `inner` or 0 on the reduced axes."""
    shape = shape_of(x)

    def row(*at: Expr) -> Expr:
        kept = (i for axis, i in enumerate(at) if not keepdims or axis not in axes)
        on_reduced = inner or dict.fromkeys(axes, 0)
        return function([on_reduced[a] if a in axes else next(kept) for a in range(len(shape))])

    return te.compute(extents(reduced_shape(shape, axes, keepdims)), row)


def reduce_axes(x: te.Tensor, axes: Axes) -> dict[int, Any]:
    shape = shape_of(x)
    return {axis: te.reduce_axis(tuple(extents((0, shape[axis])))) for axis in axes}


def reduce(reducer: Any, x: te.Tensor, axes: Axes, keepdims: bool) -> te.Tensor:
    if not axes:
        one = te.reduce_axis((0, 1))
        return elementwise(lambda v: reducer(v, axis=one), x)
    inner = reduce_axes(x, axes)
    return by_row(lambda at: reducer(x(*at), axis=[*inner.values()]), x, axes, keepdims, inner)


def lowest(dtype: Any) -> Expr:
    dtype = str(dtype)
    return tirx.const(-math.inf if is_float(dtype) else integer_range(dtype)[0], dtype)


def highest(dtype: Any) -> Expr:
    dtype = str(dtype)
    return tirx.const(math.inf if is_float(dtype) else integer_range(dtype)[1], dtype)


# The schedules compute tirx.max and tirx.min so that NaN propagates.
maximum = te.comm_reducer(lambda a, b: tirx.max(a, b), lowest, name="maximum")
minimum = te.comm_reducer(lambda a, b: tirx.min(a, b), highest, name="minimum")
product = te.comm_reducer(lambda a, b: a * b, lambda t: tirx.const(1, str(t)), name="product")
# A cheaper maximum, for rows whose NaNs reach the result by another way.
largest_number = te.comm_reducer(lambda a, b: tirx.Select(a > b, a, b), lowest, name="largest")
