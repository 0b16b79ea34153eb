"""Plain Python facts about te tensors."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm import te, tirx

from tbekit.descriptors.layouts import Shape
from tbekit.descriptors.sizes import Extent, Size
from tbekit.errors import TbeError
from tbekit.schedules.ordering import parts_first

Key = tuple[Any, int]
_SIZES: dict[Any, Size] = {}  # by the variables that stand for them in graphs


def key_of(tensor: te.Tensor) -> Key:
    """What to file a tensor under, since TVM refuses to compare those of rank 0."""
    return tensor.op, tensor.value_index


def producers(
    outputs: Sequence[te.Tensor], enter: Callable[[te.Tensor], bool]
) -> Iterator[te.Tensor]:
    """Each tensor once, inputs first. Those under a tensor are skipped where `enter` is false."""
    return parts_first(outputs, lambda t: t.op.input_tensors if enter(t) else (), key_of)


def expression_of(extent: Extent) -> Any:
    """An extent as an int64 in a graph."""
    return _variable(extent) if isinstance(extent, Size) else tirx.const(extent, "int64")


@functools.cache
def _variable(size: Size) -> Any:
    variable = tirx.Var("size", "int64")
    _SIZES[variable] = size
    return variable


def extent_from(value: Any) -> Extent | None:
    """The reverse of `expression_of`. None for any other expression."""
    return int(value) if isinstance(value, int | tirx.IntImm) else _SIZES.get(value)


def shape_of(tensor: te.Tensor) -> Shape:
    shape = tuple(map(extent_from, tensor.shape))
    if None in shape:
        raise TbeError(f"tensor {tensor.name!r} has a symbolic shape; give every size in full")
    return shape


def dtype_of(value: Any) -> str:
    """The dtype of a tensor or an expression."""
    return str(value.dtype if isinstance(value, te.Tensor) else value.ty.dtype)


def row_major_strides(tensor: te.Tensor) -> list[Any]:
    # An empty axis must not zero the strides outside it: a zero stride means a broadcast.
    shape = [extent or 1 for extent in shape_of(tensor)]
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
