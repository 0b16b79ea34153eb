"""Doing the doubtful rows of a group again, in little code: no blocks, tiles or unrolling."""

from collections.abc import Iterator
from functools import partial

from tvm import tirx
from tvm.tirx.script import builder as T

from tbekit.schedules.axes import select_axes
from tbekit.schedules.control import Expr, Int, bind, digits, loop, when
from tbekit.schedules.cpu.arithmetic import VectorArithmetic, any_lane
from tbekit.schedules.cpu.memory import Array, on_stack
from tbekit.schedules.cpu.packs import Pack
from tbekit.schedules.cpu.plan import CpuPlan, Nest
from tbekit.schedules.cpu.tile import Moves, Rows, Tile
from tbekit.schedules.nodes import Node
from tbekit.schedules.ordering import balanced
from tbekit.schedules.ranges.redo import redo


def doubtful_tiles(tile: Tile, group: Pack, doubt: Node) -> Iterator[Tile]:
    """A loop over tiles of the wide problem, which cover the rows of `group` that are in doubt."""
    nest, plan = tile.nest, tile.nest.plan
    order = [*nest.block, *range(plan.lane_axis + 1)]
    lanes = min(plan.lanes, tile.processor.vector_bytes // 4)  # two registers of float64
    size = lanes if plan.strategy == "columns" else 1
    again = Nest(
        select_axes(redo(nest.problem), order),
        CpuPlan(plan.strategy, len(order) - 1, lanes, group=size, terms=1),
    )
    flags = [values[doubt] for values in group.vectors]
    for _ in when(
        T.call_llvm_pure_intrin("bool", "llvm.expect", any_lane(balanced(tirx.Or, flags)), False)
    ):
        marks = _as_array(flags, VectorArithmetic(tile.processor, plan.group))
        extents = [nest.problem.axes[axis].extent for axis in nest.kept_block]
        for number in loop(nest.width * plan.group // size):
            first = bind(number * size)
            *point, row = digits(first, [*extents, plan.group])
            at = dict(enumerate(group.at)) | dict(zip(nest.kept_block, point, strict=True))
            if nest.group_axis is not None:
                at[nest.group_axis] = bind(at[nest.group_axis] + row)

            marked = partial(_is_marked, marks, first)
            for _ in when(any_lane(marked(0, size))):
                origin: Moves = {order.index(axis): at[axis] for axis in nest.problem.kept}
                rows = Rows(origin, 1, marked if size > 1 else None)
                yield Tile(again, tile.processor, tile.arrays, on_stack, rows)


def _is_marked(marks: Array, first: Int, lane: Int, lanes: int = 1) -> Expr:
    return marks.read(first + lane, lanes) > 0


def _as_array(flags: list[Expr], arithmetic: VectorArithmetic) -> Array:
    array, lanes = on_stack("int32", len(flags) * arithmetic.lanes), arithmetic.lanes
    one, zero = (arithmetic.constant(number, "int32") for number in (1, 0))
    for place, flag in enumerate(flags):
        array.write(place * lanes, lanes, tirx.Select(flag, one, zero))
    return array
