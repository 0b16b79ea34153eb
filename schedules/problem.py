"""A problem: kept and reduced axes, and the values to store over them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tbekit.descriptors.dtypes import itemsize
from tbekit.descriptors.sizes import Extent, is_fixed, largest, smallest
from tbekit.schedules import nodes
from tbekit.schedules.nodes import Access, Affine, Buffer, Node, Remap


@dataclass(frozen=True)
class Axis:
    extent: Any
    reduced: bool
    # Set on an axis cut in uneven chunks: its extent in the last one. The chunks are counted by
    # the axis just before it.
    last_extent: Any = None

    @property
    def extents(self) -> tuple[Any, ...]:
        return (self.extent,) if self.last_extent is None else (self.extent, self.last_extent)

    @property
    def shortest(self) -> Any:
        return smallest(*self.extents)

    @property
    def longest(self) -> Any:
        return largest(*self.extents)


@dataclass(frozen=True)
class Store:
    access: Access
    value: Node


@dataclass(frozen=True)
class Sweep:
    """One pass over the reduced axes. It needs only the results of earlier sweeps."""

    reductions: tuple[Node, ...]
    stores: tuple[Store, ...]

    @property
    def roots(self) -> list[Node]:
        sources = [source for reduction in self.reductions for source in reduction.args]
        return sources + [store.value for store in self.stores]


@dataclass(frozen=True)
class Problem:
    """Axes run from the outermost in memory to the innermost.

    A row is one position on the kept axes. A node is an element value if it changes within a row,
    and a row value otherwise.
    """

    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]

    @cached_property
    def kept(self) -> tuple[int, ...]:
        return tuple(index for index, axis in enumerate(self.axes) if not axis.reduced)

    @cached_property
    def reduced(self) -> tuple[int, ...]:
        return tuple(index for index, axis in enumerate(self.axes) if axis.reduced)

    def count(self, axes: Iterable[int]) -> Any:
        return math.prod(self.axes[axis].extent for axis in axes)

    @property
    def size(self) -> Any:
        return self.count(range(len(self.axes)))

    @cached_property
    def is_fixed(self) -> bool:
        """Whether every extent is known now."""
        return all(is_fixed(*axis.extents) for axis in self.axes)

    def counts_chunks(self, axis: int) -> bool:
        """Whether the extent of the next axis depends on the position along this one."""
        return axis + 1 < len(self.axes) and self.axes[axis + 1].last_extent is not None

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(nodes.walk(store.value for store in self.stores))

    @cached_property
    def accesses(self) -> tuple[Access, ...]:
        loads = [node.attr for node in self.nodes if node.op == "load"]
        return (*loads, *(store.access for store in self.stores))

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(access.buffer for access in self.accesses))

    @cached_property
    def affines(self) -> tuple[Affine, ...]:
        read = [affine for node in self.nodes for affine in nodes.affines_of(node)]
        return (*read, *(affine for store in self.stores for affine in store.access.affines()))

    def bytes_moved(self, access: Access) -> Any:
        axes = (axis for axis, stride in enumerate(access.address.strides) if stride)
        return self.count(axes) * itemsize(access.buffer.dtype)

    @cached_property
    def traffic(self) -> Any:
        return sum(map(self.bytes_moved, self.accesses))

    @cached_property
    def full_accesses(self) -> tuple[Access, ...]:
        """The accesses that move along every axis, and so carry the traffic."""
        return tuple(access for access in self.accesses if all(access.address.strides))

    @cached_property
    def full_loads(self) -> tuple[Node, ...]:
        return tuple(n for n in self.nodes if n.op == "load" and n.attr in self.full_accesses)

    @cached_property
    def dense_accesses(self) -> tuple[Access, ...]:
        """The only accesses to their buffers that run through memory in the order of the axes."""
        strides = [1]
        for axis in self.axes[:0:-1]:
            # Chunks are `extent` apart, and together as long as the axis they were cut from.
            strides.insert(0, strides[0] * axis.extent)
        for index, axis in enumerate(self.axes):
            if axis.last_extent is not None:
                if not self.is_fixed:
                    return ()
                short = (axis.extent - axis.last_extent) * strides[index]
                whole = strides[index - 1] * self.axes[index - 1].extent
                strides[: index - 1] = [s // whole * (whole - short) for s in strides[: index - 1]]
        buffers = [access.buffer for access in self.accesses]
        return tuple(
            access
            for access in self.accesses
            if list(access.address.strides) == strides
            and not (access.guards or access.buffer.scratch)
            and buffers.count(access.buffer) == 1
        )

    @cached_property
    def elements(self) -> frozenset[Node]:
        found: set[Node] = set()
        for node in self.nodes:
            moves = any(affine.moves_along(self.reduced) for affine in nodes.affines_of(node))
            if moves or (node.op != "reduce" and not found.isdisjoint(node.args)):
                found.add(node)
        return frozenset(found)

    @cached_property
    def depths(self) -> dict[Node, int]:
        """How many sweeps must finish before each node is known."""
        depths: dict[Node, int] = {}
        for node in self.nodes:
            depths[node] = max(map(depths.__getitem__, node.args), default=0)
            depths[node] += node.op == "reduce"
        return depths

    @cached_property
    def row_stores(self) -> tuple[Store, ...]:
        return tuple(s for s in self.stores if not s.access.address.moves_along(self.reduced))

    @cached_property
    def sweeps(self) -> tuple[Sweep, ...]:
        reductions = [node for node in self.nodes if node.op == "reduce"]
        stores = [store for store in self.stores if store not in self.row_stores]
        sweeps = (
            Sweep(
                tuple(node for node in reductions if self.depths[node] == depth + 1),
                tuple(store for store in stores if self.depths[store.value] == depth),
            )
            for depth in range(max(self.depths.values(), default=0) + 1)
        )
        return tuple(sweep for sweep in sweeps if sweep.roots)

    def condition(self, sweep: Sweep) -> Node | None:
        """The flag of the rows that need a sweep, if in the others it only sums zeros."""
        terms = sweep.roots
        sums = not sweep.stores and all(each.attr.kind == "add" for each in sweep.reductions)
        if not (sums and all(t.op == "select" and nodes.is_zero(t.args[2]) for t in terms)):
            return None
        flag, *others = {term.args[0] for term in terms}
        return None if others or flag in self.elements or not self.depths[flag] else flag

    def row_inputs(self, sweep: Sweep) -> list[Node]:
        """The row values that a sweep reads."""
        reached = nodes.walk(sweep.roots, lambda node: not self.is_row_value(node))
        return list(filter(self.is_row_value, reached))

    def is_row_value(self, node: Node) -> bool:
        """Whether a node is computed once for a row. Constants and flags are cheaper to redo."""
        return not (node in self.elements or node.op == "const" or node.dtype == "bool")

    def work(self, sweep: Sweep, done: Iterable[Node] = ()) -> list[Node]:
        """The element values that a sweep computes, if those in `done` are at hand."""
        inside = self.elements.difference(done).__contains__
        return list(filter(inside, nodes.walk(sweep.roots, inside)))

    def with_values(self, values: Sequence[Node]) -> "Problem":
        stores = (Store(old.access, new) for old, new in zip(self.stores, values, strict=True))
        return replace(self, stores=tuple(stores))

    def rewritten(self, rule: Callable[[Node], Node]) -> "Problem":
        return self.with_values(nodes.rewrite([store.value for store in self.stores], rule))

    def over(self, axes: Iterable[Axis], remap: Remap) -> "Problem":
        """The same stores over other axes."""
        moved = self.rewritten(lambda node: nodes.remapped(node, remap))
        stores = (Store(store.access.remapped(remap), store.value) for store in moved.stores)
        return Problem(tuple(axes), tuple(stores))

    def resized(self, change: Callable[[Extent], Extent]) -> "Problem":
        """The problem with `change` applied to every extent, stride and offset."""
        axes = (
            Axis(change(axis.extent), axis.reduced, axis.last_extent and change(axis.last_extent))
            for axis in self.axes
        )
        return self.over(axes, lambda a: Affine(tuple(map(change, a.strides)), change(a.offset)))
