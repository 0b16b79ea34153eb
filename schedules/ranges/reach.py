"""How large and how small a value can be, from the types and constants that it is made of."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tbekit.descriptors.dtypes import integer_range, is_float
from tbekit.schedules.nodes import Node
from tbekit.schedules.ranges.binary import FORMATS


class Reach(NamedTuple):
    """Base-2 logarithms that bound the magnitudes of the finite values other than 0."""

    low: float
    high: float

    def within(self, other: "Reach") -> "Reach":
        return Reach(max(self.low, other.low), min(self.high, other.high))


NOTHING, ANYTHING = Reach(math.inf, -math.inf), Reach(-(2.0**40), 2.0**40)
FLOAT_REACHES = {
    "float16": Reach(-24, 16),
    "bfloat16": Reach(-133, 128),
    "float32": Reach(-149, 128),
    "float64": Reach(-1074, 1024),
}
_CANCELLED = 53  # binades that a sum other than 0 can lie below its terms
NO_DUST = -math.inf


@dataclass(frozen=True)
class Risk:
    """An overflow shows as infinity or NaN. An underflow adds a small absolute error: dust."""

    reach: Reach
    overflows: bool = False
    dust: float = NO_DUST  # the base-2 logarithm of a bound on it

    def floor(self, dtype: str) -> float:
        """The magnitude above which the dust is within a rounding."""
        form = FORMATS[dtype]
        return 2.0 ** min(self.dust + form.fraction_bits + 1, form.bias)


def of_type(dtype: str) -> Reach:
    if is_float(dtype):
        return FLOAT_REACHES[dtype]
    return Reach(0, math.log2(integer_range(dtype)[1] + 1))


def of_sum(terms: Reach, count: int) -> Reach:
    return Reach(terms.low - _CANCELLED, terms.high + math.log2(max(count, 1)))


def of_operation(value: Node, args: Sequence[Reach]) -> Reach:
    """For any float but a reduction's result, if its type set no limit."""
    a, b = (*args, NOTHING, NOTHING)[:2]
    match value.op:
        case "const":
            usable = math.isfinite(value.attr) and value.attr != 0
            return Reach(*[math.log2(abs(value.attr))] * 2) if usable else NOTHING
        case "load":
            return of_type(value.attr.buffer.dtype)
        case "cast" | "abs" | "fence" | "checked" | "single" | "excused":
            return a
        case "round_to" | "from_half":
            return FLOAT_REACHES[value.attr]
        case "select" | "min" | "max" | "larger":
            return Reach(min(x.low for x in args[-2:]), max(x.high for x in args[-2:]))
        case "add" | "sub":
            high, other = max(a.high, b.high), min(a.high, b.high)
            carried = math.log2(1 + 2 ** (other - high)) if math.isfinite(other) else 0
            return Reach(min(a.low, b.low) - _CANCELLED, high + carried)
        case "mul" | "div" | "flushing_mul" if NOTHING in (a, b):
            return NOTHING
        case "mul" | "flushing_mul":
            return Reach(a.low + b.low, a.high + b.high).within(ANYTHING)
        case "div":
            return Reach(a.low - b.high, a.high - b.low).within(ANYTHING)
        case "sqrt":
            return Reach(a.low / 2, a.high / 2)
        case "exp" | "exp_nonpositive":
            power = 2 ** min(a.high, 39) / math.log(2)
            return Reach(-power, power if value.op == "exp" else 0)
        case "log":
            return Reach(-_CANCELLED - 1, math.log2(max(-a.low, a.high, 1)))
        case "tanh" | "erf":
            return Reach(min(a.low, 0) - 1, 0)
        case "floor" | "ceil" | "trunc" | "round":
            return Reach(0, max(a.high, 0))
    return ANYTHING if value.op == "scaled" else of_type(value.dtype)
