"""The operators under torch.ops.tbekit."""

from functools import partial

from tbekit.torch import gradients, rules
from tbekit.torch.library import TorchOperator

_DIMS = "int[1]? dim=None, bool keepdim=False"
_DTYPE = "ScalarType? dtype=None"
# Where PyTorch's autocast computes the function of the same name in float32.
_GPU, _EVERYWHERE = ("cuda",), ("cpu", "cuda")

SUM = TorchOperator(
    f"sum(Tensor input, {_DIMS}, {_DTYPE}) -> Tensor",
    partial(rules.accumulation, "reduce_sum_d"),
    gradients.SUM,
    _GPU,
)
PROD = TorchOperator(
    f"prod(Tensor input, {_DIMS}, {_DTYPE}) -> Tensor",
    partial(rules.accumulation, "reduce_prod_d"),
    gradients.PROD,
    _EVERYWHERE,
)
MEAN = TorchOperator(f"mean(Tensor input, {_DIMS}, {_DTYPE}) -> Tensor", rules.mean, gradients.MEAN)
VECTOR_NORM = TorchOperator(
    f"vector_norm(Tensor x, float ord=2.0, {_DIMS}, {_DTYPE}) -> Tensor",
    rules.vector_norm,
    gradients.VECTOR_NORM,
    _GPU,
)
LOGSUMEXP = TorchOperator(
    f"logsumexp(Tensor input, {_DIMS}, {_DTYPE}) -> Tensor",
    rules.logsumexp,
    gradients.LOGSUMEXP,
    _GPU,
)
SOFTMAX, LOG_SOFTMAX = (
    TorchOperator(
        f"{name}(Tensor input, int dim, {_DTYPE}) -> Tensor",
        partial(rules.normalization, f"{name}_v2"),
        gradient,
        _GPU,
    )
    for name, gradient in (("softmax", gradients.SOFTMAX), ("log_softmax", gradients.LOG_SOFTMAX))
)
LAYER_NORM = TorchOperator(
    "layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, "
    f"float eps=1e-05, {_DTYPE}) -> Tensor",
    rules.layer_norm,
    gradients.LAYER_NORM,
    _GPU,
)
ANY, ALL = (
    TorchOperator(
        f"{name}(Tensor input, {_DIMS}) -> Tensor", partial(rules.truth, f"reduce_{name}_d")
    )
    for name in ("any", "all")
)


def _extremes(name: str) -> tuple[TorchOperator, ...]:
    values = partial(rules.extreme, f"reduce_{name}_d")
    return (
        TorchOperator(f"{name}(Tensor input) -> Tensor", values, gradients.extreme(name)),
        TorchOperator(
            f"{name}.dim(Tensor input, int dim, bool keepdim=False) "
            "-> (Tensor values, Tensor indices)",
            partial(rules.extreme_and_index, f"arg_{name}_with_value"),
            gradients.CHOSEN,
            reverses_results=True,
        ),
        TorchOperator(
            f"a{name}(Tensor input, {_DIMS}) -> Tensor", values, gradients.extreme(f"a{name}")
        ),
        TorchOperator(
            f"arg{name}(Tensor input, int? dim=None, bool keepdim=False) -> Tensor",
            partial(rules.index, f"arg_{name}_d"),
        ),
    )


MAX, MAX_DIM, AMAX, ARGMAX = _extremes("max")
MIN, MIN_DIM, AMIN, ARGMIN = _extremes("min")
