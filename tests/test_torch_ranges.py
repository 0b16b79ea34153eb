"""Gradients that fit their type are right too, beside formulas in extended precision."""

import math
import random

import ml_dtypes
import numpy as np
import pytest

torch = pytest.importorskip("torch")

import tbekit.torch as tt  # noqa: E402
from harness.calls import FLOATS  # noqa: E402
from harness.targets import noting  # noqa: E402
from harness.torch_calls import device_of  # noqa: E402
from tbekit.reference.extremes import stretched  # noqa: E402
from tbekit.reference.tensors import Element  # noqa: E402
from tbekit.reference.transfer import to_numpy, to_torch  # noqa: E402

INF = math.inf
SPREAD = np.array([0, 1, 2, 4, 4, 7, 1])


def total(x):
    return x.sum(-1, keepdims=True)


def others(x):
    """For each element, the sum of the rest of its row."""
    return x @ (1 - np.eye(x.shape[-1], dtype=x.dtype))


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / total(powers)


def gaps(x):
    """Rounding x - max changes its exponential in step with its size."""
    return 1 + np.minimum(x.max(-1, keepdims=True) - x, 800) / 4


# From rows x and their results' gradients g: the gradient, and what its error goes with.
def of_norm(order):
    def gradient(x, g):
        ratio = abs(x) / total(abs(x) ** order) ** (1 / x.dtype.type(order))
        true = np.where(x == 0, 0, g * np.sign(x) * ratio ** (order - 1))
        return true, abs(true) * (1 + (order != 2) * abs(np.log(ratio + (x == 0))))

    return gradient


def of_prod(x, g):
    fractions, powers = np.frexp(np.where(np.eye(x.shape[-1]), 1, x[..., None, :]))
    true = g * np.ldexp(fractions.prod(-1), powers.sum(-1).clip(-9000, 9000))
    return true, abs(true) * (1 + x.shape[-1] / 8)


def of_logsumexp(x, g):
    return g * softmax(x), abs(g) * softmax(x) * gaps(x)


def of_softmax(x, g):
    s = softmax(x)
    rough = s * gaps(x)
    return s * (g * others(s) - others(s * g)), 4 * gaps(x) * s * (
        abs(g) * others(rough) + others(rough * abs(g))
    )


def of_log_softmax(x, g):
    s = softmax(x)
    rough = s * (gaps(x) + np.log(x.shape[-1]))
    return g * others(s) - s * others(g), 4 * (abs(g) * others(rough) + rough * others(abs(g)))


def of_layer_norm(x, g):
    offsets = x - x.mean(-1, keepdims=True)
    scale = 1 / np.sqrt((offsets**2).mean(-1, keepdims=True) + 1e-5)
    normal = offsets * scale
    true = scale * (g - g.mean(-1, keepdims=True) - normal * (g * normal).mean(-1, keepdims=True))
    return true, scale * (abs(g) + abs(g).max(-1, keepdims=True)) * (1 + abs(normal))


# The function of a tensor and a dim, its kind of data, and its gradient.
FUNCTIONS = {
    "mean": (lambda x, d: tt.mean(x, d, True), "terms", lambda x, g: [g / x.shape[-1] + 0 * x] * 2),
    "prod": (lambda x, d: tt.prod(x, d, True), "factors", of_prod),
    **{
        f"norm {p}": (lambda x, d, p=p: tt.vector_norm(x, p, d, True), "terms", of_norm(p))
        for p in (2, 3, 0.5)
    },
    "logsumexp": (lambda x, d: tt.logsumexp(x, d, True), "logits", of_logsumexp),
    "softmax": (tt.softmax, "logits", of_softmax),
    "log_softmax": (tt.log_softmax, "logits", of_log_softmax),
    "layer_norm": (lambda x, d: tt.layer_norm(x, x.shape[-1:]), "terms", of_layer_norm),
}


@pytest.mark.sampled(llvm=0.6)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", FUNCTIONS)
@np.errstate(all="ignore")
def test_gradient_over_the_whole_range(cached, name, dtype):
    function, data, gradient = FUNCTIONS[name]
    dim = 1 if name == "layer_norm" else random.Random(f"{cached.seed} {name} {dtype}").randrange(2)
    rng, element, info = np.random.default_rng(cached.seed), Element(dtype), ml_dtypes.finfo(dtype)

    def placed(rows):
        return to_torch(np.moveaxis(rows, 1, dim).copy()).to(device_of(cached))

    for length in (2, 5, int(rng.integers(6, 90))):
        x = stretched(rng, rng.standard_normal((64, length)), element, (1,), data)
        y = function(tensor := placed(x).requires_grad_(), dim)
        g = rng.standard_normal((64, y.shape[dim]))
        g = np.ldexp(
            g, rng.integers(-info.maxexp, info.maxexp - 3, (64, 1)) * rng.integers(2, size=(64, 1))
        )
        g = element.store(g)
        [got] = torch.autograd.grad(y, tensor, placed(g))
        got = np.moveaxis(to_numpy(got), dim, 1).astype(np.longdouble)
        x, g = (each.astype(np.float64).astype(np.longdouble) for each in (x, g))
        true, scale = gradient(x, g)
        share = 1e-13 if dtype == "float64" else max(2e-6, float(info.eps))
        slack = share * abs(scale) + 4 * float(info.smallest_normal)
        if "softmax" in name:  # their saved results cannot show what is below the type's range
            slack += float(info.smallest_subnormal) * length * total(abs(g))
        wrong = (abs(true) + slack < float(info.max)) & ~(abs(got - true) <= slack)
        with noting(f"dim {dim}", *(each[wrong.any(1)][:1] for each in (x, g, got, true))):
            assert not wrong.any()


def first_share(x):
    return tt.softmax(x, 0)[0]


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    ("function", "dtype", "x", "expected"),
    [
        (tt.vector_norm, "float32", [1e20, 1, 1], [1, 1e-20, 1e-20]),
        (tt.vector_norm, "float16", [6e4, 6e4], [0.5**0.5] * 2),
        (tt.prod, "float64", [1e300, 1e-300, 1e300, 1e-290], [1e-290, INF, 1e-290, 1e300]),
        (lambda x: tt.logsumexp(x, 0), "float32", [1e8, 1e8], [0.5, 0.5]),
        (lambda x: tt.logsumexp(x, 0), "bfloat16", [300, 300], [0.5, 0.5]),
        (lambda x: tt.logsumexp(x, 0), "bfloat16", [30, 30], [0.5, 0.5]),
        (
            lambda x: tt.logsumexp(tt.logsumexp(x, 1), 0),
            "float32",
            [[-INF] * 2, [0, 0]],
            [[0, 0], [0.5, 0.5]],
        ),
        (lambda x: tt.log_softmax(x, 0)[0] * 2**15, "float16", [18, 0], [4.99e-4, -4.99e-4]),
        (lambda x: tt.vector_norm(x, -1), "float64", [5e307, 1e308], [4 / 9, 1 / 9]),
        (first_share, "float64", [40, 0], [math.exp(-40), -math.exp(-40)]),
        (lambda x: tt.log_softmax(x, 0)[0], "float64", [40, 0], [math.exp(-40), -math.exp(-40)]),
    ],
)
def test_example(cached, function, dtype, x, expected, create_graph):
    options = {"dtype": getattr(torch, dtype), "device": device_of(cached)}
    x = torch.tensor(x, requires_grad=True, **options)
    [got] = torch.autograd.grad(function(x), x, create_graph=create_graph)
    tolerance = 4 * torch.finfo(x.dtype).eps
    torch.testing.assert_close(got, torch.tensor(expected, **options), rtol=tolerance, atol=0)


@pytest.mark.parametrize(
    ("offset", "scale"), [(1e7, 1), (0, 4e37), (2.0**126, 2.0**103), (0, 2.0**-149)]
)
def test_weight_gradient_of_a_layer_norm(cached, offset, scale):
    x = torch.tensor(offset + scale * SPREAD[None], dtype=torch.float32, device=device_of(cached))
    weight = torch.ones(7, device=x.device, requires_grad=True)
    tt.layer_norm(x, (7,), weight, eps=0).sum().backward()
    expected = (SPREAD - SPREAD.mean()) / SPREAD.std()
    np.testing.assert_allclose(to_numpy(weight.grad), expected, rtol=2e-6)
