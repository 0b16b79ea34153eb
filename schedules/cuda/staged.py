"""Plans that pass short, misaligned runs through shared memory."""

from dataclasses import replace

from tbekit.descriptors.sizes import KIB, ceil_div, power_of_two_below
from tbekit.schedules.cuda.cards import WARP
from tbekit.schedules.cuda.plan import CudaPlan, Launch
from tbekit.schedules.cuda.rules import Situation

# Below this, the detour takes longer than the narrow loads that it saves.
_LEAST_TRAFFIC = 3072 * KIB


def suits_staging(case: Situation) -> bool:
    """Whether misaligned runs lie in slabs, each holding whole rows, one after another."""
    problem = case.problem
    if not problem.reduced or not problem.dense_accesses or problem.traffic < _LEAST_TRAFFIC:
        return False
    kept_inside = [axis for axis in problem.kept if axis > problem.reduced[0]]
    in_slabs = kept_inside in ([], [len(problem.axes) - 1])
    misaligned = case.aligned_vector < case.full_vector
    return in_slabs and misaligned and case.run_bytes <= case.rules.staged_run_bytes


def slab_bytes(case: Situation) -> int:
    """The shared memory that one slab takes."""
    columns = 1 if case.along_rows else case.run
    return case.row * columns * case.itemsize * len(case.problem.dense_accesses)


def staged_plan(case: Situation) -> CudaPlan | None:
    rules, vector = case.rules, case.aligned_vector
    if not suits_staging(case) or slab_bytes(case) > 4 * rules.staged_bytes:
        return None
    inner = 1 if case.along_rows else case.run // vector
    plan = CudaPlan(
        "rows" if case.along_rows else "columns", vector, inner_threads=inner, staged=True
    )
    launch = Launch(case.problem, plan)
    to_fill_card = launch.blocks // (2 * case.card.multiprocessors)
    slabs = max(1, min(rules.staged_bytes // slab_bytes(case), to_fill_card))
    teams = max(1, (rules.block // 2 if slabs > 1 else rules.block) // inner)
    threads = min(
        power_of_two_below(ceil_div(teams, slabs)), power_of_two_below(launch.most_vectors)
    )
    outer = min(slabs, max(1, teams // threads))
    # The ends of a stretch take a thread for each element, so a block is at least a warp.
    in_warp = ceil_div(WARP, threads * inner)
    outer = max(1, outer // in_warp) * in_warp
    turns = ceil_div(launch.most_vectors, threads)
    unroll = ceil_div(
        turns, ceil_div(turns, max(1, (rules.held if case.revisits else 64) // vector))
    )
    repeat = max(1, min(slabs // outer, 64 // (turns * vector), 16)) if threads == 1 else 1
    return replace(plan, row_threads=threads, outer_threads=outer, unroll=unroll, repeat=repeat)
