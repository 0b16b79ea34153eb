"""Maxima and minima, where they are, and any and all."""

from collections.abc import Callable
from typing import Any

from tvm import te, tirx

from tbekit.descriptors import dtypes
from tbekit.descriptors.attributes import parse_axis
from tbekit.descriptors.sizes import most
from tbekit.dsl.numbers import comparable, converted
from tbekit.dsl.stages import (
    Axes,
    Expr,
    by_row,
    cast,
    elementwise,
    highest,
    like,
    lowest,
    maximum,
    minimum,
    reduce,
    reduce_axes,
)
from tbekit.errors import TbeError
from tbekit.ops.entry import Operator, Statement
from tbekit.ops.operands import (
    Compute,
    Input,
    Output,
    output_fields,
    output_like,
    reduction_statement,
)
from tbekit.schedules.tensors import dtype_of


def reduce_max_d_compute(
    x: te.Tensor, axes: Axes, keepdims: bool = False, dtype: str | None = None
) -> te.Tensor:
    if dtype_of(x) == "bool":
        return reduce_any_d_compute(x, axes, keepdims, dtype)
    return converted(reduce(maximum, comparable(x), axes, keepdims), dtype or dtype_of(x))


def reduce_min_d_compute(
    x: te.Tensor, axes: Axes, keepdims: bool = False, dtype: str | None = None
) -> te.Tensor:
    if dtype_of(x) == "bool":
        return reduce_all_d_compute(x, axes, keepdims, dtype)
    return converted(reduce(minimum, comparable(x), axes, keepdims), dtype or dtype_of(x))


def _truth(reducer: Any, x: te.Tensor, axes: Axes, keepdims: bool, dtype: str | None) -> te.Tensor:
    x = comparable(x)
    flag_type = {1: "uint8", 4: "int32", 8: "int64"}[dtypes.itemsize(dtype_of(x))]  # as wide as x
    flags = elementwise(lambda v: v.astype("bool").astype(flag_type), x)
    found = elementwise(lambda flag: flag > like(flag, 0), reduce(reducer, flags, axes, keepdims))
    return converted(found, dtype or "bool")


def reduce_any_d_compute(
    x: te.Tensor, axes: Axes, keepdims: bool = False, dtype: str | None = None
) -> te.Tensor:
    return _truth(maximum, x, axes, keepdims, dtype)


def reduce_all_d_compute(
    x: te.Tensor, axes: Axes, keepdims: bool = False, dtype: str | None = None
) -> te.Tensor:
    return _truth(minimum, x, axes, keepdims, dtype)


def _extreme_and_index(
    as_good: Callable[[Expr, Expr], Expr],
    worst: Callable[[Any], Expr],
    x: te.Tensor,
    axis: int,
    keepdims: bool,
    index_dtype: str,
) -> tuple[te.Tensor, te.Tensor]:
    """The first NaN, or else the first of the best values, as (index, value)."""
    x = comparable(x)

    def holds(first: Expr, second: Expr) -> Expr:
        return (
            tirx.Or(as_good(first, second), tirx.isnan(first))
            if dtypes.is_float(dtype_of(x))
            else as_good(first, second)
        )

    def better(a: Any, b: Any) -> tuple[Expr, ...]:
        keep = tirx.Select(a[0] <= b[0], holds(a[1], b[1]), tirx.Not(holds(b[1], a[1])))
        return tuple(tirx.Select(keep, mine, other) for mine, other in zip(a, b, strict=True))

    # The identity ties only with a row of the worst value, whose answer is index 0 too.
    reducer = te.comm_reducer(better, lambda _, t: (tirx.const(0, "int64"), worst(t)), name="arg")
    inner = reduce_axes(x, [axis])

    def row(at: list[Expr]) -> Expr:
        return reducer((inner[axis].var.astype("int64"), x(*at)), axis=inner[axis])

    index, value = by_row(row, x, [axis], keepdims, inner)
    return cast(index, index_dtype), value


def arg_max_with_value_compute(
    x: te.Tensor, axis: int, keepdims: bool = False, index_dtype: str = "int32"
) -> tuple[te.Tensor, te.Tensor]:
    return _extreme_and_index(tirx.GE, lowest, x, axis, keepdims, index_dtype)


def arg_min_with_value_compute(
    x: te.Tensor, axis: int, keepdims: bool = False, index_dtype: str = "int32"
) -> tuple[te.Tensor, te.Tensor]:
    return _extreme_and_index(tirx.LE, highest, x, axis, keepdims, index_dtype)


def arg_max_d_compute(
    x: te.Tensor, axis: int, keepdims: bool = False, index_dtype: str = "int32"
) -> te.Tensor:
    return arg_max_with_value_compute(x, axis, keepdims, index_dtype)[0]


def arg_min_d_compute(
    x: te.Tensor, axis: int, keepdims: bool = False, index_dtype: str = "int32"
) -> te.Tensor:
    return arg_min_with_value_compute(x, axis, keepdims, index_dtype)[0]


def _extreme(compute: Compute, x: Input, y: Output, axes: Axes, keepdims: Any) -> Statement:
    extreme = compute(x.tensor, axes, bool(keepdims), x.spec.dtype)
    return Statement({x.placeholder: x.spec}, y.selected(extreme, x.spec, axes))


@Operator
def reduce_max_d(
    x: Any, y: Any, axis: Any, keepdims: Any = False, kernel_name: str = "reduce_max_d"
) -> Statement:
    """The maximum over physical axes. NaN propagates."""
    source = Input(x, "x", quantizable=True)
    result, axes = output_like(source, y, "y"), source.physical_axes(axis, "axis")
    return _extreme(reduce_max_d_compute, source, result, axes, keepdims)


@Operator
def reduce_min_d(
    input_min: Any,
    output_min: Any,
    axis: Any,
    keep_dims: Any = None,
    kernel_name: str = "reduce_min_d",
) -> Statement:
    """The minimum over physical axes. NaN propagates."""
    x = Input(input_min, "input_min", quantizable=True)
    y, axes = output_like(x, output_min, "output_min"), x.physical_axes(axis, "axis")
    return _extreme(reduce_min_d_compute, x, y, axes, keep_dims)


def _logical(compute: Compute, x: Input, y: Any, name: str, axes: Any, keepdims: Any) -> Statement:
    default = x.spec.dtype if x.spec.dtype in ("int8", "uint8") else "bool"
    result = Output.parse(y, name, default, dtypes.ALL)
    return reduction_statement(compute, x, result, x.physical_axes(axes, "axes"), keepdims)


@Operator
def reduce_any_d(
    x: Any, y: Any, axes: Any, keepdims: Any = None, kernel_name: str = "reduce_any_d"
) -> Statement:
    """1 where any element along the physical axes is non-zero, and 0 elsewhere."""
    return _logical(reduce_any_d_compute, Input(x, "x"), y, "y", axes, keepdims)


@Operator
def reduce_all_d(
    input_data: Any,
    output_data: Any,
    axes: Any,
    keepdims: Any = None,
    kernel_name: str = "reduce_all_d",
) -> Statement:
    """1 where every element along the physical axes is non-zero, and 0 elsewhere."""
    x = Input(input_data, "input_data")
    return _logical(reduce_all_d_compute, x, output_data, "output_data", axes, keepdims)


def _arg(
    compute: Callable[..., tuple[te.Tensor, te.Tensor]],
    x: Any,
    dimension: Any,
    keepdims: Any,
    **wanted: Any,
) -> Statement:
    """`wanted` holds the index's dict, and the value's if that is an output too."""
    source = Input(x, "x", quantizable=True)
    axis = parse_axis(dimension, source.spec.shape, "dimension")
    name, fields = next(iter(wanted.items()))
    fields = output_fields(fields, name)
    # TBE's callers often repeat the input's dict here, so any type but int64 means int32.
    asked = dtypes.parse_dtype(fields.get("dtype") or "int32", f"{name} dtype")
    index_dtype = "int64" if asked == "int64" else "int32"
    source.limit(axis, 1, 2**31 if index_dtype == "int32" else None)
    spec = source.spec
    extent = spec.shape[axis]
    if extent == 0:
        raise TbeError(f"dimension {dimension} of shape {spec.shape} is empty, so it has no index")
    if most(extent) - 1 > dtypes.integer_range(index_dtype)[1]:
        raise TbeError(
            f"dimension {dimension} has {extent} elements, too many for int32 indices; "
            f"give {name} the dtype int64"
        )
    index, value = compute(source.tensor, axis, bool(keepdims), index_dtype)
    outputs = Output.parse({"shape": fields.get("shape")}, name, index_dtype).described(
        index, spec, [axis]
    )
    if "value" in wanted:
        result = output_like(source, wanted["value"], "value")
        outputs |= result.selected(value, spec, [axis])
    return Statement({source.placeholder: spec}, outputs)


@Operator
def arg_max_d(
    x: Any, y: Any, dimension: int, kernel_name: str = "arg_max_d", *, keepdims: Any = None
) -> Statement:
    """The index of the first NaN, or else of the first maximum, along one physical axis."""
    return _arg(arg_max_with_value_compute, x, dimension, keepdims, y=y)


@Operator
def arg_min_d(
    x: Any, y: Any, dimension: int, kernel_name: str = "arg_min_d", *, keepdims: Any = None
) -> Statement:
    """The index of the first NaN, or else of the first minimum, along one physical axis."""
    return _arg(arg_min_with_value_compute, x, dimension, keepdims, y=y)


@Operator
def arg_max_with_value(
    x: Any,
    index: Any,
    value: Any,
    dimension: int,
    kernel_name: str = "arg_max_with_value",
    *,
    keepdims: Any = None,
) -> Statement:
    """As arg_max_d, followed by the maximum itself."""
    return _arg(arg_max_with_value_compute, x, dimension, keepdims, index=index, value=value)


@Operator
def arg_min_with_value(
    x: Any,
    index: Any,
    value: Any,
    dimension: int,
    kernel_name: str = "arg_min_with_value",
    *,
    keepdims: Any = None,
) -> Statement:
    """As arg_min_d, followed by the minimum itself."""
    return _arg(arg_min_with_value_compute, x, dimension, keepdims, index=index, value=value)
