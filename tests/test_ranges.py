"""A result that fits its type is right, whatever happens on the way.

Every `target.check` has inputs from the whole range too. Here they meet exact answers.
"""

import math
import random
from decimal import Context, Decimal, localcontext

import ml_dtypes
import numpy as np
import pytest

from harness.calls import FLOATS, case, each_call, label, layer_norm, tensor
from harness.graphs import graph
from harness.targets import noting, same_bits
from tbekit import reference

# Enough digits for 1 + 1e-324, and exponents for any product.
EXACT = Context(prec=400, Emin=-(10**9), Emax=10**9, traps=[])


def decimals(array):
    return [Decimal(float(value)) for value in array]


def log_sum_exp(row):
    with localcontext(prec=30):
        rest = sum((value - max(row)).exp() for value in sorted(row)[:-1])
    return max(row) + (1 + Decimal(rest)).ln()


def mean(row):
    return sum(row) / len(row)


def root(total, order):
    with localcontext(prec=30):
        return (+total) ** (1 / Decimal(order))


# The result of a row of Decimals, and what its error goes with if that is not the result itself.
ANSWERS = {
    "reduce_sum_d": (sum, lambda row: sum(map(abs, row))),
    "reduce_mean_d": (mean, lambda row: mean([*map(abs, row)])),
    "reduce_l1_d": (lambda row: sum(map(abs, row)), None),
    "reduce_sum_square_d": (lambda row: sum(x * x for x in row), None),
    "reduce_l2_d": (lambda row: sum(x * x for x in row).sqrt(), None),
    "lp_norm": (lambda row: root(sum(abs(x) ** 3 for x in row), 3), None),
    "reduce_prod_d": (math.prod, lambda row: abs(math.prod(row)) * (8 + len(row)) / 8),
    "reduce_log_sum_exp_d": (
        log_sum_exp,
        lambda row: 40 * (log_sum_exp(row) - max(row)) + abs(max(row)),
    ),
}


def assert_near(got, true, scale, dtype):
    info = ml_dtypes.finfo(dtype)
    share = 1e-12 if dtype == "float64" else max(2e-6, float(info.eps))
    slack = Decimal(share) * scale + 8 * Decimal(float(info.smallest_subnormal))
    if abs(true) + slack < Decimal(float(info.max)):
        assert abs(Decimal(float(got)) - true) <= slack, f"got {got}, not {true:.9g}"


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", ANSWERS)
def test_against_exact_arithmetic(target, op, dtype):
    rng = random.Random(f"{target.seed} {op} {dtype}")
    options, (answer, scale) = {"p": 3, "epsilon": 0} if op == "lp_norm" else {}, ANSWERS[op]
    lengths = rng.choice([1, 2, 3, 7]), rng.randrange(8, 70), rng.randrange(70, 400)
    axes = rng.sample([0, 1, rng.randrange(2)], 3)
    shapes = [(19, n) if axis else (n, 19) for n, axis in zip(lengths, axes, strict=True)]
    calls = [case(op, tensor(s, dtype), a, **options) for s, a in zip(shapes, axes, strict=True)]
    for call, kernel, axis in zip(calls, target.kernels(*calls), axes, strict=True):
        [x] = reference.sample_inputs(kernel, target.seed, extreme=True)
        with noting(call), localcontext(EXACT):
            for row, got in zip(np.moveaxis(x, axis, 1), target.run(kernel, x)[0], strict=True):
                true = answer(decimals(row))
                assert_near(got, true, scale(decimals(row)) if scale else abs(true), dtype)


@pytest.mark.parametrize(
    ("op", "dtype", "row", "expected"),
    [
        ("reduce_prod_d", "float32", range(400), 0),
        ("reduce_prod_d", "float32", [0, 1e20, 1e20], 0),
        ("reduce_prod_d", "float32", [2.0**10, 2.0**-10] * 500, 1),
        ("reduce_prod_d", "float64", [2.0**100, 2.0**-100] * 500, 1),
        ("reduce_prod_d", "float32", [1.2345e-22, 1e-22, 1e22, 1e22], 1.2345),
        ("reduce_l2_d", "float32", [1e20], 1e20),
        ("reduce_l2_d", "float32", [3e-23, 4e-23], 5e-23),
        ("reduce_l2_d", "bfloat16", [2.0**100] * 4, 2.0**101),
        ("reduce_l2_d", "float64", [1e-200] * 4, 2e-200),
        ("reduce_l2_d", "float64", [1e200] * 4_000_000, 2e203),
        ("reduce_sum_square_d", "float32", [2.0**-76] * 2**22, 2.0**-130),
        ("reduce_sum_d", "float64", [1e308, 1e308, -1e308], 1e308),
        ("reduce_mean_d", "float32", [3e38, 3e38], 3e38),
        ("reduce_mean_d", "float64", [1.1e308] * 3_000_000, 1.1e308),
        ("reduce_log_sum_d", "float32", [2.0**127] * 4, 129 * math.log(2)),
        ("reduce_log_sum_exp_d", "float64", [0, -40], math.exp(-40)),
        ("reduce_log_sum_exp_d", "float32", [0, -10], math.log1p(math.exp(-10))),
        ("reduce_log_sum_exp_d", "float32", [-60] * 3_000_000 + [0], 3e6 * math.exp(-60)),
        ("log_softmax_v2", "bfloat16", [0, -20], -math.exp(-20)),
    ],
    ids=lambda value: str(len(value)) if isinstance(value, list | range) else label(value),
)
def test_example(target, op, dtype, row, expected):
    x = np.array(row, np.float64).astype(dtype)
    [y] = target.run(target.kernel(case(op, tensor(x.shape, dtype), 0)), x)
    assert float(y.flat[0]) == pytest.approx(
        expected, rel=4 * float(ml_dtypes.finfo(dtype).eps), abs=0
    )


def test_log_probability_of_a_leading_class(target):
    x = 3 * np.random.default_rng(target.seed).standard_normal((256, 5003), np.float32)
    x[:, 7] = np.linspace(12, 17, 256)
    [y] = target.run(target.kernel(case("log_softmax_v2", tensor(x.shape), 1)), x)
    true = x[:, 7] - np.logaddexp.reduce(x.astype(np.float64), 1)
    assert np.sqrt(np.mean(np.square(y[:, 7] / true - 1))) < 0.8 * np.finfo(np.float32).eps


def test_small_beta_takes_any_difference(target):
    kernel = target.kernel(case("log_softmax_v2", tensor((2,)), 0, beta=0.25))
    [y] = target.run(kernel, np.array([2.0**127, -(2.0**127)], np.float32))
    assert y.tolist() == [0, -(2.0**126)]


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("float32", 1e30), ("float32", 2.0**-140), ("float64", 1e300), ("float64", 1e-300)],
)
def test_layer_norm(target, dtype, scale):
    kernel = target.kernel(layer_norm(tensor((2, 4), dtype), epsilon=1e-5 if scale > 1 else 0))
    x = np.array([np.arange(4) * scale, [2.0**126] * 4], dtype)
    y, *_ = target.run(kernel, x, np.ones(4, dtype), np.zeros(4, dtype))
    np.testing.assert_allclose(y[0], np.array([-3, -1, 1, 3]) / 5**0.5, rtol=1e-6)
    assert scale < 1 or y[1].tolist() == [0] * 4


def test_ties_are_rounded_before_the_zero_point_is_added(target):
    steps = {"dtype": "uint8", "scale": 1.0, "zero_point": 1}
    kernel = target.kernel(case("reduce_max_d", tensor((3, 1)), 1, steps))
    assert target.run(kernel, np.array([[0.5], [1.5], [2.5]], np.float32))[0].tolist() == [1, 3, 3]


def normalized(x, axis=1):
    return x / np.sqrt((x * x).sum(axis, keepdims=True))


NORMALIZE = "vdiv(a, broadcast(vsqrt(sum(vmul(a, a), {}, True)), a.shape))"
OWN_GRAPHS = {
    NORMALIZE.format(1): normalized,
    NORMALIZE.format(0): lambda x: normalized(x, 0),
    "vsqrt(reduce_max(vmul(a, a), 1))": lambda x: abs(x).max(1),
    "vsqrt(sum(sum(vmul(a, a), 1), 0))": lambda x: np.sqrt((x * x).sum(keepdims=True))[0],
    "vlog(sum(vmul(vmul(a, a), vabs(a)), 1))": lambda x: np.log((abs(x) ** 3).sum(1)),
    "vlog(reduce_prod(a, 1))": lambda x: np.log(x).sum(1),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("text", OWN_GRAPHS)
def test_users_graphs_share_the_rule(target, text, dtype):
    kernel, rng = target.kernel(graph(text, ((21, 70), dtype))), np.random.default_rng(target.seed)
    for scale in (np.finfo(dtype).max / 4, np.finfo(dtype).smallest_normal * 4):
        x = rng.uniform(1, 2, (21, 70)).astype(dtype) * scale
        expected = OWN_GRAPHS[text](x.astype(np.longdouble))
        fits = abs(expected) < np.finfo(dtype).max
        [y] = target.run(kernel, x)
        np.testing.assert_allclose(
            y[fits], expected[fits].astype(np.float64), 16 * np.finfo(dtype).eps
        )


@pytest.mark.parametrize(
    ("term", "a", "b", "expected"),
    [
        ("vdiv(a, vsqrt(vadd(vmul(a, a), b)))", 1e20, 1, 1),
        ("vdiv(a, vmul(b, b))", 1e38, 1e20, 0.01),
        ("vdiv(a, vmul(b, b))", 1e-30, 1e-22, 1e14),
        ("vdiv(vmul(a, a), b)", 1e-25, 1e-25, 1e-25),
        ("vmul(vmul(a, a), b)", 3e-23, 1e10, 9e-36),
        ("vmul(vmul(a, a), b)", 3e-23, 1e38, 9e-8),
        ("vmul(vmuls(vmul(a, a), 1e20), b)", 1e-25, 1, 1e-30),
        ("vsqrt(vadd(vmul(a, a), vmul(b, b)))", 3e-25, 4e-25, 5e-25),
        ("vmul(vexp(a), b)", -110, 1e30, math.exp(-110) * 1e30),
        ("vlog(vmul(a, b))", 1e-22, 1e-22, math.log(1e-44)),
    ],
)
def test_a_term_that_hides_its_overflow_or_underflow(target, term, a, b, expected):
    shape, axis, reducer = random.Random(f"{target.seed} {term} {b}").choice(
        [((3, 70), 1, "sum"), ((70, 19), 0, "sum"), ((1, 300_001), 1, "sum"), ((3, 70), 1, "max")]
    )
    kernel = target.kernel(graph(f"reduce_{reducer}({term}, {axis})", *[(shape, "float32")] * 2))
    [y] = target.run(kernel, *(np.full(shape, each, np.float32) for each in (a, b)))
    np.testing.assert_allclose(y, expected * (shape[axis] if reducer == "sum" else 1), 2e-6)


POSITIVE = {"vmul": np.multiply, "vdiv": np.divide, "vadd": np.add, "vmax": np.maximum}
POSITIVE |= {"vsqrt": np.sqrt, "vrec": np.reciprocal, "vmuls": np.multiply}


def positive_term(choose, depth):
    if not depth:
        return choose("abc")
    name, first = choose([*POSITIVE, "vmul", "vdiv"]), positive_term(choose, depth - 1)
    if name in ("vsqrt", "vrec"):
        return f"{name}({first})"
    second = 2.0 ** choose([-60, 5, 70]) if name == "vmuls" else positive_term(choose, depth - 1)
    return f"{name}({first}, {second})"


@pytest.mark.parametrize("number", range(12))
@np.errstate(all="ignore")
def test_sum_of_random_terms(target, number):
    choose, rng = random.Random(f"{target.seed} {number}").choice, np.random.default_rng(number)
    dtype, axis = choose(["float32", "float64"]), choose([0, 1])
    term, shape = positive_term(choose, choose([2, 3])), [(3, 999), (999, 3)][axis]
    kernel, info = (
        target.kernel(graph(f"sum({term}, {axis})", *[(shape, dtype)] * 3)),
        np.finfo(dtype),
    )
    inputs = [
        np.ldexp(
            rng.uniform(1, 2, shape), rng.integers(info.minexp, info.maxexp - 1, shape) // n
        ).astype(dtype)
        for n in rng.integers(1, 4, 3)
    ]
    exact = {name: x.astype(np.longdouble) for name, x in zip("abc", inputs, strict=True)}
    expected = eval(term, POSITIVE | exact).sum(axis)
    [y], fits = target.run(kernel, *inputs), expected < info.max / 2
    with noting(term):
        np.testing.assert_allclose(
            y[fits], expected[fits].astype(float), 16 * info.eps, 16 * info.smallest_subnormal
        )


@each_call(
    [
        case("reduce_l2_d", tensor((67, 300)), 1),
        case("reduce_mean_d", tensor((67, 3), "bfloat16"), 1),
        case("reduce_prod_d", tensor((300, 67)), 0),
        case("reduce_sum_d", tensor((70001, 67), "float64"), 0),
        layer_norm(tensor((67, 40))),
    ]
)
@pytest.mark.sanitizer
def test_a_row_that_is_done_again_leaves_the_others_alone(target, call):
    kernel = target.kernel(call)
    x, *others = reference.sample_inputs(kernel, target.seed)
    axis, spoiled = x.shape.index(67), x.copy()
    np.moveaxis(spoiled, axis, 0)[::3] = ml_dtypes.finfo(x.dtype).max
    rest = np.flatnonzero(np.arange(67) % 3)
    before, after = ([y[rest] for y in target.run(kernel, each, *others)] for each in (x, spoiled))
    assert same_bits(before, after)


@each_call(
    [
        case("softmax_v2", tensor((64, 1000)), 1),
        case("log_softmax_v2", tensor((2, 10**7), "bfloat16"), 1),
        case("reduce_log_sum_exp_d", tensor((-1, -1)), 1),
        case("reduce_l2_d", tensor((64, 1000), "float16"), 1),
        case("reduce_mean_d", tensor((10**7,), "float16"), 0),
        case("reduce_max_d", tensor((64, 1000)), 1),
        case("reduce_prod_d", tensor((64, 1000), "int32"), 1),
    ]
)
def test_what_cannot_leave_its_range_is_not_checked(call):
    from tbekit.schedules import auto_schedule
    from tbekit.schedules.ranges.checks import doubt

    [program] = auto_schedule(list(call.entry_point.__wrapped__(*call.args).outputs)).programs
    assert [doubt(step.problem) for step in program.steps] == [None] * len(program.steps)


def test_float64_constants_keep_every_digit(target):
    kernel = target.kernel(graph("vmuls(a, 1e-20 / 3), vadds(a, 1 / 7)", ((4,), "float64")))
    x = np.arange(4.0)
    assert same_bits(target.run(kernel, x), [x * (1e-20 / 3), x + 1 / 7])
