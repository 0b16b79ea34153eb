"""Memory for NumPy results: aligned if they are large, and used again if they are very large."""

import ctypes
import mmap
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from tbekit.descriptors.layouts import Shape

# NumPy aligns to 16 bytes, so vector stores straddle cache lines. Aligning costs about 1.5 us.
_ALIGN_FROM_BYTES, _CACHE_LINE = 256 * 2**10, 64
# From here malloc maps fresh pages each time, and clearing them takes longer than most kernels.
REUSE_FROM_BYTES, _MOST_SPARE_BYTES = 32 * 2**20, 512 * 2**20

_MADV_FREE = 8  # some builds of Python leave it out of mmap
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_spare: deque[np.ndarray] = deque(maxlen=1)


def allocator(nbytes: int) -> Callable[[Shape, np.dtype], np.ndarray]:
    """As `np.empty`, for results of this size."""
    if nbytes < _ALIGN_FROM_BYTES:
        return np.empty
    if REUSE_FROM_BYTES <= nbytes <= _MOST_SPARE_BYTES:
        return lambda shape, dtype: np.ndarray(shape, dtype, np.asarray(_Loan(_pages(nbytes))))
    return lambda shape, dtype: np.ndarray(shape, dtype, *_aligned(nbytes, _CACHE_LINE))


def _aligned(nbytes: int, alignment: int) -> tuple[np.ndarray, int]:
    """Enough bytes, and where to start in them."""
    storage = np.empty(nbytes + alignment, np.uint8)
    return storage, -ctypes.addressof(ctypes.c_char.from_buffer(storage.data)) % alignment


def _pages(nbytes: int) -> np.ndarray:
    with suppress(IndexError):  # asking first would race with other threads
        if nbytes <= (spare := _spare.pop()).nbytes <= nbytes + nbytes // 4:
            return spare
    nbytes += -nbytes % mmap.PAGESIZE
    storage, start = _aligned(nbytes, mmap.PAGESIZE)
    return storage[start : start + nbytes]


class _Loan:
    """The base of a result, and so of all its views. After the last, its pages are the spare."""

    def __init__(self, pages: np.ndarray) -> None:
        self._pages, self.__array_interface__ = pages, pages.__array_interface__
        weakref.finalize(self, _give_back, pages).atexit = False


def _give_back(pages: np.ndarray) -> None:
    # Only pages that the system may take when it is short of memory are kept.
    if _madvise(pages.ctypes.data, pages.nbytes, _MADV_FREE) == 0:
        _spare.append(pages)
