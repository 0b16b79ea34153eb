"""Float products that survive leaving the type's range on the way.

Lanes and threads each take every n-th factor, so a product that is modest in row order, such as
2 * 0.5 * 2 * 0.5 ..., would overflow in some of them and vanish in others. So a long one carries a
separate power of two. Within a tree of factors, a subnormal is flushed to 0, or it could come back
with fewer digits. The row is then done again, as it is after an overflow.
"""

from dataclasses import replace

from tbekit.descriptors.sizes import most
from tbekit.schedules import nodes
from tbekit.schedules.formulas import op
from tbekit.schedules.nodes import Check, Combiner, Node, cast, const, node
from tbekit.schedules.problem import Problem
from tbekit.schedules.ranges.binary import FORMATS

_LONGEST_PLAIN_ROW = 32


def guard_products(problem: Problem) -> Problem:
    count = most(problem.count(problem.reduced))

    def rule(value: Node) -> Node:
        if value.op != "part" or value.args[0].attr.kind != "mul" or not value.args[0].attr.check:
            return value
        [factor], dtype = value.args[0].args, value.dtype
        check = Check(FORMATS[dtype].least_normal)
        if count <= _LONGEST_PLAIN_ROW:
            plain = nodes.reduce_by("flushing_mul", 1.0, factor).args[0]
            product = node("reduce", dtype, factor, attr=replace(plain.attr, check=check))
            return node("checked", dtype, nodes.part(product), attr=check)
        integer, _, bias = FORMATS[dtype]
        counter = integer if count * 2 * bias < 2**31 else "int64"
        fractions, powers = [], []
        for side in (0, 1):
            fraction, field = _near_one(node("operand", dtype, attr=(side, 0)))
            fractions.append(fraction)
            powers.append(op("add", node("operand", counter, attr=(side, 1)), cast(field, counter)))
        results = op("mul", *fractions), op("sub", op("add", *powers), 2 * bias)
        combiner = Combiner(results, (1.0, 0), "flushing_mul", check)
        fraction, power = nodes.parts(
            node("reduce", dtype, factor, const(0, counter), attr=combiner)
        )
        return node(
            "scaled", dtype, node("checked", dtype, fraction, attr=check), power, attr=counter
        )

    return problem.rewritten(rule)


def _near_one(value: Node) -> tuple[Node, Node]:
    """Its fraction and its biased power. To save instructions, the largest binade gives 0."""
    integer, fraction_bits, bias = FORMATS[value.dtype]
    field = op("bit_and", node("reinterpret", integer, value), 2 * bias + 1 << fraction_bits)
    inverse = op("sub", const(2 * bias << fraction_bits, integer), field)
    fraction = op("mul", value, node("reinterpret", value.dtype, inverse))
    return fraction, op("shift_right", field, fraction_bits)
