"""Picks the kernels for a problem: one, or several that meet in scratch memory."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tbekit.descriptors.sizes import (
    KIB,
    Flag,
    both,
    ceil_div,
    choose,
    divisor,
    either,
    largest,
    most,
    negated,
    possibly,
    smallest,
    surely,
    typical,
    within,
)
from tbekit.schedules.axes import cut_axis
from tbekit.schedules.cuda.cards import LOAD_BYTES, PORTABLE_CLUSTER, WARP, card_of
from tbekit.schedules.cuda.direct import (
    exceeds_blocks,
    held_plan,
    registers_for,
    streamed_plan,
    wanted_team,
)
from tbekit.schedules.cuda.plan import Launch
from tbekit.schedules.cuda.rules import REGISTERS, CudaRules, Situation
from tbekit.schedules.cuda.scenarios import Way, attempts
from tbekit.schedules.cuda.staged import slab_bytes, staged_plan, suits_staging
from tbekit.schedules.narrowing import narrow_indices, narrow_integer_sums
from tbekit.schedules.problem import Problem
from tbekit.schedules.program import Branch, Step
from tbekit.schedules.ranges.products import guard_products
from tbekit.schedules.splitting import axis_to_cut, split

MOST_TREE_TERMS = 1024
# A second kernel adds about 2 microseconds, which only this much traffic can win back.
_LEAST_SPLIT_TRAFFIC = 2048 * KIB
_INVARIANT_ROW, _INVARIANT_COLUMN, _MOST_INVARIANT_CHUNKS = 32 * KIB, 2 * KIB, KIB


def plan_cuda(problem: Problem, arch: str, rules: CudaRules) -> Iterator[Branch]:
    whole = Situation(_narrowed(problem), card_of(arch), rules)
    for scenario, way in attempts(whole):
        if not possibly(scenario.when):
            continue
        case = replace(whole, problem=scenario.problem)
        if way is Way.ANY_SIZE:
            portable = min(case.card.largest_cluster, PORTABLE_CLUSTER)
            case = replace(case, card=replace(case.card, largest_cluster=portable))
        if branch := _split(case) if way is Way.SPLIT else _single(case, way):
            fits = (Launch(step.problem, step.plan).fits for step in branch.steps)
            yield replace(branch, when=both(scenario.when, branch.when, *fits))


def _narrowed(problem: Problem) -> Problem:
    problem = narrow_indices(guard_products(problem), "int32")
    return narrow_integer_sums(problem, "int32", MOST_TREE_TERMS)


def _single(case: Situation, way: Way) -> Branch | None:
    planners = {Way.STAGED: staged_plan, Way.HELD: held_plan}
    plan, when = planners[way](case) if way in planners else (streamed_plan(case), True)
    if not possibly(when):
        return None
    launch = Launch(case.problem, plan)
    # Fewer rows must not lead to another plan, where the order of terms matters.
    must_fit = way is Way.ANY_SIZE or case.rules.batch_invariant
    wide = not surely(launch.is_countable) if must_fit else not possibly(launch.is_countable)
    launch = Launch(case.problem, replace(plan, wide=wide))
    registers = registers_for(case, plan.unroll, plan.vector, plan.packed)
    warps = ceil_div(launch.most_threads, WARP)
    at_once = min(REGISTERS // registers, case.card.threads) // (warps * WARP)
    plan = replace(launch.plan, blocks_at_once=max(1, min(at_once, 16)))
    is_refusable = most(plan.cluster) > PORTABLE_CLUSTER
    return Branch((Step(case.problem, plan, is_refusable),), when)


def _part(case: Situation) -> Step:
    """A step of a split, by the first way that is sure to apply."""
    branches = (_single(case, way) for way in (Way.STAGED, Way.HELD, Way.STREAMED))
    steps = (branch.steps[0] for branch in branches if branch and surely(branch.when))
    # A chunk that one block cannot hold is quicker read again from the cache.
    return next(step for step in steps if not step.plan.held or step.plan.cluster == 1)


def _split(case: Situation) -> Branch | None:
    """A first kernel keeps some reduced axes, and a second one merges along them."""
    if not case.problem.reduced:
        return None
    problem, shared, when = _aligned(case)
    first = replace(case, problem=next(split(problem, shared))) if shared else case
    chunks = _chunks(first, already_split=bool(shared))
    candidates = [axis for axis in problem.reduced if axis not in shared]
    axis = axis_to_cut(problem.resized(typical), candidates, typical(within(chunks, 1, 2**20, 8)))
    extent = problem.axes[axis].extent
    unit = 4 * LOAD_BYTES if axis == len(problem.axes) - 1 else 1
    chunk = largest(1, ceil_div(extent, chunks * unit)) * unit
    if possibly(cuts := extent >= chunk + unit):
        # With `shared` axes the split pays even if there is a single chunk.
        when = both(when, extent >= unit if shared else cuts)
        problem = cut_axis(problem, axis, chunk, unit)
        shared = [axis, *(s + (s > axis) for s in shared)]
    if not shared:
        return None
    steps = tuple(_part(replace(case, problem=part)) for part in split(problem, shared))
    return Branch(steps, when, problem.count(shared))


def _aligned(case: Situation) -> tuple[Problem, list[int], Flag]:
    """Turn short or odd runs into long, aligned ones, by keeping a reduced axis for later."""
    problem, inner, rules = case.problem, case.problem.reduced[-1], case.rules
    pays = problem.traffic >= _LEAST_SPLIT_TRAFFIC
    if case.revisits or rules.batch_invariant or not possibly(pays):
        return problem, [], True
    short = surely(case.run_bytes < 128)
    if case.along_rows:  # short runs far apart are better read as columns
        many = surely(problem.count(problem.reduced[:-1]) >= rules.period_rows)
        scattered = short and many and problem.kept[-1:] == (inner - 1,)
        return (problem, [inner], pays) if scattered else (problem, [], True)
    period = case.full_vector // case.aligned_vector
    narrow = case.aligned_vector * case.itemsize < 4 or (period > 1 and short)
    divides = inner == len(problem.axes) - 2 and divisor(problem.axes[inner].extent) % period == 0
    if narrow and divides and surely(case.row >= rules.period_rows * period):
        return cut_axis(problem, inner, period), [inner + 1], pays
    return problem, [], True


def _chunks(case: Situation, already_split: bool) -> Any:
    """How many blocks should share a row through scratch memory."""
    if case.rules.batch_invariant:
        chunk = _INVARIANT_ROW if case.along_rows else _INVARIANT_COLUMN
        return largest(1, smallest(case.row // chunk, _MOST_INVARIANT_CHUNKS))
    plan = streamed_plan(case)
    if case.revisits and Launch(case.problem, plan).holds:
        return 1
    bytewise = case.aligned_vector * case.itemsize < 4 and surely(case.run_bytes <= 128)
    if bytewise and not case.revisits and case.problem.is_fixed and suits_staging(case):
        return ceil_div(slab_bytes(case), 3 * case.rules.staged_bytes)
    team = wanted_team(case, plan)
    # A second kernel costs about as much as a block's reading this much more.
    brief = negated(exceeds_blocks(case, plan, 16 * plan.cluster))
    needless = both(not already_split, either(team < 2 * plan.team, brief))
    return choose(
        needless, 1, largest(1, team // largest(1, case.rules.block // plan.inner_threads))
    )
