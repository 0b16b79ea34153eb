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


def suits_staging(case: Situation) -> Flag:
    """Whether misaligned runs lie in slabs, each holding whole rows, one after another."""
    problem = case.problem
    if not problem.reduced or not problem.dense_accesses or case.rules.batch_invariant:
        return False
    kept_inside = [axis for axis in problem.kept if axis > problem.reduced[0]]
    in_slabs = kept_inside in ([], [len(problem.axes) - 1])
    misaligned = case.aligned_vector < case.full_vector
    short = surely(case.run_bytes <= case.rules.staged_run_bytes)
    return both(in_slabs, misaligned, short, case.row > 0, problem.traffic >= _LEAST_TRAFFIC)


def slab_bytes(case: Situation) -> Any:
    """The shared memory that one slab takes."""
    columns = 1 if case.along_rows else case.run
    return case.row * columns * case.itemsize * len(case.problem.dense_accesses)


def staged_plan(case: Situation) -> tuple[CudaPlan, Flag]:
    """The plan, and when it applies."""
    rules, vector = case.rules, case.aligned_vector
    inner = 1 if case.along_rows else case.run // vector
    strategy = "rows" if case.along_rows else "columns"
    plan = CudaPlan(strategy, vector, inner_threads=inner, staged=True, adaptive=case.adaptive)
    applies = both(suits_staging(case), slab_bytes(case) <= 4 * rules.staged_bytes)
    if applies is False:
        return plan, False
    launch = Launch(case.problem, plan)
    # With a fixed slab, the whole plan can be fixed.
    blocks = typical(launch.blocks) if is_fixed(slab_bytes(case)) else launch.blocks
    to_fill_card = blocks // (2 * case.card.multiprocessors)
    slabs = largest(1, smallest(rules.staged_bytes // slab_bytes(case), to_fill_card))
    teams = largest(1, choose(slabs > 1, rules.block // 2, rules.block) // inner)
    threads = power_of_two_below(smallest(ceil_div(teams, slabs), launch.most_vectors))
    outer = smallest(slabs, largest(1, teams // threads))
    # The ends of a stretch take a thread for each element, so a block is at least a warp.
    in_warp = ceil_div(WARP, threads * inner)
    outer = largest(1, outer // in_warp) * in_warp
    turns, unroll = ceil_div(launch.most_vectors, threads), rules.adaptive_unroll
    if is_fixed(turns):
        most = max(1, (rules.held if case.revisits else 64) // vector)
        unroll = ceil_div(turns, ceil_div(turns, most))
    repeat = choose(
        threads > 1, 1, largest(1, smallest(slabs // outer, 64 // (turns * vector), 16))
    )
    plan = replace(plan, row_threads=threads, outer_threads=outer, unroll=unroll, repeat=repeat)
    return plan, applies
