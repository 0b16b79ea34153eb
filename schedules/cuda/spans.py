"""The values that one thread computes for a vector's worth of neighbouring elements."""

from collections.abc import Callable, Sequence

from tbekit.schedules.arithmetic import Values
from tbekit.schedules.control import Expr, Flag, Int, all_of, bind, position, typed
from tbekit.schedules.cuda.arithmetic import ScalarArithmetic
from tbekit.schedules.cuda.memory import Loaded, Memory
from tbekit.schedules.nodes import Access, Node
from tbekit.schedules.problem import Store

_ARITHMETIC = ScalarArithmetic()


class Span:
    """The values of `count` neighbours on the innermost axis, from the coordinates `at`.

    `given(node, lane)` supplies values that were computed elsewhere, and None for the rest.
    """

    def __init__(
        self,
        memory: Memory,
        at: Sequence[Int],
        count: int,
        real: Flag,
        given: Callable[[Node, int], Expr | None] = lambda node, lane: None,
    ) -> None:
        self._memory, self.at, self._count, self.real, self._given = memory, at, count, real, given
        self._loaded: dict[Access, Loaded] = {}
        self.lanes = [self._values(lane) for lane in range(count)]

    def _values(self, lane: int) -> Values:
        return Values(_ARITHMETIC, lambda node: self._leaf(node, lane))

    def _leaf(self, node: Node, lane: int) -> Expr | None:
        value = self._given(node, lane)
        if value is None and node.op == "index":
            at = [*self.at[:-1], self.at[-1] + lane]
            return bind(typed(position(node.attr, at, node.dtype), node.dtype))
        if value is None and node.op == "load":
            return self.fetch(node.attr).element(lane, _ARITHMETIC)
        return value

    def fetch(self, access: Access) -> Loaded:
        if access not in self._loaded:
            self._loaded[access] = self._memory.load(access, self.at, self._count)
        return self._loaded[access]

    def compute(self, node: Node) -> list[Expr]:
        return [lane[node] for lane in self.lanes]

    def forget_all_but_loads(self) -> None:
        self._loaded = {access: loaded.disguised() for access, loaded in self._loaded.items()}
        self.lanes = [self._values(lane) for lane in range(self._count)]

    def store(self, store: Store, live: Flag) -> None:
        values = self.compute(store.value)
        self._memory.store(store.access, self.at, values, all_of(live, self.real))
