"""Sizes that are known only when a kernel is called, and arithmetic on them.

An `Extent` is an int or a `Size`. Arithmetic gives an int wherever the ranges settle the result,
so one formula serves fixed and dynamic shapes. `==` compares formulas. The other comparisons give
a `Flag`: a bool if the ranges settle it, or else a Size of 0 or 1, which `if` refuses.
"""

import hashlib
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeAlias

KIB = 1024
MAX_ELEMENTS = 2**40
_TYPICAL_DIMENSION = 64

OPERATIONS: dict[str, Callable[..., int]] = {
    "div": lambda a, b: a // max(b, 1),
    "min": min,
    "max": max,
    "same": lambda a: a,
    "power": lambda a: 1 << max(a, 1).bit_length() - 1,
    "choose": lambda flag, a, b: a if flag else b,
    "ge": lambda a, b: int(a >= b),
    "and": operator.and_,
}


@dataclass(frozen=True)
class Dimension:
    """An entry of -1 in a shape. Its range is inclusive, and `high` is None if it has no end."""

    name: str
    low: int
    high: int | None

    @property
    def size(self) -> "Extent":
        return self.low if self.low == self.high else Size({(self,): 1})

    @property
    def most(self) -> int:
        return MAX_ELEMENTS if self.high is None else self.high

    @property
    def typical(self) -> int:
        return min(max(_TYPICAL_DIMENSION, self.low), self.most)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Derived:
    """One of OPERATIONS on other sizes. `name` is a digest of all the rest."""

    name: str
    op: str = field(compare=False)
    args: tuple["Extent", ...] = field(compare=False, repr=False)
    low: int = field(compare=False)
    most: int = field(compare=False)
    typical: int = field(compare=False)

    def __str__(self) -> str:
        return f"{self.op}({', '.join(map(str, self.args))})"


Atom: TypeAlias = Dimension | Derived
Factors: TypeAlias = tuple[Atom, ...]


class Size:
    """A polynomial, as the coefficient of each product of atoms. Atoms are never negative."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Mapping[Factors, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: [a.name for a in term[0]]))
        self._hash = hash(tuple(self.terms.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Size, (self.terms,)  # another process hashes names differently

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __bool__(self) -> bool:
        """Whether it can be other than 0."""
        if any(getattr(atom, "op", "") in ("ge", "and") for atom in atoms_of(self)):
            raise TypeError("this depends on a size that is known only at run time")
        return True

    def __repr__(self) -> str:
        products = ([c] * (c != 1 or not f) + list(f) for f, c in self.terms.items())
        return " + ".join("*".join(map(str, product)) for product in products)

    def __add__(self, other: "Extent") -> "Extent":
        return _summed((*self.terms.items(), *terms_of(other).items()))

    def __mul__(self, other: "Extent") -> "Extent":
        pairs = ((a, b) for a in self.terms.items() for b in terms_of(other).items())
        return _summed((_ordered(f + g), c * d) for (f, c), (g, d) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Extent":
        return self * -1

    def __sub__(self, other: "Extent") -> "Extent":
        return self + -other

    def __rsub__(self, other: "Extent") -> "Extent":
        return -self + other

    def __floordiv__(self, other: "Extent") -> "Extent":
        return _quotient(self, other)

    def __rfloordiv__(self, other: "Extent") -> "Extent":
        return _quotient(other, self)

    def __mod__(self, other: "Extent") -> "Extent":
        return within(self - self // other * other, 0, most(other) - 1)

    def __rmod__(self, other: "Extent") -> "Extent":
        return within(other - other // self * self, 0, most(self) - 1)

    def __ge__(self, other: "Extent") -> "Flag":
        return _at_least(self, other)

    def __le__(self, other: "Extent") -> "Flag":
        return _at_least(other, self)

    def __gt__(self, other: "Extent") -> "Flag":
        return _at_least(self, other + 1)

    def __lt__(self, other: "Extent") -> "Flag":
        return _at_least(other, self + 1)


Extent: TypeAlias = int | Size
Flag: TypeAlias = bool | Size


def is_fixed(*extents: Extent) -> bool:
    return not any(isinstance(extent, Size) for extent in extents)


def terms_of(extent: Extent) -> Mapping[Factors, int]:
    return extent.terms if isinstance(extent, Size) else {(): operator.index(extent)}


def constant_part(extent: Extent) -> int:
    return terms_of(extent).get((), 0)


def atoms_of(extent: Extent) -> Iterator[Atom]:
    return (atom for factors in terms_of(extent) for atom in factors)


def _ordered(atoms: Iterable[Atom]) -> Factors:
    return tuple(sorted(atoms, key=lambda atom: atom.name))


def _summed(terms: Iterable[tuple[Factors, int]]) -> Extent:
    total: Counter[Factors] = Counter()
    for factors, coefficient in terms:
        total[factors] += coefficient
    left = {factors: coefficient for factors, coefficient in total.items() if coefficient}
    return Size(left) if any(left) else total[()]


def least(extent: Extent) -> int:
    terms = terms_of(extent).items()
    return sum(c * math.prod(a.low if c > 0 else a.most for a in f) for f, c in terms)


def most(extent: Extent) -> int:
    return -least(-extent)


def typical(extent: Extent) -> int:
    """The value that plans are made for. It is never relied on for a right result."""
    return sum(c * math.prod(atom.typical for atom in f) for f, c in terms_of(extent).items())


def divisor(*extents: Extent) -> int:
    """The greatest number that is known to divide them all."""
    return math.gcd(*(c for extent in extents for c in terms_of(extent).values()))


def _derived(op: str, args: tuple[Extent, ...], low: int, high: int, usual: Any = None) -> Extent:
    if low >= high:
        return low
    usual = OPERATIONS[op](*map(typical, args)) if usual is None else usual
    facts = low, high, min(max(usual, low), high)
    name = hashlib.sha256(repr((op, list(map(terms_of, args)), facts)).encode()).hexdigest()[:24]
    return Size({(Derived(name, op, args, *facts),): 1})


def _flag(op: str, *args: Extent) -> Flag:
    flag = _derived(op, args, 0, 1)
    assert isinstance(flag, Size)
    return flag


def within(extent: Extent, low: int, high: int, usual: int | None = None) -> Extent:
    """`extent`, with the caller's word that it lies in this range wherever it is used."""
    if is_fixed(extent):
        return extent
    unit = divisor(extent)  # which stays in sight
    units = _summed((factors, c // unit) for factors, c in terms_of(extent).items())
    ends = max(ceil_div(low, unit), least(units)), min(high // unit, most(units))
    return unit * _derived("same", (units,), *ends, usual and ceil_div(usual, unit))


def _quotient(a: Extent, b: Extent) -> Extent:
    """Of sizes that are not negative. Dividing by 0 counts as dividing by 1."""
    whole: Extent = 0
    if isinstance(b, int):
        b = max(b, 1)
        whole = _summed((f, c // b) for f, c in terms_of(a).items() if c % b == 0)
        whole = whole if least(a - whole * b) >= 0 else 0
        a -= whole * b
    low, high = max(least(a), 0) // max(most(b), 1), most(a) // max(least(b), 1)
    return whole + _derived("div", (a, b), low, high)


def ceil_div(a: Any, b: Any) -> Any:
    return (a + (b - 1)) // b


def round_up(number: Any, unit: Any) -> Any:
    return ceil_div(number, unit) * unit


def _at_least(a: Extent, b: Extent) -> Flag:
    settled = least(a - b) >= 0 or most(a - b) < 0
    return least(a - b) >= 0 if settled else _flag("ge", a, b)


def surely(flag: Flag) -> bool:
    return flag is True


def possibly(flag: Flag) -> bool:
    return flag is not False


def both(*flags: Flag) -> Flag:
    unsettled = [flag for flag in dict.fromkeys(flags) if not surely(flag)]
    if not all(map(possibly, unsettled)):
        return False
    return reduce(lambda a, b: _flag("and", a, b), unsettled) if unsettled else True


def negated(flag: Flag) -> Flag:
    return flag <= 0


def either(*flags: Flag) -> Flag:
    return negated(both(*map(negated, flags)))


def equals(a: Extent, b: Extent) -> Flag:
    return both(a >= b, a <= b)


def choose(flag: Flag, a: Any, b: Any) -> Any:
    if isinstance(flag, bool) or a == b:
        return b if flag is False else a
    return _derived("choose", (flag, a, b), max(0, min(least(a), least(b))), max(most(a), most(b)))


def _extreme(op: str, a: Extent, b: Extent) -> Extent:
    if surely(a <= b) or surely(b <= a):
        return a if surely(a <= b) == (op == "min") else b
    pick = OPERATIONS[op]
    return _derived(op, (a, b), max(0, pick(least(a), least(b))), pick(most(a), most(b)))


def smallest(*extents: Extent) -> Any:
    return reduce(lambda a, b: _extreme("min", a, b), extents)


def largest(*extents: Extent) -> Any:
    return reduce(lambda a, b: _extreme("max", a, b), extents)


def power_of_two_below(number: Any) -> Any:
    """The greatest power of two that is at most `number`, or 1."""
    power = OPERATIONS["power"]
    return _derived("power", (number,), power(least(number)), power(most(number)))


def power_of_two_above(number: Any) -> Any:
    return power_of_two_below(2 * number - 1)


def evaluate(extent: Extent, values: Mapping[Dimension, int]) -> int:
    def value(atom: Atom) -> int:
        if isinstance(atom, Dimension):
            return values[atom]
        return OPERATIONS[atom.op](*(evaluate(arg, values) for arg in atom.args))

    return sum(c * math.prod(map(value, f)) for f, c in terms_of(extent).items())


def substitute(extent: Extent, old: Size, new: Extent) -> Any:
    """`extent` with `new` in every term that the single term `old` divides."""
    [(factors, coefficient)] = old.terms.items()
    total: Extent = 0
    for ours, c in terms_of(extent).items():
        if c % coefficient == 0 and Counter(factors) <= Counter(ours):
            others = _ordered((Counter(ours) - Counter(factors)).elements())
            total += _summed([(others, c // coefficient)]) * new
        else:
            total += _summed([(ours, c)])
    return total


def dimension_of(extent: Extent) -> Dimension | None:
    """The Dimension, if the extent is nothing else."""
    atom = next(atoms_of(extent), None)
    return atom if isinstance(atom, Dimension) and atom.size == extent else None


def to_json(extent: Extent) -> Any:
    """For an entry of a shape: a number, a Dimension, or the blocks that hold one."""
    if not isinstance(extent, Size):
        return extent
    if dimension := dimension_of(extent):
        return {"name": dimension.name, "range": [dimension.low, dimension.high]}
    [blocks] = atoms_of(extent)
    assert isinstance(blocks, Derived)
    padded, block = blocks.args
    return {"blocks_of": block, "in": to_json(padded - (block - 1))}


def from_json(value: Any) -> Any:
    if isinstance(value, int):
        return value
    if "name" in value:
        return Dimension(value["name"], *value["range"]).size
    return ceil_div(from_json(value["in"]), value["blocks_of"])
