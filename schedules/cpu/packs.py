"""A pack: the vectors that cover a stretch of one axis, times a small block of inner axes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product

from tvm import tirx
from tvm.tirx.script import builder as T

from tbekit.descriptors.sizes import Extent, constant_part, power_of_two_below
from tbekit.schedules.arithmetic import Values, stored_as
from tbekit.schedules.control import (
    Expr,
    Flag,
    Int,
    all_of,
    bind,
    keep,
    known,
    loop,
    position,
    run_time,
    typed,
    when,
)
from tbekit.schedules.cpu.arithmetic import VectorArithmetic
from tbekit.schedules.cpu.memory import Array, Offsets, is_paired
from tbekit.schedules.cpu.shuffles import evens_first, joined, pick
from tbekit.schedules.nodes import Access, Affine, Buffer, Node
from tbekit.schedules.problem import Problem, Store

Point = tuple[int, ...]  # a distance along every axis


class Pattern:
    """The place of every lane of a pack, measured from its first.

    Each vector runs along `axis` at one point of the block. If `interleaved`, the vectors follow
    memory instead, and their lanes cycle through the block. If `paired`, a vector has the even
    positions of its stretch, then the odd ones.
    """

    def __init__(
        self,
        problem: Problem,
        axis: int | None,
        lanes: int,
        block: Sequence[int],
        interleaved: bool = False,
        paired: bool = False,
    ) -> None:
        self.axis, every = axis, range(len(problem.axes))
        ranges = [range(problem.axes[a].extent if a in block else 1) for a in every]
        self.points: list[Point] = list(product(*ranges))
        order = evens_first(lanes) if paired else range(lanes)
        self.vectors = [
            [tuple(p + lane * (a == axis) for a, p in enumerate(point)) for lane in order]
            for point in self.points
        ]
        if interleaved:
            flat = [vector[lane] for lane in range(lanes) for vector in self.vectors]
            self.vectors = [flat[start : start + lanes] for start in range(0, len(flat), lanes)]
        self._offsets: dict[tuple[int, ...], Offsets] = {}

    def offsets(self, affine: Affine) -> Offsets:
        if affine.strides not in self._offsets:
            self._offsets[affine.strides] = [list(map(affine.step, v)) for v in self.vectors]
        return self._offsets[affine.strides]


class Pack:
    """The values of a pack whose first lane is at the coordinates `at`.

    `given(node, vector)` supplies values that were computed elsewhere, and None for the rest.
    """

    def __init__(
        self,
        arithmetic: VectorArithmetic,
        arrays: Mapping[Buffer, Array],
        pattern: Pattern,
        at: Sequence[Int],
        given: Callable[[Node, int], Expr | None],
    ) -> None:
        self._arithmetic, self._arrays, self._pattern = arithmetic, arrays, pattern
        self.at, self._given = at, given
        self._loaded: dict[Access, list[Expr]] = {}
        self.vectors = [self._values(vector) for vector in range(len(pattern.vectors))]

    def _values(self, vector: int) -> Values:
        return Values(self._arithmetic, lambda node: self._leaf(node, vector))

    def _leaf(self, node: Node, vector: int) -> Expr | None:
        value = self._given(node, vector)
        if value is not None:
            return value
        if node.op == "index":
            first = self._arithmetic.spread(typed(position(node.attr, self.at), node.dtype))
            steps = self._arithmetic.constants(self._pattern.offsets(node.attr)[vector], node.dtype)
            return keep(tirx.Add(first, steps))
        if node.op != "load":
            return None
        access = node.attr
        if (start := self._bfloat16_pairs(access, vector, node)) is not None:
            bits = self._arrays[access.buffer].read(start, self._arithmetic.lanes)
            return self._arithmetic.from_bfloat16_pairs(bits)
        if access.guards:
            stored = self._guarded_load(access, vector)
        else:
            if access not in self._loaded:
                self._loaded[access] = self._arrays[access.buffer].gather(*self._place(access))
            stored = self._loaded[access][vector]
        as_bits = node.dtype == "uint16"
        return stored if as_bits else self._arithmetic.decode(stored, access.buffer.dtype)

    def _bfloat16_pairs(self, access: Access, vector: int, value: Node) -> Int | None:
        """Where a vector starts, if it can change to or from bfloat16 without a shuffle."""
        offsets = self._pattern.offsets(access.address)[vector]
        converts = (access.buffer.dtype, value.dtype) == ("bfloat16", "float32")
        if not converts or access.guards or not is_paired(offsets):
            return None
        return self._place(access)[0] + run_time(offsets[0])

    @staticmethod
    def compute_together(packs: Sequence["Pack"], node: Node, most: int) -> None:
        """Compute a function of one argument on several vectors in step.

        Its instructions depend on one another, so one vector at a time would leave units idle.
        """
        arithmetic = packs[0]._arithmetic
        every = [values for pack in packs for values in pack.vectors]
        lanes = arithmetic.lanes
        while every:
            count = power_of_two_below(min(len(every), most)) if lanes > 1 else 1
            some, every = every[:count], every[count:]
            argument = joined([values[node.args[0]] for values in some], count * lanes)
            wide = VectorArithmetic(arithmetic.processor, count * lanes)
            result = wide.apply(node.op, node.dtype, [argument], node.attr)
            for place, values in enumerate(some):
                own = range(place * lanes, (place + 1) * lanes)
                values.known[node] = pick([result], own) if count > 1 else result

    def store(self, store: Store, live: Callable[[Int], Flag] | None = None) -> None:
        """`live` says which lanes to store, of a pack that has one vector."""
        access = store.access
        stored = [values[store.value] for values in self.vectors]
        if live:
            self._store_some(access, self._arithmetic.encode(stored[0], access.buffer.dtype), live)
            return
        starts = [self._bfloat16_pairs(access, v, store.value) for v in range(len(stored))]
        if all(start is not None for start in starts):
            for start, value in zip(starts, stored, strict=True):
                bits = self._arithmetic.to_bfloat16_pairs(value)
                self._arrays[access.buffer].write(start, self._arithmetic.lanes, bits)
            return
        if store.value.dtype != "uint16":
            stored = [self._arithmetic.encode(value, access.buffer.dtype) for value in stored]
        array, (base, offsets) = self._arrays[access.buffer], self._place(access)
        if not access.guards:
            array.scatter(base, offsets, stored)
            return
        for vector, value in enumerate(stored):
            for lanes in self._real_lanes(access, vector):
                piece = value if len(lanes) == self._arithmetic.lanes else pick([value], lanes)
                array.scatter(base, [[offsets[vector][lane] for lane in lanes]], [piece])

    def _store_some(self, access: Access, value: Expr, live: Callable[[Int], Flag]) -> None:
        """Lane by lane: another thread may be storing the others."""
        dtype, lanes = stored_as(access.buffer.dtype), self._arithmetic.lanes
        held = Array(T.alloc_buffer((lanes,), dtype), dtype)
        held.write(0, lanes, value)
        for lane in loop(lanes):
            at = [c + lane if axis == self._pattern.axis else c for axis, c in enumerate(self.at)]
            inside = (position(g.position, at) < run_time(g.limit) for g in access.guards)
            for _ in when(all_of(live(lane), *inside)):
                self._arrays[access.buffer].write(
                    position(access.address, at), 1, held.read(lane, 1)
                )

    def _place(self, access: Access) -> tuple[Int, Offsets]:
        return bind(position(access.address, self.at)), self._pattern.offsets(access.address)

    def _guarded_load(self, access: Access, vector: int) -> Expr:
        """Lanes in the padding are left as zeros."""
        array, (base, offsets) = self._arrays[access.buffer], self._place(access)
        dtype, count = stored_as(access.buffer.dtype), self._arithmetic.lanes
        found = Array(T.alloc_buffer((count,), dtype), dtype)
        found.write(0, count, self._arithmetic.constant(0, dtype))
        for lanes in self._real_lanes(access, vector):
            [piece] = array.gather(base, [[offsets[vector][lane] for lane in lanes]])
            found.write(lanes.start, len(lanes), piece)
        return found.read(0, count)

    def _real_lanes(self, access: Access, vector: int) -> Iterator[range]:
        """Branches that take a vector whole, or lane by lane if it reaches into the padding."""
        count = self._arithmetic.lanes
        steps = [self._pattern.offsets(guard.position)[vector] for guard in access.guards]

        def real(lanes: range) -> Flag:
            pairs = zip(access.guards, steps, strict=True)
            farthest = ((guard, max(step[lane] for lane in lanes)) for guard, step in pairs)
            return all_of(
                *(
                    position(guard.position, self.at) < run_time(guard.limit - far)
                    for guard, far in farthest
                )
            )

        whole = real(range(count))
        for _ in when(whole):
            yield range(count)
        if any(len(set(step)) > 1 for step in steps):
            for _ in when(not whole if known(whole) else tirx.Not(whole)):
                for lane in range(count):
                    for _ in when(real(range(lane, lane + 1))):
                        yield range(lane, lane + 1)

    def prefetch(self, access: Access, ahead: Extent) -> None:
        """Ask for the cache lines that this pack would touch `ahead` elements further on."""
        array, (base, offsets) = self._arrays[access.buffer], self._place(access)
        per_line = 64 // array.itemsize
        lines = (o - constant_part(o) % per_line for vector in offsets for o in vector)
        for line in dict.fromkeys(lines):
            array.prefetch(base + run_time(ahead + line))

    def from_lane(self, axis: int, first: Int, vector: int, dtype: str) -> Expr:
        """Which lanes of a vector lie at least `first` steps along `axis`."""
        steps = [point[axis] for point in self._pattern.vectors[vector]]
        if known(first) and min(steps) >= first:
            return True
        limit = self._arithmetic.spread(typed(first, dtype))
        return keep(tirx.GE(self._arithmetic.constants(steps, dtype), limit))
