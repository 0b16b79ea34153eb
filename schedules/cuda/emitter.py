"""The body of a CUDA kernel: each thread's share of its rows, taken through every sweep."""

from collections.abc import Sequence

from tbekit.descriptors import sizes
from tbekit.schedules import nodes
from tbekit.schedules.control import (
    Int,
    bind,
    cast,
    digits,
    div,
    extent_of,
    loop,
    minimum,
    mod,
    run_time,
)
from tbekit.schedules.cuda.adaptive_teams import AdaptiveTeam
from tbekit.schedules.cuda.arithmetic import ScalarArithmetic, do
from tbekit.schedules.cuda.dealing import Dealer, Share
from tbekit.schedules.cuda.memory import Memory, SharedMemory
from tbekit.schedules.cuda.plan import Launch
from tbekit.schedules.cuda.spans import Span
from tbekit.schedules.cuda.staging import Stage
from tbekit.schedules.cuda.teams import Team
from tbekit.schedules.folding import MOST_ROUNDINGS, Fold, RunningTotal, State
from tbekit.schedules.nodes import Node, is_float32_sum
from tbekit.schedules.problem import Sweep


class KernelEmitter:
    def __init__(self, launch: Launch, memory: Memory, shared: SharedMemory) -> None:
        self._launch, self._problem, self._plan = launch, launch.problem, launch.plan
        self._memory, self._shared, self._index = memory, shared, launch.index_type

    def emit(self, block: Int, thread: Int) -> None:
        launch, plan = self._launch, self._plan
        team = AdaptiveTeam if plan.adaptive else Team
        meetings = sum(len(sweep.reductions) for sweep in self._problem.sweeps)
        self._team = team(plan, thread, mod(block, plan.cluster), self._shared, meetings)
        self._dealer = Dealer(launch, self._memory, self._team.member)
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
                share.held = self._dealer.held(share)
            if not plan.staged:  # all loads go out before the first is waited for
                self._fetch([share.rows], [n for n in problem.nodes if n not in problem.elements])
                for batch in share.held or ():
                    self._fetch(batch, self._first_loads())
        for share in shares:
            for sweep in problem.sweeps:
                self._sweep(sweep, share)
            for store in problem.row_stores:
                share.rows.store(store, self._team.leads)

    def _first_loads(self) -> list[Node]:
        """What the first sweep needs, and as much of the rest as there are registers for."""
        problem, plan = self._problem, self._plan
        later = [node for sweep in problem.sweeps[1:] for node in problem.work(sweep)]
        if plan.unroll > 1:
            later = [node for node in later if plan.packed and node in problem.full_loads]
        return problem.work(problem.sweeps[0]) + later

    def _wide(self, value: Int) -> Int:
        return cast(value, self._index)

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
            self._dealer.place_anew(share)
        updates = 1 if self._launch.holds else sizes.most(self._launch.batches)
        folds = [Fold(ScalarArithmetic(), problem, r, updates) for r in sweep.reductions]
        totals = {
            (fold, row): RunningTotal(fold, None if share.held else fold.identity(fold.total_types))
            for fold in folds
            for row in range(self._plan.width)
        }
        for batch in share.held or self._dealer.batches(share):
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
            meeting = fold.in_float64() if self._rounds_too_often(fold, updates) else fold
            states = [fold.converted(state, meeting.result_types) for state in states]
            results = self._team.results(meeting, states, for_all=sweep is not problem.sweeps[-1])
            for lane, state in zip(rows.lanes, results, strict=True):
                result = fold.converted(state, fold.result_types)
                lane.known.update(zip(nodes.parts(fold.reduction), result, strict=True))

    def _rounds_too_often(self, fold: Fold, updates: int) -> bool:
        """Whether a sum that is itself a result would lose its accuracy in a float32 meeting."""
        plan = self._plan
        trees = plan.vector // plan.width, plan.unroll, plan.row_threads, plan.cluster
        depth = sum((sizes.most(terms) - 1).bit_length() for terms in trees)
        running = (1 if fold.widens else updates - 1) + 2 * plan.peel
        # An uneven team may take one more, and so does the merge of a split.
        roundings = depth + running + 2
        is_result = len(self._problem.sweeps) == 1
        return is_result and is_float32_sum(fold.reduction) and roundings > MOST_ROUNDINGS

    def _term(self, fold: Fold, span: Span, row: int) -> State:
        """What a span's elements in one row add to a reduction."""
        lanes = span.lanes[row :: self._plan.width]
        states = [tuple(lane[source] for source in fold.reduction.args) for lane in lanes]
        return fold.masked(fold.of_terms(states, apart=1), span.real, fold.term_types)
