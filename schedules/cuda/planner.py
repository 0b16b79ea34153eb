"""Picks the kernels for a problem: one, or several that meet in scratch memory."""

from collections.abc import Iterator
from dataclasses import replace

from tbekit.descriptors.sizes import KIB, ceil_div
from tbekit.schedules.axes import cut_axis
from tbekit.schedules.cuda.cards import LOAD_BYTES, WARP, card_of
from tbekit.schedules.cuda.direct import block_load, direct_plan, registers_for, wanted_team
from tbekit.schedules.cuda.plan import CudaPlan, Launch
from tbekit.schedules.cuda.rules import REGISTERS, CudaRules, Situation
from tbekit.schedules.cuda.staged import slab_bytes, staged_plan, suits_staging
from tbekit.schedules.narrowing import narrow_indices, narrow_integer_sums
from tbekit.schedules.problem import Problem
from tbekit.schedules.products import scale_products
from tbekit.schedules.program import Branch, Step
from tbekit.schedules.splitting import axis_to_cut, split

MOST_TREE_TERMS = 1024
# A second kernel adds about 2 microseconds, which only this much traffic can win back.
_LEAST_SPLIT_TRAFFIC = 2048 * KIB


def plan_cuda(problem: Problem, arch: str, rules: CudaRules) -> Iterator[Branch]:
    problem = narrow_integer_sums(
        narrow_indices(scale_products(problem), "int32"), "int32", MOST_TREE_TERMS
    )
    case = Situation(problem, card_of(arch), rules)
    problem, shared = _shared_axes(case)
    parts = split(problem, shared) if shared else [problem]
    steps = tuple(Step(part, _plan(replace(case, problem=part))) for part in parts)
    yield Branch(steps, splits=problem.count(shared))


def _plan(case: Situation) -> CudaPlan:
    plan = staged_plan(case) or direct_plan(case)
    registers = registers_for(case, plan.unroll, plan.vector, plan.packed)
    at_once = min(REGISTERS // registers, case.card.threads) // (
        ceil_div(plan.threads, WARP) * WARP
    )
    return replace(plan, blocks_at_once=max(1, min(at_once, 16)))


def _shared_axes(case: Situation) -> tuple[Problem, list[int]]:
    """The problem, with the reduced axes that a first kernel keeps and a second one merges."""
    if not case.problem.reduced or staged_plan(case):
        return case.problem, []
    problem, shared = _aligned(case)
    first = replace(case, problem=next(split(problem, shared))) if shared else case
    chunks = _chunks(first, already_split=bool(shared))
    axis = axis_to_cut(problem, [axis for axis in problem.reduced if axis not in shared], chunks)
    extent = problem.axes[axis].extent
    unit = 4 * LOAD_BYTES if axis == len(problem.axes) - 1 else 1
    chunk = ceil_div(extent, chunks * unit) * unit
    if extent < chunk + unit:
        return problem, shared
    return cut_axis(problem, axis, chunk, unit), [axis, *(s + (s > axis) for s in shared)]


def _aligned(case: Situation) -> tuple[Problem, list[int]]:
    """Turn short or odd runs into long, aligned ones, by keeping a reduced axis for later."""
    problem, inner, rules = case.problem, case.problem.reduced[-1], case.rules
    if case.revisits or problem.traffic < _LEAST_SPLIT_TRAFFIC:
        return problem, []
    if case.along_rows:  # short runs far apart are better read as columns
        scattered = case.run_bytes < 128 and case.row >= rules.period_rows * case.run
        return problem, [inner] if scattered and problem.kept[-1:] == (inner - 1,) else []
    period = case.full_vector // case.aligned_vector
    narrow = case.aligned_vector * case.itemsize < 4 or (period > 1 and case.run_bytes < 128)
    divides = inner == len(problem.axes) - 2 and problem.axes[inner].extent % period == 0
    if narrow and divides and case.row >= rules.period_rows * period:
        return cut_axis(problem, inner, period), [inner + 1]
    return problem, []


def _chunks(case: Situation, already_split: bool) -> int:
    """How many blocks should share a row through scratch memory."""
    plan = direct_plan(case)
    launch = Launch(case.problem, plan)
    if launch.batches == 1 and case.revisits:
        return 1
    bytewise = case.aligned_vector * case.itemsize < 4 and case.run_bytes <= 128
    if bytewise and not case.revisits and suits_staging(case):
        return ceil_div(slab_bytes(case), 3 * case.rules.staged_bytes)
    team = wanted_team(case, plan)
    # A second kernel costs about as much as a block's reading this much more.
    brief = block_load(case, plan) <= 4 * case.rules.block_bytes * plan.cluster
    if not already_split and (team < 2 * plan.team or brief):
        return 1
    return max(1, team // max(1, case.rules.block // plan.inner_threads))
