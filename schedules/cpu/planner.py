"""Picks a CPU plan from a problem's sizes and the processor."""

from tbekit.descriptors.dtypes import itemsize
from tbekit.descriptors.sizes import KIB, ceil_div, power_of_two_below
from tbekit.schedules.axes import cut_axis, halve_axis
from tbekit.schedules.cpu.lanes import instructions, lane_layouts, widest_type, with_outer_block
from tbekit.schedules.cpu.plan import Nest
from tbekit.schedules.cpu.processors import PROCESSORS, Processor
from tbekit.schedules.cpu.rules import MOST_BLOCK, MOST_SPLITS, MOST_TREE_TERMS, CpuRules
from tbekit.schedules.narrowing import narrow_indices, narrow_integer_sums
from tbekit.schedules.problem import Problem
from tbekit.schedules.program import Program, Step
from tbekit.schedules.rewrites import compare_halves_as_integers, copy_halves_as_bits
from tbekit.schedules.splitting import axis_to_cut, split

_MOST_THREADS = 256
_PRIVATE_CACHES_BYTES = 1024 * KIB  # a smaller input does not wait for memory
_LAST_CACHE_BYTES = 32 * KIB * KIB


def plan_cpu(problem: Problem, arch: str, rules: CpuRules) -> Program:
    processor = PROCESSORS[arch]
    problem = copy_halves_as_bits(compare_halves_as_integers(problem))
    problem = narrow_indices(problem, "int32")
    # Beside wider values, narrow terms would have to be packed.
    only_bytes = all(itemsize(access.buffer.dtype) == 1 for access in problem.full_accesses)
    problem = narrow_integer_sums(problem, "int16" if only_bytes else "int32", MOST_TREE_TERMS)
    nests, splits = [_nest(problem, processor, rules)], 1
    if shared := _shared_axis(nests[0], rules):
        problem, axis = shared
        nests = [_nest(part, processor, rules) for part in split(problem, [axis])]
        splits = problem.axes[axis].extent
    return Program("llvm", arch, tuple(_step(nest, rules) for nest in nests), splits)


def _nest(problem: Problem, processor: Processor, rules: CpuRules) -> Nest:
    orders = (problem, *with_outer_block(problem))
    layouts = sorted(
        (n for p in orders for n in lane_layouts(p, processor, rules)), key=instructions
    )
    nest = layouts[min(rules.layout_rank, len(layouts) - 1)]
    nest = nest.changed(tile=_tile(nest, rules))
    stash_bytes = sum(itemsize(node.dtype) for node in nest.reused) * nest.tile_elements
    has_next_tile = nest.tasks > 1 and nest.group_axis is not None
    return nest.changed(
        stash=0 < stash_bytes <= rules.stash_bytes,
        prefetch=rules.prefetch and len(problem.sweeps) > 1 and has_next_tile,
    )


def _step(nest: Nest, rules: CpuRules) -> Step:
    problem, threads = nest.problem, _threads(nest, rules)
    if len(problem.sweeps) == 1 and problem.traffic >= _PRIVATE_CACHES_BYTES:
        nest = nest.changed(streams=_streams(nest, rules))
        halvings = 2 if problem.traffic >= _LAST_CACHE_BYTES else 1
        for _ in range(halvings if rules.halves and nest.plan.streams < rules.streams else 0):
            if _can_halve(nest):
                nest = Nest(halve_axis(nest.problem, problem.kept[0]), nest.changed(streams=1).plan)
    return Step(nest.problem, nest.changed(threads=min(threads, nest.tasks)).plan)


def _threads(nest: Nest, rules: CpuRules) -> int:
    return max(1, min(_MOST_THREADS, int(instructions(nest) // rules.instructions_per_thread)))


def _streams(nest: Nest, rules: CpuRules) -> int:
    problem = nest.problem
    axis = nest.outer_reduced[-1] if nest.outer_reduced else nest.plan.lane_axis
    in_any_order = all(r.attr.kind or r.attr.on_terms for r in problem.sweeps[0].reductions)
    if not (in_any_order and problem.axes[axis].reduced and problem.full_accesses):
        return 1
    access = problem.full_accesses[0]
    reach = problem.axes[axis].extent * access.address.strides[axis] * itemsize(access.buffer.dtype)
    most = rules.streams * (2 if nest.plan.strategy == "columns" else 1)
    return power_of_two_below(min(most, reach // rules.stream_bytes))


def _can_halve(nest: Nest) -> bool:
    problem, plan = nest.problem, nest.plan
    if not problem.kept or nest.outer_reduced or plan.interleaved:
        return False
    first = problem.kept[0]
    even = first <= plan.lane_axis and not problem.counts_chunks(first)
    long = problem.axes[first].extent >= 4 * max(plan.group, 8)
    return even and long and problem.count(nest.block) <= MOST_BLOCK // 4


def _tile(nest: Nest, rules: CpuRules) -> int:
    problem, revisits = nest.problem, len(nest.problem.sweeps) > 1
    if not revisits and not nest.outer_reduced:
        # A tile only spreads the cost of finding a task's coordinates.
        small = bool(nest.task_axes) and nest.cells_per_group * nest.cell_elements <= 256
        return ceil_div(nest.groups, ceil_div(nest.groups, 8)) if small else 1
    size = widest_type(problem)
    group_run = nest.cells_per_group * nest.cell_elements // nest.outer_steps * size
    totals = nest.cells_per_group * nest.width * nest.plan.lanes * 2 * size
    tile = rules.totals_bytes // totals
    if revisits:
        cached = rules.tile_bytes // (group_run * nest.outer_steps)
        # Runs far apart should be longer still, while the tile fits the second cache.
        longer = min(4 * rules.run_bytes // group_run, 16 * cached)
        tile = min(tile, max(cached, longer, rules.run_bytes // group_run))
    tiles = ceil_div(nest.groups, max(tile, 1))
    # Tiles are shared out evenly only if there are many, or a power of two of them.
    others, wanted = problem.count(nest.task_axes), min(_threads(nest, rules), 8)
    if tiles * others < 2 * wanted and wanted > 1:
        splits_well = not revisits and problem.count(problem.reduced) >= 128
        most = max(tiles, nest.groups * group_run // (rules.run_bytes * (8 if splits_well else 1)))
        tiles = max(tiles, power_of_two_below(min(most, ceil_div(2 * wanted, others))))
    return ceil_div(nest.groups, min(tiles, nest.groups))


def _shared_axis(nest: Nest, rules: CpuRules) -> tuple[Problem, int] | None:
    """The problem with a reduced axis cut in chunks for threads, if rows alone are too few."""
    problem, threads = nest.problem, min(MOST_SPLITS, _threads(nest, rules))
    if len(problem.sweeps) > 1:
        # Split sweeps wake the threads again, and redo what they could have stashed.
        enough = threads < 4 or nest.tasks >= (2 if nest.plan.stash else 16)
    else:
        enough = nest.tasks >= min(threads, 16) or (nest.tasks % 2 == 0 and threads < 16)
    candidates = [axis for axis in problem.reduced if axis <= nest.plan.lane_axis]
    if enough or not candidates:
        return None
    # Each chunk leaves a partial result for every row, which must be small beside its input.
    row = problem.count(problem.reduced)
    most = max(row // 256, min(row // 32, 4 // nest.tasks))
    chunks = power_of_two_below(min(ceil_div(threads, nest.tasks), most))
    axis = axis_to_cut(problem, candidates, chunks)
    extent = problem.axes[axis].extent
    least = nest.plan.lanes if axis == nest.plan.lane_axis else 1
    tree = least * nest.plan.terms
    unit = tree if extent >= 16 * chunks * tree else least  # whole trees, if chunks stay even
    chunk = ceil_div(extent, chunks * unit) * unit
    return (cut_axis(problem, axis, chunk, least), axis) if extent >= chunk + least else None
