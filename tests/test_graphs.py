"""Users' own graphs: random ones, the examples, plain te and topi, and what is refused."""

import math
import random
import runpy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import tbekit
from harness.graphs import graph, numpy_functions, random_graph
from harness.targets import noting, repeat
from tbekit.reference.tensors import Element

RANDOM_GRAPHS = 36
EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
ROWS, SQUARE = (13, 37), (24, 24)


def pytest_generate_tests(metafunc):
    if "number" in metafunc.fixturenames:
        metafunc.parametrize("number", range(metafunc.config.option.sweep or RANDOM_GRAPHS))


def run(target, subject, arrays):
    kernel = target.kernel(subject)
    results = target.run(kernel, *arrays)
    repeat(kernel, arrays, results)
    return results


def wide(arrays):
    return [x.astype(np.float64) if "float" in x.dtype.name else x for x in arrays]


def assert_close(results, expected, slacks):
    """Each result is its expected value, give or take its slack, rounded once."""
    for result, value, slack in zip(results, expected, slacks, strict=True):
        assert result.shape == np.shape(value)
        with np.errstate(all="ignore"):
            slack = np.where(np.isfinite(value), slack, 0)
            low, high = (Element(result.dtype.name).store(value + s) for s in (-slack, slack))
        right = (low <= result) & (result <= high) | (result != result) & (value != value)
        assert right.all(), f"got {result[~right][:4]}, not {np.asarray(value)[~right][:4]}"


def test_random_graph(target, number):
    subject = random_graph(random.Random(f"{target.seed} {number}"), kinds_of_axes=number % 4)
    arrays, rng = subject.samples(target.seed), np.random.default_rng(0)
    with noting(subject):
        results = run(target, subject, arrays)
        exact = subject.evaluate(numpy_functions(), wide(arrays))
        # The tolerance is how far the outputs move when every step is a little off.
        error = 1e-13 if subject.inputs[0][1] == "float64" else 1e-6
        tries = [subject.evaluate(numpy_functions(rng, error), wide(arrays)) for _ in range(8)]
        moves = [np.max([abs(t[n] - y) for t in tries], 0) for n, y in enumerate(exact)]
        assert_close(results, exact, [4 * (move + move.mean()) for move in moves])


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


@dataclass(frozen=True)
class Example:
    name: str
    args: tuple
    batch_invariant = False
    kwargs = {}  # noqa: RUF012 (never changed)

    @property
    def kernel_name(self):
        return f"example_{self.name}_{'float16' in self.args}"

    @property
    def entry_point(self):
        return runpy.run_path(str(EXAMPLES / f"{self.name}.py"))[self.name]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("name", "formula"),
    {
        "rms_norm": lambda x, w: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w,
        "l2_normalize": lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True),
        "mean_squared_error": lambda x, y: ((x - y) ** 2).mean().reshape(1),
        "masked_softmax": lambda x, mask: softmax(np.where(mask, x * 0.125, -np.inf)),
        "gelu": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_example(target, name, formula, dtype):
    assert len((EXAMPLES / f"{name}.py").read_text().splitlines()) < 30
    shape = (3, 29, 131)
    args = (shape, (3, 1, 131), dtype, 0.125) if name == "masked_softmax" else (shape, dtype)
    kernel = target.kernel(Example(name, args))
    arrays = graph("", *((spec.shape, spec.dtype) for spec in kernel.inputs)).samples()
    expected = formula(*wide(arrays))
    assert_close(target.run(kernel, *arrays), [expected], [4e-6 * abs(expected)])
    assert kernel.plan.steps == 1


def each_graph(table):
    return pytest.mark.parametrize(("subject", "formula"), table.values(), ids=list(table))


K = "k = te.reduce_axis((0, 37))\n"


@pytest.mark.sampled(cuda=0.6)
@each_graph(
    {
        "softmax": (graph("topi.nn.softmax(a, 0)", ROWS), lambda a: [softmax(a, 0)]),
        "long sums of exp, under a mask that does or does not depend on the maximum": (
            graph(
                "s = vsub(a, broadcast(reduce_max(a, 1, True), a.shape))\n"
                "t = vsub(b, broadcast(reduce_max(b, 1, True), b.shape))\n"
                "sum(vcmpsel(s, -2, 'gt', vexp(s), 0), 1), sum(vcmpsel(b, 0, 'gt', vexp(t), 0), 1)",
                (2, 300007),
                (1, 300011),
            ),
            lambda a, b: [
                np.where(keep, np.exp(x - x.max(1, keepdims=True)), 0).sum(1)
                for x, keep in ((a, a - a.max(1, keepdims=True) > -2), (b, b > 0))
            ],
        ),
        "argmax": (graph("topi.argmax(a, 1)", ROWS), lambda a: [a.argmax(1)]),
        "all": (
            graph("topi.all(vcmp(a, -2, 'gt'), 1), topi.any(vcmp(a, 2, 'gt'), 1)", ROWS),
            lambda a: [(a > -2).all(1), (a > 2).any(1)],
        ),
        "argmax of the lowest value": (
            graph("topi.argmax(topi.cast(a * 0.0, 'uint8'), 1)", (2, 40)),
            lambda a: [np.zeros(2, "int32")],
        ),
        "a reducer's own start": (
            graph(
                K + "start = lambda t: tvm.const(9, 'float32')\n"
                "top = te.comm_reducer(lambda x, y: te.max(x, y), start)\n"
                "add = te.comm_reducer(lambda x, y: x + y, start)\n"
                "[te.compute((13,), lambda i: f(a[i, k], k)) for f in (top, add)]",
                ROWS,
            ),
            lambda a: [np.maximum(a.max(1), 9), a.sum(1) + 9],
        ),
        "global pool": (
            graph("topi.nn.global_pool(a, 'avg')", (2, 3, 5, 7)),
            lambda a: [a.mean((2, 3), keepdims=True)],
        ),
        "matmul": (graph("topi.matmul(a, b)", ROWS, (37, 9)), lambda a, b: [a @ b]),
        "transpose": (graph("topi.transpose(a) * 2.0", ROWS), lambda a: [a.T * 2]),
        "reshape": (graph("topi.reshape(a, (4, 144))", SQUARE), lambda a: [a.reshape(4, 144)]),
        "slice": (
            graph("te.compute((12, 18), lambda i, j: a[i + 1, 2 * j + 1] - a[i, j])", ROWS),
            lambda a: [a[1:, 1::2] - a[:12, :18]],
        ),
        "window": (
            graph(
                "k = te.reduce_axis((1, 4))\n"
                "te.compute((13, 34), lambda i, j: te.max(a[i, j + k], k))",
                ROWS,
            ),
            lambda a: [np.maximum.reduce([a[:, k : k + 34] for k in (1, 2, 3)])],
        ),
        "where and init": (
            graph(K + "te.compute((13,), lambda i: te.sum(a[i, k], k, k <= i, b(i)))", ROWS, (13,)),
            lambda a, b: [np.tril(a).sum(1) + b],
        ),
        "let": (
            graph(
                "v = te.var('v', 'float32')\n"
                "te.compute((9,), lambda i: tirx.Let(v, a[i] + 1, v * v))",
                (9,),
            ),
            lambda a: [(a + 1) ** 2],
        ),
        "both axes of a square": (
            graph("topi.sum(a, 0) + topi.sum(a, 1) + a", SQUARE),
            lambda a: [a.sum(0) + a.sum(1) + a],
        ),
        "a saved sum, twice": (
            graph("s = topi.sum(a, 1)\ns + topi.max(s, 0)", (300, 900)),
            lambda a: [a.sum(1) + a.sum(1).max()],
        ),
        "another row's sum": (
            graph("s = topi.sum(a, 1)\nte.compute((12,), lambda i: s[i + 1] - s[i])", ROWS),
            lambda a: [np.diff(a.sum(1))],
        ),
        "scalars": (
            graph("vadd(a, a), sum(b, None)", (), ROWS),
            lambda a, b: [a + a, b.sum().reshape(1)],
        ),
        "empty": (graph("sum(a, 1), vexp(a)", (3, 0)), lambda a: [a.sum(1), a]),
        "deep": (
            graph("for _ in range(300): a = vadds(a, 0.25)\na", (9,)),
            lambda a: [a + 75],
        ),
        "tuple_sum and product": (
            graph("[*tuple_sum([a, vabs(a)], 1), reduce_prod(a, 1), sum(a, [])]", (13, 5)),
            lambda a: [a.sum(1), abs(a).sum(1), a.prod(1), a],
        ),
    }
)
def test_graph(target, subject, formula):
    arrays = subject.samples()
    expected = formula(*wide(arrays))
    slacks = [2e-5 * (1 + abs(y)) if y.dtype.kind == "f" else 0 for y in expected]
    assert_close(run(target, subject, arrays), expected, slacks)


FUNCTIONS = {
    "exp": np.exp,
    "erf": np.vectorize(math.erf),
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp2": np.exp2,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@np.errstate(all="ignore")
def test_functions_are_accurate(target, dtype):
    sizes = np.concatenate(
        [np.linspace(0, 7, 1000), np.geomspace(1e-30, 30, 998), [np.inf, np.nan]]
    )
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    y = np.resize(np.array([0, 1, -1, 2, 3, 0.5, -1.25], dtype), x.shape)
    calls = [f"tirx.{name}(a(i))" for name in FUNCTIONS]
    calls += ["te.power(a(i), b(i))", "te.power(a(i), 3)"]
    text = ", ".join(f"te.compute(a.shape, lambda i: {call})" for call in calls)
    results = run(target, graph(text, *[(x.shape, dtype)] * 2), [x, y])
    x, y = wide([x, y])
    expected = [*(function(x) for function in FUNCTIONS.values()), x**y, x**3]
    error = 4 * np.finfo(dtype).eps if dtype == "float32" else 5e-14
    assert_close(results, expected, [error * abs(value) for value in expected])


NAN, INF, LEAST = math.nan, math.inf, -(2**31)
HALVES = [-2.5, -0.5, 0.5, 1.5, 2.75, 300.0, NAN, -INF]


@pytest.mark.parametrize(
    ("text", "dtype", "inputs", "expected"),
    [
        (
            "vdiv(a, b), vmod(a, b), topi.floor_divide(a, b)",
            "int32",
            [[7, -7, 7, LEAST, 5], [2, 2, -2, -1, 0]],
            [[3, -3, -3, LEAST, 0], [1, 1, -1, 0, 0], [3, -4, -4, LEAST, 0]],
        ),
        ("vdiv(a, b), vmod(a, b)", "uint8", [[200, 9], [255, 0]], [[0, 0], [200, 0]]),
        ("vdiv(a, broadcast(0, [2], 'int64'))", "int64", [[4, -4]], [[0, 0]]),
        (
            "vdiv(a, broadcast(0, [3], 'float32')), vmuls(vrec(a), 0), vmod(a, b)",
            "float32",
            [[7, -7, 0], [2, 2, 2]],
            [[INF, -INF, NAN], [0, 0, NAN], [1, 1, 0]],
        ),
        (
            "floor(a), ceil(a), round(a), trunc(a), cast_to(a, 'int32')",
            "float16",
            [HALVES],
            [
                [-3, -1, 0, 1, 2, 300, 0, LEAST],
                [-2, 0, 1, 2, 3, 300, 0, LEAST],
                [-2, 0, 0, 2, 3, 300, 0, LEAST],
                *[[-2, 0, 0, 1, 2, 300, 0, LEAST]] * 2,
            ],
        ),
        (
            "cast_to(a, 'int8'), cast_to(a, 'uint8', False), cast_to(a, 'bool')",
            "float16",
            [HALVES],
            [[-2, 0, 0, 2, 3, 127, 0, -128], [0, 0, 0, 1, 2, 255, 0, 0], [True] * 8],
        ),
        (
            "m = vcmp(a, 1, 'gt', 'bit')\nm, vsel(m, a, -1), vcmpsel(a), vcmpsel(a, 0, 'ne', 5, 6)",
            "float32",
            [HALVES],
            [[56], [-1, -1, -1, 1.5, 2.75, 300, -1, -1], [*HALVES[:4], 0, 0, 0, -INF], [5] * 8],
        ),
        ("vsel(a, 1, 0)", "uint8", [[5, 128]], [[1, 0, 1, *[0] * 12, 1]]),
        (
            "vand(a, b), vor(a, b), vnot(a), vabs(a), sum(b, 0), vmaddrelu(a, b, a)",
            "int8",
            [[12, -3], [101, 90]],
            [[4, 88], [109, -1], [-13, 2], [12, 3], [127], [0, 99]],
        ),
        (
            "vand(a, b), vor(a, b), vnot(a), vsel(a, b, a), cast_to(a, 'float16')",
            "bool",
            [[1, 1, 0, 0], [1, 0, 1, 0]],
            [[1, 0, 0, 0], [1, 1, 1, 0], [0, 0, 1, 1], [1, 0, 0, 0], [1, 1, 0, 0]],
        ),
        (
            "y = vadds(a, 1)\n"
            "vsub(y, a), vsub(cast_to(cast_to(y, 'float32'), 'float16'), a), "
            "vmuls(vmuls(a, 1e9), 1e-9), vcmp(a, 0.1, 'eq')",
            "float16",
            [[2048, 0.1]],
            [[1, 1], [0, 0.99951171875], [2048, np.float16(0.1)], [False, True]],
        ),
        (
            "q = vdiv(a, broadcast(reduce_max(a, 1, True), a.shape))\n"
            "cast_to(q, 'float16'), floor(vdiv(b, broadcast(reduce_min(b, 1, True), b.shape)))",
            "float32",
            [[[2.0**-140, 2.0**-141], [2.0**127, 2.0**126]], [[41, 82], [47, 141]]],
            [[[1, 0.5], [1, 0.5]], [[1, 2], [1, 3]]],
        ),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_values(target, text, dtype, inputs, expected):
    arrays = [np.array(values, dtype) for values in inputs]
    results = run(target, graph(text, *((x.shape, dtype) for x in arrays)), arrays)
    for result, values in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result.astype(np.float64), values)


def centred(x, axis):
    return f"vsub({x}, broadcast(sum({x}, {axis}, True), {x}.shape))"


@pytest.mark.parametrize(
    ("text", "passes"),
    [
        ("vexp(a), vabs(a)", 1),
        (f"{centred('a', 1)}, reduce_max(a, 1), sum(vmul(a, a), 1, True), vexp(a)", 1),
        ("sum(a, 0), sum(a, 1), reduce_max(a, 0), vexp(a)", 2),
        (f"sum({centred('a', 1)}, 0)", 2),
        (f"sum(a, 1), sum({centred('a', 0)}, 1)", 2),
        (f"b = {centred('a', 1)}\nsum({centred('b', 0)}, 1)", 3),
    ],
)
@pytest.mark.parametrize("shape", [ROWS, SQUARE], ids=str)
def test_passes(text, passes, shape):
    assert len(graph(text, shape).schedule().problems) == passes


def test_saved_reduction_is_not_redone():
    text = f"for _ in range(3): a = {centred('a', 0)}; a = {centred('a', 1)}\na"
    problems = graph(text, ROWS).schedule().problems
    assert [sum(len(sweep.reductions) for sweep in p.sweeps) for p in problems] == [1] * 6


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("te.compute((5,), lambda i: a[b[i], 0])", "'a'.*a gather"),
        ("topi.nn.pad(a, [1, 1])", "'a' outside its shape"),
        ("topi.concatenate([a, a], 0)", "'a' outside its shape"),
        ("te.compute(a.shape, lambda i, j: vexp(a)[i, j + 1])", "outside its shape"),
        (K + "te.compute((5,), lambda i: te.sum(b[k], k, k < 5))", "'b' outside its shape"),
        ("topi.flip(a, 1)", "'a' is read backwards"),
        ("topi.sin(a)", "uses sin"),
        ("topi.cumsum(a, 1)", "ExternOp"),
        ("topi.cast(a, 'int16')", "'int16' is not supported"),
        ("topi.exp(te.placeholder((te.var('n'),), name='x'))", "'x' has a symbolic shape"),
        ("te.compute((5,), lambda i: b[i] + te.var('n'))", "variable 'n'"),
        ("a", "'a' is a placeholder"),
        ("vadd(a, sum(a, 1, True))", r"vadd: the shapes \(13, 37\) and \(13, 1\) differ"),
        ("vadd(a, cast_to(a, 'float16'))", "vadd: the dtypes float32 and float16 differ"),
        ("vmul(a, 2)", "vmul: an operand is a int"),
        ("vmuls(a, a)", "vmuls: a scalar is a Tensor"),
        ("vadds(b, 2**40)", "vadds: .* does not fit int32"),
        ("vmuls(b, 0.5)", "vmuls: .* not a whole number"),
        ("vcmp(b, 2.5, 'lt')", "vcmp: .* not a whole number"),
        ("k = te.reduce_axis((5, 2))\nte.compute((1,), lambda i: te.sum(b[k], k))", "ends before"),
        ("tvm.compute((5,), lambda i: a[i])", "compute: the body .* not valid"),
        ("vexp(b)", "vexp: dtype 'int32'"),
        ("sum(a, 2)", "sum: axis 2 is out of range"),
        ("broadcast(a, (13, 38))", "does not broadcast"),
        ("vcmp(a, a, '<')", "vcmp: operation '<'"),
        ("vcmp(a, a, 'lt', 'bit')", "multiple of 8"),
        ("tvm.placeholder((-1, 4))", "placeholder: .* negative"),
    ],
)
def test_refusal(text, cause):
    with pytest.raises(tbekit.TbeError, match=cause):
        graph(text, ROWS, ((5,), "int32")).schedule()
