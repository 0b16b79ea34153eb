"""Holding integers in the narrowest types that a problem's sizes allow."""

import math
from dataclasses import replace
from functools import partial

from tbekit.descriptors.dtypes import integer_range, is_float, itemsize
from tbekit.descriptors.sizes import least, most
from tbekit.schedules import nodes
from tbekit.schedules.formulas import TESTS
from tbekit.schedules.nodes import Combiner, Node, cast, const, node
from tbekit.schedules.ordering import parts_first
from tbekit.schedules.problem import Problem

_INTEGER_TYPES = ("int8", "int16", "int32", "int64")


def narrow_indices(problem: Problem, narrowest: str) -> Problem:
    """Carry a position that a reduction only compares and selects in the narrowest type for it."""
    farthest = [most(axis.longest) - 1 for axis in problem.axes]

    def reach(source: Node) -> float:
        if source.op == "select":
            return max(map(reach, nodes.arms(source)))
        if source.op == "const":
            return abs(source.attr)
        if source.op != "index" or min(map(least, (source.attr.offset, *source.attr.strides))) < 0:
            return math.inf
        return most(source.attr.at(farthest))

    def rule(value: Node) -> Node:
        if value.op == "part" and value.dtype != nodes.part(value.args[0], value.attr).dtype:
            return cast(nodes.part(value.args[0], value.attr), value.dtype)
        if value.op == "cast" == value.args[0].op and value.args[0].dtype == "int64":
            [inner] = value.args[0].args
            return cast(inner, value.dtype) if inner.dtype in _INTEGER_TYPES else value
        for place, source in enumerate(value.args if value.op == "reduce" else ()):
            combiner = value.attr
            dtype = _fitting(max(reach(source), abs(combiner.identities[place])), narrowest)
            shrinks = source.dtype in _INTEGER_TYPES and itemsize(dtype) < itemsize(source.dtype)
            if shrinks and (results := _moving_only(combiner, place, dtype)):
                args = [*value.args[:place], _retyped(source, dtype), *value.args[place + 1 :]]
                narrow = replace(combiner, results=results)
                value = node("reduce", args[0].dtype, *args, attr=narrow)
        return value

    return problem.rewritten(rule)


def _moving_only(combiner: Combiner, place: int, dtype: str) -> tuple[Node, ...]:
    """The results with one accumulator retyped, or none if anything is computed from it."""
    done: dict[Node, Node] = {}
    for old in nodes.walk(combiner.results):
        args = [done[arg] for arg in old.args]
        moved = [new.dtype != arg.dtype for new, arg in zip(args, old.args, strict=True)]
        if any(moved) and not (all(moved[-2:]) and old.op in ("select", *TESTS)):
            return ()
        own = old.attr[1] == place if old.op == "operand" else any(moved) and old.op == "select"
        done[old] = node(old.op, dtype if own else old.dtype, *args, attr=old.attr)
    changed = [done[result].dtype != result.dtype for result in combiner.results]
    return (
        tuple(map(done.__getitem__, combiner.results))
        if changed[place] and sum(changed) == 1
        else ()
    )


def _fitting(magnitude: float, narrowest: str) -> str:
    types = _INTEGER_TYPES[_INTEGER_TYPES.index(narrowest) :]
    return next((t for t in types if magnitude <= integer_range(t)[1]), "int64")


def narrow_integer_sums(problem: Problem, narrowest: str, tree_terms: int) -> Problem:
    """Sum small integers in the narrowest types that stay exact.

    Emitters add at most `tree_terms` terms in the type of the source, then widen to the type of
    the reduction.
    """
    count = most(problem.count(problem.reduced))

    fitting = partial(_fitting, narrowest=narrowest)

    def rule(value: Node) -> Node:
        if value.op != "part" or value.dtype != "int64" or value.args[0].attr.kind != "add":
            return value
        [source] = value.args[0].args
        magnitude = _magnitude(source)
        if fitting(magnitude * min(count, tree_terms)) == "int64":
            return value
        terms = _retyped(source, fitting(magnitude * min(count, tree_terms)))
        return cast(nodes.reduce_by("add", 0, terms, fitting(magnitude * count)), "int64")

    return problem.rewritten(rule)


def _magnitude(root: Node) -> float:
    """A bound on the size of an int64 value and of every step towards it."""
    bounds: dict[Node, float] = {}
    for value in parts_first([root], _operands):
        if value.op == "const":
            bounds[value] = abs(value.attr)
        elif value.op == "cast" and not is_float(value.args[0].dtype):
            bounds[value] = max(map(abs, integer_range(value.args[0].dtype)))
        elif not _operands(value):
            return math.inf
        else:
            a, b = (max(bounds[arg], 1) for arg in _operands(value))
            is_negation = value.op in ("add", "sub") and value.args[0] is const(0, value.dtype)
            bound = b if is_negation else {"add": a + b, "sub": a + b, "mul": a * b}.get(value.op)
            bounds[value] = min(bound or max(a, b), 2**63)
    return bounds[root]


def _operands(value: Node) -> tuple[Node, ...]:
    """The operands that have the value's own type, for the operations that can be narrowed."""
    return value.args[-2:] if value.op in ("add", "sub", "mul", "min", "max", "select") else ()


def _retyped(root: Node, dtype: str) -> Node:
    done: dict[Node, Node] = {}
    for value in parts_first([root], _operands):
        if value.op == "cast":
            done[value] = cast(value.args[0], dtype)
        else:
            args = *value.args[:-2], *map(done.__getitem__, _operands(value))
            done[value] = node(value.op, dtype, *args, attr=value.attr)
    return done[root]
