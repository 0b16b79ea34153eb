"""A pool of build processes that ends with the command, however that ends."""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection

from tbekit.runtime.folder import temporary


@contextmanager
def workers(count: int) -> Iterator[Executor]:
    # Spawned workers start only when there is work for them.
    context = multiprocessing.get_context("spawn")
    watched, lifeline = context.Pipe(duplex=False)
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with temporary() as scratch:
        pool = ProcessPoolExecutor(count, context, _start, (watched, str(scratch)))
        try:
            yield pool
        except BaseException:
            lifeline.close()
            raise
        finally:
            pool.shutdown(cancel_futures=True)
            signal.signal(signal.SIGTERM, handler)


def _start(lifeline: Connection, scratch: str) -> None:
    """In a group of its own, a worker can take its compilers with it."""

    def watch() -> None:
        lifeline.poll(None)
        os.killpg(0, signal.SIGKILL)

    os.setpgid(0, 0)
    tempfile.tempdir = scratch
    threading.Thread(target=watch, daemon=True).start()
