"""What `tbekit.torch` needs beyond TBE's operators: gradients by PyTorch's rules, and a layer norm
whose parameters are optional.

The inputs of an operator have one rank. Those with a value for each row have 1 on the reduced axes,
and those with a value for each place in a row have 1 on the others.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

from tvm import te, tirx

from tbekit.descriptors import dtypes
from tbekit.descriptors.tensors import TensorSpec
from tbekit.dsl.numbers import excused, widened
from tbekit.dsl.stages import Axes, Expr, cast, elementwise, extents, like, maximum, product, reduce
from tbekit.ops.entry import Operator, Statement
from tbekit.ops.moments import layer_norm_compute
from tbekit.ops.norms import lp_norm_compute
from tbekit.ops.operands import Input, Output, agree, placeholders
from tbekit.ops.sums import reduce_mean_d_compute
from tbekit.schedules.tensors import dtype_of, shape_of


def _inputs(allowed: Collection[str] = dtypes.FLOATS, /, **fields: Any) -> dict[str, Input]:
    """The inputs that are given, in the kernel's order."""
    inputs = {name: Input(f, name, allowed) for name, f in fields.items() if f is not None}
    for each in inputs.values():
        each.require_plain()
    agree(*inputs.values(), broadcasts=True)
    return inputs


def _stored(result: te.Tensor, fields: Any, name: str) -> dict[te.Tensor, TensorSpec]:
    spec = TensorSpec.plain(shape_of(result), dtype_of(result))
    return Output.floating(fields, name, spec.dtype).described(result, spec)


def _gradient(
    compute: Callable[..., te.Tensor], grad_x: Any, axes: Any, **fields: Any
) -> Statement:
    """`compute` takes the inputs, x first, in the type that they are computed in, then the axes."""
    inputs = _inputs(**fields)
    wide = inputs["grad"].spec.dtype
    tensors = (widened(each.tensor, wide) for each in inputs.values())
    result = compute(*tensors, inputs["x"].physical_axes(axes, "axes"))
    return Statement(placeholders(*inputs.values()), _stored(result, grad_x, "grad_x"))


def _where(condition: Expr, value: Expr) -> Expr:
    return tirx.Select(condition, value, like(value, 0))


def _is_zero(value: Expr) -> Expr:
    return tirx.EQ(value, like(value, 0))


def _sign(value: Expr) -> Expr:
    zero, one = like(value, 0), like(value, 1)
    return tirx.Select(value > zero, one, _where(value < zero, like(value, -1)))


def _count(flag: Callable[..., Expr], axes: Axes, *tensors: te.Tensor) -> te.Tensor:
    return _row_sum(lambda *values: _where(flag(*values), like(values[0], 1)), axes, *tensors)


def _shared_among_ties(
    x: te.Tensor, y: te.Tensor, grad: te.Tensor, axes: Axes, nan_ties: bool
) -> te.Tensor:
    def ties(value: Expr, extreme: Expr) -> Expr:
        equal = tirx.EQ(value, extreme)
        return tirx.Or(equal, tirx.isnan(value)) if nan_ties else equal

    share = elementwise(tirx.Div, grad, _count(ties, axes, x, y))
    # A product, so that a row with no tie is NaN throughout.
    return elementwise(lambda v, top, s: _where(ties(v, top), like(v, 1)) * s, x, y, share)


@Operator
def extreme_grad(
    x: Any, y: Any, grad: Any, grad_x: Any, axes: Any, nan_ties: bool, kernel_name: str
) -> Statement:
    """grad, shared evenly by the elements equal to y, which is their maximum or minimum."""

    def compute(x: te.Tensor, y: te.Tensor, grad: te.Tensor, axes: Axes) -> te.Tensor:
        return _shared_among_ties(x, y, grad, axes, nan_ties)

    return _gradient(compute, grad_x, axes, x=x, y=y, grad=grad)


@Operator
def index_grad(places: Any, index: Any, grad: Any, grad_x: Any, kernel_name: str) -> Statement:
    """grad where `places`, which counts along the reduced axis, equals the row's index."""
    inputs = _inputs(dtypes.NUMBERS, places=places, index=index, grad=grad)
    counted, chosen, value = (each.tensor for each in inputs.values())
    shape = [b if a == 1 else a for a, b in zip(shape_of(counted), shape_of(value), strict=True)]
    whole = te.compute(extents(shape), lambda *_: tirx.const(0, "int32"))
    result = elementwise(
        lambda _, place, i, g: _where(tirx.EQ(place, i.astype(dtype_of(place))), g),
        whole,
        counted,
        chosen,
        widened(value),
    )
    return Statement(placeholders(*inputs.values()), _stored(result, grad_x, "grad_x"))


def _row_sum(term: Callable[..., Expr], axes: Axes, *tensors: te.Tensor) -> te.Tensor:
    return reduce(te.sum, elementwise(term, *tensors), axes, keepdims=True)


@Operator
def softmax_backward(x: Any, grad: Any, grad_x: Any, axes: Any, kernel_name: str) -> Statement:
    """x * (grad - the sum of x * grad), where x is a softmax.

    An x near 1 has lost the digits of 1 - x, so the sum of the others stands in for that.
    """

    def is_minor(share: Expr) -> Expr:
        return tirx.Not(share > like(share, 0.75))

    def slope(share: Expr, g: Expr, expected: Expr, rest: Expr, of_rest: Expr) -> Expr:
        return share * tirx.Select(is_minor(share), g - expected, g * rest - of_rest)

    def compute(x: te.Tensor, grad: te.Tensor, axes: Axes) -> te.Tensor:
        terms = (
            tirx.Mul,
            lambda s, _: _where(is_minor(s), s),
            lambda s, g: _where(is_minor(s), s * g),
        )
        return elementwise(slope, x, grad, *(_row_sum(term, axes, x, grad) for term in terms))

    return _gradient(compute, grad_x, axes, x=x, grad=grad)


@Operator
def log_softmax_backward(x: Any, grad: Any, grad_x: Any, axes: Any, kernel_name: str) -> Statement:
    """grad - exp(x) * the sum of grad, where x is a log-softmax. An x near 0 is taken apart."""

    def is_major(log: Expr) -> Expr:
        return log > like(log, -0.25)

    def complement(log: Expr) -> Expr:
        """1 - exp(log), in which the logarithm undoes the rounding of the power."""
        power, one = te.exp(log), like(log, 1)
        ratio = log / tirx.Select(power < one, te.log(power), like(log, -1))
        return tirx.Select(power < one, one - power, one) * ratio

    def slope(log: Expr, g: Expr, total: Expr, of_rest: Expr, rest: Expr) -> Expr:
        major = is_major(log)
        return tirx.Select(major, g * rest, g) - te.exp(log) * tirx.Select(major, of_rest, total)

    def unless_faint(rest: Expr, others: Expr) -> Expr:
        return tirx.Select(rest < like(rest, 2**-14), others, rest)

    underflows = Input(x, "x", dtypes.FLOATS).spec.dtype == "float16"

    def compute(x: te.Tensor, grad: te.Tensor, axes: Axes) -> te.Tensor:
        total = _row_sum(lambda g: g, axes, grad)
        of_rest = _row_sum(lambda log, g: _where(tirx.Not(is_major(log)), g), axes, x, grad)
        rest = elementwise(complement, _row_sum(lambda log: _where(is_major(log), log), axes, x))
        if underflows:  # near 0 a float16 has no digits left, but the other logarithms do
            others = _row_sum(lambda log: _where(tirx.Not(is_major(log)), te.exp(log)), axes, x)
            rest = elementwise(unless_faint, rest, others)
        return elementwise(slope, x, grad, total, of_rest, rest)

    return _gradient(compute, grad_x, axes, x=x, grad=grad)


@Operator
def log_sum_exp_grad(x: Any, grad: Any, grad_x: Any, axes: Any, kernel_name: str) -> Statement:
    """grad * softmax(x), and 0 at -inf. The rounded result of the forward pass would not do."""

    def share(g: Expr, top: Expr, total: Expr) -> Expr:
        return g / tirx.Select(tirx.EQ(te.abs(top), like(top, math.inf)), like(g, 1), total)

    def compute(x: te.Tensor, grad: te.Tensor, axes: Axes) -> te.Tensor:
        peak = reduce(maximum, x, axes, keepdims=True)
        powers = elementwise(lambda v, top: te.exp(v - top), x, peak)
        shares = elementwise(share, grad, peak, reduce(te.sum, powers, axes, keepdims=True))
        real = elementwise(lambda v, e: _where(tirx.NE(v, like(v, -math.inf)), e), x, powers)
        return elementwise(tirx.Mul, real, shares)

    return _gradient(compute, grad_x, axes, x=x, grad=grad)


@Operator
def norm_grad(x: Any, grad: Any, grad_x: Any, axes: Any, p: Any, kernel_name: str) -> Statement:
    """grad * sign(x) * (|x| / its p-norm) ** (p - 1), and 0 where x is 0.

    The norm is found anew, since it may not fit the type that its gradient fits.
    """
    order = float(p)

    def slope(value: Expr, norm: Expr, g: Expr) -> Expr:
        size, ratio = te.abs(value), te.abs(value) / norm
        fits = tirx.And(ratio > like(size, 1e-300), ratio < like(size, 1e300))
        log = te.log(tirx.Select(fits, ratio, size)) - _where(tirx.Not(fits), te.log(norm))
        root = te.exp(log * like(size, (order - 1) / 2))  # which g may bring back into range
        flat = tirx.Or(_is_zero(value), _is_zero(norm))
        return _where(tirx.Not(flat), _sign(value) * root) * g * _where(tirx.Not(flat), root)

    def compute(x: te.Tensor, grad: te.Tensor, axes: Axes) -> te.Tensor:
        if order == 1:
            return elementwise(lambda v, g: _sign(v) * g, x, grad)
        dtype = dtype_of(x) if order == 2 or math.isinf(order) else "float64"
        norm = lp_norm_compute(x, axes, True, dtype, order, epsilon=0.0)
        if math.isinf(order):
            shares = _shared_among_ties(elementwise(te.abs, x), norm, grad, axes, nan_ties=True)
            return elementwise(lambda v, share: _sign(v) * share, x, shares)
        if order == 2:
            shares = elementwise(lambda g, n: _where(tirx.Not(_is_zero(n)), g / n), grad, norm)
            return elementwise(tirx.Mul, x, shares)
        return elementwise(slope, cast(x, dtype), norm, cast(grad, dtype))

    return _gradient(compute, grad_x, axes, x=x, grad=grad)


@Operator
def prod_grad(x: Any, grad: Any, grad_x: Any, axes: Any, kernel_name: str) -> Statement:
    """grad times the product of the other elements of the row, which may hold zeros."""

    def others(factor: Expr, value: Expr, total: Expr, zeros: Expr) -> Expr:
        own = _where(_is_zero(value), like(value, 1))
        return tirx.Select(zeros > own, _where(tirx.isnan(total), total), total / factor)

    def compute(x: te.Tensor, grad: te.Tensor, axes: Axes) -> te.Tensor:
        factors = cast(elementwise(lambda v: tirx.Select(_is_zero(v), like(v, 1), v), x), "float64")
        whole = reduce(product, factors, axes, keepdims=True)
        total = elementwise(tirx.Mul, whole, cast(grad, "float64"))
        return elementwise(others, factors, x, total, _count(_is_zero, axes, x))

    return _gradient(compute, grad_x, axes, x=x, grad=grad)


def _parameter(inputs: dict[str, Input], name: str, x: te.Tensor, absent: float) -> te.Tensor:
    """A layer norm's weight or bias, in the shape and type of x."""
    if name not in inputs:
        return elementwise(lambda v: like(v, absent), x)
    return elementwise(lambda _, p: p, x, cast(inputs[name].tensor, dtype_of(x)))


@Operator
def affine_layer_norm(
    x: Any,
    y: Any,
    axes: Any,
    epsilon: float,
    kernel_name: str,
    weight: Any = None,
    bias: Any = None,
) -> Statement:
    """x normalized along the axes, times weight, plus bias."""
    inputs = _inputs(x=x, weight=weight, bias=bias)
    data = widened(inputs["x"].tensor)
    gamma, beta = _parameter(inputs, "weight", data, 1), _parameter(inputs, "bias", data, 0)
    axes = inputs["x"].physical_axes(axes, "axes")
    result = layer_norm_compute(data, gamma, beta, axes, epsilon)[0]
    return Statement(placeholders(*inputs.values()), _stored(result, y, "y"))


@Operator
def layer_norm_grad(
    x: Any,
    grad: Any,
    grad_x: Any,
    center: Any,
    root: Any,
    lean: Any,
    axes: Any,
    epsilon: float,
    kernel_name: str,
    weight: Any = None,
) -> Statement:
    """The gradient of x, then for each row what normalizes it: (x - center) * root**2 - lean.

    A mean would be too coarse beside a small spread, and a reciprocal deviation may not fit.
    """
    inputs = _inputs(x=x, grad=grad, weight=weight)
    data, axes = widened(inputs["x"].tensor), inputs["x"].physical_axes(axes, "axes")
    incoming = cast(inputs["grad"].tensor, dtype_of(data))
    weighted = elementwise(tirx.Mul, incoming, _parameter(inputs, "weight", data, 1))

    def average(terms: te.Tensor) -> te.Tensor:
        return reduce_mean_d_compute(terms, axes, keepdims=True)

    # One sweep finds all four averages, since each is about the rough mean, and corrected after.
    rough = elementwise(_as_stored, average(data))
    offsets = elementwise(tirx.Sub, data, rough)
    bias, shift = average(offsets), average(weighted)
    squares, products = (average(elementwise(tirx.Mul, offsets, t)) for t in (offsets, weighted))
    factor = elementwise(
        lambda s, b: te.rsqrt(tirx.max(s - b * b, like(s, 0)) + like(s, epsilon)), squares, bias
    )
    # Rows of zeros are common here. An underflow's error grows with the square of the factor, so
    # up to 2**11 it stays below the least normal number.
    shift, products = (
        elementwise(lambda t, f: excused(t, f <= like(f, 2**11)), t, factor)
        for t in (shift, products)
    )
    tilt = elementwise(lambda p, b, s, f: (p - b * s) * f * f, products, bias, shift, factor)
    result = elementwise(
        lambda g, o, b, s, t, f: (g - s - (o - b) * t) * f,
        *(weighted, offsets, bias, shift, tilt, factor),
    )
    outputs = _stored(result, grad_x, "grad_x")
    outputs |= _stored(rough, center, "center") | _stored(
        elementwise(te.sqrt, factor), root, "root"
    )
    outputs |= _stored(elementwise(tirx.Mul, bias, factor), lean, "lean")
    return Statement(placeholders(*inputs.values()), outputs)


def _as_stored(value: Expr) -> Expr:
    """Rounded to its type, even in a row that is done again in wider numbers."""
    bits = tirx.reinterpret(f"int{8 * dtypes.itemsize(dtype_of(value))}", value)
    return tirx.reinterpret(dtype_of(value), bits)


@Operator
def affine_grad(
    x: Any,
    grad: Any,
    center: Any,
    root: Any,
    lean: Any,
    grad_weight: Any,
    grad_bias: Any,
    axes: Any,
    kernel_name: str,
) -> Statement:
    """The gradients of a layer norm's weight and bias, which are sums over its rows."""
    inputs = _inputs(x=x, grad=grad, center=center, root=root, lean=lean)
    data, incoming, *moments = (
        cast(t.tensor, inputs["center"].spec.dtype) for t in inputs.values()
    )
    normed = inputs["x"].physical_axes(axes, "axes")
    rows = [axis for axis in range(len(data.shape)) if axis not in normed]
    products = elementwise(
        lambda v, g, c, r, b: g * ((v - c) * r * r - b), data, incoming, *moments
    )
    outputs = _stored(reduce(te.sum, products, rows, False), grad_weight, "grad_weight")
    outputs |= _stored(reduce(te.sum, incoming, rows, False), grad_bias, "grad_bias")
    return Statement(placeholders(*inputs.values()), outputs)
