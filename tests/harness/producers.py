"""Parts of DLPack producers, for behaviour that no installed library has."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int32, c_uint64, c_void_p, py_object

_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_rename = ctypes.PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_SetName", ctypes.pythonapi))
_API, _USED = b"dlpack_exchange_api", b"used_dltensor_versioned"
_kept = []


def on_device(capsule, kind):
    """An unversioned capsule, relabelled. Its memory stays where it is."""
    c_int32.from_address(_pointer(capsule, b"dltensor") + 8).value = kind
    return capsule


def exchange_api(array, stream):
    """A `__dlpack_c_exchange_api__` that exports `array` without waiting, and names `stream`."""
    import tvm_ffi

    tensor = tvm_ffi.from_dlpack(array)

    @ctypes.PYFUNCTYPE(c_int, c_void_p, POINTER(c_void_p))
    def export(_, result):
        capsule = tensor.__dlpack__(max_version=(1, 0))
        result[0] = _pointer(capsule, b"dltensor_versioned")
        return _rename(capsule, _USED)

    @ctypes.PYFUNCTYPE(c_int, c_int32, c_int32, POINTER(c_void_p))
    def current_work_stream(kind, ordinal, result):
        result[0] = stream
        return 0

    first, second = (ctypes.cast(f, c_void_p).value for f in (export, current_work_stream))
    table = (c_uint64 * 7)(1 | 2 << 32, 0, 0, first, 0, 0, second)  # version 1.2
    _kept.append((table, export, current_work_stream))
    return _new_capsule(ctypes.addressof(table), _API, None)
