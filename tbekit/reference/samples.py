"""Random inputs on which a wrong kernel gives a visibly wrong result."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tbekit.reference.comparison import call_of, edition_of
from tbekit.reference.extremes import stretched
from tbekit.reference.formats import Shape
from tbekit.reference.operators import Fused, Reduction, find, tensors_of
from tbekit.reference.sizes import Unknowns
from tbekit.reference.tensors import Element, Tensor

# For inputs that are summed: the result of n values of size s is about (n**growth * s)**power.
GROWTH_AND_POWER = {
    "terms": (0.5, 1),
    "magnitudes": (1, 1),
    "squared": (0.5, 2),
    "rooted": (0.5, 1),
}
# The share of groups that get a NaN, an infinity or an extreme integer.
SPOILED_SHARE = 0.3
# About how many elements an input has if its sizes are left to chance.
USUAL_ELEMENTS = 50_000


def sample_shape(kernel: Any, seed: int = 0, elements: float = USUAL_ELEMENTS) -> Shape:
    """A logical shape for the first input: within its ranges, and otherwise of about `elements`."""
    unknowns = Unknowns(call_of(kernel))
    return unknowns.ori_shape(unknowns.drawn(np.random.default_rng(seed), elements, {}))


def kinds_of_inputs(kernel: Any) -> list[tuple[bool, bool]]:
    """The values of `hard` and `extreme` on which a kernel must be right."""
    has_range = edition_of(call_of(kernel)) > 1 and "float" in kernel.inputs[0].dtype
    return [(False, False), (True, False), *[(False, True)] * has_range]


def sample_inputs(
    kernel: Any,
    seed: int = 0,
    hard: bool = False,
    ori_shape: Sequence[int] | None = None,
    extreme: bool = False,
) -> tuple[np.ndarray, ...]:
    """NumPy inputs for `kernel`, with NaN or junk as padding.

    Hard ones have ties and a wide range, and here and there NaN, infinities or extreme integers.
    Extreme floats are finite, and come from their type's whole range.
    `ori_shape` is the first one's logical shape, by default `sample_shape(kernel, seed)`.
    """
    unknowns = Unknowns(call_of(kernel))
    sizes = unknowns.drawn(np.random.default_rng(seed), USUAL_ELEMENTS, unknowns.given(ori_shape))
    return sample_call(unknowns.fixed(sizes), seed, hard, extreme)


@np.errstate(all="ignore")
def sample_call(
    call: Mapping[str, Any], seed: int, hard: bool, extreme: bool = False
) -> tuple[np.ndarray, ...]:
    operator, arguments = find(call["op"]), call["arguments"]
    rng = np.random.default_rng(seed)
    if isinstance(operator, Fused):
        # Only the first input is hard, since NaNs from several would leave little to compare.
        kinds = zip(tensors_of(operator, arguments), operator.sources.values(), strict=True)
        return tuple(
            _sample(rng, x, x.element, data, _last_axis(x), hard and not n, extreme and not n)
            for n, (x, data) in enumerate(kinds)
        )
    x = operator.tensor(arguments)
    source = target = Element(x.element.name)
    axes: Shape = ()
    data = operator.data
    if isinstance(operator, Reduction):
        axes = operator.axes(x, arguments)
        output = operator.outputs[-1]
        target = output.element(x.element, arguments.get(output.parameter) or {})
    if source.name == "bool" and data == "any values" and _length(x, axes) > 1:
        data = "mostly true" if "min" in call["op"] else "mostly false"
    return (_sample(rng, x, target, data, axes, hard, extreme),)


def _last_axis(x: Tensor) -> Shape:
    return tuple(range(len(x.shape)))[-1:]


def _length(x: Tensor, axes: Shape) -> int:
    return max(1, math.prod(x.shape[axis] for axis in axes))


def _sample(
    rng: np.random.Generator,
    x: Tensor,
    target: Element,
    data: str,
    axes: Shape,
    hard: bool,
    extreme: bool,
) -> np.ndarray:
    source, length = Element(x.element.name), _length(x, axes)
    values = _ordinary(rng, x.size, x.element, target, data, length)
    if extreme and x.size and source.is_float:
        values = stretched(rng, values.reshape(x.shape), source, axes, data).reshape(-1)
    if hard and x.size:
        values = _harden(rng, values, source, data, length)
    values, real = values.reshape(x.shape), x.format.real()
    if real is not None:
        junk = [np.nan, np.nan, np.inf, -np.inf, 1e4] if source.is_float else source.limits
        values[~real] = rng.choice(np.array(junk, source.dtype), x.size - int(real.sum()))
    return values


def _ordinary(
    rng: np.random.Generator, size: int, source: Element, target: Element, data: str, length: int
) -> np.ndarray:
    stored = Element(source.name)
    low, high = stored.limits

    def chance(probability: float) -> np.ndarray:
        return rng.random(size, np.float32) < probability

    if data in ("mostly true", "mostly false"):
        # About half of the groups hold an exception.
        true = chance(1 - 0.5 ** (1 / length)) ^ (data == "mostly true")
        nonzero = np.array([1, 2, high, low or 128] if high > 1 else [1], stored.dtype)
        return np.where(true, rng.choice(nonzero, size), np.zeros((), stored.dtype))
    if source.name == "bool":
        return chance(0.5)
    noise: Any = rng.standard_normal(size, np.float64 if stored.dtype.itemsize == 8 else np.float32)
    if data == "factors":
        sign = np.where(chance(0.5) & (low < 0), np.int8(-1), np.int8(1))
        if source.is_float:
            return stored.store(sign * np.exp(noise / math.sqrt(length)))
        return stored.store(sign * np.where(chance(2 / length), 2 + abs(noise), 1))
    if data in GROWTH_AND_POWER and source.scale is None:
        growth, power = GROWTH_AND_POWER[data]
        growth = 1 if low == 0 and data == "terms" else growth
        # Small enough that most results fit the output type.
        room = (min(target.limits[1], 2**62) / 4) ** (1 / power) / length**growth
        spread = min(room, 1 if source.is_float else high / 4)
        if not source.is_float and spread < 1:
            return stored.store(chance(spread ** (1 / growth)) * (np.sign(noise) if low else 1))
        return stored.store((abs(noise) if low == 0 else noise) * spread)
    if not source.is_float:
        # A bell curve, so that the extreme of a long group is not simply the type's.
        middle = source.zero_point if data == "terms" and source.scale else (low + high) // 2
        return stored.store(noise * ((high - low) / 12) + middle)
    if data == "positive":
        return stored.store(abs(noise))
    return stored.store(noise * 3 if data in ("logits", "exponents") else noise)


def _harden(
    rng: np.random.Generator, values: np.ndarray, source: Element, data: str, length: int
) -> np.ndarray:
    low, high = source.limits
    groups = values.size / length

    def plant(choices: Any, count: int) -> None:
        places = rng.integers(values.size, size=count)
        # The ends are where peeled heads and masked tails go wrong.
        places[:1] = rng.choice([0, values.size - 1, *places[:1]])
        values[places] = rng.choice(np.array(choices, source.dtype), count)

    if data in ("any values", "logits", "exponents") and source.name != "bool":
        # Few distinct values make ties, and values of one sign expose a zero identity.
        offset = rng.choice([-100, 0, 100]) if low < 0 else 100
        coarse = np.rint(values.astype(np.float64) / (1 if source.is_float else high / 8))
        values = source.store(coarse + offset)
    if source.is_float:
        plant(_wide_values(source, data), rng.poisson(groups / 2))
        if data in ("logits", "exponents"):
            plant([-np.inf, low], rng.poisson(values.size / 4))
    elif source.name != "bool":
        plant([0, 1, high // 2, low // 2], rng.poisson(groups * SPOILED_SHARE))
    spoilers = [np.nan, np.inf, -np.inf] if source.is_float else [low, high, low + 1, high - 1]
    # Spoilers come in pairs at times, which makes inf - inf, a second NaN, or an overflow.
    plant(spoilers, rng.poisson(groups * SPOILED_SHARE) * int(rng.integers(1, 3)))
    return values


def _wide_values(source: Element, data: str) -> list[float]:
    """Finite values far from 1, yet not so far that the order of the work decides the result."""
    low, high = source.limits
    if data in ("any values", "mostly true", "mostly false"):
        tiny = float(np.nextafter(*np.array([0, 1], source.dtype)))
        return [low, high, tiny, -tiny, 0.0, -0.0]
    if data in ("factors", "powered"):
        return [0.0, -0.0, 1 / 16, 16]
    large = min(high, 1e12)
    return [0.0, 1 / large, large, 1000, *([] if data == "positive" else [-large, -1000])]
