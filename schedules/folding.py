"""Combining the terms of one reduction: balanced trees, and a wide running total."""

import copy
from collections.abc import Sequence

from tvm import tirx

from tbekit.descriptors.dtypes import itemsize
from tbekit.descriptors.sizes import is_fixed, surely
from tbekit.schedules.arithmetic import Arithmetic, Values
from tbekit.schedules.control import Expr, Flag, Variable, keep, known
from tbekit.schedules.nodes import Node, is_float32_sum, node, walk
from tbekit.schedules.ordering import balanced
from tbekit.schedules.problem import Problem

State = tuple[Expr, ...]  # one value for each accumulator of a reduction

# A float32 sum is within 1e-6 if no term passes through more roundings than this.
MOST_ROUNDINGS = 16
# The trees before and after a running total use most of them, so a total that takes more updates
# than this is carried in float64.
MOST_FLOAT32_UPDATES = 6


class Fold:
    """Terms are combined in a tree, the trees in a running total, and totals into the result."""

    def __init__(
        self, arithmetic: Arithmetic, problem: Problem, reduction: Node, updates: int
    ) -> None:
        self._arithmetic, self._combiner = arithmetic, reduction.attr
        self.reduction = reduction
        self.term_types = [source.dtype for source in reduction.args]
        self.result_types = [result.dtype for result in self._combiner.results]
        self.widens = is_float32_sum(reduction) and updates > MOST_FLOAT32_UPDATES
        self.total_types = ["float64"] if self.widens else self.result_types
        self._earlier = _earlier_tests(problem, reduction)
        self._position, self._position_stride = _selected_position(problem, reduction)

    @property
    def finds_position(self) -> bool:
        return self._position is not None

    def using(self, arithmetic: Arithmetic) -> "Fold":
        """The same reduction on vectors of another length."""
        other = copy.copy(self)
        other._arithmetic = arithmetic
        return other

    def unwidened(self) -> "Fold":
        """The same reduction, for a total that takes few updates."""
        other = copy.copy(self)
        other.widens, other.total_types = False, self.result_types
        return other

    def in_float64(self) -> "Fold":
        """The same sum, with totals that also meet in float64."""
        other = copy.copy(self)
        other.total_types = other.result_types = ["float64"]
        return other

    def identity(self, dtypes: Sequence[str]) -> State:
        pairs = zip(self._combiner.identities, dtypes, strict=True)
        return tuple(self._arithmetic.constant(value, dtype) for value, dtype in pairs)

    def converted(self, state: State, dtypes: Sequence[str]) -> State:
        return tuple(map(self._arithmetic.cast, state, dtypes))

    def masked(self, state: State, counts: Flag, dtypes: Sequence[str]) -> State:
        """A term, or the identity where it repeats one that is counted elsewhere."""
        if (known(counts) and counts) or self._combiner.idempotent:
            return state
        pairs = zip(state, self.identity(dtypes), strict=True)
        return tuple(keep(tirx.Select(counts, value, identity)) for value, identity in pairs)

    def combine(self, a: State, b: State, dtypes: Sequence[str], ordered: bool = False) -> State:
        """`ordered` promises that all of a's terms come before all of b's in the row."""
        if self._combiner.kind:
            return (self._arithmetic.apply(self._combiner.kind, dtypes[0], (*a, *b)),)

        values = self._with_operands(a, b, ordered)
        return tuple(values[result] for result in self._combiner.results)

    def keeps_first(self, a: State, b: State) -> Expr:
        """For a combiner that chooses, and an `a` that comes before `b`."""
        return self._with_operands(a, b, ordered=True)[self._combiner.choice]

    def _with_operands(self, a: State, b: State, ordered: bool) -> Values:
        def given(value: Node) -> Expr | None:
            if value.op == "operand":
                return (a, b)[value.attr[0]][value.attr[1]]
            if ordered and value in self._earlier:
                return self._arithmetic.constant(True, "bool")
            return None

        return Values(self._arithmetic, given)

    def of_terms(self, terms: Sequence[State], apart: int | None = None) -> State:
        """Combine terms that are in row order, and `apart` steps from each other if evenly so."""
        if apart and len(terms) > 2 and self._position is not None:
            return self._of_numbered(terms, self._position, apart)
        op = self._combiner.on_terms
        if op and all(source.op == "const" for source in self.reduction.args[1:]):
            first = self._arithmetic.combined(op, self.term_types[0], [term[0] for term in terms])
            return (first, *terms[0][1:])
        return self.tree(terms, self.term_types, ordered=True)

    def _of_numbered(self, terms: Sequence[State], place: int, apart: int) -> State:
        """Take each term's number through the tree in place of its position.

        Numbers are constants, and as wide as the values that choose among them.
        """
        arithmetic, dtype = self._arithmetic, self.term_types[place]
        choosing = [*self.term_types[:place], *self.term_types[place + 1 :]] or [dtype]
        narrow = f"int{8 * min(map(itemsize, choosing))}"
        numbered = [
            (*term[:place], arithmetic.constant(number, narrow), *term[place + 1 :])
            for number, term in enumerate(terms)
        ]
        best = list(self.tree(numbered, self.term_types, ordered=True))
        step = arithmetic.constant(apart * self._position_stride, dtype)
        best[place] = keep(terms[0][place] + arithmetic.cast(best[place], dtype) * step)
        return tuple(best)

    def tree(self, states: Sequence[State], dtypes: Sequence[str], ordered: bool = False) -> State:
        if kind := self._combiner.kind:
            return (self._arithmetic.combined(kind, dtypes[0], [value for (value,) in states]),)
        return tuple(balanced(lambda a, b: self.combine(a, b, dtypes, ordered), states))


class StateVariable:
    """A state that loops and branches can update."""

    def __init__(self, state: State) -> None:
        self._variables = list(map(Variable, state))

    def get(self) -> State:
        return tuple(variable.get() for variable in self._variables)

    def set(self, state: State) -> None:
        for variable, value in zip(self._variables, state, strict=True):
            variable.set(value)


class RunningTotal:
    """A total in registers. One that is updated inside a loop needs a `start`."""

    def __init__(self, fold: Fold, start: State | None) -> None:
        self.fold = fold
        self._total = StateVariable(start) if start else None

    def state(self) -> State:
        return self._total.get() if self._total else ()

    def restart(self) -> None:
        if self._total:
            self._total.set(self.fold.identity(self.fold.total_types))

    def add(
        self, terms: Sequence[State], come_later: bool = True, apart: int | None = None
    ) -> None:
        """Add terms that are in row order among themselves."""
        fold = self.fold
        more = fold.converted(fold.of_terms(terms, apart), fold.total_types)
        if self._total:
            self._total.set(fold.combine(self.state(), more, fold.total_types, ordered=come_later))
        else:
            self._total = StateVariable(more)


def _earlier_tests(problem: Problem, reduction: Node) -> set[Node]:
    """The combiner's tests `left <= right` on an accumulator that holds a position in the row."""
    tests = set()
    for place, source in enumerate(reduction.args):
        if source.op == "index" and _increases(problem, source):
            sides = (node("operand", source.dtype, attr=(side, place)) for side in (0, 1))
            tests.add(node("le", "bool", *sides))
    return tests


def _selected_position(problem: Problem, reduction: Node) -> tuple[int | None, int]:
    """The accumulator that holds a position along the one reduced axis, and that axis's stride.

    In an ordered tree, the combiner must only pass it on.
    """
    for place, source in enumerate(reduction.args):
        if source.op != "index" or len(problem.reduced) != 1:
            continue
        sides = tuple(node("operand", source.dtype, attr=(side, place)) for side in (0, 1))
        users = {n for n in walk(reduction.attr.results) if not set(sides).isdisjoint(n.args)}
        result, stride = reduction.attr.results[place], source.attr.strides[problem.reduced[0]]
        selects = result.op == "select" and result.args[1:] == sides
        if selects and users <= {result, node("le", "bool", *sides)} and is_fixed(stride):
            return (place, stride) if stride > 0 else (None, 0)
    return None, 0


def _increases(problem: Problem, index: Node) -> bool:
    reach = 0
    for axis in reversed(problem.reduced):
        if not surely(index.attr.strides[axis] >= reach):
            return False
        reach += index.attr.strides[axis] * (problem.axes[axis].longest - 1)
    return True
