"""Conversions between number types: widening, rounding, saturation and quantization."""

from tvm import te, tirx

from tbekit.descriptors.dtypes import HALVES, integer_range, is_float
from tbekit.descriptors.tensors import Quantization
from tbekit.dsl.stages import Expr, cast, elementwise, like
from tbekit.schedules.expressions import EXCUSED
from tbekit.schedules.tensors import dtype_of


def widened(x: te.Tensor, result_dtype: str | None = None) -> te.Tensor:
    """`x` in the type that it is summed in."""
    dtype = dtype_of(x)
    if not is_float(dtype):
        return cast(x, "int64")
    return cast(x, "float64" if "float64" in (dtype, result_dtype) else "float32")


def comparable(x: te.Tensor) -> te.Tensor:
    """`x` in the narrowest type that processors compare."""
    dtype = dtype_of(x)
    return cast(x, "float32" if dtype in HALVES else "uint8" if dtype == "bool" else dtype)


def clamped(value: Expr, low: float, high: float) -> Expr:
    return tirx.min(tirx.max(value, like(value, low)), like(value, high))


def excused(value: Expr, where: Expr) -> Expr:
    """`value`, whose row need not be done again for an underflow in it where the flag holds."""
    return tirx.call_pure_extern(dtype_of(value), EXCUSED, value, where)


def converted(x: te.Tensor, dtype: str) -> te.Tensor:
    """`x` as `dtype`: rounded to nearest and saturated, with NaN as integer 0."""
    return elementwise(lambda value: _convert(value, dtype), x)


def _convert(value: Expr, dtype: str) -> Expr:
    if dtype_of(value) in HALVES and not is_float(dtype):
        value = value.astype("float32")
    source = dtype_of(value)
    if dtype in HALVES and source in ("float64", "int32", "int64"):
        return _rounded_to_odd(value.astype("float64")).astype(dtype)
    if source == dtype or is_float(dtype) or "bool" in (source, dtype):
        return value.astype(dtype)
    low, high = integer_range(dtype)
    if not is_float(source):
        least, most = integer_range(source)
        fits = low <= least and most <= high
        return (value if fits else clamped(value, max(low, least), min(high, most))).astype(dtype)
    # Each comparison is false for NaN.
    above = tirx.Select(value > like(value, low), value, like(value, low))
    real = tirx.Select(tirx.isnan(value), like(value, 0), above) if low else above
    if high < 2**24:
        inside = tirx.Select(real < like(value, high), real, like(value, high))
        # Beside 1.5 * 2**23 (or 2**52) floats are whole numbers, whose low bits are the result.
        shifter, bits = (1.5 * 2**23, "int32") if source == "float32" else (1.5 * 2**52, "int64")
        return tirx.reinterpret(bits, inside + like(value, shifter)).astype(dtype)
    rounded = tirx.nearbyint(real)  # the greatest integer is no float, but the next one is
    too_large = rounded >= like(value, high + 1)
    return tirx.Select(too_large, tirx.const(high, dtype), rounded.astype(dtype))


def _rounded_to_odd(value: Expr) -> Expr:
    """The float32 from which a second rounding gives what one rounding of `value` would."""
    nearest = value.astype("float32")
    size, rounded = te.abs(value), te.abs(nearest.astype("float64"))
    truncated = tirx.reinterpret("int32", nearest) - (rounded > size).astype("int32")
    inexact = tirx.Or(rounded > size, rounded < size)
    return tirx.reinterpret("float32", truncated | inexact.astype("int32"))


def dequantized(x: te.Tensor, quantization: Quantization, dtype: str) -> te.Tensor:
    def real(step: Expr) -> Expr:
        step = step.astype(dtype)
        return (step - like(step, quantization.zero_point)) * like(step, quantization.scale)

    return elementwise(real, x)


def quantized(x: te.Tensor, quantization: Quantization, dtype: str) -> te.Tensor:
    def steps(real: Expr) -> Expr:
        real = real if dtype_of(real) == "float32" else real.astype("float64")
        # As ONNX does: an odd zero point added first would move the ties.
        step = tirx.nearbyint(tirx.Div(real, like(real, quantization.scale)))
        return step + like(real, quantization.zero_point)

    return converted(elementwise(steps, x), dtype)
