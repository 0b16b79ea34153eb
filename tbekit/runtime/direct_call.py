"""Makes a built-in function of a binary's direct call, which build/direct_call.py generates."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

_NAME, _FASTCALL_WITH_KEYWORDS = b"kernel", 0x82
_SIGNATURE = b"kernel(*inputs, out=None, ori_shape=None)\n--\n\n"
_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class Table(NamedTuple):
    """The addresses that a direct call reads. Those of the inputs' dtypes follow."""

    call: Any  # PyObject_Vectorcall
    release: Any  # Py_DecRef
    usual: Any  # the call for anything unusual
    ndarray: Any
    empty: Any
    shape: Any  # of the result
    dtype: Any


class _Addresses(np.ndarray):
    """Keeps alive all that it points to."""

    owned: tuple[Any, ...]


def builtin(
    code: int, usual: Callable[..., Any], shape: tuple[int, ...], dtypes: Sequence[np.dtype]
) -> Callable[..., Any]:
    """`dtypes` ends with the result's. `usual` must keep the binary loaded."""
    api = ctypes.pythonapi.PyObject_Vectorcall, ctypes.pythonapi.Py_DecRef
    objects = usual, np.ndarray, np.empty, shape, dtypes[-1], *dtypes[:-1]
    # A PyMethodDef. It lies in the table, since Python reads it until the function is gone.
    definition = [_address(_NAME), code, _FASTCALL_WITH_KEYWORDS, _address(_SIGNATURE)]
    words = [*map(_address, api), *map(id, objects), *definition]
    table = np.array(words, np.uint64).view(_Addresses)
    table.owned, table.flags.writeable = objects, False
    call: Callable[..., Any] = _new_builtin(table[-len(definition) :].ctypes.data, table, None)
    return call


def _address(pointer: Any) -> Any:
    return ctypes.cast(pointer, ctypes.c_void_p).value
