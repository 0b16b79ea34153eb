"""The part of TVM that TBE's operator files use, as `from te import tvm` gives it."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from tbekit import compiler  # noqa: F401

# isort: split
import tvm
from tvm import te
from tvm.te import (
    abs,
    all,
    any,
    comm_reducer,
    exp,
    if_then_else,
    log,
    max,
    min,
    reduce_axis,
    sqrt,
    sum,
)

from tbekit.config import build_config
from tbekit.descriptors.attributes import is_integer
from tbekit.descriptors.dtypes import parse_dtype
from tbekit.dsl.stages import Expr, extents
from tbekit.dsl.tensors import Tensor, named_errors, plain, scalar, shape_from, stage, with_attrs
from tbekit.errors import TbeError
from tbekit.schedules.limits import checked_operations, keep_shallow

__all__ = [
    "abs",
    "all",
    "any",
    "comm_reducer",
    "compute",
    "const",
    "exp",
    "if_then_else",
    "log",
    "max",
    "min",
    "placeholder",
    "reduce_axis",
    "select",
    "sqrt",
    "sum",
    "target",
    "tensor",
]

# `cce()` keeps the enclosing settings, so it selects the configured target.
target = SimpleNamespace(cce=lambda *options: build_config())
tensor = SimpleNamespace(Tensor=te.Tensor)
select = te.if_then_else


def _extents(shape: Any) -> list[Expr]:
    return extents(shape_from([shape] if is_integer(plain(shape)) else shape))


@stage
def placeholder(
    shape: Any, dtype: Any = "float32", name: str = "placeholder", attrs: Any = None
) -> Tensor:
    result = te.placeholder(_extents(shape), parse_dtype(dtype, "dtype"), str(name))
    return with_attrs(result, attrs)


@stage
def compute(
    shape: Any,
    fcompute: Callable[..., Any],
    name: str = "compute",
    tag: str = "",
    attrs: Any = None,
) -> Any:
    """TBE's tags steer its schedules. Ours read only the structure, so the tag is dropped."""
    operations = 0

    def body(*indices: Expr) -> Any:
        """TVM reads a body by recursion, and a very deep one would overflow the stack."""
        nonlocal operations
        operations = checked_operations(value := fcompute(*indices))
        return value

    try:
        body.__signature__ = inspect.signature(fcompute, follow_wrapped=False)  # type: ignore[attr-defined]
        result = with_attrs(te.compute(_extents(shape), body, str(name)), attrs)
    except (ValueError, tvm.error.InternalError) as error:  # TVM's word on a malformed body
        raise TbeError(f"the body of {name!r} is not valid: {error}") from error
    keep_shallow(result, operations)
    return result


@named_errors
def const(value: Any, dtype: Any = None) -> Expr:
    if dtype is None:
        dtype = "int32" if is_integer(value) else "float32"
    return scalar(value, parse_dtype(dtype, "dtype"))
