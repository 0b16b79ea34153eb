"""Plans in which threads load their elements straight from device memory."""

import math
from dataclasses import replace
from typing import Any

from tbekit.descriptors.sizes import (
    Flag,
    both,
    ceil_div,
    choose,
    either,
    is_fixed,
    largest,
    power_of_two_above,
    power_of_two_below,
    round_up,
    smallest,
    surely,
    typical,
    within,
)
from tbekit.schedules.cuda.cards import PORTABLE_CLUSTER, WARP
from tbekit.schedules.cuda.plan import MOST_THREADS, CudaPlan, Launch, lead_access
from tbekit.schedules.cuda.rules import REGISTERS, Situation

_SECTOR_BYTES = 32
_SECTOR_PAIR_BYTES = 64  # what device memory delivers at once
_LINE_BYTES = 128
_SHORT_COLUMN = 64
SHORT_ROW = 256
LONG_ROW = 4096  # elements from which registers limit the loads in flight


def held_plan(case: Situation) -> tuple[CudaPlan, Flag]:
    """A plan whose threads keep a row in registers, and when a cluster has enough of them."""
    if not case.revisits:
        return _layout(case), False
    if case.invariant_columns:
        return _filled(case, replace(_invariant_columns(case), held=True)), True
    plan, enough = _holding(case, _layout(case))
    # The odd ends of runs are held too, so their number must be known.
    countable = not plan.peel or is_fixed(case.problem.count(case.problem.reduced[:-1]))
    return _filled(case, plan), both(enough, countable)


def streamed_plan(case: Situation) -> CudaPlan:
    if case.invariant_columns:
        return _filled(case, _invariant_columns(case))
    return _filled(case, _streaming(case, _layout(case)))


def wanted_team(case: Situation, plan: CudaPlan) -> Any:
    """Threads for each row that fill the card, as long as each has enough loads."""
    launch = Launch(case.problem, plan)
    # Combining a thread's totals costs about as much as loading two vectors for each.
    loads = case.loads(case.rules.loads * max(1, plan.width // 2)) * _narrowness(case, plan)
    team = smallest(case.wanted_threads // launch.positions, launch.most_vectors // loads)
    return 1 if case.rules.batch_invariant else largest(1, team)


def _narrowness(case: Situation, plan: CudaPlan) -> int:
    """How many times more loads it takes to have as many bytes in flight."""
    return max(1, 8 // (plan.vector * case.itemsize))


def _layout(case: Situation) -> CudaPlan:
    plan = _rows(case) if case.along_rows else _columns(case)
    return replace(plan, adaptive=case.adaptive)


def _rows(case: Situation) -> CudaPlan:
    """The vector, and the fewest threads on a row that read it without waste."""
    peel = (
        case.aligned_vector < case.full_vector
        and surely(case.problem.axes[-1].shortest >= 4 * case.full_vector)
        and not lead_access(case.problem).guards
        and not case.rules.batch_invariant  # where a row starts would decide its vectors
    )
    vector = case.full_vector if peel else case.aligned_vector
    writes = any(sweep.stores for sweep in case.problem.sweeps)
    # Short pieces of a misaligned row would each write parts of sectors.
    ragged = both(writes, case.run_bytes % _SECTOR_PAIR_BYTES > 0)
    piece = choose(ragged, _LINE_BYTES, _SECTOR_PAIR_BYTES)
    together = smallest(case.run // vector, piece // (vector * case.itemsize))
    least = power_of_two_below(largest(together, vector // 2 * peel))
    return CudaPlan("rows", vector, row_threads=least, peel=peel)


def _columns(case: Situation) -> CudaPlan:
    vector, rules = case.aligned_vector, case.rules
    if not case.problem.reduced:
        # Where stores are narrow, neighbouring threads should write neighbouring elements.
        vector = min(vector, max(case.stored_vector, 2 // case.itemsize))
    if case.revisits:  # a narrower vector may let one thread hold short columns whole
        options = (v for v in (vector, vector // 2, vector // 4) if v * case.itemsize >= 4)
        # If not, it at least spreads each column's own work over more of a thread's elements.
        shared = min(vector, 4) if typical(case.row) <= _SHORT_COLUMN else vector
        vector = next((v for v in options if _fits_one_thread(case, v)), shared)
    while vector > 1 and typical(case.problem.size) // vector < case.wanted_threads:
        vector //= 2  # in a small problem, idle threads can take over some of the columns
    across, nbytes = largest(1, case.run // vector), vector * case.itemsize
    # More blocks on shorter runs are cheaper than blocks that share rows.
    small = case.problem.traffic < rules.narrow_traffic
    shortest = choose(small, _SECTOR_BYTES, rules.least_run_bytes) // nbytes
    spreading = power_of_two_below(case.rows // (vector * case.most_multiprocessors))
    inner = smallest(2 * WARP, rules.run_bytes // nbytes, largest(spreading, shortest))
    # Under a narrow row, memory runs on into the next one, and so do the threads.
    least = power_of_two_below(smallest(_LINE_BYTES // case.run_bytes, case.row // 4))
    wide = across >= 2 * inner
    inner = within(choose(wide, inner, across), 1, 4 * WARP)
    return CudaPlan("columns", vector, row_threads=choose(wide, 1, least), inner_threads=inner)


def _invariant_columns(case: Situation) -> CudaPlan:
    """How a column is dealt to threads follows from its length alone."""
    vector, unroll = case.aligned_vector, 8 if case.itemsize >= 4 else 4
    threads = smallest(WARP, power_of_two_above(ceil_div(case.row, unroll)))
    inner = smallest(largest(1, case.run // vector), _LINE_BYTES // (vector * case.itemsize), 16)
    return CudaPlan("columns", vector, threads, inner, unroll=unroll, adaptive=True)


def _words(case: Situation, vector: int, packed: bool) -> int:
    """The registers that hold one vector between sweeps."""
    return vector * (case.itemsize if packed else max(4, case.itemsize)) * case.carried(packed) // 4


def registers_for(case: Situation, vectors: int, vector: int, packed: bool) -> int:
    """The registers to allow a thread that takes this many vectors at once."""
    many = vectors * _words(case, vector, packed) > 48 or case.itemsize == 8
    return 128 if case.revisits and many else 64


def _fits_one_thread(case: Situation, vector: int) -> bool:
    fits = surely(case.row * _words(case, vector, packed=False) <= case.rules.held * 3 // 2)
    return fits and is_fixed(case.row)


def _holding(case: Situation, plan: CudaPlan) -> tuple[CudaPlan, Flag]:
    rules, vectors, inner = case.rules, Launch(case.problem, plan).most_vectors, plan.inner_threads
    long = typical(case.row) * plan.width * case.carried(packed=False)
    packs = case.itemsize <= 2 and plan.vector * case.itemsize >= 4 and long > LONG_ROW
    # The longest rows get twice the registers, and so half the threads, unless some would idle.
    fills = case.adaptive or case.problem.size >= case.wanted_threads * rules.held
    beyond = long * case.itemsize // 4 > rules.held * rules.held_block * case.largest_cluster
    words = rules.held * (2 if packs and long >= 4 * LONG_ROW and (fills or beyond) else 1)
    if words > rules.held and not is_fixed(vectors):
        words -= words // 8  # which leaves registers for the tests on each turn
    held = max(1, words // _words(case, plan.vector, packs))
    if not is_fixed(vectors) and surely(case.row <= SHORT_ROW):  # or most turns would be empty
        held = min(held, 4 if case.along_rows else 8)
    if not case.along_rows and _fits_one_thread(case, plan.vector):
        held = vectors
    needed = ceil_div(vectors, held)
    for _ in range(WARP.bit_length()):
        narrowable = inner * plan.vector * case.itemsize > _SECTOR_PAIR_BYTES
        crowded = both(narrowable, needed * inner > rules.held_block)
        inner = choose(crowded, power_of_two_below(inner - 1), inner)
    block = largest(1, rules.held_block // inner)
    # Some cards group only eight multiprocessors, so a larger cluster needs two blocks on each.
    doubles_up = registers_for(case, held, plan.vector, packs) * block * inner * 2 <= REGISTERS
    most = choose(doubles_up, case.largest_cluster, min(case.largest_cluster, PORTABLE_CLUSTER))
    plan = replace(plan, inner_threads=inner)
    # More threads help only where each one's turns can shrink with them.
    team = largest(plan.row_threads, needed, 1 if case.adaptive else wanted_team(case, plan))
    cluster = smallest(power_of_two_above(ceil_div(team, block)), _useful_blocks(case, plan), most)
    cluster = smallest(largest(cluster, power_of_two_above(ceil_div(needed, block))), most)
    threads = largest(ceil_div(needed, cluster), smallest(block, team // cluster))
    threads = _whole_warps(threads, inner)
    turns = ceil_div(vectors, threads * cluster) if is_fixed(vectors, threads, cluster) else held
    packed = packs and turns * _words(case, plan.vector, packed=False) > rules.held
    plan = replace(plan, row_threads=threads, cluster=cluster, unroll=turns, packed=packed)
    return replace(plan, held=True), needed <= block * most


def _streaming(case: Situation, plan: CudaPlan) -> CudaPlan:
    rules, launch, inner = case.rules, Launch(case.problem, plan), plan.inner_threads
    vectors, block = launch.most_vectors, largest(1, rules.block // inner)
    team = largest(plan.row_threads, wanted_team(case, plan))
    if case.along_rows or case.revisits:  # short stints even out the end of the grid
        team = largest(team, smallest(block, ceil_div(vectors, 2 * rules.loads)))
    most = smallest(rules.cluster, _useful_blocks(case, plan))
    # Clusters pack less tightly than blocks, so they take half of the card's threads.
    room = case.wanted_threads // (2 * block * launch.positions)
    spread = launch.positions // inner >= case.most_multiprocessors
    cluster = smallest(power_of_two_below(smallest(team // block, largest(room, 4))), most)
    cluster = choose(either(spread, cluster < 4), 1, cluster)
    limit = largest(1, choose(cluster > 1, rules.block, MOST_THREADS) // inner)
    threads = smallest(team // cluster, limit)
    long = both(threads * inner > WARP, vectors > 2 * rules.unroll * threads)
    even = largest(1, power_of_two_below((threads + 1) * inner) // inner)  # fills the card evenly
    threads = smallest(_whole_warps(choose(long, even, threads), inner), limit)
    turns = ceil_div(vectors, threads * cluster)
    loads = rules.unroll if is_fixed(turns) else rules.adaptive_unroll
    unroll = min(
        loads * _narrowness(case, plan), rules.batch // plan.vector, 16 if case.revisits else 32
    )
    unroll = ceil_div(turns, ceil_div(turns, unroll)) if is_fixed(turns) else unroll
    return replace(plan, row_threads=threads, cluster=cluster, unroll=unroll)


def exceeds_blocks(case: Situation, plan: CudaPlan, blocks: Any) -> Flag:
    """Whether the rows of a block's inner threads are more work than this many usual blocks."""
    usual = int(case.rules.block_bytes / (plan.width * case.itemsize * case.weight))
    return case.row * plan.inner_threads > blocks * usual


def _useful_blocks(case: Situation, plan: CudaPlan) -> Any:
    """The most blocks on a row. Meeting takes the same time for few or many."""
    meetings = sum(len(sweep.reductions) for sweep in case.problem.sweeps)
    return choose(exceeds_blocks(case, plan, 1 + 2 * meetings), case.largest_cluster, 1)


def _whole_warps(threads: Any, inner: Any) -> Any:
    """At least `threads` on a row, such that a row's team fills a share of a warp or whole ones."""
    whole = round_up(threads * inner, WARP) // inner
    rounded = choose(threads * inner <= WARP, power_of_two_above(threads), whole)
    return largest(1, choose(WARP % inner > 0, threads, rounded))


def _filled(case: Situation, plan: CudaPlan) -> CudaPlan:
    """Add rows to a block until it has enough threads, and its threads enough loads."""
    launch, block, threads = Launch(case.problem, plan), case.rules.block, plan.threads
    outer = smallest(block // threads, ceil_div(launch.blocks, case.card.multiprocessors))
    step = WARP // math.gcd(threads, WARP) if is_fixed(threads) else largest(1, WARP // threads)
    outer = choose(step * threads <= block, largest(step, outer // step * step), outer)
    plan = replace(plan, outer_threads=choose(plan.cluster > 1, 1, largest(1, outer)))
    in_warp = either(plan.row_threads <= 1, WARP % (plan.row_threads * plan.inner_threads) <= 0)
    if not (launch.holds and plan.cluster == 1 and surely(in_warp)):
        return plan
    repeat = min(
        case.rules.loads * _narrowness(case, plan) // plan.unroll,
        32 // plan.vector,
        typical(launch.positions * plan.row_threads) // case.wanted_threads,
    )
    return replace(plan, repeat=max(1, repeat))
