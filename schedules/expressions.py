"""Translates the expressions of one te stage into nodes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import te, tirx

from tbekit.descriptors.dtypes import HALVES, integer_range, is_float, parse_dtype
from tbekit.errors import TbeError
from tbekit.schedules import formulas, nodes
from tbekit.schedules.indices import Space
from tbekit.schedules.nodes import Affine, Combiner, Node, node
from tbekit.schedules.ordering import parts_first
from tbekit.schedules.tensors import dtype_of

EXCUSED = "tbekit_excused"
_OPERATIONS = {
    tirx.Add: "add",
    tirx.Sub: "sub",
    tirx.Mul: "mul",
    tirx.Div: "div",
    tirx.Mod: "mod",
    tirx.FloorDiv: "floordiv",
    tirx.FloorMod: "floormod",
    tirx.Min: "min",
    tirx.Max: "max",
    tirx.EQ: "eq",
    tirx.NE: "ne",
    tirx.LT: "lt",
    tirx.LE: "le",
    tirx.GT: "gt",
    tirx.GE: "ge",
    tirx.And: "and",
    tirx.Or: "or",
    tirx.Not: "not",
    tirx.expr.BitwiseAnd: "bit_and",
    tirx.expr.BitwiseOr: "bit_or",
    tirx.expr.BitwiseXor: "bit_xor",
    tirx.expr.BitwiseNot: "bit_not",
    tirx.expr.LShift: "shift_left",
    tirx.expr.RShift: "shift_right",
    tirx.Select: "select",
}
_FUNCTIONS = {
    "if_then_else": "select",
    "fabs": "abs",
    "nearbyint": "round",
    EXCUSED: "excused",
    **{name: name for name in ("exp", "log", "sqrt", "erf", "tanh", "reinterpret", "isnan")},
    **{name: name for name in ("round", "floor", "ceil", "trunc", *formulas.FORMULAS)},
}
_FIELDS = ("condition", "true_value", "false_value", "a", "b")
_OVER_FLAGS = {"and": "min", "min": "min", "or": "max", "max": "max"}

Read = Callable[[te.Tensor, tuple[Affine, ...]], Node]


def computed_in(dtype: str) -> str:
    return "float32" if dtype in HALVES else dtype


def operands_of(expr: Any) -> list[Any]:
    """The values that an expression is computed from, without a load's indices."""
    if isinstance(expr, tvm.ir.Call):
        args = () if expr.op.name.endswith("tensor_load") else expr.args
        return [arg for arg in args if not isinstance(arg, tvm.ir.StringImm)]
    if isinstance(expr, tirx.Cast):
        return [expr.value]
    return [getattr(expr, field) for field in _FIELDS if hasattr(expr, field)]


class Translator:
    """`variables` places the stage's axes in `space`, and `read` gives the tensors it reads.

    `met` is told of each expression before it is translated.
    """

    def __init__(
        self, space: Space, variables: dict[Any, Affine], read: Read, met: Callable[[Any], None]
    ) -> None:
        self._space, self._variables, self._read, self._met = space, variables, read, met
        self._known: dict[Any, Node] = {}  # expressions share their parts

    def value(self, expr: Any) -> Node:
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):  # as keys, 1 and True would be one
            return self._convert(expr)
        for each in parts_first([expr], self._unknown_operands):
            if each not in self._known:
                self._known[each] = self._convert(each)
        return self._known[expr]

    def _unknown_operands(self, expr: Any) -> list[Any]:
        self._met(expr)
        operands = () if expr in self._known else operands_of(expr)
        return [each for each in operands if not isinstance(each, tirx.IntImm | tirx.FloatImm)]

    def reduction(self, body: Any, index: int, has_axes: bool) -> Node:
        """One result of a Reduce. Without axes, each row has a single term."""
        terms = [self.value(source) for source in body.source]
        combiner, start = _neutral(self._combiner(body.combiner), terms, dtype_of(body.source[0]))
        if not (isinstance(body.condition, tirx.IntImm) and body.condition.value):
            counts = self.value(body.condition)
            terms = [
                node("select", term.dtype, counts, term, nodes.const(identity, term.dtype))
                for term, identity in zip(terms, combiner.identities, strict=True)
            ]
        results = _reduced(combiner, terms) if has_axes else list(map(nodes.single, terms))
        start = list(map(self.value, body.init)) or start
        if not start:
            return results[index]
        operands = {
            node("operand", value.dtype, attr=(side, place)): value
            for side, values in enumerate((start, results))
            for place, value in enumerate(values)
        }
        return nodes.substitute(combiner.results, operands)[index]

    def _combiner(self, reducer: Any) -> Combiner:
        for side, variables in enumerate((reducer.lhs, reducer.rhs)):
            for index, var in enumerate(variables):
                self._known[var] = node("operand", computed_in(dtype_of(var)), attr=(side, index))
        results = tuple(map(self.value, reducer.result))
        identities = [self.value(identity) for identity in reducer.identity_element]
        if any(identity.op != "const" for identity in identities):
            raise TbeError("a reducer's identity is not a constant; give one made by tvm.const")
        first = results[0]
        if first.op == "select" and first.args[0] is node("gt", "bool", *first.args[1:]):
            # a if a > b else b: a maximum that leaves open what NaN does.
            results = (node("larger", first.dtype, *first.args[1:]), *results[1:])
        return Combiner(results, tuple(identity.attr for identity in identities))

    def _convert(self, expr: Any) -> Node:
        declared = parse_dtype(dtype_of(expr), "the graph's dtype")
        dtype = computed_in(declared)
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            return nodes.const(expr.value, dtype)
        if isinstance(expr, tvm.ir.Var):
            return node("index", dtype, attr=self._space.affine(expr, self._variables))
        if isinstance(expr, tirx.Cast):
            return _cast(self.value(expr.value), declared)
        if isinstance(expr, tirx.Let):
            self._known[expr.var] = self.value(expr.value)
            return self.value(expr.body)
        if isinstance(expr, tvm.ir.Call):
            name = expr.op.name.rpartition(".")[2]
            if name == "tensor_load":
                tensor, *indices = expr.args
                return self._read(tensor, self._space.position(tensor, indices, self._variables))
            name = expr.args[0].value if name == "call_pure_extern" else name
            op = _FUNCTIONS.get(name)
        else:
            name, op = type(expr).__name__, _OPERATIONS.get(type(expr))
        operands = operands_of(expr)
        if op == "reinterpret" and (declared in HALVES or dtype_of(operands[0]) in HALVES):
            name, op = "the bits of a half-precision number", None
        if op is None:
            raise TbeError(f"the graph uses {name}, which the schedules cannot compute")
        return formulas.apply(op, dtype, [self.value(operand) for operand in operands])


def _cast(value: Node, dtype: str) -> Node:
    if dtype == "bool" != value.dtype:
        return node("ne", "bool", value, nodes.const(0, value.dtype))
    if value.op == "index" and dtype in ("int32", "int64"):
        return node("index", dtype, attr=value.attr)
    value = nodes.cast(value, computed_in(dtype))
    return node("round_to", value.dtype, value, attr=dtype) if dtype in HALVES else value


def _neutral(combiner: Combiner, terms: list[Node], declared: str) -> tuple[Combiner, list[Node]]:
    """The combiner with a true identity, since every lane starts from it.

    If the reducer's own was not one, it comes back as a value to be counted once.
    """
    if not combiner.kind:
        # An index of -1 for "none yet" would win ties against real ones.
        pairs = zip(terms, combiner.identities, strict=True)
        identities = tuple(
            0 if term.op == "index" and start == -1 else start for term, start in pairs
        )
        return replace(combiner, identities=identities), []
    dtype, [start] = terms[0].dtype, combiner.identities
    low, high = (-math.inf, math.inf) if is_float(dtype) else integer_range(dtype)
    identity = {"add": 0, "mul": 1, "max": low, "larger": low, "min": high}.get(
        combiner.kind, start
    )
    # te.max starts from the lowest finite number, which stands for -inf.
    limit = abs(tirx.max_value(declared).value) if is_float(declared) else math.inf
    if start == identity or (math.isinf(identity) and start == math.copysign(limit, identity)):
        return replace(combiner, identities=(identity,)), []
    return replace(combiner, identities=(identity,)), [nodes.const(start, dtype)]


def _reduced(combiner: Combiner, terms: Sequence[Node]) -> list[Node]:
    if all(term.dtype != "bool" for term in terms):
        return nodes.parts(node("reduce", terms[0].dtype, *terms, attr=combiner))
    # Accumulators cannot hold flags, so these go through bytes.
    if (kind := _OVER_FLAGS.get(combiner.kind or "")) is None:
        raise TbeError("the graph reduces bools by other than and, or, min or max; cast them first")
    extreme = nodes.reduce_by(kind, int(kind == "min"), nodes.cast(terms[0], "uint8"))
    return [_cast(extreme, "bool")]
