"""Reads one result of a te graph over a set of axes, inlining all that can be inlined."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import tvm
from tvm import te, tirx

from tbekit.descriptors.dtypes import parse_dtype
from tbekit.descriptors.sizes import least, typical
from tbekit.errors import TbeError
from tbekit.schedules import blocked, nodes
from tbekit.schedules.axes import select_axes
from tbekit.schedules.expressions import Translator, computed_in
from tbekit.schedules.indices import Space
from tbekit.schedules.limits import MOST_OPERATIONS, too_many_operations
from tbekit.schedules.nodes import Access, Affine, Bound, Buffer, Node, node
from tbekit.schedules.problem import Axis, Problem, Store
from tbekit.schedules.tensors import Key, dtype_of, extent_from, key_of, row_major_strides, shape_of

Domain = tuple[Axis, ...]  # kept axes, then reduced ones
Digits = Sequence[Sequence[int]]  # for each axis of a tensor, the extents that it is cut into
Position = tuple[Affine, ...]

_MOST_NESTED_STAGES = 24  # each takes about ten of Python's thousand frames
_FEW = 8  # positions at which a stage is computed anew


class Buffers:
    """The memory behind a graph's arguments, and behind results that later steps read."""

    def __init__(self, cuts: set[Key]) -> None:
        self.cuts = cuts  # stages that are saved even where they could be inlined
        self.arguments: dict[Key, Buffer] = {}
        self._saved: dict[Key, Buffer] = {}
        self.results: dict[Buffer, te.Tensor] = {}

    def argument(self, tensor: te.Tensor) -> Buffer:
        dtype = parse_dtype(dtype_of(tensor), f"tensor {tensor.name!r}: dtype")
        # Buffers are named by position, so that no text of the user's reaches generated code.
        fresh = Buffer(f"tensor{len(self.arguments)}", dtype, math.prod(shape_of(tensor)))
        return self.arguments.setdefault(key_of(tensor), fresh)

    def saved(self, tensor: te.Tensor) -> Buffer:
        dtype, size = computed_in(dtype_of(tensor)), math.prod(shape_of(tensor))
        fresh = Buffer(f"saved{len(self._saved)}", dtype, size, scratch=True)
        buffer = self._saved.setdefault(key_of(tensor), fresh)
        self.results[buffer] = tensor
        return buffer


class _TooDeep(Exception):
    """Unwinds the stack, so that the tensor and position in `args` are read first."""


class TooLarge(Exception):
    """`args` has a stage that is read at many positions, and so is worth saving."""


class Reader:
    """Reads a result over axes of its own, then matches them to those of a domain.

    A reduction over the domain is inlined where it is read at its own row. Any other is loaded
    from scratch memory.
    """

    def __init__(self, buffers: Buffers, domain: Domain, digits: Digits) -> None:
        self._buffers, self._domain, self._digits = buffers, domain, digits
        own = [extent for cut in digits for extent in cut]
        self._space = Space((*(axis.extent for axis in domain), *own))
        self._own = range(len(domain), len(self._space.extents))
        self._values: dict[tuple[Key, Position], Node] = {}
        self._matches: dict[int, int] = {}  # from own axes to the domain's
        self._depth = 0
        self._met: set[tuple[Any, Position]] = set()

    def problem(self, result: te.Tensor, buffer: Buffer) -> Problem | None:
        """The problem that stores `result`, or None if its axes are not those of the domain."""
        tensor, at = blocked.computed_as(result), self._own_position()
        self._result = key_of(tensor)
        value = self._read_without_recursing_far(tensor, at)
        if value.op == "round_to" and value.attr == buffer.dtype:
            value = value.args[0]  # the store rounds
        if tensor is result:
            access = Access(buffer, self._space.weighted(row_major_strides(result), at))
        else:
            address = self._space.weighted(blocked.plain_strides(result), at)
            access = Access(buffer, address, self._bounds(result, at))
        own = (Axis(self._space.extents[place], reduced=False) for place in self._own)
        problem = Problem((*self._domain, *own), (Store(access, value),))
        return folded(problem, len(self._domain), self._matches) if self._domain else problem

    def _own_position(self) -> Position:
        places, position = iter(self._own), []
        for cut in self._digits:
            weights = [math.prod(cut[index + 1 :]) for index in range(len(cut))]
            digits = [self._space.along(next(places)) for _ in cut]
            position.append(self._space.weighted(weights, digits))
        return tuple(position)

    def _read_without_recursing_far(self, tensor: te.Tensor, at: Position) -> Node:
        waiting = [(tensor, at)]
        while waiting:
            try:
                self._depth = 0
                value = self._read(*waiting[-1])
                waiting.pop()
            except _TooDeep as deep:
                waiting.append(deep.args)
        return value

    def _bounds(self, tensor: te.Tensor, at: Position) -> tuple[Bound, ...]:
        limits = blocked.limits_of(tensor)
        return tuple(Bound(self._space.weighted(weights, at), limit) for weights, limit in limits)

    def _is_inside(self, tensor: te.Tensor, at: Position) -> bool:
        return all(map(self._space.stays_below, at, shape_of(tensor)))

    def _checked_read(self, stage: te.Tensor, tensor: te.Tensor, at: Position) -> Node:
        # A select computes both its arms, so it cannot guard a read.
        if not self._is_inside(tensor, at):
            raise TbeError(
                f"stage {stage.name!r} indexes {tensor.name!r} outside its shape "
                f"{shape_of(tensor)}, as padding and concatenation do; every index must stay "
                "inside, even under a condition"
            )
        return self._read(tensor, at)

    def _read(self, tensor: te.Tensor, at: Position) -> Node:
        key = (key_of(tensor), at)
        if key not in self._values:
            if self._depth == _MOST_NESTED_STAGES:
                raise _TooDeep(tensor, at)
            self._depth += 1
            self._values[key] = self._evaluate(tensor, at)
            self._depth -= 1
        return self._values[key]

    def _evaluate(self, tensor: te.Tensor, at: Position) -> Node:
        if isinstance(tensor.op, te.PlaceholderOp):
            return self._load(self._buffers.argument(tensor), tensor, at)
        if not isinstance(tensor.op, te.ComputeOp):
            raise TbeError(
                f"tensor {tensor.name!r} comes from a {type(tensor.op).__name__}, which the "
                "schedules cannot compute; use compute"
            )
        if key_of(tensor) in self._buffers.cuts and key_of(tensor) != self._result:
            return self._load(self._buffers.saved(tensor), tensor, at)
        if not (domain := domain_of(tensor)):
            return blocked.mark_padding(tensor, self._inline(tensor, at), self._bounds(tensor, at))
        if domain != self._domain or not self._claim_row(tensor, at):
            return self._load(self._buffers.saved(tensor), tensor, at)
        kept = iter(range(len(domain)))
        row = (self._space.along(None if n == 1 else next(kept)) for n in shape_of(tensor))
        return self._inline(tensor, tuple(row))

    def _load(self, buffer: Buffer, tensor: te.Tensor, at: Position) -> Node:
        access = Access(buffer, self._space.weighted(row_major_strides(tensor), at))
        if min(map(least, access.address.strides), default=0) < 0:
            raise TbeError(
                f"tensor {tensor.name!r} is read backwards (a flip), which the schedules "
                "cannot compute"
            )
        if buffer.dtype == "bool":
            return node("ne", "bool", node("load", "uint8", attr=access), nodes.const(0, "uint8"))
        return node("load", computed_in(buffer.dtype), attr=access)

    def _inline(self, tensor: te.Tensor, at: Position) -> Node:
        variables = {axis.var: index for axis, index in zip(tensor.op.axis, at, strict=True)}
        reduced = (place for place, axis in enumerate(self._domain) if axis.reduced)
        for axis in tensor.op.reduce_axis:
            place = None if _constant(axis.dom.extent, tensor) == 1 else next(reduced)
            variables[axis.var] = self._space.along(place, _constant(axis.dom.min, tensor))
        # Only a blocked view reaches outside a tensor, and it guards every load under it.
        guarded = blocked.reads_padding(tensor) or not self._is_inside(tensor, at)
        read = self._read if guarded else partial(self._checked_read, tensor)
        translator = Translator(self._space, variables, read, partial(self._count, at))
        body = tensor.op.body[tensor.value_index]
        if isinstance(body, tirx.Reduce):
            return translator.reduction(body, tensor.value_index, bool(domain_of(tensor)))
        return translator.value(body)

    def _count(self, at: Position, expr: Any) -> None:
        self._met.add((expr, at))
        if len(self._met) <= MOST_OPERATIONS:
            return
        readings = Counter(key for key, _ in self._values if key[0].input_tensors)
        often = [key for key, n in readings.items() if n > _FEW and key not in self._buffers.cuts]
        if not often:
            raise too_many_operations()
        raise TooLarge(min(often, key=readings.__getitem__))

    def _claim_row(self, reduction: te.Tensor, at: Position) -> bool:
        """Whether `at` is the current row, once the own axes in it are matched accordingly."""
        matches = dict(self._matches)
        moving = (index for index, n in zip(at, shape_of(reduction), strict=True) if n != 1)
        for axis, index in enumerate(moving):
            place = index.strides.index(1) if 1 in index.strides else None
            if place is None or index != self._space.along(place):
                return False
            if self._space.extents[place] != self._domain[axis].extent:
                return False
            if (matches.setdefault(place, axis) if place in self._own else place) != axis:
                return False
        if len(set(matches.values())) < len(matches):
            return False
        self._matches = matches
        return True


def folded(problem: Problem, rank: int, matches: dict[int, int]) -> Problem | None:
    """The problem over its first `rank` axes, with each later axis laid on one of those.

    The later ones must cover the kept axes, or all. `matches` holds the pairs that are settled.
    """
    axes, matches = problem.axes, dict(matches)
    places = [place for place in range(rank, len(axes)) if place not in matches]
    free = [axis for axis in memory_order(problem) if axis < rank and axis not in matches.values()]
    for choice in (free, [axis for axis in free if not axes[axis].reduced]):
        # The sort is stable, so axes of one extent pair up in the order that memory has them.
        ours, theirs = (
            sorted(some, key=lambda a: str(axes[a].extent)) for some in (places, choice)
        )
        if [axes[a].extent for a in ours] == [axes[a].extent for a in theirs]:
            matches.update(zip(ours, theirs, strict=True))
            break
    else:
        return None

    def laid(strides: tuple[int, ...]) -> list[int]:
        moved = list(strides)
        for place, axis in matches.items():
            moved[axis] += strides[place]
        return moved

    return select_axes(problem.over(axes, nodes.with_strides(laid)), range(rank))


def memory_order(problem: Problem) -> list[int]:
    """The axes as the largest tensor under a reduction holds them, outermost first."""
    reductions = (value for value in problem.nodes if value.op == "reduce")
    loads = [value.attr for value in nodes.walk(reductions) if value.op == "load"]
    order = list(range(len(problem.axes)))
    for access in sorted(loads, key=lambda access: -typical(problem.bytes_moved(access)))[:1]:
        order.sort(key=lambda axis: -typical(access.address.strides[axis]))
    return order


def domain_of(tensor: te.Tensor) -> Domain:
    """The axes of a reduction, without those of extent 1. Empty if nothing is reduced."""
    over = tensor.op.reduce_axis if isinstance(tensor.op, te.ComputeOp) else ()
    reduced = [Axis(_constant(axis.dom.extent, tensor), reduced=True) for axis in over]
    if any(least(axis.extent) < 0 for axis in reduced):
        raise TbeError(f"reduction {tensor.name!r} has a range that ends before it starts")
    if all(axis.extent == 1 for axis in reduced):
        return ()
    kept = [Axis(extent, reduced=False) for extent in shape_of(tensor)]
    return tuple(axis for axis in (*kept, *reduced) if axis.extent != 1)


def _constant(bound: object, reduction: te.Tensor) -> Any:
    extent = extent_from(bound)
    if extent is None:
        extent = extent_from(tvm.sym.Analyzer().simplify(bound))
    if extent is None:
        raise TbeError(f"reduction {reduction.name!r} has a symbolic range; give plain integers")
    return extent
