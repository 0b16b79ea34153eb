"""Any other DLPack producer. On a GPU the protocol orders the kernel on the default stream."""

from typing import Any

import numpy as np
import tvm_ffi

from tbekit.descriptors.tensors import TensorSpec
from tbekit.errors import TbeError
from tbekit.runtime.frameworks import numpy_arrays
from tbekit.runtime.frameworks.base import Description, Framework, check_contiguous

_CPU = tvm_ffi.DLDeviceType.kDLCPU
_VERSIONED = (1, 0)  # only this form of the protocol can export a read-only array


class DLPackArrays(Framework):
    name = "DLPack"

    def describe(self, array: Any) -> Description:
        tensor = self.export(array)
        return Description(tensor.shape, str(tensor.dtype), str(tensor.device))

    def readable(self, array: Any) -> Any:
        if self.export(array).is_contiguous():
            return array
        if _on_cpu(array):
            return np.from_dlpack(array).copy()
        raise TbeError(f"an input {type(array).__name__} is not contiguous; give a contiguous copy")

    def check_writable(self, array: Any) -> None:
        # The unversioned protocol has no read-only flag, so producers refuse it for such arrays.
        check_contiguous(tvm_ffi.from_dlpack(array).is_contiguous())

    def empty(self, spec: TensorSpec, like: Any) -> Any:
        if hasattr(like, "__array_namespace__") and not _on_cpu(like):
            library = like.__array_namespace__()
            return library.empty(spec.shape, dtype=getattr(library, spec.dtype), device=like.device)
        if _on_cpu(like) and spec.dtype != "bfloat16":
            return numpy_arrays.FRAMEWORK.empty(spec, like)
        raise TbeError(
            f"cannot allocate a {spec.dtype} result beside a {type(like).__name__}; "
            "convert it to an array library's type, or give a kernel out="
        )

    def export(self, array: Any) -> Any:
        try:
            return tvm_ffi.from_dlpack(array)
        except BufferError:
            return tvm_ffi.from_dlpack(array.__dlpack__(max_version=_VERSIONED))

    def finish(self, result: Any, like: Any) -> Any:
        if hasattr(like, "__array_namespace__") and _on_cpu(like):
            return like.__array_namespace__().from_dlpack(result).to_device(like.device)
        return result

    def cast(self, array: Any, dtype: str) -> Any:
        if hasattr(array, "__array_namespace__"):
            library = array.__array_namespace__()
            return library.astype(array, getattr(library, dtype))
        return np.from_dlpack(array).astype(dtype)


def _on_cpu(array: Any) -> bool:
    return bool(array.__dlpack_device__()[0] == _CPU)


FRAMEWORK = DLPackArrays()
