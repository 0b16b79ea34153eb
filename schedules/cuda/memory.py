"""Loads and stores of a few neighbouring elements, as wide as their alignment allows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from tbekit.descriptors.dtypes import HALVES, itemsize
from tbekit.descriptors.sizes import divisor, largest, round_up
from tbekit.schedules.arithmetic import stored_as
from tbekit.schedules.control import (
    Expr,
    Flag,
    Int,
    all_of,
    bind,
    choose,
    position,
    run_time,
    typed,
    view,
    when,
)
from tbekit.schedules.cuda.arithmetic import ScalarArithmetic, call, do
from tbekit.schedules.cuda.cards import LOAD_BYTES
from tbekit.schedules.cuda.plan import Launch, lead_access
from tbekit.schedules.nodes import Access, Affine, Buffer

# For each size in bytes, TVM's and CUDA's name of the type that moves it.
_CARRIERS = {
    1: ("uint8", "unsigned char"),
    2: ("uint16", "unsigned short"),
    4: ("uint32", "unsigned"),
    8: ("uint32x2", "uint2"),
    16: ("uint32x4", "uint4"),
}


class SharedMemory:
    """Hands out a block's dynamic shared memory."""

    def __init__(self) -> None:
        self.size: Any = 0
        self.next: Any = 0  # set it back to use memory again

    def allocate(self, dtype: str, count: Any) -> Any:
        pointer = T.Bind(T.call_extern("handle", "shared_memory", run_time(self.next, "int32")))
        self.next += round_up(count * itemsize(dtype), LOAD_BYTES)
        self.size = largest(self.size, self.next)
        return view(pointer, dtype)


@dataclass(frozen=True)
class Window:
    """Memory that holds a buffer's elements from `origin` on, at their own alignment."""

    array: Any
    load: str = "load"  # the intrinsic that reads it
    origin: Int = 0

    def address(self, offset: Int, dtype: str) -> Expr:
        return T.address_of(self.array[typed(offset - self.origin, dtype)])


@dataclass(frozen=True)
class Loaded:
    """Elements as memory held them, in 32-bit words."""

    dtype: str
    words: list[list[Expr]]  # of each load
    per_load: int

    def element(self, index: int, arithmetic: ScalarArithmetic) -> Expr:
        words, size = self.words[index // self.per_load], itemsize(self.dtype)
        place, shift = divmod(index % self.per_load * size * 8, 32)
        word = words[place]
        if size == 8:
            whole = word.astype("uint64") | words[place + 1].astype("uint64") << 32
            whole = bind(whole.astype("int64"))
            return (
                whole if self.dtype == "int64" else call("float64", "__longlong_as_double", whole)
            )
        if self.dtype == "float32":
            return call("float32", "__uint_as_float", word)
        field = tirx.Cast("int32", tirx.Cast(stored_as(self.dtype), word >> shift))
        return arithmetic.decode(bind(field), self.dtype)

    def disguised(self) -> "Loaded":
        words = [[call("uint32", "opaque", word) for word in load] for load in self.words]
        return Loaded(self.dtype, words, self.per_load)


class Memory:
    def __init__(self, launch: Launch, windows: dict[Buffer, Window]) -> None:
        self._launch, self.windows = launch, windows
        self._index, self._arithmetic = launch.address_type, ScalarArithmetic()

    def load(self, access: Access, at: Sequence[Int], count: int) -> Loaded:
        """`count` elements along the innermost axis. Padding reads the start of the buffer."""
        window, dtype = self.windows[access.buffer], access.buffer.dtype
        if access.address.strides[-1] == 0 and not access.guards:
            width, pieces = 1, self._pieces(access, at, 1, 1)
        else:
            width = self._width(access, count)
            pieces = self._pieces(access, at, count, width)
        carrier, name = _CARRIERS[width * itemsize(dtype)]
        function = f"{window.load}<{name}>"
        words = []
        for _, offset, real in pieces:
            address = window.address(choose(real, offset, 0, self._index), self._index)
            value = call(carrier, function, address)
            lanes = range(width * itemsize(dtype) // 4)
            parts = [tirx.Shuffle([value], [i]) for i in lanes] if len(lanes) > 1 else [value]
            words.append([part.astype("uint32") for part in parts])
        return Loaded(dtype, words * (count // width // len(words)), width)

    def store(self, access: Access, at: Sequence[Int], values: Sequence[Expr], live: Flag) -> None:
        window, dtype = self.windows[access.buffer], access.buffer.dtype
        width = self._width(access, len(values))
        carrier, name = _CARRIERS[width * itemsize(dtype)]
        for first, offset, real in self._pieces(access, at, len(values), width):
            for _ in when(all_of(live, real)):
                words = self._words(values[first : first + width], dtype)
                value = call(carrier, f"make_{name}", *words) if words[1:] else words[0]
                do(f"store<{name}>", window.address(offset, self._index), value)

    def _words(self, values: Sequence[Expr], dtype: str) -> list[Expr]:
        if dtype in HALVES and len(values) > 1:
            pairs = zip(values[::2], values[1::2], strict=True)
            return [call("uint32", f"to_two_{dtype}", *pair) for pair in pairs]
        values = [self._arithmetic.encode(value, dtype) for value in values]
        if dtype == "float32":
            return [call("uint32", "__float_as_uint", value) for value in values]
        if dtype == "float64":
            values = [call("int64", "__double_as_longlong", value) for value in values]
        size = itemsize(dtype)
        if size == 8:
            return [(value >> shift).astype("uint32") for value in values for shift in (0, 32)]
        fields = [value.astype("uint32") & tirx.const(256**size - 1, "uint32") for value in values]
        groups = (fields[start : start + 4 // size] for start in range(0, len(fields), 4 // size))
        return [reduce(lambda word, f: word << 8 * size | f, reversed(group)) for group in groups]

    def _pieces(
        self, access: Access, at: Sequence[Int], count: int, width: int
    ) -> Iterator[tuple[int, Int, Flag]]:
        """Each piece's first element, its offset, and whether it has memory behind it."""
        start = bind(position(access.address, at, self._index))
        for first in range(0, count, width):
            place = [*at[:-1], at[-1] + first]
            inside = (
                position(guard.position, place, self._index) < run_time(guard.limit, self._index)
                for guard in access.guards
            )
            step = run_time(first * access.address.strides[-1], self._index)
            yield first, start + step, all_of(*inside)

    def _width(self, access: Access, count: int) -> int:
        """How many elements one instruction can move, wherever a vector starts."""
        if access.address.strides[-1] != 1:
            return 1
        origin = Affine((0,) * len(access.address.strides))
        if self._launch.plan.peel:  # vectors start where the lead access is aligned
            origin = lead_access(self._launch.problem).address
        width = math.gcd(count, LOAD_BYTES // itemsize(access.buffer.dtype))
        width = math.gcd(width, _alignment(access.address, origin))
        for guard in access.guards:
            if guard.position.strides[-1]:
                width = divisor(width, _alignment(guard.position, origin), guard.limit)
        return width


def _alignment(affine: Affine, origin: Affine) -> int:
    """What divides the distance between the two at the start of every innermost run."""
    steps = (a - b for a, b in zip(affine.strides[:-1], origin.strides, strict=False))
    return divisor(affine.offset - origin.offset, *steps)
