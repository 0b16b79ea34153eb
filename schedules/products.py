"""Long float products that survive leaving the type's range on the way.

Lanes and threads each take every n-th factor, so a product that is modest in row order, such as
2 * 0.5 * 2 * 0.5 ..., would overflow in some of them and vanish in others.
"""

from tbekit.descriptors.sizes import most
from tbekit.schedules import nodes
from tbekit.schedules.nodes import Combiner, Node, cast, const, node
from tbekit.schedules.problem import Problem

_LONGEST_PLAIN_ROW = 32
_FORMATS = {"float32": ("int32", 23, 127), "float64": ("int64", 52, 1023)}  # bits, fraction, bias


def scale_products(problem: Problem) -> Problem:
    """Carry each long product as a fraction and a separate power of two."""
    count = most(problem.count(problem.reduced))

    def rule(value: Node) -> Node:
        if value.op != "part" or value.dtype not in _FORMATS or value.args[0].attr.kind != "mul":
            return value
        [factor] = value.args[0].args
        if _is_whole(factor):  # such a product never comes back into range
            return value
        dtype, (bits, _, bias) = value.dtype, _FORMATS[value.dtype]
        counter = bits if count * 2 * bias < 2**31 else "int64"
        fractions, powers = [], []
        for side in (0, 1):
            fraction, power = _normalized(node("operand", dtype, attr=(side, 0)))
            fractions.append(fraction)
            powers.append(
                node("add", counter, node("operand", counter, attr=(side, 1)), cast(power, counter))
            )
        results = node("mul", dtype, *fractions), node("add", counter, *powers)
        sources = factor, const(0, counter)
        product = node("reduce", dtype, *sources, attr=Combiner(results, (1.0, 0), on_terms="mul"))
        return _scaled(*nodes.parts(product))

    return problem.rewritten(rule) if count > _LONGEST_PLAIN_ROW else problem


def _is_whole(factor: Node) -> bool:
    if factor.op == "select":
        return all(map(_is_whole, nodes.arms(factor)))
    if factor.op == "const":
        return float(factor.attr).is_integer()
    return factor.op == "cast" and factor.args[0].dtype not in _FORMATS


def _with(op: str, value: Node, number: int, dtype: str | None = None) -> Node:
    return node(op, dtype or value.dtype, value, const(number, value.dtype))


def _normalized(value: Node) -> tuple[Node, Node]:
    """value = fraction * 2**power, with the fraction near 1 unless it is 0, infinite or NaN."""
    integer, fraction_bits, bias = _FORMATS[value.dtype]
    field = _with("shift_right", node("reinterpret", integer, value), fraction_bits)
    power = _with("min", _with("sub", _with("bit_and", field, 2 * bias + 1), bias), bias - 1)
    return node(
        "mul",
        value.dtype,
        value,
        _power_of_two(node("sub", integer, const(0, integer), power), value.dtype),
    ), power


def _power_of_two(power: Node, dtype: str) -> Node:
    _, fraction_bits, bias = _FORMATS[dtype]
    return node("reinterpret", dtype, _with("shift_left", _with("add", power, bias), fraction_bits))


def _scaled(fraction: Node, power: Node) -> Node:
    """fraction * 2**power, in two steps so that each factor is a normal number."""
    integer, _, bias = _FORMATS[fraction.dtype]
    fraction, more = _normalized(fraction)
    power = node("add", power.dtype, power, cast(more, power.dtype))
    power = cast(_with("max", _with("min", power, 2 * bias), 2 - 2 * bias), integer)
    half = _with("shift_right", power, 1)
    for step in (half, node("sub", integer, power, half)):
        fraction = node("mul", fraction.dtype, fraction, _power_of_two(step, fraction.dtype))
    return fraction
