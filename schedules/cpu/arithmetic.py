"""Arithmetic on vectors, for LLVM."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from tbekit.descriptors.dtypes import is_float, itemsize
from tbekit.schedules.arithmetic import Arithmetic
from tbekit.schedules.control import Expr, keep, run_time, typed
from tbekit.schedules.cpu import functions
from tbekit.schedules.cpu.processors import Processor
from tbekit.schedules.cpu.shuffles import joined, pick
from tbekit.schedules.nodes import ARITHMETIC_KINDS
from tbekit.schedules.ordering import balanced
from tbekit.schedules.tensors import dtype_of

_INTRINSICS = {
    "abs": "fabs",
    "fence": "arithmetic.fence",
    "round": "roundeven",
    "max": "maximum",
    "min": "minimum",
    "larger": "maximum",
    **{name: name for name in ("sqrt", "floor", "ceil", "trunc")},
}
_FUNCTIONS = {"log": functions.log, "tanh": functions.tanh, "erf": functions.erf}
_helpers: ContextVar[dict[str, str]] = ContextVar("helpers")


@contextmanager
def helper_functions() -> Iterator[dict[str, str]]:
    """Collects the LLVM IR, by name, of the functions that the code built inside calls."""
    token = _helpers.set({})
    try:
        yield _helpers.get()
    finally:
        _helpers.reset(token)


def element_type(value: Expr) -> str:
    return dtype_of(value).partition("x")[0]


def any_lane(flags: Expr) -> Expr:
    if dtype_of(flags) == "bool":
        return flags
    return T.call_llvm_pure_intrin("bool", "llvm.vector.reduce.or", flags)


class VectorArithmetic(Arithmetic):
    """With `fused_sums`, trees of float additions run on the multipliers."""

    def __init__(self, processor: Processor, lanes: int, fused_sums: bool = False) -> None:
        self.processor, self.lanes, self._fused_sums = processor, lanes, fused_sums

    def vector_type(self, dtype: str) -> str:
        return dtype if self.lanes == 1 else f"{dtype}x{self.lanes}"

    def spread(self, scalar: Expr) -> Expr:
        return scalar if self.lanes == 1 else tirx.Broadcast(scalar, self.lanes)

    def constant(self, value: Any, dtype: str) -> Expr:
        return self.spread(tirx.const(float(value) if is_float(dtype) else value, dtype))

    def constants(self, values: Sequence[Any], dtype: str) -> Expr:
        """One value for each lane."""
        scalars = [typed(run_time(value), dtype) for value in values]
        if len(set(values)) == 1:
            return self.spread(scalars[0])
        return tirx.Shuffle(scalars, list(range(len(values))))

    def cast(self, value: Expr, dtype: str) -> Expr:
        source = element_type(value)
        if source == dtype:
            return value
        return keep(tirx.Cast(self.vector_type(dtype), value))

    def as_bits(self, value: Expr) -> Expr:
        return self.reinterpret(value, f"uint{8 * itemsize(element_type(value))}")

    def reinterpret(self, value: Expr, dtype: str) -> Expr:
        return keep(tirx.reinterpret(self.vector_type(dtype), value))

    def intrinsic(self, name: str, *args: Expr) -> Expr:
        return keep(T.call_llvm_pure_intrin(dtype_of(args[0]), f"llvm.{name}", *args))

    def fenced(self, value: Expr) -> Expr:
        """The same value, which LLVM cannot trace back if it has 32 or 64 bits."""
        dtype = element_type(value)
        if itemsize(dtype) < 4 or isinstance(value, tirx.IntImm):  # TVM takes a 0 for a pointer
            return value
        as_float = self.reinterpret(value, f"float{8 * itemsize(dtype)}")
        return self.reinterpret(self.intrinsic("arithmetic.fence", as_float), dtype)

    def with_constant(self, op: str, value: Expr, number: Any) -> Expr:
        dtype = element_type(value)
        return self.apply(op, dtype, (value, self.constant(number, dtype)))

    def scaled(self, value: Expr, power: Expr) -> Expr:
        """value * 2**power by AVX-512's vscalef, on whole registers."""
        size = itemsize(element_type(value))
        register = VectorArithmetic(self.processor, 64 // size)
        name = f"x86.avx512.mask.scalef.{'ps' if size == 4 else 'pd'}.512"
        every_lane, usual_rounding = tirx.const(-1, f"int{register.lanes}"), tirx.const(4, "int32")
        pieces = []
        for first in range(0, self.lanes, register.lanes):
            a, b = (pick([each], range(first, first + register.lanes)) for each in (value, power))
            pieces.append(register.intrinsic(name, a, b, a, every_lane, usual_rounding))
        return joined(pieces, self.lanes)

    def wrapping(self, op: str, dtype: str, a: Expr, b: Expr) -> Expr:
        # TVM marks its own integer arithmetic as never overflowing.
        name, bits = f"{op}_{dtype}x{self.lanes}", 8 * itemsize(dtype)
        kind = f"i{bits}" if self.lanes == 1 else f"<{self.lanes} x i{bits}>"
        head = f"define linkonce_odr {kind} @{name}({kind} %a, {kind} %b) alwaysinline"
        _helpers.get()[name] = f"{head} {{\n  %c = {op} {kind} %a, %b\n  ret {kind} %c\n}}\n"
        return T.call_pure_extern(self.vector_type(dtype), name, a, b)

    def from_half(self, bits: Expr, dtype: str) -> Expr:
        # Without the fence, LLVM moves selects to before the conversion, where they cost more.
        return self.fenced(self._widened(bits, dtype))

    def _widened(self, bits: Expr, dtype: str) -> Expr:
        if dtype == "bfloat16":
            if self.lanes == 8 and self.processor.vector_bytes >= 32:
                return self._eight_bfloat16(bits)
            wide = self.with_constant("shift_left", self.cast(bits, "uint32"), 16)
            return self.reinterpret(wide, "float32")
        if self.processor.converts_float16:
            return self.cast(self.reinterpret(bits, "float16"), "float32")
        return functions.float16_from_bits(self, bits)

    def from_bfloat16_pairs(self, bits: Expr) -> Expr:
        """The even lanes by a shift, then the odd ones by a mask."""
        half = VectorArithmetic(self.processor, self.lanes // 2)
        pairs = half.reinterpret(bits, "uint32")
        even = half.with_constant("shift_left", pairs, 16)
        odd = half.with_constant("bit_and", pairs, 0xFFFF0000)
        return self.fenced(self.reinterpret(joined([even, odd], self.lanes), "float32"))

    def to_bfloat16_pairs(self, value: Expr) -> Expr:
        half = VectorArithmetic(self.processor, self.lanes // 2)
        sides = (pick([value], range(first, first + half.lanes)) for first in (0, half.lanes))
        even, odd = (functions.bfloat16_rounded(half, side) for side in sides)
        low = half.with_constant("shift_right", even, 16)
        return self.reinterpret(low | half.with_constant("bit_and", odd, 0xFFFF0000), "uint16")

    def _eight_bfloat16(self, bits: Expr) -> Expr:
        """Both halves of a vector load the same 16 bytes, so that one shuffle widens them."""
        as_bytes = VectorArithmetic(self.processor, 32)
        twice = as_bytes.reinterpret(tirx.Shuffle([bits, bits], list(range(16))), "int8")
        order = [byte for lane in range(8) for byte in (-1, -1, 2 * lane, 2 * lane + 1)]
        shuffled = as_bytes.intrinsic("x86.avx2.pshuf.b", twice, as_bytes.constants(order, "int8"))
        return self.reinterpret(shuffled, "float32")

    def to_half(self, value: Expr, dtype: str) -> Expr:
        if dtype == "bfloat16":
            rounded = functions.bfloat16_rounded(self, value)
            return self.cast(self.with_constant("shift_right", rounded, 16), "uint16")
        if self.processor.converts_float16:
            return self.as_bits(self.cast(value, "float16"))
        return functions.float16_bits(self, value)

    def float_function(self, op: str, dtype: str, args: Sequence[Expr], attr: Any) -> Expr:
        if op in ("exp", "exp_nonpositive"):
            nonpositive = op == "exp_nonpositive"
            return functions.exp(self, args[0], dtype, nonpositive, attr if nonpositive else None)
        if op in _FUNCTIONS:
            return _FUNCTIONS[op](self, args[0], dtype)
        if op in ("max", "min", "larger") and self.processor.family == "x86_64":
            return self.combined(op, dtype, args)
        return self.intrinsic(_INTRINSICS[op], *args)

    def combined(self, op: str, dtype: str, values: Sequence[Expr]) -> Expr:
        if is_float(dtype) and op == "add" and self._fused_sums:
            # a * 1 + b has the bits of a + b. The fence keeps LLVM from noticing.
            one = self.fenced(self.constant(1, dtype))
            return balanced(lambda a, b: self.intrinsic("fma", a, one, b), values)
        if self.processor.family != "x86_64" or not is_float(dtype) or op in ARITHMETIC_KINDS:
            return super().combined(op, dtype, values)
        # x86's max and min may drop a NaN, so NaNs are looked for apart, two at a time.
        if len(values) > 8:  # more would not stay in registers for the search
            halves = values[:8], values[8:]
            return self.combined(op, dtype, [self.combined(op, dtype, half) for half in halves])
        result = balanced(lambda a, b: self._x86_extreme(b, a, op == "min"), values)
        if op == "larger" or len(values) == 1:
            return result
        signed = f"int{8 * itemsize(dtype)}"
        # A NaN in the first value does survive. All ones is a NaN too.
        numbers = balanced(
            tirx.And, [tirx.EQ(value, value) for value in values[len(values) == 2 :]]
        )
        ones = tirx.Select(numbers, self.constant(0, signed), self.constant(-1, signed))
        return self.reinterpret(self.reinterpret(result, signed) | ones, dtype)

    def _x86_extreme(self, a: Expr, b: Expr, least: bool) -> Expr:
        """a if it beats b, else b: one instruction."""
        return keep(tirx.Select(tirx.LT(a, b) if least else tirx.GT(a, b), a, b))
