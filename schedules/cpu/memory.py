"""Vector loads and stores for any fixed pattern of offsets, never touching another element."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from tbekit.descriptors.dtypes import itemsize
from tbekit.descriptors.sizes import ceil_div, constant_part, power_of_two_below, typical
from tbekit.schedules.control import Expr, Int, keep, run_time, typed, view
from tbekit.schedules.cpu.shuffles import (
    SEGMENT_BYTES,
    evens_first,
    in_order,
    joined,
    pick,
    transposed,
)

Offsets = Sequence[Sequence[Any]]  # for each vector, for each lane

# LLVM has good shuffles for up to this many interleaved vectors; more are transposed in squares.
_MOST_INTERLEAVED = 4


class Array:
    """A flat array, of which `buffer` is the TVM view."""

    def __init__(self, buffer: Any, dtype: str) -> None:
        self.buffer, self.itemsize = buffer, itemsize(dtype)

    def read(self, start: Int, lanes: int) -> Expr:
        return keep(self.buffer[_run(start, lanes)])

    def write(self, start: Int, lanes: int, value: Expr) -> None:
        T.buffer_store(self.buffer, value, [_run(start, lanes)])

    def prefetch(self, index: Int) -> None:
        address = T.address_of(self.buffer[typed(index, "int64")])
        T.evaluate(T.call_llvm_intrin("void", "llvm.prefetch", address, 0, 2, 1))

    def gather(self, base: Int, offsets: Offsets) -> list[Expr]:
        found: dict[int, Expr] = {}
        for shift, near in _neighbourhoods(offsets).items():
            found.update(
                zip(near, self._gather(base + run_time(shift), [*near.values()]), strict=True)
            )
        return [found[vector] for vector in range(len(offsets))]

    def scatter(self, base: Int, offsets: Offsets, values: Sequence[Expr]) -> None:
        for shift, near in _neighbourhoods(offsets).items():
            self._scatter(base + run_time(shift), [*near.values()], [values[v] for v in near])

    def _gather(self, base: Int, offsets: Offsets) -> list[Expr]:
        lanes, stride = len(offsets[0]), _lane_stride(offsets)
        starts = [vector[0] for vector in offsets]
        if all(map(is_paired, offsets)):
            return [pick([self.read(base + start, lanes)], evens_first(lanes)) for start in starts]
        if stride is None:
            return [
                joined([self.read(base + run_time(o), 1) for o in vector], lanes)
                for vector in offsets
            ]
        if stride == 0:
            return [tirx.Broadcast(self.read(base + start, 1), lanes) for start in starts]
        if stride == 1:
            return [self.read(base + start, lanes) for start in starts]
        found: dict[int, Expr] = {}
        for run in _runs(starts):
            if stride == len(run) <= _MOST_INTERLEAVED:
                whole = [self.read(base + (run.start + k * lanes), lanes) for k in range(stride)]
                found |= {
                    run[k]: pick(whole, range(k, stride * lanes, stride)) for k in range(stride)
                }
                continue
            for first, side in self._squares(run, lanes):
                rows = [
                    self.read(base + run_time(first + lane * stride), side) for lane in range(lanes)
                ]
                vectors = transposed([joined(rows[k::side], lanes) for k in range(side)], lanes)
                found = dict(enumerate(vectors, first)) | found
        return [found[start] for start in starts]

    def _scatter(self, base: Int, offsets: Offsets, values: Sequence[Expr]) -> None:
        lanes, stride = len(offsets[0]), _lane_stride(offsets)
        by_start = {vector[0]: value for vector, value in zip(offsets, values, strict=True)}
        pieces: dict[int, tuple[int, Expr]] = {}
        if stride == 1:
            pieces = {start: (lanes, value) for start, value in by_start.items()}
        elif all(map(is_paired, offsets)):
            pieces = {start: (lanes, in_order(value, lanes)) for start, value in by_start.items()}
        elif not stride:
            for vector, value in zip(offsets, values, strict=True):
                pieces |= {offset: (1, pick([value], [lane])) for lane, offset in enumerate(vector)}
        else:
            for run in _runs(list(by_start)):
                pieces |= self._transposed_pieces(run, [by_start[s] for s in run], lanes, stride)
        for offset in sorted(pieces, key=typical):
            self.write(base + run_time(offset), *pieces[offset])

    def _transposed_pieces(
        self, run: range, values: Sequence[Expr], lanes: int, stride: int
    ) -> dict[int, tuple[int, Expr]]:
        """What to write at each offset, for vectors whose first lanes are neighbours."""
        if stride == len(run) <= _MOST_INTERLEAVED:
            order = [k % stride * lanes + k // stride for k in range(stride * lanes)]
            return {run.start: (stride * lanes, pick(values, order))}
        pieces = {}
        for first, side in self._squares(run, lanes):
            vectors = transposed(values[first - run.start :][:side], lanes)
            for lane in range(lanes):
                within = range(lane - lane % side, lane - lane % side + side)
                pieces[first + lane * stride] = side, pick([vectors[lane % side]], within)
        return pieces

    def _squares(self, run: range, lanes: int) -> Iterator[tuple[int, int]]:
        """Cover a run with parts of a power of two in length, overlapping if need be."""
        side = power_of_two_below(min(len(run), lanes, SEGMENT_BYTES // self.itemsize))
        for first in run[::side]:
            yield min(first, run.stop - side), side


def on_stack(dtype: str, size: int) -> Array:
    """TVM aligns a stack array to 16 bytes at most, unless its type asks for more."""
    lines = T.alloc_buffer((max(1, ceil_div(size * itemsize(dtype), 64)),), "uint8x64")
    return Array(view(T.Bind(T.address_of(lines[0])), dtype), dtype)


def is_paired(offsets: Sequence[Any]) -> bool:
    """Whether a vector covers a run of memory, with the even elements in its first half."""
    return len(offsets) > 2 and [o - offsets[0] for o in offsets] == evens_first(len(offsets))


def _neighbourhoods(offsets: Offsets) -> dict[Any, dict[int, list[Any]]]:
    """The vectors by the run-time part of their starts, each with its offsets from there."""
    found: dict[Any, dict[int, list[Any]]] = {}
    for number, vector in enumerate(offsets):
        shift = vector[0] - constant_part(vector[0])
        found.setdefault(shift, {})[number] = [offset - shift for offset in vector]
    return found


def _runs(starts: Sequence[int]) -> Iterator[range]:
    """The numbers as runs of consecutive ones."""
    for _, run in groupby(enumerate(sorted(set(starts))), lambda pair: pair[1] - pair[0]):
        members = [start for _, start in run]
        yield range(members[0], members[-1] + 1)


def _run(start: Int, lanes: int) -> Expr:
    start = typed(start, "int64")
    return start if lanes == 1 else tirx.Ramp(start, tirx.const(1, "int64"), lanes)


def _lane_stride(offsets: Offsets) -> Any:
    """The distance between neighbouring lanes, if it is the same everywhere."""
    steps = {b - a for vector in offsets for a, b in pairwise(vector)} or {1}
    return steps.pop() if len(steps) == 1 else None
