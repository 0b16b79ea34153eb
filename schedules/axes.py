"""Dropping, merging, ordering and cutting the axes of a problem."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations
from typing import Any

from tbekit.descriptors.sizes import divisor, is_fixed, most, typical, within
from tbekit.schedules import nodes
from tbekit.schedules.formulas import op, select
from tbekit.schedules.nodes import Access, Affine, Node, const, node, with_strides
from tbekit.schedules.problem import Axis, Problem

_SHORT_RUN = 32  # a few vectors hold it whole


def simplify_axes(problem: Problem) -> Problem:
    """The fewest axes that say the same, in memory order. At least one is left."""
    if any(axis.extent == 0 for axis in problem.axes):
        problem = _without_terms(problem)
    problem = select_axes(problem, [i for i, axis in enumerate(problem.axes) if axis.extent != 1])
    if not problem.reduced:
        problem = problem.rewritten(_single_term)
    if not problem.axes:
        return problem.over([Axis(1, reduced=False)], with_strides(lambda _: [1]))
    problem = _in_memory_order(_merged(problem))
    return _with_block_merged(problem) if problem.reduced else _in_transposing_order(problem)


def select_axes(problem: Problem, order: Sequence[int]) -> Problem:
    """Keep the listed axes in that order, and hold the others at 0."""
    remap = with_strides(lambda strides: (strides[axis] for axis in order))
    return problem.over((problem.axes[axis] for axis in order), remap)


def cut_axis(problem: Problem, index: int, chunk: Any, least: int = 1) -> Problem:
    """Replace an axis by two: one that counts chunks, then one within a chunk.

    A remainder shorter than `least` joins the chunk before it.
    """
    axis = problem.axes[index]
    if is_fixed(chunk) and divisor(axis.extent) % chunk == 0:
        count, last = axis.extent // chunk, chunk
    else:
        count = (axis.extent - least) // chunk + 1
        last = within(axis.extent - (count - 1) * chunk, least, most(chunk) + least - 1)
    pair = Axis(count, axis.reduced), Axis(chunk, axis.reduced, None if last == chunk else last)
    remap = with_strides(lambda old: (*old[:index], old[index] * chunk, *old[index:]))
    return problem.over((*problem.axes[:index], *pair, *problem.axes[index + 1 :]), remap)


def halve_axis(problem: Problem, index: int) -> Problem:
    """Take the two halves of a kept axis side by side, on a new innermost axis.

    If its extent is odd, they share the middle position.
    """
    extent = problem.axes[index].extent
    axes = [*problem.axes, Axis(2, reduced=False)]
    axes[index] = Axis(extent - extent // 2, reduced=False)
    return problem.over(axes, with_strides(lambda old: (*old, old[index] * (extent // 2))))


def overlap_halves(problem: Problem, half: int) -> Problem:
    """Cover an innermost reduced axis of `half` to 2 * `half` elements by two runs of `half`.

    The second ends where the axis does. What it repeats counts once, and is stored twice.
    """
    *outer, last = problem.axes
    axes = (*outer, Axis(2, reduced=True), Axis(half, reduced=True))
    remap = with_strides(lambda old: (*old[:-1], old[-1] * (last.extent - half), old[-1]))
    side, place, repeats = (
        node("index", "int32", attr=Affine((*[0] * len(outer), *strides), offset))
        for strides, offset in (((1, 0), 0), ((0, 1), 0), ((0, 0), 2 * half - last.extent))
    )
    counts = op("or", op("eq", side, 0), op("ge", place, repeats))

    def rule(value: Node) -> Node:
        if value.op != "reduce" or value.attr.idempotent:
            return value
        pairs = zip(value.args, value.attr.identities, strict=True)
        terms = (select(counts, term, const(identity, term.dtype)) for term, identity in pairs)
        return node("reduce", value.dtype, *terms, attr=value.attr)

    return problem.over(axes, remap).rewritten(rule)


def _without_terms(problem: Problem) -> Problem:
    """With an empty axis only row values are left, and each reduction gives its identity."""
    has_rows = problem.count(problem.kept) != 0
    problem = replace(problem, stores=problem.row_stores if has_rows else ())

    def identity(value: Node) -> Node:
        if value.op != "part":
            return value
        return const(value.args[0].attr.identities[value.attr], value.dtype)

    return select_axes(problem.rewritten(identity), problem.kept)


def _single_term(value: Node) -> Node:
    if value.op != "part":
        return value
    return nodes.single(nodes.cast(value.args[0].args[value.attr], value.dtype))


def _merged(problem: Problem) -> Problem:
    even = [
        index
        for index, axis in enumerate(problem.axes)
        if axis.last_extent is None and not problem.counts_chunks(index)
    ]
    for outer, inner in permutations(even, 2):
        first, second = problem.axes[outer], problem.axes[inner]
        if first.reduced == second.reduced and all(
            affine.strides[outer] == affine.strides[inner] * second.extent
            for affine in problem.affines
        ):
            axes = list(problem.axes)
            axes[inner] = replace(second, extent=first.extent * second.extent)
            others = [index for index in range(len(axes)) if index != outer]
            return _merged(select_axes(replace(problem, axes=tuple(axes)), others))
    return problem


def _with_block_merged(problem: Problem) -> Problem:
    """Merge a short innermost kept axis with the next, if only indices tell the two apart.

    Those are then taken from the merged position by a shift and a mask.
    """
    inner, extent = len(problem.axes) - 1, problem.axes[-1].extent
    if problem.kept[-2:] != (inner - 1, inner):
        return problem
    in_memory = (affine.strides for access in problem.accesses for affine in access.affines())
    adjacent = all(strides[-2] == strides[-1] * extent for strides in in_memory)
    countable = most(problem.count(problem.kept[-2:])) < 2**31
    if not (adjacent and countable) or extent not in (2, 4, 8, 16, 32):
        return problem

    def rule(index: Node) -> Node:
        if index.op != "index" or not any(index.attr.strides[-2:]):
            return index
        *others, per_block, per_element = index.attr.strides
        flat = node("index", index.dtype, attr=Affine((*[0] * len(others), extent, 1)))
        total = node("index", index.dtype, attr=replace(index.attr, strides=(*others, 0, 0)))
        digits = (
            ("shift_right", extent.bit_length() - 1, per_block),
            ("bit_and", extent - 1, per_element),
        )
        for name, operand, weight in digits:
            if weight:
                digit = node(name, index.dtype, flat, const(operand, index.dtype))
                total = node(
                    "add",
                    index.dtype,
                    total,
                    node("mul", index.dtype, digit, const(weight, index.dtype)),
                )
        return total

    return _merged(problem.rewritten(rule))


def _in_memory_order(problem: Problem) -> Problem:
    if not problem.accesses or any(axis.last_extent for axis in problem.axes):
        return problem  # chunks were cut from axes that were in order already

    def rank(access: Access) -> tuple[int, bool]:
        spanned = (axis for axis, stride in enumerate(access.address.strides) if stride)
        return typical(problem.count(spanned)), not access.buffer.scratch

    strides = max(problem.accesses, key=rank).address.strides
    return select_axes(
        problem, sorted(range(len(strides)), key=lambda axis: -typical(strides[axis]))
    )


def _in_transposing_order(problem: Problem, settled: tuple[int, ...] = ()) -> Problem:
    """Where tensors run along different axes, put a short run innermost and the other beside it.

    `settled` is a short innermost axis on which they agree.
    """
    addresses = [access.address.strides for access in reversed(problem.full_accesses)]
    free = [axis for axis in range(len(problem.axes)) if axis not in settled]
    nearest = (min(free, key=lambda axis: typical(strides[axis])) for strides in addresses if free)
    runs = list(dict.fromkeys(nearest))  # the stores' come first
    short = [axis for axis in runs if most(problem.axes[axis].extent) <= _SHORT_RUN]
    if len(runs) < 2:
        return _in_transposing_order(problem, tuple(short)) if short and not settled else problem
    if not short:
        cuts = ((axis, run) for run in (16, 8, 4) for axis in runs)
        evens = ((axis, run) for axis, run in cuts if divisor(problem.axes[axis].extent) % run == 0)
        if even := next(evens, None):
            moved = tuple(axis + (axis > even[0]) for axis in settled)
            return _in_transposing_order(cut_axis(problem, *even), moved)
    inner = (short or runs)[0]
    free.remove(inner)
    free.sort(key=lambda axis: -min(typical(strides[axis]) for strides in addresses))
    return select_axes(problem, [*free, inner, *settled])
