"""The operators that backward passes run. Their `dim` is a list of distinct axes from the front.

A tensor with a value for each row keeps the reduced dimensions, so all tensors have one rank.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tbekit.descriptors.shapes import reduced_shape
from tbekit.errors import TbeError
from tbekit.torch.jobs import Job, Span
from tbekit.torch.library import TorchOperator

WHOLE, KEPT, REDUCED = Span.WHOLE, Span.KEPT, Span.REDUCED
Inputs = Mapping[str, tuple[Tensor | None, Span]]
_MOMENTS = ("center", "root", "lean")  # of each row of a layer norm


def _job(kernel: str, shape: Any, dim: Any, inputs: Inputs, outputs: Any, **more: Any) -> Job:
    """A kernel trusts these sizes, and the operators are open to any caller."""
    if list(dim) != [axis for axis in range(len(shape)) if axis in dim]:
        raise TbeError(f"dim {dim} is not a sorted list of axes of shape {tuple(shape)}")
    wanted = {
        WHOLE: tuple(shape),
        KEPT: reduced_shape(shape, dim, True),
        REDUCED: tuple(shape[axis] for axis in dim),
    }
    spans = {}
    for name, (tensor, span) in inputs.items():
        if tensor is not None:
            if tuple(tensor.shape) != wanted[span]:
                raise TbeError(f"{name} has shape {tuple(tensor.shape)}; give {wanted[span]}")
            spans[name] = span
    return Job(kernel, tuple(shape), tuple(dim), spans, outputs, **more)


def _of_reduction(kernel: str, x: Tensor, y: Any, grad: Tensor, dim: Any, **attributes: Any) -> Job:
    inputs = {"x": (x, WHOLE), "y": (y, KEPT), "grad": (grad, KEPT)}
    outputs = {"grad_x": (x.shape, x.dtype)}
    return _job(f"backward.{kernel}", x.shape, dim, inputs, outputs, attributes=attributes)


def _of_normalization(kernel: str, y: Tensor, grad: Tensor, dim: Any, dtype: torch.dtype) -> Job:
    inputs, outputs = {"x": (y, WHOLE), "grad": (grad, WHOLE)}, {"grad_x": (y.shape, dtype)}
    return _job(f"backward.{kernel}", y.shape, dim, inputs, outputs)


def _index(places: Tensor, index: Tensor, grad: Tensor, dim: Any) -> Job:
    shape = tuple(places.numel() if axis in dim else n for axis, n in enumerate(grad.shape))
    inputs = {"places": (places, REDUCED), "index": (index, KEPT), "grad": (grad, KEPT)}
    outputs = {"grad_x": (shape, grad.dtype)}
    return _job("backward.index_grad", shape, dim, inputs, outputs, axes_name=None)


def _layer_norm(x: Tensor, grad: Tensor, weight: Any, dim: Any, eps: float) -> Job:
    inputs = {"x": (x, WHOLE), "grad": (grad, WHOLE), "weight": (weight, REDUCED)}
    moment = reduced_shape(x.shape, dim, True), torch.promote_types(x.dtype, torch.float32)
    outputs = {"grad_x": (x.shape, x.dtype), **dict.fromkeys(_MOMENTS, moment)}
    attributes = {"epsilon": eps}
    return _job("backward.layer_norm_grad", x.shape, dim, inputs, outputs, attributes=attributes)


def _affine(x: Tensor, grad: Tensor, *rest: Any) -> Job:
    *moments, dim, dtype = rest
    inputs = {"x": (x, WHOLE), "grad": (grad, WHOLE)}
    inputs |= {name: (moment, KEPT) for name, moment in zip(_MOMENTS, moments, strict=True)}
    total = tuple(n for axis, n in enumerate(x.shape) if axis in dim), dtype
    outputs = {"grad_weight": total, "grad_bias": total}
    return _job("backward.affine_grad", x.shape, dim, inputs, outputs)


_ROWS = "Tensor input, Tensor grad, int[] dim"
_MOMENT_TENSORS = ", ".join(f"Tensor {name}" for name in _MOMENTS)
SOFTMAX, LOG_SOFTMAX = (
    TorchOperator(
        f"{name}_backward(Tensor result, Tensor grad, int[] dim, ScalarType dtype) -> Tensor",
        partial(_of_normalization, f"{name}_backward"),
    )
    for name in ("softmax", "log_softmax")
)
EXTREME = TorchOperator(
    "extreme_backward(Tensor input, Tensor result, Tensor grad, int[] dim, bool nan_ties) "
    "-> Tensor",
    lambda x, y, grad, dim, ties: _of_reduction("extreme_grad", x, y, grad, dim, nan_ties=ties),
)
LOGSUMEXP = TorchOperator(
    f"logsumexp_backward({_ROWS}) -> Tensor",
    lambda x, grad, dim: _of_reduction("log_sum_exp_grad", x, None, grad, dim),
)
VECTOR_NORM = TorchOperator(
    f"vector_norm_backward({_ROWS}, float ord) -> Tensor",
    lambda x, grad, dim, order: _of_reduction("norm_grad", x, None, grad, dim, p=float(order)),
)
PROD = TorchOperator(
    f"prod_backward({_ROWS}) -> Tensor",
    lambda x, grad, dim: _of_reduction("prod_grad", x, None, grad, dim),
)
INDEX = TorchOperator(
    "index_backward(Tensor places, Tensor indices, Tensor grad, int[] dim) -> Tensor", _index
)
LAYER_NORM = TorchOperator(
    "layer_norm_backward(Tensor input, Tensor grad, Tensor? weight, int[] dim, float eps) "
    f"-> (Tensor grad_input, {_MOMENT_TENSORS})",
    _layer_norm,
)
AFFINE = TorchOperator(
    f"affine_backward(Tensor input, Tensor grad, {_MOMENT_TENSORS}, int[] dim, "
    "ScalarType dtype) -> (Tensor grad_weight, Tensor grad_bias)",
    _affine,
)
