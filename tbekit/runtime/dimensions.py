"""Reads a kernel's run-time sizes from the shapes of a call, and says what does not fit."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tbekit.descriptors.layouts import Shape
from tbekit.descriptors.shapes import shown
from tbekit.descriptors.sizes import Dimension, evaluate, is_fixed
from tbekit.descriptors.tensors import TensorSpec, dimensions_of
from tbekit.errors import TbeError


class Place(NamedTuple):
    input: int
    axis: int


class Dimensions:
    def __init__(self, inputs: tuple[TensorSpec, ...]) -> None:
        self._inputs = inputs
        found: dict[Any, Place] = {}
        for number, spec in enumerate(inputs):
            for axis, extent in enumerate(spec.shape):
                found.setdefault(extent, Place(number, axis))
        # In the binary's order. None is for a hidden one: a blocked array has only its blocks.
        self.places = {each: found.get(each.size) for each in dimensions_of(inputs)}
        self.has_hidden = None in self.places.values()

    def read(self, shapes: Mapping[int, Shape], ori_shape: Shape | None) -> dict[Dimension, int]:
        """From the shapes of inputs by number, among them all that `places` names."""
        for number, shape in shapes.items():
            if not _fits(shape, self._inputs[number].shape):
                raise TbeError(
                    f"input {number} has shape {tuple(shape)}, "
                    f"but the kernel was built for {shown(self._inputs[number].shape)}"
                )
        if ori_shape is not None:
            self._check_ori_shape(ori_shape)
        values = {}
        for dimension, place in self.places.items():
            if place:
                source = f"input {place.input} has shape"
                shape, axis = shapes[place.input], place.axis
            else:
                source = "ori_shape is"
                shape, axis = self._hidden_place(dimension, ori_shape)
            values[dimension] = size = shape[axis]
            if not dimension.low <= size <= dimension.most:
                end = "or more" if dimension.high is None else f"to {dimension.high}"
                raise TbeError(
                    f"{source} {tuple(shape)}, but the kernel's range "
                    f"for axis {axis} is {dimension.low} {end}"
                )
        self._check_agreement(shapes, ori_shape, values)
        return values

    def _check_ori_shape(self, ori_shape: Shape) -> None:
        built = self._inputs[0].ori_shape if self._inputs else None
        if built is None or not _fits(ori_shape, built):
            raise TbeError(
                f"ori_shape is {ori_shape}, but the kernel was built for {built and shown(built)}"
            )

    def _hidden_place(self, dimension: Dimension, ori_shape: Shape | None) -> tuple[Shape, int]:
        first = self._inputs[0]
        if dimension.size not in first.ori_shape:
            raise TbeError(
                f"its size {dimension} is in no array's shape, nor in the first input's ori_shape; "
                "build it with that size fixed"
            )
        if ori_shape is None:
            raise TbeError(
                f"a {first.format} array does not show where its padding starts; "
                f"give ori_shape=, the sizes of {shown(first.ori_shape)} in this call"
            )
        return ori_shape, first.ori_shape.index(dimension.size)

    def _check_agreement(
        self, shapes: Mapping[int, Shape], ori_shape: Shape | None, values: Mapping[Dimension, int]
    ) -> None:
        given = [(f"input {n}", shape, self._inputs[n].shape) for n, shape in shapes.items()]
        if ori_shape is not None:
            given.append(("ori_shape", ori_shape, self._inputs[0].ori_shape))
        for what, shape, built in given:
            if shape != (wanted := tuple([evaluate(extent, values) for extent in built])):
                others = (f"{other} {tuple(its)}" for other, its, _ in given if other != what)
                raise TbeError(
                    f"{what} {tuple(shape)} disagrees with {' and '.join(others) or 'itself'}; "
                    f"it must be {wanted}"
                )


def _fits(shape: Shape, built: Shape) -> bool:
    return len(shape) == len(built) and all(
        size == extent or not is_fixed(extent) for size, extent in zip(shape, built, strict=True)
    )
