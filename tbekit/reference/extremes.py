"""Finite inputs from the whole range of a float type, which overflow or underflow on the way."""

import math
from typing import Any

import numpy as np

from tbekit.reference.formats import Shape
from tbekit.reference.tensors import Element


def stretched(
    rng: np.random.Generator, values: np.ndarray, source: Element, axes: Shape, data: str
) -> np.ndarray:
    """Ordinary `values`, with most groups along `axes` taken far from 1, each in its own way."""
    top = math.frexp(source.limits[1])[1]
    bottom = 2 - top + int(math.log2(source.epsilon))
    groups = tuple(1 if axis in axes else n for axis, n in enumerate(values.shape))
    x, way = values.astype(np.float64), rng.integers(8, size=groups)

    def powers(shape: Shape, low: int = bottom, high: int = top) -> np.ndarray:
        return rng.integers(low, high, shape)

    if data == "factors":
        # Each power is taken back elsewhere in its group, so that the product may fit.
        drawn = powers(x.shape, -top // 2, top // 2) // (1 + way // 2)
        drawn -= np.roll(drawn, rng.integers(1, 40, len(axes)), axes) if axes else 0
        zeros = (way == 1) & (rng.random(x.shape) < 2 * math.prod(groups) / x.size)
        x = np.where(zeros, 0, np.ldexp(x, drawn * (way > 0)))
    else:
        ends = powers(groups, top - 6), powers(groups, bottom, bottom + 30)
        halfway = (
            powers(groups, top // 2 - 8, top // 2 + 2),
            powers(groups, -top // 2 - 16, -top // 2 + 4),
        )
        choices: Any = 0, powers(groups), powers(x.shape), *ends, *halfway, 2 * bottom
        one_sign = rng.random(groups) < 0.5
        far = np.ldexp(np.where(one_sign, abs(x), x), np.choose(way, choices))
        if data in ("logits", "exponents"):  # a maximum of 0, beside which the rest is small
            gaps = rng.uniform(0, -0.75 * min(bottom, -149), groups) * rng.random(groups)
            lower = x - x.max(axes, keepdims=True)
            far = np.where(way > 3, np.where(lower < 0, lower - gaps, 0), far)
        x = far
    return source.store(x.clip(*source.limits))
