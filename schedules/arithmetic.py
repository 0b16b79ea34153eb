"""Turns nodes into TVM expressions. Each target adds what it spells in its own way."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from tbekit.descriptors.dtypes import HALVES, is_float
from tbekit.schedules.control import Expr, keep
from tbekit.schedules.nodes import Node, node, walk
from tbekit.schedules.ordering import balanced
from tbekit.schedules.ranges import binary

_PLAIN = {
    "add": tirx.Add,
    "sub": tirx.Sub,
    "mul": tirx.Mul,
    "div": tirx.Div,
    "mod": tirx.Mod,
    "min": tirx.Min,
    "max": tirx.Max,
    "larger": tirx.Max,
    "eq": tirx.EQ,
    "ne": lambda a, b: tirx.Not(tirx.EQ(a, b)),  # TVM's own is false for NaN on llvm
    "isnan": lambda a: tirx.Not(tirx.EQ(a, a)),
    "lt": tirx.LT,
    "le": tirx.LE,
    "gt": tirx.GT,
    "ge": tirx.GE,
    "and": tirx.And,
    "or": tirx.Or,
    "not": tirx.Not,
    "bit_and": tirx.expr.BitwiseAnd,
    "bit_or": tirx.expr.BitwiseOr,
    "bit_xor": tirx.expr.BitwiseXor,
    "bit_not": tirx.expr.BitwiseNot,
    "shift_left": tirx.expr.LShift,
    "shift_right": tirx.expr.RShift,
    "select": tirx.Select,
}
WRAPPING = {"add": tirx.Add, "sub": tirx.Sub, "mul": tirx.Mul}


def stored_as(dtype: str) -> str:
    """The type in which memory holds `dtype`. Half-precision numbers travel as their bits."""
    return "uint16" if dtype in HALVES else "uint8" if dtype == "bool" else dtype


class Arithmetic(ABC):
    @abstractmethod
    def constant(self, value: Any, dtype: str) -> Expr: ...

    @abstractmethod
    def cast(self, value: Expr, dtype: str) -> Expr: ...

    @abstractmethod
    def reinterpret(self, value: Expr, dtype: str) -> Expr: ...

    @abstractmethod
    def from_half(self, bits: Expr, dtype: str) -> Expr: ...

    @abstractmethod
    def to_half(self, value: Expr, dtype: str) -> Expr:
        """The bits of a float32, rounded to nearest even."""

    @abstractmethod
    def float_function(self, op: str, dtype: str, args: Sequence[Expr], attr: Any) -> Expr:
        """A function with a float result. min and max propagate NaN."""

    @abstractmethod
    def wrapping(self, op: str, dtype: str, a: Expr, b: Expr) -> Expr:
        """One of WRAPPING on integers, in a form that a compiler cannot assume never overflows."""

    def apply(self, op: str, dtype: str, args: Sequence[Expr], attr: Any = None) -> Expr:
        if op == "const":
            return self.constant(attr, dtype)
        if op in ("checked", "single"):
            return args[0]
        if op == "scaled":
            return self._by_formula(binary.scaled, args, (dtype, attr))
        if op == "flushing_mul":
            return self.flushed_product(args, dtype)
        if op == "cast":
            return self.cast(args[0], dtype)
        if op == "reinterpret":
            return self.reinterpret(args[0], dtype)
        if op == "from_half":
            return self.from_half(args[0], attr)
        if op == "round_to":
            return self.from_half(self.to_half(args[0], attr), attr)
        if op not in _PLAIN or (is_float(dtype) and op in ("min", "max", "larger")):
            return keep(self.float_function(op, dtype, args, attr))
        if op in WRAPPING and dtype in ("int32", "int64"):
            return keep(self.wrapping(op, dtype, *args))
        return keep(_PLAIN[op](*args))

    def _by_formula(
        self, formula: Callable[..., Node], args: Sequence[Expr], dtypes: Sequence[str]
    ) -> Expr:
        operands = [node("operand", dtype, attr=(n, 0)) for n, dtype in enumerate(dtypes)]
        return Values(self, dict(zip(operands, args, strict=True)).get)[formula(*operands)]

    def flushed_product(self, factors: Sequence[Expr], dtype: str) -> Expr:
        """The product by a balanced tree, or 0 if a part of that tree is subnormal."""
        return self._by_formula(binary.flushed_product, factors, [dtype] * len(factors))

    def combined(self, op: str, dtype: str, values: Sequence[Expr]) -> Expr:
        """An associative operation over any number of values."""
        if op == "flushing_mul":
            return self.flushed_product(values, dtype)
        return balanced(lambda a, b: self.apply(op, dtype, (a, b)), values)

    def decode(self, stored: Expr, dtype: str) -> Expr:
        return self.from_half(stored, dtype) if dtype in HALVES else stored

    def encode(self, value: Expr, dtype: str) -> Expr:
        return self.to_half(value, dtype) if dtype in HALVES else self.cast(value, stored_as(dtype))


class Values:
    """The value of each node at one position, emitted when first asked for.

    `given` supplies loads, indices and anything else that is known already, and None for the rest.
    """

    def __init__(self, arithmetic: Arithmetic, given: Callable[[Node], Expr | None]) -> None:
        self._arithmetic, self._given = arithmetic, given
        self.known: dict[Node, Expr] = {}

    def __getitem__(self, node: Node) -> Expr:
        known = self.known
        for each in () if node in known else walk([node], self._is_computed):
            if each not in known:
                args = [known[arg] for arg in each.args]
                known[each] = self._arithmetic.apply(each.op, each.dtype, args, each.attr)
        return known[node]

    def _is_computed(self, node: Node) -> bool:
        if node not in self.known and (value := self._given(node)) is not None:
            self.known[node] = value
        return node not in self.known
