"""CuPy arrays. The kernel is launched on CuPy's current stream."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import tvm_ffi

from tbekit.descriptors.tensors import TensorSpec
from tbekit.runtime.frameworks.base import (
    Description,
    Framework,
    check_contiguous,
    dense_order,
    is_aligned,
)
from tbekit.runtime.frameworks.dlpack_abi import imported
from tbekit.runtime.frameworks.numpy_arrays import numpy_dtype

# DLPack's word for "do not synchronise": the kernel joins the stream that the data is on.
_SAME_STREAM = -1


class CuPyArrays(Framework):
    name = "CuPy"

    def describe(self, array: Any) -> Description:
        return Description(array.shape, array.dtype.name, f"cuda:{array.device.id}")

    def readable(self, array: Any) -> Any:
        if array.flags.c_contiguous and not self.is_misaligned(array):
            return array
        return array.copy(order="C")

    def check_writable(self, array: Any) -> None:
        check_contiguous(array.flags.c_contiguous)

    def is_misaligned(self, array: Any) -> bool:
        return not is_aligned(array.data.ptr)

    def empty(self, spec: TensorSpec, like: Any) -> Any:
        return cupy.empty(spec.shape, numpy_dtype(spec.dtype))

    def export(self, array: Any) -> Any:
        return imported(array.__dlpack__(stream=_SAME_STREAM))

    @contextmanager
    def launching(self, like: Any, *others: Any) -> Iterator[None]:
        with cupy.cuda.Device(like.device.id):
            stream = cupy.cuda.get_current_stream().ptr
            with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", like.device.id), stream):
                yield

    def traits(self, array: Any) -> Hashable:
        return array.shape, array.dtype, array.device.id, array.strides

    def memory_order(self, array: Any) -> tuple[int, ...] | None:
        if array.flags.c_contiguous:
            return None
        return dense_order(array.shape, array.strides, array.itemsize)

    def cast(self, array: Any, dtype: str) -> Any:
        with array.device:
            return array.astype(numpy_dtype(dtype), order="C")


FRAMEWORK = CuPyArrays()
