"""Combining the totals of the threads that share a row: in a warp, a block, then a cluster."""

from collections.abc import Iterator, Sequence
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from tbekit.descriptors.dtypes import itemsize
from tbekit.descriptors.sizes import ceil_div
from tbekit.schedules.control import (
    Expr,
    Flag,
    Int,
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
from tbekit.schedules.cuda.arithmetic import call, do, register_type
from tbekit.schedules.cuda.cards import WARP
from tbekit.schedules.cuda.memory import SharedMemory
from tbekit.schedules.cuda.plan import CudaPlan
from tbekit.schedules.folding import Fold, State
from tbekit.schedules.tensors import dtype_of

# A thread reads this many partial results at once; more go through another round.
_MOST_READS = 16
_EVERYONE = tirx.const(2**WARP - 1, "uint32")

Table = list[Any]  # for each accumulator, a shared array of [partial result][row of the block]


class Team:
    """A thread's place among those that share its rows."""

    def __init__(
        self, plan: CudaPlan, thread: Int, rank: Int, shared: SharedMemory, meetings: int
    ) -> None:
        self._plan, self._thread, self._rank, self._shared = plan, thread, rank, shared
        inner, rest = mod(thread, plan.inner_threads), div(thread, plan.inner_threads)
        self._in_block = mod(rest, plan.row_threads)
        outer = div(rest, plan.row_threads) if plan.outer_threads != 1 else 0
        # Its place among the block's kept threads, and among those of its row.
        self.position = bind(outer * run_time(plan.inner_threads, "int32") + inner)
        self.member = bind(rank * run_time(plan.row_threads, "int32") + self._in_block)
        self._rows = plan.kept_threads * plan.width
        self._meetings = 0
        self._mailboxes = shared.allocate("int64", meetings if plan.cluster != 1 else 0)
        for _ in when(run_time(plan.cluster, "int32") > 1):
            for meeting in range(meetings):
                for _ in when(equal(thread, 0)):
                    do("open_mailbox", T.address_of(self._mailboxes[meeting]))
            do("cluster_announce")

    @property
    def leads(self) -> Flag:
        return equal(self.member, 0)

    def vote(self, flag: Expr) -> Expr:
        """Whether the flag holds for any of the threads that must go through a meeting together."""
        if self._plan.row_threads == 1:
            return flag
        if self._meets_in_warp():
            return call("int32", "__any_sync", _EVERYONE, flag) != 0
        return call("int32", "__syncthreads_or", flag) != 0

    def wait(self) -> None:
        """Let those threads see what each other has done to memory."""
        if self._plan.row_threads != 1:
            do("__syncwarp" if self._meets_in_warp() else "__syncthreads")

    def _meets_in_warp(self) -> bool:
        return self._threads_in_warp() == self._plan.row_threads

    def results(self, fold: Fold, totals: Sequence[State], for_all: bool) -> list[State]:
        """The results of a thread's rows. Unless `for_all`, only the leader's are right."""
        plan, in_warp = self._plan, self._threads_in_warp()
        states = [self._shuffled(fold, total, in_warp) for total in totals]
        count = plan.row_threads // in_warp
        if count * plan.cluster == 1:
            return states
        places = [lane * plan.kept_threads + self.position for lane in range(plan.width)]
        table = self._table(fold, count)
        for _ in when(equal(mod(self._in_block, in_warp), 0)):
            for place, state in zip(places, states, strict=True):
                write(table, div(self._in_block, in_warp) * self._rows + place, state)
        do("__syncthreads")
        if plan.cluster > 1:
            table, count = self._shrunk(fold, table, count, _MOST_READS)
            table, count = self._exchanged(fold, table, count, for_all), plan.cluster
        table, count = self._shrunk(fold, table, count, max(1, _MOST_READS // plan.width))
        return [self._gathered(fold, table, place, 0, count, count) for place in places]

    def _threads_in_warp(self) -> int:
        """How many threads of a row combine by shuffles."""
        plan = self._plan
        span = plan.inner_threads * plan.row_threads
        if plan.threads % WARP or WARP % plan.inner_threads:
            return 1
        if WARP % span == 0:
            return plan.row_threads
        # Shuffling many columns costs more than the shared memory that has to follow anyway.
        return WARP // plan.inner_threads if span % WARP == 0 and plan.width <= 2 else 1

    def _shuffled(self, fold: Fold, state: State, count: int) -> State:
        for level in range(count.bit_length() - 1):
            state = self._swapped(fold, state, self._plan.inner_threads << level)
        return state

    @staticmethod
    def _swapped(fold: Fold, state: State, distance: int) -> State:
        """Combine a state with that of the lane `distance` away."""
        other = tuple(call(dtype_of(v), "__shfl_xor_sync", _EVERYONE, v, distance) for v in state)
        return fold.combine(state, other, fold.result_types)

    def _table(self, fold: Fold, count: int) -> Table:
        return self._allocate(fold, count * self._rows)

    def _allocate(self, fold: Fold, entries: Any) -> Table:
        return [self._shared.allocate(register_type(t), entries) for t in fold.result_types]

    def _gathered(
        self, fold: Fold, table: Table, row: Int, first: Int, reads: int, count: int
    ) -> State:
        """Combine `reads` partial results of a row from `first` on, as far as there are any."""
        states = []
        for nth in range(reads):
            always = nth < (count % reads or reads)
            index = first + nth if always else minimum(first + nth, count - 1)
            state = read(table, index * self._rows + row)
            states.append(fold.masked(state, always or first + nth < count, fold.result_types))
        return fold.tree(states, fold.result_types)

    def _items(self, count: int) -> Iterator[tuple[Int, Int]]:
        """Share `count` jobs for each row among all threads of the block, as (job, row)."""
        for start in range(0, count * self._rows, self._plan.threads):
            item = bind(self._thread + start)
            for _ in when(
                all_of(
                    start + self._plan.threads <= count * self._rows or item < count * self._rows
                )
            ):
                yield div(item, self._rows), mod(item, self._rows)

    def _shrunk(self, fold: Fold, table: Table, count: int, most: int) -> tuple[Table, int]:
        while count > most:
            fewer = ceil_div(count, _MOST_READS)
            reads = ceil_div(count, fewer)
            smaller = self._table(fold, fewer)
            for job, row in self._items(fewer):
                state = self._gathered(fold, table, row, job * reads, reads, count)
                write(smaller, job * self._rows + row, state)
            do("__syncthreads")
            table, count = smaller, fewer
        return table, count

    def _exchanged(self, fold: Fold, table: Table, count: int, for_all: bool) -> Table:
        """A table with one partial result from each block of the cluster."""
        mailbox = self._next_mailbox()
        gathered = self._table(fold, self._plan.cluster)
        for peer, row in self._items(self._plan.cluster if for_all else 1):
            state = self._gathered(fold, table, row, 0, count, count)
            self._send(gathered, self._rank * self._rows + row, peer, state, mailbox)
        for _ in when(for_all or equal(self._rank, 0)):
            self._receive(fold, mailbox, self._plan.cluster * self._rows)
        return gathered

    def _next_mailbox(self) -> Expr:
        if not self._meetings:  # a block's mailboxes exist only once it runs
            do("cluster_wait")
        self._meetings += 1
        return T.address_of(self._mailboxes[self._meetings - 1])

    @staticmethod
    def _send(table: Table, index: Int, peer: Int, state: State, mailbox: Expr) -> None:
        for array, value in zip(table, state, strict=True):
            do("send", T.address_of(array[typed(index, "int32")]), value, mailbox, peer)

    @staticmethod
    def _receive(fold: Fold, mailbox: Expr, states: Any) -> None:
        nbytes = sum(itemsize(register_type(dtype)) for dtype in fold.result_types)
        do("receive", mailbox, run_time(states * nbytes, "int32"))


def read(table: Table, index: Int) -> State:
    return tuple(bind(array[typed(index, "int32")]) for array in table)


def write(table: Table, index: Int, state: State) -> None:
    for array, value in zip(table, state, strict=True):
        T.buffer_store(array, value, [typed(index, "int32")])
