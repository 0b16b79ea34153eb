"""Sharing long reductions among workers: partial results first, then their fixed-order merge."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from tbekit.schedules import nodes
from tbekit.schedules.axes import select_axes, simplify_axes
from tbekit.schedules.formulas import op
from tbekit.schedules.nodes import Access, Affine, Buffer, Node, node
from tbekit.schedules.problem import Problem, Store, Sweep


def split(problem: Problem, shared: Collection[int]) -> Iterator[Problem]:
    """Problems that, run in order, do the same with the reduced axes `shared` run side by side.

    Each sweep becomes one problem that keeps those axes, and one that reduces only them.
    """
    wide = [axis for axis in range(len(problem.axes)) if axis in shared or axis in problem.kept]
    axes = tuple(
        replace(a, reduced=False) if i in shared else a for i, a in enumerate(problem.axes)
    )
    sweeps, peak = _with_sums_beside_peak(problem.sweeps)
    last = [sweep for sweep in sweeps if sweep.reductions][-1]
    totals: dict[Node, Node] = {}
    for sweep in sweeps:
        partials: list[Store] = []
        merged: dict[Node, Node] = {}
        for reduction in sweep.reductions:
            stores = [to_scratch(problem, wide, value) for value in nodes.parts(reduction)]
            terms = list(map(read_back, stores))
            if peak and sweep is sweeps[0] and partials:
                stores, terms = _rescaled(stores[0], peak, read_back(partials[0]), merged[peak])
            merges = _merges(reduction, terms, precise=len(problem.sweeps) == 1)
            merged.update(zip(nodes.parts(reduction), merges, strict=True))
            partials += stores
        yield simplify_axes(_given(Problem(axes, (*partials, *sweep.stores)), totals))
        if not merged:
            continue
        needed = () if sweep is sweeps[-1] else merged
        saved = [to_scratch(problem, problem.kept, value) for value in needed]
        results = (*saved, *(problem.row_stores if sweep is last else ()))
        yield simplify_axes(
            select_axes(_given(Problem(problem.axes, results), totals | merged), wide)
        )
        totals |= {store.value: read_back(store) for store in saved}


def _merges(reduction: Node, terms: Sequence[Node], precise: bool) -> list[Node]:
    """A `precise` sum adds in float64, since its chunks may have spent all roundings but one."""
    combiner = reduction.attr
    if precise and nodes.is_float32_sum(reduction):
        total = nodes.reduce_by("add", combiner.identities[0], nodes.cast(terms[0], "float64"))
        return [nodes.cast(total, "float32")]
    return nodes.parts(node("reduce", reduction.dtype, *terms, attr=combiner))


def _shifted_power(total: Node, peak: Node) -> tuple[Node, Node] | None:
    """For a sum of exp(beta * (x - peak)), or of 0 under a mask: that term, and x."""
    term = total.args[0]
    if term.op == "select" and peak not in nodes.walk(term.args[:1]):
        otherwise = term.args[2]
        term = term.args[1] if otherwise.op == "const" and otherwise.attr == 0 else term
    if total.attr.kind != "add" or term.op != "exp_nonpositive":
        return None
    shift = term.args[0]
    while shift.op == "mul":
        shift = shift.args[0]
    x, top = shift.args
    return (term, x) if top is peak else None


def _with_sums_beside_peak(sweeps: Sequence[Sweep]) -> tuple[Sequence[Sweep], Node | None]:
    """Sums of exp(x - max x) can use each chunk's own maximum, and so share its step."""
    if len(sweeps) < 2 or len(sweeps[0].reductions) != 1 or sweeps[0].stores or sweeps[1].stores:
        return sweeps, None
    [top], sums = sweeps[0].reductions, sweeps[1].reductions
    if not all(_shifted_power(total, nodes.part(top)) for total in sums):
        return sweeps, None
    return [Sweep((top, *sums), ()), *sweeps[2:]], nodes.part(top)


def _rescaled(
    partial: Store, peak: Node, of_chunk: Node, of_row: Node
) -> tuple[list[Store], list[Node]]:
    """A chunk's sum from its own maximum, and that sum as a term of the row's."""
    term, x = _shifted_power(partial.value.args[0], peak) or ()  # type: ignore[misc]
    # A chunk of -inf must give 0, not NaN.
    finite = op("max", peak, float(np.finfo(peak.dtype).min))
    [total] = nodes.substitute([partial.value], {peak: finite})
    [scale] = nodes.substitute([term], {x: of_chunk, peak: of_row})
    return [replace(partial, value=total)], [op("mul", read_back(partial), scale)]


def axis_to_cut(
    problem: Problem, candidates: Sequence[int], chunks: int, enough: float = math.inf
) -> int:
    """The outermost axis that gives even `chunks` or is long `enough`, or else the longest."""
    even = (
        axis
        for axis in candidates
        if problem.axes[axis].extent >= min(8 * chunks, enough)
        or problem.axes[axis].extent % chunks == 0
    )
    return next(even, max(candidates, key=lambda axis: problem.axes[axis].extent))


def _given(problem: Problem, known: dict[Node, Node]) -> Problem:
    return problem.with_values(nodes.substitute([store.value for store in problem.stores], known))


def to_scratch(problem: Problem, axes: Sequence[int], value: Node) -> Store:
    strides = [0] * len(problem.axes)
    for place, axis in enumerate(axes):
        strides[axis] = math.prod(problem.axes[inner].extent for inner in axes[place + 1 :])
    buffer = Buffer("scratch", value.dtype, problem.count(axes), scratch=True)
    return Store(Access(buffer, Affine(tuple(strides))), value)


def read_back(store: Store) -> Node:
    return node("load", store.value.dtype, attr=store.access)
