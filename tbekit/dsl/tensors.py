"""Tensors as TBE's operator files expect them, and the checks of the DSL's arguments."""

import functools
import math
import numbers
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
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
from tbekit.runtime.lifetime import undisturbed
from tbekit.schedules.limits import keep_shallow
from tbekit.schedules.tensors import dtype_of, expression_of, extent_from, shape_of

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
_LARGEST_FLOAT16 = 65504


class _TypeName(str):
    """A dtype that is text to an operator file, and still a type to topi."""

    def __getattr__(self, name: str) -> Any:
        return getattr(tvm.ir.PrimType(str(self)), name)


class _Constant:
    """TBE holds attributes as TVM's constants, so files read them with `.value` or without."""

    @property
    def value(self) -> Any:
        return type(self).__bases__[-1](self)


_CONSTANTS = {kind: type(kind.__name__, (_Constant, kind), {}) for kind in (int, float, str)}
_ATTRS = te.tensor.Operation.attrs
_ITEM_OF = tvm.get_global_func("ffi.ArrayGetItem")


def _attribute(value: Any) -> Any:
    if isinstance(value, tvm.ir.Map):
        return {key: _attribute(item) for key, item in value.items()}
    if isinstance(value, tvm.ir.Array):
        return [_attribute(item) for item in value]
    kind = next((kind for kind in _CONSTANTS if isinstance(value, kind)), None)
    return _CONSTANTS[kind](value) if kind else value


class _Attrs(MutableMapping[str, Any]):
    """They are kept in the operation itself, so every handle on it sees a change."""

    def __init__(self, op: "_Operation") -> None:
        self._op = op

    def _stored(self) -> dict[str, Any]:
        return dict(_ATTRS.fget(self._op).items())

    def __getitem__(self, key: str) -> Any:
        return _attribute(self._stored()[key])

    def __setitem__(self, key: str, value: Any) -> None:
        self._op.attrs = self._stored() | {key: value}

    def __delitem__(self, key: str) -> None:
        stored = self._stored()
        del stored[key]
        self._op.attrs = stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored())

    def __len__(self) -> int:
        return len(self._stored())

    def __repr__(self) -> str:
        return repr(dict(self))


class _Operation(te.tensor.Operation):
    """An operation whose `attrs` can be assigned, as in TBE."""

    __slots__ = ()

    @property
    def attrs(self) -> Any:
        return _Attrs(self)

    @attrs.setter
    def attrs(self, attrs: Any) -> None:
        attrs = {} if attrs is None else attrs
        if not isinstance(attrs, Mapping) or not all(isinstance(key, str) for key in attrs):
            raise TbeError(f"attrs is {attrs!r}; give a dict whose keys are strings")
        _ATTRS.set(self, dict(attrs))

    @property
    def input_tensors(self) -> list["Tensor"]:
        return [as_tbe(tensor) for tensor in super().input_tensors]

    def output(self, index: int) -> "Tensor":
        return as_tbe(super().output(index))


_OPERATIONS: dict[type, Any] = {
    kind: type(kind.__name__, (_Operation, kind), {"__slots__": ()})
    for kind in (te.PlaceholderOp, te.ComputeOp)
}


class Tensor(te.Tensor):
    """A te tensor whose `dtype` is a string and whose `op.attrs` can change, as in TBE."""

    __slots__ = ()

    @property
    def dtype(self) -> str:
        return _TypeName(super().dtype)

    @property
    def op(self) -> Any:
        op = super().op
        if (kind := _OPERATIONS.get(type(op))) is None:
            return op
        ours = kind.__new__(kind)
        ours.__init_handle_by_constructor__(_ITEM_OF, [op], 0)  # a second handle on it
        return ours


def as_tbe(result: Any) -> Any:
    """The same tensor, or tensors, as `Tensor`."""
    if isinstance(result, tuple | list):
        return tuple(map(as_tbe, result))
    tensor = Tensor.__new__(Tensor)
    tensor.__init_handle_by_constructor__(_ffi_api.OpGetOutput, result.op, result.value_index)
    return tensor


def with_attrs(result: Any, attrs: Any) -> Any:
    """`result`, a tensor or the tensors of one operation, which now has these `attrs`."""
    if attrs is not None:
        as_tbe(result[0] if isinstance(result, tuple) else result).op.attrs = attrs
    return result


def named_errors(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    @functools.wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            with undisturbed():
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
        result = function(*args, **kwargs)
        keep_shallow(result)
        return as_tbe(result)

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
