"""Skipping the terms that cannot win, in a reduction that chooses one, such as arg-max.

Finding that none wins takes one comparison for each vector, and finding which does takes five
instructions. A long row seldom has a new leader.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from tvm import tirx
from tvm.tirx.script import builder as T

from tbekit.schedules.control import Expr, Variable, bind, equal, typed, when
from tbekit.schedules.cpu.arithmetic import VectorArithmetic
from tbekit.schedules.cpu.stops import Stop
from tbekit.schedules.cpu.totals import Key, Terms
from tbekit.schedules.folding import RunningTotal, StateVariable
from tbekit.schedules.ordering import balanced

# A new leader is followed by this many trees without a test, and by twice as many each time that
# the very next test fails too. Testing every tree made a sorted row 3.5 times slower on Zen 3.
_UNTESTED_TREES = 8


class Leaders:
    """The best term so far of each row of a cell, in every lane."""

    def __init__(self, running: Mapping[Key, RunningTotal], arithmetic: VectorArithmetic) -> None:
        self._running, self._arithmetic = running, arithmetic
        self._best = {key: StateVariable(total.state()) for key, total in running.items()}
        self._untested = Variable(typed(_UNTESTED_TREES, "int64"))
        self._next_untested = Variable(typed(_UNTESTED_TREES, "int64"))

    def contested(
        self, stops: Sequence[Stop], terms_at: Callable[[Sequence[Stop]], Terms]
    ) -> Iterator[list[Stop]]:
        """A branch in which these stops must be added to the running totals."""
        untested = self._untested
        for _ in when(equal(untested.get(), 0)):
            count = self._next_untested.get()
            self._next_untested.set(typed(_UNTESTED_TREES, "int64"))
            for _ in when(tirx.Not(self._all_lose(terms_at(stops)))):
                untested.set(count)
                self._next_untested.set(2 * count)
        for _ in when(untested.get() > 0):
            yield self._anew(stops)
            untested.set(untested.get() - 1)
            for _ in when(equal(untested.get(), 0)):
                self._catch_up()

    def _all_lose(self, terms: Terms) -> Expr:
        tests = []
        for key, total in self._running.items():
            best = self._best[key].get()
            tests += [total.fold.keeps_first(best, term) for term in terms[key]]
        return T.call_llvm_pure_intrin("bool", "llvm.vector.reduce.and", balanced(tirx.And, tests))

    def _anew(self, stops: Sequence[Stop]) -> list[Stop]:
        """From a start that LLVM does not recognise, or it would spill the tested terms."""
        first = stops[0].start
        start = VectorArithmetic(self._arithmetic.processor, 1).fenced(typed(first, "int64"))
        return [replace(stop, start=bind(start + (stop.start - first))) for stop in stops]

    def _catch_up(self) -> None:
        for key, total in self._running.items():
            best = key.totals.across_lanes([total.state()])
            self._best[key].set(tuple(map(self._arithmetic.spread, best)))
