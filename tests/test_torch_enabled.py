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
