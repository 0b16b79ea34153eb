"""The sizes behind the default CUDA plans, and the facts about a problem that they apply to."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tbekit.descriptors.dtypes import itemsize
from tbekit.descriptors.sizes import KIB, divisor, largest, power_of_two_below, smallest
from tbekit.schedules.cuda.cards import LOAD_BYTES, Card
from tbekit.schedules.cuda.plan import MOST_THREADS, lead_access
from tbekit.schedules.nodes import Node, cost, is_float32_sum, parts, walk
from tbekit.schedules.problem import Problem

REGISTERS = 64 * KIB  # of one multiprocessor


@dataclass(frozen=True)
class CudaRules:
    """Set by timing the benchmark's cases on an H100. A tuner varies them."""

    block: int = 256  # threads, where nothing asks for more
    unroll: int = 8  # loads that a looping thread has in flight
    adaptive_unroll: int = 4  # the same where its turns are counted at run time
    loads: int = 4  # for each thread, where rows are short or few
    waves: float = 1.0  # threads to aim for, as a multiple of those that run at once
    run_bytes: int = 256  # of a row of columns, read together by neighbouring threads
    least_run_bytes: int = 128  # where that leaves multiprocessors idle
    narrow_traffic: int = 4096 * KIB  # below this, a run may be a single sector
    batch: int = 64  # elements that a looping thread takes at once, at most
    held: int = 32  # registers in which a thread holds its share of a row between sweeps
    held_block: int = 512  # the most threads of a block that holds a row
    cluster: int = 16  # the most blocks on one streamed row; more take a second kernel
    block_bytes: int = 12 * KIB  # one block reads this much in the time a cluster takes to meet
    staged_run_bytes: int = 128  # longer misaligned runs are peeled, or read in narrow loads
    staged_bytes: int = 8 * KIB  # of shared memory for each block
    period_rows: int = 64  # below this many, merging odd rows into aligned ones does not pay
    batch_invariant: bool = False  # the order of a row's terms must not depend on the kept axes


@dataclass(frozen=True)
class Situation:
    """One problem on one card."""

    problem: Problem
    card: Card
    rules: CudaRules

    @property
    def along_rows(self) -> bool:
        """Whether the innermost axis is reduced."""
        return self.problem.axes[-1].reduced

    @property
    def run(self) -> Any:
        """The elements on the innermost axis."""
        return self.problem.axes[-1].extent

    @cached_property
    def itemsize(self) -> int:
        accesses = self.problem.full_accesses or (lead_access(self.problem),)
        return max(itemsize(access.buffer.dtype) for access in accesses)

    @property
    def run_bytes(self) -> Any:
        return self.run * self.itemsize

    @cached_property
    def row(self) -> Any:
        """The elements of the longest row."""
        return math.prod(self.problem.axes[axis].longest for axis in self.problem.reduced)

    @property
    def rows(self) -> Any:
        return self.problem.count(self.problem.kept)

    @property
    def revisits(self) -> bool:
        return len(self.problem.sweeps) > 1

    @property
    def adaptive(self) -> bool:
        return not self.problem.is_fixed or self.rules.batch_invariant

    @property
    def invariant_columns(self) -> bool:
        return self.rules.batch_invariant and not self.along_rows

    @property
    def largest_cluster(self) -> int:
        """Adaptive teams form clusters only along rows."""
        return 1 if self.adaptive and not self.along_rows else self.card.largest_cluster

    @property
    def most_multiprocessors(self) -> int:
        """Enough of them to keep memory busy."""
        return self.card.multiprocessors * 3 // 4

    def carried(self, packed: bool) -> int:
        """The most values of each element that wait in registers between two sweeps."""
        problem, most = self.problem, 1
        if packed:  # every input is loaded at the start
            return max(1, len(problem.full_loads))
        done: set[Node] = set()
        for index, sweep in enumerate(problem.sweeps[:-1]):
            done.update(n for n in problem.work(sweep) if n.dtype != "bool")  # flags are redone
            later = (root for rest in problem.sweeps[index + 1 :] for root in rest.roots)
            needed = walk(later, lambda n: n in problem.elements and n not in done)
            most = max(most, len(done.intersection(needed)))
        return most

    @cached_property
    def full_vector(self) -> int:
        vector = LOAD_BYTES // self.itemsize
        if self.along_rows:
            return vector
        # Each column has totals of its own. Those of a sweep should fit 16 registers, and all of
        # them must fit shared memory, with room for further rounds, in the largest block.
        totals = [
            sum(max(4, itemsize(p.dtype)) for reduction in s.reductions for p in parts(reduction))
            for s in self.problem.sweeps
        ]
        widened = 0 if self.revisits else 4 * sum(map(is_float32_sum, self.problem.nodes))
        room = self.card.least_shared_bytes or self.card.shared_bytes
        shared = room * 3 // 4 // MOST_THREADS // max(4, sum(totals) + widened)
        return min(vector, power_of_two_below(min(64 // max([4, *totals]), shared)))

    @cached_property
    def aligned_vector(self) -> int:
        """The widest vector that is aligned in every run."""
        lead = lead_access(self.problem).address
        extents = self.problem.axes[-1].extents
        return divisor(self.full_vector, *extents, *lead.strides[:-1], lead.offset)

    @property
    def stored_vector(self) -> int:
        """The widest vector that is aligned in every store along the innermost axis."""
        stored = (store.access.address.strides for store in self.problem.stores)
        return divisor(self.full_vector, *(s for by in stored if by[-1] == 1 for s in by[:-1]))

    @property
    def wanted_threads(self) -> int:
        """Enough to fill the card once, at 64 registers each."""
        at_once = min(self.card.threads, REGISTERS // 64)
        return int(self.card.multiprocessors * at_once * self.rules.waves)

    @cached_property
    def weight(self) -> float:
        """How many times longer than moving its bytes a block takes over an element."""
        problem = self.problem
        steps = (
            node for sweep in problem.sweeps for node in (*problem.work(sweep), *sweep.reductions)
        )
        work = sum(cost(node) * (2 if itemsize(node.dtype) == 8 else 1) for node in steps)
        return max(1, work / (2 * self.itemsize))

    def loads(self, most: int) -> Any:
        """Loads for each thread: fewer than `most` spread a small problem over the whole card."""
        vectors = self.problem.size // self.full_vector
        return largest(1, smallest(most, vectors // (self.card.multiprocessors * self.rules.block)))
