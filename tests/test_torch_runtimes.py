"""tbekit.torch under opcheck, torch.compile, autocast, streams and CUDA graphs."""

import pytest

torch = pytest.importorskip("torch")

import tbekit.torch as tt  # noqa: E402
from harness.targets import Mode  # noqa: E402
from harness.torch_calls import (  # noqa: E402
    DIFFERENTIABLE,
    DISCRETE,
    WIDTH,
    assert_same,
    call,
    device_of,
    inputs_for,
    sample,
    values,
    with_gradients,
)

EVERY = DIFFERENTIABLE + DISCRETE
SLEEP_CYCLES = 200_000_000


@pytest.fixture
def device(cached, request):
    if cached.mode is Mode.COMPILE and not request.config.option.build_into:
        pytest.skip("too many kernels to compile without running them")
    return device_of(cached)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("each", EVERY, ids=str)
def test_opcheck(each):
    x, *parameters = inputs_for(each, 3, WIDTH, grad=True)
    packet = getattr(torch.ops.tbekit, each.name)
    operator = packet.dim if each.name == "max" and each.args else packet.default
    outcomes = torch.library.opcheck(operator, (x, *each.args, *parameters), dict(each.kwargs))
    assert set(outcomes.values()) == {"SUCCESS"}


def everything(which):
    def run(x, weight, bias):
        results = [
            values(getattr(each, which)(x, *[weight, bias] * (each.name == "layer_norm")))
            for each in EVERY
        ]
        return torch.cat([result.flatten().to(x.dtype) for result in results])

    return run


def batch(rows, device):
    return inputs_for(call("layer_norm", (WIDTH,)), rows, WIDTH, device=device)


def test_one_compiled_graph_serves_every_batch(device):
    compiled = torch.compile(everything("ours"), fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in ((3, "default"), (9, "fail_on_recompile")):
        inputs = batch(rows, device)
        with torch.compiler.set_stance(stance):
            result = with_gradients(compiled, *inputs)
        assert_same(result, with_gradients(everything("theirs"), *inputs))


def test_compiled_arguments_may_be_symbolic():
    def chain(x, dim, order, eps):
        return tt.vector_norm(tt.layer_norm(x, x.shape[1:], eps=eps), order, dim)

    arguments = sample(3, WIDTH), 1, 2.0, 1e-5
    compiled = torch.compile(chain, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(compiled(*arguments), chain(*arguments))


def test_inductor(device):
    def chain(library):
        return lambda x: library.max(library.softmax(x.t(), -1), -1).values

    x = sample(WIDTH, 5, device=device)
    compiled = torch.compile(chain(tt), fullgraph=True)
    assert_same(with_gradients(compiled, x), with_gradients(chain(torch), x))


def test_inference_mode_and_tracing():
    inputs = batch(3, "cpu")
    expected = everything("theirs")(*inputs)
    with torch.inference_mode():
        assert_same(everything("ours")(*batch(3, "cpu")), expected)
    traced = torch.fx.experimental.proxy_tensor.make_fx(everything("ours"))(*batch(3, "cpu"))
    assert "torch.ops.tbekit.softmax" in traced.code
    assert_same(traced(*inputs), expected)


@pytest.mark.parametrize("each", EVERY, ids=str)
def test_autocast_gives_pytorch_types(each):
    """Fake tensors stand for either device, and need no kernel."""
    for device in ("cpu", "cuda"):
        with torch._subclasses.FakeTensorMode():
            x = torch.empty(3, WIDTH, dtype=torch.bfloat16, device=device)
            torch.set_autocast_enabled(device, True)
            try:
                assert values(each.ours(x)).dtype == values(each.theirs(x)).dtype
            finally:
                torch.set_autocast_enabled(device, False)


def check_autocast(each, x, *parameters):
    """For a call that autocast computes in float32."""
    operator = getattr(torch.ops.tbekit, each.name)
    widened = with_gradients(
        lambda x, *rest: operator(x, *each.args, *rest, dtype=torch.float32), x, *parameters
    )
    assert_same(widened, with_gradients(lambda x, *p: each.theirs(x.float(), *p), x, *parameters))
    if each.name == "prod" or x.is_cuda:
        compiled = torch.compile(each.ours, fullgraph=True, backend="aot_eager")
        for function in (each.ours, compiled):
            cast = torch.autocast(x.device.type, torch.bfloat16)(function)
            assert_same(with_gradients(cast, x, *parameters), widened, rtol=0, atol=0)


def test_autocast_product(device):
    check_autocast(call("prod", -1), sample(7, WIDTH, dtype=torch.bfloat16, device=device))


@pytest.mark.only("cuda")
@pytest.mark.parametrize("each", [call("softmax", -1), call("layer_norm", (768,))], ids=str)
def test_autocast_on_a_gpu(device, each):
    x, *parameters = inputs_for(each, 7, 768, dtype=torch.float32, device=device)
    check_autocast(each, x.bfloat16(), *parameters)


@pytest.fixture
def warm_on_gpu(device):
    """The inputs of `everything`, whose kernels are then loaded."""
    inputs = batch(5000, device)
    with_gradients(everything("ours"), *inputs)
    if device == "cpu":
        pytest.skip("compiled, not run")
    return inputs


@pytest.mark.only("cuda")
def test_calls_join_the_current_stream(warm_on_gpu):
    x, weight, bias = warm_on_gpu
    expected = everything("theirs")(2 * x, weight, bias)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLEEP_CYCLES)
        assert_same(everything("ours")(x.mul_(2), weight, bias), expected)


@pytest.mark.only("cuda")
def test_cuda_graphs_replay_both_passes(warm_on_gpu):
    def leaves():
        return tuple(t.detach().clone().requires_grad_() for t in warm_on_gpu)

    graphed = torch.cuda.make_graphed_callables(everything("ours"), leaves())
    for scale in (2, -3):
        inputs = [scale * t for t in warm_on_gpu]
        assert_same(with_gradients(graphed, *inputs), with_gradients(everything("theirs"), *inputs))
