"""Takes a thread's shares of its rows through every sweep."""

from collections.abc import Callable, Sequence

from tbekit.descriptors import sizes
from tbekit.schedules import nodes
from tbekit.schedules.cuda.arithmetic import ScalarArithmetic
from tbekit.schedules.cuda.dealing import Dealer, Share
from tbekit.schedules.cuda.memory import Memory
from tbekit.schedules.cuda.plan import Launch
from tbekit.schedules.cuda.spans import Span
from tbekit.schedules.cuda.teams import Team
from tbekit.schedules.folding import MOST_ROUNDINGS, Fold, RunningTotal, State
from tbekit.schedules.nodes import Node, is_float32_sum
from tbekit.schedules.problem import Sweep


class SweepEmitter:
    """With `tells_all`, the last sweep's results reach the whole team, and not only its leader."""

    def __init__(
        self,
        launch: Launch,
        memory: Memory,
        team: Team,
        tells_all: bool = False,
        before_meeting: Callable[[], None] = lambda: None,
    ) -> None:
        self._launch, self._problem, self._plan = launch, launch.problem, launch.plan
        self._team, self._dealer = team, Dealer(launch, memory, team.member)
        self._tells_all, self._before_meeting = tells_all, before_meeting

    def emit(self, shares: Sequence[Share]) -> None:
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
            self._before_meeting()
            for_all = self._tells_all or sweep is not problem.sweeps[-1]
            results = self._team.results(meeting, states, for_all)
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
