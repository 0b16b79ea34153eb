"""The operators that backward passes run. Their `dim` is a list of distinct axes from the front.

A tensor with a value for each row keeps the reduced dimensions, so all tensors have one rank.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tbekit.descriptors.shapes import reduced_shape
from tbekit.errors import TbeError
from tbekit.torch.jobs import Job, Span
from tbekit.torch.library import TorchOperator

WHOLE, KEPT, REDUCED = Span.WHOLE, Span.KEPT, Span.REDUCED
Inputs = Mapping[str, tuple[Tensor | None, Span]]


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


def _softmax(y: Tensor, grad: Tensor, dim: Any, dtype: torch.dtype) -> Job:
    inputs = {"softmax": (y, WHOLE), "grad_softmax": (grad, WHOLE)}
    outputs, fast = {"grad_x": (y.shape, dtype)}, {"impl_mode": "high_performance"}
    return _job("softmax_grad", y.shape, dim, inputs, outputs, axes_name="axis", attributes=fast)


def _log_softmax(grad: Tensor, y: Tensor, dim: Any, dtype: torch.dtype) -> Job:
    inputs, outputs = (
        {"input_dy": (grad, WHOLE), "input_x": (y, WHOLE)},
        {"output_z": (y.shape, dtype)},
    )
    return _job("log_softmax_grad", y.shape, dim, inputs, outputs, axes_name="axis")


def _index(places: Tensor, index: Tensor, grad: Tensor, dim: Any) -> Job:
    shape = tuple(places.numel() if axis in dim else n for axis, n in enumerate(grad.shape))
    inputs = {"places": (places, REDUCED), "index": (index, KEPT), "grad": (grad, KEPT)}
    outputs = {"grad_x": (shape, grad.dtype)}
    return _job("backward.index_grad", shape, dim, inputs, outputs, axes_name=None)


def _layer_norm(x: Tensor, grad: Tensor, weight: Any, dim: Any, eps: float) -> Job:
    inputs = {"x": (x, WHOLE), "grad": (grad, WHOLE), "weight": (weight, REDUCED)}
    moment = reduced_shape(x.shape, dim, True), torch.promote_types(x.dtype, torch.float32)
    outputs = {"grad_x": (x.shape, x.dtype), "mean": moment, "scale": moment}
    attributes = {"epsilon": eps}
    return _job("backward.layer_norm_grad", x.shape, dim, inputs, outputs, attributes=attributes)


def _affine(x: Tensor, grad: Tensor, mean: Tensor, scale: Tensor, dim: Any, dtype: Any) -> Job:
    inputs = {"x": (x, WHOLE), "grad": (grad, WHOLE), "mean": (mean, KEPT), "scale": (scale, KEPT)}
    total = tuple(n for axis, n in enumerate(x.shape) if axis in dim), dtype
    outputs = {"grad_weight": total, "grad_bias": total}
    return _job("backward.affine_grad", x.shape, dim, inputs, outputs)


_ROWS = "Tensor input, Tensor result, Tensor grad, int[] dim"
SOFTMAX = TorchOperator(
    "softmax_backward(Tensor result, Tensor grad, int[] dim, ScalarType dtype) -> Tensor", _softmax
)
LOG_SOFTMAX = TorchOperator(
    "log_softmax_backward(Tensor grad, Tensor result, int[] dim, ScalarType dtype) -> Tensor",
    _log_softmax,
)
EXTREME = TorchOperator(
    f"extreme_backward({_ROWS}, bool nan_ties) -> Tensor",
    lambda x, y, grad, dim, ties: _of_reduction("extreme_grad", x, y, grad, dim, nan_ties=ties),
)
LOGSUMEXP = TorchOperator(
    f"logsumexp_backward({_ROWS}) -> Tensor",
    lambda x, y, grad, dim: _of_reduction("log_sum_exp_grad", x, y, grad, dim),
)
VECTOR_NORM = TorchOperator(
    f"vector_norm_backward({_ROWS}, float ord) -> Tensor",
    lambda x, y, grad, dim, order: _of_reduction("norm_grad", x, y, grad, dim, p=float(order)),
)
PROD = TorchOperator(
    "prod_backward(Tensor input, Tensor grad, int[] dim) -> Tensor",
    lambda x, grad, dim: _of_reduction("prod_grad", x, None, grad, dim),
)
INDEX = TorchOperator(
    "index_backward(Tensor places, Tensor indices, Tensor grad, int[] dim) -> Tensor", _index
)
LAYER_NORM = TorchOperator(
    "layer_norm_backward(Tensor input, Tensor grad, Tensor? weight, int[] dim, float eps) "
    "-> (Tensor grad_input, Tensor mean, Tensor scale)",
    _layer_norm,
)
AFFINE = TorchOperator(
    "affine_backward(Tensor input, Tensor grad, Tensor mean, Tensor scale, int[] dim, "
    "ScalarType dtype) -> (Tensor grad_weight, Tensor grad_bias)",
    _affine,
)
