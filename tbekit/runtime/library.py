"""A kernel's shared library, loaded into this process. docs/artifacts.md describes its ABI."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tbekit.errors import TbeError
from tbekit.runtime import lifetime, threads
from tbekit.runtime.artifact import Variant
from tbekit.runtime.folder import opened, require_runnable


class Library:
    """Unloaded when the last reference goes, so that rebuilds do not pile up in memory."""

    @lifetime.undisturbed()
    def __init__(self, variant: Variant, path: Path) -> None:
        # Not at the top: tvm_ffi imports PyTorch where that is installed, which takes seconds.
        import tvm_ffi

        if threads.OPENMP_LIBRARY.encode() in variant.binary:
            threads.openmp()
        try:
            with _plain_name(path.absolute()) as name:
                self._module = tvm_ffi.load_module(name, keep_module_alive=False)
        except RuntimeError as error:
            require_runnable(path.parent, "use a folder on another file system")
            raise TbeError(f"cannot load {path}: {error}") from None
        self._functions: dict[tuple[str, bool], Any] = {}
        if variant.target == "llvm":
            self.set_num_threads = self.function("set_num_threads", release_gil=False)
            threads.follow(self)
        lifetime.finish_calls_at_exit(self)

    def function(self, name: str, release_gil: bool) -> Callable[..., Any]:
        with lifetime.undisturbed():
            function = self._functions.setdefault(
                (name, release_gil), self._module.get_function(name)
            )
            function.release_gil = release_gil
        return function

    def keep_gil(self) -> None:
        for function in self._functions.values():
            function.release_gil = False


@contextmanager
def _plain_name(path: Path) -> Iterator[str]:
    """tvm-ffi takes only UTF-8, and the loader would expand words such as $LIB."""
    if str(path).isascii() and "$" not in str(path):
        yield os.fspath(path)
    else:
        with opened(path.parent) as descriptor:
            yield f"/proc/self/fd/{descriptor}/{path.name}"
