"""A CUDA plan, and the launch that follows from it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tbekit.descriptors.dtypes import itemsize
from tbekit.descriptors.sizes import Flag, both, ceil_div, is_fixed, most, typical
from tbekit.schedules.nodes import Access
from tbekit.schedules.problem import Problem

MOST_THREADS = 1024
_MOST_HOLDING_THREADS = 512
# Threads beyond the end compute positions too, before they are clamped.
_MOST_INT32 = 2**31 - 2**24


@dataclass(frozen=True)
class CudaPlan:
    """A block's threads are laid out as (outer, row, inner), to follow memory.

    In a dynamic kernel, the numbers of threads and blocks are worked out in each call.
    """

    strategy: str  # "rows": a vector lies in one row; "columns": each element is a row of its own
    vector: int  # elements that a thread moves at once along the innermost axis
    row_threads: Any = 1  # threads of a block that share a row
    inner_threads: Any = 1  # neighbouring threads on neighbouring columns
    outer_threads: Any = 1
    cluster: Any = 1  # blocks that share a row
    unroll: int = 1  # loads in flight for each row of a thread
    repeat: Any = 1  # rows that a thread takes in turn
    peel: bool = False  # elements before and after a row's aligned vectors go one by one
    staged: bool = False  # a block's rows pass through shared memory, in aligned vectors
    packed: bool = False  # between sweeps, registers hold the input instead of computed values
    held: bool = False  # a thread takes its whole share at once, and keeps it between sweeps
    adaptive: bool = False  # teams meet in a way that suits any number of threads
    wide: bool = False  # positions on the axes have 64 bits
    blocks_at_once: int = 1  # on one multiprocessor, which limits the registers of a thread

    @property
    def kept_threads(self) -> Any:
        return self.outer_threads * self.inner_threads

    @property
    def threads(self) -> Any:
        return self.kept_threads * self.row_threads

    @property
    def team(self) -> Any:
        """All the threads that share a row."""
        return self.row_threads * self.cluster

    @property
    def width(self) -> int:
        """The rows in one vector."""
        return self.vector if self.strategy == "columns" else 1


def lead_access(problem: Problem) -> Access:
    """The access whose alignment decides where vectors start: the heaviest, of whole runs."""
    return max(
        problem.accesses,
        key=lambda access: (access.address.strides[-1] == 1, typical(problem.bytes_moved(access))),
    )


@dataclass(frozen=True)
class Launch:
    problem: Problem
    plan: CudaPlan

    @cached_property
    def kept_extents(self) -> list[Any]:
        """The kept axes, counted in vectors."""
        extents = [self.problem.axes[axis].extent for axis in self.problem.kept]
        return [*extents[:-1], *(extent // self.plan.width for extent in extents[-1:])]

    @property
    def positions(self) -> Any:
        return math.prod(self.kept_extents)

    @property
    def positions_per_block(self) -> Any:
        return self.plan.kept_threads * self.plan.repeat

    @property
    def blocks(self) -> Any:
        return ceil_div(self.positions, self.positions_per_block) * self.plan.cluster

    @cached_property
    def most_extents(self) -> list[Any]:
        return [self.problem.axes[axis].longest for axis in self.problem.reduced]

    @property
    def most_vectors(self) -> Any:
        """The vectors that a team loads, at most."""
        *outer, last = self.most_extents or [1]
        return math.prod(outer) * (last // (self.plan.vector // self.plan.width))

    @property
    def batches(self) -> Any:
        return ceil_div(self.most_vectors, self.plan.team * self.plan.unroll)

    @property
    def holds(self) -> bool:
        """Whether a thread's share is a single batch."""
        return self.plan.held or self.batches == 1

    @property
    def most_threads(self) -> int:
        if is_fixed(self.plan.threads):
            return int(self.plan.threads)
        return _MOST_HOLDING_THREADS if self.plan.held else MOST_THREADS

    @property
    def is_countable(self) -> Flag:
        """Whether rows, and the elements of a row, can be counted in 32 bits."""
        counts = self.problem.count(self.problem.kept), math.prod(self.most_extents)
        return both(*(count < _MOST_INT32 for count in counts))

    @property
    def fits(self) -> Flag:
        """Whether the plan can be run at the sizes of a call."""
        plan, vectors = self.plan, self.most_vectors
        held = both(
            vectors > 0, vectors <= plan.team * plan.unroll, plan.threads <= self.most_threads
        )
        return both(plan.wide or self.is_countable, not plan.held or held)

    @property
    def index_type(self) -> str:
        return "int64" if self.plan.wide else "int32"

    @cached_property
    def address_type(self) -> str:
        reach = [buffer.size for buffer in self.problem.buffers] + [self.problem.size]
        return self.index_type if max(map(most, reach)) < _MOST_INT32 else "int64"

    def staged_bytes(self, access: Access) -> Any:
        elements = self.positions_per_block * self.plan.width * math.prod(self.most_extents)
        return elements * itemsize(access.buffer.dtype)
