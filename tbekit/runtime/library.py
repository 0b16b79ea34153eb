"""A kernel's shared library, loaded into this process. docs/artifacts.md describes its ABI."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tbekit.errors import TbeError
from tbekit.runtime import threads
from tbekit.runtime.artifact import Variant


class Library:
    """Unloaded when the last reference goes, so that rebuilds do not pile up in memory."""

    def __init__(self, variant: Variant, path: Path) -> None:
        # Not at the top: tvm_ffi imports PyTorch where that is installed, which takes seconds.
        import tvm_ffi

        if threads.OPENMP_LIBRARY.encode() in variant.binary:
            threads.openmp()
        try:
            self._module = tvm_ffi.load_module(path.absolute(), keep_module_alive=False)
        except RuntimeError as error:
            raise TbeError(f"cannot load {path}: {error}") from None
        if variant.target == "llvm":
            threads.follow(self)

    def function(self, name: str, release_gil: bool) -> Callable[..., Any]:
        function = self._module.get_function(name)
        function.release_gil = release_gil
        return function

    def set_num_threads(self, count: int) -> None:
        self.function("set_num_threads", release_gil=False)(count)
