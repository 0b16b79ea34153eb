"""Numbers that cannot leave their range: a float64, with a power of two if it needs one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tbekit.schedules.formulas import op, select
from tbekit.schedules.nodes import Combiner, Node, cast, const, node, parts, reduce_by
from tbekit.schedules.ranges import binary
from tbekit.schedules.ranges.binary import clamped, power_of_two
from tbekit.schedules.ranges.reach import ANYTHING, Reach

_FLOAT, _POWER = "float64", "int64"
_PLAIN_BINADES = 1000
_POWER_OF_ZERO = -(2**60)  # so that 0 never decides how a sum is aligned
_LN2 = math.log(2)


@dataclass(frozen=True)
class Wide:
    """fraction * 2**power. Where there is a power, the fraction is near 1, or 0 or not finite."""

    fraction: Node
    power: Node | None = None
    reach: Reach = ANYTHING

    def split(self) -> tuple[Node, Node]:
        if self.power is None:
            return _normalized(self.fraction, const(0, _POWER))
        return self.fraction, self.power

    def narrowed(self, dtype: str) -> Node:
        value = self.fraction if self.power is None else binary.scaled(self.fraction, self.power)
        return cast(value, dtype)


def widened(value: Node, reach: Reach) -> Wide:
    return Wide(
        const(value.attr, _FLOAT) if value.op == "const" else cast(value, _FLOAT), None, reach
    )


def is_plain(reach: Reach) -> bool:
    """Whether a float64 holds every such number."""
    return reach.low >= -_PLAIN_BINADES and reach.high <= _PLAIN_BINADES


def _normalized(fraction: Node, power: Node) -> tuple[Node, Node]:
    near_one, more = binary.normalized(fraction)
    return near_one, select(op("eq", fraction, 0), _POWER_OF_ZERO, op("add", power, more))


def shifted(value: Wide, power: Node) -> Wide:
    """value * 2**power"""
    fraction, own = value.split()
    return Wide(*_normalized(fraction, op("add", own, cast(power, _POWER))), ANYTHING)


def _lowered(power: Node, top: Node) -> Node:
    """2**(power - top), but never 0, which would turn infinity into NaN."""
    return power_of_two(op("max", op("sub", power, top), -_PLAIN_BINADES), _FLOAT)


def _aligned(a: Wide, b: Wide) -> tuple[Node, Node, Node]:
    """Both fractions for one power, and that power."""
    (f, p), (g, q) = a.split(), b.split()
    top = op("max", p, q)
    return op("mul", f, _lowered(p, top)), op("mul", g, _lowered(q, top)), top


def compared(test: str, a: Wide, b: Wide) -> Node:
    plain = a.power is None and b.power is None
    return op(test, *((a.fraction, b.fraction) if plain else _aligned(a, b)[:2]))


def chosen(flag: Node, a: Wide, b: Wide, reach: Reach = ANYTHING) -> Wide:
    if a.power is None and b.power is None:
        return Wide(select(flag, a.fraction, b.fraction), None, reach)
    fraction, power = (select(flag, *pair) for pair in zip(a.split(), b.split(), strict=True))
    return Wide(fraction, power, reach)


OPERATIONS = {"add", "sub", "mul", "div", "sqrt", "exp", "log", "abs", "fence", "min", "max"}


def applied(name: str, args: Sequence[Wide], reach: Reach) -> Wide:
    """One of OPERATIONS, whose result has this reach."""
    stays = is_plain(reach) or name in ("abs", "fence", "min", "max", "sqrt")
    if stays and all(arg.power is None for arg in args):
        return Wide(op(name, *(arg.fraction for arg in args)), None, reach)
    a, b = args[0], args[-1]
    if name in ("min", "max"):
        wins = compared("lt" if name == "min" else "gt", a, b)
        return chosen(op("or", wins, op("ne", a.fraction, a.fraction)), a, b, reach)
    (f, p), (g, q) = a.split(), b.split()
    if name in ("abs", "fence"):
        return Wide(op(name, f), p, reach)
    if name == "log":  # near 1, a separate power would cancel with the fraction's logarithm
        near, rest = near_and_rest(a, 900)
        return Wide(op("add", op("log", near), op("mul", cast(rest, _FLOAT), _LN2)), None, reach)
    if name in ("add", "sub"):
        f, g, p = _aligned(a, b)
        f = op(name, f, g)
    elif name in ("mul", "div"):
        f, p = op(name, f, g), op("add" if name == "mul" else "sub", p, q)
    elif name == "sqrt":
        odd = power_of_two(op("bit_and", p, 1), _FLOAT)
        f, p = op("sqrt", op("mul", f, odd)), op("shift_right", p, 1)
    else:
        f, p = _exponential(a.narrowed(_FLOAT))
    return Wide(*_normalized(f, p), reach)


def _exponential(x: Node) -> tuple[Node, Node]:
    far = op("gt", op("abs", x), 700)
    power = op("round", op("mul", clamped(select(far, x, const(0, _FLOAT)), -1e9, 1e9), 1 / _LN2))
    return op("exp", op("sub", x, op("mul", power, _LN2))), cast(power, _POWER)


def near_and_rest(value: Wide, binades: int) -> tuple[Node, Node]:
    """The value as a float64 within so many binades of 1, and the power that is left over."""
    fraction, power = value.split()
    kept = clamped(power, -binades, binades)
    rest = select(op("eq", fraction, 0), 0, op("sub", power, kept))
    return op("mul", fraction, power_of_two(kept, _FLOAT)), rest


def _operands(*dtypes: str) -> list[list[Node]]:
    return [[node("operand", t, attr=(side, n)) for n, t in enumerate(dtypes)] for side in (0, 1)]


def _reduced(results: Sequence[Node], identities: tuple[float, ...], *terms: Node) -> list[Node]:
    return parts(node("reduce", _FLOAT, *terms, attr=Combiner(tuple(results), identities)))


def total(terms: Wide, reach: Reach) -> Wide:
    if terms.power is None and is_plain(reach):
        return Wide(reduce_by("add", 0, terms.fraction), None, reach)
    # The power is that of the largest term. A third accumulator keeps what the roundings lose,
    # since these terms come one by one instead of in trees.
    (f, p, f_lost), (g, q, g_lost) = _operands(_FLOAT, _POWER, _FLOAT)
    top = op("max", p, q)
    f, f_lost, g, g_lost = (
        op("mul", x, _lowered(power, top))
        for x, power in ((f, p), (f_lost, p), (g, q), (g_lost, q))
    )
    both = op("add", f, g)
    of_g = op("sub", both, f)
    lost = op("add", op("sub", f, op("sub", both, of_g)), op("sub", g, of_g))
    results = both, top, op("add", op("add", f_lost, g_lost), lost)
    both, top, lost = _reduced(results, (0, _POWER_OF_ZERO, 0), *terms.split(), const(0, _FLOAT))
    mended = select(op("eq", lost, lost), op("add", both, lost), both)
    return Wide(*_normalized(mended, top), reach)


def product(factors: Wide) -> Wide:
    (f, p), (g, q) = _operands(_FLOAT, _POWER)
    results = _normalized(op("mul", f, g), op("add", p, q))
    fraction, power = _reduced(results, (1, 0), *factors.split())
    return Wide(fraction, power)


def extreme(name: str, identity: float, terms: Wide) -> Wide:
    """The "min" or the "max"."""
    if terms.power is None:
        return Wide(reduce_by(name, identity, terms.fraction), None, terms.reach)
    results = applied(name, [Wide(f, p) for f, p in _operands(_FLOAT, _POWER)], ANYTHING).split()
    fraction, power = _reduced(results, (identity, 0), *terms.split())
    return Wide(fraction, power, terms.reach)
