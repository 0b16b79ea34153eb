"""Softmax, log-softmax and the logarithms of sums."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tvm import te, tirx

from tbekit.descriptors import dtypes
from tbekit.descriptors.attributes import parse_real
from tbekit.descriptors.tensors import Quantization
from tbekit.dsl.numbers import converted, widened
from tbekit.dsl.stages import Axes, Expr, cast, elementwise, largest_number, like, maximum, reduce
from tbekit.errors import TbeError
from tbekit.ops.entry import Operator, Statement
from tbekit.ops.operands import FAST, Input, Output, plain_reduction
from tbekit.schedules.tensors import dtype_of


def _shifted(x: te.Tensor, axes: Axes, dtype: str, beta: float) -> te.Tensor:
    """beta * x, less its maximum. Subtracting comes first, so the product cannot overflow."""
    is_unbounded = dtype_of(x) in ("bfloat16", "float32", "float64")
    x = widened(x if dtypes.is_float(dtype_of(x)) else cast(x, "float32"), dtype)
    # Below 1, beta can bring back into range a difference that has left it, so that is halved.
    factor = math.copysign(0.5 if abs(beta) < 1 and is_unbounded else 1, beta)
    if factor != 1:
        x = elementwise(lambda v: v * like(v, factor), x)
    peak = reduce(largest_number, x, axes, keepdims=True)
    return elementwise(lambda v, top: (v - top) * like(v, beta / factor), x, peak)


def softmax_v2_compute(
    x: te.Tensor, axes: Axes, dtype: str | None = None, beta: float = 1.0
) -> te.Tensor:
    dtype = dtype or dtype_of(x)
    powers = elementwise(te.exp, _shifted(x, axes, dtype, beta))
    share = elementwise(lambda t: like(t, 1) / t, reduce(te.sum, powers, axes, keepdims=True))
    return converted(elementwise(lambda power, scale: power * scale, powers, share), dtype)


def log_softmax_v2_compute(
    x: te.Tensor, axes: Axes, dtype: str | None = None, beta: float = 1.0, coarse: bool = False
) -> te.Tensor:
    """A `coarse` result is to be quantized, and needs no digits near 0."""
    dtype = dtype or dtype_of(x)
    shifted = _shifted(x, axes, dtype, beta)
    if coarse:
        log_total = elementwise(te.log, reduce(te.sum, elementwise(te.exp, shifted), axes, True))
    else:
        small = 2**-8 if dtype in dtypes.HALVES else None  # from which a half has digits enough
        log_total = elementwise(log_of_total, *total_and_excess(shifted, axes, True, small))
    return converted(elementwise(lambda v, log: v - log, shifted, log_total), dtype)


def total_and_excess(
    shifted: te.Tensor, axes: Axes, keepdims: bool, small: float | te.Tensor | None = None
) -> tuple[te.Tensor, te.Tensor]:
    """The sum of exp(shifted), and that less the 1 of its maximum.

    That 1 would round the other terms, so they are summed without it. It is quicker to do so only
    for an excess below `small`, which is at most 0.5.
    """

    def summed(term: Callable[[Expr], Expr]) -> te.Tensor:
        return reduce(te.sum, elementwise(term, shifted), axes, keepdims)

    def chosen(others: Expr, total: Expr, limit: Expr) -> Expr:
        rest = total - like(total, 1)
        return tirx.Select(rest < limit, others, rest)

    others = summed(lambda v: tirx.Select(v >= like(v, 0), like(v, 0), te.exp(v)))
    if small is None:
        peaks = summed(lambda v: (v >= like(v, 0)).astype("int64"))
        total, small = elementwise(lambda o, n: o + n.astype(dtype_of(o)), others, peaks), 1.0
    else:
        total = summed(te.exp)
    if isinstance(small, te.Tensor):
        return total, elementwise(chosen, others, total, small)
    return total, elementwise(lambda o, t: chosen(o, t, like(t, small)), others, total)


def log_of_total(total: Expr, excess: Expr) -> Expr:
    """With what the total has lost near 1 added back."""
    return te.log(total) + (excess - (total - like(total, 1)))


def reduce_log_sum_exp_d_compute(
    x: te.Tensor, axes: Axes, keepdims: bool = False, dtype: str | None = None
) -> te.Tensor:
    dtype = dtype or dtype_of(x)
    x = widened(x, dtype)
    shifted = elementwise(tirx.Sub, x, reduce(maximum, x, axes, keepdims=True))

    def result(top: Expr, *sums: Expr) -> Expr:
        return tirx.Select(te.abs(top) < like(top, math.inf), top + log_of_total(*sums), top)

    peak = reduce(maximum, x, axes, keepdims)
    # Beside a peak of 1 or more, a small excess is rounded away in any case.
    small = elementwise(
        lambda t: tirx.Select(te.abs(t) < like(t, 1), like(t, 0.5), like(t, -1)), peak
    )
    return converted(
        elementwise(result, peak, *total_and_excess(shifted, axes, keepdims, small)), dtype
    )


def reduce_log_sum_d_compute(
    x: te.Tensor, axes: Axes, keepdims: bool = False, dtype: str | None = None
) -> te.Tensor:
    dtype = dtype or dtype_of(x)
    return converted(elementwise(te.log, reduce(te.sum, widened(x, dtype), axes, keepdims)), dtype)


def _normalization(
    compute: Callable[..., te.Tensor],
    default_steps: dict[str, Quantization],
    input_x: Any,
    output_y: Any,
    axis: Any,
    impl_mode: Any,
    beta: Any,
) -> Statement:
    x = Input(input_x, "input_x", dtypes.FLOATS + dtypes.QUANTIZABLE, quantizable=True)
    y, beta = Output.parse(output_y, "output_y", x.spec.dtype), parse_real(beta, "beta")
    if x.spec.quantization:
        # The zero point cancels when the maximum is subtracted.
        beta *= x.spec.quantization.scale
        y = y.quantized_by_default(default_steps.get(y.dtype))
    elif x.spec.dtype in dtypes.QUANTIZABLE:
        raise TbeError(
            f"input_x dtype {x.spec.dtype} needs a 'scale' and a 'zero_point' in its dict"
        )
    if not 2e-38 < abs(beta) < 3e38:
        raise TbeError(f"beta, times the input's scale, is {beta}; give a non-zero float32")
    if compute is log_softmax_v2_compute and y.quantization and y.quantization.scale > 1e-4:
        compute = partial(compute, coarse=True)
    result = compute(x.at_precision(impl_mode), x.original_axes(axis, "axis"), y.computed_as, beta)
    return Statement({x.placeholder: x.spec}, y.described(result, x.spec))


@Operator
def softmax_v2(
    input_x: Any,
    output_y: Any,
    axis: Any = -1,
    kernel_name: str = "softmax_v2",
    impl_mode: str = FAST,
    *,
    beta: float = 1.0,
) -> Statement:
    """exp(beta * x) over its sum along original axes."""
    steps = {"uint8": Quantization(1 / 256, 0), "int8": Quantization(1 / 256, -128)}
    return _normalization(softmax_v2_compute, steps, input_x, output_y, axis, impl_mode, beta)


@Operator
def log_softmax_v2(
    input_x: Any,
    output_y: Any,
    axis: Any = -1,
    kernel_name: str = "log_softmax_v2",
    impl_mode: str = FAST,
    *,
    beta: float = 1.0,
) -> Statement:
    """The logarithm of softmax_v2."""
    steps = {"uint8": Quantization(16 / 256, 255), "int8": Quantization(16 / 256, 127)}
    return _normalization(log_softmax_v2_compute, steps, input_x, output_y, axis, impl_mode, beta)


@Operator
def reduce_log_sum_exp_d(
    x: Any,
    y: Any,
    axes: Any,
    keepdims: Any = None,
    kernel_name: str = "reduce_log_sum_exp_d",
    *,
    impl_mode: str = FAST,
) -> Statement:
    """The logarithm of the sum of exponentials over physical axes."""
    compute = reduce_log_sum_exp_d_compute
    return plain_reduction(compute, dtypes.FLOATS, x, y, axes, keepdims, impl_mode)


@Operator
def reduce_log_sum_d(
    x: Any,
    y: Any,
    axes: Any,
    keepdims: Any = None,
    kernel_name: str = "reduce_log_sum_d",
    *,
    impl_mode: str = FAST,
) -> Statement:
    """The logarithm of the sum over physical axes."""
    return plain_reduction(reduce_log_sum_d_compute, dtypes.FLOATS, x, y, axes, keepdims, impl_mode)
