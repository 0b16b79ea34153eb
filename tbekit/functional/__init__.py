"""Reductions and softmax on any DLPack array, with the names and types of the Python array API.

Each function runs on its array's device, and builds its kernel on first use.
"""

from typing import Any

from tbekit.functional.calls import apply
from tbekit.runtime.cache import also_building_for
from tbekit.runtime.cache import folder as cache_folder

__all__ = [
    "all",
    "also_building_for",
    "any",
    "argmax",
    "argmin",
    "cache_folder",
    "log_softmax",
    "logsumexp",
    "max",
    "mean",
    "min",
    "prod",
    "softmax",
    "sum",
    "vector_norm",
]

Axis = int | tuple[int, ...] | None


def sum(x: Any, /, *, axis: Axis = None, dtype: Any = None, keepdims: bool = False) -> Any:
    """The sum. Integers and bools give 64 bits unless `dtype` says otherwise."""
    return apply("sum", x, axis, keepdims, dtype)


def prod(x: Any, /, *, axis: Axis = None, dtype: Any = None, keepdims: bool = False) -> Any:
    """The product. Integers and bools give 64 bits unless `dtype` says otherwise."""
    return apply("prod", x, axis, keepdims, dtype)


def mean(x: Any, /, *, axis: Axis = None, keepdims: bool = False) -> Any:
    """The arithmetic mean, which is NaN over nothing."""
    return apply("mean", x, axis, keepdims, None)


def max(x: Any, /, *, axis: Axis = None, keepdims: bool = False) -> Any:
    """The maximum. NaN propagates."""
    return apply("max", x, axis, keepdims, None)


def min(x: Any, /, *, axis: Axis = None, keepdims: bool = False) -> Any:
    """The minimum. NaN propagates."""
    return apply("min", x, axis, keepdims, None)


def any(x: Any, /, *, axis: Axis = None, keepdims: bool = False) -> Any:
    """Whether any element is non-zero."""
    return apply("any", x, axis, keepdims, None)


def all(x: Any, /, *, axis: Axis = None, keepdims: bool = False) -> Any:
    """Whether every element is non-zero."""
    return apply("all", x, axis, keepdims, None)


def argmax(x: Any, /, *, axis: int | None = None, keepdims: bool = False) -> Any:
    """The index of the first NaN, or else of the first maximum. None means the flattened array."""
    return apply("argmax", x, axis, keepdims, None)


def argmin(x: Any, /, *, axis: int | None = None, keepdims: bool = False) -> Any:
    """The index of the first NaN, or else of the first minimum. None means the flattened array."""
    return apply("argmin", x, axis, keepdims, None)


def vector_norm(x: Any, /, *, axis: Axis = None, keepdims: bool = False, ord: float = 2) -> Any:
    """The norm of order `ord`. Order 0 counts the non-zero elements."""
    return apply("vector_norm", x, axis, keepdims, ord)


def logsumexp(x: Any, /, *, axis: Axis = None, keepdims: bool = False) -> Any:
    """The logarithm of the sum of exponentials, without overflow."""
    return apply("logsumexp", x, axis, keepdims, None)


def softmax(x: Any, /, axis: Axis = -1) -> Any:
    """The exponentials, divided by their sum along `axis`."""
    return apply("softmax", x, axis, False, None)


def log_softmax(x: Any, /, axis: Axis = -1) -> Any:
    """The logarithm of `softmax`."""
    return apply("log_softmax", x, axis, False, None)
