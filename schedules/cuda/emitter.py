"""The body of a CUDA kernel: which rows each thread has a share of, and which it does again."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tvm import tirx

from tbekit.descriptors import sizes
from tbekit.schedules.control import (
    Int,
    all_of,
    bind,
    cast,
    digits,
    div,
    equal,
    extent_of,
    loop,
    minimum,
    mod,
    run_time,
    typed,
    when,
)
from tbekit.schedules.cuda.adaptive_teams import AdaptiveTeam
from tbekit.schedules.cuda.arithmetic import call, do
from tbekit.schedules.cuda.dealing import Share
from tbekit.schedules.cuda.memory import Memory, SharedMemory
from tbekit.schedules.cuda.plan import CudaPlan, Launch
from tbekit.schedules.cuda.spans import Span
from tbekit.schedules.cuda.staging import Stage
from tbekit.schedules.cuda.sweeps import SweepEmitter
from tbekit.schedules.cuda.teams import Team
from tbekit.schedules.ordering import balanced
from tbekit.schedules.ranges.checks import doubt
from tbekit.schedules.ranges.redo import redo

# A doubtful row is done again by the same threads of one block, in little code and few registers.
_REDOING: dict[str, Any] = {"vector": 1, "cluster": 1, "repeat": 1}
_REDOING |= dict.fromkeys(("peel", "packed", "held"), False)
_LIGHT_NODES = 40  # so few wait for their loads, unless several are in flight


def _team(plan: CudaPlan, *place: Any) -> Team:
    return (AdaptiveTeam if plan.adaptive else Team)(plan, *place)


class KernelEmitter:
    def __init__(self, launch: Launch, memory: Memory, shared: SharedMemory) -> None:
        self._launch, self._problem, self._plan = launch, launch.problem, launch.plan
        self._memory, self._shared, self._index = memory, shared, launch.index_type

    def emit(self, block: Int, thread: Int) -> None:
        launch, plan = self._launch, self._plan
        meetings = sum(len(sweep.reductions) for sweep in self._problem.sweeps)
        self._team = _team(plan, thread, mod(block, plan.cluster), self._shared, meetings)
        first = bind(self._wide(div(block, plan.cluster)) * self._size(launch.positions_per_block))
        outgoing = self._stage(first, thread) if plan.staged else []
        start, apart = bind(first + self._wide(self._team.position)), self._size(plan.kept_threads)
        if sizes.is_fixed(plan.repeat):
            self._finish(start, plan.repeat, block, thread)
        else:
            for turn in loop(self._size(plan.repeat), self._index):
                self._finish(bind(start + turn * apart), 1, block, thread)
        if outgoing:
            do("__syncthreads")
        for stage in outgoing:
            stage.flush(self._wide(thread))

    def _finish(self, start: Int, turns: int, block: Int, thread: Int) -> None:
        """Do the positions that this thread takes in so many turns, from `start` on."""
        apart, flag, free = (
            self._size(self._plan.kept_threads),
            doubt(self._problem),
            self._shared.next,
        )
        again = redo(self._problem) if flag else None
        # Elements are stored by the whole team, which must then know that a row is in doubt.
        tells_all = again is not None and len(again.row_stores) < len(again.stores)
        shares = [self._share(start + turn * apart) for turn in range(turns)]
        SweepEmitter(self._launch, self._memory, self._team, tells_all).emit(shares)
        if not (flag and again):
            return
        knows = tells_all or self._team.leads
        flags = [
            all_of(knows, s.rows.real, bind(each)) for s in shares for each in s.rows.compute(flag)
        ]
        unroll = 4 if len(again.nodes) <= _LIGHT_NODES else 1
        plan = replace(self._plan, unroll=unroll, **_REDOING)
        launch = Launch(again, plan)
        team = _team(plan, thread, 0, self._shared, 0)
        memory = Memory(launch, self._memory.windows)

        def reuse_shared() -> None:
            team.wait()
            self._shared.next = free

        for _ in when(team.vote(balanced(tirx.Or, flags))):
            for _ in when(tells_all and run_time(self._plan.cluster, "int32") > 1):
                do("cluster_sync")  # the first block stores over what the others have
            # Or the addresses that both passes share would stay in registers throughout the first.
            start = bind(call(self._index, "opaque", typed(start, self._index)))
            marks = bind(sum(each.astype("uint64") << n for n, each in enumerate(flags)))
            for _ in when(equal(mod(block, self._plan.cluster), 0)):
                for number in loop(len(flags), "int32"):
                    live = bind((marks >> typed(number, "uint64") & 1) > 0)
                    for _ in when(team.vote(live)):
                        turn, lane = digits(number, [turns, self._plan.width])
                        share = self._share(start + self._wide(turn) * apart)
                        at = [*share.rows.at[:-1], bind(share.rows.at[-1] + self._wide(lane))]
                        sweeps = SweepEmitter(launch, memory, team, tells_all, reuse_shared)
                        sweeps.emit([Share(Span(memory, at, 1, live), share.extents)])
            team.wait()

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
