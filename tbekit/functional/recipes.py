"""Which operator computes each function, and in which types."""

import enum
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tbekit.descriptors import dtypes
from tbekit.descriptors.attributes import parse_order
from tbekit.errors import TbeError
from tbekit.runtime.prepared import Entry, entry_of

# Kernels lack these types, so they are converted first. From uint64 that wraps.
_STAND_INS = {"int16": "int32", "uint16": "int32", "uint32": "int64", "uint64": "int64"}
_NUMBERS = (*dtypes.NUMBERS, *_STAND_INS)
DTYPES = (*_NUMBERS, "bool")


class Kind(enum.Enum):
    TOTAL = enum.auto()  # has a value over nothing
    EXTREME = enum.auto()
    INDEX = enum.auto()
    NORMALIZATION = enum.auto()  # keeps the shape


class Recipe(NamedTuple):
    entry: Entry
    casts: tuple[str, ...]  # the types that the input goes through; the kernel reads the last
    computed: str  # the type that the kernel writes
    result: str
    options: tuple[tuple[str, Any], ...] = ()


class Function(NamedTuple):
    kind: Kind
    recipe: Callable[[str, Any], Recipe]  # from the input's type, and `dtype` or `ord`


_SUM, _PROD, _ALL = (
    entry_of("reduce_sum_d"),
    entry_of("reduce_prod_d"),
    entry_of("reduce_all_d"),
)


def _readable(dtype: str) -> tuple[str, ...]:
    return (dtype, _STAND_INS[dtype]) if dtype in _STAND_INS else (dtype,)


def _accumulated(entry: Entry, dtype: str, asked: Any) -> Recipe:
    if asked is not None:
        result = _parse_dtype(asked)
    elif dtypes.is_float(dtype):
        result = dtype
    else:
        result = "uint64" if dtype.startswith("uint") else "int64"
    # The standard converts the elements first. That shows only where the conversion loses digits.
    if dtypes.is_float(result):
        first = dtype if dtypes.itemsize(result) > dtypes.itemsize(dtype) else result
    else:  # integers wrap to the same total, whether before it or after
        first = result if dtypes.is_float(dtype) else dtype
    if entry is _PROD and dtype == "bool":
        entry = _ALL
    return Recipe(entry, _readable(first), result if dtypes.is_float(result) else "int64", result)


def _floating(entry: Entry, dtype: str, _: None = None) -> Recipe:
    result = dtype if dtypes.is_float(dtype) else "float64"
    return Recipe(entry, (result,), result, result)


def _mean(dtype: str, _: None) -> Recipe:
    recipe = _floating(entry_of("reduce_mean_d"), dtype)
    return recipe if dtype == "uint64" else recipe._replace(casts=_readable(dtype))


def _norm(dtype: str, order: Any) -> Recipe:
    order = parse_order(order)
    return _floating(entry_of("lp_norm"), dtype)._replace(options=(("p", order), ("epsilon", 0.0)))


def _ordered(dtype: str) -> tuple[str, ...]:
    if dtype == "uint64":
        raise TbeError("x has dtype uint64, which kernels cannot order; convert it to int64")
    return _readable(dtype)


def _extreme(entry: Entry, dtype: str, _: None) -> Recipe:
    casts = _ordered(dtype)
    return Recipe(entry, casts, casts[-1], dtype)


def _index(op: str, dtype: str, _: None) -> Recipe:
    return Recipe(entry_of(op), _ordered(dtype), "int64", "int64")


def _logical(entry: Entry, dtype: str, _: None) -> Recipe:
    return Recipe(entry, _readable(dtype), "bool", "bool")


def _normalization(op: str) -> Function:
    entry = entry_of(op)
    return Function(Kind.NORMALIZATION, partial(_floating, entry))


def _parse_dtype(value: Any) -> str:
    try:
        name = np.dtype(value).name
    except (TypeError, ValueError):
        name = str(value).rpartition(".")[2]  # such as torch.float32
    return dtypes.parse_dtype(name, "dtype", _NUMBERS)


FUNCTIONS = {
    "sum": Function(Kind.TOTAL, partial(_accumulated, _SUM)),
    "prod": Function(Kind.TOTAL, partial(_accumulated, _PROD)),
    "mean": Function(Kind.TOTAL, _mean),
    "max": Function(Kind.EXTREME, partial(_extreme, entry_of("reduce_max_d"))),
    "min": Function(Kind.EXTREME, partial(_extreme, entry_of("reduce_min_d"))),
    "any": Function(Kind.TOTAL, partial(_logical, entry_of("reduce_any_d"))),
    "all": Function(Kind.TOTAL, partial(_logical, _ALL)),
    "argmax": Function(Kind.INDEX, partial(_index, "arg_max_d")),
    "argmin": Function(Kind.INDEX, partial(_index, "arg_min_d")),
    "vector_norm": Function(Kind.TOTAL, _norm),
    "logsumexp": Function(Kind.TOTAL, partial(_floating, entry_of("reduce_log_sum_exp_d"))),
    "softmax": _normalization("softmax_v2"),
    "log_softmax": _normalization("log_softmax_v2"),
}
