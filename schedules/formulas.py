"""Operations that every target computes from simpler ones."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tbekit.descriptors.dtypes import is_float
from tbekit.schedules.nodes import Node, cast, const, node

TESTS = ("eq", "ne", "lt", "le", "gt", "ge")
_MOST_MULTIPLIED_POWER = 8  # each multiplication adds half a unit of error


def op(name: str, first: Node, *others: Any) -> Node:
    """An operation in the type of its first argument. The others may be plain numbers."""
    args = (arg if isinstance(arg, Node) else const(arg, first.dtype) for arg in others)
    return node(name, "bool" if name in TESTS else first.dtype, first, *args)


def select(condition: Node, a: Any, b: Node) -> Node:
    return node("select", b.dtype, condition, a if isinstance(a, Node) else const(a, b.dtype), b)


def reciprocal(x: Node) -> Node:
    return op("div", const(1, x.dtype), x)


def _negated(x: Node) -> Node:
    return op("mul", x, -1) if is_float(x.dtype) else op("sub", const(0, x.dtype), x)


def _float_quotient(a: Node, b: Node) -> Node:
    if b.op == "const" and b.attr == 0:  # TVM refuses to compile this division
        return op("mul", a, math.copysign(math.inf, b.attr))
    mantissa, exponent = math.frexp(b.attr) if b.op == "const" else (0, 0)
    exact = abs(mantissa) == 0.5 and abs(exponent) < 126
    return op("mul", a, 1 / b.attr) if exact else op("div", a, b)


def _truncating(name: str, a: Node, b: Node) -> Node:
    """An integer div or mod that cannot trap: by 0 it gives 0, and by -1 it wraps."""
    if b.op == "const" and b.attr not in (0, -1):
        return op(name, a, b)
    by_zero = op("eq", b, 0)
    if a.dtype == "uint8":
        return select(by_zero, 0, op(name, a, select(by_zero, 1, b)))
    by_minus_one = op("eq", b, -1)
    result = op(name, a, select(op("or", by_zero, by_minus_one), 1, b))
    if name == "mod":
        return result
    return select(by_zero, 0, select(by_minus_one, _negated(a), result))


def _flooring(a: Node, b: Node) -> tuple[Node, Node]:
    """The integer quotient rounded down, and what it leaves."""
    quotient, rest = _truncating("div", a, b), _truncating("mod", a, b)
    rounded_up = op("and", op("ne", rest, 0), op("lt", op("bit_xor", rest, b), 0))
    return (
        select(rounded_up, op("sub", quotient, 1), quotient),
        select(rounded_up, op("add", rest, b), rest),
    )


def _whole_power(x: Node, exponent: int) -> Node:
    if exponent <= 1:
        return x if exponent else const(1, x.dtype)
    return op("mul", _whole_power(x, exponent // 2), _whole_power(x, exponent - exponent // 2))


def _widely(formula: Callable[..., Node], *args: Node) -> Node:
    """In float64, for a formula that would magnify float32's roundings."""
    return cast(formula(*(cast(arg, "float64") for arg in args)), args[0].dtype)


def _power(x: Node, y: Node) -> Node:
    if y.op == "const" and abs(y.attr) <= _MOST_MULTIPLIED_POWER and y.attr == int(y.attr):
        return _whole_power(reciprocal(x) if y.attr < 0 else x, abs(int(y.attr)))
    if y.op == "const" and abs(y.attr) == 0.5:
        return op("sqrt", x) if y.attr > 0 else reciprocal(op("sqrt", x))
    size = _widely(lambda a, b: op("exp", op("mul", op("log", a), b)), op("abs", x), y)
    size = select(op("or", op("eq", y, 0), op("eq", op("abs", x), 1)), 1, size)
    whole, half = op("eq", op("floor", y), y), op("mul", y, 0.5)
    odd = op("and", whole, op("ne", op("floor", half), half))
    negative = op("or", op("lt", x, 0), op("lt", reciprocal(x), 0))  # -0.0 too
    undefined = op("and", op("not", whole), op("and", op("lt", x, 0), op("gt", x, -math.inf)))
    return select(undefined, math.nan, select(op("and", odd, negative), _negated(size), size))


def _exponential(base: int) -> Callable[[Node], Node]:
    return lambda x: _widely(lambda wide: op("exp", op("mul", wide, math.log(base))), x)


def _logarithm(base: int) -> Callable[[Node], Node]:
    return lambda x: _widely(lambda wide: op("div", op("log", wide), math.log(base)), x)


def _log1p(x: Node) -> Node:
    rounded = op("add", x, 1)
    lost = op("div", op("sub", x, op("sub", rounded, 1)), rounded)
    return op("add", op("log", rounded), select(op("ne", lost, lost), 0, lost))


FORMULAS: dict[str, Callable[..., Node]] = {
    "floordiv": lambda a, b: _flooring(a, b)[0],
    "floormod": lambda a, b: _flooring(a, b)[1],
    "rsqrt": lambda x: reciprocal(op("sqrt", x)),
    "sigmoid": lambda x: reciprocal(op("add", op("exp", _negated(x)), 1)),
    "pow": _power,
    "exp2": _exponential(2),
    "exp10": _exponential(10),
    "log2": _logarithm(2),
    "log10": _logarithm(10),
    "log1p": _log1p,
}


def apply(name: str, dtype: str, args: Sequence[Node]) -> Node:
    if name in ("div", "mod") and not is_float(dtype):
        return _truncating(name, *args)
    if name == "div":
        return _float_quotient(*args)
    return FORMULAS[name](*args) if name in FORMULAS else node(name, dtype, *args)
