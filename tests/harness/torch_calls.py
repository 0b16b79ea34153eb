"""Calls that PyTorch and tbekit.torch both take, and their comparison."""

from typing import NamedTuple

import torch

import tbekit.torch
from harness.targets import Mode

_HOMES = {"vector_norm": torch.linalg, "layer_norm": torch.nn.functional}


class Call(NamedTuple):
    name: str
    args: tuple = ()
    kwargs: tuple = ()

    def ours(self, x, *tensors):
        return getattr(tbekit.torch, self.name)(x, *self.args, *tensors, **dict(self.kwargs))

    def theirs(self, x, *tensors):
        function = getattr(_HOMES.get(self.name, torch), self.name)
        return function(x, *self.args, *tensors, **dict(self.kwargs))

    def __str__(self):
        words = [*map(str, self.args), *(f"{key}={value}" for key, value in self.kwargs)]
        return f"{self.name}({','.join(words)})".replace(" ", "")


def call(name, *args, **kwargs):
    return Call(name, args, tuple(kwargs.items()))


# On an input whose last dimension is WIDTH, in float64, these share their kernels among the tests.
WIDTH = 6
DIFFERENTIABLE = [
    call("sum", -1),
    call("mean", -1, keepdim=True),
    call("prod", -1),
    call("max"),
    call("max", -1),
    call("amin", -1),
    call("vector_norm", 2, -1),
    call("logsumexp", -1),
    call("softmax", -1),
    call("log_softmax", -1),
    call("layer_norm", (WIDTH,)),
]
DISCRETE = [call("any", -1), call("argmin", -1)]


def device_of(target):
    """A cross-build runs the test on the CPU, to learn which kernels it needs."""
    return "cuda" if target.name == "cuda" and target.mode is not Mode.COMPILE else "cpu"


def sample(*shape, dtype=torch.float64, device="cpu", seed=0, grad=False):
    values = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    if not dtype.is_floating_point:
        values = (values * 2).round().long()
    return values.to(device, dtype).requires_grad_(grad)


def inputs_for(each, *shape, **options):
    """x, and a layer norm's weight and bias."""
    count = 2 if each.name == "layer_norm" else 0
    parameters = [sample(*each.args[0], **{**options, "seed": 1 + i}) for i in range(count)]
    return [sample(*shape, **options), *parameters]


def values(result):
    return result[0] if isinstance(result, tuple) else result


def with_gradients(function, *inputs):
    """The result, and the gradients of a weighted sum of it."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    result = function(*inputs)
    y = values(result)
    if not y.requires_grad:
        return result, None
    weights = sample(*y.shape, dtype=y.dtype, device=y.device, seed=9)
    return result, torch.autograd.grad(y, inputs, weights, materialize_grads=True)


def assert_same(ours, theirs, **tolerances):
    torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerances)


def check(each, *inputs, **tolerances):
    """The same shapes, types, values and gradients as PyTorch's."""
    ours, theirs = (with_gradients(f, *inputs) for f in (each.ours, each.theirs))
    assert type(ours[0]) is type(theirs[0])
    assert_same(ours, theirs, **tolerances)
