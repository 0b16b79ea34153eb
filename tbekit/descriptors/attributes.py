"""Checks for the plain parameters of an entry point: axes, flags, numbers and names."""

import math
import numbers
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from tbekit.errors import TbeError

MAX_NAME_LENGTH = 200
LARGEST_REAL = 3.4e38


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple | range) or (
        isinstance(value, np.ndarray) and value.ndim == 1
    )


def parse_axis(value: Any, shape: tuple[int, ...], what: str) -> int:
    """One axis of `shape`, counted from the front."""
    if not is_integer(value):
        raise TbeError(f"{what} {value!r} is not an axis; give an integer")
    rank = len(shape)
    if not -rank <= value < rank:
        allowed = f"use {-rank} to {rank - 1}" if rank else "a scalar has no axes"
        raise TbeError(f"{what} {value} is out of range for shape {shape}; {allowed}")
    return int(value) % rank


def parse_axes(value: Any, shape: tuple[int, ...], what: str) -> tuple[int, ...]:
    """Sorted, distinct axes of `shape`. None and an empty list mean all of them."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    given: Iterable[Any] = [] if value is None else [value]
    if is_sequence(value):
        # A bare bool is a misplaced keepdims, but TBE's callers do list bools as axes.
        given = (int(axis) if isinstance(axis, bool) else axis for axis in value)
    axes = {parse_axis(axis, shape, what) for axis in given}
    return tuple(sorted(axes or range(len(shape))))


def parse_flag(value: Any, what: str) -> bool:
    if (
        value is None
        or isinstance(value, bool | np.bool_)
        or (is_integer(value) and 0 <= value <= 1)
    ):
        return bool(value)
    raise TbeError(f"{what} {value!r} is not a flag; use True, False or None")


def parse_real(value: Any, what: str) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not -LARGEST_REAL <= value <= LARGEST_REAL:
        raise TbeError(f"{what} {value!r} is not supported; give a finite number that fits float32")
    return float(value)


def parse_order(value: Any) -> float:
    """The `ord` of a vector norm."""
    if not isinstance(value, numbers.Real):
        raise TbeError(f"ord {value!r} is not supported; give a number, such as 2 or float('inf')")
    return float(value) if abs(value) == math.inf else parse_real(value, "ord")


def parse_kernel_name(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", value):
        raise TbeError(
            f"kernel_name {value!r} is not a C identifier; "
            "use letters, digits and underscores, and no digit first"
        )
    if len(value) > MAX_NAME_LENGTH:
        raise TbeError(
            f"kernel_name {value[:20]!r}... has {len(value)} characters; "
            f"use at most {MAX_NAME_LENGTH}"
        )
    return str(value)
