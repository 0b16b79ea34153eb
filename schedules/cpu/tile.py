"""One task: a tile of rows, and the values that each of its rows has between sweeps.

An axis that does not fill its last vector is covered by moving that vector back, so nothing outside
an array is touched. Rows that repeat are stored twice; terms that repeat are masked.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tvm import tirx

from tbekit.schedules import nodes
from tbekit.schedules.control import (
    Expr,
    Flag,
    Int,
    Variable,
    bind,
    digits,
    loop,
    minimum,
    run_time,
)
from tbekit.schedules.cpu.arithmetic import VectorArithmetic, any_lane
from tbekit.schedules.cpu.memory import Array
from tbekit.schedules.cpu.packs import Pack, Pattern
from tbekit.schedules.cpu.plan import Nest
from tbekit.schedules.cpu.processors import Processor
from tbekit.schedules.cpu.totals import Totals
from tbekit.schedules.nodes import Affine, Buffer, Node
from tbekit.schedules.problem import Store

Moves = Mapping[int | None, Int]  # new coordinates, by axis


@dataclass(frozen=True)
class Cell:
    """What one set of running totals covers: a row, or a vector of rows."""

    index: Int  # within the tile
    row: Int  # along the group axis
    row_values: Int  # where its own start, in an array of row values


@dataclass(frozen=True)
class Rows:
    """Which rows a tile has."""

    origin: Moves  # of the first, on every kept axis that is not in a block
    groups: Int
    live: Callable[[Int], Flag] | None = None  # by lane, if only some rows may be stored

    @classmethod
    def of_task(cls, nest: Nest, task: Int) -> "Rows":
        extents = [*(nest.problem.axes[axis].extent for axis in nest.task_axes), nest.tiles]
        *outer, tile = digits(task, extents)
        groups = run_time(nest.plan.tile)
        first_group = bind(tile * groups)
        if nest.groups % nest.plan.tile:
            groups = minimum(groups, run_time(nest.groups) - first_group)
        origin: dict[int | None, Int] = dict(zip(nest.task_axes, outer, strict=True))
        return cls({**origin, nest.group_axis: bind(first_group * nest.plan.group)}, groups)


class Tile:
    def __init__(
        self,
        nest: Nest,
        processor: Processor,
        arrays: Mapping[Buffer, Array],
        allocate: Callable[[str, Any], Array],
        rows: Rows,
    ) -> None:
        self.nest, self.processor, self.arrays, self.allocate = nest, processor, arrays, allocate
        self._origin, self._groups, self.live = rows.origin, rows.groups, rows.live
        problem, plan = nest.problem, nest.plan
        self._pattern = Pattern(problem, nest.group_axis, plan.group, nest.kept_block)
        self._saved: dict[Node, Array] = {}  # each as [group][point of the kept block][row]
        strides, stride = [0] * len(problem.axes), plan.group
        for axis in reversed(nest.kept_block):
            strides[axis], stride = stride, stride * problem.axes[axis].extent
        strides[plan.lane_axis] = int(plan.strategy == "columns")
        self.row_place = Affine(tuple(strides))  # where an element finds its row in those arrays

    def at(self, moves: Moves) -> list[Int]:
        moved = {**self._origin, **moves}
        return [moved.get(axis, 0) for axis in range(len(self.nest.problem.axes))]

    def cells(self) -> Iterator[Cell]:
        count = self.nest.cells_per_group
        for group in loop(self._groups):
            start = self._group_start(group)
            for row in loop(count):
                values = bind(self._slot(group, 0) + row)
                yield Cell(bind(group * count + row), bind(start + row), values)

    def row_value(self, node: Node, cell: Cell, pattern: Pattern) -> list[Expr]:
        """A saved row value, as each vector of a pack of the cell's elements sees it."""
        return self._saved[node].gather(cell.row_values, pattern.offsets(self.row_place))

    def save(self, finished: Sequence[Totals], wanted: Sequence[Node]) -> None:
        """Keep the results of finished reductions, and the row values that are wanted next."""
        nest, size = self.nest, self.nest.plan.group
        results = [value for totals in finished for value in nodes.parts(totals.fold.reduction)]
        fresh = {
            node: self.allocate(node.dtype, nest.plan.tile * nest.width * size)
            for node in dict.fromkeys((*results, *wanted))
            if node not in self._saved
        }
        for group, pack in self._row_packs(finished):
            for node, array in fresh.items():
                for point, values in enumerate(pack.vectors):
                    array.write(self._slot(group, point), size, values[node])
        self._saved |= fresh

    def store(self, finished: Sequence[Totals], stores: Sequence[Store]) -> Iterator[Pack]:
        """Yields each group's row values once they are stored."""
        for _, pack in self._row_packs(finished):
            for store in stores:
                pack.store(store, self.live)
            yield pack

    def holds_anywhere(self, flag: Node) -> Expr:
        """Whether a flag that follows from the saved row values holds in any row."""
        found = Variable(tirx.const(False, "bool"))
        for _, pack in self._row_packs(()):
            for values in pack.vectors:
                found.set(tirx.Or(found.get(), any_lane(values[flag])))
        return found.get()

    def _row_packs(self, finished: Sequence[Totals]) -> Iterator[tuple[Int, Pack]]:
        """The row values of each group, with one lane for each of its rows."""
        arithmetic = VectorArithmetic(self.processor, self.nest.plan.group)
        for group in loop(self._groups):
            at = self.at({self.nest.group_axis: self._group_start(group)})
            pack = Pack(arithmetic, self.arrays, self._pattern, at, partial(self._recall, group))
            for totals in finished:
                for values, state in zip(pack.vectors, totals.results(group), strict=True):
                    values.known.update(zip(nodes.parts(totals.fold.reduction), state, strict=True))
            yield group, pack

    def _recall(self, group: Int, node: Node, point: int) -> Expr | None:
        if node not in self._saved:
            return None
        return self._saved[node].read(self._slot(group, point), self.nest.plan.group)

    def _slot(self, group: Int, point: int) -> Int:
        return (group * self.nest.width + point) * self.nest.plan.group

    def _group_start(self, group: Int) -> Int:
        rows, size = self.nest.rows, self.nest.plan.group
        start = bind(self._origin.get(self.nest.group_axis, 0) + group * size)
        return minimum(start, run_time(rows - size)) if rows % size else start
