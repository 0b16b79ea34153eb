"""Loops, branches and index arithmetic for emitters, over numbers or run-time expressions alike.

`loop` and `when` are used as `for` statements. Their body is emitted once, or not at all if it is
known never to run.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from typing import Any

import tvm
from tvm import tirx
from tvm.tirx.script import builder as T

from tbekit.descriptors.sizes import Extent, Size, constant_part, divisor
from tbekit.runtime.lifetime import checkpoint
from tbekit.schedules.nodes import Affine
from tbekit.schedules.problem import Problem
from tbekit.schedules.tensors import dtype_of

Expr = Any  # a TVM expression
Int = Any  # a Python int, or a TVM expression that is never negative
Flag = Any  # a Python bool, or a TVM expression

_parameters: ContextVar[dict[Size, Expr]] = ContextVar("parameters")


@contextmanager
def size_parameters() -> Iterator[dict[Size, Expr]]:
    """Collects the sizes that the code built inside reads, each with its int64 variable."""
    token = _parameters.set({})
    try:
        yield _parameters.get()
    finally:
        _parameters.reset(token)


def with_parameters(function: Any, variables: Iterable[Expr]) -> Any:
    parameters = [*function.params, *variables]
    return tirx.PrimFunc(parameters, function.body, function.ret_type, attrs=function.attrs)


def run_time(extent: Extent, dtype: str = "int64") -> Int:
    """An extent's value. Sizes that differ by a constant factor or term share a parameter."""
    if not isinstance(extent, Size):
        return extent
    constant = constant_part(extent)
    factor = divisor(extent - constant)
    shared = Size({factors: c // factor for factors, c in extent.terms.items() if factors})
    parameters = _parameters.get()
    parameters.setdefault(shared, tirx.Var(f"size{len(parameters)}", "int64"))
    return parameters[shared].astype(dtype) * factor + constant


def position(affine: Affine, at: Sequence[Int], dtype: str = "int64") -> Int:
    """The value of an affine function at coordinates that may be run-time expressions."""
    pairs = zip(at, affine.strides, strict=True)
    steps = (cast(c, dtype) * run_time(s, dtype) for c, s in pairs if s)
    return sum(steps) + run_time(affine.offset, dtype)


def known(value: Int) -> bool:
    return isinstance(value, int)


def bind(index: Int) -> Int:
    """Compute a position or a test on positions here, once."""
    return index if isinstance(index, int | tvm.ir.Var | tirx.IntImm) else T.Bind(index)


def keep(value: Expr) -> Expr:
    """Compute a value of the data here, once.

    It passes through a register-sized buffer, because TVM analyses whatever is bound to a name:
    slowly on long chains, and with errors on vector comparisons and on divisions by zero.
    """
    checkpoint()
    if isinstance(value, tvm.ir.Var | tirx.IntImm | tirx.FloatImm | tirx.Broadcast):
        return value
    if dtype_of(value).startswith("boolx"):  # no buffer holds these
        return value
    return Variable(value).peek()


def cast(value: Int, dtype: str) -> Int:
    return value if known(value) else value.astype(dtype)


def typed(value: Int, dtype: str) -> Expr:
    return tirx.const(value, dtype) if known(value) else value.astype(dtype)


def _by_reciprocal(a: Expr, b: Size) -> Expr:
    """a // b for an int32, by two multiplications. The reciprocal is worked out once in a call."""
    reciprocal, wide = (
        run_time(2**62 // b + 1).astype("uint64"),
        a.astype("uint32").astype("uint64"),
    )
    low, high = (half.astype("uint32").astype("uint64") for half in (reciprocal, reciprocal >> 32))
    return bind((wide * high + (wide * low >> 32) >> 30).astype("int32"))


def _divide(operation: Any, a: Int, b: Int) -> Expr:
    if isinstance(b, Size) and not known(a) and dtype_of(a) == "int32":
        quotient = _by_reciprocal(a, b)
        return quotient if operation is tirx.Div else bind(a - quotient * run_time(b, "int32"))
    b = run_time(b)
    dtype = dtype_of(b if known(a) else a)
    # Unsigned division by a constant needs no sign correction.
    return bind(operation(typed(a, "u" + dtype), typed(b, "u" + dtype)).astype(dtype))


def div(a: Int, b: Int) -> Int:
    """Like `mod` and `digits`, it also divides by a Size."""
    if known(b) and (known(a) or b == 1):
        return a // b if known(a) else a
    return _divide(tirx.Div, a, b)


def mod(a: Int, b: Int) -> Int:
    if known(b) and (known(a) or b == 1):
        return a % b if known(a) else 0
    return _divide(tirx.Mod, a, b)


def minimum(a: Int, b: Int) -> Int:
    return min(a, b) if known(a) and known(b) else bind(tirx.min(a, b))


def choose(flag: Flag, a: Int, b: Int, dtype: str) -> Int:
    if known(flag):
        return a if flag else b
    return bind(tirx.Select(flag, typed(a, dtype), typed(b, dtype)))


def all_of(*flags: Flag) -> Flag:
    if any(known(flag) and not flag for flag in flags):
        return False
    unknown = [flag for flag in flags if not known(flag)]
    return bind(reduce(tirx.And, unknown)) if unknown else True


def equal(a: Int, b: Int) -> Flag:
    return a == b if known(a) and known(b) else (a == b).asobject()


def digits(index: Int, extents: Sequence[Int]) -> list[Int]:
    """The coordinates of a flat index, in row-major order."""
    found = []
    for extent in extents[:0:-1]:
        found.append(mod(index, extent))
        index = div(index, extent)
    return [index, *found[::-1]] if extents else []


def extent_of(problem: Problem, index: int, at: Sequence[Int], dtype: str) -> Int:
    """The extent of an axis, given the position on the kept axes."""
    axis = problem.axes[index]
    if axis.last_extent is None:
        return run_time(axis.extent, dtype)
    in_last = equal(at[index - 1], run_time(problem.axes[index - 1].extent - 1, dtype))
    return choose(in_last, run_time(axis.last_extent, dtype), run_time(axis.extent, dtype), dtype)


def loop(count: Int, dtype: str = "int64") -> Iterator[Int]:
    if known(count) and count <= 1:
        yield from range(count)
    else:
        with T.serial(typed(count, dtype)) as index:
            yield index


def steps(end: Expr, stride: Int) -> Iterator[Expr]:
    """0, stride, 2 * stride and so on below `end`, with no division to count them."""
    start = Variable(typed(0, dtype_of(end)))
    with T.While(start.peek() < end):
        yield (now := start.get())
        start.set(now + stride)


def when(flag: Flag) -> Iterator[None]:
    if not known(flag):
        with T.If(flag), T.Then():
            yield
    elif flag:
        yield


def view(pointer: Expr, dtype: str) -> Any:
    """The memory at `pointer`, as a flat array of `dtype` with no promise of alignment."""
    # T.decl_buffer would open a frame, and a few hundred nested ones overflow the stack.
    shape = (tirx.const(2**62, "int64"),)
    buffer = tirx.decl_buffer(shape, dtype, scope="global", data_alignment=1, layout=None)
    T.add_to_parent(tirx.DeclBuffer(buffer, data=pointer))
    return buffer


class Variable:
    """A value that loops and branches can update. The compiler keeps it in a register."""

    def __init__(self, value: Expr) -> None:
        self._cell = T.alloc_buffer((1,), dtype_of(value), scope="local", layout=None)
        self.set(value)

    def get(self) -> Expr:
        return keep(self.peek())

    def peek(self) -> Expr:
        """An expression that reads it anew wherever it stands."""
        return self._cell[0]

    def set(self, value: Expr) -> None:
        T.buffer_store(self._cell, value, [0])
