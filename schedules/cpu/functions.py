"""Vector functions that LLVM would otherwise leave to one library call for each lane."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING

from tvm import tirx

from tbekit.descriptors.dtypes import itemsize
from tbekit.schedules.control import Expr, keep

if TYPE_CHECKING:
    from tbekit.schedules.cpu.arithmetic import VectorArithmetic


@dataclass(frozen=True)
class _Format:
    integer: str
    fraction_bits: int
    bias: int
    ln2: tuple[float, float]  # the first part is short, so its multiples are exact
    exp: tuple[float, ...]  # a polynomial for exp(r) on |r| <= ln(2) / 2, constant term first
    log_terms: int


# Minimax fits with the constant term held at 1, so that exp(0) is exact.
_EXP_FLOAT32 = (
    1.0,
    0.999999702,
    0.499991506,
    0.166676372,
    0.0418979749,
    0.00829030667,
)  # relative error 1e-7
_EXP_FOR_HALVES = (
    1.0,
    0.9999668,
    0.50003016,
    0.167874977,
    0.0415138155,
)  # relative error 3e-6, a hundredth of float16's rounding
_EXP_FLOAT64 = (
    1.0,
    1.0,
    0.5000000000000011,
    0.16666666666666413,
    0.04166666666653012,
    0.00833333333349446,
    0.0013888888943639221,
    0.00019841269506619736,
    2.4801493090095842e-05,
    2.755758631427307e-06,
    2.7630251325843686e-07,
    2.50000856656125e-08,
)  # relative error 4e-18
_FORMATS = {
    "float32": _Format("int32", 23, 127, (0.693359375, -2.1219444005e-4), _EXP_FLOAT32, 5),
    "float64": _Format(
        "int64",
        52,
        1023,
        (0.693147180369123816490, 1.90821492927058770002e-10),
        _EXP_FLOAT64,
        11,
    ),
}
# Minimax fits: erf(x) / x in x * x up to 1, and log(1 - erf(x)) in x - 1 from there to 4.
_ERF_NEAR = (
    1.12837917,
    -0.376126258,
    0.112835852,
    -0.026853812,
    5.1883277e-3,
    -8.01019317e-4,
    7.85385829e-5,
)
_ERF_FAR = (-1.84960578, -2.63894549, -0.843365174, -0.0405677009, 8.46293338e-3, -9.27841585e-4)
_LONGEST_CHAIN = 9  # terms; a longer polynomial waits on itself, so it is cut in two chains
_HEADROOM = 64  # binades by which exp's power of two is raised to stay a normal number


def _polynomial(v: "VectorArithmetic", x: Expr, coefficients: Sequence[float], dtype: str) -> Expr:
    def horner(at: Expr, terms: Sequence[Expr]) -> Expr:
        return reduce(lambda total, term: v.intrinsic("fmuladd", total, at, term), terms[::-1])

    terms = [v.constant(coefficient, dtype) for coefficient in coefficients]
    if len(terms) > _LONGEST_CHAIN:  # the leading terms still come last, for their accuracy
        square = keep(tirx.Mul(x, x))
        terms[2:] = horner(square, terms[2::2]), horner(square, terms[3::2])
    return horner(x, terms)


def _select(condition: Expr, a: Expr, b: Expr) -> Expr:
    return keep(tirx.Select(condition, a, b))


def exp(v: "VectorArithmetic", x: Expr, dtype: str, nonpositive: bool, use: str | None) -> Expr:
    """exp(x) = 2**n * exp(r). NaN stays NaN, and results fade through the subnormals to 0."""
    form = _FORMATS[dtype]
    lowest = v.constant(-(form.bias + _HEADROOM) * math.log(2), dtype)  # its power of two is 0.0
    x = _select(tirx.GT(lowest, x), lowest, x)
    if not nonpositive:
        highest = v.constant((form.bias + 2) * math.log(2), dtype)
        x = _select(tirx.LT(highest, x), highest, x)

    # Adding this leaves n, rounded and biased, in the low bits of the sum.
    shifter = 1.5 * 2**form.fraction_bits + form.bias + _HEADROOM
    shifted = v.intrinsic(
        "fmuladd", x, v.constant(1 / math.log(2), dtype), v.constant(shifter, dtype)
    )
    n = v.with_constant("sub", shifted, shifter)
    r = x
    # With ln(2) in one piece the error grows with n, but such terms add little to a sum.
    for piece in (math.log(2),) if use and v.processor.fuses else form.ln2:
        r = v.intrinsic("fmuladd", n, v.constant(-piece, dtype), r)
    coefficients = _EXP_FOR_HALVES if use == "half" else form.exp
    if v.processor.scales and v.lanes * itemsize(dtype) >= 64:
        return v.scaled(_polynomial(v, r, coefficients, dtype), n)
    fraction = _polynomial(v, r, [c * 2.0**-_HEADROOM for c in coefficients], dtype)
    power = v.with_constant("shift_left", v.as_bits(shifted), form.fraction_bits)
    if not nonpositive:  # a large power of two hands some of its exponent to the fraction
        none, some = (
            v.constant(binades << form.fraction_bits, "u" + form.integer)
            for binades in (0, _HEADROOM + 2)
        )
        moved = _select(tirx.GT(x, v.constant(0, dtype)), some, none)
        fraction = v.reinterpret(tirx.Add(v.as_bits(fraction), moved), dtype)
        power = tirx.Sub(power, moved)
    return tirx.Mul(fraction, v.reinterpret(power, dtype))


def log(v: "VectorArithmetic", x: Expr, dtype: str) -> Expr:
    """log(x) = n * ln(2) + 2 * atanh(f / (f + 2)), where x = 2**n * (1 + f) and |f| < 0.42."""
    form = _FORMATS[dtype]
    one, zero = v.constant(1, dtype), v.constant(0, dtype)
    subnormal = keep(tirx.LT(x, v.constant(2.0 ** (1 - form.bias), dtype)))
    normal = _select(subnormal, v.with_constant("mul", x, 2.0**_HEADROOM), x)
    bits = v.reinterpret(normal, form.integer)
    root_half = (form.bias - 1 << form.fraction_bits) + int((2**0.5 - 1) * 2**form.fraction_bits)
    exponent = v.with_constant(
        "shift_right", v.with_constant("sub", bits, root_half), form.fraction_bits
    )
    mantissa = tirx.Sub(bits, v.with_constant("shift_left", exponent, form.fraction_bits))
    f = keep(tirx.Sub(v.reinterpret(mantissa, dtype), one))
    n = v.cast(v.cast(exponent, "int32"), dtype)
    n = keep(tirx.Sub(n, _select(subnormal, v.constant(_HEADROOM, dtype), zero)))

    s = keep(tirx.Div(f, v.with_constant("add", f, 2)))
    square = keep(tirx.Mul(s, s))
    series = _polynomial(v, square, [2 / (2 * k + 3) for k in range(form.log_terms)], dtype)
    # 2s = f - s * f, which keeps the division's rounding out of the leading term.
    result = tirx.Sub(f, tirx.Mul(s, tirx.Sub(f, tirx.Mul(square, series))))
    for piece in reversed(form.ln2):
        result = v.intrinsic("fmuladd", n, v.constant(piece, dtype), result)

    infinity = v.constant(math.inf, dtype)
    undefined = _select(tirx.EQ(x, zero), v.constant(-math.inf, dtype), v.constant(math.nan, dtype))
    return _select(tirx.GT(x, zero), _select(tirx.EQ(x, infinity), infinity, result), undefined)


def tanh(v: "VectorArithmetic", x: Expr, dtype: str) -> Expr:
    """Its Taylor series up to 0.55, and beyond that (1 - e) / (1 + e) with e = exp(-2|x|)."""
    series = [1.0]  # of tanh(x) / x in x * x, from tanh' = 1 - tanh * tanh
    for power in range(1, 9 if dtype == "float32" else 19):
        series.append(
            -sum(a * b for a, b in zip(series, series[::-1], strict=True)) / (2 * power + 1)
        )
    size, one = v.intrinsic("fabs", x), v.constant(1, dtype)
    near = tirx.Mul(size, _polynomial(v, keep(tirx.Mul(x, x)), series, dtype))
    e = keep(exp(v, v.with_constant("mul", size, -2), dtype, nonpositive=True, use=None))
    far = tirx.Div(tirx.Sub(one, e), tirx.Add(one, e))
    return v.intrinsic("copysign", _select(v.with_constant("lt", size, 0.55), near, far), x)


def erf(v: "VectorArithmetic", x: Expr, dtype: str) -> Expr:
    one, limit = v.constant(1, dtype), v.constant(4 if dtype == "float32" else 6, dtype)
    size = v.intrinsic("fabs", x)
    size = _select(tirx.GT(size, limit), limit, size)  # where erf rounds to 1
    square = keep(tirx.Mul(size, size))
    if dtype == "float32":
        near = tirx.Mul(size, _polynomial(v, square, _ERF_NEAR, dtype))
        logarithm = _polynomial(v, v.with_constant("sub", size, 1), _ERF_FAR, dtype)
        far = tirx.Sub(one, exp(v, logarithm, dtype, nonpositive=True, use=None))
        return v.intrinsic("copysign", _select(tirx.LT(size, one), near, far), x)
    # The series of erf(x) * exp(x * x) / x is long, but none of its terms cancel.
    series = [2 / math.sqrt(math.pi)]
    for power in range(1, 100):
        series.append(series[-1] * 2 / (2 * power + 1))
    decay = exp(v, v.with_constant("mul", square, -1), dtype, nonpositive=True, use=None)
    value = keep(tirx.Mul(tirx.Mul(size, _polynomial(v, square, series, dtype)), decay))
    return v.intrinsic("copysign", _select(tirx.Or(value > one, size >= limit), one, value), x)


def _rounded(v: "VectorArithmetic", bits: Expr, dropped: int) -> Expr:
    """Bits that are rounded to nearest even once the last `dropped` are cut off."""
    odd = v.with_constant("bit_and", v.with_constant("shift_right", bits, dropped), 1)
    return keep(tirx.Add(v.with_constant("add", bits, (1 << dropped - 1) - 1), odd))


def bfloat16_rounded(v: "VectorArithmetic", x: Expr) -> Expr:
    """A uint32 whose upper half is x as a bfloat16."""
    # Rounding would carry some NaNs into zero or infinity.
    quiet = _select(tirx.EQ(x, x), x, v.constant(math.nan, "float32"))
    return _rounded(v, v.as_bits(quiet), 16)


def float16_from_bits(v: "VectorArithmetic", bits: Expr) -> Expr:
    wide = v.cast(bits, "uint32")
    magnitude = v.with_constant("shift_left", v.with_constant("bit_and", wide, 0x7FFF), 13)
    finite = v.with_constant("mul", v.reinterpret(magnitude, "float32"), 2.0**112)
    special = v.with_constant("ge", magnitude, 0x7C00 << 13)
    value = _select(special, v.with_constant("bit_or", magnitude, 0x7F800000), v.as_bits(finite))
    sign = v.with_constant("shift_left", v.with_constant("bit_and", wide, 0x8000), 16)
    return v.reinterpret(value | sign, "float32")


def float16_bits(v: "VectorArithmetic", x: Expr) -> Expr:
    size = v.intrinsic("fabs", x)
    rebiased = v.with_constant("sub", v.as_bits(size), 112 << 23)
    normal = v.with_constant("shift_right", _rounded(v, rebiased, 13), 13)
    # Beside 0.5, float32 has the spacing of float16's subnormals, so the addition rounds.
    subnormal = v.with_constant("bit_and", v.as_bits(v.with_constant("add", size, 0.5)), 0x7FF)
    value = _select(
        v.with_constant("lt", size, 2.0**-14), subnormal, v.with_constant("min", normal, 0x7C00)
    )
    value = _select(tirx.EQ(x, x), value, v.constant(0x7E00, "uint32"))
    sign = v.with_constant("bit_and", v.with_constant("shift_right", v.as_bits(x), 16), 0x8000)
    return v.cast(value | sign, "uint16")
