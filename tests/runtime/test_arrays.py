"""Arrays as users hold them, in each framework."""

import contextlib
import gc
import inspect
import pickle
import sys
import types
import weakref

import ml_dtypes
import numpy as np
import pytest

from harness.calls import call, tensor
from tbekit import TbeError
from tbekit.reference.transfer import to_numpy, to_torch

X = np.arange(24, dtype=np.float32).reshape(4, 6)
SUMS = X.sum(1)


def row_sum(dtype="float32"):
    return call("reduce_sum_d", tensor(X.shape, dtype), {}, [1])


@pytest.fixture
def kernel(target):
    """Already called once, so that the short path is tried first."""
    kernel = target.kernel(row_sum())
    kernel(target.place(X))
    return kernel


def in_torch(target, array):
    pytest.importorskip("torch")
    return to_torch(array.copy()).to("cuda" if target.name == "cuda" else "cpu")


class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


NUMPY_FORMS = {
    "read-only": lambda: np.frombuffer(X.tobytes(), X.dtype).reshape(X.shape),
    "unaligned": lambda: np.frombuffer(b"0" + X.tobytes(), X.dtype, offset=1).reshape(X.shape),
    "sliced": lambda: X.repeat(2, 1)[:, ::2],
    "transposed": lambda: X.T.copy().T,
    "reversed": lambda: X[::-1].copy()[::-1],
    "broadcast": lambda: np.broadcast_to(SUMS[:, None] / 6, X.shape),
    "big-endian": lambda: X.astype(">f4"),
    "unpickled": lambda: pickle.loads(pickle.dumps(X)),
    "other producer": lambda: Foreign(X),
    "other producer, strided": lambda: Foreign(X.T.copy().T),
}


@pytest.mark.only("llvm")
@pytest.mark.parametrize("form", NUMPY_FORMS)
def test_numpy_forms(kernel, form):
    np.testing.assert_array_equal(kernel(NUMPY_FORMS[form]()), SUMS, strict=True)


@pytest.mark.only("llvm")
@pytest.mark.parametrize(
    "x, cause",
    [
        (X[:3], "shape"),
        (X.astype("float64"), "dtype float64"),
        (X.view("int32"), "dtype int32"),
        (X.tolist(), "is a list"),
        (np.ma.masked_less(X, 3), "masked"),
    ],
)
def test_wrong_input_is_refused_before_writing(kernel, x, cause):
    out = np.full(4, 7, np.float32)
    with pytest.raises(TbeError, match=cause):
        kernel(x, out=out)
    assert (out == 7).all()


@pytest.mark.only("llvm")
def test_unsafe_out_is_refused(kernel):
    x = X.copy()
    for out, cause in [
        (np.zeros(8, "f4")[::2], "contiguous"),
        (np.frombuffer(bytes(16), "f4"), "read-only"),
        (np.zeros(4, ">f4"), "byte order"),
        (x.reshape(-1)[:4], "overlap"),
        ((SUMS.copy(), SUMS.copy()), "1 output"),
    ]:
        with pytest.raises(TbeError, match=cause):
            kernel(x, out=out)
    np.testing.assert_array_equal(x, X)


@pytest.mark.only("llvm")
def test_numpy_bfloat16_is_not_confused_with_its_bits(target):
    kernel, x = target.kernel(row_sum("bfloat16")), X.astype(ml_dtypes.bfloat16)
    for _ in range(2):
        np.testing.assert_array_equal(kernel(x), SUMS.astype(x.dtype), strict=True)
    with pytest.raises(TbeError, match="uint16"):
        kernel(x.view(np.uint16))


@pytest.mark.only("llvm")
def test_small_calls_keep_no_reference(kernel):
    """They are made by the binary itself, whether it takes the input or hands it back."""
    inputs = X.copy(), X[:3].copy(), X.astype("f8")
    watched = (*inputs, X.dtype, np.empty)

    def counts():
        for x in inputs[::-1] * 50:
            with contextlib.suppress(TbeError):
                kernel(x)
        gc.collect()
        return list(map(sys.getrefcount, watched))

    kernel(X)
    assert isinstance(kernel.__call__, types.BuiltinFunctionType)
    assert "out" in inspect.signature(kernel.__call__).parameters
    result = kernel(X)
    np.testing.assert_array_equal(result, SUMS, strict=True)
    dropped = weakref.ref(result)
    del result
    assert dropped() is None
    assert counts() == counts()


def test_several_outputs(target):
    kernel = target.kernel(call("arg_max_with_value", tensor(X.shape, "float32"), {}, {}, 1))
    for x in (target.place(X), in_torch(target, X)):
        for index, value in (kernel(x), kernel(x), kernel(x, out=kernel(x))):
            assert type(index) is type(x)
            assert (index.tolist(), value.tolist()) == ([5] * 4, X.max(1).tolist())


def test_torch_views(target, kernel):
    x = in_torch(target, X)
    shifted = x.new_zeros(25)[1:].view(4, 6).copy_(x)
    for view in (x, x.t().contiguous().t(), shifted, (-x)._neg_view()):
        result = kernel(view)
        assert result.device == x.device
        np.testing.assert_array_equal(to_numpy(result), SUMS)
    room = x.new_zeros(6)
    kernel(x, out=room[1:5])
    assert room.tolist() == [0, *SUMS, 0]


def test_torch_tensors_without_plain_values_are_refused(target, kernel):
    x = in_torch(target, X)
    kernel(x)
    for bad, cause in [
        (x.clone().requires_grad_(), "requires grad"),
        (x.to_sparse(), "sparse"),
        (x.to("meta"), "device meta"),
    ]:
        with pytest.raises(TbeError, match=cause):
            kernel(bad)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax(target, dtype, monkeypatch):
    kernel = target.kernel(row_sum(dtype))
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    x = jax.device_put(X, jax.devices("gpu" if target.name == "cuda" else "cpu")[0]).astype(dtype)
    first, second = kernel(x), kernel(x * 2)
    assert (first.devices(), first.dtype) == (x.devices(), x.dtype)
    assert (first.tolist(), (second + 0).tolist()) == (SUMS.tolist(), (2 * SUMS).tolist())
    with pytest.raises(TbeError, match="immutable"):
        kernel(x, out=first)
    with pytest.raises(TbeError, match="traced"):
        jax.jit(lambda a: kernel(a))(x)


@pytest.mark.only("cuda")
def test_host_array_is_refused_by_a_gpu_kernel(kernel):
    with pytest.raises(TbeError, match="device cpu"):
        kernel(X)


@pytest.mark.only("cuda")
def test_cupy_views_and_stream(kernel):
    cupy = pytest.importorskip("cupy")
    x, room = cupy.asarray(X), cupy.zeros(6, "float32")
    assert kernel(x.T.copy().T).tolist() == SUMS.tolist()
    kernel(x, out=room[1:5])
    assert room.tolist() == [0, *SUMS, 0]
    out = cupy.zeros(4, "float32")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        kernel(x, out=out)
        graph = stream.end_capture()
        assert out.tolist() == [0] * 4
        graph.launch(stream)
        assert out.tolist() == SUMS.tolist()


@pytest.mark.only("cuda")
def test_managed_memory(kernel):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        x, room, out = cupy.asarray(X), cupy.zeros(6, "float32"), cupy.zeros(4, "float32")
        assert kernel(x).tolist() == kernel(x.T.copy().T).tolist() == SUMS.tolist()
        kernel(x, out=room[1:5])
    assert room.tolist() == [0, *SUMS, 0]
    assert kernel(cupy.asarray(2 * X), out=out).tolist() == (2 * SUMS).tolist()
    kernel(Foreign(x), out=Foreign(out))
    assert out.tolist() == SUMS.tolist()


@pytest.mark.only("llvm")
def test_copied_input_lives_through_the_call(target):
    """So large that its memory is unmapped as soon as it is dropped."""
    kernel = target.kernel(call("reduce_sum_d", tensor((4096, 2304), "float32"), {}, [1]))
    x = np.broadcast_to(np.float32(1), (4096, 2304))
    assert all((kernel(x) == 2304).all() for _ in range(3))


@pytest.mark.only("llvm")
def test_large_result_is_reused_only_after_its_last_view(target):
    kernel = target.kernel(call("softmax_v2", tensor((2**20, 8), "float32"), {}, 1))
    even, peaked = np.zeros((2, 2**20, 8), np.float32)
    peaked[:, 0] = 200
    first = kernel(even)
    address = first.ctypes.data
    holders = [first[5:].T, memoryview(first), np.from_dlpack(first)]
    del first
    while holders:
        assert kernel(peaked).ctypes.data != address
        assert (np.asarray(holders.pop(0)) == 0.125).all()
    again = kernel(peaked)
    assert again.ctypes.data == address and again.flags.writeable
    assert (again == peaked / 200).all()
