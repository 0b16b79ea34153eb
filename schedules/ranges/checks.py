"""Finds the row values that may overflow or underflow on the way to a result, and marks them.

The dust of an underflow matters only to a value that is itself tiny, and only if something then
magnifies it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

from tbekit.descriptors.dtypes import is_float
from tbekit.descriptors.sizes import most
from tbekit.schedules import nodes
from tbekit.schedules.formulas import op
from tbekit.schedules.nodes import Buffer, Check, Node, node
from tbekit.schedules.ordering import balanced
from tbekit.schedules.problem import Problem, Store
from tbekit.schedules.ranges import elements, reach
from tbekit.schedules.ranges.binary import FORMATS
from tbekit.schedules.ranges.reach import NO_DUST, Reach, Risk

_HARMLESS_BINADES = 3  # dust may grow this much before it counts as magnified, or shows in a result
_CONVERSIONS = ("cast", "round_to", "select", "checked", "single", "excused")
_MAGNIFYING = ("mul", "div", "sqrt", "log")
_FADING = ("mul", "div", "exp", "exp_nonpositive")
_SUMS = ("add", "sub", "min", "max", "larger", "abs", "fence", *_CONVERSIONS)


def with_checks(problems: Sequence[Problem]) -> Iterator[Problem]:
    """The problems, which run in order. What one saves for another may spill."""
    spilling: dict[Buffer, tuple[Buffer, Risk]] = {}
    for problem in problems:
        yield _Checker(problem, spilling).checked()


def doubt(problem: Problem) -> Node | None:
    """The flag that holds in a row that must be done again, if there can be one."""
    tests = [(n.args[0], n.attr, n.args[1:]) for n in problem.nodes if n.op == "checked"]
    tests += [(s.value, check, ()) for s in problem.stores if (check := s.access.buffer.spills)]
    failures = [op("not", passes(*test)) for test in dict.fromkeys(tests)]
    return balanced(lambda a, b: op("or", a, b), failures) if failures else None


def passes(value: Node, check: Check, excuses: Sequence[Node] = ()) -> Node:
    size = op("abs", value)
    small_enough = op("le", size, min(check.ceiling, 2.0 ** FORMATS[value.dtype].safe_power))
    if not check.floor:
        return small_enough
    large_enough = reduce(partial(op, "or"), excuses, op("ge", size, check.floor))
    return op("and", small_enough, large_enough)


class _Checker:
    def __init__(self, problem: Problem, spilling: dict[Buffer, tuple[Buffer, Risk]]) -> None:
        self._problem, self._spilling = problem, spilling
        self._count = most(problem.count(problem.reduced))
        self._users: dict[Node, list[Node]] = defaultdict(list)
        for value in problem.nodes:
            for arg in value.args:
                self._users[arg].append(value)
        # The least magnitude that a result's type holds, for the values that are only converted.
        self._stored: dict[Node, float] = {}
        for store in problem.row_stores:
            buffer = store.access.buffer
            for value in nodes.walk([store.value], lambda each: each.op in _CONVERSIONS):
                least = reach.of_type(buffer.dtype).low if not buffer.scratch else math.inf
                self._stored[value] = min(self._stored.get(value, math.inf), least)
        operands = (a for n in problem.nodes if n.op not in _CONVERSIONS for a in n.args)
        self._computed_on = set(nodes.walk(operands, lambda each: each.op in _CONVERSIONS))
        fading: set[Node] = set()  # elements that may have underflowed
        self._element_factors: set[Node] = set()
        for value in filter(problem.elements.__contains__, problem.nodes):
            if value.op == "mul" and not fading.isdisjoint(value.args):
                self._element_factors.update(value.args)
            if value.op in _FADING or (value.op in _SUMS and not fading.isdisjoint(value.args)):
                fading.add(value)
        self._risks: dict[Node, Risk] = {}
        self._done: dict[Node, Node] = {}
        self._hidden: dict[Node, Node | None] = {}  # flags: where an element has left its range

    def checked(self) -> Problem:
        problem = self._problem
        reduced: set[Node] = set()
        for value in problem.nodes:
            args = [self._done[arg] for arg in value.args]
            self._hidden[value] = self._hidden_in(value)
            self._risks[value] = risk = self._risk(value)
            self._done[value] = self._rebuilt(value, args, risk)
            # Plain elementwise work is left to IEEE's rules: no check there could be cheap.
            is_saved = value.op == "load" and value.attr.buffer in self._spilling
            if value.op in ("part", "single") or is_saved or not reduced.isdisjoint(value.args):
                reduced.add(value)
            is_row_value = value.op != "reduce" and value not in problem.elements
            is_computed = value in reduced or (problem.reduced and value.args)
            if is_row_value and value.dtype in FORMATS and is_computed:
                self._check(value, risk)
        return replace(problem, stores=tuple(map(self._store, problem.stores)))

    def _rebuilt(self, value: Node, args: Sequence[Node], risk: Risk) -> Node:
        attr = value.attr
        if value.op in ("single", "excused"):
            return args[0]
        if value.op == "load" and attr.buffer in self._spilling:
            attr = replace(attr, buffer=self._spilling[attr.buffer][0])
        if value.op == "reduce" and (flag := self._spoiler(value)):
            args = [elements.spoiled(args[0], self._redone(flag))]
        if value.op == "reduce" and (risk.overflows or risk.dust > NO_DUST):
            attr = replace(attr, check=Check(risk.floor(value.dtype)))
        return node(value.op, value.dtype, *args, attr=attr)

    def _steps(self, user: Node) -> dict[Node, elements.Step]:
        """For the elements among its arguments, if it can magnify or absorb their errors."""
        if user.op not in _MAGNIFYING or user.dtype not in FORMATS:
            return {}
        places = (n for n, arg in enumerate(user.args) if arg in self._problem.elements)
        return {user.args[n]: elements.step(user, n, self._risks) for n in places}

    def _hidden_in(self, value: Node) -> Node | None:
        if value not in self._problem.elements:
            return None
        own = (step.flag for step in self._steps(value).values())
        return elements.either([elements.inherited(value, self._hidden), *own])

    def _spoiler(self, reduction: Node) -> Node | None:
        passes_nan = reduction.attr.kind in ("add", "min", "max") and reduction.dtype in FORMATS
        return self._hidden[reduction.args[0]] if passes_nan else None

    def _redone(self, flag: Node) -> Node:
        """A flag on the problem's values, as one on their checked forms."""
        return nodes.substitute([flag], self._done)[0]

    def _check(self, value: Node, risk: Risk) -> None:
        users = self._users[value]
        shows = risk.dust > self._stored.get(value, math.inf) + _HARMLESS_BINADES
        tiny = shows or (risk.dust > NO_DUST and any(self._magnifies(u, value) for u in users))
        # Only here can an exact 0 be told from an underflow.
        is_exact = value.op in ("mul", "div") and all(
            self._risks[a].dust == NO_DUST for a in value.args
        )
        is_excusable = is_exact or value.op == "excused"
        tiny = tiny or (is_excusable and risk.dust > NO_DUST and value in self._computed_on)
        # A product sees to its own way, and so overflows only if its result does.
        is_product = value.op == "part" and value.args[0].attr.kind == "mul"
        is_source = value.op in ("part", "single", "load") and not is_product
        huge = risk.overflows and (is_source or any(u.op not in _CONVERSIONS for u in users))
        # Stored elements are not checked, so what multiplies their dust must leave it subnormal.
        digits = FORMATS[value.dtype].fraction_bits
        raises_dust = risk.reach.high > digits and value in self._element_factors
        if not (tiny or huge or raises_dust):
            return
        check = Check(
            risk.floor(value.dtype) if tiny else 0, 2.0**digits if raises_dust else math.inf
        )
        new, excuses = self._done[value], []
        if value.op == "excused":
            excuses = [self._done[value.args[1]]]
        elif is_exact:
            excuses = [op("eq", factor, 0) for factor in new.args[: 1 + (value.op == "mul")]]
        self._done[value] = node("checked", value.dtype, new, *excuses, attr=check)
        passing = Reach(math.log2(check.floor or 2.0**-1074), FORMATS[value.dtype].safe_power)
        self._risks[value] = Risk(risk.reach.within(passing), False, NO_DUST if tiny else risk.dust)

    def _store(self, store: Store) -> Store:
        risk, buffer = self._risks[store.value], store.access.buffer
        value, access = self._done[store.value], store.access
        # A check of its own has cleared the risk only for this problem.
        check = value.attr if value.op == "checked" else None
        is_risky = check or risk.overflows or risk.dust > NO_DUST
        if (
            buffer.scratch
            and is_risky
            and store in self._problem.row_stores
            and self._problem.reduced
        ):
            floor = max(check.floor if check else 0, risk.floor(value.dtype))
            access = replace(access, buffer=buffer.spilling(Check(floor)))
            dust = math.log2(floor) - FORMATS[value.dtype].fraction_bits - 1 if floor else NO_DUST
            self._spilling[buffer] = access.buffer, Risk(reach.of_type(value.dtype), True, dust)
        return Store(access, value)

    def _magnifies(self, user: Node, value: Node) -> bool:
        if user.op in _SUMS or user.op in ("reduce", "exp", "exp_nonpositive"):
            return False
        return not is_float(user.dtype) or self._gain(user, value) > _HARMLESS_BINADES

    def _gain(self, user: Node, value: Node) -> float:
        """The binades by which a constant factor or a count moves an error in `value`."""
        if user.op not in ("mul", "div") or user.args[0] is user.args[1]:
            return math.inf
        other = user.args[user.args[0] is value]
        if other.op == "const":
            factor = reach.of_operation(other, ())
        elif other.op == "cast" and not is_float(other.args[0].dtype):
            factor = reach.of_type(other.args[0].dtype)
        else:
            return math.inf
        return (
            factor.high if user.op == "mul" else -factor.low if other is user.args[1] else math.inf
        )

    def _risk(self, value: Node) -> Risk:
        if not is_float(value.dtype):
            return Risk(reach.of_type(value.dtype))
        if value.op == "load" and value.attr.buffer in self._spilling:
            return self._spilling[value.attr.buffer][1]
        if value.op == "part":
            plain = value.args[0].attr.kind
            return self._risks[value.args[0]] if plain else Risk(reach.of_type(value.dtype))
        args = [self._risks[arg] for arg in value.args]
        if value.op == "reduce":
            terms = replace(args[0], overflows=True) if self._spoiler(value) else args[0]
            return self._risk_of_reduction(value, terms)
        free, held = reach.of_operation(value, [a.reach for a in args]), reach.of_type(value.dtype)
        dust = max((self._carried_dust(value, arg) for arg in value.args), default=NO_DUST)
        narrows = value.op == "cast" and value.args[0].dtype == "float64"
        if (value.op in ("mul", "div", "exp") or narrows) and free.low < 1 - FORMATS[
            value.dtype
        ].bias:
            dust = max(dust, held.low - 1)
        overflows = free.high > held.high or any(arg.overflows for arg in args)
        return Risk(free.within(held), overflows, dust)

    def _carried_dust(self, user: Node, value: Node) -> float:
        """A row value has been checked before it is magnified."""
        if step := self._steps(user).get(value):
            return step.dust
        dust = self._risks[value].dust
        if user in self._problem.elements and value not in self._problem.elements:
            return NO_DUST
        gain = 0 if user.op in _SUMS else self._gain(user, value)
        return dust + gain if gain <= _HARMLESS_BINADES else NO_DUST

    def _risk_of_reduction(self, reduction: Node, terms: Risk) -> Risk:
        kind, held = reduction.attr.kind, reach.of_type(reduction.dtype)
        if kind == "mul":
            is_safe = nodes.is_whole(reduction.args[0])  # it never comes back into range
            return Risk(held) if is_safe else Risk(held, True, held.low - 1)
        if kind != "add":
            return terms if kind else Risk(held)
        total = reach.of_sum(terms.reach, self._count)
        if {arm.op for arm in nodes.arms(reduction.args[0])} - {"const"} == {"exp_nonpositive"}:
            return Risk(total._replace(low=0))  # the maximum's own term is 1
        dust = terms.dust + math.log2(max(self._count, 1))
        return Risk(total.within(held), terms.overflows or total.high > held.high, dust)
