"""Sums, means and products.

A compute function takes sorted, non-negative axes and returns its result as `dtype`, which defaults
to the input's.
"""

import math
from functools import partial
from typing import Any

from tvm import te, tirx

from tbekit.descriptors import dtypes
from tbekit.descriptors.attributes import is_integer, parse_axis, parse_real
from tbekit.descriptors.layouts import CHANNEL_BLOCKED
from tbekit.descriptors.sizes import most
from tbekit.dsl.numbers import converted, dequantized, widened
from tbekit.dsl.stages import (
    Axes,
    Expr,
    by_row,
    cast,
    elementwise,
    highest,
    like,
    lowest,
    product,
    reduce,
)
from tbekit.errors import TbeError
from tbekit.ops.entry import Operator, Statement
from tbekit.ops.operands import FAST, Input, output_like, plain_reduction, reduction_statement
from tbekit.schedules.blocked import real_count
from tbekit.schedules.tensors import dtype_of, shape_of


def _split_sum(x: te.Tensor, axes: Axes, keepdims: bool) -> tuple[te.Tensor, te.Tensor]:
    """The sum of int64 values without wrapping: high * 2**32 + low, with 0 <= low < 2**32."""
    mask = tirx.const(2**32 - 1, "int64")
    high = reduce(te.sum, elementwise(lambda v: v >> 32, x), axes, keepdims)
    low = reduce(te.sum, elementwise(lambda v: v & mask, x), axes, keepdims)
    return elementwise(lambda h, v: h + (v >> 32), high, low), elementwise(lambda v: v & mask, low)


def _total(x: te.Tensor, axes: Axes, keepdims: bool, dtype: str) -> te.Tensor:
    """The sum, in a type wide enough to be rounded to `dtype` afterwards."""
    if dtype_of(x) != "int64" or not dtypes.is_float(dtype):
        return reduce(te.sum, widened(x, dtype), axes, keepdims)
    halves = (cast(half, "float64") for half in _split_sum(x, axes, keepdims))
    return elementwise(lambda high, low: high * like(high, 2**32) + low, *halves)


def reduce_sum_d_compute(
    x: te.Tensor, axes: Axes, keepdims: bool = False, dtype: str | None = None
) -> te.Tensor:
    dtype = dtype or dtype_of(x)
    return converted(_total(x, axes, keepdims, dtype), dtype)


def reduce_mean_d_compute(
    x: te.Tensor, axes: Axes, keepdims: bool = False, dtype: str | None = None
) -> te.Tensor:
    dtype = dtype or dtype_of(x)
    count = by_row(lambda at: real_count(x, axes, at), x, axes, keepdims)
    if dtypes.is_float(dtype_of(x)) or dtypes.is_float(dtype):
        total = _total(x, axes, keepdims, dtype)
        if not dtypes.is_float(dtype_of(total)):
            total = _as_float(total, x, axes, dtype)
        mean = elementwise(lambda t, n: tirx.Div(t, n.astype(dtype_of(t))), total, count)
        return converted(mean, dtype)
    count = elementwise(lambda n: tirx.max(n, 1), count)
    if dtype_of(x) == "int64":
        return converted(elementwise(_long_division, *_split_sum(x, axes, keepdims), count), dtype)
    narrow = "int32" if _largest_sum(x, axes) < 2**31 else "int64"  # which divides faster
    total = cast(_total(x, axes, keepdims, dtype), narrow)
    return converted(elementwise(tirx.truncdiv, total, cast(count, narrow)), dtype)


def _largest_sum(x: te.Tensor, axes: Axes) -> int:
    low, high = dtypes.integer_range(dtype_of(x))
    return (high - low) * most(math.prod(shape_of(x)[axis] for axis in axes))


def _as_float(total: te.Tensor, x: te.Tensor, axes: Axes, dtype: str) -> te.Tensor:
    """An integer sum of `x`, in the narrowest float from which `dtype` is one rounding away."""
    exact = dtype == "float32" and _largest_sum(x, axes) <= 2**24
    return cast(cast(total, "int32"), "float32") if exact else cast(total, "float64")


def _long_division(high: Expr, low: Expr, count: Expr) -> Expr:
    """(high * 2**32 + low) / count toward zero, in steps of 16 bits so that none overflows."""
    below = tirx.truncmod(high, count) < 0
    quotient = tirx.truncdiv(high, count) - below.astype("int64")
    rest = high - quotient * count
    for digit in (low >> 16, low & 0xFFFF):
        rest = (rest << 16) + digit
        quotient, rest = (quotient << 16) + tirx.truncdiv(rest, count), tirx.truncmod(rest, count)
    return quotient + tirx.And(high < 0, rest > 0).astype("int64")


def reduce_prod_d_compute(
    x: te.Tensor, axes: Axes, keepdims: bool = False, dtype: str | None = None
) -> te.Tensor:
    source, dtype = dtype_of(x), dtype or dtype_of(x)

    def multiplied(factors: te.Tensor) -> te.Tensor:
        return reduce(product, factors, axes, keepdims)

    if dtypes.is_float(source):
        result = multiplied(widened(x, dtype))
    elif dtypes.is_float(dtype):  # NaN is an overflow that met a 0
        result = multiplied(cast(x, "float64"))
        result = elementwise(lambda p: tirx.Select(tirx.isnan(p), like(p, 0), p), result)
    elif "int64" in (source, dtype):
        result = multiplied(cast(x, "int64"))
    else:
        result = elementwise(
            _saturated, multiplied(cast(x, "int32")), multiplied(cast(x, "float32"))
        )
    return converted(result, dtype)


def _saturated(wrapped: Expr, estimate: Expr) -> Expr:
    """An int32 product from its low bits, and a float that says whether those are all of it."""
    negative = estimate < like(estimate, 0)
    # Below 2**32, a product that does not fit wraps to the wrong sign.
    large = te.abs(estimate) > like(estimate, 1.5 * 2**31)
    overflows = tirx.Or(large, tirx.Select(negative, wrapped > 0, wrapped < 0))
    return tirx.Select(overflows, tirx.Select(negative, lowest("int32"), highest("int32")), wrapped)


@Operator
def reduce_sum_d(
    x: Any,
    y: Any,
    axis: Any,
    keepdims: Any = None,
    kernel_name: str = "reduce_sum_d",
    *,
    impl_mode: str = FAST,
) -> Statement:
    """The sum over physical axes."""
    source = Input(x, "x", quantizable=True)
    quantization = source.spec.quantization

    def compute(data: te.Tensor, axes: Axes, keepdims: bool, dtype: str) -> te.Tensor:
        if quantization is None:
            return reduce_sum_d_compute(data, axes, keepdims, dtype)
        steps = elementwise(lambda q: q - quantization.zero_point, widened(data))
        total = _as_float(reduce(te.sum, steps, axes, keepdims), data, axes, dtype)
        return elementwise(lambda t: t * like(t, quantization.scale), total)

    result = output_like(source, y, "y", for_bool="int32")
    axes = source.physical_axes(axis, "axis")
    return reduction_statement(compute, source, result, axes, keepdims, impl_mode)


@Operator
def reduce_mean_d(
    input_x: Any,
    output_y: Any,
    axes: Any,
    keepdims: Any = None,
    kernel_name: str = "reduce_mean_d",
    impl_mode: str = FAST,
) -> Statement:
    """The mean over physical axes. Padding is not counted."""
    x = Input(input_x, "input_x", quantizable=True)
    y = output_like(x, output_y, "output_y", for_bool="float32")
    quantization = x.spec.quantization

    def compute(data: te.Tensor, axes: Axes, keepdims: bool, dtype: str) -> te.Tensor:
        if quantization is None:
            return reduce_mean_d_compute(data, axes, keepdims, dtype)
        # A real result near 0 is a small difference of steps, and needs more of their digits.
        wide = "float32" if y.quantization == quantization else "float64"
        return dequantized(reduce_mean_d_compute(data, axes, keepdims, wide), quantization, wide)

    return reduction_statement(compute, x, y, x.physical_axes(axes, "axes"), keepdims, impl_mode)


@Operator
def reduce_prod_d(
    x: Any,
    y: Any,
    axes: Any,
    keep_dims: Any = None,
    kernel_name: str = "reduce_prod_d",
    *,
    impl_mode: str = FAST,
) -> Statement:
    """The product over physical axes."""
    return plain_reduction(reduce_prod_d_compute, dtypes.NUMBERS, x, y, axes, keep_dims, impl_mode)


def bias_add_grad_compute(
    x: te.Tensor, axes: Axes, keepdims: bool = False, dtype: str | None = None
) -> te.Tensor:
    """`axes` are all but those that hold the channels."""
    return reduce_sum_d_compute(x, axes, keepdims, dtype)


@Operator
def bias_add_grad(
    x: Any,
    y: Any,
    data_format: str,
    kernel_name: str = "bias_add_grad",
    *,
    keepdims: Any = None,
    impl_mode: str = FAST,
) -> Statement:
    """The sum over all but the channels: axis 1 for "NCHW", and the last axis for "NHWC"."""
    source = Input(x, "x", dtypes.NUMBERS)
    spec = source.spec
    if not isinstance(data_format, str) or data_format.upper() not in (
        "NCHW",
        "NHWC",
        "NCDHW",
        "NDHWC",
    ):
        raise TbeError(
            f"data_format {data_format!r} is not supported; use NCHW, NHWC, NCDHW or NDHWC"
        )
    if spec.format in CHANNEL_BLOCKED:
        channels = spec.layout.digits[-1].axis
    else:
        place = 1 if data_format.upper().startswith("NC") else -1
        channels = parse_axis(place, spec.ori_shape, f"data_format {data_format}'s channel axis")
    axes = [axis for axis, digit in enumerate(spec.layout.digits) if digit.axis != channels]
    result = output_like(source, y, "y")
    return reduction_statement(bias_add_grad_compute, source, result, axes, keepdims, impl_mode)


_CAFFE_OPERATIONS = {1: "sum", 2: "sum of absolute values", 3: "sum of squares", 4: "mean"}


def reduction_compute(
    x: te.Tensor,
    axes: Axes,
    keepdims: bool = False,
    dtype: str | None = None,
    operation: int = 1,
    coeff: float = 1.0,
) -> te.Tensor:
    dtype = dtype or dtype_of(x)
    terms = widened(x, dtype)
    if operation in (2, 3):
        terms = elementwise(te.abs if operation == 2 else lambda v: v * v, terms)
    total = (reduce_mean_d_compute if operation == 4 else reduce_sum_d_compute)(
        terms, axes, keepdims
    )
    return converted(elementwise(lambda t: t * like(t, coeff), total), dtype)


@Operator
def reduction(
    input_x: Any,
    output_y: Any,
    operation: int = 1,
    axis: int = 0,
    coeff: float = 1.0,
    kernel_name: str = "reduction",
    *,
    keepdims: Any = None,
    impl_mode: str = FAST,
) -> Statement:
    """coeff times a sum or mean over the original axis `axis` and all that follow it."""
    x = Input(input_x, "input_x", dtypes.FLOATS)
    if not is_integer(operation) or operation not in _CAFFE_OPERATIONS:
        choices = ", ".join(f"{number} ({name})" for number, name in _CAFFE_OPERATIONS.items())
        raise TbeError(f"operation {operation!r} is not supported; use one of {choices}")
    shape = x.spec.ori_shape
    axes = x.original_axes(range(parse_axis(axis, shape, "axis"), len(shape)), "axis")
    compute = partial(reduction_compute, operation=operation, coeff=parse_real(coeff, "coeff"))
    y = output_like(x, output_y, "output_y")
    return reduction_statement(compute, x, y, axes, keepdims, impl_mode)
