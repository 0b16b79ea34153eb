"""The scenarios that a CUDA kernel tells apart, in the order in which a call tries them."""

from collections.abc import Iterator
from enum import Enum, auto

from tbekit.descriptors.sizes import is_fixed
from tbekit.schedules.cuda.direct import LONG_ROW
from tbekit.schedules.cuda.rules import Situation
from tbekit.schedules.scenarios import Scenario

_MANY, _SHORT_COLUMN = 2**22, 32


class Way(Enum):
    STAGED = auto()
    HELD = auto()
    SPLIT = auto()
    STREAMED = auto()
    ANY_SIZE = auto()  # streamed, with 64-bit positions if they may be needed


def attempts(case: Situation) -> Iterator[tuple[Scenario, Way]]:
    """The last one suits every size."""
    problem, rules, full = case.problem, case.rules, case.full_vector
    if problem.is_fixed:
        yield from ((Scenario(problem), way) for way in Way)
        return
    last, whole = len(problem.axes) - 1, Scenario(problem)
    large = whole.usually(whole.open_axes(problem.kept)[-1:], _MANY)
    reduced = whole.open_axes(problem.reduced)
    large = large.usually(reduced[-1:], LONG_ROW // 4 if case.along_rows else _SHORT_COLUMN)
    aligned = short = odd = large
    if not is_fixed(case.run):
        aligned = large.where(last, full, multiple=full)
        short = large.where(last, 1, (rules.staged_run_bytes - 1) // case.itemsize)
        peels = case.along_rows and not rules.batch_invariant
        odd = large.where(last, 4 * full) if peels else large

    if case.revisits:
        yield from _held(aligned if aligned is not odd else Scenario(problem, False), case)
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
    last = len(scenario.problem.axes) - 1
    if case.along_rows and case.itemsize <= 2 and scenario.open_axes([last]):
        yield scenario.where(last, high=2 * LONG_ROW), Way.HELD
        scenario = scenario.where(last, 2 * LONG_ROW, usual=8 * LONG_ROW)  # which are packed
    yield scenario, Way.HELD
