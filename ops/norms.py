"""Norms and sums of squares."""

import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

from tvm import te, tirx

from tbekit.descriptors import dtypes
from tbekit.descriptors.attributes import parse_flag, parse_real
from tbekit.dsl.numbers import clamped, converted, widened
from tbekit.dsl.stages import Axes, Expr, cast, elementwise, like, maximum, minimum, reduce
from tbekit.ops.entry import Operator, Statement
from tbekit.ops.operands import FAST, Input, output_like, plain_reduction, reduction_statement
from tbekit.ops.sums import reduce_sum_d_compute
from tbekit.schedules.tensors import dtype_of


def _terms(x: te.Tensor, dtype: str) -> te.Tensor:
    """`x`, in a type that holds its squares and magnitudes, unless the result is to wrap."""
    large = dtype_of(x) == "int64"
    return cast(x, "float64") if large and dtypes.is_float(dtype) else widened(x, dtype)


def _magnitude(value: Expr) -> Expr:
    return te.abs(value) if dtypes.is_float(dtype_of(value)) else tirx.max(value, 0 - value)


def _square_sum(x: te.Tensor, axes: Axes, keepdims: bool) -> te.Tensor:
    return reduce(te.sum, elementwise(lambda v: v * v, x), axes, keepdims)


def _summed(
    term: Callable[[Expr], Expr], x: te.Tensor, axes: Axes, keepdims: bool, dtype: str
) -> te.Tensor:
    terms = elementwise(term, _terms(x, dtype))
    if dtype_of(x) == "int32":  # its terms may add up beyond int64
        return reduce_sum_d_compute(terms, axes, keepdims, dtype)
    return converted(reduce(te.sum, terms, axes, keepdims), dtype)


def reduce_l1_d_compute(
    x: te.Tensor, axes: Axes, keepdims: bool = False, dtype: str | None = None
) -> te.Tensor:
    dtype = dtype or dtype_of(x)
    return _summed(_magnitude, x, axes, keepdims, dtype)


def reduce_sum_square_d_compute(
    x: te.Tensor, axes: Axes, keepdims: bool = False, dtype: str | None = None
) -> te.Tensor:
    dtype = dtype or dtype_of(x)
    if dtype_of(x) == "int32" and dtype in ("int8", "uint8", "int32"):
        x = elementwise(lambda v: clamped(v, -(2**16), 2**16), x)  # one such square saturates
    return _summed(lambda v: v * v, x, axes, keepdims, dtype)


def reduce_l2_d_compute(
    x: te.Tensor, axes: Axes, keepdims: bool = False, dtype: str | None = None
) -> te.Tensor:
    dtype = dtype or dtype_of(x)
    if dtype_of(x) == "int32" and dtype in (*dtypes.HALVES, "float32"):
        x = cast(x, "float64")  # which has digits to spare for such a root
    if dtypes.is_float(dtype_of(x)):
        return converted(
            elementwise(te.sqrt, _square_sum(widened(x, dtype), axes, keepdims)), dtype
        )
    estimate = reduce_sum_square_d_compute(x, axes, keepdims, "float64")
    root = elementwise(te.sqrt, estimate)
    if not dtypes.is_float(dtype) and dtypes.itemsize(dtype_of(x)) > 1:
        wrapped = _square_sum(widened(x), axes, keepdims)
        root = elementwise(_nearest_root, converted(root, "int64"), wrapped)
    return converted(root, dtype)


def _nearest_root(guess: Expr, square: Expr) -> Expr:
    """Correct a float64 estimate of a root from the square's low 64 bits.

    Up to 2**52 the estimate's own square is near enough for those bits to give the difference.
    """
    step = tirx.truncdiv(square - guess * guess, tirx.max(guess * 2, 1))
    root = guess + step
    excess = square - root * root
    up, down = excess > root, tirx.And(excess <= 0 - root, root > 0)
    root = root + up.astype("int64") - down.astype("int64")
    return tirx.Select(guess < like(guess, 2**52), root, guess)


def l2_loss_compute(x: te.Tensor, dtype: str | None = None) -> te.Tensor:
    dtype = dtype or dtype_of(x)
    total = _square_sum(widened(x, dtype), range(len(x.shape)), keepdims=False)
    return converted(elementwise(lambda t: t * like(t, 0.5), total), dtype)


def lp_norm_compute(
    x: te.Tensor,
    axes: Axes,
    keepdims: bool = False,
    dtype: str | None = None,
    p: float = 2,
    epsilon: float = 1e-12,
) -> te.Tensor:
    source, dtype = dtype_of(x), dtype or dtype_of(x)
    # Higher powers leave float32's range too soon, except the first few of a float16.
    fits = p in (0, 1, 2) or math.isinf(p) or (source == dtype == "float16" and p in (3, 4))
    x = widened(x, dtype if fits else "float64")
    sizes = elementwise(te.abs, x)
    if math.isinf(p):
        norm = reduce(maximum if p > 0 else minimum, sizes, axes, keepdims)
    elif p == 2:
        norm = reduce_l2_d_compute(x, axes, keepdims)
    elif p == 0:
        norm = reduce(te.sum, elementwise(_one_if_nonzero, sizes), axes, keepdims)
    elif p == 1 or (abs(p) <= 6 and source != "float64"):  # float64 holds every such power
        norm = _root_of_powers(sizes, axes, keepdims, p)
    else:
        unit, result_unit = (
            elementwise(_usable_scale, reduce(maximum if p > 0 else minimum, sizes, axes, kept))
            for kept in (True, keepdims)
        )
        scaled = _root_of_powers(elementwise(tirx.Div, sizes, unit), axes, keepdims, p)
        norm = elementwise(tirx.Mul, scaled, result_unit)
    return converted(elementwise(lambda n: tirx.max(n, like(n, epsilon)), norm), dtype)


def _root_of_powers(sizes: te.Tensor, axes: Axes, keepdims: bool, p: float) -> te.Tensor:
    total = reduce(te.sum, elementwise(lambda v: _power(v, p), sizes), axes, keepdims)
    return elementwise(lambda t: _power(t, 1 / p), total)


def _usable_scale(largest: Expr) -> Expr:
    usable = tirx.And(largest > like(largest, 0), largest < like(largest, math.inf))
    return tirx.Select(usable, largest, like(largest, 1))


def _one_if_nonzero(size: Expr) -> Expr:
    return tirx.Select(size <= like(size, 0), like(size, 0), like(size, 1))


def _power(base: Expr, exponent: float) -> Expr:
    if exponent not in range(1, 17):
        return te.exp(te.log(base) * like(base, exponent))
    if exponent == 1:
        return base
    half = _power(base, exponent // 2)
    return half * half * base if exponent % 2 else half * half


def _parse_order(p: Any) -> float:
    """TBE spells an infinite order as text, or as the greatest or least int32."""
    infinite = {"inf": 1, "-inf": -1, 2**31 - 1: 1, math.inf: 1, -math.inf: -1}
    infinite |= {-(2**31): -1, 1 - 2**31: -1}
    if isinstance(p, str | numbers.Real) and p in infinite:
        return infinite[p] * math.inf
    return parse_real(p, "p")


# TBE's names for the same mathematics.
square_sum_v1_compute = reduce_sum_square_d_compute
euclidean_norm_d_compute = reduce_l2_d_compute
custom_l2_loss_compute = l2_loss_compute


@Operator
def reduce_l1_d(
    x: Any,
    y: Any,
    axes: Any,
    keepdims: Any = None,
    kernel_name: str = "reduce_l1_d",
    *,
    impl_mode: str = FAST,
) -> Statement:
    """The sum of absolute values over physical axes."""
    return plain_reduction(reduce_l1_d_compute, dtypes.NUMBERS, x, y, axes, keepdims, impl_mode)


@Operator
def reduce_l2_d(
    x: Any,
    y: Any,
    axes: Any,
    keepdims: Any = None,
    kernel_name: str = "reduce_l2_d",
    *,
    impl_mode: str = FAST,
) -> Statement:
    """The root of the sum of squares over physical axes."""
    return plain_reduction(reduce_l2_d_compute, dtypes.NUMBERS, x, y, axes, keepdims, impl_mode)


@Operator
def reduce_sum_square_d(
    x: Any,
    y: Any,
    axes: Any,
    keepdims: Any = None,
    kernel_name: str = "reduce_sum_square_d",
    *,
    impl_mode: str = FAST,
) -> Statement:
    """The sum of squares over physical axes."""
    compute = reduce_sum_square_d_compute
    return plain_reduction(compute, dtypes.NUMBERS, x, y, axes, keepdims, impl_mode)


@Operator
def square_sum_v1(
    input_x: Any,
    output1: Any,
    attr1: Any,
    attr2: Any = True,
    kernel_name: str = "square_sum_v1",
    impl_mode: str | None = None,
) -> Statement:
    """The sum of squares. attr1 is the axes (original ones for FRACTAL_NZ), attr2 keepdims."""
    x = Input(input_x, "input_x", dtypes.NUMBERS)
    axes = (x.original_axes if x.spec.format == "FRACTAL_NZ" else x.physical_axes)(attr1, "attr1")
    y = output_like(x, output1, "output1")
    return reduction_statement(square_sum_v1_compute, x, y, axes, attr2, impl_mode)


@Operator
def euclidean_norm_d(
    input_data: Any,
    output_data: Any,
    axes: Any = None,
    keepdims: Any = False,
    kernel_name: str = "euclidean_norm_d",
    *,
    impl_mode: str = FAST,
) -> Statement:
    """The root of the sum of squares over physical axes."""
    x = Input(input_data, "input_data", dtypes.NUMBERS)
    y, axes = output_like(x, output_data, "output_data"), x.physical_axes(axes, "axes")
    return reduction_statement(euclidean_norm_d_compute, x, y, axes, keepdims, impl_mode)


@Operator
def lp_norm(
    x: Any,
    y: Any,
    p: Any = 2,
    axes: Any = None,
    keepdim: Any = False,
    epsilon: float = 1e-12,
    kernel_name: str = "lp_norm",
    *,
    impl_mode: str = FAST,
) -> Statement:
    """The p-norm over physical axes, or epsilon if that is more. p=0 counts non-zeros."""
    compute = partial(lp_norm_compute, p=_parse_order(p), epsilon=parse_real(epsilon, "epsilon"))
    return plain_reduction(compute, dtypes.FLOATS, x, y, axes, keepdim, impl_mode)


def _l2_loss(x: Input, y: Any, keepdims: Any, impl_mode: Any) -> Statement:
    def compute(data: te.Tensor, axes: Axes, keepdims: bool, dtype: str) -> te.Tensor:
        loss = l2_loss_compute(data, dtype)
        return te.compute((1,) * len(axes), lambda *_: loss()) if keepdims else loss

    axes = x.physical_axes(None, "axes")
    return reduction_statement(compute, x, output_like(x, y, "y"), axes, keepdims, impl_mode)


@Operator
def l2_loss(
    x: Any, y: Any, kernel_name: str = "l2_loss", *, keepdims: Any = None, impl_mode: str = FAST
) -> Statement:
    """Half the sum of all squares."""
    return _l2_loss(Input(x, "x", dtypes.FLOATS), y, keepdims, impl_mode)


@Operator
def custom_l2_loss(
    shape: Any,
    dtype: Any,
    kernel_name: str = "cce_tf_l2_loss",
    need_build: bool = False,
    need_print: bool = False,
    *,
    keepdims: Any = None,
    impl_mode: str = FAST,
) -> Statement:
    """Half the sum of all squares. Returns None unless `need_build`; `need_print` prints the IR."""
    parse_flag(need_build, "need_build")
    parse_flag(need_print, "need_print")
    x = Input({"shape": shape, "dtype": dtype}, "input", dtypes.FLOATS)
    return _l2_loss(x, None, keepdims, impl_mode)
