"""The shapes in TBE's dicts, where -1 is a size that is known only at run time."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from tbekit.descriptors.attributes import is_integer, is_sequence
from tbekit.descriptors.layouts import Shape, make_layout
from tbekit.descriptors.sizes import MAX_ELEMENTS, Dimension, Extent, Size, atoms_of, least, most
from tbekit.errors import TbeError

MAX_RANK = 32
UNKNOWN_SIZE, UNKNOWN_RANK = -1, -2


def shown(shape: Shape) -> tuple[int, ...]:
    """The shape as a dict spells it."""
    return tuple(UNKNOWN_SIZE if isinstance(extent, Size) else extent for extent in shape)


def reduced_shape(shape: Sequence[Any], axes: Collection[int], keepdims: bool) -> Shape:
    return tuple([1 if a in axes else n for a, n in enumerate(shape) if keepdims or a not in axes])


def ranges(shape: Shape) -> list[tuple[int, int | None]]:
    def has_end(extent: Any) -> bool:
        return all(
            atom.high is not None if isinstance(atom, Dimension) else all(map(has_end, atom.args))
            for atom in atoms_of(extent)
        )

    return [(least(extent), most(extent) if has_end(extent) else None) for extent in shape]


def narrowed(extent: Extent, low: int, high: int | None, name: str = "") -> Extent | None:
    """An entry of a shape, held to a range as well. None if that leaves it no value."""
    [(own_low, own_high)] = ranges((extent,))
    low = max(low, own_low)
    high = min((end for end in (high, own_high) if end is not None), default=None)
    if high is not None and high < low:
        return None
    return Dimension(name or str(extent), low, high).size


def _entries(value: Any, what: str) -> Shape:
    entries = value[: MAX_RANK + 1] if is_sequence(value) else [None]
    if not all(is_integer(extent) or isinstance(extent, Size) for extent in entries):
        raise TbeError(f"{what} {value!r} is not a shape; give a list or tuple of integers")
    if len(value) > MAX_RANK:
        raise TbeError(f"{what} has rank {len(value)}; the limit is {MAX_RANK}")
    return tuple(extent if isinstance(extent, Size) else int(extent) for extent in value)


def parse_shape(value: Any, what: str) -> Shape:
    """A shape without -1."""
    shape = _entries(value, what)
    if any(least(extent) < 0 for extent in shape):
        raise TbeError(f"{what} {shape} has a negative dimension; give every size in full")
    if math.prod(max(least(extent), 1) for extent in shape) > MAX_ELEMENTS:
        raise TbeError(f"{what} {shown(shape)} has too many elements; the limit is 2**40")
    return shape


def _with_dimensions(value: Any, what: str, prefix: str) -> Shape:
    shape = _entries(value, what)
    if UNKNOWN_RANK in shape:
        raise TbeError(
            f"{what} {shape} has an unknown rank (-2), which is not supported; "
            "give one entry for each axis, with -1 where its size varies"
        )
    if any(least(extent) < UNKNOWN_SIZE for extent in shape):
        raise TbeError(f"{what} {shape} has a negative dimension; give a size, or -1 if it varies")
    return tuple(
        Dimension(f"{prefix}[{axis}]", 0, None).size if extent == UNKNOWN_SIZE else extent
        for axis, extent in enumerate(shape)
    )


def parse_dynamic_shape(value: Any, limits: Any, tensor: str) -> Shape:
    """A shape with its "range", which counts only if the shape has a -1."""
    shape = _with_dimensions(value, f"{tensor} shape", tensor)
    if UNKNOWN_SIZE in shown(shape) and limits is not None:
        limits = limits.tolist() if hasattr(limits, "tolist") else limits
        if not is_sequence(limits) or len(limits) != len(shape):
            raise TbeError(
                f"{tensor} range {limits!r} does not fit shape {shown(shape)}; "
                "give one (low, high) for each axis"
            )
        shape = tuple(_in_range(*pair, tensor) for pair in zip(shape, limits, strict=True))
    return parse_shape(shape, f"{tensor} shape")


def _in_range(extent: Extent, pair: Any, tensor: str) -> Extent:
    low: Any
    high: Any
    low, high = pair if is_sequence(pair) and len(pair) == 2 else (None, None)
    endless = high is None or (is_integer(high) and high >= MAX_ELEMENTS)
    if not is_integer(low) or low < 0 or not (endless or (is_integer(high) and high >= low)):
        raise TbeError(
            f"{tensor} range holds {pair!r}; give (low, high) with 0 <= low <= high, "
            "or None as high for no end"
        )
    inside = narrowed(extent, int(low), None if endless else int(high))
    if inside is None:
        raise TbeError(f"{tensor} range holds {pair!r} for an axis of size {extent}; include it")
    return inside


def parse_ori_shape(value: Any, stored: Shape, format: str, ori_format: str, tensor: str) -> Shape:
    """The logical shape of a blocked tensor. Its -1s take their ranges from the stored shape."""
    given = _with_dimensions(value, f"{tensor} ori_shape", f"{tensor}.ori_shape")
    try:
        layout = make_layout(format, given, ori_format, stored[-1])
    except TbeError as error:
        raise TbeError(f"{tensor}: {error}") from None
    shape, fits = list(given), len(layout.digits) == len(stored)
    for digit, (low, high) in zip(layout.digits, ranges(stored), strict=False):
        if not isinstance(digit.extent, Size):
            fits &= low == digit.extent == high
        elif digit.axis is not None:
            ends = (low - 1) * digit.weight + 1, None if high is None else high * digit.weight
            shape[digit.axis] = narrowed(given[digit.axis], *ends)
    if not fits:
        raise TbeError(
            f"{tensor} shape {shown(stored)} disagrees with ori_shape {shown(given)} "
            f"({ori_format}), which {format} stores as {shown(layout.shape)}"
        )
    return parse_shape(shape, f"{tensor} ori_shape")
