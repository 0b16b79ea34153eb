"""The reference and its comparison. test_values.py also checks it against worked examples."""

import itertools
import subprocess
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from harness.calls import INPUT_DTYPES, blocked, opened, tensor
from tbekit import TbeError, reference
from tbekit.reference.operators import OPERATORS
from tbekit.reference.samples import sample_call

X = np.random.default_rng(0).standard_normal((3, 4, 5))


def named(op, x, axis=1, **more):
    """A call with the tensor and the axis under every name that operators give them."""
    arguments = dict.fromkeys(("axis", "axes", "dimension", "attr1"), axis)
    return {"op": op, "arguments": {**x, OPERATORS[op].source: x, **arguments, **more}}


def evaluate(call, x):
    return reference.evaluate(call["op"], call["arguments"], x)


@pytest.mark.parametrize(
    ("op", "options", "expected"),
    [
        ("reduce_mean_d", {}, X.mean(1)),
        ("reduce_prod_d", {"keep_dims": True}, X.prod(1, keepdims=True)),
        ("reduce_l1_d", {}, np.linalg.norm(X, 1, 1)),
        ("euclidean_norm_d", {}, np.linalg.norm(X, 2, 1)),
        *(("lp_norm", {"p": p}, np.linalg.norm(X, float(p), 1)) for p in (0, 3, -2, "inf", "-inf")),
        ("square_sum_v1", {}, (X * X).sum(1, keepdims=True)),
        ("custom_l2_loss", {}, np.vdot(X, X) / 2),
        ("reduction", {"operation": 2, "coeff": 3}, 3 * abs(X).sum((1, 2))),
        ("bias_add_grad", {"data_format": "NCHW"}, X.sum((0, 2))),
        ("bias_add_grad", {"data_format": "NHWC"}, X.sum((0, 1))),
        ("reduce_log_sum_exp_d", {}, np.logaddexp.reduce(X, 1)),
        ("log_softmax_v2", {}, X - np.logaddexp.reduce(X, 1, keepdims=True)),
        ("softmax_v2", {"beta": 2}, np.exp(2 * X) / np.exp(2 * X).sum(1, keepdims=True)),
    ],
)
def test_formula(op, options, expected):
    (result,) = evaluate(named(op, tensor(X.shape, "float64"), **options), X)
    np.testing.assert_allclose(result, expected, 1e-13, strict=True)


@pytest.mark.parametrize(
    ("plain", "format", "place"),
    [
        ("NCHW", "NC1HWC0", lambda n, c, h, w: (n, c // 16, h, w, c % 16)),
        ("NHWC", "NC1HWC0", lambda n, h, w, c: (n, c // 16, h, w, c % 16)),
        ("NCDHW", "NC1DHWC0", lambda n, c, d, h, w: (n, c // 16, d, h, w, c % 16)),
        ("NCDHW", "NDC1HWC0", lambda n, c, d, h, w: (n, d, c // 16, h, w, c % 16)),
        ("ND", "FRACTAL_NZ", lambda b, m, n: (b, n // 16, m // 16, m % 16, n % 16)),
        ("NCHW", "NHWC", lambda n, c, h, w: (n, h, w, c)),
    ],
)
def test_where_a_format_puts_each_element(plain, format, place):
    shape = (2, 19, 35, 18, 3)[: place.__code__.co_argcount]
    x = np.random.default_rng(0).integers(1, 10**6, shape, np.int32)
    there = {"src": tensor(shape, "int32"), "src_format": plain, "dst_format": format}
    (stored,) = reference.evaluate("trans_data", there, x)
    assert np.array_equal(stored[place(*np.indices(shape))], x)
    assert np.count_nonzero(stored) == x.size
    back = {"src": blocked(format, shape, plain, "int32"), "src_format": format}
    assert np.array_equal(
        reference.evaluate("trans_data", back | {"dst_format": plain}, stored)[0], x
    )


def test_bfloat16_is_rounded_once():
    x = np.array([[1 + 2.0**-8 + 2.0**-40]])
    (result,) = evaluate(
        named("reduce_max_d", tensor((1, 1), "float64"), y={"dtype": "bfloat16"}), x
    )
    assert result == ml_dtypes.bfloat16(1 + 2.0**-7)


@pytest.mark.parametrize(
    ("op", "x", "spoil"),
    [
        ("reduce_sum_d", np.ones((2, 9), np.float32), lambda y: y * np.float32(1 + 2e-6)),
        ("reduce_sum_d", np.ones((2, 9), np.float16), lambda y: np.nextafter(y, y + 1)),
        ("reduce_sum_d", np.ones((2, 9), np.float32), lambda y: y * np.nan),
        ("reduce_sum_d", np.ones((2, 9), np.float32), lambda y: y.astype(np.float64)),
        ("reduce_sum_d", np.ones((2, 9), np.float32), lambda y: y[None]),
        ("reduce_sum_d", np.full((2, 9), np.nan), np.zeros_like),
        ("reduce_sum_d", np.full((2, 9), np.inf), np.zeros_like),
        ("reduce_sum_d", np.full((2, 3), 2**60), lambda y: y + 1),
        ("reduce_max_d", np.ones((2, 9)), lambda y: np.nextafter(y, 2)),
        ("softmax_v2", np.zeros((1, 10**6), np.float32), np.zeros_like),
        ("softmax_v2", np.array([[0, -np.inf]], np.float32), lambda y: y + np.float32(1e-44)),
    ],
)
def test_wrong_result_is_rejected(op, x, spoil):
    call = named(op, tensor(x.shape, x.dtype))
    (right,) = evaluate(call, x)
    reference.compare(call, [x], right)
    with pytest.raises(reference.MismatchError, match=op):
        reference.compare(call, [x], spoil(right))


def test_mismatch_names_the_worst_element():
    x = np.ones((3, 2), np.float32)
    with pytest.raises(TbeError, match=r"2 of 3 elements.*\(2,\): got 9.0, expected 2.0"):
        reference.compare(named("reduce_sum_d", tensor(x.shape)), [x], np.float32([3, 2, 9]))


def test_quantized_result_may_be_one_step_off():
    x = np.full((1, 2), 50, np.uint8)
    call = named("reduce_mean_d", tensor(x.shape, "uint8", scale=0.1, zero_point=7))
    reference.compare(call, [x], np.uint8([51]))
    with pytest.raises(reference.MismatchError):
        reference.compare(call, [x], np.uint8([52]))


@pytest.mark.parametrize(
    "op", [op for op in INPUT_DTYPES if op not in ("l2_loss", "custom_l2_loss", "bias_add_grad")]
)
def test_samples_give_varied_results(op):
    for dtype, length, hard in itertools.product(INPUT_DTYPES[op], (5, 3000), (False, True)):
        call = named(op, tensor((60, length), dtype))
        result = evaluate(call, *sample_call(call, 0, hard))[0].astype(float)
        assert np.isfinite(result).mean() > 0.3, (dtype, length, hard)
        assert hard or len(np.unique(result)) > 1 or "mean" in op, (dtype, length)


def test_needs_only_numpy():
    code = (
        "import sys; sys.modules.update(tvm=None, ml_dtypes=None, torch=None)\n"
        "import numpy as np; from tbekit import reference\n"
        "x = {'shape': [3], 'dtype': 'float32'}\n"
        "print(*reference.evaluate('l2_loss', {'x': x}, np.ones(3, 'float32')))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1.5\n"


def test_sizes_come_from_the_arrays():
    (result,) = evaluate(named("reduce_sum_d", tensor((-1, 4, -1), "float64")), X)
    np.testing.assert_allclose(result, X.sum(1))
    for shape in [(-1, 5, -1), (-1, -1), (-1, -1, -1, -1)]:
        with pytest.raises(TbeError):
            evaluate(named("reduce_sum_d", tensor(shape, "float64")), X)


def test_size_behind_padding_comes_from_ori_shape():
    call = named("reduce_sum_d", opened(blocked("NC1HWC0", (1, 19, 1, 1), "NCHW")), [1, 4])
    x = np.ones((1, 2, 1, 1, 16), np.float32)
    assert reference.evaluate(*call.values(), x, ori_shape=(1, 21, 1, 1))[0].item() == 21
    for ori_shape in (None, (1, 16, 1, 1), (2, 21, 1, 1)):
        with pytest.raises(TbeError):
            reference.evaluate(*call.values(), x, ori_shape=ori_shape)


def test_drawn_shapes_vary_within_every_range():
    inputs = {
        "input_features": tensor((-1, -1), range=[(2, 40), (0, None)]),
        "input_labels": tensor((1, -1), range=[(1, 1), (5, 90)]),
    }
    kernel = SimpleNamespace(call={"op": "softmax_cross_entropy_with_logits", "arguments": inputs})
    shapes = [reference.sample_shape(kernel, seed, elements=1.1**seed) for seed in range(120)]
    assert (np.min(shapes, 0).tolist(), np.max(shapes, 0).tolist()) == ([2, 5], [40, 90])
    assert len(set(shapes)) > 30
    assert [x.shape for x in reference.sample_inputs(kernel, ori_shape=(3, 7))] == [(3, 7), (1, 7)]
