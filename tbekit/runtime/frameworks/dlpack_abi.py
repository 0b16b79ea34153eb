"""The parts of DLPack's C structures that tvm-ffi does not show."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int32, c_uint32, c_uint64, c_void_p, py_object
from typing import Any

import tvm_ffi

from tbekit.errors import TbeError

READ_ONLY, IS_COPIED = 1, 2
CUDA, MANAGED = int(tvm_ffi.DLDeviceType.kDLCUDA), 13
_VERSIONED = b"dltensor_versioned"

_is_named = ctypes.PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """The start of a DLManagedTensor."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_rank_and_dtype", c_int32 * 3),
        ("shape_and_strides", c_void_p * 2),
        ("byte_offset", c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    """The start of a DLManagedTensorVersioned."""

    _fields_ = (("version", c_uint32 * 2), ("owner", c_void_p * 2), ("flags", c_uint64))


class _ExchangeApi(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("older", c_void_p),
        ("conversions", c_void_p * 4),
        ("current_work_stream", ctypes.PYFUNCTYPE(c_int, c_int32, c_int32, POINTER(c_void_p))),
    )


def imported(source: Any) -> Any:
    """The tensor of a capsule or a producer. Managed memory counts as its GPU's own."""
    tensor = tvm_ffi.from_dlpack(source)
    if tensor.__dlpack_device__()[0] != MANAGED:
        return tensor
    # Binaries take only the label CUDA. This capsule is ours to change, unlike the producer's.
    capsule = tensor.__dlpack__()
    _Tensor.from_address(_pointer(capsule, b"dltensor")).device_type = CUDA
    return tvm_ffi.from_dlpack(capsule)


def address_of(tensor: Any) -> int:
    """Of its first element. tvm-ffi 0.1.11 has no `data_ptr`."""
    capsule = tensor.__dlpack__()
    fields = _Tensor.from_address(_pointer(capsule, b"dltensor"))
    return int((fields.data or 0) + fields.byte_offset)


def flags_of(capsule: Any) -> int | None:
    """None for the unversioned protocol, which has no flags."""
    if not _is_named(capsule, _VERSIONED):
        return None
    return int(_VersionedTensor.from_address(_pointer(capsule, _VERSIONED)).flags)


def work_stream(array: Any, ordinal: int) -> int | None:
    """The CUDA stream that the array's library is using, if it tells."""
    table = getattr(array, "__dlpack_c_exchange_api__", None)
    if table is None:
        return None
    address = table if isinstance(table, int) else _pointer(table, b"dlpack_exchange_api")
    ask, stream = _ExchangeApi.from_address(address).current_work_stream, c_void_p()
    if not ask:
        return None
    if ask(CUDA, ordinal, ctypes.byref(stream)):
        raise TbeError(f"{type(array).__name__} failed to name its stream on cuda:{ordinal}")
    return stream.value or 0
