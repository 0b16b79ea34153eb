"""The scenarios that a CUDA kernel tells apart, in the order in which a call tries them."""

from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto

from tbekit.descriptors.sizes import is_fixed
from tbekit.schedules.cuda.direct import LONG_ROW, SHORT_ROW
from tbekit.schedules.cuda.rules import Situation
from tbekit.schedules.cuda.staged import longest_run
from tbekit.schedules.scenarios import Scenario

_MANY, _USUAL_COLUMN = 2**22, 32


class Way(Enum):
    STAGED = auto()
    HELD = auto()
    SPLIT = auto()
    STREAMED = auto()
    ANY_SIZE = auto()  # streamed, on any card, with 64-bit positions if they may be needed


def attempts(case: Situation) -> Iterator[tuple[Scenario, Way]]:
    """The last one suits every size."""
    problem, rules, full = case.problem, case.rules, case.full_vector
    if problem.is_fixed:
        yield from ((Scenario(problem), way) for way in Way)
        return
    last, whole = len(problem.axes) - 1, Scenario(problem)
    large = whole.usually(whole.open_axes(problem.kept)[-1:], _MANY)
    reduced = whole.open_axes(problem.reduced)
    large = large.usually(reduced[-1:], LONG_ROW // 4 if case.along_rows else _USUAL_COLUMN)
    aligned = short = odd = large
    if not is_fixed(case.run):
        aligned = large.where(last, full, multiple=full)
        short = large.where(last, 1, (longest_run(case) - 1) // case.itemsize)
        peels = case.along_rows and not rules.batch_invariant
        odd = large.where(last, 4 * full) if peels else large

    if case.revisits:
        if aligned is not odd:
            yield from _held(aligned, case)
        yield short, Way.STAGED
        yield from _held(odd, case)
        yield odd, Way.SPLIT
        if not case.along_rows:  # rows that are too long to hold lose nothing by peeling
            yield aligned, Way.STREAMED
    else:
        if aligned is not odd:
            yield from ((aligned, way) for way in (Way.SPLIT, Way.STREAMED))
        yield short, Way.STAGED
        outer = [axis for axis in problem.reduced if axis != last][-1:]
        for axis in outer if not rules.batch_invariant else ():
            # Many short runs are read as aligned ones.
            period = 1 if case.along_rows else full
            yield short.where(axis, rules.period_rows * period, multiple=period), Way.SPLIT
        yield odd, Way.SPLIT
    yield odd, Way.STREAMED
    yield large, Way.ANY_SIZE


def _held(scenario: Scenario, case: Situation) -> Iterator[tuple[Scenario, Way]]:
    """Short and long rows differ in how many vectors a thread holds."""
    problem = scenario.problem
    is_narrow = replace(case, problem=problem).aligned_vector == 1
    for axis in scenario.open_axes(problem.reduced) if len(problem.reduced) == 1 else ():
        if case.along_rows and case.itemsize <= 2:
            yield scenario.where(axis, high=2 * LONG_ROW), Way.HELD
            scenario = scenario.where(axis, 2 * LONG_ROW, usual=8 * LONG_ROW)  # which are packed
        elif case.along_rows or (is_narrow and not case.rules.batch_invariant):
            yield scenario.where(axis, high=SHORT_ROW), Way.HELD
    yield scenario, Way.HELD
