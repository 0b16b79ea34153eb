"""Runs the parts of a build in threads.

Not in a ThreadPoolExecutor, which refuses work once the main thread has ended, and takes a lock
that a fork holds while it waits for the build.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def side_by_side(jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    futures: list[Future[Result]] = [Future() for _ in jobs]

    def run(job: Callable[[], Result], future: Future[Result]) -> None:
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    threads = [threading.Thread(target=run, args=pair) for pair in zip(jobs, futures, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [future.result() for future in futures]
