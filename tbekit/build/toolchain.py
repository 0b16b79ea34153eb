"""The outside programs that a build runs: a C compiler to link, and nvcc."""

import importlib.util
import os
import platform
import shlex
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from tbekit.errors import TbeError
from tbekit.runtime.folder import temporary
from tbekit.runtime.lifetime import checkpoint


def c_compiler(family: str) -> tuple[str, ...]:
    """The command that compiles and links for a family of processors."""
    native, named = family == platform.machine(), os.environ.get("CC", "")
    try:
        command = (shlex.split(named) or ["cc"]) if native else [f"{family}-linux-gnu-gcc"]
    except ValueError as error:
        raise TbeError(f"CC is {named!r}, which is not a command ({error}); correct it") from None
    path = shutil.which(command[0])
    if path is None:
        remedy = (
            "install gcc or clang, or name one in CC" if native else "install that cross compiler"
        )
        raise TbeError(f"no C compiler: {command[0]!r} was not found; {remedy}")
    return (os.path.abspath(path), *command[1:])


def cuda_compiler() -> str:
    """nvcc from CUDA_HOME, the PATH, or the wheel that the `cuda` extra installs."""
    wheels = importlib.util.find_spec("nvidia")
    folders = [f"{os.environ['CUDA_HOME']}/bin"] if os.environ.get("CUDA_HOME") else []
    folders += os.get_exec_path()
    folders += [f"{root}/cu13/bin" for root in (wheels and wheels.submodule_search_locations) or []]
    path = shutil.which("nvcc", path=os.pathsep.join(folders))
    if path is None:
        raise TbeError(
            "no CUDA compiler: nvcc was not found in CUDA_HOME or on the PATH; "
            "install the CUDA toolkit, or tbekit's `cuda` extra"
        )
    return os.path.abspath(path)


def run(command: Sequence[str], files: Mapping[str, bytes], product: str) -> bytes:
    """Run a compiler in a folder of its own that holds `files`, and return what it makes."""
    checkpoint()
    with temporary(files) as folder:
        return _product(command, folder / product)


def _product(command: Sequence[str], path: Path) -> bytes:
    name = Path(command[0]).name
    try:
        done = subprocess.run(
            [*command, "-o", path.name],
            cwd=path.parent,
            env=os.environ | {"TMPDIR": "."},  # so that a killed compiler leaves nothing behind
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise TbeError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode < 0:
        raise TbeError(f"{name} failed: {signal.strsignal(-done.returncode)}")
    if done.returncode or not path.exists():
        raise TbeError(f"{name} failed: {(done.stderr or done.stdout).strip() or 'no output'}")
    return path.read_bytes()
