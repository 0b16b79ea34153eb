"""The scenarios that a CPU kernel tells apart, in the order in which a call tries them."""

from collections.abc import Callable, Iterator
from itertools import pairwise

from tbekit.descriptors.sizes import is_fixed, possibly, typical
from tbekit.schedules.axes import overlap_halves
from tbekit.schedules.cpu.plan import Nest
from tbekit.schedules.cpu.rules import CpuRules
from tbekit.schedules.problem import Problem
from tbekit.schedules.scenarios import Scenario

Attempt = tuple[Scenario, bool]  # with whether its rows are split among threads
Planner = Callable[[Problem], Nest]

# Rows of up to this many vectors go in groups, and keep their totals in float32.
_SHORT_ROWS = (16, 64)
_MEDIUM_ROW = 1024  # vectors: too few for several streams, so distant rows are read together
_HALVES = (4, 6, 8, 16)  # of rows so short that each lane takes one
_SHORT_COLUMN = 32
_HUGE, _LONG, _MANY, _FEW = 2**20, 16384, 256, 8
_MOST_INT32 = 2**31 - 1


def attempts(whole: Scenario, planner: Planner, rules: CpuRules) -> Iterator[Attempt]:
    """The last one suits every size."""
    if whole.problem.is_fixed:
        yield from ((whole, True), (whole, False))
        return
    for scenario, splits in _quick_attempts(whole, planner, rules, detailed=True):
        yield scenario, splits
        if rules.batch_invariant:  # fewer rows must not reach another order of terms
            yield scenario.usually(scenario.problem.kept, 1), splits
    yield _large(whole).usually(whole.problem.kept, 1), False
    yield whole.usually(range(len(whole.problem.axes)), 1), False


def _large(scenario: Scenario) -> Scenario:
    problem = scenario.problem
    kept, reduced = scenario.open_axes(problem.kept), scenario.open_axes(problem.reduced)
    scenario = scenario.usually(kept[:-1] + reduced[:-1], _FEW)
    scenario = scenario.usually(reduced[-1:], _LONG if problem.axes[-1].reduced else _MANY)
    return _with_rows(scenario)


def _with_rows(scenario: Scenario) -> Scenario:
    """Planned for as many rows as make a few megabytes."""
    kept = scenario.open_axes(scenario.problem.kept)[-1:]
    row = typical(scenario.usually(kept, 1).problem.size)
    return scenario.usually(kept, max(_MANY, _HUGE // max(row, 1)))


def _quick_attempts(
    whole: Scenario, planner: Planner, rules: CpuRules, detailed: bool
) -> Iterator[Attempt]:
    """Unless `detailed`, only those for large sizes."""
    if not possibly(whole.when):
        return
    problem, large = whole.problem, _large(whole)
    reduced, last = whole.open_axes(problem.reduced), len(problem.axes) - 1
    if any(node.op == "index" and any(node.attr.strides) for node in problem.nodes):
        for axis in reduced:  # so that positions fit int32
            large = large.where(axis, high=_MOST_INT32)
    nest = planner(large.problem)
    along_rows = nest.plan.strategy == "rows"
    lanes = nest.plan.lanes // (
        nest.plan.registers if along_rows else 1
    )  # short rows have no pairs
    inner = max(whole.open_axes(range(len(problem.axes))), default=0)
    open_lanes = not is_fixed(nest.problem.axes[nest.plan.lane_axis].extent)
    # A split takes several steps for each sweep, so rare scenarios get one only if it is short.
    one_sweep = len(problem.sweeps) == 1
    splits = detailed or one_sweep or rules.batch_invariant
    # A short outermost axis means a small problem, and kept axes must not change an order.
    narrows = detailed and open_lanes and inner > 0 and (along_rows or not rules.batch_invariant)

    if narrows and inner == last:
        for extent in (1, 2, 3, 4):
            yield from _quick_attempts(whole.exactly(last, extent), planner, rules, detailed=False)
    if narrows and along_rows and problem.kept[-1:] == (last - 1,) and inner == last:
        for shorter, half in pairwise((2, *_HALVES[: 3 + (lanes > 16)])):
            short = _with_rows(large.where(last, 2 * shorter + 1, 2 * half))
            if possibly(short.when):
                yield Scenario(overlap_halves(short.problem, half), short.when), False
    elif narrows:
        for width in dict.fromkeys(width for width in (lanes // 2, 4) if 4 <= width < lanes):
            narrow = large.where(inner, width, lanes - 1, width)
            if one_sweep and not along_rows:
                yield narrow, True
            yield narrow, False
    if detailed and open_lanes and along_rows:
        for vectors in _SHORT_ROWS + (_MEDIUM_ROW,) * (one_sweep and len(reduced) == 1):
            usual = min(vectors // 2, 128) * lanes
            yield _with_rows(large.where(inner, lanes, vectors * lanes, usual)), False
        if narrows and lanes > 2 * _HALVES[-1]:
            yield large.where(inner, lanes // 2, lanes - 1, lanes // 2), False
    elif detailed and len(reduced) == 1:
        yield large.where(reduced[0], 0, _SHORT_COLUMN, _SHORT_COLUMN // 2), False
    if splits:
        few_rows = large.usually(problem.kept, 1).usually(reduced[-1:], _HUGE)
        yield few_rows if along_rows else large, True
    if nest.reused and len(reduced) == 1 and detailed:
        run = 1 if along_rows and open_lanes else rules.run_bytes // 4
        yield large.where(reduced[0], high=rules.stash_bytes // (run * nest.stashed_bytes)), False
    yield large, False
