"""A call with -1 in its shapes, made into a call of fixed shapes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tbekit.errors import TbeError
from tbekit.reference.formats import Format, Shape
from tbekit.reference.operators import Fused, Reduction, find, sources_of, tensors_of
from tbekit.reference.tensors import Tensor

Call = Mapping[str, Any]
# Inputs that go together share their logical axes, counted from the last: (group, axis).
Key = tuple[int, int]
Bounds = tuple[int, float]
Sizes = dict[Key, int]
MOST_ELEMENTS = 2**40


@dataclass(frozen=True)
class _Input:
    source: str
    tensor: Tensor
    keys: tuple[Key, ...]
    bounds: tuple[Bounds, ...]  # of each logical axis


class Unknowns:
    """The sizes that a call leaves open, and the values that each may take."""

    def __init__(self, call: Call) -> None:
        self.call, operator, arguments = call, find(call["op"]), call["arguments"]
        apart = isinstance(operator, Fused) and operator.shapes == "unrelated"
        broadcasts = isinstance(operator, Fused) and operator.shapes == "broadcast"
        self._inputs = []
        for place, (source, x) in enumerate(
            zip(sources_of(operator), tensors_of(operator, arguments), strict=True)
        ):
            bounds = _logical_bounds(x, (arguments[source] if source else arguments).get("range"))
            if isinstance(operator, Reduction) and operator.needs_elements:
                for axis in {x.format.owners[p] for p in operator.axes(x, arguments)}:
                    if axis is not None:
                        bounds[axis] = max(bounds[axis][0], 1), bounds[axis][1]
            keys = tuple((place * apart, axis) for axis in range(-len(bounds), 0))
            self._inputs.append(_Input(source, x, keys, tuple(bounds)))
        self.bounds: dict[Key, Bounds] = {}
        for operand in self._inputs:
            for key, (low, high) in zip(operand.keys, operand.bounds, strict=True):
                if not (broadcasts and low == high == 1):
                    least, most = self.bounds.get(key, (0, math.inf))
                    self.bounds[key] = max(low, least), min(high, most)

    def __bool__(self) -> bool:
        return any(-1 in (*x.tensor.shape, *x.tensor.format.ori_shape) for x in self._inputs)

    @property
    def hidden_by_padding(self) -> bool:
        """Whether the first array cannot show its own logical shape."""
        form = self._inputs[0].tensor.format
        return any(form.ori_shape[axis] == -1 for axis in form.blocks)

    @property
    def ori_bounds(self) -> list[Bounds]:
        """The least and the greatest size of each logical axis of the first input."""
        return self._joint_bounds(self._inputs[0])

    def given(self, ori_shape: Sequence[int] | None) -> Sizes:
        """The sizes that the first input's logical shape states."""
        if ori_shape is None:
            return {}
        first, bounds = self._inputs[0], self.ori_bounds
        if len(ori_shape) != len(bounds) or not all(
            low <= n <= high for n, (low, high) in zip(ori_shape, bounds, strict=True)
        ):
            ranges = ", ".join(_in_words(*pair) for pair in bounds)
            raise TbeError(f"{self.call['op']} takes the sizes ({ranges}), not {tuple(ori_shape)}")
        if math.prod(max(n, 1) for n in ori_shape) > MOST_ELEMENTS:
            raise TbeError(f"{tuple(ori_shape)} has too many elements; the limit is 2**40")
        return _open_sizes(first, dict(enumerate(ori_shape)))

    def seen(self, shapes: Sequence[Shape]) -> Sizes:
        """The sizes that arrays of these physical shapes show."""
        sizes: Sizes = {}
        for operand, shape in zip(self._inputs, shapes, strict=False):
            form = operand.tensor.format
            extents = zip(form.owners, shape, strict=False)
            whole = {axis: n for axis, n in extents if axis is not None and axis not in form.blocks}
            sizes = _open_sizes(operand, whole) | sizes
        return sizes

    def drawn(self, rng: np.random.Generator, elements: float, chosen: Sizes) -> Sizes:
        """`chosen`, and random values for the other sizes: about `elements` in all, if it fits."""
        sizes = {key: low for key, (low, _) in self.bounds.items()} | chosen
        free = [key for key, (low, high) in self.bounds.items() if low < high and key not in chosen]
        for left, place in zip(range(len(free), 0, -1), rng.permutation(len(free)), strict=True):
            key = free[place]
            others = math.prod(max(n, 1) for k, n in sizes.items() if k != key and k[0] == key[0])
            wanted = (elements / others) ** (rng.beta(1, left - 1) if left > 1 else 1)
            low, high = self.bounds[key]
            sizes[key] = int(min(max(round(wanted), low), high))
        return sizes

    def ori_shape(self, sizes: Sizes) -> Shape:
        return self._logical_shape(self._inputs[0], sizes)

    def fixed(self, sizes: Sizes) -> Call:
        """The call, with every -1 of its inputs replaced."""
        if not self:
            return self.call
        arguments = dict(self.call["arguments"])
        for operand in self._inputs:
            form, ori_shape = operand.tensor.format, self._logical_shape(operand, sizes)
            stored = Format(form.name, ori_shape, form.ori_format, (1, *operand.tensor.shape)[-1])
            free = [low < high for low, high in self._joint_bounds(operand)]
            places = enumerate(operand.tensor.shape, -len(stored.shape))
            varying = {p for p, n in places if n == -1 and free[form.owners[p] or 0]}
            shapes = {"shape": stored.shape, "ori_shape": ori_shape, "varying": varying}
            if operand.source:
                arguments[operand.source] = {**arguments[operand.source], **shapes}
            else:
                arguments |= shapes
        return {**self.call, "arguments": arguments}

    def _joint_bounds(self, operand: _Input) -> list[Bounds]:
        pairs = zip(operand.keys, operand.bounds, strict=True)
        return [self.bounds[key] if low < high else (low, high) for key, (low, high) in pairs]

    def _logical_shape(self, operand: _Input, sizes: Sizes) -> Shape:
        shape = []
        for key, (low, high) in zip(operand.keys, self._joint_bounds(operand), strict=True):
            if low < high and key not in sizes:
                raise TbeError(
                    f"{self.call['op']}: the arrays do not show the logical shape "
                    f"{operand.tensor.format.ori_shape} in full; give ori_shape"
                )
            shape.append(sizes[key] if low < high else low)
        return tuple(shape)


def _in_words(low: int, high: float) -> str:
    return f"{low}" if low == high else f"{low} or more" if high == math.inf else f"{low} to {high}"


def _open_sizes(operand: _Input, extents: Mapping[int, int]) -> Sizes:
    bounds = operand.bounds
    return {operand.keys[a]: int(n) for a, n in extents.items() if bounds[a][0] < bounds[a][1]}


def _logical_bounds(x: Tensor, ranges: Any) -> list[Bounds]:
    """A range is of a physical axis, so that of a blocked axis counts its blocks."""
    bounds: list[Bounds] = []
    stated = ranges or [(0, None)] * len(x.shape)
    for axis, extent in enumerate(x.format.ori_shape):
        place, block = x.format.owners.index(axis), x.format.blocks.get(axis, 1)
        if extent != -1:
            bounds.append((extent, extent))
            continue
        low, high = (x.shape[place],) * 2 if x.shape[place] != -1 else stated[place]
        bounds.append((max(0, (low - 1) * block + 1), math.inf if high is None else high * block))
    return bounds


def fixed_call(call: Call, arrays: Sequence[Any], ori_shape: Sequence[int] | None) -> Call:
    """`call` at the sizes of `arrays`. `ori_shape` is the first one's logical shape."""
    unknowns = Unknowns(call)
    return unknowns.fixed(unknowns.seen([np.shape(a) for a in arrays]) | unknowns.given(ori_shape))


def keywords(kernel: Any, ori_shape: Sequence[int] | None) -> dict[str, Any]:
    """What a kernel needs beside its arrays."""
    needed = ori_shape is not None and Unknowns(kernel.call).hidden_by_padding
    return {"ori_shape": ori_shape} if needed else {}
