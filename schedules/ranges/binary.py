"""A float as a fraction and a power of two."""

from typing import NamedTuple

from tbekit.schedules.formulas import op, select
from tbekit.schedules.nodes import Node, cast, const, node, walk
from tbekit.schedules.ordering import balanced


class Format(NamedTuple):
    integer: str  # of the same width
    fraction_bits: int
    bias: int

    @property
    def least_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def safe_power(self) -> int:
        """A number below this power can be added to any finite one, and the sum is finite."""
        return self.bias - self.fraction_bits - 2


FORMATS = {"float32": Format("int32", 23, 127), "float64": Format("int64", 52, 1023)}


def normalized(value: Node) -> tuple[Node, Node]:
    """value = fraction * 2**power, with the fraction near 1 unless it is 0, infinite or NaN."""
    integer, fraction_bits, bias = FORMATS[value.dtype]
    field = op("shift_right", node("reinterpret", integer, value), fraction_bits)
    power = op("min", op("sub", op("bit_and", field, 2 * bias + 1), bias), bias - 1)
    return op("mul", value, power_of_two(op("sub", const(0, integer), power), value.dtype)), power


def power_of_two(power: Node, dtype: str) -> Node:
    """For a power that leaves it a normal number."""
    _, fraction_bits, bias = FORMATS[dtype]
    return node("reinterpret", dtype, op("shift_left", op("add", power, bias), fraction_bits))


def clamped(value: Node, low: float, high: float) -> Node:
    return op("max", op("min", value, high), low)


def scaled(fraction: Node, power: Node) -> Node:
    """fraction * 2**power, in two steps so that each factor is a normal number."""
    integer, _, bias = FORMATS[fraction.dtype]
    fraction, more = normalized(fraction)
    power = op("add", power, cast(more, power.dtype))
    power = cast(clamped(power, 2 - 2 * bias, 2 * bias), integer)
    half = op("shift_right", power, 1)
    for step in (half, op("sub", power, half)):
        fraction = op("mul", fraction, power_of_two(step, fraction.dtype))
    return fraction


def flushed_product(*factors: Node) -> Node:
    product = balanced(lambda a, b: op("mul", a, b), factors)
    sizes = [op("abs", step) for step in walk([product]) if step.op == "mul"]
    if not sizes:
        return product
    least = balanced(lambda a, b: select(op("lt", a, b), a, b), sizes)
    return select(op("lt", least, FORMATS[product.dtype].least_normal), 0, product)
