"""tbekit's kernels as PyTorch operators, with gradients. See docs/torch.md."""

import torch

from tbekit.torch.functions import (
    all,
    amax,
    amin,
    any,
    argmax,
    argmin,
    layer_norm,
    log_softmax,
    logsumexp,
    max,
    mean,
    min,
    prod,
    softmax,
    sum,
    vector_norm,
)
from tbekit.torch.takeover import enabled

if torch.distributed.is_available():
    from tbekit.torch import sharding  # noqa: F401 (it registers the rules)

__all__ = [
    "all",
    "amax",
    "amin",
    "any",
    "argmax",
    "argmin",
    "enabled",
    "layer_norm",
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
