"""What a call must know about each array library. None is imported until its arrays appear."""

import functools
import importlib
import sys

from tbekit.errors import TbeError
from tbekit.runtime.frameworks.base import Framework

# (library, its array classes, our module for it)
_KNOWN = (
    ("numpy", ("ndarray", "generic"), "numpy_arrays"),
    ("torch", ("Tensor",), "torch_tensors"),
    ("cupy", ("ndarray",), "cupy_arrays"),
    ("jax", ("Array",), "jax_arrays"),
)
_by_type: dict[type, Framework] = {}


def framework_of(array: object) -> Framework:
    if known := _by_type.get(type(array)):
        return known
    for library, classes, module in _KNOWN:
        if any(isinstance(array, getattr(sys.modules.get(library), name, ())) for name in classes):
            return _by_type.setdefault(type(array), _framework(module))
    if hasattr(array, "__dlpack__"):
        return _framework("dlpack_arrays")
    raise TbeError(
        f"is a {type(array).__name__}; give a NumPy, PyTorch, JAX, CuPy or other DLPack array"
    )


@functools.cache
def _framework(module: str) -> Framework:
    return importlib.import_module(f"{__name__}.{module}").FRAMEWORK
