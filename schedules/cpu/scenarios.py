"""The scenarios that a CPU kernel tells apart, in the order in which a call tries them."""

from collections.abc import Callable, Iterator

from tbekit.descriptors.sizes import is_fixed, possibly
from tbekit.schedules.cpu.plan import Nest
from tbekit.schedules.cpu.rules import CpuRules
from tbekit.schedules.problem import Problem
from tbekit.schedules.scenarios import Scenario

Attempt = tuple[Scenario, bool]  # with whether its rows are split among threads
Planner = Callable[[Problem], Nest]

# Rows of up to this many vectors go in groups, and keep their totals in float32.
_SHORT_ROWS = (16, 64)
_SHORT_COLUMN = 32
_LONG, _MANY, _FEW = 16384, 1024, 8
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
    scenario = scenario.usually(kept[:-1] + reduced[:-1], _FEW).usually(kept[-1:], _MANY)
    return scenario.usually(reduced[-1:], _LONG if problem.axes[-1].reduced else _MANY)


def _quick_attempts(
    whole: Scenario, planner: Planner, rules: CpuRules, detailed: bool
) -> Iterator[Attempt]:
    if not possibly(whole.when):
        return
    large, every = _large(whole), range(len(whole.problem.axes))
    if any(node.op == "index" and any(node.attr.strides) for node in whole.problem.nodes):
        for axis in whole.open_axes(whole.problem.reduced):  # so that positions fit int32
            large = large.where(axis, high=_MOST_INT32)
    nest, reduced = planner(large.problem), whole.open_axes(whole.problem.reduced)
    lanes, along_rows = nest.plan.lanes, nest.plan.strategy == "rows"
    open_lanes = not is_fixed(nest.problem.axes[nest.plan.lane_axis].extent)
    for axis in reduced[-1:] if detailed else ():
        if open_lanes and along_rows:
            for vectors in _SHORT_ROWS:
                yield large.where(axis, lanes, vectors * lanes, vectors * lanes // 2), False
        elif len(reduced) == 1:
            yield large.where(axis, 0, _SHORT_COLUMN, _SHORT_COLUMN // 2), False
    # A split takes two steps for each sweep, so rare scenarios get one only if it is short.
    cheap_split = len(whole.problem.sweeps) == 1 or rules.batch_invariant
    if detailed or cheap_split:
        yield large.usually(whole.problem.kept if along_rows else (), 1), True
    if nest.reused and len(reduced) == 1 and detailed:
        run = 1 if along_rows and open_lanes else rules.run_bytes // 4
        yield large.where(reduced[0], high=rules.stash_bytes // (run * nest.stashed_bytes)), False
    yield large, False

    inner = max(whole.open_axes(every), default=0)
    steady = rules.batch_invariant and not along_rows
    if not (detailed and open_lanes and inner > 0) or steady:
        return
    for width in dict.fromkeys(width for width in (lanes // 2, 4) if 4 <= width < lanes):
        narrow = large.where(inner, width, lanes - 1, width)
        if cheap_split and not along_rows:
            yield narrow, True
        yield narrow, False
    for extent in (3, 2, 1) if inner == every[-1] else ():
        yield from _quick_attempts(whole.exactly(inner, extent), planner, rules, detailed=False)
