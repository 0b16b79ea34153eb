"""The loop nest that takes a tile through every sweep over its elements."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tbekit.descriptors.dtypes import itemsize
from tbekit.descriptors.sizes import ceil_div, is_fixed, most
from tbekit.schedules.control import (
    Expr,
    Int,
    Variable,
    digits,
    extent_of,
    known,
    loop,
    run_time,
    typed,
    when,
)
from tbekit.schedules.cpu.arithmetic import VectorArithmetic
from tbekit.schedules.cpu.memory import Array
from tbekit.schedules.cpu.packs import Pack, Pattern
from tbekit.schedules.cpu.plan import LONG_BODY
from tbekit.schedules.cpu.stops import Stop, stretches
from tbekit.schedules.cpu.tile import Cell, Moves, Tile
from tbekit.schedules.cpu.totals import Totals
from tbekit.schedules.folding import MOST_FLOAT32_UPDATES, Fold, RunningTotal, State
from tbekit.schedules.nodes import Node, cost
from tbekit.schedules.problem import Sweep

Stretch = Sequence[tuple[Int, Moves]]  # positions on the outer reduced axes, each with its number


def emit_tile(tile: Tile) -> None:
    nest, problem = tile.nest, tile.nest.problem
    reused = nest.reused if nest.plan.stash else ()
    stash = {node: tile.allocate(node.dtype, nest.tile_elements) for node in reused}
    finished: Sequence[Totals] = ()
    for sweep in problem.sweeps:
        tile.save(finished, problem.row_inputs(sweep))
        finished = _SweepEmitter(tile, sweep, stash).emit()
    tile.store(finished, problem.row_stores)


@dataclass(frozen=True)
class _Visit:
    pack: Pack
    stop: Stop
    slot: Int  # its number among the packs of the tile


class _SweepEmitter:
    def __init__(self, tile: Tile, sweep: Sweep, stash: Mapping[Node, Array]) -> None:
        self._tile, self._sweep, self._stash = tile, sweep, stash
        self._nest = nest = tile.nest
        self._problem, self._plan = problem, plan = nest.problem, nest.plan
        self._arithmetic = VectorArithmetic(tile.processor, plan.lanes)
        self._pattern = Pattern(problem, plan.lane_axis, plan.lanes, nest.block, plan.interleaved)
        self._along, self._across = nest.unrolling(sweep)
        outer = [problem.axes[axis] for axis in nest.outer_reduced]
        uneven = any(axis.last_extent or not is_fixed(axis.extent) for axis in outer)
        self._revisits = len(outer) > 1 or uneven or self._across < nest.outer_steps
        self._results = [self._new_totals(r, self._updates()) for r in sweep.reductions]
        self._totals = list(map(self._updated_by_visits, self._results))

    def emit(self) -> list[Totals]:
        pairs = zip(self._totals, self._results, strict=True)
        recent = [(narrow, wide) for narrow, wide in pairs if narrow is not wide]
        visits = Variable(typed(0, "int32"))

        def drain() -> None:
            for narrow, wide in recent:
                narrow.drain_into(wide)
            visits.set(typed(0, "int32"))

        for stretch in self._outer_stretches():
            for _ in when(bool(recent) and visits.get() >= MOST_FLOAT32_UPDATES):
                drain()
            for cell in self._tile.cells():
                self._along_lanes(cell, stretch)
            visits.set(visits.get() + 1)
        drain()
        return self._results

    def _new_totals(self, reduction: Node, updates: int) -> Totals:
        fold, tile = Fold(self._arithmetic, self._problem, reduction, updates), self._tile
        return Totals(fold, self._nest, tile.processor, tile.allocate, self._revisits)

    def _updated_by_visits(self, totals: Totals) -> Totals:
        """Widening costs as much as a small tree, so a few visits share a float32 total first."""
        fold, one_tree = totals.fold, most(self._nest.packs_along_lanes) <= self._along
        widens = fold.total_types != fold.result_types
        if widens and one_tree and is_fixed(self._nest.packs_along_lanes):
            return self._new_totals(fold.reduction, MOST_FLOAT32_UPDATES)
        return totals

    def _updates(self) -> int:
        """The most roundings that a running total adds."""
        nest = self._nest

        def trees(steps: Any, unroll: int) -> int:
            # The short runs of a run-time extent make one more tree, unless other terms precede.
            short = 0 if is_fixed(steps) else 1 if len(self._problem.reduced) == 1 else unroll
            return int(ceil_div(most(steps), unroll) + short)

        *others, last = [self._problem.axes[axis].longest for axis in nest.outer_reduced] or [1]
        visits = most(math.prod(others)) * trees(last, self._across)
        return visits * trees(nest.packs_along_lanes, self._along)

    def _longest(self, axis: int) -> int:
        return most(self._problem.axes[axis].longest)

    def _extent(self, axis: int) -> Int:
        return extent_of(self._problem, axis, self._tile.at({}), "int64")

    def _outer_stretches(self) -> Iterator[Stretch]:
        if not self._nest.outer_reduced:
            yield [(0, {})]
            return
        *others, last = self._nest.outer_reduced
        extents, extent = list(map(self._extent, others)), self._extent(last)
        for flat in loop(math.prod(extents)):
            moves: Moves = dict(zip(others, digits(flat, extents), strict=True))
            for stops in stretches(
                extent, 1, self._across, self._plan.streams, self._longest(last)
            ):
                yield [(flat * extent + stop.step, {**moves, last: stop.start}) for stop in stops]

    def _along_lanes(self, cell: Cell, stretch: Stretch) -> None:
        """Take one cell along the lane axis, at a few positions on the outer reduced axes."""
        nest, plan = self._nest, self._plan
        extent = self._extent(plan.lane_axis) if plan.strategy == "rows" else plan.lanes
        longest = extent if known(extent) else self._longest(plan.lane_axis)
        one_tree = not self._revisits and known(extent) and extent <= self._along * plan.lanes
        running = {
            (totals, point): RunningTotal(
                totals.fold, None if one_tree else totals.read(cell.index, point)
            )
            for totals in self._totals
            for point in range(nest.width)
        }
        wanted = self._problem.row_inputs(self._sweep)
        inputs = {node: self._tile.row_value(node, cell, self._pattern) for node in wanted}
        streams = 1 if nest.outer_reduced else plan.streams
        apart = self._terms_apart()
        for stops in stretches(extent, plan.lanes, self._along, streams, longest):
            visits = [
                self._visit(cell, *outer, stop, inputs) for outer in stretch for stop in stops
            ]
            for node in nest.computed(self._sweep):
                if cost(node) >= LONG_BODY:
                    Pack.compute_together([visit.pack for visit in visits], node)
            terms: dict[tuple[Totals, int], list[State]] = {key: [] for key in running}
            for nth, visit in enumerate(visits):
                self._take(visit, terms)
                self._prefetch(visit.pack, nth % len(stops))
            for key, total in running.items():
                if apart and len(stops) > 1 and stops[-1].is_moved_back:
                    total.add(terms[key][:-1], apart=apart)
                    total.add(terms[key][-1:])
                else:
                    total.add(terms[key], apart=apart)
        for (totals, point), total in running.items():
            totals.write(cell.index, point, total.state())

    def _terms_apart(self) -> int | None:
        """The steps between the terms of a tree, if it finds a position along one axis."""
        nest, plan = self._nest, self._plan
        if plan.streams > 1 or not any(totals.fold.finds_position for totals in self._totals):
            return None
        if plan.strategy == "rows":
            return plan.lanes
        return 1 if nest.outer_reduced else None

    def _visit(
        self, cell: Cell, step: Int, moves: Moves, stop: Stop, inputs: Mapping[Node, list[Expr]]
    ) -> _Visit:
        nest, plan = self._nest, self._plan
        at = self._tile.at({**moves, plan.lane_axis: stop.start, nest.group_axis: cell.row})
        cells = run_time(plan.tile * nest.cells_per_group)
        slot = (step * cells + cell.index) * run_time(nest.packs_along_lanes)
        given = partial(self._given, inputs, slot + stop.step)
        pack = Pack(self._arithmetic, self._tile.arrays, self._pattern, at, given)
        return _Visit(pack, stop, slot + stop.step)

    def _given(
        self, inputs: Mapping[Node, list[Expr]], slot: Int, node: Node, vector: int
    ) -> Expr | None:
        if node in inputs:
            return inputs[node][vector]
        if node in self._stash and self._nest.reused[node] is not self._sweep:
            return self._stash[node].read(self._in_stash(slot, vector), self._plan.lanes)
        return None

    def _in_stash(self, slot: Int, vector: int) -> Int:
        return (slot * len(self._pattern.vectors) + vector) * self._plan.lanes

    def _take(self, visit: _Visit, terms: Mapping[tuple[Totals, int], list[State]]) -> None:
        """Do the sweep's work on one pack."""
        plan, pack = self._plan, visit.pack
        places = self._pattern.offsets(self._tile.row_place)
        for vector, values in enumerate(pack.vectors):
            point = vector if plan.interleaved else places[vector][0] // plan.group
            for totals in self._totals:
                fold = totals.fold
                flag_type = f"int{8 * itemsize(fold.term_types[0])}"
                counts = pack.from_lane(plan.lane_axis, visit.stop.repeats, vector, flag_type)
                term = tuple(values[source] for source in fold.reduction.args)
                terms[totals, point].append(fold.masked(term, counts, fold.term_types))
            for node, array in self._stash.items():
                if self._nest.reused[node] is self._sweep:
                    array.write(self._in_stash(visit.slot, vector), plan.lanes, values[node])
        for store in self._sweep.stores:
            pack.store(store)

    def _prefetch(self, pack: Pack, nth: int) -> None:
        """While the costliest sweep computes, memory can bring what the others will need."""
        nest, plan, axis = self._nest, self._plan, self._nest.group_axis
        costliest = self._sweep is max(self._problem.sweeps, key=nest.work)
        if not plan.prefetch or not costliest or axis is None:
            return
        stored = [store.access for store in self._problem.stores]
        for access in self._problem.full_accesses:
            pack_bytes = len(pack.vectors) * plan.lanes * itemsize(access.buffer.dtype)
            if nth % max(1, 64 // pack_bytes) == 0:
                next_tile = plan.tile * plan.group * access.address.strides[axis]
                pack.prefetch(access, 0 if access in stored else next_tile)
