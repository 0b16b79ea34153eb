"""Covering a reduced axis with unrolled runs of vectors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tbekit.schedules.control import Int, bind, div, known, loop, mod, when


@dataclass(frozen=True)
class Stop:
    """One position on a reduced axis."""

    step: Int  # its number along the axis
    start: Int
    repeats: Int = 0  # how many leading lanes the stop before it has covered
    is_moved_back: bool = False


def stretches(
    extent: Int, width: int, unroll: int, streams: int, longest: int
) -> Iterator[list[Stop]]:
    """Cover an axis with stops `width` wide, in runs of up to `unroll`.

    The extent is from `width` to `longest`. A full run takes its stops from `streams` distant parts
    of the axis.
    """

    def run(first: Int, count: int) -> list[Stop]:
        return [Stop(first + k, bind((first + k) * width)) for k in range(count)]

    whole, left = div(extent, width), mod(extent, width)
    runs, spare = div(whole, unroll), mod(whole, unroll)
    # What no full run takes comes first, in runs of 1, 2, 4, ..., which add up like one tree.
    for level in range(0 if known(extent) else min(unroll - 1, longest // width).bit_length()):
        for _ in when((spare & 1 << level) > 0):
            yield run(bind(spare & (1 << level) - 1), 1 << level)
    first = 0 if known(extent) else spare
    streams = math.gcd(streams, unroll)
    each = unroll // streams
    for index in loop(runs if longest // width >= unroll else 0):
        yield [
            s for k in range(streams) for s in run(bind(first + (k * runs + index) * each), each)
        ]
    tail = [Stop(whole, extent - width, width - left, is_moved_back=True)]
    if not known(extent):
        for _ in when(left > 0):
            yield tail
    elif rest := run(runs * unroll, spare) + (tail if left else []):
        yield rest
