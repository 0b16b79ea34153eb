"""Keeps forks, the interpreter's exit and Ctrl-C away from the middle of tvm-ffi's calls.

A fork would copy locks that are held. A daemon thread that ends inside such a call aborts the
process. And tvm-ffi drops or rewraps an exception that arrives in one of its callbacks.
"""

import atexit
import ctypes
import logging  # noqa: F401 (so that a fork waits for builds before it takes the lock of this one)
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakSet

# A fork or an exit waits this long for other threads, which may in turn be waiting for this one.
_PATIENCE_SECONDS = 60
_SIGACTION_BYTES = 256  # room for a struct sigaction, which is only handed back

_changed = threading.Condition()
_busy: set[int] = set()  # threads
_forking: set[int] = set()
_exiting: set[int] = set()
_interrupts: list[Callable[[], Any]] = []  # calls of the user's handler, which are put off
_idle: set[int] = set()  # busy threads that only wait
_releasing_gil: WeakSet[Any] = WeakSet()
_callers: set[str] = set()


@contextmanager
def undisturbed() -> Iterator[None]:
    """For work in TVM. Any number of threads may be inside. Ctrl-C waits for a `checkpoint`."""
    thread = threading.get_ident()
    if thread in _busy:
        yield
        return
    with _putting_off_interrupts():
        with _changed:
            _changed.wait_for(lambda: not _forking)
            if _exiting and threading.current_thread().daemon:
                raise SystemExit  # which ends this thread alone, in silence
            _busy.add(thread)
        try:
            yield
        finally:
            with _changed:
                _busy.discard(thread)
                _changed.notify_all()


def checkpoint() -> None:
    """A place at which it is safe to be interrupted."""
    if _interrupts and threading.current_thread() is threading.main_thread():
        _interrupts.pop()()


@contextmanager
def interruptible() -> Iterator[None]:
    """For a wait inside `undisturbed`, which the first Ctrl-C ends."""
    try:
        _idle.add(threading.get_ident())
        checkpoint()
        yield
    finally:
        _idle.discard(threading.get_ident())


@contextmanager
def _putting_off_interrupts() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def put_off(number: int, frame: FrameType | None) -> None:
        # With a second one the user insists, perhaps because a compiler hangs.
        if _interrupts or threading.get_ident() in _idle:
            handler(number, frame)
        else:
            _interrupts.append(partial(handler, number, frame))

    _set_interrupt_handler(put_off)
    try:
        yield
    finally:
        _set_interrupt_handler(handler)
        checkpoint()


def _set_interrupt_handler(handler: Callable[[int, FrameType | None], Any]) -> None:
    """Python's alone: `signal.signal` also replaces a native one, such as faulthandler's."""
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    ctypes.pythonapi.sigaction(signal.SIGINT, None, action)
    try:
        signal.signal(signal.SIGINT, handler)
    finally:
        ctypes.pythonapi.sigaction(signal.SIGINT, action, None)


def _wait_for_others(waiting: set[int]) -> None:
    thread = threading.get_ident()
    with _changed:
        waiting.add(thread)
        _changed.wait_for(lambda: _busy <= waiting, _PATIENCE_SECONDS)


def _after_fork_in_parent() -> None:
    with _changed:
        _forking.discard(threading.get_ident())
        _changed.notify_all()


def _after_fork_in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _busy.intersection_update({threading.get_ident()})
    _forking.clear()


def finish_calls_at_exit(library: Any) -> None:
    """At exit, `library.keep_gil()` is called, and the calls that are under way are waited for."""
    _releasing_gil.add(library)


def calls_kernels(file_name: str) -> str:
    """Tells the exit that a thread in the code of this file may be inside a kernel."""
    _callers.add(file_name)
    return file_name


def _at_exit() -> None:
    _wait_for_others(_exiting)
    for library in list(_releasing_gil):
        library.keep_gil()
    frames = sys._current_frames().items()
    calling = [(t, frame) for t, frame in frames if frame.f_code.co_filename in _callers]
    end = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < end and any(sys._current_frames().get(t) is f for t, f in calling):
        time.sleep(0.001)


class _AfterExitHandlers:
    """Any handler may wait for a daemon thread's work, so that is stopped only after the last.

    atexit drops its handlers once all have run, and before the interpreter ends daemon threads.
    """

    is_due = False  # multiprocessing also drops them, unrun, in a new child

    def __call__(self) -> None:
        self.is_due = True

    def __del__(self) -> None:
        if self.is_due:
            _at_exit()


os.register_at_fork(
    before=partial(_wait_for_others, _forking),
    after_in_parent=_after_fork_in_parent,
    after_in_child=_after_fork_in_child,
)
atexit.register(_AfterExitHandlers())
