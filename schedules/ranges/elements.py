"""Elements that leave their range without showing it: x / inf is 0, and a product can raise dust.

A term that such an element feeds becomes NaN, so that the check of its reduction fails.
"""

import math
from collections.abc import Iterable, Mapping
from functools import partial, reduce
from typing import NamedTuple

from tbekit.schedules.formulas import op
from tbekit.schedules.nodes import Node, const, node
from tbekit.schedules.ranges.binary import FORMATS
from tbekit.schedules.ranges.reach import NO_DUST, Risk

SPOILED = "spoiled"  # marks the select that gives such a term, which the second pass takes out


class Step(NamedTuple):
    """What an operation on an element does to its dust, unless the flag holds."""

    dust: float
    flag: Node | None = None


def either(flags: Iterable[Node | None]) -> Node | None:
    found = [flag for flag in dict.fromkeys(flags) if flag is not None]
    return reduce(partial(op, "or"), found) if found else None


def spoiled(term: Node, flag: Node) -> Node:
    return node("select", term.dtype, flag, const(math.nan, term.dtype), term, attr=SPOILED)


def inherited(value: Node, flags: Mapping[Node, Node | None]) -> Node | None:
    """The flags of the arguments. That of a select's arm counts only where the arm is chosen."""
    if value.op != "select":
        return either(map(flags.get, value.args))
    test, first, second = value.args
    arms = (test, flags.get(first)), (op("not", test), flags.get(second))
    return either([flags.get(test), *(op("and", taken, flag) for taken, flag in arms if flag)])


def step(user: Node, place: int, risks: Mapping[Node, Risk]) -> Step:
    """For the argument at `place` of a product, a quotient, a root or a logarithm."""
    value, other = user.args[place], user.args[-1 - place]
    risk, digits = risks[value], FORMATS[value.dtype].fraction_bits
    size = op("abs", value)
    faint = op("lt", size, risk.floor(value.dtype)) if risk.dust > NO_DUST else None
    if user.op == "sqrt":
        return Step(risk.dust / 2)
    if user.op == "log" or (user.op == "div" and place):
        if faint and (zero := _exactly_zero(value, risks)):
            faint = op("and", faint, op("not", zero))
        return Step(NO_DUST, either([faint, op("eq", size, math.inf) if risk.overflows else None]))
    if faint is None or other is value:  # a square shrinks with what is faint
        return Step(risk.dust)
    gain = risks[other].reach.high if user.op == "mul" else -risks[other].reach.low
    if other.op == "const" or gain <= digits:
        return Step(risk.dust + gain)
    test, limit = ("gt", 2.0**digits) if user.op == "mul" else ("lt", 2.0**-digits)
    return Step(risk.dust + digits, op("and", faint, op(test, op("abs", other), limit)))


def _exactly_zero(value: Node, risks: Mapping[Node, Risk]) -> Node | None:
    """Where a 0 is no underflow. A product or a quotient tells, if its arguments have no dust."""
    if value.op in ("abs", "cast"):
        value = value.args[0]
    factors = {"mul": value.args, "div": value.args[:1]}.get(value.op, ())
    return either(op("eq", factor, 0) for factor in factors if risks[factor].dust == NO_DUST)
