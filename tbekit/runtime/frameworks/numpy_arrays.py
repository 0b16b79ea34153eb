"""NumPy arrays and scalars."""

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np

from tbekit.descriptors.tensors import TensorSpec
from tbekit.errors import TbeError
from tbekit.runtime.binary import Binary, Binding, Call
from tbekit.runtime.direct_call import builtin
from tbekit.runtime.frameworks.base import Description, Framework, check_contiguous, dense_order
from tbekit.runtime.frameworks.numpy_results import allocator
from tbekit.runtime.frameworks.short_path import Dialect, Parameter, write_call

# A binary skips an object header of 16 bytes. Free-threaded Python has a longer one.
_MORE_HEADER = object.__basicsize__ - 16
_ADDRESS = f"id({{}}) + {_MORE_HEADER}" if _MORE_HEADER else "id({})"


class NumPyArrays(Framework):
    name = "NumPy"
    entry = "run_numpy"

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
        return allocator(spec.nbytes)(spec.shape, numpy_dtype(spec.dtype))

    def export(self, array: Any) -> Any:
        return id(array) + _MORE_HEADER

    def data_address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def short_path(
        self, source: Binding | Binary, array_type: type, checked: Call, copies: bool
    ) -> Call | None:
        if array_type is not np.ndarray:
            return None
        parameters = [_COPIED if copies else _IN_PLACE] * len(source.inputs)
        parameters += [_IN_PLACE] * len(source.outputs)
        call = write_call(_DIALECT, source, parameters, checked)
        # A direct call would learn that an input needs a copy from a refusal, which is slow.
        if isinstance(source, Binding) or copies or _MORE_HEADER:
            return call
        if not (code := source.direct_call()):
            return call
        dtypes = [numpy_dtype(spec.dtype) for spec in source.inputs + source.outputs]
        return builtin(code, call, source.outputs[0].shape, dtypes)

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
def numpy_dtype(name: str) -> np.dtype:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # a deployment needs it only for bfloat16 NumPy arrays

    return np.dtype(ml_dtypes.bfloat16)


@functools.lru_cache
def _name(dtype: np.dtype) -> str:
    return dtype.name  # NumPy takes microseconds to work it out


FRAMEWORK = NumPyArrays()
_DIALECT = Dialect(
    {"ndarray": np.ndarray, "readable": FRAMEWORK.readable},
    numpy_dtype,
    extra=lambda spec: allocator(spec.nbytes),
    entry=FRAMEWORK.entry,
)
_IN_PLACE = Parameter(
    "type({a}) is ndarray and {a}.dtype == dtype{i}",
    _ADDRESS.format("{a}"),
    "extra{i}(shape{i}, dtype{i})",
)
# The variable keeps the copy alive.
_COPIED = _IN_PLACE._replace(
    export=_ADDRESS.format("{a} if {a}.flags.c_contiguous else ({a} := readable({a}))")
)
