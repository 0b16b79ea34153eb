"""A CPU plan, and the shape of the loop nest that follows from it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tbekit.descriptors.dtypes import is_float, itemsize
from tbekit.descriptors.sizes import Flag, both, ceil_div, divisor, is_fixed, most, typical
from tbekit.schedules.nodes import Node, cost
from tbekit.schedules.problem import Problem, Sweep

# From this many instructions for each vector, fewer vectors in a tree keep the processor as busy.
LONG_BODY = 12


@dataclass(frozen=True)
class CpuPlan:
    """In a dynamic kernel, `tile` and `threads` are worked out in each call."""

    strategy: str  # "rows": a vector's lanes lie in one row; "columns": each is a row of its own
    lane_axis: int  # the axes inside it form a block, which is unrolled
    lanes: int
    interleaved: bool = False  # vectors follow memory through the block instead of transposing it
    paired: bool = False  # a vector fills two registers: with the even positions, and the odd
    group: int = 1  # rows whose results fill one vector
    tile: Any = 1  # groups that go through each sweep together, as one task
    terms: int = 8  # vectors that are combined in a tree before each update of a total
    stash: bool = False  # costly values are kept between sweeps instead of being redone
    prefetch: bool = False  # a costly sweep fetches the next tile
    skips: bool = False  # a tree is first compared with the best term so far
    streams: int = 1  # distant parts of a reduced axis that are read side by side
    threads: Any = 1  # the most that are worth waking

    @property
    def registers(self) -> int:
        """That one vector fills."""
        return 2 if self.paired else 1


@dataclass(frozen=True)
class Nest:
    """The role of each axis of a problem under a plan."""

    problem: Problem
    plan: CpuPlan

    def changed(self, **fields: Any) -> "Nest":
        return Nest(self.problem, replace(self.plan, **fields))

    @cached_property
    def typical(self) -> "Nest":
        """The nest at the sizes that it is planned for."""
        plan = replace(self.plan, tile=typical(self.plan.tile))
        return self if self.problem.is_fixed else Nest(self.problem.resized(typical), plan)

    @property
    def fits(self) -> Flag:
        """Whether its axes are as long as its vectors, or else empty."""
        along = self.problem.axes[self.plan.lane_axis].shortest
        needs = (along, self.plan.lanes), (self.rows, self.plan.group)
        return both(*(extent >= lanes for extent, lanes in needs if divisor(extent) < lanes))

    @cached_property
    def block(self) -> tuple[int, ...]:
        return tuple(range(self.plan.lane_axis + 1, len(self.problem.axes)))

    @cached_property
    def kept_block(self) -> tuple[int, ...]:
        return tuple(axis for axis in self.block if axis in self.problem.kept)

    @property
    def width(self) -> int:
        """The points of the kept block, each of which has totals of its own."""
        return self.problem.count(self.kept_block)

    @cached_property
    def outer_reduced(self) -> tuple[int, ...]:
        return tuple(axis for axis in self.problem.reduced if axis < self.plan.lane_axis)

    @cached_property
    def group_axis(self) -> int | None:
        """The kept axis along which rows are grouped and tiled."""
        kept = [axis for axis in self.problem.kept if axis <= self.plan.lane_axis]
        return kept[-1] if kept and not self.problem.counts_chunks(kept[-1]) else None

    @cached_property
    def task_axes(self) -> tuple[int, ...]:
        inner = (*self.block, self.group_axis)
        return tuple(axis for axis in self.problem.kept if axis not in inner)

    @property
    def rows(self) -> Any:
        """The extent of the group axis."""
        return 1 if self.group_axis is None else self.problem.axes[self.group_axis].extent

    @property
    def groups(self) -> Any:
        return ceil_div(self.rows, self.plan.group)

    @property
    def tiles(self) -> Any:
        return ceil_div(self.groups, self.plan.tile)

    @property
    def tasks(self) -> Any:
        return self.tiles * self.problem.count(self.task_axes)

    @property
    def cells_per_group(self) -> int:
        return self.plan.group if self.plan.strategy == "rows" else 1

    @property
    def packs_along_lanes(self) -> Any:
        """The most packs that one cell needs to cover the lane axis."""
        if self.plan.strategy == "columns":
            return 1
        return ceil_div(self.problem.axes[self.plan.lane_axis].longest, self.plan.lanes)

    @property
    def outer_steps(self) -> Any:
        return math.prod(self.problem.axes[axis].longest for axis in self.outer_reduced)

    @property
    def cell_run(self) -> Any:
        """The elements of a cell at one position on the outer reduced axes."""
        return self.packs_along_lanes * self.plan.lanes * self.problem.count(self.block)

    @property
    def cell_elements(self) -> Any:
        return self.outer_steps * self.cell_run

    @property
    def tile_elements(self) -> Any:
        return self.plan.tile * self.cells_per_group * self.cell_elements

    def is_costly(self, node: Node) -> bool:
        if node.op != "load":
            return cost(node) > 1
        stride = node.attr.address.strides[self.plan.lane_axis]
        return not self.plan.interleaved and stride not in (0, 1)

    @cached_property
    def usual_sweeps(self) -> list[Sweep]:
        """Those that no row skips."""
        return [sweep for sweep in self.problem.sweeps if not self.problem.condition(sweep)]

    @cached_property
    def reused(self) -> dict[Node, Sweep]:
        """The costly element values that several sweeps need, each with the first of those."""
        first: dict[Node, Sweep] = {}
        reused = {}
        for sweep in self.usual_sweeps:
            for node in filter(self.is_costly, self.problem.work(sweep)):
                if first.setdefault(node, sweep) is not sweep:
                    reused[node] = first[node]
        return reused

    @property
    def stashed_bytes(self) -> int:
        """What a stash would hold for each element."""
        return sum(itemsize(node.dtype) for node in self.reused)

    def computed(self, sweep: Sweep) -> list[Node]:
        """The element values that a sweep does not find stashed."""
        stashed = self.reused if self.plan.stash else {}
        order = self.problem.sweeps.index
        done = [node for node, first in stashed.items() if order(first) < order(sweep)]
        return self.problem.work(sweep, done)

    def work(self, sweep: Sweep) -> int:
        """Roughly the instructions that a sweep spends on each vector."""
        return sum(map(cost, self.computed(sweep))) + len(sweep.roots)

    @cached_property
    def costliest(self) -> Sweep:
        return max(self.usual_sweeps, key=self.work)

    def converts_for_sum(self, sweep: Sweep) -> bool:
        """Whether a sweep converts floats, and multiplies none."""
        values = [value for value in self.computed(sweep) if is_float(value.dtype)]
        converts = any(
            value.op == "cast" or (value.op == "load" and value.attr.buffer.dtype == "float16")
            for value in values
        )
        return converts and all(value.op != "mul" and cost(value) == 1 for value in values)

    def unrolling(self, sweep: Sweep) -> tuple[int, int]:
        """How many steps one tree spans: along the lane axis, and along the outer reduced axis."""
        block = self.problem.count(self.block)
        # A long tree of pairs, such as a value and its position, does not stay in registers.
        in_pairs = any(len(r.args) > 1 and not r.attr.on_terms for r in sweep.reductions)
        light = self.work(sweep) < LONG_BODY and not (in_pairs and self.plan.lanes <= 16)
        terms = self.plan.terms if light else min(self.plan.terms, 8)
        # Each total should get `terms` terms, as far as the code stays small.
        packs = max(1, min(terms * self.width, 32) // block)
        along, outer = self.packs_along_lanes, self.outer_steps
        if is_fixed(along, outer) and along * outer <= 2 * packs:
            return along, outer
        if is_fixed(along) and along <= 2 * packs:
            return along, max(1, packs // along)
        across = min(self.plan.streams, most(outer), packs)
        return packs // across, across
