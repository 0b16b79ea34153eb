"""Calls of kernels that have -1 in their shapes."""

import json
import pickle
import random

import ml_dtypes
import numpy as np
import pytest

from harness.calls import call, tensor
from tbekit import TbeError
from tbekit.reference.transfer import to_numpy, to_torch
from tbekit.runtime import bounded

ROW_SUM = call("reduce_sum_d", tensor((-1, -1), range=[(0, 40), (0, None)]), {}, [1])
BFLOAT16_SUM = call("reduce_sum_d", tensor((-1, 6), "bfloat16"), {}, [1])
WITH_VALUE = call("arg_max_with_value", tensor((-1, 6)), {}, {}, 1)
GRADIENT = call("softmax_grad", tensor((-1, 6)), tensor((-1, 6)), {})
CHANNELS = tensor((2, -1, 1, 1, 16), format="NC1HWC0", ori_shape=(2, -1, 1, 1), ori_format="NCHW")
CHANNEL_SUM = call("reduce_sum_d", CHANNELS, {}, [1, 4])


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return np.random.default_rng(shape).integers(-8, 8, shape).astype(np.float32)


def mover(framework, target):
    """Takes a NumPy array to a framework, on the target's device."""
    on_gpu = target.name == "cuda"
    if framework == "numpy" and not on_gpu:
        return np.asarray
    if framework == "jax":
        jax = pytest.importorskip("jax")
        return lambda x: jax.device_put(x, jax.devices("gpu" if on_gpu else "cpu")[0])
    if framework == "torch":
        pytest.importorskip("torch")
        return lambda x: to_torch(x).to("cuda" if on_gpu else "cpu")
    return pytest.importorskip("cupy").asarray  # NumPy's counterpart on a GPU


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
def test_results_follow_the_shapes(target, framework, monkeypatch):
    kernel = target.kernel(ROW_SUM)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    move = mover(framework, target)
    for shape in [(3, 5), (40, 1), (0, 7), (7, 0), (0, 0), (2, 70_000), (3, 5)] * 2:
        x = whole_numbers(*shape)
        y = kernel(move(x))
        np.testing.assert_array_equal(to_numpy(y), x.sum(1), strict=True)
        if framework != "jax":
            assert kernel(move(2 * x), out=y) is y
            np.testing.assert_array_equal(to_numpy(y), 2 * x.sum(1))


@pytest.mark.only("llvm")
def test_more_shapes_than_are_remembered(target, monkeypatch):
    monkeypatch.setattr(bounded, "MAX_ENTRIES", 8)
    kernel, rng = target.kernel(ROW_SUM), random.Random(target.seed)
    for _ in range(300):
        x = whole_numbers(rng.randint(0, 6), rng.randint(0, 6))
        x = rng.choice([x, np.asfortranarray(x), x[::-1]])
        np.testing.assert_array_equal(kernel(x), x.sum(1), strict=True)


@pytest.mark.only("llvm")
def test_numpy_bfloat16(target):
    kernel = target.kernel(BFLOAT16_SUM)
    for rows in (3, 0, 5):
        x = whole_numbers(rows, 6).astype(ml_dtypes.bfloat16)
        np.testing.assert_array_equal(kernel(x), x.sum(1), strict=True)


def test_several_outputs(target):
    kernel = target.kernel(WITH_VALUE)
    for rows in (3, 9, 0, 3):
        x = whole_numbers(rows, 6)
        index, value = kernel(target.place(x))
        assert (index.tolist(), value.tolist()) == (x.argmax(1).tolist(), x.max(1).tolist())


def test_shapes_that_do_not_fit_are_refused_before_writing(target):
    kernel = target.kernel(ROW_SUM)
    kernel(target.place(whole_numbers(3, 5)))
    for shape, rows, cause in [
        ((41, 5), 41, r"\(41, 5\), but the kernel's range for axis 0 is 0 to 40"),
        ((3, 5, 1), 3, r"built for \(-1, -1\)"),
        ((3, 5), 4, r"out has shape \(4,\), but the result has shape \(3,\)"),
    ]:
        out = target.place(np.full(rows, 7, np.float32))
        with pytest.raises(TbeError, match=cause):
            kernel(target.place(whole_numbers(*shape)), out=out)
        assert out.tolist() == [7] * rows
    with pytest.raises(TbeError, match="range"):
        kernel(target.place(whole_numbers(41, 5)))


def test_inputs_must_agree(target):
    kernel = target.kernel(GRADIENT)
    y, dy = whole_numbers(4, 6), whole_numbers(4, 6) + 1
    [dx] = target.run(kernel, y, dy)
    np.testing.assert_array_equal(dx, y * (dy - (y * dy).sum(1, keepdims=True)))
    for rows in (3, 1, 0):
        with pytest.raises(
            TbeError, match=rf"input 1 has shape \({rows}, 6\), but it must be \(4, 6\)"
        ):
            target.run(kernel, y, dy[:rows])
    with pytest.raises(TbeError, match=r"takes 2 input\(s\), not 1"):
        target.run(kernel, y)


def test_ori_shape_says_where_the_padding_starts(target):
    kernel = target.kernel(CHANNEL_SUM)
    x = target.place(np.ones((2, 2, 1, 1, 16), np.float32))
    for channels in (17, 32, 20, 17):
        y = kernel(x, ori_shape=[2, channels, 1, 1])
        assert y.tolist() == [[[channels]]] * 2
    assert kernel(x, out=y, ori_shape=(2, 19, 1, 1)).tolist() == [[[19]]] * 2
    for arguments, cause in [
        ({}, "give ori_shape="),
        ({"ori_shape": (2, 16, 1, 1)}, "since ori_shape is"),
        ({"ori_shape": (3, 17, 1, 1)}, r"built for \(2, -1, 1, 1\)"),
        ({"ori_shape": 17}, "is not a shape"),
        ({"ori_shape": (2, 17, 1, 1), "out": y.reshape(2)}, "out has shape"),
    ]:
        with pytest.raises(TbeError, match=cause):
            kernel(x, **arguments)


@pytest.mark.only("llvm")
def test_a_needless_ori_shape_is_checked(target):
    kernel, x = target.kernel(ROW_SUM), whole_numbers(3, 5)
    np.testing.assert_array_equal(kernel(x, ori_shape=(3, 5)), x.sum(1))
    with pytest.raises(TbeError, match=r"ori_shape is \(5, 3\), but it must be \(3, 5\)"):
        kernel(x, ori_shape=(5, 3))


@pytest.mark.only("llvm")
def test_sizes_survive_storing_and_pickling(target):
    kernel = pickle.loads(pickle.dumps(target.kernel(ROW_SUM)))
    assert "(float32[-1, -1]) -> float32[-1]" in repr(kernel)
    assert kernel.outputs[0].to_dict()["range"] == [(0, 40)]
    assert kernel(np.ones((2, 3), np.float32)).tolist() == [3, 3]
    record = json.loads((target.folder / f"{kernel.name}.json").read_text())
    [x], [y] = record["inputs"], record["outputs"]
    assert (x["shape"], x["range"]) == ([-1, -1], [[0, 40], [0, None]])
    assert y["sizes"]["shape"] == x["sizes"]["shape"][:1]
