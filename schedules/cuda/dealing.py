"""Dealing the elements of a row to the threads of its team.

A thread beyond the end of an axis repeats the last position, so loads need no branch. What it
computes there is masked, and never stored.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from tbekit.descriptors import sizes
from tbekit.schedules.control import (
    Expr,
    Flag,
    Int,
    all_of,
    bind,
    cast,
    choose,
    digits,
    div,
    known,
    loop,
    minimum,
    position,
    run_time,
    steps,
    typed,
)
from tbekit.schedules.cuda.memory import Memory
from tbekit.schedules.cuda.plan import Launch, lead_access
from tbekit.schedules.cuda.spans import Span
from tbekit.schedules.nodes import Node


@dataclass
class Share:
    """A thread's part of one position on the kept axes."""

    rows: Span
    extents: list[Int]  # of the reduced axes
    held: list[list[Span]] | None = None  # its elements, if they stay in registers


class Dealer:
    """Gives the team's `member` its spans."""

    def __init__(self, launch: Launch, memory: Memory, member: Int) -> None:
        self._launch, self._problem, self._plan = launch, launch.problem, launch.plan
        self._memory, self._member, self._index = memory, member, launch.index_type

    def held(self, share: Share) -> list[list[Span]]:
        batches = list(self.batches(share))
        if self._plan.packed:  # unpacked a few vectors at a time
            return [batch[i : i + 2] for batch in batches for i in range(0, len(batch), 2)]
        return batches

    def place_anew(self, share: Share) -> None:
        """Work out the positions of held spans again, or each would take registers meanwhile."""
        # This is 0, but no compiler knows, so none can reuse what it had.
        zero = run_time(self._launch.most_vectors + self._plan.team, "int32") >> 31
        self._member = bind(self._member + zero)
        for old, new in zip(chain(*share.held or ()), chain(*self.held(share)), strict=True):
            old.at, old.real = new.at, new.real

    def batches(self, share: Share) -> Iterator[list[Span]]:
        """A thread's elements, in batches whose loads are in flight together."""
        plan = self._plan
        *outer, last = share.extents
        runs, step = math.prod(outer), plan.vector // plan.width
        vectors, run = div(last, step), self._problem.axes[self._problem.reduced[-1]]
        divisor = vectors if run.last_extent else run.extent // step
        for slots in self._slots(runs * vectors, plan.unroll):
            yield [
                self._vector(share, digits(slot, [*outer, divisor]), real) for slot, real in slots
            ]
        if plan.peel:
            # A misaligned run gives up one vector, so that many elements may be left over.
            spare = max(sizes.most(extent % step) for extent in run.extents) + step
            most = sizes.most(math.prod(self._launch.most_extents[:-1])) * spare
            turns = sizes.ceil_div(most, sizes.least(plan.team))
            turns = turns if self._launch.holds else min(turns, plan.unroll)
            for slots in self._slots(runs * spare, turns):
                yield [
                    self._edge(share, digits(slot, [*outer, spare]), real) for slot, real in slots
                ]

    def _slots(self, count: Int, unroll: int) -> Iterator[list[tuple[Int, Flag]]]:
        """Deal `count` items to the team's members in turn, each with whether it exists.

        If the launch holds its rows, `unroll` turns take them all.
        """
        team, member = run_time(self._plan.team, self._index), cast(self._member, self._index)

        def slots(first: Int, turns: int, certain: int) -> list[tuple[Int, Flag]]:
            places = [bind(first + member + turn * team) for turn in range(turns)]
            return [
                (place, True)
                if turn < certain
                else (minimum(place, count - 1), bind(place < count))
                for turn, place in enumerate(places)
            ]

        size, fixed = team * unroll, known(count) and known(team)
        if self._launch.holds:  # no loop, so that the values outlive the sweep
            turns = sizes.ceil_div(count, team) if fixed else unroll
            yield slots(0, turns, count // team if fixed else 0)
        elif fixed:
            for batch in loop(count // size, self._index):
                yield slots(batch * size, unroll, unroll)
            if left := count % size:
                yield slots(count - left, sizes.ceil_div(left, team), left // team)
        else:
            for first in steps(typed(count, self._index), size):
                yield slots(first, unroll, 0)

    def _span(self, share: Share, place: Sequence[Int], count: int, real: Flag) -> Span:
        def given(node: Node, lane: int) -> Expr | None:
            row = share.rows.lanes[lane % self._plan.width]
            return row[node] if self._problem.is_row_value(node) else None

        return Span(self._memory, self._at(share, place), count, real, given)

    def _at(self, share: Share, place: Sequence[Int]) -> list[Int]:
        moved = dict(zip(self._problem.reduced, place, strict=True))
        return [moved.get(axis, origin) for axis, origin in enumerate(share.rows.at)]

    def _aligned_part(self, share: Share, outer: Sequence[Int]) -> tuple[Int, Int]:
        """How many elements of a run come before its aligned vectors, and how many those are."""
        lead, dtype = lead_access(self._problem).address, self._launch.address_type
        start = position(lead, self._at(share, [*outer, 0]), dtype)
        head = bind(cast(-start & self._plan.vector - 1, self._index))
        return head, div(share.extents[-1] - head, self._plan.vector)

    def _vector(self, share: Share, place: Sequence[Int], real: Flag) -> Span:
        *outer, number = place
        plan, head = self._plan, 0
        if plan.peel:
            head, vectors = self._aligned_part(share, outer)
            real, number = all_of(real, number < vectors), minimum(number, vectors - 1)
        start = bind(head + number * (plan.vector // plan.width))
        return self._span(share, [*outer, start], plan.vector, real)

    def _edge(self, share: Share, place: Sequence[Int], real: Flag) -> Span:
        *outer, number = place
        head, vectors = self._aligned_part(share, outer)
        index = choose(number < head, number, number + vectors * self._plan.vector, self._index)
        extent = share.extents[-1]
        return self._span(
            share, [*outer, minimum(index, extent - 1)], 1, all_of(real, index < extent)
        )
