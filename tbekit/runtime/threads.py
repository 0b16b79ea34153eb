"""How many threads CPU kernels use, and the OpenMP library that runs them."""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol
from weakref import WeakSet

from tbekit.descriptors.attributes import is_integer
from tbekit.errors import TbeError
from tbekit.runtime.cgroups import cpu_quotas

OPENMP_LIBRARY = "libgomp.so.1"
# OpenMP ends the process when it cannot start a thread, so absurd counts are refused.
MAX_THREADS = 1024
_OMP_PAUSE_SOFT = 1  # after a hard pause, LLVM's OpenMP forgets its thread count


class Threaded(Protocol):
    set_num_threads: Callable[..., Any]  # of the count, and the most that OpenMP's default may be


_count = 0
_followers: WeakSet[Threaded] = WeakSet()
_lock = threading.RLock()


def set_num_threads(count: int | None) -> None:
    """Set the threads of every CPU kernel in this process. None or 0 restores the default."""
    global _count
    if count is not None and not (is_integer(count) and 0 <= count <= MAX_THREADS):
        raise TbeError(
            f"set_num_threads: {count!r} is not supported; "
            f"use 1 to {MAX_THREADS}, or None for the default"
        )
    with _lock:
        _count = int(count or 0)
        for follower in _followers:
            follower.set_num_threads(_count, _ceiling())


def get_num_threads() -> int:
    """The most threads that a CPU kernel uses. The default is OpenMP's: every usable core."""
    if _count:
        return _count
    if torch := sys.modules.get("torch"):
        torch.get_num_threads()  # which gives a new thread the count that the user has set
    return min(int(openmp().omp_get_max_threads()), _ceiling())


@functools.cache
def _ceiling() -> int:
    """OpenMP counts cores, and overlooks a container's quota of their time."""
    return MAX_THREADS if os.environ.get("OMP_NUM_THREADS") else min([MAX_THREADS, *cpu_quotas()])


def follow(follower: Threaded) -> None:
    """Keep `follower` at the process's thread count for as long as it lives."""
    with _lock:
        _followers.add(follower)
        follower.set_num_threads(_count, _ceiling())


@functools.cache
def openmp() -> ctypes.CDLL:
    """Load OpenMP for good: unloading it with the last kernel would crash its idle threads."""
    try:
        return ctypes.CDLL(OPENMP_LIBRARY)
    except OSError as error:
        raise TbeError(
            f"threaded CPU kernels need GNU OpenMP ({error}); "
            "install the libgomp1 package (libgomp on Fedora and conda-forge)"
        ) from None


def _before_fork() -> None:
    """Stop this thread's OpenMP workers. A child would not inherit them, yet wait for them.

    A loaded binary does so too, for hosts without Python. But the workers outlive the last binary.
    """
    try:
        library = ctypes.CDLL(OPENMP_LIBRARY, os.RTLD_NOLOAD)
    except OSError:
        return
    # Wheels built on old systems bundle an OpenMP that predates this call.
    if hasattr(library, "omp_pause_resource_all"):
        library.omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(before=_before_fork, after_in_child=_renew_lock)
