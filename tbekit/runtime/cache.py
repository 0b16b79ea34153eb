"""Kernels that are built on first use, and kept in the user's cache folder."""

import functools
import hashlib
import importlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from tbekit.config import build_config, current_config
from tbekit.errors import NoCompiler, TbeError
from tbekit.runtime import store
from tbekit.runtime.bounded import Bounded
from tbekit.runtime.folder import locked, require_runnable
from tbekit.runtime.kernel import Kernel
from tbekit.version import __version__

FOLDER_VARIABLE = "TBEKIT_CACHE_DIR"
_REMEDY = f"set {FOLDER_VARIABLE} to a folder of your own"
_GENERATOR_FOLDERS = ("descriptors", "ops", "schedules", "build", "dsl")

_memos: list["Memo"] = []
_other_archs: list[str] = []


class Memo(Bounded):
    """A module's table of things made from cached kernels, which `forget` empties."""

    def __init__(self) -> None:
        _memos.append(self)


def forget() -> None:
    """Drop what this process holds, so that the next calls look in the cache folder again."""
    for memo in _memos:
        memo.clear()


def folder() -> Path:
    # A relative path here is void, says the XDG specification.
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    default = (base if base.is_absolute() else Path("~/.cache")) / "tbekit"
    chosen = Path(os.environ.get(FOLDER_VARIABLE) or default)
    try:
        return chosen.expanduser().absolute()
    except RuntimeError:
        raise TbeError(f"there is no home folder for the cache, {chosen}; {_REMEDY}") from None


@functools.cache
def generator_digest() -> str:
    """Of the text that decides a kernel's code, which changes between releases in a checkout."""
    digest = hashlib.sha256()
    for name in _GENERATOR_FOLDERS:
        for path in sorted((Path(__file__).parent.parent / name).rglob("*")):
            if path.suffix in (".py", ".c", ".h", ".cuh"):
                digest.update(path.read_bytes())
    return digest.hexdigest()


@contextmanager
def also_building_for(arch: str) -> Iterator[None]:
    """Inside, each kernel that this process uses is also put in the cache folder for `arch`."""
    with build_config(arch=arch) as config:
        archs = config.architectures()
    _other_archs.extend(archs)
    forget()
    try:
        yield
    finally:
        for each in archs:
            _other_archs.remove(each)


def cached_kernel(op: str, arguments: Mapping[str, Any], arch: str) -> Kernel:
    """The kernel of `tbekit.ops.<op>(**arguments)`. Of `build_config`, only invariance counts."""
    request = json.dumps([op, arguments, current_config().batch_invariant])
    name = f"{op.rpartition('.')[2]}_{hashlib.sha256(request.encode()).hexdigest()[:16]}"
    home = folder() / f"{__version__}-{generator_digest()[:16]}" / name

    def obtained(arch: str, read: Any) -> Any:
        with build_config(arch=arch, kernel_dir=home / arch, tune=False):
            with suppress(TbeError):  # missing or damaged
                return read(name, home / arch)
            with _alone_in(home):
                with suppress(TbeError):
                    return read(name, home / arch)
                return _operator(op)(**arguments, kernel_name=name)

    for other in tuple(_other_archs):
        obtained(other, store.read)
    kernel: Kernel = obtained(arch, store.load)
    return kernel


@contextmanager
def _alone_in(home: Path) -> Iterator[None]:
    """Threads and processes that want the same kernel wait for one build."""
    with ExitStack() as lock:
        try:
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds code that is run
            home.mkdir(parents=True, exist_ok=True)
            require_runnable(home, f"set {FOLDER_VARIABLE} to a folder on another file system")
            lock.enter_context(locked(home, exclusive=True))
        except OSError as error:
            raise TbeError(_unusable(folder(), error)) from None
        yield


def _unusable(cache: Path, error: OSError) -> str:
    if os.path.isdir(cache) and not os.access(cache, os.R_OK | os.X_OK, effective_ids=True):
        return (
            f"the cache {cache} belongs to user {cache.stat().st_uid}, and others cannot read it; "
            f"have that user run chmod -R a+rX on it, or {_REMEDY}"
        )
    return f"cannot keep kernels in {cache}: {error.strerror}; {_REMEDY}"


def _operator(op: str) -> Any:
    module, _, name = f"tbekit.ops.{op}".rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except NoCompiler as error:
        raise NoCompiler(f"the cache {folder()} lacks this kernel; {error}") from None
