"""Picks a CPU plan from a problem's sizes and the processor."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tbekit.descriptors.dtypes import itemsize
from tbekit.descriptors.sizes import (
    KIB,
    Flag,
    both,
    ceil_div,
    choose,
    either,
    largest,
    most,
    negated,
    possibly,
    power_of_two_below,
    smallest,
    surely,
    typical,
    within,
)
from tbekit.schedules.axes import cut_axis, halve_axis
from tbekit.schedules.cpu.lanes import best_layout, instructions, paired, widest_type
from tbekit.schedules.cpu.plan import Nest
from tbekit.schedules.cpu.processors import PROCESSORS, Processor
from tbekit.schedules.cpu.rules import MOST_BLOCK, MOST_SPLITS, MOST_TREE_TERMS, CpuRules
from tbekit.schedules.cpu.scenarios import attempts
from tbekit.schedules.cpu.short_runs import easier_parts
from tbekit.schedules.narrowing import narrow_indices, narrow_integer_sums
from tbekit.schedules.problem import Problem
from tbekit.schedules.program import Branch, Step
from tbekit.schedules.ranges.products import guard_products
from tbekit.schedules.rewrites import (
    compare_halves_as_integers,
    copy_halves_as_bits,
    defer_chosen_sums,
    round_products,
)
from tbekit.schedules.scenarios import Scenario
from tbekit.schedules.splitting import axis_to_cut, split

_MOST_THREADS = 256
_PRIVATE_CACHES_BYTES = 1024 * KIB  # a smaller input does not wait for memory
_LAST_CACHE_BYTES = 32 * KIB * KIB
_SKIPPING_ROW = 512  # elements; shorter rows go in groups, in which one row seldom skips alone
_INVARIANT_CHUNK = 32 * KIB  # elements: a thread's worth


def plan_cpu(problem: Problem, arch: str, rules: CpuRules) -> Iterator[Branch]:
    processor = PROCESSORS[arch]

    def planned(part: Problem) -> Nest:
        return _nest(_narrowed(part), processor, rules)

    regroups = rules.short_runs and not rules.batch_invariant
    if regroups and (parts := easier_parts(problem)):
        plans = (plan_cpu(part, arch, rules) for part in parts)
        branches = [next(branch for branch in plan if surely(branch.when)) for plan in plans]
        steps = tuple(step for branch in branches for step in branch.steps)
        yield Branch(steps, True, branches[0].splits)
        return
    for scenario, splits in attempts(Scenario(problem), planned, rules):
        if not possibly(scenario.when):
            continue
        when, chunks = scenario.when, 1
        if splits:
            if not (shared := _shared_axis(planned(scenario.problem), rules)):
                continue
            cut, axis, wanted = shared
            nests = [_nest(part, processor, rules) for part in split(cut, [axis])]
            when, chunks = both(when, wanted), cut.axes[axis].extent
        else:
            nests = [planned(_deferred(scenario.problem))]
        finished = [_finished(nest, rules) for nest in nests]
        pairs = zip(nests, finished, strict=True)
        pays = (_has_halves(old) for old, new in pairs if new.block != old.block)
        steps = tuple(Step(nest.problem, nest.plan) for nest in finished)
        yield Branch(steps, both(when, *pays, *(nest.fits for nest in finished)), chunks)


def _deferred(problem: Problem) -> Problem:
    is_long = problem.axes[-1].reduced and typical(problem.count(problem.reduced)) >= _SKIPPING_ROW
    return defer_chosen_sums(problem) if is_long else problem


def _narrowed(problem: Problem) -> Problem:
    problem = copy_halves_as_bits(compare_halves_as_integers(guard_products(problem)))
    problem = narrow_indices(problem, f"int{8 * widest_type(problem)}")
    # Beside wider values, narrow terms would have to be packed.
    only_bytes = all(itemsize(access.buffer.dtype) == 1 for access in problem.full_accesses)
    return narrow_integer_sums(problem, "int16" if only_bytes else "int32", MOST_TREE_TERMS)


def _nest(problem: Problem, processor: Processor, rules: CpuRules) -> Nest:
    if rules.batch_invariant and len(problem.sweeps) > 1:
        rules = replace(rules, terms=8)  # or the tree would depend on what is stashed
    nest = best_layout(problem, processor, rules)
    nest = paired(nest.changed(skips=_skips(nest, rules)), processor)
    nest = nest.changed(tile=_tile(nest, rules))
    least_stash = nest.stashed_bytes * nest.cells_per_group * nest.cell_elements
    bounded = most(least_stash) <= rules.stash_bytes
    has_next_tile = typical(nest.tasks) > 1 and nest.group_axis is not None
    return nest.changed(
        stash=bounded and bool(typical(_stashes(nest, rules))),
        prefetch=rules.prefetch and len(problem.sweeps) > 1 and has_next_tile,
    )


def _skips(nest: Nest, rules: CpuRules) -> bool:
    sweeps = nest.problem.sweeps
    chooses = all(r.attr.choice for sweep in sweeps for r in sweep.reductions)
    alone = len(sweeps) == 1 and not (sweeps[0].stores or nest.block or nest.outer_reduced)
    return chooses and alone and typical(nest.packs_along_lanes) >= rules.skip_vectors


def _stashes(nest: Nest, rules: CpuRules) -> Flag:
    return both(bool(nest.reused), nest.stashed_bytes * nest.tile_elements <= rules.stash_bytes)


def _finished(nest: Nest, rules: CpuRules) -> Nest:
    problem, threads = nest.problem, _threads(nest, rules)
    traffic = typical(problem.traffic)
    if rules.batch_invariant:
        nest = Nest(round_products(problem), nest.plan)
    if len(problem.sweeps) == 1 and rules.batch_invariant:
        nest = nest.changed(streams=1 if nest.outer_reduced else _streams(nest.typical, rules))
    elif len(problem.sweeps) == 1 and traffic >= _PRIVATE_CACHES_BYTES:
        nest = nest.changed(streams=_streams(nest.typical, rules))
        halvings = 2 if traffic >= _LAST_CACHE_BYTES else 1
        for _ in range(halvings if rules.halves and nest.plan.streams < rules.streams else 0):
            if _can_halve(nest.typical):
                nest = Nest(halve_axis(nest.problem, problem.kept[0]), nest.changed(streams=1).plan)
    return nest.changed(threads=smallest(threads, nest.tasks))


def _threads(nest: Nest, rules: CpuRules) -> Any:
    usual = nest.typical
    elements = int(usual.problem.size * rules.instructions_per_thread / max(instructions(usual), 1))
    return largest(1, smallest(_MOST_THREADS, nest.problem.size // max(elements, 1)))


def _streams(nest: Nest, rules: CpuRules) -> int:
    problem = nest.problem
    axis = nest.outer_reduced[-1] if nest.outer_reduced else nest.plan.lane_axis
    in_any_order = all(r.attr.kind or r.attr.on_terms for r in problem.sweeps[0].reductions)
    if not (in_any_order and problem.axes[axis].reduced and problem.full_accesses):
        return 1
    access = problem.full_accesses[0]
    reach = problem.axes[axis].extent * access.address.strides[axis] * itemsize(access.buffer.dtype)
    streams = rules.streams * (2 if nest.plan.strategy == "columns" else 1)
    return int(power_of_two_below(min(streams, reach // rules.stream_bytes)))


def _can_halve(nest: Nest) -> bool:
    problem, plan = nest.problem, nest.plan
    if not problem.kept or nest.outer_reduced or plan.interleaved:
        return False
    first = problem.kept[0]
    even = first <= plan.lane_axis and not problem.counts_chunks(first)
    return even and surely(_has_halves(nest)) and problem.count(nest.block) <= MOST_BLOCK // 4


def _has_halves(nest: Nest) -> Flag:
    """Whether the rows that two halves may share are few among them."""
    return nest.problem.axes[nest.problem.kept[0]].extent >= 4 * max(nest.plan.group, 8)


def _tile(nest: Nest, rules: CpuRules) -> Any:
    problem, revisits = nest.problem, len(nest.problem.sweeps) > 1
    groups = largest(nest.groups, 1)
    if not revisits and not nest.outer_reduced:
        # A tile only spreads the cost of finding a task's coordinates.
        small = bool(nest.task_axes) and typical(nest.cells_per_group * nest.cell_elements) <= 256
        return within(ceil_div(groups, ceil_div(groups, 8)), 1, 8) if small else 1
    size = widest_type(problem)
    group_run = nest.cells_per_group * nest.cell_run * size
    totals = nest.cells_per_group * nest.width * nest.plan.lanes * 2 * size
    tile = rules.totals_bytes // totals
    if revisits:
        cached = rules.tile_bytes // (group_run * nest.outer_steps)
        # Runs far apart should be longer still, while the tile fits the second cache.
        longer = smallest(4 * rules.run_bytes // group_run, 16 * cached)
        tile = smallest(tile, largest(cached, longer, rules.run_bytes // group_run))
    tile = largest(tile, 1)
    tiles = ceil_div(groups, tile)
    # Tiles are shared out evenly only if there are many, or a power of two of them.
    others, wanted = problem.count(nest.task_axes), smallest(_threads(nest, rules), 8)
    splits_well = both(not revisits, problem.count(problem.reduced) >= 128)
    finest = largest(tiles, groups * group_run // (rules.run_bytes * choose(splits_well, 8, 1)))
    more = largest(tiles, power_of_two_below(smallest(finest, ceil_div(2 * wanted, others))))
    tiles = choose(both(tiles * others < 2 * wanted, wanted > 1), more, tiles)
    return within(ceil_div(groups, smallest(tiles, groups)), 1, most(tile))


def _chunks(nest: Nest, rules: CpuRules) -> Any:
    """How many threads should share a row."""
    problem, tasks = nest.problem, nest.tasks
    row, revisits = problem.count(problem.reduced), len(problem.sweeps) > 1
    if rules.batch_invariant:
        chunks = power_of_two_below(smallest(MOST_SPLITS, row // _INVARIANT_CHUNK))
        return choose(both(revisits, 4 * row <= rules.stash_bytes), 1, chunks)
    threads = smallest(MOST_SPLITS, _threads(nest, rules))
    if revisits:
        # Split sweeps wake the threads again, and redo what they could have stashed.
        enough = either(threads < 4, tasks >= choose(_stashes(nest, rules), 2, 16))
    else:
        enough = either(tasks >= smallest(threads, 16), both(tasks % 2 <= 0, threads < 16))
    # Each chunk leaves a partial result for every row, which must be small beside its input.
    affordable = largest(row // 256, smallest(row // 32, 4 // tasks))
    chunks = power_of_two_below(smallest(ceil_div(threads, tasks), affordable))
    return choose(negated(enough), chunks, 1)


def _shared_axis(nest: Nest, rules: CpuRules) -> tuple[Problem, int, Flag] | None:
    """The problem with a reduced axis cut in chunks for threads, and when that is wanted."""
    problem, chunks = nest.problem, _chunks(nest, rules)
    candidates = [axis for axis in problem.reduced if axis <= nest.plan.lane_axis]
    if not (candidates and possibly(wanted := chunks > 1)):
        return None
    chunks = within(chunks, 2, MOST_SPLITS, usual=2)  # so that the merge suits any number
    # Cutting an inner axis shortens the runs that are read, which costs more than fewer chunks.
    axis = axis_to_cut(nest.typical.problem, candidates, typical(chunks), enough=2 * MOST_SPLITS)
    extent = problem.axes[axis].extent
    least = nest.plan.lanes if axis == nest.plan.lane_axis else 1
    tree = least * nest.plan.terms
    unit = choose(extent >= 16 * chunks * tree, tree, least)  # whole trees, if chunks stay even
    chunk = largest(ceil_div(extent, chunks * unit), 1) * unit
    if not possibly(wanted := both(wanted, extent >= chunk + least)):
        return None
    return cut_axis(problem, axis, chunk, least), axis, wanted
