"""Imports TVM, or says why it cannot. Each package that needs the compiler starts with this."""

import importlib
import re

from tbekit.errors import NoCompiler
from tbekit.runtime.lifetime import undisturbed

_OLDEST_FFI = (0, 1, 14)  # that TVM can be imported with
_ALTERNATIVE = "or build elsewhere, and bring the kernel folder or the cache here"

with undisturbed():
    _ffi = importlib.import_module("tvm_ffi").__version__
    if tuple(map(int, re.findall(r"\d+", _ffi)[:3])) < _OLDEST_FFI:
        raise NoCompiler(
            f"building kernels needs apache-tvm-ffi {'.'.join(map(str, _OLDEST_FFI))} or later, "
            f"and {_ffi} is installed, which can only run them; upgrade it, {_ALTERNATIVE}"
        )
    try:
        importlib.import_module("tvm")
    except ModuleNotFoundError as error:
        raise NoCompiler(
            f"building kernels needs the TVM compiler, and {error.name} is not installed; "
            f"install tbekit with its dependencies, {_ALTERNATIVE}"
        ) from None
