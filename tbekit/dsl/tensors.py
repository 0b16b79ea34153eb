"""Tensors as TBE's operator files expect them, and the checks of the DSL's arguments."""

import functools
import math
import numbers
from collections.abc import Callable, Collection
from typing import Any, ParamSpec, TypeVar

import numpy as np
import tvm
from tvm import te, tirx
from tvm.te import _ffi_api

from tbekit.descriptors import dtypes
from tbekit.descriptors.attributes import is_sequence
from tbekit.descriptors.shapes import parse_shape
from tbekit.descriptors.sizes import Size
from tbekit.dsl.stages import Expr
from tbekit.errors import TbeError
from tbekit.schedules.tensors import dtype_of, expression_of, extent_from, shape_of

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
_LARGEST_FLOAT16 = 65504


class _TypeName(str):
    """A dtype that is text to an operator file, and still a type to topi."""

    def __getattr__(self, name: str) -> Any:
        return getattr(tvm.ir.PrimType(str(self)), name)


class Tensor(te.Tensor):
    """A te tensor whose `dtype` is a string, as it is in TBE."""

    __slots__ = ()

    @property
    def dtype(self) -> str:
        return _TypeName(super().dtype)


def as_tbe(result: Any) -> Any:
    """The same tensor, or tensors, as `Tensor`."""
    if isinstance(result, tuple | list):
        return tuple(map(as_tbe, result))
    tensor = Tensor.__new__(Tensor)
    tensor.__init_handle_by_constructor__(_ffi_api.OpGetOutput, result.op, result.value_index)
    return tensor


def named_errors(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    @functools.wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except TbeError as error:
            raise TbeError(f"{function.__name__}: {error}") from None
        except RecursionError:
            raise TbeError(
                f"{function.__name__}: the graph chains too many operations for Python's stack; "
                "split it, or raise sys.setrecursionlimit"
            ) from None

    return wrapper


def stage(function: Callable[Parameters, Any]) -> Callable[Parameters, Any]:
    """Marks a function of the DSL that gives tensors."""

    @functools.wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
        return as_tbe(function(*args, **kwargs))

    return named_errors(wrapper)


def plain(value: Any) -> Any:
    """`value`, with TVM's constants and arrays as Python's."""
    if isinstance(value, tirx.IntImm | tirx.FloatImm):
        return value.value
    if isinstance(value, tvm.ir.Var):
        return extent_from(value) or value
    if is_sequence(value) or isinstance(value, tvm.ir.Array):
        return [plain(item) for item in value]
    return value


def shape_from(value: Any, what: str = "shape") -> tuple[int, ...]:
    return parse_shape(plain(value), what)


def common_type(*tensors: Any, allowed: Collection[str] = dtypes.NUMBERS) -> str:
    """The dtype of operands, which must be tensors of one shape and type."""
    for tensor in tensors:
        if not isinstance(tensor, te.Tensor):
            raise TbeError(f"an operand is a {type(tensor).__name__}; give a tensor")
    if len(shapes := dict.fromkeys(map(shape_of, tensors))) > 1:
        raise TbeError(f"the shapes {' and '.join(map(str, shapes))} differ; use broadcast")
    if len(types := dict.fromkeys(map(dtype_of, tensors))) > 1:
        raise TbeError(f"the dtypes {' and '.join(types)} differ; use cast_to")
    return dtypes.parse_dtype(dtype_of(tensors[0]), "dtype", allowed)


def scalar(value: Any, dtype: str) -> Expr:
    """A number or a scalar expression, as `dtype`. A half keeps float32's digits and range."""
    value = plain(value)
    value = expression_of(value) if isinstance(value, Size) else value
    if isinstance(value, te.TensorSlice) or tvm.ir.is_prim_expr(value):
        if isinstance(value, tirx.FloatImm) and not dtypes.is_float(dtype):
            return scalar(value.value, dtype)
        return value.astype(dtype)
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, int | float):
        raise TbeError(f"a scalar is a {type(value).__name__}; give a number or a tvm.const")
    if not dtypes.is_float(dtype):
        low, high = dtypes.integer_range(dtype)
        if not low <= value <= high:
            raise TbeError(f"the scalar {value} does not fit {dtype}; use {low} to {high}")
        if value != int(value):
            raise TbeError(
                f"the scalar {value} is not a whole number; cast the {dtype} tensor first"
            )
        return tirx.const(int(value), dtype)
    number = float(value)
    if dtype != "float64" and abs(number) > float(np.finfo(np.float32).max):
        # A rounded spelling of the limit, such as 3.4028235e38, lies just beyond it.
        with np.errstate(over="ignore"):
            number = float(np.float32(number))
    if dtype in dtypes.HALVES and _LARGEST_FLOAT16 < abs(number) < math.inf:
        return tirx.Mul(scalar(number / 2**15, dtype), tirx.const(2.0**15, dtype))  # no literal
    return tirx.const(number, dtype)


def scalar_type(value: Any) -> str:
    """The type that TBE gives a scalar when no tensor decides it."""
    if tvm.ir.is_prim_expr(value):
        return dtype_of(value)
    return "int32" if isinstance(value, numbers.Integral) else "float16"
