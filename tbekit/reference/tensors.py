"""Tensor dicts, and how a real number is stored in a tensor's elements."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tbekit.reference.formats import BLOCKED, Format, Shape, is_permutation

_FAR_BINADES = 200


@dataclass(frozen=True)
class Element:
    """A number type. With a scale, a stored q stands for scale * (q - zero_point)."""

    name: str
    scale: float | None = None
    zero_point: int = 0

    @property
    def is_float(self) -> bool:
        return "float" in self.name

    @property
    def is_exact(self) -> bool:
        return not self.is_float and self.scale is None

    @property
    def dtype(self) -> np.dtype:
        if self.name == "bfloat16":
            import ml_dtypes

            return np.dtype(ml_dtypes.bfloat16)
        return np.dtype(self.name)

    @property
    def limits(self) -> tuple[Any, Any]:
        """The least and the greatest finite stored value."""
        if self.name == "bool":
            return 0, 1
        if not self.is_float:
            return int(np.iinfo(self.name).min), int(np.iinfo(self.name).max)
        top = 255 * 2.0**120 if self.name == "bfloat16" else float(np.finfo(self.name).max)
        return -top, top

    @property
    def epsilon(self) -> float:
        """The gap above 1 in a float type, else 0."""
        digits = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}
        return 2.0 ** -digits[self.name] if self.is_float else 0.0

    def load(self, stored: np.ndarray) -> np.ndarray:
        """The numbers that `stored` stands for: integers as they are, others as float64.

        A float64 near the ends of its range comes as a long double, which holds its powers.
        """
        if self.scale is not None:
            return np.asarray((stored.astype(np.float64) - self.zero_point) * self.scale)
        if self.name == "bool":
            return stored.astype(np.uint8)
        if self.name == "float64" and abs(np.frexp(stored)[1]).max(initial=0) > _FAR_BINADES:
            return stored.astype(np.longdouble)
        return stored.astype(np.float64) if self.is_float else stored

    def store(self, values: Any) -> np.ndarray:
        """Round once to nearest. Integers saturate, and NaN becomes the integer 0."""
        values = np.asarray(values)
        if values.dtype == self.dtype and self.scale is None:
            return values
        if self.name == "bfloat16":
            return _avoid_false_ties(values.astype(np.float64)).astype(self.dtype)
        if self.is_float:
            return values.astype(np.float64).astype(self.dtype)
        if self.scale is not None:
            values = np.asarray(np.rint(values.astype(np.float64) / self.scale) + self.zero_point)
        low, high = self.limits
        if values.dtype.kind != "f":
            wide = values if values.dtype == object else values.astype(np.int64)
            return np.asarray(np.clip(wide, low, high)).astype(self.dtype)
        rounded = np.rint(np.nan_to_num(values))
        # The greatest int64 is not a float64, so it cannot be a bound of the clip.
        inside = np.clip(rounded, low, np.nextafter(float(high + 1), 0)).astype(np.int64)
        return np.where(rounded >= high, high, inside).astype(self.dtype)


def _avoid_false_ties(values: np.ndarray) -> np.ndarray:
    """Narrow to float32 without making a tie that would then round the wrong way."""
    single = values.astype(np.float32)
    tie = (single.view(np.uint32) & 0xFFFF == 0x8000) & (single != values)
    beyond = np.where(values[tie] > single[tie], np.inf, -np.inf).astype(np.float32)
    single[tie] = np.nextafter(single[tie], beyond)
    return single


@dataclass(frozen=True)
class Tensor:
    shape: Shape
    element: Element
    format: Format
    varying: frozenset[int] = frozenset()  # the physical axes that were -1, counted from the end

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def dtype_name(value: Any) -> str:
    return value.lower() if isinstance(value, str) else np.dtype(value).name


def read_element(fields: Mapping[str, Any], default: str = "") -> Element:
    name = dtype_name(default if fields.get("dtype") is None else fields["dtype"])
    return Element(name, fields.get("scale"), int(fields.get("zero_point") or 0))


def read_tensor(fields: Mapping[str, Any]) -> Tensor:
    shape = tuple(map(int, fields["shape"]))
    name = (fields.get("format") or "ND").upper()
    ori_format = (fields.get("ori_format") or name).upper()
    ori_shape, block = shape, 1
    if name in BLOCKED:
        ori_shape, block = tuple(map(int, fields["ori_shape"])), shape[-1]
    elif is_permutation(name, ori_format, len(shape)):
        ori_shape = tuple(shape[name.index(letter)] for letter in ori_format)
    form = Format(name, ori_shape, ori_format, block)
    return Tensor(shape, read_element(fields), form, frozenset(fields.get("varying", ())))
