"""DLPack producers that copy, forbid writing, use managed memory or have a stream."""

import numpy as np
import pytest

from harness.calls import call, tensor
from harness.producers import exchange_api, on_device
from tbekit import TbeError
from tbekit.runtime import cuda_driver
from tbekit.runtime.frameworks import framework_of

pytestmark = pytest.mark.only("llvm")
X = np.arange(24, dtype=np.float32).reshape(4, 6)
CPU, CUDA, MANAGED = 1, 2, 13


class Producer:
    def __init__(self, export, kind=CPU, **attributes):
        self.__dlpack__, self.__dlpack_device__ = export, lambda: (kind, 0)
        vars(self).update(attributes)


def read_only(y):
    view = y.view()
    view.flags.writeable = False
    return view


def flags_only_if_asked(y):
    return lambda **options: (read_only(y) if options.get("max_version") else y).__dlpack__(
        **options
    )


class Buffer(bytes):
    def __init__(self, y):
        self.__dlpack__, self.__dlpack_device__ = lambda: y.__dlpack__(), y.__dlpack_device__


UNWRITABLE = {
    "flagged copy": (lambda y: Producer(lambda **o: y.__dlpack__(**o | {"copy": True})), "a copy"),
    "silent copy": (lambda y: Producer(lambda **o: y.copy().__dlpack__(**o)), "a copy"),
    "unversioned copy": (lambda y: Producer(lambda: y.copy().__dlpack__()), "a copy"),
    "read-only": (lambda y: Producer(read_only(y).__dlpack__), "read-only"),
    "flagged only if asked": (lambda y: Producer(flags_only_if_asked(y)), "read-only"),
    "with an exchange API": (
        lambda y: Producer(read_only(y).__dlpack__, __dlpack_c_exchange_api__=exchange_api(y, 0)),
        "read-only",
    ),
    "by its array interface": (
        lambda y: Producer(
            lambda: y.__dlpack__(), __array_interface__=read_only(y).__array_interface__
        ),
        "read-only",
    ),
    "by its buffer": (Buffer, "read-only"),
}


@pytest.fixture
def kernel(target):
    return target.kernel(call("reduce_sum_d", tensor(X.shape, "float32"), {}, [1]))


@pytest.mark.parametrize("case", UNWRITABLE)
def test_out_that_cannot_take_the_result_is_refused(kernel, case):
    (wrap, cause), y = UNWRITABLE[case], np.zeros(4, np.float32)
    assert kernel(wrap(X.copy())).tolist() == X.sum(1).tolist()
    with pytest.raises(TbeError, match=f"out (is|exports) {cause}"):
        kernel(Producer(X.__dlpack__), out=wrap(y))
    assert not y.any()


def test_out_that_shares_its_memory_is_written(kernel):
    first, second = np.zeros((2, 4), np.float32)
    for out in (Producer(first.__dlpack__), Producer(lambda: second.__dlpack__())):
        assert kernel(Producer(X.__dlpack__), out=out) is out
    assert first.tolist() == second.tolist() == X.sum(1).tolist()


def on_a_pretended_gpu(kind, asked, stream=None):
    def export(stream=None):
        asked.append(stream)
        return on_device(X.__dlpack__(), kind)

    producer = Producer(export, kind)
    if stream is not None:
        producer.__dlpack_c_exchange_api__ = exchange_api(export(), stream)
    return producer


def test_managed_memory_counts_as_the_gpus(target):
    x = on_a_pretended_gpu(MANAGED, [])
    exported = framework_of(x).export(x)
    assert framework_of(x).describe(x) == (X.shape, "float32", "cuda:0")
    assert (exported.__dlpack_device__(), exported.data_ptr()) == ((CUDA, 0), X.ctypes.data)


@pytest.mark.parametrize(
    "told, used, waits",
    [((None, None), 0, []), ((64, 64), 64, []), ((None, 64), 64, []), ((64, 128), 0, [0])],
)
def test_the_stream_of_a_call(target, monkeypatch, told, used, waits):
    import tvm_ffi

    asked, waited = [], []
    monkeypatch.setattr(cuda_driver, "wait_for_default_stream", waited.append)
    arrays = [on_a_pretended_gpu(CUDA, asked, stream) for stream in told]
    framework = framework_of(arrays[0])
    asked.clear()
    with framework.launching(*arrays):
        assert tvm_ffi.get_raw_stream(tvm_ffi.device("cuda", 0)) == used
        for array in arrays:
            framework.export(array)
    assert (asked, waited) == ([used or 1] * 2, waits)  # 1 is DLPack's default stream
