"""Reduction and softmax kernels for CPUs and NVIDIA GPUs, behind Ascend TBE's interface."""

import importlib
from types import ModuleType
from typing import Any

from tbekit.config import PathLike, build_config
from tbekit.errors import TbeError
from tbekit.runtime.kernel import Kernel
from tbekit.runtime.lifetime import undisturbed
from tbekit.runtime.store import load
from tbekit.runtime.threads import get_num_threads, set_num_threads
from tbekit.version import __version__

__all__ = [
    "Kernel",
    "TbeError",
    "__version__",
    "build_config",
    "get_num_threads",
    "load",
    "set_num_threads",
    "tune",
    "validate",
]

# Imported on first use: `ops` brings in the compiler, which a deployment does not have.
_SUBMODULES = ("ops", "functional", "torch", "reference", "manifest")


def validate(op: Any, /, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
    """The output dicts that `op(*args, **kwargs)` would have, or its error. Compiles nothing."""
    if not hasattr(op, "describe"):
        raise TbeError(f"validate: {op!r} is not an operator; give a function from tbekit.ops")
    return list(op.describe(*args, **kwargs))


def tune(name: str, kernel_dir: PathLike | None = None) -> Kernel:
    """Time the candidates stored by a build with `tune=True`, and keep the fastest one."""
    kernel: Kernel = importlib.import_module("tbekit.tuning").tune(name, kernel_dir)
    return kernel


def __getattr__(name: str) -> ModuleType:
    if name not in _SUBMODULES:
        raise AttributeError(f"module 'tbekit' has no attribute {name!r}")
    with undisturbed():
        return importlib.import_module(f"tbekit.{name}")
