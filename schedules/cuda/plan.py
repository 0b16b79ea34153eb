"""A CUDA plan, and the launch that follows from it."""

import math
from dataclasses import dataclass
from functools import cached_property

from tbekit.descriptors.dtypes import itemsize
from tbekit.descriptors.sizes import ceil_div
from tbekit.schedules.nodes import Access
from tbekit.schedules.problem import Problem


@dataclass(frozen=True)
class CudaPlan:
    """A block's threads are laid out as (outer, row, inner), to follow memory."""

    strategy: str  # "rows": a vector lies in one row; "columns": each element is a row of its own
    vector: int  # elements that a thread moves at once along the innermost axis
    row_threads: int = 1  # threads of a block that share a row
    inner_threads: int = 1  # neighbouring threads on neighbouring columns
    outer_threads: int = 1
    cluster: int = 1  # blocks that share a row
    unroll: int = 1  # loads in flight for each row of a thread
    repeat: int = 1  # rows that a thread takes in turn
    peel: bool = False  # elements before and after a row's aligned vectors go one by one
    staged: bool = False  # a block's rows pass through shared memory, in aligned vectors
    packed: bool = False  # between sweeps, registers hold the input instead of computed values
    blocks_at_once: int = 1  # on one multiprocessor, which limits the registers of a thread

    @property
    def kept_threads(self) -> int:
        return self.outer_threads * self.inner_threads

    @property
    def threads(self) -> int:
        return self.kept_threads * self.row_threads

    @property
    def team(self) -> int:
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
        key=lambda access: (access.address.strides[-1] == 1, problem.bytes_moved(access)),
    )


@dataclass(frozen=True)
class Launch:
    problem: Problem
    plan: CudaPlan

    @cached_property
    def kept_extents(self) -> list[int]:
        """The kept axes, counted in vectors."""
        extents = [self.problem.axes[axis].extent for axis in self.problem.kept]
        return [*extents[:-1], *(extent // self.plan.width for extent in extents[-1:])]

    @property
    def positions(self) -> int:
        return math.prod(self.kept_extents)

    @property
    def positions_per_block(self) -> int:
        return self.plan.kept_threads * self.plan.repeat

    @property
    def blocks(self) -> int:
        return ceil_div(self.positions, self.positions_per_block) * self.plan.cluster

    @cached_property
    def most_extents(self) -> list[int]:
        return [max(self.problem.axes[axis].extents) for axis in self.problem.reduced]

    @property
    def most_vectors(self) -> int:
        """The vectors that a team loads, at most."""
        *outer, last = self.most_extents or [1]
        return math.prod(outer) * (last // (self.plan.vector // self.plan.width))

    @property
    def batches(self) -> int:
        return ceil_div(self.most_vectors, self.plan.team * self.plan.unroll)

    @cached_property
    def index_type(self) -> str:
        reach = [buffer.size for buffer in self.problem.buffers] + [self.problem.size]
        # Threads beyond the end compute positions too, before they are clamped.
        return "int32" if max(reach) < 2**31 - 2**24 else "int64"

    def staged_bytes(self, access: Access) -> int:
        elements = self.positions_per_block * self.plan.width * math.prod(self.most_extents)
        return elements * itemsize(access.buffer.dtype)
