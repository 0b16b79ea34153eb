"""Scalar expressions over a problem's axes, as a graph in which equal nodes are one object."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tbekit.descriptors.dtypes import is_float
from tbekit.schedules.ordering import parts_first


class Check(NamedTuple):
    """Passed by a magnitude from `floor` to `ceiling` that is well inside its type's range."""

    floor: float
    ceiling: float = math.inf


@dataclass(frozen=True, eq=False)
class Buffer:
    """An argument of the kernel, or scratch that one step leaves for the next."""

    name: str
    dtype: str
    size: Any
    scratch: bool = False
    spills: Check | None = None

    def spilling(self, check: Check) -> "Buffer":
        """With room after its values for the fraction and the power of those that fail `check`."""
        return replace(self, size=3 * self.size, spills=check)


@dataclass(frozen=True)
class Affine:
    """offset + the sum of stride * coordinate, with one stride for each axis.

    These numbers, like all sizes in a problem, are ints or `Size`s.
    """

    strides: tuple[Any, ...]
    offset: Any = 0

    def step(self, coordinates: Sequence[Any]) -> Any:
        return sum(c * s for c, s in zip(coordinates, self.strides, strict=True) if s)

    def at(self, coordinates: Sequence[Any]) -> Any:
        return self.step(coordinates) + self.offset

    def moves_along(self, axes: Iterable[int]) -> bool:
        return any(self.strides[axis] for axis in axes)


Remap = Callable[[Affine], Affine]


@dataclass(frozen=True)
class Bound:
    """Holds where position < limit."""

    position: Affine
    limit: Any

    def remapped(self, remap: Remap) -> "Bound":
        return Bound(remap(self.position), self.limit)


@dataclass(frozen=True)
class Access:
    """Where a load or store goes. Memory is touched only where all the guards hold."""

    buffer: Buffer
    address: Affine
    guards: tuple[Bound, ...] = ()

    def remapped(self, remap: Remap) -> "Access":
        guards = tuple(guard.remapped(remap) for guard in self.guards)
        return Access(self.buffer, remap(self.address), guards)

    def affines(self) -> list[Affine]:
        return [self.address, *(guard.position for guard in self.guards)]


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. Make it with `node`, so that identity is equality.

    Besides arithmetic, `op` is one of these, with its `attr`:
    const (the value), load (an Access), index (an Affine), reduce (a Combiner, with one argument
    per accumulator), part (which accumulator of its reduce), operand (side and accumulator,
    inside a Combiner), padded (the Bounds outside which its argument is padding), checked (the
    Check without which its row is done again; further arguments are flags that waive its floor).
    An excused is its first argument, whose underflow is harmless where its second holds. A single
    is the result of a reduction of one term. A scaled is its first argument times 2 to the power of
    its second, whose type is `attr`.
    """

    op: str
    dtype: str
    args: tuple["Node", ...]
    attr: Any


@dataclass(frozen=True)
class Combiner:
    """How a reduction merges two sets of accumulators."""

    results: tuple[Node, ...]
    identities: tuple[Any, ...]
    # An operation that can merge a few terms instead, while their other accumulators are constant.
    on_terms: str | None = None
    check: Check | None = None  # for a partial result, if that may leave the type's range

    @property
    def kind(self) -> str | None:
        """The operation, if the combiner is a single one on its two operands."""
        result = self.results[0]
        plain = len(self.results) == 1 and [arg.op for arg in result.args] == ["operand"] * 2
        return result.op if plain else None

    @property
    def choice(self) -> Node | None:
        """The test, if the combiner returns one of its operands whole: the first where it holds."""
        test = self.results[0].args[0] if self.results[0].op == "select" else None
        whole = all(
            result.op == "select"
            and result.args == (test, *(node("operand", result.dtype, attr=(s, n)) for s in (0, 1)))
            for n, result in enumerate(self.results)
        )
        return test if whole else None

    @property
    def idempotent(self) -> bool:
        """Whether counting a term twice is harmless."""
        return self.kind in ("max", "min", "larger", "bit_and", "bit_or")


ARITHMETIC_KINDS = frozenset(("add", "mul", "flushing_mul"))  # the others choose among values
_interned: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()


def node(op: str, dtype: str, *args: Node, attr: Any = None) -> Node:
    # repr tells 0.0 from -0.0, and makes NaN equal to itself.
    key = (op, dtype, args, repr(attr) if op == "const" else attr)
    return _interned.setdefault(key, Node(op, dtype, args, attr))


def const(value: Any, dtype: str) -> Node:
    return node("const", dtype, attr=value)


def cast(value: Node, dtype: str) -> Node:
    return value if value.dtype == dtype else node("cast", dtype, value)


def single(term: Node) -> Node:
    return node("single", term.dtype, term) if is_float(term.dtype) else term


def part(reduction: Node, index: int = 0) -> Node:
    dtype = reduction.attr.results[index].dtype
    return node("part", dtype, reduction, attr=index)


def parts(reduction: Node) -> list[Node]:
    return [part(reduction, index) for index in range(len(reduction.args))]


def reduce_by(kind: str, identity: Any, source: Node, dtype: str | None = None) -> Node:
    """The result of a one-operation reduction, accumulated in `dtype`."""
    dtype = dtype or source.dtype
    operands = (node("operand", dtype, attr=(side, 0)) for side in (0, 1))
    combiner = Combiner((node(kind, dtype, *operands),), (identity,))
    return part(node("reduce", dtype, source, attr=combiner))


def is_float32_sum(value: Node) -> bool:
    return value.op == "reduce" and value.attr.kind == "add" and part(value).dtype == "float32"


_COSTS = {"exp": 18, "exp_nonpositive": 12, "log": 30, "div": 5, "sqrt": 6, "round_to": 4}
_COSTS |= {"erf": 32, "tanh": 32, "scaled": 18}


def cost(value: Node) -> int:
    """Roughly the instructions that one operation takes."""
    return _COSTS.get(value.op, 1)


def walk(roots: Iterable[Node], enter: Callable[[Node], bool] = lambda _: True) -> Iterator[Node]:
    """Each reachable node once, arguments first. Arguments are skipped where `enter` is false."""
    return parts_first(roots, lambda current: current.args if enter(current) else ())


def arms(value: Node) -> list[Node]:
    """What a value may be, through any number of selects."""
    reached = parts_first([value], lambda each: each.args[1:] if each.op == "select" else ())
    return [each for each in reached if each.op != "select"]


def is_zero(value: Node) -> bool:
    return value.op == "const" and value.attr == 0


def is_whole(value: Node) -> bool:
    """Whether a float is always an integer."""
    return all(
        float(arm.attr).is_integer()
        if arm.op == "const"
        else arm.op == "cast" and not is_float(arm.args[0].dtype)
        for arm in arms(value)
    )


def rewrite(roots: Sequence[Node], rule: Callable[[Node], Node]) -> list[Node]:
    """Apply `rule` to every node, after its arguments have been rewritten."""
    done: dict[Node, Node] = {}
    for old in walk(roots):
        done[old] = rule(node(old.op, old.dtype, *(done[arg] for arg in old.args), attr=old.attr))
    return [done[root] for root in roots]


def substitute(roots: Sequence[Node], replacements: dict[Node, Node]) -> list[Node]:
    done = dict(replacements)
    for old in walk(roots, lambda current: current not in replacements):
        if old not in done:
            done[old] = node(old.op, old.dtype, *(done[arg] for arg in old.args), attr=old.attr)
    return [done[root] for root in roots]


def affines_of(leaf: Node) -> list[Affine]:
    """The functions of the coordinates that this node itself evaluates."""
    if leaf.op == "load":
        return list(leaf.attr.affines())
    return [leaf.attr] if leaf.op == "index" else []


def remapped(leaf: Node, remap: Remap) -> Node:
    """The same node over other axes."""
    if leaf.op == "index":
        attr: Any = remap(leaf.attr)
    elif leaf.op == "load":
        attr = leaf.attr.remapped(remap)
    elif leaf.op == "padded":
        attr = tuple(bound.remapped(remap) for bound in leaf.attr)
    else:
        return leaf
    return node(leaf.op, leaf.dtype, *leaf.args, attr=attr)


def with_strides(strides: Callable[[tuple[Any, ...]], Iterable[Any]]) -> Remap:
    return lambda affine: replace(affine, strides=tuple(strides(affine.strides)))
