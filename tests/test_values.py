"""The contract on values, with results worked out apart from the reference, which they test too."""

import math

import ml_dtypes
import numpy as np
import pytest

from harness.calls import SOFTMAX_OPS, blocked, case, label, tensor
from tbekit import reference
from tbekit.reference.transfer import to_numpy, to_torch

inf, nan = math.inf, math.nan
f16, bf16, f32, f64 = np.float16, ml_dtypes.bfloat16, np.float32, np.float64
i8, u8, i32, i64 = np.int8, np.uint8, np.int32, np.int64
TOP32, TOP64 = 2**31 - 1, 2**63 - 1
LOWEST = float(np.finfo(f32).min)


def example(op, dtype, rows, out, expected, quantized=None, **options):
    """`op` along each of `rows` gives exactly `expected`, of type `out`."""
    x = np.array(rows, dtype)
    y = {"dtype": np.dtype(out).name} | options.pop("y", {})
    call = case(op, tensor(x.shape, x.dtype.name, **(quantized or {})), 1, y, **options)
    return pytest.param(call, x, np.array(expected, out), id=label(call))


def scaled(scale, zero_point):
    return {"scale": scale, "zero_point": zero_point}


EXAMPLES = [
    # Halves compute in float32 and round once.
    example("reduce_sum_d", f16, np.ones((1, 4096)), f16, [4096]),
    example("reduce_sum_d", bf16, np.ones((1, 1024)), bf16, [1024]),
    example("reduce_mean_d", f16, [[60000] * 4, [2048, 1, 1, 2]], f16, [60000, 513]),
    example("reduce_l2_d", f16, [[3000, 4000]], f16, [5000]),
    example("reduce_sum_d", bf16, [[256, 1], [258, 1], [nan, 1]], bf16, [256, 260, nan]),
    example("reduce_sum_d", f32, [[2**30, 1, -(2**30)]], f32, [1], impl_mode="high_precision"),
    # Softmax and log-sum-exp.
    example(
        "softmax_v2",
        f32,
        [[1e30, 1e30], [-inf, 5], [-inf, -inf], [LOWEST, LOWEST], [LOWEST, 0], [nan, 0]],
        f32,
        [[0.5, 0.5], [0, 1], [nan, nan], [0.5, 0.5], [0, 1], [nan, nan]],
    ),
    example("softmax_v2", f16, [[3], [-60000]], f16, [[1], [1]]),
    example("log_softmax_v2", f32, [[-inf, 5], [-inf, -inf]], f32, [[-inf, 0], [nan, nan]]),
    example(
        "reduce_log_sum_exp_d",
        f32,
        [[-inf, -inf], [inf, 1], [inf, inf], [inf, -inf], [1000, -inf], [inf, nan]],
        f32,
        [-inf, inf, inf, inf, 1000, nan],
    ),
    example("reduce_log_sum_d", f32, [[0, 0], [0.5, 0.5], [-1, 0]], f32, [-inf, 0, nan]),
    # NaN and ties.
    example("reduce_max_d", f32, [[-inf, -inf], [inf, nan]], f32, [-inf, nan]),
    example(
        "arg_max_d", f32, [[1, nan, nan], [1, 7, 7], [-inf] * 3, [-0.0, 0, 0]], i32, [1, 1, 0, 0]
    ),
    example("arg_min_d", f16, [[-inf, nan, nan], [3, 1, 1], [inf] * 3], i32, [1, 1, 0]),
    example("arg_max_d", i64, [[2**62, 2**62 + 1], [-TOP64 - 1] * 2], i64, [1, 0]),
    # Integers are exact, then saturate; int64 wraps.
    example("reduce_sum_d", i8, [[127, 127, -128], [127] * 3, [-128] * 3], i8, [126, 127, -128]),
    example(
        "reduce_sum_d", i32, [[TOP32, TOP32, -TOP32 - 1], [TOP32] * 3], i32, [TOP32 - 1, TOP32]
    ),
    example("reduce_sum_d", i64, [[2**60, 1], [TOP64, 1]], i64, [2**60 + 1, -TOP64 - 1]),
    example("reduce_sum_d", i32, [[2**24, 1, 1]], f32, [2**24 + 2]),
    example("reduce_sum_d", i32, [[2**30, 2**22 + 1]], bf16, [2**30 + 2**23]),
    example("reduce_sum_d", f64, [[1, 2**-11 + 2**-40]], f16, [1 + 2**-10]),
    example("reduce_sum_square_d", i64, [[2**62 - 1], [3]], u8, [0, 9]),
    example("arg_max_d", i8, [[5], [-128]], i32, [0, 0]),
    example("reduce_sum_d", bool, np.ones((1, 300)), i32, [300]),
    example(
        "reduce_prod_d",
        i8,
        [[-128] * 200 + [0], [-128] * 201, [2] * 201, [-1] * 201],
        i8,
        [0, -128, 127, -1],
    ),
    example("reduce_prod_d", i32, [[65536] * 4, [46341, 46340, 1, 1]], i32, [TOP32, 2147441940]),
    example("reduce_prod_d", i64, [[2**32, 2**32 + 3]], i64, [3 * 2**32]),
    example("reduce_mean_d", i8, [[-3, -4], [3, 4], [127, 127]], i8, [-3, 3, 127]),
    example("reduce_mean_d", i64, [[TOP64, TOP64 - 1], [-TOP64, -2]], i64, [TOP64 - 1, -(2**62)]),
    example("reduce_mean_d", i32, [[1, 2]], f32, [1.5]),
    example("reduce_l1_d", i8, [[-128, 0], [-3, 4]], u8, [128, 7]),
    example("reduce_sum_square_d", i32, [[-(2**31)] * 4, [1, 2, 3, 4]], i32, [TOP32, 30]),
    example(
        "reduce_l2_d", i32, [[1, 1], [2, 2], [TOP32, 1], [TOP32] * 2], i32, [1, 3, TOP32, TOP32]
    ),
    example(
        "reduce_l2_d",
        i64,
        [[3 * 2**60, 4 * 2**60], [2**51 + 1, 2**25]],
        i64,
        [5 * 2**60, 2**51 + 1],
    ),
    example("reduce_max_d", i64, [[2**62 + 1, 2**62]], i64, [2**62 + 1]),
    example("reduce_max_d", f32, [[1.4], [1.6], [300], [-5], [nan]], u8, [1, 2, 255, 0, 0]),
    example("reduce_min_d", f32, [[3e9], [-inf], [-2.6], [nan]], i32, [TOP32, -TOP32 - 1, -3, 0]),
    example("reduce_min_d", f64, [[2.0**63], [-1e30]], i64, [TOP64, -TOP64 - 1]),
    # Non-zero is true, and the result is 0 or 1.
    example("reduce_any_d", i8, [[0, -128], [0, 0], [5, -5]], i8, [1, 0, 1]),
    example("reduce_all_d", i8, [[2, -128], [0, 7], [1, 2]], i8, [1, 0, 1]),
    example("reduce_any_d", f32, [[nan], [-0.0], [1e-45]], bool, [1, 0, 1]),
    # A reduction over nothing gives its identity.
    example("reduce_sum_d", f32, [[]], f32, [0]),
    example("reduce_prod_d", f32, [[]], f32, [1]),
    example("reduce_mean_d", f32, [[]], f32, [nan]),
    example("reduce_mean_d", i32, [[]], i32, [0]),
    example("reduce_max_d", f16, [[]], f16, [-inf]),
    example("reduce_min_d", i8, [[]], i8, [127]),
    example("reduce_all_d", bool, [[]], bool, [1]),
    example("reduce_log_sum_exp_d", f32, [[]], f32, [-inf]),
    example("reduce_sum_d", f32, np.empty((0, 3)), f32, []),
    # Quantized results, with the default output scales.
    example("softmax_v2", u8, [[9, 9], [255, 0]], u8, [[128, 128], [255, 0]], scaled(0.1, 3)),
    example("softmax_v2", i8, [[9] * 4], i8, [[-64] * 4], scaled(0.1, 3)),
    example("log_softmax_v2", u8, [[9, 9], [255, 0]], u8, [[244, 244], [255, 0]], scaled(0.1, 3)),
    example("log_softmax_v2", i8, [[9] * 4], i8, [[105] * 4], scaled(0.1, 3)),
    example("reduce_sum_d", u8, [[103, 104], [255, 255]], u8, [107, 255], scaled(0.1, 100)),
    example("reduce_mean_d", i8, [[1, 2, 2], [-1, -2, -2]], i8, [2, -2], scaled(0.1, 0)),
    example("reduce_max_d", u8, [[7, 14]], f32, [2], scaled(0.5, 10)),
    example("reduce_max_d", u8, [[200, 7]], i8, [72], scaled(1, 200)),
    example("reduce_sum_d", i8, [[-100, -99]], u8, [29], scaled(1, -100)),
    example("reduce_prod_d", f32, [[2, 0.5] * 20000, [-4, 0.25] * 20000], f32, [1, 1]),
    example("reduce_prod_d", f64, [[4] * 3000 + [0.25] * 3001, [4] * 6001], f64, [0.25, np.inf]),
    example("reduce_prod_d", f32, [[2] * 500 + [0], [0.5] * 140 + [1] * 361], f32, [0, 2**-140]),
    example("reduce_prod_d", i8, [[127] * 2000 + [0]], f32, [0]),
    example("lp_norm", f32, [[1e4, 2e4], [2**-21, 2**-20]], f32, [2e4, 2**-20], p=100),
    example("reduce_min_d", f32, [[1.3, 2]], u8, [13], y=scaled(0.5, 10)),
]


@pytest.mark.sampled(cuda=0.6)
@pytest.mark.parametrize(("call", "x", "expected"), EXAMPLES)
def test_example(target, call, x, expected):
    kernel = target.kernel(call)
    for (result,) in (
        reference.evaluate(call.op, kernel.call["arguments"], x),
        target.run(kernel, x),
    ):
        assert result.dtype == expected.dtype
        plain = f32 if expected.dtype == bf16 else expected.dtype
        np.testing.assert_array_equal(result.astype(plain), expected.astype(plain), strict=True)


@pytest.mark.sampled(cuda=0.3)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        ("reduce_max_d", f32),
        ("reduce_min_d", f16),
        ("reduce_max_d", bf16),
        ("reduce_min_d", f64),
        ("reduce_sum_d", f32),
        ("reduce_log_sum_exp_d", f32),
        ("softmax_v2", f32),
    ],
)
def test_nan_propagates_from_every_position(target, op, dtype, axis):
    x = np.where(np.eye(333), nan, 1).astype(dtype)
    kernel = target.kernel(case(op, tensor(x.shape, x.dtype.name), axis))
    for signed in (x, -x):
        assert np.isnan(target.run(kernel, signed)[0]).all()


@pytest.mark.parametrize(("op", "axis"), [("arg_max_d", 1), ("arg_min_d", 0)])
def test_first_of_equals_from_every_position(target, op, axis):
    kernel = target.kernel(case(op, tensor((333, 333)), axis))
    from_diagonal_on = np.tri(333, dtype=bool).T if axis else np.tri(333, dtype=bool)
    for winner in (nan, 1 if op == "arg_max_d" else -1):
        x = np.where(from_diagonal_on, winner, 0).astype(f32)
        np.testing.assert_array_equal(target.run(kernel, x)[0], np.arange(333))


def test_product_of_many_short_runs_stays_in_range(target):
    x = np.tile(f32([4, 0.25, 1]), (200, 7, 1))
    kernel = target.kernel(case("reduce_prod_d", tensor(x.shape), [0, 2]))
    assert target.run(kernel, x)[0].tolist() == [1] * 7


@pytest.mark.parametrize("dtype", [f32, f16, f64, "int32"])
def test_first_of_equals_in_long_rows(target, dtype):
    """Long enough for the CPU to skip what cannot win. Some rows rise in steps, then stay level."""
    shape, rng = (96, 9203), np.random.default_rng(0)
    kernel = target.kernel(case("arg_max_d", tensor(shape, np.dtype(dtype).name), 1))
    places, starts = np.arange(shape[1]), np.linspace(0, shape[1] - 1, shape[0], dtype=int)[:, None]
    winners = (places == starts) | (places > starts) & (rng.random(shape) < 0.01)
    rows = [np.where(winners, 1, 0), np.minimum(places, starts) // 7, rng.integers(0, 999, shape)]
    if dtype != "int32":
        rows += [np.where(winners, winner, -inf) for winner in (nan, -nan, -inf)]
    for x in (each.astype(dtype) for each in rows):
        np.testing.assert_array_equal(target.run(kernel, x)[0], x.argmax(1))


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((20_000_003,), [0]),
        ((4_000_001, 3), [0]),
        ((200_003, 64), [0]),
        ((3000, 4099), [0]),
        ((64, 200_003), [1]),
        ((200_003, 5, 7), [0, 2]),
    ],
    ids=label,
)
def test_long_float32_sums_stay_accurate(target, shape, axes):
    kernel = target.kernel(case("reduce_sum_d", tensor(shape), axes))
    # Equal terms round the same way every time, which is the worst case for a running sum.
    for x in (np.full(shape, 0.1, f32), np.random.default_rng(0).random(shape, f32)):
        true = x.sum(tuple(axes), f64)
        assert (abs(target.run(kernel, x)[0] - true) <= 1e-6 * true).all()


@pytest.mark.parametrize(
    ("shape", "dynamic"),
    [
        *(((2**power, 1), False) for power in (14, 17, 22)),
        *((shape, False) for shape in ((2**20, 3), (2**17, 32), (100_003, 1))),
        *((shape, True) for shape in ((2**22, 1), (2**17, 32))),
    ],
    ids=label,
)
def test_float32_sum_stays_accurate_when_every_rounding_loses(target, shape, dynamic):
    """Beside a 1, keep each half unit that vanishes without trace: one for each addition."""
    kernel = target.kernel(case("reduce_sum_d", tensor((-1, -1) if dynamic else shape), 0))
    x = np.zeros(shape, f32)
    x[0] = 1
    for place in sorted({n << shift for n in range(1, 8) for shift in range(22)}):
        if place < shape[0]:
            x[place] = 2.0**-24
            x[place] *= target.run(kernel, x)[0] == 1
    true = x.sum(0, f64)
    assert (abs(target.run(kernel, x)[0] - true) <= 1e-6 * true).all()


@pytest.mark.sampled(cuda=0.5)
@pytest.mark.parametrize("op", [*SOFTMAX_OPS, "reduce_log_sum_exp_d"])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((999, 10), f32), ((8, 50257), f32), ((3, 3001, 40), f32), ((99, 1000), f16)],
    ids=label,
)
def test_error_is_within_twice_pytorchs_or_4_units(target, op, shape, dtype):
    kernel = target.kernel(case(op, tensor(shape, np.dtype(dtype).name), 1))
    torch = pytest.importorskip("torch")
    peer = {"softmax_v2": torch.softmax, "log_softmax_v2": torch.log_softmax}
    peer = peer.get(op, torch.logsumexp)
    for spread in (0.1, 1, 10):
        x = (np.random.default_rng(0).standard_normal(shape) * spread).astype(dtype)
        true = to_numpy(peer(to_torch(x).double(), 1))
        ours, theirs = (
            abs(target.run(kernel, x)[0] - true),
            abs(to_numpy(peer(to_torch(x), 1)) - true),
        )
        unit = np.spacing(abs(true).astype(dtype)).astype(f64)
        assert ((ours <= 2 * theirs.max()) | (ours <= 4 * unit)).all()


def test_quantized_softmax_rounds_to_nearest(target):
    kernel = target.kernel(case("softmax_v2", tensor((500, 20), "uint8", **scaled(0.05, 0)), 1))
    (x,) = reference.sample_inputs(kernel)
    (nearest,) = reference.evaluate("softmax_v2", kernel.call["arguments"], x)
    # One step of error is allowed near a tie. Truncation would be off half of the time.
    assert (target.run(kernel, x)[0] != nearest).mean() < 0.01


def test_padding_never_counts_and_is_written_as_zeros(target):
    x = blocked("NC1HWC0", (1, 2, 1, 2), "NCHW", block=4)
    over_channels, over_pixels, softmax = target.kernels(
        case("reduce_mean_d", x, [1, 4], keepdims=True),
        case("reduce_prod_d", x, [2, 3]),
        case("softmax_v2", x, 1),
    )
    stored = np.array([[[[[3, 3, nan, inf], [5, 5, nan, 7]]]]], f32)
    assert target.run(over_channels, stored)[0].tolist() == [[[[[3], [5]]]]]
    assert target.run(over_pixels, stored)[0].tolist() == [[[15, 15, 0, 0]]]
    assert target.run(softmax, stored)[0].tolist() == [[[[[0.5, 0.5, 0, 0]] * 2]]]
