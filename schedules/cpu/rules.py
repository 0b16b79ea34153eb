"""The sizes behind the default CPU plans."""

from dataclasses import dataclass

from tbekit.descriptors.sizes import KIB

# A block is unrolled, so its size is paid for in build time.
MOST_BLOCK = 36
# Emitters keep to this, and so a tree of bytes fits in int16.
MOST_TREE_TERMS = 64
# Plans never depend on the number of threads, so that results do not. Rows are cut for this many.
MOST_SPLITS = 64


@dataclass(frozen=True)
class CpuRules:
    """Set by timing the benchmark's cases on Zen 3. A tuner varies them."""

    terms: int = 16  # in a tree along a row; half as many across rows, each of which is a stream
    totals_bytes: int = 32 * KIB  # running totals of a tile: a level 1 cache
    tile_bytes: int = 4 * KIB  # input of a tile that several sweeps read
    run_bytes: int = 512  # the shortest run of memory that such a tile reads at each stop
    stash_bytes: int = 1024 * KIB  # beyond this, computing again beats a trip to the last cache
    instructions_per_thread: int = 12000  # about 2 microseconds, which waking a thread takes
    prefetch: bool = True
    streams: int = 4  # read side by side; from main memory, one alone is a fifth slower
    stream_bytes: int = 8 * KIB  # the least in each
    halves: bool = True  # the same for short rows, by taking distant ones together
    skip_vectors: int = 1024  # in a row, for `skips`: no gain at 500, and a fifth at 6,000
    short_runs: bool = True  # rows made of many are taken in the steps of short_runs.py
    layout_rank: int = 0  # which lane layout to take, counted from the cheapest by estimate
    batch_invariant: bool = False  # the order of a row's terms must not depend on the kept axes
