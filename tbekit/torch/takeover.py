"""Sends a model's calls of PyTorch's functions to tbekit."""

import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from tbekit.runtime.frameworks.torch_tensors import (
    PLAIN_TYPES,
    in_forward_mode,
    is_tracing,
    is_transforming,
)
from tbekit.torch import functions
from tbekit.torch.fused_paths import hide_from_fused_paths
from tbekit.torch.library import Unsupported, is_dense

_PARAMETER_TYPES = (*PLAIN_TYPES, type(None))
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


class Match(NamedTuple):
    name: str
    function: Callable[..., Any]
    keywords: frozenset[str]


def _softmax(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def adapted(input: Tensor, dim: Any = None, _stacklevel: int = 3, dtype: Any = None) -> Tensor:
        return function(input, dim, dtype)

    return adapted


def _layer_norm(
    input: Tensor,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    if type(weight) not in _PARAMETER_TYPES or type(bias) not in _PARAMETER_TYPES:
        raise Unsupported("a subclass may know only PyTorch's operators")
    return functions.layer_norm(input, normalized_shape, weight, bias, eps)


def _norm(
    input: Tensor, p: Any = "fro", dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    is_frobenius = p == "fro" and (not isinstance(dim, list | tuple) or len(dim) <= 2)
    order = 2 if p is None or is_frobenius else p
    return functions.vector_norm(input, order, dim, keepdim, dtype=dtype)


def _linalg_norm(
    input: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    if not (isinstance(dim, int) or (ord is None and dim is None)):
        raise Unsupported("it may be a matrix norm")
    return functions.vector_norm(input, 2 if ord is None else ord, dim, keepdim, dtype=dtype)


def _matches() -> dict[Any, Match]:
    own = (
        "sum mean prod max min amax amin any all argmax argmin vector_norm logsumexp softmax "
        "log_softmax"
    )
    spellings = [
        (getattr(owner, name), name, getattr(functions, name))
        for name in own.split()
        for owner in (torch, Tensor, torch.special, torch.linalg)
        if hasattr(owner, name)
    ]
    functional = torch.nn.functional
    spellings += [
        (functional.softmax, "softmax", _softmax(functions.softmax)),
        (functional.log_softmax, "log_softmax", _softmax(functions.log_softmax)),
        (functional.layer_norm, "layer_norm", _layer_norm),
        (torch.layer_norm, "layer_norm", _layer_norm),
        (torch.norm, "vector_norm", _norm),
        (Tensor.norm, "vector_norm", _norm),
        (torch.linalg.norm, "vector_norm", _linalg_norm),
    ]
    return {
        theirs: Match(name, ours, frozenset(list(inspect.signature(ours).parameters)[1:]))
        for theirs, name, ours in spellings
    }


MATCHES = _matches()


class enabled(TorchFunctionMode):
    """In this block and thread, PyTorch's matching functions run on tbekit's kernels.

    `calls` counts those that were taken over, by function. Compiled calls are not counted.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()
        if not is_dynamo_compiling():
            hide_from_fused_paths(enabled)

    @property
    def count(self) -> int:
        return self.calls.total()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (match := MATCHES.get(func)) is not None:
            name, function, keywords = match
            given, options = args, kwargs
            if not keywords.issuperset(kwargs):
                given, options = _spelled_as_ours(args, kwargs)
            if keywords.issuperset(options) and _is_suitable(given):
                try:
                    result = function(*given, **options)
                except Unsupported:
                    pass  # PyTorch computes it, or raises its own error
                else:
                    if not is_dynamo_compiling():
                        self.calls[name] += 1
                    return result
        return func(*args, **kwargs)


def _spelled_as_ours(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    options = {_NUMPY_NAMES.get(k, k): v for k, v in kwargs.items() if k != "out" or v is not None}
    if not args and "input" in options:
        args = (options.pop("input"),)
    return args, options


def _is_suitable(args: Any) -> bool:
    """PyTorch has checked the call against its own signatures before a mode sees it."""
    if not args or (len(args) > 1 and isinstance(args[1], Tensor)):  # such as max(a, b)
        return False
    x = args[0]
    if type(x) not in PLAIN_TYPES or not (x.is_cpu or x.is_cuda) or not is_dense(x):
        return False
    if is_transforming() or in_forward_mode():
        return False
    if is_dynamo_compiling():
        return True
    if is_tracing() or _may_be_recomputed():
        return False
    if any(getattr(x, "names", ())):  # older releases of PyTorch have named dimensions
        return False
    # A kernel would read a copy of an expanded tensor, which may not fit in memory.
    return bool(x.is_contiguous() or 0 not in x.stride())


def _may_be_recomputed() -> bool:
    """A checkpoint is recomputed outside any mode, and must then save the same tensors again."""
    return is_grad_enabled() and _top_saved_tensors_default_hooks(True) is not None
