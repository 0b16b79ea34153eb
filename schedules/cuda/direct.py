"""Plans in which threads load their elements straight from device memory."""

import math
from dataclasses import replace

from tbekit.descriptors.sizes import ceil_div, power_of_two_above, power_of_two_below
from tbekit.schedules.cuda.cards import WARP
from tbekit.schedules.cuda.plan import CudaPlan, Launch, lead_access
from tbekit.schedules.cuda.rules import MOST_THREADS, REGISTERS, Situation

_SECTOR_BYTES = 32
_SECTOR_PAIR_BYTES = 64  # what device memory delivers at once
_LINE_BYTES = 128
_SHORT_COLUMN = 64
_LONG_ROW = 4096  # elements from which registers limit the loads in flight


def direct_plan(case: Situation) -> CudaPlan:
    plan = _rows(case) if case.along_rows else _columns(case)
    plan = (_holding(case, plan) if case.revisits else None) or _streaming(case, plan)
    return _filled(case, plan)


def wanted_team(case: Situation, plan: CudaPlan) -> int:
    """Threads for each row that fill the card, as long as each has enough loads."""
    launch = Launch(case.problem, plan)
    # Combining a thread's totals costs about as much as loading two vectors for each.
    loads = case.loads(case.rules.loads * max(1, plan.width // 2)) * _narrowness(case, plan)
    return max(1, min(case.wanted_threads // launch.positions, launch.most_vectors // loads))


def _narrowness(case: Situation, plan: CudaPlan) -> int:
    """How many times more loads it takes to have as many bytes in flight."""
    return max(1, 8 // (plan.vector * case.itemsize))


def _rows(case: Situation) -> CudaPlan:
    """The vector, and the fewest threads on a row that read it without waste."""
    long_runs = min(case.problem.axes[-1].extents) >= 4 * case.full_vector
    peel = (
        case.aligned_vector < case.full_vector
        and long_runs
        and not lead_access(case.problem).guards
    )
    vector = case.full_vector if peel else case.aligned_vector
    writes = any(sweep.stores for sweep in case.problem.sweeps)
    # Short pieces of a misaligned row would each write parts of sectors.
    piece = _LINE_BYTES if writes and case.run_bytes % _SECTOR_PAIR_BYTES else _SECTOR_PAIR_BYTES
    together = min(case.run // vector, piece // (vector * case.itemsize))
    least = power_of_two_below(max(together, vector // 2 * peel))
    return CudaPlan("rows", vector, row_threads=least, peel=peel)


def _columns(case: Situation) -> CudaPlan:
    vector = case.aligned_vector
    if case.revisits:  # a narrower vector may let one thread hold short columns whole
        options = (v for v in (vector, vector // 2, vector // 4) if v * case.itemsize >= 4)
        # If not, it at least spreads each column's own work over more of a thread's elements.
        shared = min(vector, 4) if case.row <= _SHORT_COLUMN else vector
        vector = next((v for v in options if _fits_one_thread(case, v)), shared)
    while vector > 1 and case.problem.size // vector < case.wanted_threads:
        vector //= 2  # in a small problem, idle threads can take over some of the columns
    across = case.run // vector
    inner = min(2 * WARP, case.rules.run_bytes // (vector * case.itemsize))
    # More blocks on shorter runs are cheaper than blocks that share rows.
    shortest = (
        _SECTOR_BYTES
        if case.problem.traffic < case.rules.narrow_traffic
        else case.rules.least_run_bytes
    )
    while (
        case.rows // (vector * inner) < case.card.multiprocessors * 3 // 4
        and inner * vector * case.itemsize > shortest
    ):
        inner //= 2
    if across >= 2 * inner:
        return CudaPlan("columns", vector, inner_threads=inner)
    # Under a narrow row, memory runs on into the next one, and so do the threads.
    least = power_of_two_below(min(_LINE_BYTES // case.run_bytes, case.row // 4))
    return CudaPlan("columns", vector, row_threads=least, inner_threads=across)


def _words(case: Situation, vector: int, packed: bool) -> int:
    """The registers that hold one vector between sweeps."""
    return vector * (case.itemsize if packed else max(4, case.itemsize)) * case.carried(packed) // 4


def registers_for(case: Situation, vectors: int, vector: int, packed: bool) -> int:
    """The registers to allow a thread that takes this many vectors at once."""
    many = vectors * _words(case, vector, packed) > 48 or case.itemsize == 8
    return 128 if case.revisits and many else 64


def _fits_one_thread(case: Situation, vector: int) -> bool:
    return case.row * _words(case, vector, packed=False) <= 1.5 * case.rules.held


def _holding(case: Situation, plan: CudaPlan) -> CudaPlan | None:
    """A plan whose threads keep a row in registers, if a cluster has enough of them."""
    rules, vectors, inner = case.rules, Launch(case.problem, plan).most_vectors, plan.inner_threads
    long = case.row * plan.width * case.carried(packed=False)
    packs = case.itemsize <= 2 and plan.vector * case.itemsize >= 4 and long > _LONG_ROW
    # The longest rows get twice the registers, and so half the threads.
    words = rules.held * (2 if packs and long >= 4 * _LONG_ROW else 1)
    held = max(1, words // _words(case, plan.vector, packs))
    if not case.along_rows and _fits_one_thread(case, plan.vector):
        held = vectors
    needed = ceil_div(vectors, held)
    while (
        needed * inner > rules.held_block
        and inner * plan.vector * case.itemsize > _SECTOR_PAIR_BYTES
    ):
        inner = power_of_two_below(inner - 1)
    block = max(1, rules.held_block // inner)
    # Some cards group only eight multiprocessors, so a larger cluster needs two blocks on each.
    doubles_up = registers_for(case, held, plan.vector, packs) * block * inner * 2 <= REGISTERS
    most = case.card.largest_cluster if doubles_up else min(case.card.largest_cluster, 8)
    if needed > block * most:
        return None
    plan = replace(plan, inner_threads=inner)
    team = max(plan.row_threads, needed, wanted_team(case, plan))
    cluster = min(power_of_two_above(ceil_div(team, block)), _useful_blocks(case, plan), most)
    cluster = max(cluster, power_of_two_above(ceil_div(needed, block)))
    threads = _whole_warps(max(ceil_div(needed, cluster), min(block, team // cluster)), inner)
    turns = ceil_div(vectors, threads * cluster)
    packed = packs and turns * _words(case, plan.vector, packed=False) > rules.held
    return replace(plan, row_threads=threads, cluster=cluster, unroll=turns, packed=packed)


def _streaming(case: Situation, plan: CudaPlan) -> CudaPlan:
    rules, vectors, inner = case.rules, Launch(case.problem, plan).most_vectors, plan.inner_threads
    team = max(plan.row_threads, wanted_team(case, plan))
    if case.along_rows or case.revisits:  # short stints even out the end of the grid
        team = max(team, min(rules.block // inner, ceil_div(vectors, 2 * rules.loads)))
    block = max(1, rules.block // inner)
    most = min(rules.cluster, _useful_blocks(case, plan))
    # Clusters pack less tightly than blocks, so they take half of the card's threads.
    room = case.wanted_threads // (2 * block * Launch(case.problem, plan).positions)
    spread = Launch(case.problem, plan).positions // inner >= case.card.multiprocessors * 3 // 4
    cluster = min(power_of_two_below(min(team // block, max(room, 4))), most)
    if spread or cluster < 4:
        cluster = 1
    largest = max(1, (MOST_THREADS if cluster == 1 else rules.block) // inner)
    threads = min(team // cluster, largest)
    if threads * inner > WARP and vectors > 2 * rules.unroll * threads:  # fill the card evenly
        threads = max(1, power_of_two_below((threads + 1) * inner) // inner)
    threads = min(_whole_warps(threads, inner), largest)
    turns = ceil_div(vectors, threads * cluster)
    unroll = min(rules.unroll * _narrowness(case, plan), rules.batch // plan.vector, 32)
    unroll = ceil_div(turns, ceil_div(turns, unroll))
    return replace(plan, row_threads=threads, cluster=cluster, unroll=unroll)


def block_load(case: Situation, plan: CudaPlan) -> float:
    """The bytes in the rows of one block's inner threads, weighted by the work on them."""
    return case.row * plan.inner_threads * plan.width * case.itemsize * case.weight


def _useful_blocks(case: Situation, plan: CudaPlan) -> int:
    """The most blocks on a row. Meeting takes the same time for few or many."""
    meetings = sum(len(sweep.reductions) for sweep in case.problem.sweeps)
    worthwhile = block_load(case, plan) > (1 + 2 * meetings) * case.rules.block_bytes
    return case.card.largest_cluster if worthwhile else 1


def _whole_warps(threads: int, inner: int) -> int:
    """At least `threads` on a row, such that a row's team fills a share of a warp or whole ones."""
    if WARP % inner:
        return threads
    if threads * inner <= WARP:
        return power_of_two_above(threads)
    return ceil_div(threads * inner, WARP) * WARP // inner


def _filled(case: Situation, plan: CudaPlan) -> CudaPlan:
    """Add rows to a block until it has enough threads, and its threads enough loads."""
    if plan.cluster > 1:
        return plan
    launch, block = Launch(case.problem, plan), case.rules.block
    outer = min(block // plan.threads, ceil_div(launch.blocks, case.card.multiprocessors))
    step = WARP // math.gcd(plan.threads, WARP)
    if step * plan.threads <= block:
        outer = max(step, outer // step * step)
    plan = replace(plan, outer_threads=max(1, outer))
    if launch.batches > 1 or (
        plan.row_threads > 1 and WARP % (plan.row_threads * plan.inner_threads)
    ):
        return plan
    repeat = min(
        case.rules.loads * _narrowness(case, plan) // plan.unroll,
        32 // plan.vector,
        launch.positions * plan.row_threads // case.wanted_threads,
    )
    return replace(plan, repeat=max(1, repeat))
