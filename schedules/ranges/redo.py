"""The problem that a doubtful row is done again as: the same graph, in wide numbers."""

from collections.abc import Iterator
from dataclasses import replace

from tbekit.descriptors.dtypes import is_float
from tbekit.descriptors.sizes import most
from tbekit.schedules import nodes
from tbekit.schedules.formulas import TESTS, op, select
from tbekit.schedules.nodes import Access, Node, cast, node
from tbekit.schedules.problem import Problem, Store
from tbekit.schedules.ranges import reach, wide
from tbekit.schedules.ranges.binary import FORMATS
from tbekit.schedules.ranges.checks import passes
from tbekit.schedules.ranges.elements import SPOILED
from tbekit.schedules.ranges.wide import Wide

_PLAIN_NAMES = {"exp_nonpositive": "exp", "larger": "max", "flushing_mul": "mul"}
_MOST_SPILLED_POWER = 2**23  # which a float32 holds exactly


def redo(problem: Problem) -> Problem:
    """It has the stores that a failed check puts in doubt, and no others."""
    doubted: set[Node] = set()
    for value in problem.nodes:
        is_source = value.op == "checked" or (value.op == "reduce" and value.attr.check)
        if is_source or not doubted.isdisjoint(value.args):
            doubted.add(value)
    stores = [s for s in problem.stores if s.value in doubted or s.access.buffer.spills]
    widening = _Widening(most(problem.count(problem.reduced)))
    for value in nodes.walk(store.value for store in stores):
        widening.add(value)
    return replace(problem, stores=tuple(new for old in stores for new in widening.stores(old)))


def _spilled(access: Access) -> list[Access]:
    """Where the fraction and the power lie, after the plain values."""
    address, count = access.address, access.buffer.size // 3
    return [
        replace(access, address=replace(address, offset=address.offset + n * count)) for n in (1, 2)
    ]


class _Widening:
    def __init__(self, count: int) -> None:
        self._count = count
        self._wide: dict[Node, Wide] = {}  # floats
        self._other: dict[Node, Node] = {}

    def stores(self, store: Store) -> Iterator[Store]:
        dtype = store.value.dtype
        yield Store(store.access, self._narrowed(store.value))
        if store.access.buffer.spills:
            fraction, power = wide.near_and_rest(self._wide[store.value], 0)
            power = op("max", op("min", power, _MOST_SPILLED_POWER), -_MOST_SPILLED_POWER)
            yield from map(
                Store, _spilled(store.access), (cast(fraction, dtype), cast(power, dtype))
            )

    def add(self, value: Node) -> None:
        """Its arguments have been added."""
        if value.op == "reduce":
            self._add_results(value)
        elif value.op != "part" and is_float(value.dtype):
            self._wide[value] = self._float(value)
        elif value.op in TESTS and value.args[0] in self._wide:
            self._other[value] = wide.compared(value.op, *map(self._wide.__getitem__, value.args))
        elif value.op == "isnan":
            self._other[value] = node("isnan", "bool", self._wide[value.args[0]].fraction)
        elif value.op != "part":
            self._other[value] = self._as_it_was(value)

    def _narrowed(self, value: Node) -> Node:
        return (
            self._other[value] if value in self._other else self._wide[value].narrowed(value.dtype)
        )

    def _as_it_was(self, value: Node) -> Node:
        return node(value.op, value.dtype, *map(self._narrowed, value.args), attr=value.attr)

    def _float(self, value: Node) -> Wide:
        name = _PLAIN_NAMES.get(value.op, value.op)
        reaches = [
            self._wide[a].reach if a in self._wide else reach.of_type(a.dtype) for a in value.args
        ]
        free = reach.of_operation(value, reaches)
        args = [self._wide[arg] for arg in value.args if arg in self._wide]
        if name in ("cast", "checked", "single") and args:
            return args[0]
        if name == "select" and value.attr == SPOILED:
            return args[1]
        if name == "select":
            return wide.chosen(self._other[value.args[0]], args[0], args[1], free)
        if name == "scaled":
            return wide.shifted(args[0], self._other[value.args[1]])
        if name in wide.OPERATIONS:
            return wide.applied(name, args, free)
        plain = wide.widened(self._as_it_was(value), free.within(reach.of_type(value.dtype)))
        if name != "load" or not (check := value.attr.buffer.spills):
            return plain
        # Only a row that was done again has spilled, so the rest of that memory holds anything.
        fraction, power = (node("load", value.dtype, attr=at) for at in _spilled(value.attr))
        is_plain = passes(value, check)
        power = cast(select(is_plain, 0, power), "int32")
        return wide.shifted(wide.widened(select(is_plain, value, fraction), reach.ANYTHING), power)

    def _add_results(self, reduction: Node) -> None:
        combiner, results = reduction.attr, nodes.parts(reduction)
        kind = _PLAIN_NAMES.get(combiner.kind, combiner.kind)
        terms = self._wide.get(reduction.args[0])
        if terms and combiner.on_terms:  # a long product, with its power beside it
            whole = wide.product(wide.shifted(terms, self._other[reduction.args[1]]))
            fraction, power = wide.near_and_rest(whole, 0)
            self._wide[results[0]] = Wide(fraction)
            self._other[results[1]] = cast(power, results[1].dtype)
        elif terms and kind == "add":
            self._wide[results[0]] = wide.total(terms, reach.of_sum(terms.reach, self._count))
        elif terms and kind == "mul":
            self._wide[results[0]] = wide.product(terms)
        elif terms and kind in ("min", "max"):
            self._wide[results[0]] = wide.extreme(kind, combiner.identities[0], terms)
        else:
            for old, new in zip(results, nodes.parts(self._as_it_was(reduction)), strict=True):
                if old.dtype in FORMATS:
                    self._wide[old] = wide.widened(new, reach.of_type(old.dtype))
                else:
                    self._other[old] = new
