"""TBE's tensor dicts, checked and frozen."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tbekit.descriptors import dtypes
from tbekit.descriptors.attributes import LARGEST_REAL, is_integer, parse_real
from tbekit.descriptors.layouts import BLOCKED_FORMATS, Layout, Shape, make_layout, parse_format
from tbekit.descriptors.shapes import parse_dynamic_shape, parse_ori_shape, ranges, shown
from tbekit.descriptors.sizes import Dimension, dimension_of, evaluate, is_fixed
from tbekit.errors import TbeError

TENSOR_KEYS: tuple[str, ...] = ("shape", "range", "dtype", "format", "ori_shape", "ori_format")
TENSOR_KEYS += ("scale", "zero_point")


@dataclass(frozen=True)
class Quantization:
    """A stored integer q stands for the real number scale * (q - zero_point)."""

    scale: float
    zero_point: int


@dataclass(frozen=True)
class TensorSpec:
    shape: Shape
    dtype: str
    format: str
    ori_shape: Shape
    ori_format: str
    quantization: Quantization | None = None

    @classmethod
    def plain(cls, shape: Shape, dtype: str) -> "TensorSpec":
        return cls(shape, dtype, "ND", shape, "ND")

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> Any:
        return self.size * dtypes.itemsize(self.dtype)

    @property
    def layout(self) -> Layout:
        block = self.shape[-1] if self.format in BLOCKED_FORMATS else 1
        return make_layout(self.format, self.ori_shape, self.ori_format, block)

    @property
    def is_dynamic(self) -> bool:
        return not is_fixed(*self.ori_shape)

    def at(self, values: Mapping[Dimension, int]) -> "TensorSpec":
        """The tensor of one call."""
        shape, ori_shape = (
            tuple(evaluate(extent, values) for extent in extents)
            for extents in (self.shape, self.ori_shape)
        )
        return replace(self, shape=shape, ori_shape=ori_shape)

    def with_ori_shape(self, ori_shape: Shape) -> "TensorSpec":
        resized = replace(self, ori_shape=ori_shape)
        return replace(resized, shape=resized.layout.shape)

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "quantization"}
        if self.is_dynamic:
            fields |= {"shape": shown(self.shape), "ori_shape": shown(self.ori_shape)}
            fields["range"] = ranges(self.shape)
        return fields | (vars(self.quantization) if self.quantization else {})


def dimensions_of(specs: Iterable[TensorSpec]) -> tuple[Dimension, ...]:
    """The sizes that a kernel learns when it is called, in the order that its binary takes them."""
    found = (dimension_of(extent) for spec in specs for extent in spec.ori_shape)
    return tuple(dict.fromkeys(filter(None, found)))


def parse_quantization(fields: Mapping[str, Any], dtype: str, what: str) -> Quantization | None:
    scale, zero_point = fields.get("scale"), fields.get("zero_point")
    if scale is None and zero_point is None:
        return None
    if dtype not in dtypes.QUANTIZABLE:
        raise TbeError(f"{what} has a scale or zero_point but is {dtype}; use int8 or uint8")
    scale = parse_real(scale, f"{what} scale")
    if scale < 1 / LARGEST_REAL:
        raise TbeError(f"{what} scale {scale} is not supported; give a positive float32")
    zero_point = 0 if zero_point is None else zero_point
    low, high = dtypes.integer_range(dtype)
    if not is_integer(zero_point) or not low <= zero_point <= high:
        raise TbeError(
            f"{what} zero_point {zero_point!r} does not fit {dtype}; use {low} to {high}"
        )
    return Quantization(scale, int(zero_point))


def parse_tensor(fields: object, what: str, allowed: Collection[str] = dtypes.ALL) -> TensorSpec:
    """Check a tensor dict. `what` names the parameter in errors; unknown keys are ignored."""
    if not isinstance(fields, Mapping):
        raise TbeError(f"{what} is a {type(fields).__name__}; give a dict with 'shape' and 'dtype'")
    for key in ("shape", "dtype"):
        if fields.get(key) is None:
            raise TbeError(f"{what} has no {key!r}; give a dict with 'shape' and 'dtype'")
    shape = parse_dynamic_shape(fields["shape"], fields.get("range"), what)
    dtype = dtypes.parse_dtype(fields["dtype"], f"{what} dtype", allowed)
    format = parse_format(fields.get("format"), f"{what} format", default="ND")
    quantization = parse_quantization(fields, dtype, what)
    if format in BLOCKED_FORMATS:
        return _blocked(fields, what, TensorSpec(shape, dtype, format, (), "ND", quantization))
    ori_format = parse_format(fields.get("ori_format"), f"{what} ori_format", default=format)
    if ori_format != format and sorted(ori_format) == sorted(format) and len(shape) == len(format):
        ori_shape = tuple(shape[format.index(letter)] for letter in ori_format)
        return TensorSpec(shape, dtype, format, ori_shape, ori_format, quantization)
    # A plain tensor has no padding, so its shape says everything.
    return TensorSpec(shape, dtype, format, shape, format, quantization)


def _blocked(fields: Mapping[str, Any], what: str, stored: TensorSpec) -> TensorSpec:
    """Complete `stored` with its logical shape, which says where the padding is."""
    shape, format = stored.shape, stored.format
    if fields.get("ori_shape") is None:
        raise TbeError(f"{what} is {format} but has no 'ori_shape'; give the shape before blocking")
    if not shape or shape[-1] == 0 or not is_fixed(shape[-1]):
        raise TbeError(
            f"{what} shape {shown(shape)} does not fit {format}; "
            "it ends with a fixed C0 of 1 or more"
        )
    ori_format = parse_format(fields.get("ori_format"), f"{what} ori_format", default="ND")
    ori_shape = parse_ori_shape(fields["ori_shape"], shape, format, ori_format, what)
    return replace(stored, ori_format=ori_format).with_ori_shape(ori_shape)
