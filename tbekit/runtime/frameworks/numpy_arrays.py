"""NumPy arrays and scalars."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from tvm_ffi import from_dlpack

from tbekit.descriptors.tensors import TensorSpec
from tbekit.errors import TbeError
from tbekit.runtime.binary import Binary, Binding, Call
from tbekit.runtime.frameworks.base import Description, Framework, check_contiguous, dense_order
from tbekit.runtime.frameworks.short_path import Dialect, Parameter, write_call

CACHE_LINE = 64
# NumPy aligns to 16 bytes, so vector stores straddle cache lines. Aligning costs about 1.5 us.
ALIGN_FROM_BYTES = 256 * 1024
# Only this version of DLPack can export a read-only array.
DLPACK_VERSION = (1, 0)
BITS = np.dtype(np.uint16)


class NumPyArrays(Framework):
    name = "NumPy"
    bfloat16_as_bits = True

    def describe(self, array: Any) -> Description:
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            raise TbeError("is a masked array, whose mask would be ignored; give array.filled(...)")
        return Description(array.shape, _name(array.dtype), "cpu")

    def readable(self, array: Any) -> Any:
        dtype = array.dtype
        return np.asarray(array, dtype if dtype.isnative else dtype.newbyteorder("="), order="C")

    def check_writable(self, array: Any) -> None:
        if not isinstance(array, np.ndarray) or not array.flags.writeable:
            raise TbeError("is read-only; give a writable array")
        if not array.dtype.isnative:
            raise TbeError("has swapped byte order; give an array in native order")
        check_contiguous(array.flags.c_contiguous)

    def empty(self, spec: TensorSpec, like: Any) -> Any:
        return _allocator(spec)(spec.shape, numpy_dtype(spec.dtype))

    def export(self, array: Any) -> Any:
        if _name(array.dtype) == "bfloat16":
            array = array.view(BITS)
        return from_dlpack(array.__dlpack__(max_version=DLPACK_VERSION))

    def short_path(
        self, source: Binding | Binary, array_type: type, checked: Call, copies: bool
    ) -> Call | None:
        if array_type is not np.ndarray:
            return None
        parameters = [_parameter(spec.dtype, copies) for spec in source.inputs]
        parameters += [_parameter(spec.dtype, copies=False) for spec in source.outputs]
        return write_call(_DIALECT, source, parameters, checked)

    def traits(self, array: Any) -> Hashable:
        return array.shape, array.dtype, array.flags.carray or array.strides

    def is_ready(self, array: Any) -> bool:
        return bool(array.flags.carray and array.dtype.isnative)

    def memory_order(self, array: Any) -> tuple[int, ...] | None:
        if array.flags.c_contiguous:
            return None
        return dense_order(array.shape, array.strides, array.itemsize)

    def cast(self, array: Any, dtype: str) -> Any:
        return np.asarray(array, numpy_dtype(dtype), order="C")


@functools.cache
def _parameter(dtype: str, copies: bool) -> Parameter:
    is_plain, export = "type({a}) is ndarray", "{a}"
    if dtype == "bfloat16":
        is_plain, export = is_plain + " and {a}.dtype == dtype{i}", "{a}.view(bits)"
    if copies:
        export += " if {a}.flags.carray else export(readable({a}))"
    return Parameter(is_plain, export, "extra{i}(shape{i}, dtype{i})")


@functools.cache
def numpy_dtype(name: str) -> np.dtype:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # a deployment needs it only for bfloat16 NumPy arrays

    return np.dtype(ml_dtypes.bfloat16)


@functools.lru_cache
def _name(dtype: np.dtype) -> str:
    return dtype.name  # NumPy takes microseconds to work it out


def _allocator(spec: TensorSpec) -> Callable[..., np.ndarray]:
    if spec.nbytes < ALIGN_FROM_BYTES:
        return np.empty
    padded = spec.nbytes + CACHE_LINE

    def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        storage = np.empty(padded, np.uint8)
        return np.ndarray(shape, dtype, storage, -from_dlpack(storage).data_ptr() % CACHE_LINE)

    return aligned_empty


FRAMEWORK = NumPyArrays()
_DIALECT = Dialect(
    {
        "ndarray": np.ndarray,
        "bits": BITS,
        "export": FRAMEWORK.export,
        "readable": FRAMEWORK.readable,
    },
    numpy_dtype,
    extra=_allocator,
    takes_bits=True,
)
