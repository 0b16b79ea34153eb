"""Passing a block's stretch of a tensor through shared memory, so that odd rows move in vectors."""

from collections.abc import Iterator, Sequence

from tvm.tirx.script import builder as T

from tbekit.descriptors.dtypes import itemsize
from tbekit.descriptors.sizes import ceil_div
from tbekit.schedules.arithmetic import stored_as
from tbekit.schedules.control import (
    Expr,
    Int,
    bind,
    choose,
    known,
    loop,
    minimum,
    mod,
    position,
    run_time,
    typed,
    when,
)
from tbekit.schedules.cuda.arithmetic import call, do
from tbekit.schedules.cuda.cards import LOAD_BYTES
from tbekit.schedules.cuda.memory import SharedMemory, Window
from tbekit.schedules.cuda.plan import Launch
from tbekit.schedules.nodes import Access


class Stage:
    """The elements of a dense access from the coordinates `first` to `last`."""

    def __init__(
        self,
        launch: Launch,
        access: Access,
        ends: tuple[Sequence[Int], Sequence[Int]],
        home: Window,
        shared: SharedMemory,
    ) -> None:
        self._launch, self._home, self._index = launch, home, launch.address_type
        self._width = width = LOAD_BYTES // itemsize(access.buffer.dtype)
        self._vectors = launch.staged_bytes(access) // LOAD_BYTES
        self._start, last = (
            bind(typed(position(access.address, at, self._index), self._index)) for at in ends
        )
        self._end = bind(last + 1)
        array = shared.allocate(stored_as(access.buffer.dtype), (self._vectors + 2) * width)
        self.window = Window(array, origin=bind(self._start - mod(self._start, width)))

    def fetch(self, thread: Int) -> None:
        """Start the copy into shared memory."""
        for offset in self._whole_vectors(thread):
            do("start_copy", *(w.address(offset, self._index) for w in (self.window, self._home)))
        self._copy_ends(thread, self._home, self.window)

    def flush(self, thread: Int) -> None:
        for offset in self._whole_vectors(thread):
            value = call("uint32x4", "load<uint4>", self.window.address(offset, self._index))
            do("store<uint4>", self._home.address(offset, self._index), value)
        self._copy_ends(thread, self.window, self._home)

    def _body_start(self) -> Expr:
        return minimum(self._start + (-self._start & self._width - 1), self._end)

    def _whole_vectors(self, thread: Int) -> Iterator[Expr]:
        first = bind(self._body_start() + thread * self._width)
        threads = self._launch.plan.threads
        turns = run_time(ceil_div(self._vectors, threads), "int32")
        for turn in range(turns) if known(turns) else loop(turns, "int32"):
            offset = bind(first + turn * run_time(threads * self._width, "int32"))
            for _ in when(offset + self._width <= self._end):
                yield offset

    def _copy_ends(self, thread: Int, source: Window, target: Window) -> None:
        body_start = self._body_start()
        head = bind(body_start - self._start)
        tail = mod(self._end - body_start, self._width)
        for _ in when(thread < head + tail):
            at_end = self._end - tail + (thread - head)
            offset = choose(thread < head, self._start + thread, at_end, self._index)
            value = source.array[bind(offset - source.origin)]
            T.buffer_store(target.array, value, [bind(offset - target.origin)])
