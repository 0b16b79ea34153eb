"""The ways to lay vectors over a problem, and an estimate of what each costs."""

from collections.abc import Iterator

from tbekit.descriptors.dtypes import itemsize
from tbekit.descriptors.sizes import is_fixed, power_of_two_below, typical
from tbekit.schedules.axes import select_axes
from tbekit.schedules.cpu.plan import LONG_BODY, CpuPlan, Nest
from tbekit.schedules.cpu.processors import Processor
from tbekit.schedules.cpu.rules import MOST_BLOCK, CpuRules
from tbekit.schedules.nodes import Access, cost, with_strides
from tbekit.schedules.problem import Axis, Problem

_MOST_INVARIANT_BLOCK = 32
# Pairs gain 10 to 15% on Zen 3. A shorter axis loses more on its last vector, and a row also in
# joining its lanes: 8% at 10 vectors. Columns gain from 8 vectors on.
_PAIRED_ROW, _PAIRED_COLUMNS = 16, 8


def widest_type(problem: Problem) -> int:
    """The bytes of the widest value that is computed for each element."""
    hot = [node for sweep in problem.sweeps for node in (*problem.work(sweep), *sweep.roots)]
    # A term that is only widened for its total can take two registers from there on.
    used = {arg for node in hot for arg in node.args}
    widened = {n for n in hot if n.op == "cast" and n.dtype == "float64" and n not in used}
    counted = (
        n for n in hot or problem.nodes if n.op not in ("index", "const") and n not in widened
    )
    return max((itemsize(node.dtype) for node in counted), default=4)


def best_layout(problem: Problem, processor: Processor, rules: CpuRules) -> Nest:
    if rules.batch_invariant:
        return _invariant_layout(problem, processor, rules)
    orders = (problem, *_with_outer_block(problem))
    layouts = [nest for order in orders for nest in _layouts(order, processor, rules)]
    layouts.sort(key=lambda nest: instructions(nest.typical))
    return layouts[min(rules.layout_rank, len(layouts) - 1)]


def paired(nest: Nest, processor: Processor) -> Nest:
    """bfloat16 widens without shuffles if even and odd elements go to different registers."""
    problem, plan = nest.problem, nest.plan
    loads = {load.attr.buffer.dtype for load in problem.full_loads if load.dtype == "float32"}
    contiguous = all(
        access.address.strides[-1] in (0, 1) and not access.guards for access in problem.accesses
    )
    reductions = [reduction for sweep in problem.sweeps for reduction in sweep.reductions]
    plain = bool(reductions) and all(reduction.attr.kind for reduction in reductions)
    fills = 4 * plan.lanes == processor.vector_bytes
    if nest.block or loads != {"bfloat16"} or not (contiguous and plain and fills):
        return nest
    vectors = typical(problem.axes[-1].shortest) // plan.lanes
    if plan.strategy == "rows":
        wide = nest.changed(paired=True, lanes=2 * plan.lanes, terms=plan.terms // 2)
        return wide if vectors >= _PAIRED_ROW else nest
    wide = nest.changed(paired=True, lanes=2 * plan.lanes, group=2 * plan.lanes)
    return wide if vectors >= _PAIRED_COLUMNS and len(problem.sweeps) == 1 else nest


def _invariant_layout(problem: Problem, processor: Processor, rules: CpuRules) -> Nest:
    """Chosen from the reduced axes alone: a short row is a block, and otherwise there is none."""
    row, inner = problem.count(problem.reduced), problem.axes[len(problem.kept) :]
    innermost = all(axis.reduced and not axis.last_extent for axis in inner)
    block = len(inner) if innermost and is_fixed(row) and row <= _MOST_INVARIANT_BLOCK else 0
    if block and not problem.kept:
        one_row = Axis(1, reduced=False)
        problem = problem.over((one_row, *inner), with_strides(lambda old: (1, *old)))
    return list(_layouts(problem, processor, rules))[block]


def _layouts(problem: Problem, processor: Processor, rules: CpuRules) -> Iterator[Nest]:
    """Every way to lay vectors along one axis, with the axes inside it unrolled."""
    full = processor.vector_bytes // widest_type(problem)
    if not problem.sweeps and any(cost(node) >= LONG_BODY for node in problem.nodes):
        # With no tree to unroll, longer vectors fill the units.
        full = min(processor.in_step * full, 64)
    for index in reversed(range(len(problem.axes))):
        axis, block = problem.axes[index], problem.axes[index + 1 :]
        points = problem.count(range(index + 1, len(problem.axes)))
        if not is_fixed(points) or points > MOST_BLOCK or any(inner.last_extent for inner in block):
            return
        lanes = min(full, power_of_two_below(typical(axis.shortest)))
        if axis.reduced:
            interleaved = bool(block) and lanes > 1 and not any(inner.reduced for inner in block)
            plan = CpuPlan("rows", index, lanes, interleaved, terms=rules.terms)
            yield _grouped(Nest(problem, plan), rules)
        elif not problem.counts_chunks(index):
            plan = CpuPlan("columns", index, lanes, group=lanes, terms=rules.terms // 2)
            yield Nest(problem, plan)


def _with_outer_block(problem: Problem) -> Iterator[Problem]:
    """The problem with a short axis moved inside a contiguous one, where it is unrolled."""
    *outer, short, run = range(len(problem.axes)) if len(problem.axes) > 1 else (0, 0)
    extent = problem.axes[short].extent
    if not problem.reduced and short != run and is_fixed(extent) and extent <= MOST_BLOCK:
        yield select_axes(problem, [*outer, run, short])


def _grouped(nest: Nest, rules: CpuRules) -> Nest:
    """Grouping pays while rows are short, and its overlap must not repeat many of them."""
    problem = nest.problem
    loaded = sum(itemsize(load.attr.buffer.dtype) for load in problem.full_loads)
    row_bytes, rows = max(1, typical(nest.cell_elements)) * max(1, loaded), typical(nest.rows)
    # Rows that are read once need not stay in cache, so more of them can go together.
    short_rows = rules.tile_bytes * (1 if len(problem.sweeps) > 1 else 2) // row_bytes
    small_code = 16 // min(4, nest.width)
    group = power_of_two_below(min(nest.plan.lanes, short_rows, small_code))
    while group > 1 and (group > rows or -rows % group > rows // 8):
        group //= 2
    return nest.changed(group=group)


def instructions(nest: Nest) -> float:
    """An estimate of the vector instructions that the whole problem takes."""
    problem, plan = nest.problem, nest.plan
    block, width = problem.count(nest.block), nest.width
    per_vector: float = sum(map(nest.changed(stash=True).work, nest.usual_sweeps))
    per_row_vector: float = sum(cost(n) for n in problem.nodes if n not in problem.elements)
    for access in problem.accesses:
        if not access.address.moves_along(problem.reduced):
            per_row_vector += _rearranging(access, nest.group_axis, plan.group, width)
        elif not plan.interleaved:
            per_vector += _rearranging(access, plan.lane_axis, plan.lanes, block)

    per_cell = per_vector * nest.cell_elements / plan.lanes + 2 * len(problem.sweeps)
    if plan.strategy == "rows":  # each total is reduced across its lanes
        across = 3 + 2 * (plan.lanes // plan.group).bit_length() / plan.group + 4 * plan.interleaved
        per_cell += across * width * sum(len(sweep.reductions) for sweep in problem.sweeps)
    per_group = per_cell * nest.cells_per_group + per_row_vector * width
    per_task = 4 * len(nest.task_axes)  # to find its coordinates
    return (per_group * nest.groups + per_task) * problem.count(nest.task_axes)


def _rearranging(access: Access, axis: int | None, lanes: int, block: int) -> float:
    """The extra instructions to move one vector whose lanes run along `axis`."""
    if axis is None:
        return 0
    for guard in access.guards:
        if guard.position.strides[axis] and guard.limit % lanes:
            # One vector in each run of real elements goes lane by lane.
            return (
                2
                + 4 * lanes / (typical(guard.limit) // lanes + 1)
                + 2 * lanes * (access.address.strides[axis] > 1)
            )
    if access.address.strides[axis] in (0, 1):
        return 0
    transposable = block > 1 and not access.guards
    return 3.5 if transposable else 2 * lanes
