"""`tbekit.torch.enabled()` takes over the matching calls, and changes no result."""

import pytest

torch = pytest.importorskip("torch")

from torch.autograd import forward_ad  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from harness.torch_calls import WIDTH, assert_same, device_of, sample, with_gradients  # noqa: E402
from tbekit.torch import enabled  # noqa: E402

TAKEN = {
    "sum": [
        lambda x: x.sum(),
        lambda x: torch.sum(x, axis=1, keepdims=True),
        lambda x: torch.sum(input=x, dim=[-1], out=None),
    ],
    "mean": [lambda x: x.mean(-1)],
    "max": [lambda x: x.max(), lambda x: torch.max(x, dim=1), lambda x: x.max(1, True).indices],
    "argmin": [lambda x: x.argmin(-1)],
    "vector_norm": [
        lambda x: x.norm(dim=-1),
        lambda x: torch.norm(x),
        lambda x: torch.linalg.norm(x, dim=1),
        lambda x: torch.linalg.vector_norm(x, ord=2, dim=1),
    ],
    "logsumexp": [lambda x: torch.special.logsumexp(x, 1)],
    "softmax": [
        lambda x: x.softmax(1),
        lambda x: torch.special.softmax(x, 1),
        lambda x: torch.softmax(x, 1, torch.float64),
        torch.nn.Softmax(-1),
    ],
    "log_softmax": [lambda x: functional.log_softmax(x, dim=-1)],
    "layer_norm": [
        torch.nn.LayerNorm(WIDTH, dtype=torch.float64),
        lambda x: torch.layer_norm(x, [WIDTH], None, None, 1e-5, False),
    ],
}
LEFT = [
    lambda x: torch.max(x, -x),
    lambda x: x.min(other=-x),
    lambda x: x.max(torch.tensor(0)),
    lambda x: torch.sum(x, 1, out=x.new_empty(3)),
    lambda x: x.short().sum(),
    lambda x: x.cdouble().mean(),
    lambda x: x.sum(dtype=torch.complex128),
    lambda x: x.to_sparse().sum(),
    lambda x: x.to_sparse_csr().sum(),
    lambda x: x[:1].expand(4, WIDTH).sum(0),
    lambda x: x.to("meta").sum(0).shape,
    lambda x: x.as_subclass(type("Own", (torch.Tensor,), {})).sum().item(),
    lambda x: x.norm("nuc"),
    lambda x: torch.linalg.norm(x, 2),
    lambda x: functional.softmax(x),
    lambda x: torch.vmap(lambda row: row.softmax(0))(x),
    lambda x: torch.func.grad(lambda x: x.logsumexp(1).sum())(x),
    lambda x: torch.func.jvp(lambda x: x.softmax(1), (x,), (x,)),
]


@pytest.mark.parametrize(("name", "spelling"), [(n, s) for n in TAKEN for s in TAKEN[n]])
def test_spellings_that_are_taken_over(name, spelling):
    x = sample(3, WIDTH)
    with enabled() as taken:
        result = spelling(x)
    assert taken.calls == {name: 1}
    assert_same(result, spelling(x))
    assert taken.count == 1


@pytest.mark.parametrize("spelling", LEFT)
@pytest.mark.filterwarnings("ignore:Implicit dimension choice", "ignore:Sparse")
def test_calls_that_are_left(spelling):
    x = sample(3, WIDTH)
    with enabled() as taken:
        result = spelling(x)
    assert taken.count == 0
    assert_same(result, spelling(x))


@pytest.mark.parametrize(
    "spelling", [lambda x: x.sum(2), lambda x: x[:0].amax(0), lambda x: x.long().softmax(1)]
)
def test_errors_are_pytorchs(spelling):
    with pytest.raises((IndexError, RuntimeError)) as theirs:
        spelling(sample(3, WIDTH))
    with pytest.raises(theirs.type) as ours, enabled():
        spelling(sample(3, WIDTH))
    assert str(ours.value) == str(theirs.value)


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm = torch.nn.LayerNorm(WIDTH)
        self.project = torch.nn.Linear(WIDTH, 3 * WIDTH)
        self.double()

    def forward(self, x):
        query, key, value = self.project(self.norm(x)).chunk(3, -1)
        mixed = functional.softmax(query @ key.mT, dim=-1) @ value
        return (x + mixed).log_softmax(-1) + x.short().sum()


def test_a_model_and_its_gradients(cached):
    model = Attention().to(device_of(cached))
    for length in (1, 4, 33):
        x = sample(2, length, WIDTH, device=device_of(cached))
        with enabled() as taken:
            result = with_gradients(model, x)
        assert taken.calls == {"layer_norm": 1, "softmax": 1, "log_softmax": 1}
        assert_same(result, with_gradients(model, x))


def encoder(**options):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 2, 8, 0.0, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 2, **options).double().eval()


def padded(device="cpu"):
    lengths = torch.tensor([[5], [2]], device=device)
    return sample(2, 5, WIDTH, device=device), torch.arange(5, device=device) >= lengths


FUSED = {
    "encoder": lambda model, x, mask: model(x, src_key_padding_mask=mask),
    "forward": lambda model, x, mask: model.forward(x, src_key_padding_mask=mask),
    "layer": lambda model, x, mask: model.layers[0](x, src_key_padding_mask=mask),
    "attention": lambda model, x, mask: model.layers[0].self_attn(x, x, x, mask),
}


@pytest.mark.parametrize("part", FUSED)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors", "ignore:nested_from_padded")
def test_fused_inference_paths_stay(cached, part):
    model, inputs = encoder().to(device_of(cached)), padded(device_of(cached))

    def run():
        with torch.no_grad(), torch.autograd.profiler.profile() as profile:
            result = FUSED[part](model, *inputs)
        return result, [e.name for e in profile.function_events if e.name.startswith("aten::")]

    expected, operators = run()
    with enabled() as taken, enabled():
        result, ours = run()
    assert_same(result, expected, rtol=0, atol=0)
    assert ours == operators and "aten::_native_multi_head_attention" in ours
    assert taken.count == 0


def test_an_encoder_off_its_fused_path_is_taken_over():
    model, (x, mask) = encoder(), padded()
    with enabled() as taken:
        with_grad = model(x, src_key_padding_mask=mask)
        with torch.no_grad(), torch.device("cpu"):  # another mode, which still closes the path
            under_mode = model(x, src_key_padding_mask=mask)
    assert taken.calls == {"layer_norm": 8}
    assert_same((with_grad, under_mode), (model(x, src_key_padding_mask=mask),) * 2)


@pytest.mark.filterwarnings("ignore")
def test_an_encoder_can_still_be_compiled_and_scripted():
    model, (x, mask) = encoder(), padded()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    scripted = [torch.jit.script(model)] if hasattr(torch.jit, "script") else []  # gone in 2.16
    with torch.no_grad():
        for each in (compiled, *scripted):
            with enabled():
                result = each(x, src_key_padding_mask=mask)
            assert_same(result, each(x, src_key_padding_mask=mask))
    assert torch.overrides.has_torch_function is torch._C._has_torch_function


def test_second_derivatives():
    model, x = Attention(), sample(3, WIDTH)

    def hessian():
        return torch.autograd.functional.hessian(lambda x: model(x).amin(-1).prod(), x)

    with enabled() as taken:
        result = hessian()
    assert taken.count == 5
    assert_same(result, hessian())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(reentrant):
    model, (ours, theirs) = Attention(), (sample(3, WIDTH, grad=True) for _ in range(2))
    with enabled():
        checkpoint(model, ours, use_reentrant=reentrant).sum().backward()
    model(theirs).sum().backward()
    assert_same(ours.grad, theirs.grad)


def test_a_compiled_model():
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    model, x = Attention(), sample(3, WIDTH)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for _ in range(2):
        with enabled():
            result = compiled(x)
    assert_same(result, model(x))
    assert [code.count("torch.ops.tbekit") for code in graphs] == [3]


def with_tangent(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(x, x).softmax(1)).tangent


@pytest.mark.parametrize(
    "derivative",
    [
        torch.func.grad(lambda x: x.logsumexp(1).sum()),
        lambda x: torch.func.jvp(lambda x: x.softmax(1), (x,), (x.clone(),)),
        with_tangent,
    ],
)
def test_compiled_derivatives_are_left(derivative):
    x = sample(3, WIDTH)
    with enabled():
        result = torch.compile(derivative, fullgraph=True, backend="aot_eager")(x)
    assert_same(result, derivative(x))
