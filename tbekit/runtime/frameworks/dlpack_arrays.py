"""Any other DLPack producer. On a GPU the kernel joins its stream, or else the default one."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import tvm_ffi

from tbekit.descriptors.tensors import TensorSpec
from tbekit.errors import TbeError
from tbekit.runtime import cuda_driver
from tbekit.runtime.frameworks import dlpack_abi, numpy_arrays
from tbekit.runtime.frameworks.base import Description, Framework, check_contiguous

_CPU = tvm_ffi.DLDeviceType.kDLCPU
_DEFAULT_STREAM = 1  # as the protocol numbers it
_VERSIONED = (1, 0)  # only this form of the protocol can export a read-only array


class DLPackArrays(Framework):
    name = "DLPack"

    def describe(self, array: Any) -> Description:
        tensor = _tensor_of(array)
        return Description(tensor.shape, str(tensor.dtype), str(tensor.device))

    def readable(self, array: Any) -> Any:
        if _tensor_of(array).is_contiguous():
            return array
        if _on_cpu(array):
            return np.from_dlpack(array).copy()
        raise TbeError(f"an input {type(array).__name__} is not contiguous; give a contiguous copy")

    def check_writable(self, array: Any) -> None:
        capsule = _newest_capsule(array)
        flags = dlpack_abi.flags_of(capsule)
        if _says_read_only(array) if flags is None else flags & dlpack_abi.READ_ONLY:
            raise TbeError("is read-only; give a writable array")
        # Two copies that are both alive have two addresses, whether or not they are flagged.
        first, second = dlpack_abi.imported(capsule), _tensor_of(array)
        has_moved = (
            len(set(map(dlpack_abi.address_of, (first, second)))) > 1 and 0 not in first.shape
        )
        if has_moved or (flags or 0) & dlpack_abi.IS_COPIED:
            raise TbeError(
                "exports a copy, in which the result would be lost; "
                "give an array that shares its memory, or leave out= out"
            )
        check_contiguous(second.is_contiguous())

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
        if (ordinal := _gpu_of(array)) is None:
            return _tensor_of(array)
        # Unlike the C exchange API, `__dlpack__` makes the kernel's stream wait for the array.
        stream = tvm_ffi.get_raw_stream(tvm_ffi.device("cuda", ordinal))
        return dlpack_abi.imported(_newest_capsule(array, stream))

    @contextmanager
    def launching(self, like: Any, *others: Any) -> Iterator[None]:
        ordinal = _gpu_of(like)
        streams = {_stream_of(array) for array in (like, *others)} - {None}
        if ordinal is None or not streams:
            yield
            return
        # The kernel cannot join several streams, so it ends before any of them goes on.
        is_shared = len(streams) == 1
        stream = streams.pop() if is_shared else 0
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", ordinal), stream):
            yield
        if not is_shared:
            cuda_driver.wait_for_default_stream(ordinal)

    def finish(self, result: Any, like: Any) -> Any:
        if hasattr(like, "__array_namespace__") and _on_cpu(like):
            return like.__array_namespace__().from_dlpack(result).to_device(like.device)
        return result

    def cast(self, array: Any, dtype: str) -> Any:
        if hasattr(array, "__array_namespace__"):
            library = array.__array_namespace__()
            return library.astype(array, getattr(library, dtype))
        return np.from_dlpack(array).astype(dtype)


def _tensor_of(array: Any) -> Any:
    """On a GPU, its values may not be there yet."""
    try:
        return dlpack_abi.imported(array)
    except BufferError:
        return dlpack_abi.imported(array.__dlpack__(max_version=_VERSIONED))


def _newest_capsule(array: Any, stream: int | None = None) -> Any:
    """Its values are ready on `stream`, which is by default the producer's own."""
    stream = _stream_of(array) if stream is None else stream
    options = {} if stream is None else {"stream": stream or _DEFAULT_STREAM}
    try:
        return array.__dlpack__(max_version=_VERSIONED, **options)
    except (TypeError, ValueError, NotImplementedError, BufferError):  # it knows no versions
        return array.__dlpack__(**options)


def _says_read_only(array: Any) -> bool:
    """By the other array protocols, for a producer whose capsules have no flags."""
    with suppress(TypeError, ValueError, BufferError), memoryview(array) as view:
        return view.readonly
    name = "__array_interface__" if _on_cpu(array) else "__cuda_array_interface__"
    with suppress(Exception):  # producers refuse in their own ways the types that these lack
        return getattr(array, name)["data"][1] is True
    return False


def _gpu_of(array: Any) -> int | None:
    kind, ordinal = array.__dlpack_device__()
    return int(ordinal) if kind in (dlpack_abi.CUDA, dlpack_abi.MANAGED) else None


def _stream_of(array: Any) -> int | None:
    ordinal = _gpu_of(array)
    return None if ordinal is None else dlpack_abi.work_stream(array, ordinal)


def _on_cpu(array: Any) -> bool:
    return bool(array.__dlpack_device__()[0] == _CPU)


FRAMEWORK = DLPackArrays()
