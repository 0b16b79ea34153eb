"""Teams whose numbers of threads may be known only at run time.

The order in which totals meet depends on the threads of a row, and on nothing else.
"""

from collections.abc import Sequence

from tvm.tirx.script import builder as T

from tbekit.descriptors.sizes import ceil_div, most, power_of_two_below
from tbekit.schedules.control import (
    Int,
    Variable,
    all_of,
    bind,
    div,
    equal,
    minimum,
    mod,
    run_time,
    typed,
    when,
)
from tbekit.schedules.cuda.arithmetic import do
from tbekit.schedules.cuda.cards import WARP
from tbekit.schedules.cuda.teams import Table, Team, read, write
from tbekit.schedules.folding import Fold, State, StateVariable


class AdaptiveTeam(Team):
    def results(self, fold: Fold, totals: Sequence[State], for_all: bool) -> list[State]:
        states = list(map(StateVariable, totals))
        if self._plan.strategy == "rows":
            self._along_row(fold, *states)
        else:
            for _ in when(_int32(self._plan.row_threads) > 1):
                self._down_columns(fold, states, for_all)
        return [state.get() for state in states]

    def _meets_in_warp(self) -> bool:
        return False  # a block may end in part of a warp

    def _along_row(self, fold: Fold, state: StateVariable) -> None:
        """A row's threads are a power of two within a warp, or whole warps."""
        plan, threads = self._plan, _int32(self._plan.row_threads)
        for level in range(min(most(plan.row_threads) - 1, WARP - 1).bit_length()):
            for _ in when(threads > 1 << level):
                state.set(self._swapped(fold, state.get(), 1 << level))
        for _ in when(most(plan.row_threads) > WARP and threads > WARP):
            table = self._allocate(fold, WARP)
            for _ in when(equal(mod(self._thread, WARP), 0)):
                write(table, div(self._thread, WARP), state.get())
            do("__syncthreads")
            first = div(self._thread - self._in_block, WARP)
            state.set(self._by_warp(fold, table, first, ceil_div(plan.row_threads, WARP)))
        for _ in when(_int32(plan.cluster) > 1):
            mailbox = self._next_mailbox()
            table = self._allocate(fold, most(plan.cluster))
            for _ in when(self._thread < _int32(plan.cluster)):
                self._send(table, self._rank, self._thread, state.get(), mailbox)
            self._receive(fold, mailbox, plan.cluster)
            state.set(self._by_warp(fold, table, 0, plan.cluster))

    def _by_warp(self, fold: Fold, table: Table, first: Int, count: Int) -> State:
        """Combine `count` entries, of which each lane reads one."""
        lanes = 1 << min(most(count) - 1, WARP - 1).bit_length()
        lane, count = mod(self._thread, lanes), _int32(count)
        state = read(table, first + minimum(lane, count - 1))
        return self._shuffled(fold, fold.masked(state, lane < count, fold.result_types), lanes)

    def _down_columns(self, fold: Fold, states: Sequence[StateVariable], for_all: bool) -> None:
        """Halve the threads of a column until one is left."""
        plan, threads = self._plan, _int32(self._plan.threads)
        table = self._allocate(fold, plan.threads * plan.width)
        places = [bind(self._thread + lane * threads) for lane in range(plan.width)]
        inner, member = _int32(plan.inner_threads), self._in_block
        distance = Variable(typed(_int32(power_of_two_below(plan.row_threads - 1)), "int32"))
        with T.While(distance.peek() > 0):
            half = distance.get()
            for _ in when(all_of(member >= half, member < 2 * half)):
                for place, state in zip(places, states, strict=True):
                    write(table, place, state.get())
            do("__syncthreads")
            for _ in when(all_of(member < half, member + half < _int32(plan.row_threads))):
                for place, state in zip(places, states, strict=True):
                    other = read(table, place + half * inner)
                    state.set(fold.combine(state.get(), other, fold.result_types))
            distance.set(half >> 1)
        if for_all:
            for _ in when(equal(member, 0)):
                for place, state in zip(places, states, strict=True):
                    write(table, place, state.get())
            do("__syncthreads")
            for place, state in zip(places, states, strict=True):
                state.set(read(table, place - member * inner))


def _int32(extent: Int) -> Int:
    return run_time(extent, "int32")
