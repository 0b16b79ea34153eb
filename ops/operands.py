"""From an entry point's dicts to te tensors, and from its results to described outputs."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from tvm import te

from tbekit.descriptors import dtypes
from tbekit.descriptors.attributes import is_integer, is_sequence, parse_axes
from tbekit.descriptors.layouts import BLOCKED_FORMATS
from tbekit.descriptors.shapes import narrowed, parse_shape, ranges, reduced_shape, shown
from tbekit.descriptors.sizes import Extent, is_fixed
from tbekit.descriptors.tensors import (
    Quantization,
    TensorSpec,
    parse_quantization,
    parse_tensor,
)
from tbekit.dsl import numbers
from tbekit.dsl.stages import Axes, cast, extents
from tbekit.errors import TbeError
from tbekit.ops.entry import Statement
from tbekit.schedules.blocked import stored_blocked
from tbekit.schedules.tensors import shape_of

FAST = "high_performance"
IMPL_MODES = (FAST, "high_precision")


class Input:
    """A checked input dict. `tensor` is its data over the physical shape, with padding marked."""

    def __init__(
        self,
        fields: object,
        name: str,
        allowed: Collection[str] = dtypes.ALL,
        quantizable: bool = False,
    ) -> None:
        self.name = name
        self.spec = spec = parse_tensor(fields, name, allowed)
        if spec.quantization and not quantizable:
            raise TbeError(f"{name} has a scale, but this operator has no quantized form")

    # Made on first use, after `agree` and `limit` have settled the shape.
    @cached_property
    def placeholder(self) -> te.Tensor:
        return te.placeholder(extents(self.spec.shape), self.spec.dtype, name=self.name)

    @cached_property
    def tensor(self) -> te.Tensor:
        if self.spec.format in BLOCKED_FORMATS:
            return stored_blocked(self.placeholder, self.spec.layout)
        return self.placeholder

    def rename(self, old: Extent, new: Extent) -> None:
        """Put `new` in place of a -1."""
        if not is_fixed(old) and old in self.spec.ori_shape:
            shape = tuple(new if extent == old else extent for extent in self.spec.ori_shape)
            self.spec = self.spec.with_ori_shape(shape)

    def limit(self, axis: int, low: int, high: int | None) -> None:
        """Hold a physical axis that is -1 to a range, if it can be."""
        digit = self.spec.layout.digits[axis]
        if not is_fixed(digit.extent) and digit.axis is not None:
            old = self.spec.ori_shape[digit.axis]
            new = narrowed(old, (low - 1) * digit.weight + 1, high and high * digit.weight)
            self.rename(old, old if new is None else new)

    def physical_axes(self, value: Any, name: str) -> Axes:
        return parse_axes(value, self.spec.shape, name)

    def original_axes(self, value: Any, name: str) -> Axes:
        """The physical axes that hold the given axes of `ori_shape`."""
        return self.spec.layout.physical_axes(parse_axes(value, self.spec.ori_shape, name))

    def at_precision(self, impl_mode: Any) -> te.Tensor:
        precise = is_precise(impl_mode) and dtypes.is_float(self.spec.dtype)
        return cast(self.tensor, "float64") if precise else self.tensor

    def require_plain(self) -> None:
        if self.spec.format in BLOCKED_FORMATS:
            raise TbeError(f"{self.name} is {self.spec.format}; give a format without blocks")


def is_precise(impl_mode: Any) -> bool:
    if impl_mode is not None and (not isinstance(impl_mode, str) or impl_mode not in IMPL_MODES):
        raise TbeError(f"impl_mode {impl_mode!r} is not supported; use {' or '.join(IMPL_MODES)}")
    return impl_mode == "high_precision"


def agree(*inputs: Input, broadcasts: bool = False) -> None:
    """Make each -1 the size that faces it in the other inputs, counting from the last axis.

    If the inputs broadcast, a fixed 1 settles nothing. Fixed sizes are the operator's to compare.
    """
    for axis in range(-max(len(x.spec.ori_shape) for x in inputs), 0):
        facing = [x.spec.ori_shape[axis] for x in inputs if len(x.spec.ori_shape) >= -axis]
        facing = [extent for extent in facing if extent != 1 or not broadcasts]
        common = facing[0] if facing else None
        for low, high in ranges(tuple(facing)):
            common = None if common is None else narrowed(common, low, high)
        if common is None and not is_fixed(*facing):
            shapes = (f"{x.name} {shown(x.spec.ori_shape)}" for x in inputs)
            raise TbeError(
                f"the shapes of {' and '.join(shapes)} cannot agree on axis {axis}, where their "
                f"ranges are {ranges(tuple(facing))}; give ranges that overlap"
            )
        for x, extent in product(inputs, facing if common is not None else ()):
            x.rename(extent, common)


def require_alike(first: Input, second: Input, *fields: str) -> None:
    if "shape" in fields:
        agree(first, second)
    for field in fields:
        ours, theirs = getattr(first.spec, field), getattr(second.spec, field)
        if ours != theirs:
            if field == "layout":
                ours, theirs = (f"{x.spec.format} of {x.spec.ori_shape}" for x in (first, second))
            raise TbeError(
                f"{first.name} has {field} {ours}, but {second.name} has {theirs}; they must match"
            )


def placeholders(*inputs: Input) -> dict[te.Tensor, TensorSpec]:
    return {x.placeholder: x.spec for x in inputs}


def output_fields(fields: object, name: str) -> Mapping[str, Any]:
    if fields is not None and not isinstance(fields, Mapping):
        raise TbeError(f"{name} is a {type(fields).__name__}; give a dict, which may be empty")
    return fields or {}


@dataclass(frozen=True)
class Output:
    """What an output dict asks for."""

    dtype: str
    quantization: Quantization | None
    shape: tuple[int, ...] | None

    @classmethod
    def parse(
        cls, fields: object, name: str, default: str, allowed: Collection[str] = dtypes.NUMBERS
    ) -> "Output":
        fields = output_fields(fields, name)
        dtype, shape = fields.get("dtype"), fields.get("shape")
        dtype = default if dtype is None else dtypes.parse_dtype(dtype, f"{name} dtype", allowed)
        usable = is_sequence(shape) and all(is_integer(n) and n >= -1 for n in shape)  # type: ignore[union-attr]
        shape = tuple(map(int, shape)) if usable else None  # type: ignore[arg-type]
        if shape and -1 not in shape:
            parse_shape(shape, f"{name} shape")
        return cls(dtype, parse_quantization(fields, dtype, name), shape)

    @classmethod
    def floating(cls, fields: object, name: str, default: str) -> "Output":
        return cls.parse(fields, name, default, dtypes.FLOATS)

    def quantized_by_default(self, quantization: Quantization | None) -> "Output":
        bare = self.quantization is None and self.dtype in dtypes.QUANTIZABLE
        return replace(self, quantization=quantization) if bare else self

    @property
    def computed_as(self) -> str:
        """The type in which a compute function should deliver this output."""
        return "float32" if self.quantization else self.dtype

    def described(
        self, result: te.Tensor, source: TensorSpec, axes: Axes = ()
    ) -> dict[te.Tensor, TensorSpec]:
        """The stored form of `result`, which is `source` with `axes` reduced."""
        if self.quantization:
            result = numbers.quantized(result, self.quantization, self.dtype)
        return self._stored(result, source, axes)

    def selected(
        self, elements: te.Tensor, source: TensorSpec, axes: Axes
    ) -> dict[te.Tensor, TensorSpec]:
        """As `described`, for a result that holds elements of `source` as they are stored."""
        if source.quantization == self.quantization:
            return self._stored(elements, source, axes)
        if source.quantization:
            elements = numbers.dequantized(elements, source.quantization, "float64")
        return self.described(elements, source, axes)

    def _stored(
        self, result: te.Tensor, source: TensorSpec, axes: Axes
    ) -> dict[te.Tensor, TensorSpec]:
        spec = _reduced_spec(source, shape_of(result), axes)
        if self.shape is not None and self.shape != spec.shape:
            with_ones = reduced_shape(source.shape, axes, keepdims=True)
            if self.shape == shown(with_ones) and axes:
                spec = _reduced_spec(source, with_ones, axes)
            elif -1 not in self.shape and math.prod(self.shape) == spec.size:
                spec = TensorSpec.plain(self.shape, self.dtype)
        spec = replace(spec, dtype=self.dtype, quantization=self.quantization)
        return {numbers.converted(result, self.dtype): spec}


def _reduced_spec(source: TensorSpec, shape: tuple[int, ...], axes: Axes) -> TensorSpec:
    """A result keeps its source's format as long as every block is still whole."""
    layout = source.layout
    gone = {layout.digits[axis].axis for axis in axes} - {None}
    cuts_blocks = any(len(layout.physical_axes([axis])) > 1 for axis in gone if axis is not None)
    if cuts_blocks or len(shape) != len(source.shape):
        return TensorSpec.plain(shape, source.dtype)
    ori_shape = tuple(1 if axis in gone else n for axis, n in enumerate(source.ori_shape))
    return replace(source, shape=shape, ori_shape=ori_shape)


Compute = Callable[[te.Tensor, Axes, bool, str], te.Tensor]


def reduction_statement(
    compute: Compute, x: Input, y: Output, axes: Axes, keepdims: Any, impl_mode: Any = None
) -> Statement:
    """One reduction of one input. `compute` takes (x, axes, keepdims, the result's dtype)."""
    result = compute(x.at_precision(impl_mode), axes, bool(keepdims), y.computed_as)
    return Statement({x.placeholder: x.spec}, y.described(result, x.spec, axes))


def output_like(x: Input, fields: object, name: str, for_bool: str = "bool") -> Output:
    """An output that has its input's type and quantization, unless its dict says otherwise."""
    default = for_bool if x.spec.dtype == "bool" else x.spec.dtype
    allowed = dtypes.ALL if default == "bool" else dtypes.NUMBERS
    output, steps = Output.parse(fields, name, default, allowed), x.spec.quantization
    if steps and output.dtype in dtypes.QUANTIZABLE:  # the other byte type spans the same reals
        shift = dtypes.integer_range(output.dtype)[0] - dtypes.integer_range(x.spec.dtype)[0]
        steps = replace(steps, zero_point=steps.zero_point + shift)
    return output.quantized_by_default(steps)


def plain_reduction(
    compute: Compute,
    allowed: Collection[str],
    x: Any,
    y: Any,
    axes: Any,
    keepdims: Any,
    impl_mode: Any,
) -> Statement:
    """A reduction over physical axes, for an operator whose parameters are x, y and axes."""
    source = Input(x, "x", allowed)
    result, axes = output_like(source, y, "y"), source.physical_axes(axes, "axes")
    return reduction_statement(compute, source, result, axes, keepdims, impl_mode)
