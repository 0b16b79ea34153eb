"""Reads a kernel's run-time sizes from the shapes of a call, and says what does not fit."""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

from tbekit.descriptors.layouts import Shape
from tbekit.descriptors.shapes import UNKNOWN_SIZE, shown
from tbekit.descriptors.sizes import Dimension, Extent, dimension_of, evaluate
from tbekit.descriptors.tensors import TensorSpec, dimensions_of
from tbekit.errors import TbeError

Sizes = Sequence[int]  # one for each dimension, in the binary's order


class Place(NamedTuple):
    input: int
    axis: int


class Pattern:
    """A shape as a kernel was built for it, made ready to be filled in quickly."""

    def __init__(self, shape: Shape, dimensions: Sequence[Dimension]) -> None:
        def formula(extent: Extent) -> Callable[[Sizes], int]:
            if isinstance(extent, int):
                return lambda _: extent
            if dimension := dimension_of(extent):
                return itemgetter(dimensions.index(dimension))
            return lambda sizes: evaluate(extent, dict(zip(dimensions, sizes, strict=True)))

        self.shown = shown(shape)
        self._formulas = list(map(formula, shape))

    def at(self, sizes: Sizes) -> Shape:
        return tuple([formula(sizes) for formula in self._formulas])

    def admits(self, shape: Shape) -> bool:
        return len(shape) == len(self.shown) and all(
            [ours in (size, UNKNOWN_SIZE) for size, ours in zip(shape, self.shown, strict=True)]
        )


class Dimensions:
    def __init__(self, inputs: tuple[TensorSpec, ...]) -> None:
        found: dict[Extent, Place] = {}
        for number, spec in enumerate(inputs):
            for axis, extent in enumerate(spec.shape):
                found.setdefault(extent, Place(number, axis))
        # None is for a hidden one: a blocked array shows only how many blocks it has.
        self.places = {each: found.get(each.size) for each in dimensions_of(inputs)}
        self.has_hidden = None in self.places.values()
        self._shapes = [self.pattern(spec.shape) for spec in inputs]
        self._first_ori_shape = inputs[0].ori_shape if inputs else ()
        self._ori_shape = self.pattern(self._first_ori_shape)

    def pattern(self, shape: Shape) -> Pattern:
        return Pattern(shape, list(self.places))

    def read(self, shapes: Mapping[int, Shape], ori_shape: Shape | None) -> Sizes:
        """From the shapes of inputs by number, among them all that `places` names."""
        given = [(number, shape, self._shapes[number]) for number, shape in shapes.items()]
        named = given if ori_shape is None else [*given, (None, ori_shape, self._ori_shape)]
        for number, shape, pattern in named:
            if not pattern.admits(shape):
                raise TbeError(
                    f"{_has(number, shape)}, but the kernel was built for {pattern.shown}"
                )
        sizes = []
        for dimension, place in self.places.items():
            if place:
                (number, axis), shape = place, shapes[place.input]
            else:
                number, (shape, axis) = None, self._hidden_place(dimension, ori_shape)
            if not dimension.low <= shape[axis] <= dimension.most:
                end = "or more" if dimension.high is None else f"to {dimension.high}"
                raise TbeError(
                    f"{_has(number, shape)}, but the kernel's range "
                    f"for axis {axis} is {dimension.low} {end}"
                )
            sizes.append(shape[axis])
        for number, shape, pattern in named:
            if shape != pattern.at(sizes):
                others = " and ".join(_has(n, its) for n, its, _ in named if n != number)
                raise TbeError(
                    f"{_has(number, shape)}, but it must be {pattern.at(sizes)}, since {others}"
                )
        return sizes

    def _hidden_place(self, dimension: Dimension, ori_shape: Shape | None) -> tuple[Shape, int]:
        if dimension.size not in self._first_ori_shape:
            raise TbeError(
                f"its size {dimension} is in no array's shape, nor in the first input's ori_shape; "
                "build it with that size fixed"
            )
        if ori_shape is None:
            raise TbeError(
                "a blocked array does not show where its padding starts; "
                f"give ori_shape=, the sizes of {self._ori_shape.shown} in this call"
            )
        return ori_shape, self._first_ori_shape.index(dimension.size)


def _has(number: int | None, shape: Shape) -> str:
    return f"{'ori_shape is' if number is None else f'input {number} has shape'} {tuple(shape)}"
