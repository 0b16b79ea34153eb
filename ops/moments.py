"""Layer normalization, and the operators that give several sums and squares at once."""

import math
from dataclasses import replace
from typing import Any

from tvm import te

from tbekit import dsl
from tbekit.descriptors import dtypes
from tbekit.descriptors.attributes import parse_axis, parse_flag, parse_real
from tbekit.descriptors.layouts import CHANNEL_BLOCKED, Layout
from tbekit.descriptors.shapes import shown
from tbekit.descriptors.tensors import TensorSpec
from tbekit.dsl.numbers import converted, widened
from tbekit.dsl.stages import Axes, cast, reduce
from tbekit.errors import TbeError
from tbekit.ops.entry import Operator, Statement
from tbekit.ops.operands import FAST, Input, Output, agree, placeholders
from tbekit.schedules.blocked import blocked_as_plain, plain_as_blocked
from tbekit.schedules.tensors import dtype_of, shape_of

Tensors = tuple[te.Tensor, ...]


def layer_norm_compute(
    x: te.Tensor,
    gamma: te.Tensor,
    beta: te.Tensor,
    axes: Axes,
    epsilon: float = 1e-12,
    count: int | None = None,
) -> Tensors:
    """y, the mean and the variance, in the type they are computed in.

    `count` is the number of elements along `axes`, if some of them are padding.
    """
    x, shape = widened(x), shape_of(x)
    count = math.prod(shape[axis] for axis in axes) if count is None else count

    def average(terms: te.Tensor) -> te.Tensor:
        total = dsl.sum(terms, axes, keepdims=True)
        return dsl.vdiv(total, dsl.broadcast(count, total.shape, dtype_of(x)))

    # Rounding the mean leaves a bias that matters beside a small spread. The second pass finds it.
    rough = average(x)
    offsets = dsl.vsub(x, dsl.broadcast(rough, shape))
    bias = average(offsets)
    variance = dsl.vrelu(dsl.vsub(average(dsl.vmul(offsets, offsets)), dsl.vmul(bias, bias)))
    scale = dsl.vrsqrt(dsl.vadds(variance, epsilon))
    normal = dsl.vmul(dsl.vsub(offsets, dsl.broadcast(bias, shape)), dsl.broadcast(scale, shape))
    gamma, beta = (dsl.broadcast(cast(p, dtype_of(x)), shape) for p in (gamma, beta))
    mean = dsl.vcmpsel(dsl.vabs(rough), math.inf, "lt", dsl.vadd(rough, bias), rough)
    return dsl.vmla(normal, gamma, beta), mean, variance


@Operator
def layer_norm(
    input_x: Any,
    input_gamma: Any,
    input_beta: Any,
    output_y: Any,
    output_mean: Any,
    output_variance: Any,
    begin_norm_axis: int,
    begin_params_axis: int,
    epsilon: float = 1e-12,
    kernel_name: str = "layer_norm",
    impl_mode: str = FAST,
) -> Statement:
    """x normalized over its original axes from `begin_norm_axis`, then the mean and variance."""
    x = Input(input_x, "input_x", dtypes.FLOATS)
    gamma = Input(input_gamma, "input_gamma", dtypes.FLOATS)
    beta = Input(input_beta, "input_beta", dtypes.FLOATS)
    agree(x, gamma, beta)
    shape, layout = x.spec.ori_shape, x.spec.layout
    normed = range(parse_axis(begin_norm_axis, shape, "begin_norm_axis"), len(shape))
    trailing = shape[parse_axis(begin_params_axis, shape, "begin_params_axis") :]
    if parse_real(epsilon, "epsilon") < 0:
        raise TbeError(f"epsilon {epsilon} is negative; give 0 or more")
    for parameter in (gamma, beta):
        parameter.require_plain()
        if parameter.spec.shape != trailing:
            raise TbeError(
                f"{parameter.name} has shape {shown(parameter.spec.shape)}; "
                f"give {shown(trailing)}, which is {shown(shape)} from begin_params_axis on"
            )
    y, mean, variance = layer_norm_compute(
        x.at_precision(FAST if impl_mode == "keep_fp16" else impl_mode),
        plain_as_blocked(dsl.broadcast(gamma.tensor, shape), layout),
        plain_as_blocked(dsl.broadcast(beta.tensor, shape), layout),
        layout.physical_axes(normed),
        epsilon,
        math.prod(shape[normed.start :]),
    )
    outputs = Output.floating(output_y, "output_y", x.spec.dtype).described(y, x.spec)
    for statistic, fields, name in (
        (mean, output_mean, "output_mean"),
        (variance, output_variance, "output_variance"),
    ):
        outputs |= _in_plain_rows(
            statistic, Output.floating(fields, name, x.spec.dtype), layout, normed
        )
    return Statement(placeholders(x, gamma, beta), outputs)


def _in_plain_rows(
    statistic: te.Tensor, output: Output, layout: Layout, normed: range
) -> dict[te.Tensor, TensorSpec]:
    """One value for each row, stored without blocks or padding."""
    shape = (*layout.logical_shape[: normed.start], *[1] * len(normed))
    digits = tuple(replace(d, extent=1) if d.axis in normed else d for d in layout.digits)
    rows = blocked_as_plain(converted(statistic, output.dtype), Layout(shape, digits))
    [spec] = output.described(rows, TensorSpec.plain(shape, output.dtype)).values()
    return {rows: spec}


def _squares(x: te.Tensor) -> te.Tensor:
    return dsl.vmul(widened(x), widened(x))


def bn_training_reduce_compute(x: te.Tensor, axes: Axes, keepdims: bool = False) -> Tensors:
    """The sum and the sum of squares, in the type they are computed in."""
    return tuple(reduce(te.sum, terms, axes, keepdims) for terms in (widened(x), _squares(x)))


@Operator
def bn_training_reduce(
    x: Any,
    sum: Any,
    square_sum: Any,
    kernel_name: str = "bn_training_reduce",
    *,
    impl_mode: str = FAST,
) -> Statement:
    """The sum and the sum of squares of each channel, as float32. ND has its channels on axis 1."""
    source = Input(x, "x", dtypes.FLOATS)
    spec, in_blocks = source.spec, source.spec.format in CHANNEL_BLOCKED
    if in_blocks:
        channels = {spec.format.replace("C1", "C").index("C"), len(spec.shape) - 1}
    elif spec.format == "ND" and len(spec.shape) >= 2:
        channels = {1}
    elif spec.format != "ND" and len(spec.format) == len(spec.shape) and spec.format.isalpha():
        channels = {spec.format.index("C")}
    else:
        raise TbeError(
            f"x of shape {spec.shape} and format {spec.format} has no channel axis; "
            "use a format such as NCHW or NC1HWC0, at its own rank"
        )
    axes = [axis for axis in range(len(spec.shape)) if axis not in channels]
    totals = bn_training_reduce_compute(source.at_precision(impl_mode), axes, keepdims=in_blocks)
    default = "float64" if spec.dtype == "float64" else "float32"
    first, second = (
        Output.floating(fields, name, default).described(total, spec, axes)
        for total, fields, name in zip(
            totals, (sum, square_sum), ("sum", "square_sum"), strict=True
        )
    )
    return Statement(placeholders(source), first | second)


def square_sum_v2_compute(x: te.Tensor, axes: Axes, keepdims: bool = True) -> Tensors:
    """The sum of squares and the squares, in the type they are computed in."""
    squares = _squares(x)
    return reduce(te.sum, squares, axes, keepdims), squares


@Operator
def square_sum_v2(
    input_x: Any,
    output1: Any,
    output2: Any,
    attr1: Any,
    attr2: Any = True,
    kernel_name: str = "square_sum_v2",
    *,
    impl_mode: str = FAST,
) -> Statement:
    """The sum of squares, then the squares. attr1 is the physical axes, and attr2 keepdims."""
    x = Input(input_x, "input_x", dtypes.FLOATS)
    axes, keepdims = x.physical_axes(attr1, "attr1"), parse_flag(attr2, "attr2")
    total, squares = square_sum_v2_compute(x.at_precision(impl_mode), axes, keepdims)
    first = Output.floating(output1, "output1", x.spec.dtype).described(total, x.spec, axes)
    second = Output.floating(output2, "output2", x.spec.dtype).described(squares, x.spec)
    return Statement(placeholders(x), first | second)


def square_sum_all_compute(*tensors: te.Tensor) -> Tensors:
    """The sum of squares of each tensor, in the type it is computed in."""
    return tuple(reduce(te.sum, _squares(x), range(len(x.shape)), False) for x in tensors)


@Operator
def square_sum_all(
    input_x: Any,
    input_y: Any,
    output_x: Any,
    output_y: Any,
    kernel_name: str = "square_sum",
    *,
    impl_mode: str = FAST,
) -> Statement:
    """The sum of all the squares of x, and that of y."""
    inputs = Input(input_x, "input_x", dtypes.FLOATS), Input(input_y, "input_y", dtypes.FLOATS)
    totals = square_sum_all_compute(*(x.at_precision(impl_mode) for x in inputs))
    outputs: dict[te.Tensor, TensorSpec] = {}
    for x, total, fields, name in zip(
        inputs, totals, (output_x, output_y), ("output_x", "output_y"), strict=True
    ):
        every = range(len(x.spec.shape))
        outputs |= Output.floating(fields, name, x.spec.dtype).described(total, x.spec, every)
    return Statement(placeholders(*inputs), outputs)
