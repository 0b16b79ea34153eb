"""The loop nest that takes a tile through every sweep over its elements."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tbekit.descriptors.dtypes import itemsize
from tbekit.descriptors.sizes import ceil_div, is_fixed, most, power_of_two_below
from tbekit.schedules.control import Expr, Int, digits, extent_of, known, loop, run_time, when
from tbekit.schedules.cpu.arithmetic import VectorArithmetic
from tbekit.schedules.cpu.leaders import Leaders
from tbekit.schedules.cpu.memory import Array
from tbekit.schedules.cpu.packs import Pack, Pattern
from tbekit.schedules.cpu.plan import LONG_BODY
from tbekit.schedules.cpu.redoing import doubtful_tiles
from tbekit.schedules.cpu.stages import Stages, drain_register, drain_tile, narrow_total
from tbekit.schedules.cpu.stops import Stop, stretches
from tbekit.schedules.cpu.tile import Cell, Moves, Tile
from tbekit.schedules.cpu.totals import Key, Terms, Totals
from tbekit.schedules.folding import Fold, RunningTotal
from tbekit.schedules.nodes import ARITHMETIC_KINDS, Node, cost
from tbekit.schedules.problem import Sweep
from tbekit.schedules.ranges.checks import doubt

Stretch = Sequence[tuple[Int, Moves]]  # positions on the outer reduced axes, each with its number
RowInputs = Mapping[Node, list[Expr]]  # for each vector of a pack


def emit_tile(tile: Tile, redoes: bool = True) -> None:
    nest, problem = tile.nest, tile.nest.problem
    reused = nest.reused if nest.plan.stash else ()
    stash = {node: tile.allocate(node.dtype, nest.tile_elements) for node in reused}
    finished: Sequence[Totals] = ()
    for sweep in problem.sweeps:
        tile.save(finished, problem.row_inputs(sweep))
        finished = _SweepEmitter(tile, sweep, stash).emit()
    flag = doubt(problem) if redoes else None
    for pack in tile.store(finished, problem.row_stores):
        for again in doubtful_tiles(tile, pack, flag) if flag else ():
            emit_tile(again, redoes=False)


@dataclass(frozen=True)
class _Visit:
    pack: Pack
    stop: Stop
    slot: Int  # its number among the packs of the tile
    nth: int  # its number among the stops of a run


class _SweepEmitter:
    def __init__(self, tile: Tile, sweep: Sweep, stash: Mapping[Node, Array]) -> None:
        self._tile, self._sweep, self._stash = tile, sweep, stash
        self._nest = nest = tile.nest
        self._problem, self._plan = problem, plan = nest.problem, nest.plan
        fused_sums = tile.processor.adders_convert and nest.converts_for_sum(sweep)
        self._arithmetic = VectorArithmetic(tile.processor, plan.lanes, fused_sums)
        self._pattern = Pattern(
            problem, plan.lane_axis, plan.lanes, nest.block, plan.interleaved, plan.paired
        )
        self._computed = dict.fromkeys(nest.computed(sweep))
        self._in_step = tile.processor.in_step // plan.registers
        self._along, self._across = nest.unrolling(sweep)
        outer = [problem.axes[axis] for axis in nest.outer_reduced]
        uneven = any(axis.last_extent or not is_fixed(axis.extent) for axis in outer)
        self._revisits = len(outer) > 1 or uneven or self._across < nest.outer_steps
        folds = (Fold(self._arithmetic, problem, r, self._updates()) for r in sweep.reductions)
        self._results = list(map(self._new_totals, folds))
        # A visit that makes several trees has a float32 total of its own, in registers.
        brief = is_fixed(nest.packs_along_lanes) and nest.packs_along_lanes <= self._along
        self._totals = [
            self._new_totals(each.fold.unwidened()) if each.fold.widens and brief else each
            for each in self._results
        ]

    def emit(self) -> list[Totals]:
        pairs = zip(self._totals, self._results, strict=True)
        stages = Stages([partial(drain_tile, *pair) for pair in pairs if pair[0] is not pair[1]])
        condition = self._problem.condition(self._sweep)
        for totals in self._results if condition else ():
            totals.clear()
        for _ in when(self._tile.holds_anywhere(condition) if condition else True):
            for stretch in self._outer_stretches():
                stages.make_room()
                for cell in self._tile.cells():
                    self._along_lanes(cell, stretch)
            stages.drain()
        return self._results

    def _new_totals(self, fold: Fold) -> Totals:
        tile = self._tile
        return Totals(fold, self._nest, tile.processor, tile.allocate, self._revisits)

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
            Key(totals, point): RunningTotal(
                totals.fold, None if one_tree else totals.read(cell.index, point)
            )
            for totals in self._totals
            for point in range(nest.width)
        }
        wanted = self._problem.row_inputs(self._sweep)
        inputs = {node: self._tile.row_value(node, cell, self._pattern) for node in wanted}
        streams = 1 if nest.outer_reduced else plan.streams
        recent = {
            key: narrow_total(total.fold) for key, total in running.items() if total.fold.widens
        }
        stages = Stages([partial(drain_register, recent[key], running[key]) for key in recent])
        updated = {key: recent.get(key, total) for key, total in running.items()}
        leaders = Leaders(running, self._arithmetic) if plan.skips and not one_tree else None

        def terms_at(stops: Sequence[Stop]) -> Terms:
            places = ((*outer, *numbered) for outer in stretch for numbered in enumerate(stops))
            return self._terms([self._visit(cell, inputs, *place) for place in places])

        for stops in stretches(extent, plan.lanes, self._along, streams, longest):
            stages.make_room()
            if leaders and len(stops) == self._along and not stops[-1].is_moved_back:
                for contested in leaders.contested(stops, terms_at):
                    self._add(updated, terms_at(contested), stops)
            else:
                self._add(updated, terms_at(stops), stops)
        stages.drain()
        for (totals, point), total in running.items():
            totals.write(cell.index, point, total.state())

    def _add(
        self, running: Mapping[Key, RunningTotal], terms: Terms, stops: Sequence[Stop]
    ) -> None:
        apart = self._terms_apart()
        for key, total in running.items():
            if apart and len(stops) > 1 and stops[-1].is_moved_back:
                total.add(terms[key][:-1], apart=apart)
                total.add(terms[key][-1:])
            else:
                total.add(terms[key], apart=apart)

    def _terms(self, visits: Sequence[_Visit]) -> Terms:
        """Do the sweep's work on these packs. Terms are combined as they come, or would spill."""
        if self._in_parts(len(visits)):
            middle = power_of_two_below(len(visits) - 1)
            first, second = (
                {key: key.totals.fold.of_terms(terms) for key, terms in self._terms(part).items()}
                for part in (visits[:middle], visits[middle:])
            )
            return {key: [first[key], second[key]] for key in first}
        for node in self._computed:
            if cost(node) >= LONG_BODY:
                Pack.compute_together([visit.pack for visit in visits], node, self._in_step)
        terms: Terms = defaultdict(list)
        for visit in visits:
            self._take(visit, terms)
            self._prefetch(visit.pack, visit.nth)
        return terms

    def _in_parts(self, packs: int) -> bool:
        """Whether so many are too many to hold at once, for combiners of a single operation."""
        kinds = {reduction.attr.kind for reduction in self._sweep.reductions}
        vectors = packs * len(self._pattern.vectors)
        if packs == 1 or None in kinds:
            return False
        if kinds <= ARITHMETIC_KINDS:
            # Only a power of two stays whole, so that the order does not depend on `in_step`.
            return vectors > self._in_step or packs.bit_count() > 1
        return vectors > 2 * self._in_step  # the search for a NaN is cheaper among more

    def _terms_apart(self) -> int | None:
        """The steps between the terms of a tree, if it finds a position along one axis."""
        nest, plan = self._nest, self._plan
        if plan.streams > 1 or not any(totals.fold.finds_position for totals in self._totals):
            return None
        if plan.strategy == "rows":
            return plan.lanes
        return 1 if nest.outer_reduced else None

    def _visit(
        self, cell: Cell, inputs: RowInputs, step: Int, moves: Moves, nth: int, stop: Stop
    ) -> _Visit:
        nest, plan = self._nest, self._plan
        at = self._tile.at({**moves, plan.lane_axis: stop.start, nest.group_axis: cell.row})
        cells = run_time(plan.tile * nest.cells_per_group)
        slot = (step * cells + cell.index) * run_time(nest.packs_along_lanes)
        given = partial(self._given, inputs, slot + stop.step)
        pack = Pack(self._arithmetic, self._tile.arrays, self._pattern, at, given)
        return _Visit(pack, stop, slot + stop.step, nth)

    def _given(self, inputs: RowInputs, slot: Int, node: Node, vector: int) -> Expr | None:
        if node in inputs:
            return inputs[node][vector]
        if node in self._stash and node not in self._computed:
            return self._stash[node].read(self._in_stash(slot, vector), self._plan.lanes)
        return None

    def _in_stash(self, slot: Int, vector: int) -> Int:
        return (slot * len(self._pattern.vectors) + vector) * self._plan.lanes

    def _take(self, visit: _Visit, terms: Terms) -> None:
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
                terms[Key(totals, point)].append(fold.masked(term, counts, fold.term_types))
            for node, array in self._stash.items():
                if self._nest.reused[node] is self._sweep:
                    array.write(self._in_stash(visit.slot, vector), plan.lanes, values[node])
        for store in self._sweep.stores:
            pack.store(store, self._tile.live)

    def _prefetch(self, pack: Pack, nth: int) -> None:
        """While the costliest sweep computes, memory can bring what the others will need."""
        plan, axis = self._plan, self._nest.group_axis
        if not plan.prefetch or self._sweep is not self._nest.costliest or axis is None:
            return
        stored = [store.access for store in self._problem.stores]
        for access in self._problem.full_accesses:
            pack_bytes = len(pack.vectors) * plan.lanes * itemsize(access.buffer.dtype)
            if nth % max(1, 64 // pack_bytes) == 0:
                next_tile = plan.tile * plan.group * access.address.strides[axis]
                pack.prefetch(access, 0 if access in stored else next_tile)
