"""The body of a CUDA kernel: each thread's share of its rows, taken through every sweep.

A thread beyond the end of an axis repeats the last position, so loads need no branch. What it
computes there is masked, and never stored.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from tbekit.descriptors import sizes
from tbekit.schedules import nodes
from tbekit.schedules.control import (
    Expr,
    Flag,
    Int,
    all_of,
    bind,
    ceil_div,
    choose,
    digits,
    div,
    extent_of,
    known,
    loop,
    minimum,
    mod,
    position,
    run_time,
    steps,
    typed,
)
from tbekit.schedules.cuda.adaptive_teams import AdaptiveTeam
from tbekit.schedules.cuda.arithmetic import ScalarArithmetic, do
from tbekit.schedules.cuda.memory import Memory, SharedMemory
from tbekit.schedules.cuda.plan import Launch, lead_access
from tbekit.schedules.cuda.spans import Span
from tbekit.schedules.cuda.staging import Stage
from tbekit.schedules.cuda.teams import Team
from tbekit.schedules.folding import Fold, RunningTotal, State
from tbekit.schedules.nodes import Node
from tbekit.schedules.problem import Sweep


@dataclass
class Share:
    """A thread's part of one position on the kept axes."""

    rows: Span
    extents: list[Int]  # of the reduced axes
    held: list[list[Span]] | None = None  # its elements, if they stay in registers


class KernelEmitter:
    def __init__(self, launch: Launch, memory: Memory, shared: SharedMemory) -> None:
        self._launch, self._problem, self._plan = launch, launch.problem, launch.plan
        self._memory, self._shared, self._index = memory, shared, launch.index_type

    def emit(self, block: Int, thread: Int) -> None:
        launch, plan = self._launch, self._plan
        team = AdaptiveTeam if plan.adaptive else Team
        self._team = team(plan, thread, mod(block, plan.cluster), self._shared)
        self._member = self._team.member
        first = bind(self._wide(div(block, plan.cluster)) * self._size(launch.positions_per_block))
        outgoing = self._stage(first, thread) if plan.staged else []
        start, apart = bind(first + self._wide(self._team.position)), self._size(plan.kept_threads)
        if sizes.is_fixed(plan.repeat):
            self._finish([self._share(start + turn * apart) for turn in range(plan.repeat)])
        else:
            for turn in loop(self._size(plan.repeat), self._index):
                self._finish([self._share(start + turn * apart)])
        if outgoing:
            do("__syncthreads")
        for stage in outgoing:
            stage.flush(self._wide(thread))

    def _finish(self, shares: Sequence[Share]) -> None:
        plan, problem = self._plan, self._problem
        for share in shares:
            if self._launch.holds and problem.sweeps:
                share.held = self._held(share)
            if not plan.staged:  # all loads go out before the first is waited for
                self._fetch([share.rows], [n for n in problem.nodes if n not in problem.elements])
                for batch in share.held or ():
                    self._fetch(batch, self._first_loads())
        for share in shares:
            for sweep in problem.sweeps:
                self._sweep(sweep, share)
            for store in problem.row_stores:
                share.rows.store(store, self._team.leads)

    def _held(self, share: Share) -> list[list[Span]]:
        batches = list(self._batches(share))
        if self._plan.packed:  # unpacked a few vectors at a time
            return [batch[i : i + 2] for batch in batches for i in range(0, len(batch), 2)]
        return batches

    def _place_anew(self, share: Share) -> None:
        """Work out the positions of held spans again, or each would take registers meanwhile."""
        # This is 0, but no compiler knows, so none can reuse what it had.
        self._member = bind(
            self._member + (run_time(self._launch.most_vectors + self._plan.team, "int32") >> 31)
        )
        for old, new in zip(chain(*share.held or ()), chain(*self._held(share)), strict=True):
            old.at, old.real = new.at, new.real

    def _first_loads(self) -> list[Node]:
        """What the first sweep needs, and as much of the rest as there are registers for."""
        problem, plan = self._problem, self._plan
        later = [node for sweep in problem.sweeps[1:] for node in problem.work(sweep)]
        if plan.unroll > 1:
            later = [node for node in later if plan.packed and node in problem.full_loads]
        return problem.work(problem.sweeps[0]) + later

    def _wide(self, value: Int) -> Int:
        return value if known(value) else value.astype(self._index)

    def _size(self, extent: sizes.Extent) -> Int:
        return run_time(extent, self._index)

    def _coordinates(self, number: Int) -> list[Int]:
        at: list[Int] = [0] * len(self._problem.axes)
        for axis, digit in zip(
            self._problem.kept, digits(number, self._launch.kept_extents), strict=True
        ):
            at[axis] = digit
        at[-1] = bind(at[-1] * self._plan.width)
        return at

    def _extents(self, at: Sequence[Int]) -> list[Int]:
        return [extent_of(self._problem, axis, at, self._index) for axis in self._problem.reduced]

    def _share(self, number: Int) -> Share:
        launch, live = self._launch, True
        if launch.positions % launch.positions_per_block:
            positions = self._size(launch.positions)
            live, number = bind(number < positions), minimum(number, positions - 1)
        at = self._coordinates(number)
        return Share(Span(self._memory, at, self._plan.width, live), self._extents(at))

    def _stage(self, first: Int, thread: Int) -> list[Stage]:
        """Route the dense accesses through shared memory, and return those to be written back."""
        launch, problem, windows = self._launch, self._problem, self._memory.windows
        end = minimum(first + self._size(launch.positions_per_block), self._size(launch.positions))
        last = self._coordinates(end - 1)
        for axis, extent in zip(problem.reduced, self._extents(last), strict=True):
            last[axis] = extent - 1
        last[-1] = last[-1] + (self._plan.width - 1)
        ends = self._coordinates(first), last
        written, outgoing = [store.access for store in problem.stores], []
        for access in problem.dense_accesses:
            stage = Stage(launch, access, ends, windows[access.buffer], self._shared)
            windows[access.buffer] = stage.window
            if access in written:
                outgoing.append(stage)
            else:
                stage.fetch(self._wide(thread))
        do("finish_copies")
        do("__syncthreads")
        return outgoing

    @staticmethod
    def _fetch(spans: Sequence[Span], needed: Sequence[Node]) -> None:
        for span in spans:
            for node in needed:
                if node.op == "load":
                    span.fetch(node.attr)

    def _sweep(self, sweep: Sweep, share: Share) -> None:
        problem, rows = self._problem, share.rows
        for node in problem.row_inputs(sweep):  # outside the loop, where later sweeps can see them
            rows.compute(node)
        fixed = sizes.is_fixed(self._plan.team, self._launch.most_vectors)
        if share.held and not fixed and sweep is not problem.sweeps[0]:
            self._place_anew(share)
        updates = 1 if self._launch.holds else sizes.most(self._launch.batches)
        folds = [Fold(ScalarArithmetic(), problem, r, updates) for r in sweep.reductions]
        totals = {
            (fold, row): RunningTotal(fold, None if share.held else fold.identity(fold.total_types))
            for fold in folds
            for row in range(self._plan.width)
        }
        for batch in share.held or self._batches(share):
            if share.held and self._plan.packed and sweep is not problem.sweeps[0]:
                for span in batch:
                    span.forget_all_but_loads()
            self._fetch(batch, problem.work(sweep))
            for (fold, row), total in totals.items():  # a row at a time, so few values are live
                terms = [self._term(fold, span, row) for span in batch]
                total.add(terms, come_later=not self._plan.peel)
            for span in batch:
                for store in sweep.stores:
                    span.store(store, rows.real)
        for fold in folds:
            states = [totals[fold, row].state() for row in range(self._plan.width)]
            states = [fold.converted(state, fold.result_types) for state in states]
            results = self._team.results(fold, states, for_all=sweep is not problem.sweeps[-1])
            for lane, state in zip(rows.lanes, results, strict=True):
                lane.known.update(zip(nodes.parts(fold.reduction), state, strict=True))

    def _term(self, fold: Fold, span: Span, row: int) -> State:
        """What a span's elements in one row add to a reduction."""
        lanes = span.lanes[row :: self._plan.width]
        states = [tuple(lane[source] for source in fold.reduction.args) for lane in lanes]
        return fold.masked(fold.of_terms(states, apart=1), span.real, fold.term_types)

    def _batches(self, share: Share) -> Iterator[list[Span]]:
        """A thread's elements, in batches whose loads are in flight together."""
        plan = self._plan
        *outer, last = share.extents
        runs, step = math.prod(outer), plan.vector // plan.width
        vectors, run = div(last, step), self._problem.axes[self._problem.reduced[-1]]
        divisor = vectors if run.last_extent else run.extent // step
        for slots in self._slots(runs * vectors, plan.unroll):
            yield [
                self._vector(share, digits(slot, [*outer, divisor]), real) for slot, real in slots
            ]
        if plan.peel:
            # A misaligned run gives up one vector, so that many elements may be left over.
            spare = max(sizes.most(extent % step) for extent in run.extents) + step
            most = sizes.most(math.prod(self._launch.most_extents[:-1])) * spare
            turns = sizes.ceil_div(most, sizes.least(plan.team))
            for slots in self._slots(
                runs * spare, turns if self._launch.holds else min(turns, plan.unroll)
            ):
                yield [
                    self._edge(share, digits(slot, [*outer, spare]), real) for slot, real in slots
                ]

    def _slots(self, count: Int, unroll: int) -> Iterator[list[tuple[Int, Flag]]]:
        """Deal `count` items to the team's members in turn, each with whether it exists.

        If the launch holds its rows, `unroll` turns take them all.
        """
        team, member = self._size(self._plan.team), self._wide(self._member)

        def slots(first: Int, turns: int, certain: int) -> list[tuple[Int, Flag]]:
            places = [bind(first + member + turn * team) for turn in range(turns)]
            return [
                (place, True)
                if turn < certain
                else (minimum(place, count - 1), bind(place < count))
                for turn, place in enumerate(places)
            ]

        size, fixed = team * unroll, known(count) and known(team)
        if self._launch.holds:  # no loop, so that the values outlive the sweep
            turns = ceil_div(count, team) if fixed else unroll
            yield slots(0, turns, count // team if fixed else 0)
        elif fixed:
            for batch in loop(count // size, self._index):
                yield slots(batch * size, unroll, unroll)
            if left := count % size:
                yield slots(count - left, ceil_div(left, team), left // team)
        else:
            for first in steps(typed(count, self._index), size):
                yield slots(first, unroll, 0)

    def _span(self, share: Share, place: Sequence[Int], count: int, real: Flag) -> Span:
        def given(node: Node, lane: int) -> Expr | None:
            row = share.rows.lanes[lane % self._plan.width]
            return row[node] if self._problem.is_row_value(node) else None

        return Span(self._memory, self._at(share, place), count, real, given)

    def _at(self, share: Share, place: Sequence[Int]) -> list[Int]:
        moved = dict(zip(self._problem.reduced, place, strict=True))
        return [moved.get(axis, origin) for axis, origin in enumerate(share.rows.at)]

    def _aligned_part(self, share: Share, outer: Sequence[Int]) -> tuple[Int, Int]:
        """How many elements of a run come before its aligned vectors, and how many those are."""
        lead, dtype = lead_access(self._problem).address, self._launch.address_type
        start = position(lead, self._at(share, [*outer, 0]), dtype)
        head = bind(self._wide(-start & self._plan.vector - 1))
        return head, div(share.extents[-1] - head, self._plan.vector)

    def _vector(self, share: Share, place: Sequence[Int], real: Flag) -> Span:
        *outer, number = place
        plan, head = self._plan, 0
        if plan.peel:
            head, vectors = self._aligned_part(share, outer)
            real, number = all_of(real, number < vectors), minimum(number, vectors - 1)
        start = bind(head + number * (plan.vector // plan.width))
        return self._span(share, [*outer, start], plan.vector, real)

    def _edge(self, share: Share, place: Sequence[Int], real: Flag) -> Span:
        *outer, number = place
        head, vectors = self._aligned_part(share, outer)
        index = choose(number < head, number, number + vectors * self._plan.vector, self._index)
        extent = share.extents[-1]
        return self._span(
            share, [*outer, minimum(index, extent - 1)], 1, all_of(real, index < extent)
        )
