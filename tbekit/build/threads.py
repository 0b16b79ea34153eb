"""Runs the parts of a build in threads.

Not in a ThreadPoolExecutor, which refuses work once the main thread has ended, and takes a lock
that a fork holds while it waits for the build.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from tbekit.build.memory import require_room
from tbekit.errors import TbeError

Result = TypeVar("Result")
_THREAD_BYTES = 160 << 20  # of addresses: a stack, and the 128 MiB that malloc maps for a heap


def side_by_side(jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    if require_room() < len(jobs) * _THREAD_BYTES:
        return [job() for job in jobs]
    futures: list[Future[Result]] = [Future() for _ in jobs]

    def run(job: Callable[[], Result], future: Future[Result]) -> None:
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    threads = [threading.Thread(target=run, args=pair) for pair in zip(jobs, futures, strict=True)]
    try:
        for thread in threads:
            thread.start()
    except RuntimeError as error:
        raise TbeError(
            f"a build needs threads ({error}); raise ulimit -u, or lower ulimit -s"
        ) from None
    finally:
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
    return [future.result() for future in futures]
