"""Kernels and tbekit.functional under PyTorch's tracers, transforms and autograd."""

import pytest

torch = pytest.importorskip("torch")

from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import tbekit.torch as tt  # noqa: E402
from harness.calls import call, tensor  # noqa: E402
from harness.torch_calls import assert_same, device_of, sample  # noqa: E402
from tbekit import TbeError  # noqa: E402
from tbekit import functional as F  # noqa: E402


@pytest.fixture
def x(cached):
    return sample(4, 6, device=device_of(cached))


@pytest.fixture(params=["kernel", "functional", "permuted"])
def total(request, cached, x):
    """Row sums. They have been called, so that short paths and remembered calls come first."""
    if request.param == "kernel":
        function = cached.kernel(call("reduce_sum_d", tensor((4, 6), "float64"), {}, [1]))
    else:
        function = {
            "functional": lambda x: F.sum(x, axis=1),
            "permuted": lambda x: F.sum(x.T, axis=0),
        }[request.param]
    for _ in range(3):
        function(x)
    return lambda x: function(x) * 1


def with_tangent(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, x.clone()))


OBSERVERS = {
    "make_fx": (lambda f, x: make_fx(f)(x)(2 * x) / 2, "dispatch mode"),
    "pre_dispatch": (lambda f, x: make_fx(f, pre_dispatch=True)(x)(2 * x) / 2, "dispatch mode"),
    "fake": (lambda f, x: make_fx(f, tracing_mode="fake")(x)(x), "FakeTensor"),
    "vmap": (lambda f, x: torch.vmap(f)(x[None])[0], "torch.func"),
    "functionalize": (lambda f, x: torch.func.functionalize(f)(x), "torch.func"),
    "grad": (lambda f, x: torch.func.grad(lambda x: f(x).sum())(x), "torch.func"),
    "jvp": (lambda f, x: torch.func.jvp(f, (x,), (x.clone(),)), "torch.func"),
    "dual": (with_tangent, "tangent"),
}


@pytest.mark.parametrize("observer", OBSERVERS)
def test_what_would_miss_the_kernel_is_refused(total, x, observer):
    observe, cause = OBSERVERS[observer]
    with pytest.raises(TbeError, match=cause):
        observe(total, x)
    assert_same(total(x), x.sum(1))


@pytest.mark.parametrize("observer", list(OBSERVERS)[:5])
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_the_remedies_work(total, x, observer):
    own = torch.library.custom_op(
        "tbekit_tests::total", total, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    own.register_fake(lambda x: x.new_empty(x.shape[0]))
    for function in (lambda x: own(x), lambda x: tt.sum(x, 1)):
        assert_same(OBSERVERS[observer][0](function, x), x.sum(1))


def test_a_mode_that_only_watches_is_no_obstacle(total, x):
    with FlopCounterMode(display=False):
        assert_same(total(x), x.sum(1))


@pytest.mark.only("llvm")
def test_constants_are_taken_inside_transforms(cached, x):
    kernel = cached.kernel(call("reduce_sum_d", tensor((4, 6), "float64"), {}, [1]))
    weights = kernel(x)
    for function in (kernel, lambda x: F.sum(x, axis=1)):

        def weighted(w, function=function):
            return w * function(x)

        assert_same(torch.func.grad(lambda w: weighted(w).sum())(weights), x.sum(1))
        assert_same(torch.func.functionalize(weighted)(weights), x.sum(1) ** 2)
        assert_same(torch.vmap(weighted)(weights[None])[0], x.sum(1) ** 2)


def test_forward_mode_without_a_tangent_to_drop(total, x):
    class Total(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: total(x))
        jvp = staticmethod(lambda ctx, tangent: total(tangent))

    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, 2 * x)
        assert_same((total(x), total(dual.detach())), (x.sum(1),) * 2)
        assert_same(forward_ad.unpack_dual(Total.apply(dual)).tangent, 2 * x.sum(1))
        assert_same(tt.argmin(dual, 1), x.argmin(1))


@pytest.mark.filterwarnings("ignore")
def test_torch_compile_runs_the_kernel_between_graphs(total, x):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: total(x + 1) * 2, backend="aot_eager")
    for each in (x, 3 * x):
        assert_same(compiled(each), (each + 1).sum(1) * 2)


def test_autograd_sees_a_write_to_out(cached, x):
    kernel = cached.kernel(call("arg_max_with_value", tensor((4, 6), "float64"), {}, {}, 1))
    index, _ = kernel(x)
    weight, room = x.new_ones(4, requires_grad=True), x.new_ones(5)
    for value in (room[:4], room[1:]):  # the second is misaligned
        for container in (tuple, list):  # the short path, and the checked call
            loss, version = (weight * value).sum(), index._version
            kernel(x, out=container([index, value]))
            assert index._version > version
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
    version = room._version
    with pytest.raises(TbeError, match="shape"):
        kernel(x, out=(index, room))
    with pytest.raises(TbeError, match="tangent"), forward_ad.dual_level():
        kernel(x, out=(index, forward_ad.make_dual(x.new_ones(4), x.new_ones(4))))
    assert room._version == version
    with torch.inference_mode():
        assert_same(kernel(x, out=kernel(x))[1], x.amax(1))
