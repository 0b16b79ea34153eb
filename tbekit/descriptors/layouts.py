"""One description for every memory layout: each physical axis is a digit of a logical axis."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tbekit.descriptors.sizes import ceil_div
from tbekit.errors import TbeError

Shape = tuple[Any, ...]  # of sizes.Extent

PLAIN_FORMATS = ("ND", "NCHW", "NHWC", "HWCN", "CHWN", "NCDHW", "NDHWC", "DHWCN", "DHWNC")
# Logical axes in storage order. C is cut in blocks of C0, which is stored last.
CHANNEL_BLOCKED = {"NC1HWC0": "NCHW", "NC1DHWC0": "NCDHW", "NDC1HWC0": "NDCHW"}
BLOCKED_FORMATS = (*CHANNEL_BLOCKED, "FRACTAL_NZ")
FORMATS = PLAIN_FORMATS + BLOCKED_FORMATS
FRACTAL_ROWS = 16


@dataclass(frozen=True)
class Digit:
    """A physical axis. One step along it is `weight` steps along logical axis `axis`."""

    extent: Any
    axis: int | None  # None for a unit axis that a short ori_shape leaves out
    weight: int = 1


@dataclass(frozen=True)
class Layout:
    logical_shape: Shape
    digits: tuple[Digit, ...]

    @property
    def shape(self) -> Shape:
        return tuple(digit.extent for digit in self.digits)

    def physical_axes(self, logical_axes: Iterable[int]) -> tuple[int, ...]:
        wanted = set(logical_axes)
        return tuple(place for place, digit in enumerate(self.digits) if digit.axis in wanted)

    def padded_axes(self) -> tuple[int, ...]:
        """The logical axes whose digits reach past their extent."""
        blocks = {digit.axis: digit.weight for digit in self.digits if digit.weight > 1}
        # With no blocks at all, every position within a block is past the end.
        return tuple(
            axis
            for axis, extent in enumerate(self.logical_shape)
            if axis in blocks and (extent % blocks[axis] or extent == 0)
        )


def parse_format(value: object, what: str, default: str | None = None) -> str:
    if default and (value is None or (isinstance(value, str) and not value)):
        return default
    if not isinstance(value, str) or value.upper() not in FORMATS:
        raise TbeError(f"{what} {value!r} is not supported; use one of {', '.join(FORMATS)}")
    return value.upper()


def row_major(shape: Shape) -> Layout:
    return Layout(shape, tuple(Digit(extent, axis) for axis, extent in enumerate(shape)))


def make_layout(format: str, ori_shape: Shape, ori_format: str, block: int) -> Layout:
    """How `format` stores a logical tensor. `block` is C0, and plain formats ignore it."""
    if format == "FRACTAL_NZ":
        return _fractal(ori_shape, block)
    if format in CHANNEL_BLOCKED:
        return _channel_blocked(format, ori_shape, ori_format, block)
    if len(ori_shape) == len(format) and sorted(format) == sorted(ori_format):
        order = [ori_format.index(letter) for letter in format]
        return Layout(ori_shape, tuple(Digit(ori_shape[axis], axis) for axis in order))
    return row_major(ori_shape)


def _cut(ori_shape: Shape, axis: int, block: int) -> tuple[Digit, Digit]:
    return Digit(ceil_div(ori_shape[axis], block), axis, block), Digit(block, axis)


def _fractal(ori_shape: Shape, block: int) -> Layout:
    rank = len(ori_shape)
    if rank < 2:
        raise TbeError(f"format FRACTAL_NZ needs an ori_shape of rank 2 or more, not {ori_shape}")
    row_blocks, rows = _cut(ori_shape, rank - 2, FRACTAL_ROWS)
    column_blocks, columns = _cut(ori_shape, rank - 1, block)
    batch = row_major(ori_shape[:-2]).digits
    return Layout(ori_shape, (*batch, column_blocks, row_blocks, rows, columns))


def _channel_blocked(format: str, ori_shape: Shape, ori_format: str, block: int) -> Layout:
    stored = CHANNEL_BLOCKED[format]
    sources = [name for name in PLAIN_FORMATS if sorted(name) == sorted(stored)]
    if ori_format not in sources:
        raise TbeError(
            f"format {format} cannot come from ori_format {ori_format}; use {' or '.join(sources)}"
        )
    letters = ori_format
    if format == "NC1HWC0" and len(ori_shape) in (2, 3):
        # TBE reads (a, b) as (1, a, b, 1), and (a, b, c) as (1, a, b, c).
        letters = ori_format[1 : 1 + len(ori_shape)]
    if len(letters) != len(ori_shape) or "C" not in letters:
        raise TbeError(
            f"ori_shape {ori_shape} does not fit ori_format {ori_format}; "
            f"give {len(ori_format)} dimensions"
        )
    blocks, channels = _cut(ori_shape, letters.index("C"), block)
    digits = {letter: Digit(ori_shape[axis], axis) for axis, letter in enumerate(letters)}
    digits["C"] = blocks
    return Layout(ori_shape, (*(digits.get(letter, Digit(1, None)) for letter in stored), channels))
