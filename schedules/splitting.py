"""Sharing long reductions among workers: partial results first, then their fixed-order merge."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tbekit.schedules import nodes
from tbekit.schedules.axes import select_axes, simplify_axes
from tbekit.schedules.formulas import op, select
from tbekit.schedules.nodes import Access, Affine, Buffer, Node, node
from tbekit.schedules.problem import Problem, Store, Sweep
from tbekit.schedules.rewrites import leaves_out_peaks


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
        values = (value for reduction in sweep.reductions for value in nodes.parts(reduction))
        partials = {value: to_scratch(problem, wide, value) for value in values}
        merged: dict[Node, Node] = {}
        for reduction in sweep.reductions:
            terms = [read_back(partials[value]) for value in nodes.parts(reduction)]
            if peak and peak in merged:
                terms = [_rescaled(reduction, partials, peak, merged[peak])]
                # A chunk of -inf must give 0, not NaN.
                finite = op("max", peak, float(np.finfo(peak.dtype).min))
                total = nodes.part(reduction)
                [own] = nodes.substitute([total], {peak: finite})
                partials[total] = replace(partials[total], value=own)
            merges = _merges(reduction, terms, precise=len(problem.sweeps) == 1)
            merged.update(zip(nodes.parts(reduction), merges, strict=True))
        yield simplify_axes(_given(Problem(axes, (*partials.values(), *sweep.stores)), totals))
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


def _shifted_power(total: Node, peak: Node) -> tuple[Node, Node, Node | None] | None:
    """For a sum of exp(beta * (x - peak)), or of 0 under a mask: that term, and x.

    Third, if the sum leaves out the terms at which x is the peak, the test for those.
    """
    term, at_peak = total.args[0], None
    if term.op == "select" and peak not in nodes.walk(term.args[:1]):
        term = term.args[1] if nodes.is_zero(term.args[2]) else term
    if leaves_out_peaks(term):
        at_peak, _, term = term.args
    if total.attr.kind != "add" or term.op != "exp_nonpositive":
        return None
    [shift] = term.args
    while shift.op == "mul":
        shift = shift.args[0]
    x, top = shift.args
    return (term, x, at_peak) if top is peak else None


def _with_sums_beside_peak(sweeps: Sequence[Sweep]) -> tuple[Sequence[Sweep], Node | None]:
    """Sums of exp(x - max x) can use each chunk's own maximum, and so share its step."""
    if len(sweeps) < 2 or len(sweeps[0].reductions) != 1 or sweeps[0].stores or sweeps[1].stores:
        return sweeps, None
    [top], sums = sweeps[0].reductions, sweeps[1].reductions
    powers = [_shifted_power(total, nodes.part(top)) for total in sums]
    if not all(
        power and _with_peak(total, power) in sums
        for total, power in zip(sums, powers, strict=True)
    ):
        return sweeps, None
    return [Sweep((top, *sums), ()), *sweeps[2:]], nodes.part(top)


def _with_peak(total: Node, power: tuple[Node, Node, Node | None]) -> Node:
    """The same sum, with no term left out."""
    term, _, at_peak = power
    return nodes.rewrite([total], lambda n: term if n.args[:1] == (at_peak,) else n)[0]


def _rescaled(reduction: Node, partials: Mapping[Node, Store], peak: Node, of_row: Node) -> Node:
    """A chunk's sum from its own maximum, as a term of the row's."""
    power = _shifted_power(reduction, peak)
    assert power, "only such sums share a step with their peak"
    term, x, at_peak = power
    known = {x: read_back(partials[peak]), peak: of_row}
    whole = read_back(partials[nodes.part(_with_peak(reduction, power))])
    rescaled = op("mul", whole, *nodes.substitute([term], known))
    if at_peak is None:
        return rescaled
    [has_peak] = nodes.substitute([at_peak], known)
    return select(has_peak, read_back(partials[nodes.part(reduction)]), rescaled)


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
    """The store of a reduction's result, for each position on `axes`."""
    strides = [0] * len(problem.axes)
    for place, axis in enumerate(axes):
        strides[axis] = math.prod(problem.axes[inner].extent for inner in axes[place + 1 :])
    buffer = Buffer("scratch", value.dtype, problem.count(axes), scratch=True)
    if value.attr == 0 and (check := value.args[0].attr.check):
        buffer = buffer.spilling(check)
    return Store(Access(buffer, Affine(tuple(strides))), value)


def read_back(store: Store) -> Node:
    return node("load", store.value.dtype, attr=store.access)
