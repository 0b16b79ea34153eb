"""The mathematics of operators with several inputs, or with outputs of several shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tbekit.reference import mathematics as m
from tbekit.reference.formats import CHANNEL_BLOCKED, Shape
from tbekit.reference.tensors import Tensor

Arguments = Mapping[str, Any]


@dataclass(frozen=True)
class Operand:
    tensor: Tensor
    values: np.ndarray

    def over(self, axes: Sequence[int], arguments: Arguments) -> m.Problem:
        element, real = self.tensor.element, self.tensor.format.real()
        # Terms are formed in the working type, whatever they are summed in.
        arguments = {**arguments, "impl_mode": None}
        return m.Problem(self.values, tuple(axes), real, element, element, arguments)


@dataclass(frozen=True)
class Result:
    estimate: m.Estimate
    shape: Shape
    padding: Any = None
    dtype: str | None = None  # its default type, if not the first input's
    axes: Shape = ()  # those that were reduced


def _each_element(p: m.Problem, value: np.ndarray, slack: np.ndarray) -> Result:
    slack = slack + float(p.working.smallest_normal)
    return Result(m.Estimate(value, slack), value.shape, None if p.real is None else ~p.real)


def _each_group(
    p: m.Problem, estimate: m.Estimate, keepdims: bool, x: Operand | None = None
) -> Result:
    """`x` is the operand whose blocks the result keeps."""
    kept = np.shape(estimate.value)
    shape = kept if keepdims else tuple(n for axis, n in enumerate(kept) if axis not in p.axes)
    padding = x.tensor.format.padding_after(p.axes) if x else None
    return Result(estimate, shape, padding, axes=p.axes)


def _along_original_axes(x: Operand, arguments: Arguments) -> m.Problem:
    axes = m.listed_axes(arguments.get("axis", -1), len(x.tensor.format.ori_shape))
    return x.over(x.tensor.format.physical_axes(axes), arguments)


def softmax_grad(arguments: Arguments, softmax: Operand, grad: Operand) -> list[Result]:
    p, s, g = _along_original_axes(softmax, arguments), softmax.values, grad.values
    total = m.total(replace(p, values=s * g))
    value = s * (g - total.value)
    return [_each_element(p, value, abs(s) * 1.2 * total.slack + 2 * p.epsilon * abs(value))]


def log_softmax_grad(arguments: Arguments, grad: Operand, logs: Operand) -> list[Result]:
    p, powers = _along_original_axes(grad, arguments), np.exp(logs.values)
    total = m.total(p)
    value = grad.values - powers * total.value
    slack = powers * (total.slack + 4 * p.epsilon * abs(total.value)) + p.epsilon * abs(value)
    return [_each_element(p, value, slack)]


def cross_entropy(arguments: Arguments, features: Operand, labels: Operand) -> list[Result]:
    logits, weights = np.broadcast_arrays(features.values, labels.values)
    p = replace(features.over([1], arguments), values=logits)
    logs, softmax = m.log_softmax(p), m.softmax(p)
    terms = np.where(weights == 0, 0.0, -weights * logs.value)
    total = m.total(replace(p, values=terms))
    slack = total.slack + p.sum(np.where(weights == 0, 0.0, abs(weights) * logs.slack))
    if not p.keeps_range:  # whether a sum this large overflows depends on its order
        slack = np.where(p.sum(abs(terms)) > p.working.max / 2, np.inf, slack)
    gradient = softmax.value - weights
    return [
        _each_group(p, m.Estimate(total.value, slack), keepdims=logits.ndim == 4),
        _each_element(p, gradient, np.nan_to_num(softmax.slack) + p.epsilon * abs(gradient)),
    ]


def layer_norm(arguments: Arguments, x: Operand, gamma: Operand, beta: Operand) -> list[Result]:
    form = x.tensor.format
    rank = len(form.ori_shape)
    stored = x.over([], arguments)
    axes = tuple(range(arguments["begin_norm_axis"] % rank, rank))
    p = replace(stored, values=form.unpack(x.values), axes=axes, real=None)
    mean = m.mean(p)
    offsets = p.values - mean.value
    variance = m.mean(replace(p, values=offsets**2))
    normal = offsets / np.sqrt(variance.value + arguments.get("epsilon", 1e-12))
    # The error goes with the spread alone, however large the mean is.
    slack = 2 * p.sum_error * (abs(normal) + 1) * abs(gamma.values) + p.epsilon * abs(beta.values)
    return [
        _each_element(stored, form.pack(normal * gamma.values + beta.values), form.pack(slack)),
        _each_group(p, mean, keepdims=True),
        _each_group(p, m.Estimate(variance.value, 2 * variance.slack), keepdims=True),
    ]


def bn_training_reduce(arguments: Arguments, x: Operand) -> list[Result]:
    form, rank = x.tensor.format, x.values.ndim
    in_blocks = form.name in CHANNEL_BLOCKED
    if in_blocks:
        channels = {CHANNEL_BLOCKED[form.name].index("C"), rank - 1}
    else:
        channels = {1 if form.name == "ND" else form.name.index("C")}
    p = x.over([axis for axis in range(rank) if axis not in channels], arguments)
    totals = (_each_group(p, total(p), in_blocks, x) for total in (m.total, m.total_of_squares))
    return [replace(total, dtype=p.working.dtype.name) for total in totals]


def square_sum_v2(arguments: Arguments, x: Operand) -> list[Result]:
    p, squares = x.over(m.listed_axes(arguments["attr1"], x.values.ndim), arguments), x.values**2
    return [
        _each_group(p, m.total_of_squares(p), bool(arguments.get("attr2", True)), x),
        _each_element(p, squares, p.epsilon * squares),
    ]


def square_sum_all(arguments: Arguments, *inputs: Operand) -> list[Result]:
    problems = (x.over(range(x.values.ndim), arguments) for x in inputs)
    return [
        replace(_each_group(p, m.total_of_squares(p), keepdims=False), dtype=p.source.name)
        for p in problems
    ]
