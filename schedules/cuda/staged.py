"""Plans that pass short, misaligned runs through shared memory."""

from dataclasses import replace
from typing import Any

from tbekit.descriptors.sizes import (
    KIB,
    Flag,
    both,
    ceil_div,
    choose,
    is_fixed,
    largest,
    power_of_two_above,
    power_of_two_below,
    smallest,
    surely,
    typical,
)
from tbekit.schedules.cuda.cards import WARP
from tbekit.schedules.cuda.plan import CudaPlan, Launch
from tbekit.schedules.cuda.rules import Situation

# Below this, the detour takes longer than the narrow loads that it saves.
_LEAST_TRAFFIC = 3072 * KIB
_HELD_VECTORS = 8  # of each thread on a row of unknown length, which stays within a warp


def suits_staging(case: Situation) -> Flag:
    """Whether misaligned runs lie in slabs, each holding whole rows, one after another."""
    problem = case.problem
    if not problem.reduced or not problem.dense_accesses or case.rules.batch_invariant:
        return False
    kept_inside = [axis for axis in problem.kept if axis > problem.reduced[0]]
    in_slabs = kept_inside in ([], [len(problem.axes) - 1])
    misaligned = case.aligned_vector < case.full_vector
    short = surely(case.run_bytes <= longest_run(case))
    return both(in_slabs, misaligned, short, case.row > 0, problem.traffic >= _LEAST_TRAFFIC)


def slab_bytes(case: Situation) -> Any:
    """The shared memory that one slab takes."""
    columns = 1 if case.along_rows else case.run
    return case.row * columns * case.itemsize * len(case.problem.dense_accesses)


def longest_run(case: Situation) -> int:
    """The bytes of the longest run that is staged."""
    # A dynamic kernel's other ways to hold a row would leave most of their turns empty.
    holds = case.revisits and case.along_rows and not is_fixed(case.run)
    return case.rules.staged_run_bytes * (2 if holds and case.itemsize >= 4 else 1)


def staged_plan(case: Situation) -> tuple[CudaPlan, Flag]:
    """The plan, and when it applies."""
    rules, vector = case.rules, case.aligned_vector
    inner = 1 if case.along_rows else case.run // vector
    strategy = "rows" if case.along_rows else "columns"
    plan = CudaPlan(strategy, vector, inner_threads=inner, staged=True, adaptive=case.adaptive)
    applies = both(suits_staging(case), slab_bytes(case) <= 4 * rules.staged_bytes)
    if applies is False:
        return plan, False
    launch, fixed = Launch(case.problem, plan), is_fixed(slab_bytes(case))
    # With a fixed slab, the whole plan can be fixed. Without, fewer blocks fit a multiprocessor.
    blocks = typical(launch.blocks) if fixed else launch.blocks
    room = rules.staged_bytes * (2 if case.revisits and not fixed else 1)
    slabs = largest(
        1, smallest(room // slab_bytes(case), blocks // (2 * case.card.multiprocessors))
    )
    teams = largest(1, choose(slabs > 1, rules.block // 2, rules.block) // inner)
    held = case.revisits and case.along_rows and not fixed and len(case.problem.reduced) == 1
    if held:
        threads = power_of_two_above(ceil_div(launch.most_vectors, _HELD_VECTORS))
    else:
        threads = power_of_two_below(smallest(ceil_div(teams, slabs), launch.most_vectors))
    outer = smallest(slabs, largest(1, teams // threads))
    # The ends of a stretch take a thread for each element, so a block is at least a warp.
    in_warp = ceil_div(WARP, threads * inner)
    outer = largest(1, outer // in_warp) * in_warp
    plan = replace(plan, row_threads=threads, outer_threads=outer)
    if held:
        repeat = largest(1, slabs // outer)
        return replace(plan, held=True, unroll=_HELD_VECTORS, repeat=repeat), applies
    turns, unroll = ceil_div(launch.most_vectors, threads), rules.adaptive_unroll
    if is_fixed(turns):
        most = max(1, (rules.held if case.revisits else 64) // vector)
        unroll = ceil_div(turns, ceil_div(turns, most))
    repeat = largest(1, smallest(slabs // outer, 64 // (turns * vector), 16))
    return replace(plan, unroll=unroll, repeat=choose(threads > 1, 1, repeat)), applies
