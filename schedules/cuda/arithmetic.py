"""Scalar arithmetic for CUDA. Integers shorter than 32 bits are held as int32."""

import math
import struct
from collections.abc import Sequence
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from tbekit.descriptors.dtypes import integer_range, is_float, itemsize
from tbekit.schedules.arithmetic import WRAPPING, Arithmetic
from tbekit.schedules.control import Expr, keep
from tbekit.schedules.ordering import balanced
from tbekit.schedules.tensors import dtype_of

_FUNCTIONS = {"abs": "fabs", "round": "rint", "larger": "fmax", "exp_nonpositive": "exp"}
_REINTERPRETS = {
    "int32": "__float_as_int",
    "float32": "__int_as_float",
    "int64": "__double_as_longlong",
    "float64": "__longlong_as_double",
}
_MAY_OVERFLOW = ("add", "sub", "mul", "div", "shift_left", "bit_not")


def register_type(dtype: str) -> str:
    return "int32" if dtype != "bool" and itemsize(dtype) < 4 else dtype


def call(dtype: str, name: str, *args: Expr) -> Expr:
    """The value of a CUDA function or an intrinsic."""
    return T.Bind(T.cuda.func_call(name, *args, source_code="", return_type=dtype))


def do(name: str, *args: Expr) -> None:
    T.evaluate(T.call_extern("void", name, *args))


def _rough(op: str, args: Sequence[Expr]) -> Expr:
    """exp or a division in float32, over its whole range, in about half the instructions."""
    if op == "exp":
        return call("float32", "__expf", *args)
    # The quick division gives 0 for a divisor above 2**126.
    huge, quarter, one = (tirx.const(number, "float32") for number in (2.0**126, 0.25, 1.0))
    scale = keep(tirx.Select(call("float32", "fabsf", args[1]) > huge, quarter, one))
    return call("float32", "__fdividef", *(tirx.Mul(arg, scale) for arg in args))


class ScalarArithmetic(Arithmetic):
    def constant(self, value: Any, dtype: str) -> Expr:
        # TVM would write a float64 with 15 decimals, however small it is.
        if dtype == "float64" or (is_float(dtype) and not math.isfinite(value)):
            integer, codes = ("int64", "qd") if dtype == "float64" else ("int32", "if")
            [bits] = struct.unpack(codes[0], struct.pack(codes[1], value))
            return T.call_extern(dtype, _REINTERPRETS[dtype], self.constant(bits, integer))
        if dtype == "int64" and value == integer_range(dtype)[0]:  # C has no literal for it
            return tirx.Sub(tirx.const(value + 1, dtype), tirx.const(1, dtype))
        return tirx.const(float(value) if is_float(dtype) else value, register_type(dtype))

    def cast(self, value: Expr, dtype: str) -> Expr:
        return keep(value.astype(register_type(dtype))) if dtype_of(value) != dtype else value

    def apply(self, op: str, dtype: str, args: Sequence[Expr], attr: Any = None) -> Expr:
        if attr == "rough":
            return _rough(op, args)
        value = super().apply(op, dtype, args, attr)
        wraps = register_type(dtype) != dtype and (op == "cast" or op in _MAY_OVERFLOW)
        return keep(tirx.Cast("int32", tirx.Cast(dtype, value))) if wraps else value

    def reinterpret(self, value: Expr, dtype: str) -> Expr:
        return call(dtype, _REINTERPRETS[dtype], value)

    def wrapping(self, op: str, dtype: str, a: Expr, b: Expr) -> Expr:
        return tirx.Cast(dtype, WRAPPING[op](tirx.Cast("u" + dtype, a), tirx.Cast("u" + dtype, b)))

    def flushed_product(self, factors: Sequence[Expr], dtype: str) -> Expr:
        if dtype == "float32":
            return balanced(lambda a, b: call(dtype, "flushed_product", a, b), factors)
        return super().flushed_product(factors, dtype)

    def from_half(self, bits: Expr, dtype: str) -> Expr:
        return call("float32", f"from_{dtype}", bits)

    def to_half(self, value: Expr, dtype: str) -> Expr:
        return call("uint32", f"to_{dtype}", value)

    def float_function(self, op: str, dtype: str, args: Sequence[Expr], attr: Any) -> Expr:
        if op in ("max", "min"):
            return call(dtype, f"{op}_or_nan", *args)
        if op == "exp_nonpositive" and attr == "half":
            return call(dtype, "rough_exp", *args)
        return call(dtype, _FUNCTIONS.get(op, op) + "f" * (dtype == "float32"), *args)
