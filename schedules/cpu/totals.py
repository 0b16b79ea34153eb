"""The running totals of one reduction, for all the cells of a tile."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from tbekit.descriptors.dtypes import itemsize
from tbekit.schedules.control import Int, loop, run_time
from tbekit.schedules.cpu.arithmetic import VectorArithmetic
from tbekit.schedules.cpu.memory import Array
from tbekit.schedules.cpu.plan import Nest
from tbekit.schedules.cpu.processors import Processor
from tbekit.schedules.cpu.shuffles import in_order, reduced_across
from tbekit.schedules.folding import Fold, State
from tbekit.schedules.nodes import ARITHMETIC_KINDS


class Totals:
    """A vector for each cell and each point of the kept block."""

    def __init__(
        self,
        fold: Fold,
        nest: Nest,
        processor: Processor,
        allocate: Callable[[str, Any], Array],
        revisited: bool,
    ) -> None:
        self.fold, self._nest, self._processor, self._revisited = fold, nest, processor, revisited
        self._types = fold.total_types if revisited else fold.result_types
        self._vectors = nest.plan.tile * nest.cells_per_group * nest.width
        self._arrays = [allocate(t, self._vectors * nest.plan.lanes) for t in self._types]
        if revisited:
            self.clear()

    def clear(self) -> None:
        for vector in self.vectors():
            self.write(0, vector, self.fold.identity(self._types))

    def vectors(self) -> Iterator[Int]:
        """Each one's number, which `read` and `write` take as a point of cell 0."""
        return loop(run_time(self._vectors))

    def read(self, cell: Int, point: Int) -> State:
        if not self._revisited:
            return self.fold.identity(self.fold.total_types)
        return tuple(a.read(self._start(cell, point), self._nest.plan.lanes) for a in self._arrays)

    def write(self, cell: Int, point: Int, state: State) -> None:
        for array, value in zip(self._arrays, self.fold.converted(state, self._types), strict=True):
            if self._revisited and self.fold.reduction.attr.kind not in ARITHMETIC_KINDS:
                # Or LLVM stores only the lanes that change, which takes 12 cycles on AMD.
                value = VectorArithmetic(self._processor, self._nest.plan.lanes).fenced(value)
            array.write(self._start(cell, point), self._nest.plan.lanes, value)

    def results(self, group: Int) -> list[State]:
        """For each point of the kept block, the results of a group's rows as lanes."""
        nest, fold, lanes = self._nest, self.fold, self._nest.plan.lanes
        apart = (1, nest.width) if nest.plan.interleaved else (lanes, 1)
        offsets = [[p * apart[0] + i * apart[1] for i in range(lanes)] for p in range(nest.width)]
        cells = []
        for cell in range(nest.cells_per_group):
            start = self._start(group * nest.cells_per_group + cell, 0)
            states = zip(*(array.gather(start, offsets) for array in self._arrays), strict=True)
            cells.append([fold.converted(state, fold.result_types) for state in states])
        if nest.plan.strategy == "columns":
            ordered = partial(in_order, lanes=lanes)
            return [tuple(map(ordered, s)) if nest.plan.paired else s for s in cells[0]]
        return list(map(self.across_lanes, zip(*cells, strict=True)))

    def across_lanes(self, rows: Sequence[State]) -> State:
        """Each row's result, as one lane."""
        fold = self.fold

        def combine(a: State, b: State) -> State:
            narrower = VectorArithmetic(self._processor, a[0].ty.dtype.lanes)
            return fold.using(narrower).combine(a, b, fold.result_types)

        size = max(map(itemsize, fold.result_types))
        return reduced_across(rows, self._nest.plan.lanes, size, combine)

    def _start(self, cell: Int, point: Int) -> Int:
        return (cell * self._nest.width + point) * self._nest.plan.lanes


class Key(NamedTuple):
    """One running total of a cell."""

    totals: Totals
    point: int  # of the kept block


Terms = dict[Key, list[State]]
