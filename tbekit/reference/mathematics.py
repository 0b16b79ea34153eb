"""What each operator computes, and how far from that a right kernel may be."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tbekit.reference import integers
from tbekit.reference.formats import Shape
from tbekit.reference.groups import Groups, extremes
from tbekit.reference.tensors import Element

# The error allowed in a sum, as a share of the sum of magnitudes, by accumulator type.
SUM_ERROR = {"float32": 1e-6, "float64": 1e-13}


@dataclass(frozen=True)
class Estimate:
    """A true result, and the error allowed before it is rounded to the output type."""

    value: Any
    slack: Any = 0.0


@dataclass(frozen=True)
class Problem(Groups):
    source: Element
    target: Element
    arguments: dict[str, Any]

    @property
    def working(self) -> np.finfo:
        """The least precise type that a kernel may compute in."""
        wide = self.source.name == "float64" or self.source.is_exact
        return np.finfo(np.float64 if wide else np.float32)

    @property
    def sum_error(self) -> float:
        precise = self.arguments.get("impl_mode") == "high_precision"
        return SUM_ERROR["float64" if precise else self.working.dtype.name]

    @property
    def epsilon(self) -> float:
        return float(self.working.eps)

    @property
    def is_exact(self) -> bool:
        return self.source.is_exact and self.target.is_exact

    @property
    def wraps(self) -> bool:
        return self.is_exact and "int64" in (self.source.name, self.target.name)

    @property
    def keeps_range(self) -> bool:
        """Whether a result must be right even if it overflows or underflows on the way."""
        return bool(self.arguments.get("edition", 1) > 1)

    @property
    def floats(self) -> np.ndarray:
        return self.values.astype(np.result_type(self.values, np.float64), copy=False)

    def accurate_sum(self, terms: Any) -> np.ndarray:
        # The judge must be more accurate than the kernel it judges.
        dtype = np.longdouble if self.sum_error == SUM_ERROR["float64"] else np.float64
        return self.sum(terms, dtype).astype(np.result_type(self.values, np.float64))


def listed_axes(given: Any, rank: int) -> Shape:
    listed = [] if given is None else np.atleast_1d(given).tolist()
    return tuple(sorted({axis % rank for axis in listed} or range(rank)))


def _from_integers(p: Problem, exact: np.ndarray) -> Estimate:
    if p.is_exact:
        return Estimate(integers.wrap(exact) if p.wraps else exact)
    value = exact.astype(np.float64)
    return Estimate(value, np.where(abs(value) > 2**53, p.epsilon * abs(value), 0.0))


def scaled(p: Problem, estimate: Estimate, factor: Any) -> Estimate:
    value = estimate.value * factor
    rounding = 2 * p.epsilon * abs(value) + float(p.working.smallest_subnormal)
    return Estimate(value, estimate.slack * abs(factor) + rounding)


def total(p: Problem) -> Estimate:
    if p.source.is_exact:
        return _from_integers(p, integers.total(p, p.values))
    return Estimate(p.accurate_sum(p.values), p.sum_error * p.sum(abs(p.values)))


def _has_exact_terms(p: Problem) -> bool:
    """The squares and magnitudes of int64 go through float64 on the way to a float."""
    return p.source.is_exact and (p.is_exact or p.source.name != "int64")


def total_of_magnitudes(p: Problem) -> Estimate:
    if _has_exact_terms(p):
        return _from_integers(p, integers.total(p, integers.magnitudes(p.values)))
    value = p.accurate_sum(abs(p.floats))
    return Estimate(value, p.sum_error * value)


def total_of_squares(p: Problem) -> Estimate:
    if _has_exact_terms(p):
        return _from_integers(p, integers.total_of_squares(p))
    value = p.accurate_sum(np.square(p.floats))
    lost = min(p.length, 8) if p.keeps_range else p.length  # squares that may underflow
    underflow = lost * float(p.working.smallest_subnormal)
    return Estimate(value, max(p.sum_error, p.epsilon) * value + underflow * (value > 0))


def half_total_of_squares(p: Problem) -> Estimate:
    return scaled(p, total_of_squares(p), 0.5)


def mean(p: Problem) -> Estimate:
    if p.is_exact:
        return Estimate(integers.truncated_quotient(integers.total(p, p.values), p.count))
    return scaled(p, total(p), np.float64(1) / p.count)


def norm(p: Problem) -> Estimate:
    if p.is_exact:
        root = integers.rounded_root(integers.total_of_squares(p))
        # From 2**52 on, a root need only be as accurate as a float64 sum.
        size = root.astype(np.float64)
        return Estimate(root, np.where(size < 2**52, 0.0, p.sum_error * size))
    squares = total_of_squares(p)
    value = np.sqrt(squares.value)
    if p.keeps_range:
        share = max(p.sum_error, p.epsilon) / 2 + p.epsilon
        return Estimate(value, share * value + float(p.working.smallest_subnormal) * (value > 0))
    return Estimate(value, np.sqrt(squares.value + squares.slack) - value + p.epsilon * value)


def _unbounded_product(p: Problem) -> np.ndarray:
    """Fractions are multiplied a few hundred at a time, and their powers of two added apart."""
    kept = [1 if axis in p.axes else n for axis, n in enumerate(p.values.shape)]
    rows = np.moveaxis(p.filled(p.floats, 1), p.axes, range(-len(p.axes), 0))
    fractions, powers = np.frexp(rows.reshape(math.prod(kept), p.length))
    power = powers.sum(1, np.int64)
    while fractions.shape[1] > 512:
        starts = np.arange(0, fractions.shape[1], 512)
        fractions, powers = np.frexp(np.multiply.reduceat(fractions, starts, 1))
        power += powers.sum(1)
    return np.asarray(np.ldexp(fractions.prod(1), power.clip(-2000, 2000))).reshape(kept)


def product(p: Problem) -> Estimate:
    value = _unbounded_product(p)
    if not p.is_exact:
        # Each multiplication rounds by half a unit, in the kernel and here.
        share = p.length * (p.epsilon + np.finfo(np.float64).eps) / 2
        return Estimate(
            value, share * abs(value) + float(p.working.smallest_subnormal) * (value != 0)
        )
    wrapped = p.fold(np.multiply, p.values, 1, np.int64)
    if p.wraps:
        return Estimate(wrapped)
    return Estimate(np.where(abs(value) < 2**62, wrapped, np.where(value < 0, -(2**62), 2**62)))


def maximum(p: Problem) -> Estimate:
    return Estimate(p.max(p.values))


def minimum(p: Problem) -> Estimate:
    # Bools are loaded as bytes, whose identity is 255.
    least = p.min(p.values)
    return Estimate(np.minimum(least, 1) if p.source.name == "bool" else least)


def any_true(p: Problem) -> Estimate:
    return Estimate(p.fold(np.logical_or, p.values != 0, False))


def all_true(p: Problem) -> Estimate:
    return Estimate(p.fold(np.logical_and, p.values != 0, True))


# Padding only ever follows the real elements of an axis, so it loses every tie.
def index_of_maximum(p: Problem) -> Estimate:
    (axis,) = p.axes
    return Estimate(p.filled(p.values, extremes(p.values.dtype)[0]).argmax(axis, keepdims=True))


def index_of_minimum(p: Problem) -> Estimate:
    (axis,) = p.axes
    return Estimate(p.filled(p.values, extremes(p.values.dtype)[1]).argmin(axis, keepdims=True))


def log_of_total(p: Problem) -> Estimate:
    inner = total(p)
    value = np.log(inner.value)
    slack = -np.log1p(-inner.slack / abs(inner.value)) + 4 * p.epsilon * (1 + abs(value))
    # When the terms cancel to within the sum's error, even its sign is open.
    return Estimate(value, np.where(abs(inner.value) < inner.slack, np.inf, slack))


def lp_norm(p: Problem) -> Estimate:
    power = float(p.arguments.get("p", 2))
    sizes = abs(p.values)
    if power >= 2**31 - 1:
        result = Estimate(p.max(sizes))
    elif power <= 1 - 2**31:
        result = Estimate(p.min(sizes))
    elif power == 0:
        count = p.sum(sizes != 0).astype(np.float64)
        result = Estimate(count, p.sum_error * count)
    elif power in (1, 2):
        result = total_of_magnitudes(p) if power == 1 else norm(p)
    else:
        leading = p.max(sizes) if power > 0 else p.min(sizes)
        unit = np.where(np.isfinite(leading) & (leading > 0), leading, 1)
        value = unit * p.accurate_sum((sizes / unit) ** power) ** (1 / power)
        # A power is exp(p * log x), so the rounding of a logarithm becomes a relative error.
        powered = value / unit if p.source.name == "float64" else value
        logarithms = 4 + 2 * abs(np.log(powered)) + math.log(p.length + 1) / abs(power)
        share = (p.sum_error + 4 * p.epsilon) / abs(power) + p.epsilon * logarithms
        result = Estimate(value, share * value + float(p.working.smallest_subnormal) * (value > 0))
    floor = p.arguments.get("epsilon", 1e-12)
    slack = np.where(result.value <= floor, p.epsilon * abs(floor), result.slack)
    return Estimate(np.maximum(result.value, floor), slack)


def caffe_reduction(p: Problem) -> Estimate:
    operations = {1: total, 2: total_of_magnitudes, 3: total_of_squares, 4: mean}
    return scaled(p, operations[p.arguments.get("operation", 1)](p), p.arguments.get("coeff", 1.0))


def _exp_error(p: Problem) -> float:
    """The relative error allowed in a sum of exponentials, or in its logarithm."""
    return SUM_ERROR[p.working.dtype.name]


def _rounding_error(p: Problem) -> float:
    """Twice what PyTorch loses by rounding to the output type, less that rounding itself."""
    return p.target.epsilon / 2


def _shifted(p: Problem) -> np.ndarray:
    """beta * x less its maximum. Scaling comes last, so that it cannot overflow upwards."""
    beta = p.arguments.get("beta", 1.0)
    signed = -p.values if beta < 0 else p.values
    return p.filled((signed - p.max(signed)) * abs(beta), -np.inf)


def softmax(p: Problem) -> Estimate:
    shifted = _shifted(p)
    value = np.exp(shifted)
    value /= p.accurate_sum(value)
    # Rounding x - max, as PyTorch does too, changes exp of it in step with its size.
    plain = p.arguments.get("beta", 1.0) == 1 and p.working.bits == 32 and p.source.is_float
    shifted *= -p.epsilon * (1 if plain else 4)
    shifted += _exp_error(p) + _rounding_error(p)
    # At -inf this is NaN, which allows no error.
    shifted *= value
    shifted += float(p.working.smallest_normal)
    return Estimate(value, shifted)


def excess(p: Problem, shifted: np.ndarray) -> Estimate:
    """The sum of exp(shifted), less the 1 of its maximum. Near 0 it is right to its own size."""
    others = np.where(shifted >= 0, 0.0, np.exp(shifted))
    value = p.accurate_sum(others) + (p.sum(shifted >= 0) - 1)
    # Each term has the error of a softmax's.
    shares = 2 * _exp_error(p) - 4 * p.epsilon * np.where(others > 0, shifted, 0)
    slack = np.minimum(p.sum(others * shares) + float(p.working.smallest_normal), _exp_error(p))
    is_small = p.keeps_range & (value < 0.25)
    return Estimate(value, np.where(is_small, slack, _exp_error(p)))


def log_softmax(p: Problem) -> Estimate:
    value = _shifted(p)
    rest = excess(p, value)
    value -= np.log1p(rest.value)
    return Estimate(value, rest.slack - (4 * p.epsilon + _rounding_error(p)) * value)


def log_sum_exp(p: Problem) -> Estimate:
    peak = p.max(p.values)
    rest = excess(p, p.filled(p.values - peak, -np.inf))
    log = np.where(np.isfinite(peak), np.log1p(rest.value), 0.0)
    rounding = (4 * p.epsilon + _rounding_error(p)) * abs(peak + log)
    slack = np.maximum(rest.slack, _exp_error(p) * (abs(peak) >= 1))
    return Estimate(peak + log, slack + rounding + p.epsilon * log)
