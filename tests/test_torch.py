"""tbekit.torch's values, types and gradients, beside PyTorch's."""

import math
import random

import pytest

from tbekit import TbeError, build_config

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

import tbekit.torch as tt  # noqa: E402
from harness.targets import noting  # noqa: E402
from harness.torch_calls import (  # noqa: E402
    DIFFERENTIABLE,
    DISCRETE,
    WIDTH,
    assert_same,
    call,
    check,
    device_of,
    inputs_for,
    sample,
    values,
    with_gradients,
)

EVERY = DIFFERENTIABLE + DISCRETE
differentiable = pytest.mark.parametrize("each", DIFFERENTIABLE, ids=str)
every = pytest.mark.parametrize("each", EVERY, ids=str)
NAN, INF = math.nan, math.inf
HARD_ROWS = [
    [1, 3, 3, -2, -2, 0.5],
    [0, 2, -3, 4, 5, 1],
    [0, 2, 0, 4, 5, 1],
    [0, 0, 0, 0, 0, 0],
    [1, NAN, 2, NAN, -4, 3],
    [-INF, 1, 2, -INF, 3, 4],
]


@every
def test_values_and_gradients(cached, each):
    for shape in [(WIDTH,), (3, 5, WIDTH), (3000, WIDTH)]:
        check(each, *inputs_for(each, *shape, device=device_of(cached)))


def check_hard_rows(each):
    x, *parameters = inputs_for(each, WIDTH)
    for row in HARD_ROWS:
        check(each, torch.tensor([row, row[::-1]], dtype=x.dtype), *parameters)


@every
def test_ties_zeros_and_nan(each):
    check_hard_rows(each)


@pytest.mark.only("llvm")
@pytest.mark.sampled(llvm=0.3)
@pytest.mark.parametrize("order", [0, 0.5, 1, 3, -1, INF, -INF])
def test_other_norms(target, order):
    check_hard_rows(call("vector_norm", order, -1))


@every
def test_views_and_empty_batches(each):
    x, *parameters = inputs_for(each, 4, 3, 2 * WIDTH)
    dense = x[..., :WIDTH].contiguous()
    views = [x[..., ::2], dense.transpose(0, 1), dense[:1].expand(5, 3, WIDTH), dense._neg_view()]
    for view in views + ([dense[:0]] if each.args else []):
        check(each, view, *parameters)


@pytest.mark.parametrize("each", [call("sum", 1), call("max", 1, True), call("argmin")], ids=str)
def test_transposed_inputs_give_contiguous_results(each):
    x = sample(2, 3, 4, 5).permute(2, 3, 0, 1)
    assert_same(each.ours(x), each.theirs(x))
    assert values(each.ours(x)).is_contiguous()


@pytest.mark.parametrize("each", [each for each in EVERY if each.name != "layer_norm"], ids=str)
def test_scalars(each):
    check(each, sample())


@pytest.mark.parametrize(
    ("each", "dtype"),
    [
        (call("sum", -1), torch.bool),
        (call("sum", dtype=torch.int8), torch.int8),
        (call("sum", -1, dtype=torch.int8), torch.float64),
        (call("prod", -1), torch.bool),
        (call("mean", -1, dtype=torch.float64), torch.int32),
        (call("all", ()), torch.uint8),
        (call("softmax", -1, dtype=torch.float32), torch.bfloat16),
        (call("softmax", -1, dtype=torch.float64), torch.int64),
    ],
    ids=str,
)
def test_result_types(each, dtype):
    x = sample(300, WIDTH).abs().mul(9).to(dtype)
    assert_same(each.ours(x), each.theirs(x))


def random_call(rng):
    shape = [rng.choice([1, 2, 3, 17, 40]) for _ in range(rng.randint(1, 4))]
    name = rng.choice([name for name in tt.__all__ if name != "enabled"])
    dims = rng.sample(range(-len(shape), 0), rng.randint(1, len(shape)))
    keepdim = rng.random() < 0.5
    if name == "layer_norm":
        return call(name, tuple(shape[dims[0] :])), shape
    if "softmax" in name:
        return call(name, dims[0]), shape
    if name == "vector_norm":
        return call(name, rng.choice([1, 2, 3, -1, INF, -INF]), dims, keepdim), shape
    takes_one = name in ("prod", "max", "min", "argmax", "argmin")
    return call(name, dims[0] if takes_one else dims, keepdim), shape


def test_random_calls(request):
    """Against PyTorch in float64. `--sweep` sets the number."""
    rng = random.Random(request.config.option.seed)
    for _ in range(request.config.option.sweep or 1):
        each, shape = random_call(rng)
        dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32, torch.float64])
        order = rng.sample(range(len(shape)), len(shape))
        x, *parameters = inputs_for(each, *shape, dtype=dtype)
        x = x.permute(order).contiguous().permute([order.index(a) for a in range(len(shape))])
        if each.name == "prod":
            x = x.sign() + x / 8
        ours = with_gradients(each.ours, x, *parameters)
        exact = with_gradients(each.theirs, *(t.double() for t in (x, *parameters)))
        for got, wanted in zip(*map(torch.utils._pytree.tree_leaves, (ours, exact)), strict=True):
            with noting(each, dtype, shape, order):
                if got is None or not got.is_floating_point():
                    assert_same(got, wanted)
                else:
                    bound = 16 * torch.finfo(dtype).eps * max(1, wanted.abs().max().item())
                    assert got.dtype == dtype
                    assert_same(got.double(), wanted, rtol=0, atol=bound)


@differentiable
def test_gradcheck(each):
    inputs = inputs_for(each, 3, WIDTH, grad=True)
    assert torch.autograd.gradcheck(
        lambda *x: values(each.ours(*x)), inputs, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(lambda *x: values(each.ours(*x)), inputs, fast_mode=True)


def test_a_gradient_that_has_no_memory():
    """The gradient of sgn is a tensor of zeros with a null pointer."""
    x = sample(3, WIDTH, grad=True)
    tt.softmax(x, 1).backward(torch.ones_like(x))
    [gradient] = torch.autograd.grad(tt.softmax(x, 1).sgn().sum(), x)
    assert_same(gradient, torch.zeros_like(x))


def test_gradients_that_pytorch_leaves_undefined():
    class Blocked(torch.autograd.Function):
        forward, backward = staticmethod(lambda _, x: x.clone()), staticmethod(lambda *_: None)

    x = sample(3, WIDTH, grad=True)
    (tt.vector_norm(x, 0) + Blocked.apply(tt.softmax(x, 1)).sum()).backward()
    assert x.grad is None


def test_gradient_of_a_product_that_underflows():
    check(call("prod", 1), torch.tensor([[0, 1, 2], [1e-30, 1e-30, 1e10]]), rtol=1e-6, atol=0)


def test_backward_keeps_the_batch_invariance_of_forward():
    x, grad = sample(2, 50_000, grad=True), sample(2, 50_000, seed=1)
    with build_config(batch_invariant=True):
        y = tt.softmax(x, 1)
        inside = torch.autograd.grad(y, x, grad, retain_graph=True)
    assert_same(torch.autograd.grad(y, x, grad), inside, rtol=0, atol=0)


def test_running_out_of_memory_is_pytorchs_error(monkeypatch):
    def full(*_, **__):
        raise torch.OutOfMemoryError

    x = sample(3, WIDTH)
    monkeypatch.setattr(torch, "empty", full)
    monkeypatch.setattr(torch.Tensor, "new_empty", full)
    with pytest.raises(torch.OutOfMemoryError):
        tt.sum(x, 1)


def test_checkpoints():
    def recomputed(x):
        return checkpoint(lambda x: tt.softmax(x.sin(), 1), x, use_reentrant=False)

    x = sample(3, WIDTH)
    assert_same(with_gradients(recomputed, x), with_gradients(lambda x: x.sin().softmax(1), x))


@pytest.mark.parametrize("needed", ["x", "weight", "bias"])
def test_layer_norm_with_one_gradient(needed):
    given = {"x": sample(4, WIDTH), "weight": sample(WIDTH, seed=1), "bias": sample(WIDTH, seed=2)}
    if needed == "x":
        given |= {"weight": None, "bias": None}
    given[needed].requires_grad_()
    x, weight, bias = given.values()
    ours, theirs = (
        torch.autograd.grad(f(x, [WIDTH], weight, bias), given[needed], sample(4, WIDTH, seed=3))
        for f in (tt.layer_norm, torch.layer_norm)
    )
    assert_same(ours, theirs)


def test_second_derivatives_of_inputs_that_depend_on_each_other():
    x = sample(3, WIDTH, grad=True)
    ours, theirs = (
        torch.autograd.grad(f(x, [WIDTH], x[0], x[1]).square().sum(), x, create_graph=True)
        for f in (tt.layer_norm, torch.layer_norm)
    )
    assert_same(ours, theirs)


@differentiable
def test_backward_runs_tbekit_kernels(each):
    inputs = inputs_for(each, 3, WIDTH, grad=True)
    y = values(each.ours(*inputs))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.autograd.grad(y, inputs, torch.ones_like(y))
    names = {event.name for event in profile.events()}
    is_view = each.name in ("sum", "mean")
    assert "aten::expand" in names if is_view else any(n.startswith("tbekit::") for n in names)


@every
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap(each):
    inputs = inputs_for(each, 2, 3, WIDTH)
    dims = (1, *[None] * (len(inputs) - 1))
    ours, theirs = (
        with_gradients(torch.vmap(lambda *x, f=f: values(f(*x)), dims), *inputs)
        for f in (each.ours, each.theirs)
    )
    assert_same(ours, theirs)


@differentiable
def test_other_derivatives_are_refused(each):
    x, *parameters = inputs_for(each, 3, WIDTH)

    def total(x):
        return values(each.ours(x, *parameters)).sum()

    with pytest.raises(TbeError, match="forward-mode"), torch.autograd.forward_ad.dual_level():
        total(torch.autograd.forward_ad.make_dual(x, x))
    with pytest.raises(TbeError, match="forward-mode"):
        torch.func.jvp(total, (x,), (x,))
    with pytest.raises(TbeError, match=r"torch\.func"):
        torch.func.grad(total)(x)


@pytest.mark.parametrize(
    ("refused", "message"),
    [
        (lambda x: tt.sum(x, 2), "sum: dim 2 is out of range"),
        (lambda x: tt.sum(x, [0, -2]), "twice"),
        (lambda x: tt.sum(x, {0}), "not an axis"),
        (lambda x: tt.sum(x, 0, "yes"), "keepdim"),
        (lambda x: tt.sum(x.numpy()), "ndarray"),
        (lambda x: tt.sum(x.to_sparse()), "sparse"),
        (lambda x: tt.sum(x.short()), "torch.int16"),
        (lambda x: tt.mean(x.long()), "torch.int64"),
        (lambda x: tt.max(x[:0]), "empty"),
        (lambda x: tt.argmax(x, (0, 1)), "one integer"),
        (lambda x: tt.softmax(x, None), "one integer"),
        (lambda x: tt.vector_norm(x, "inf"), r"ord 'inf'.*float\('inf'\)"),
        (lambda x: tt.layer_norm(x, WIDTH), "not a sequence"),
        (lambda x: tt.vector_norm(x, dtype=torch.float32), "wider"),
        (lambda x: tt.layer_norm(x, [3]), "normalized_shape"),
        (lambda x: tt.layer_norm(x, [WIDTH], x), "weight has shape"),
        (lambda x: tt.layer_norm(x, [WIDTH], 1.0), "weight is a float"),
        (lambda x: torch.ops.tbekit.prod_backward(x, x, [1]), "grad has shape"),
    ],
)
def test_bad_calls_are_refused(refused, message):
    with pytest.raises(TbeError, match=message):
        refused(sample(3, WIDTH))
