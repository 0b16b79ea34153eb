"""Computes sizes in the host code of a call."""

import math
from collections.abc import Callable, Mapping

from tvm import tirx
from tvm.tirx.script import builder as T

from tbekit.descriptors.sizes import Atom, Derived, Extent, Size
from tbekit.schedules.control import Expr, Int, keep, typed


def _unsigned(value: Expr) -> Expr:
    return value.astype("uint64")


def _power_of_two_below(value: Expr) -> Expr:
    one = typed(1, "int64")
    zeros = T.call_llvm_pure_intrin("int64", "llvm.ctlz", tirx.max(value, one), False)
    return one << (63 - zeros)


_OPERATIONS: dict[str, Callable[..., Expr]] = {
    "div": lambda a, b: tirx.Div(_unsigned(a), _unsigned(tirx.max(b, 1))).astype("int64"),
    "min": tirx.Min,
    "max": tirx.Max,
    "same": lambda a: a,
    "power": _power_of_two_below,
    "choose": lambda flag, a, b: tirx.Select(flag > 0, a, b),
    "ge": lambda a, b: tirx.GE(a, b).astype("int64"),
    "and": tirx.expr.BitwiseAnd,
}


class HostSizes:
    """Gives a size's value. Each is computed once, so make a new one in each branch of the code."""

    def __init__(self, dimensions: Mapping[Atom, Expr]) -> None:
        self._known = dict(dimensions)

    def __call__(self, extent: Extent) -> Int:
        if not isinstance(extent, Size):
            return int(extent)
        terms = extent.terms.items()
        return sum(math.prod(map(self._atom, f), start=typed(c, "int64")) for f, c in terms)

    def _atom(self, atom: Atom) -> Expr:
        if isinstance(atom, Derived) and atom not in self._known:
            args = (typed(self(arg), "int64") for arg in atom.args)
            self._known[atom] = keep(_OPERATIONS[atom.op](*args))
        return self._known[atom]
