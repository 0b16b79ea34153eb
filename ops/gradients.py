"""The gradients of softmax and log-softmax, and the cross entropy with its gradient."""

from typing import Any

from tvm import te, tirx

from tbekit import dsl
from tbekit.descriptors import dtypes
from tbekit.descriptors.tensors import TensorSpec
from tbekit.dsl.numbers import converted, widened
from tbekit.dsl.stages import Axes, Expr, cast, elementwise, largest_number, like, reduce
from tbekit.errors import TbeError
from tbekit.ops.entry import Operator, Statement
from tbekit.ops.exponentials import log_of_total, total_and_excess
from tbekit.ops.operands import FAST, Input, Output, agree, is_precise, placeholders, require_alike
from tbekit.schedules.tensors import dtype_of, shape_of


def _row_sum(terms: te.Tensor, axes: Axes, precise: bool) -> te.Tensor:
    """The sum along `axes`, in the type of the terms. Only a precise sum's total is float64."""
    total = reduce(te.sum, cast(terms, "float64") if precise else terms, axes, keepdims=True)
    return cast(total, dtype_of(terms))


def softmax_grad_compute(
    softmax: te.Tensor, grad: te.Tensor, axes: Axes, dtype: str | None = None, precise: bool = False
) -> te.Tensor:
    dtype = dtype or dtype_of(softmax)
    softmax, grad = widened(softmax, dtype), widened(grad, dtype)
    expected = dsl.broadcast(_row_sum(dsl.vmul(softmax, grad), axes, precise), grad.shape)
    return converted(dsl.vmul(softmax, dsl.vsub(grad, expected)), dtype)


def log_softmax_grad_compute(
    grad: te.Tensor, logs: te.Tensor, axes: Axes, dtype: str | None = None, precise: bool = False
) -> te.Tensor:
    dtype = dtype or dtype_of(grad)
    grad, logs = widened(grad, dtype), widened(logs, dtype)
    total = dsl.broadcast(_row_sum(grad, axes, precise), grad.shape)
    return converted(dsl.vsub(grad, dsl.vmul(dsl.vexp(logs), total)), dtype)


def softmax_cross_entropy_with_logits_compute(
    features: te.Tensor, labels: te.Tensor, precise: bool = False
) -> tuple[te.Tensor, te.Tensor]:
    """The loss, with axis 1 kept, and its gradient. Both are in the type they are computed in."""
    shape = dsl.util.broadcast_shapes(features.shape, labels.shape)[2]
    features, labels = (dsl.broadcast(widened(x), shape) for x in (features, labels))
    peak = reduce(largest_number, features, [1], keepdims=True)
    shifted = dsl.vsub(features, dsl.broadcast(peak, shape))
    sums = total_and_excess(cast(shifted, "float64") if precise else shifted, [1], keepdims=True)
    total, rest = (cast(each, dtype_of(shifted)) for each in sums)
    surprise = dsl.vsub(dsl.broadcast(elementwise(log_of_total, total, rest), shape), shifted)
    # A class that is masked with -inf, and has no weight, must not make the loss NaN.
    terms = dsl.vcmpsel(labels, 0, "eq", 0, dsl.vmul(labels, surprise))

    def slope(value: Expr, label: Expr, others: Expr, share: Expr) -> Expr:
        # A probability near 1 has lost the digits that its distance from a label of 1 needs.
        dominates = tirx.And(value >= like(value, 0), others < like(value, 0.5))
        near_one = like(value, 1) - label - others * share
        return tirx.Select(dominates, near_one, te.exp(value) * share - label)

    backprop = elementwise(slope, shifted, labels, rest, dsl.vrec(total))
    return _row_sum(terms, [1], precise), backprop


def _gradient(
    compute: Any, first: Input, second: Input, y: Output, axis: Any, impl_mode: Any
) -> Statement:
    require_alike(first, second, "dtype", "shape", "layout")
    axes = first.original_axes(axis, "axis")
    result = compute(first.tensor, second.tensor, axes, y.dtype, is_precise(impl_mode))
    return Statement(placeholders(first, second), y.described(result, first.spec))


@Operator
def softmax_grad(
    softmax: Any,
    grad_softmax: Any,
    grad_x: Any,
    axis: Any = -1,
    kernel_name: str = "softmax_grad",
    impl_mode: str = "high_precision",
) -> Statement:
    """s * (g - the sum of s * g along original axes), where s is a softmax and g its gradient."""
    s = Input(softmax, "softmax", dtypes.FLOATS)
    g = Input(grad_softmax, "grad_softmax", dtypes.FLOATS)
    y = Output.floating(grad_x, "grad_x", s.spec.dtype)
    return _gradient(softmax_grad_compute, s, g, y, axis, impl_mode)


@Operator
def log_softmax_grad(
    input_dy: Any,
    input_x: Any,
    output_z: Any,
    axis: Any = -1,
    kernel_name: str = "log_softmax_grad",
    *,
    impl_mode: str = FAST,
) -> Statement:
    """dy - exp(x) * the sum of dy along original axes, where x is a log-softmax."""
    dy, x = Input(input_dy, "input_dy", dtypes.FLOATS), Input(input_x, "input_x", dtypes.FLOATS)
    z = Output.floating(output_z, "output_z", dy.spec.dtype)
    return _gradient(log_softmax_grad_compute, dy, x, z, axis, impl_mode)


@Operator
def softmax_cross_entropy_with_logits(
    input_features: Any,
    input_labels: Any,
    output_loss: Any,
    output_backprop: Any,
    kernel_name: str = "softmax_cross_entropy_with_logits",
    impl_mode: str = FAST,
) -> Statement:
    """The loss over axis 1, then softmax - labels. The inputs broadcast to rank 2 or 4."""
    features = Input(input_features, "input_features", dtypes.FLOATS)
    labels = Input(input_labels, "input_labels", dtypes.FLOATS)
    require_alike(features, labels, "dtype")
    for x in (features, labels):
        x.require_plain()
    agree(features, labels, broadcasts=True)
    shape = tuple(dsl.util.broadcast_shapes(features.spec.shape, labels.spec.shape)[2])
    if len(shape) not in (2, 4):
        raise TbeError(f"the inputs broadcast to {shape}; give rank 2 or 4, with classes on axis 1")
    spec = TensorSpec.plain(shape, features.spec.dtype)
    loss, backprop = softmax_cross_entropy_with_logits_compute(
        features.tensor, labels.tensor, is_precise(impl_mode)
    )
    if len(shape_of(loss)) == 2:
        loss = reduce(te.sum, loss, [1], keepdims=False)  # of one term, to drop the axis
    outputs = (
        Output.floating(output_loss, "output_loss", spec.dtype).described(loss, spec, [1]),
        Output.floating(output_backprop, "output_backprop", spec.dtype).described(backprop, spec),
    )
    return Statement(placeholders(features, labels), outputs[0] | outputs[1])
