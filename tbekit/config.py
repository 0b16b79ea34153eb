"""What to build for, and where to keep it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from tbekit.descriptors.attributes import parse_flag
from tbekit.errors import TbeError
from tbekit.runtime import hardware

TARGETS = ("llvm", "cuda")
PORTABLE = "portable"
OLDEST_GPU = 75

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class BuildConfig:
    named_target: str | None = None
    arch: str | None = None
    kernel_dir: Path = Path("kernel_meta")
    tune: bool = False
    batch_invariant: bool = False

    @property
    def target(self) -> str:
        return self.named_target or "llvm"

    def architectures(self) -> tuple[str, ...]:
        """The concrete architectures to compile for."""
        if self.arch == PORTABLE:
            return hardware.X86_LEVELS
        if self.arch is not None:
            return (self.arch,)
        if self.target == "llvm":
            return (hardware.best_processor_arch(),)
        try:
            arch = hardware.gpu_arch()
        except TbeError as error:
            raise TbeError(f"{error}; to build without one, give an arch such as 'sm_90'") from None
        target_of(arch)
        return (arch,)


_current = ContextVar("tbekit_build_config", default=BuildConfig())  # noqa: B039 (it is frozen)


current_config = _current.get


def target_of(arch: object) -> str:
    """The target that `arch` belongs to."""
    if isinstance(arch, str):
        if arch in (*hardware.PROCESSOR_ARCHS, PORTABLE):
            return "llvm"
        if hardware.compute_capability(arch) >= OLDEST_GPU:
            return "cuda"
    raise TbeError(
        f"arch {arch!r} is not supported; use one of {', '.join(hardware.PROCESSOR_ARCHS)} "
        f"or {PORTABLE} for llvm, or sm_{OLDEST_GPU} and up for cuda"
    )


def parse_folder(value: object) -> Path:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or "\0" in path:
        raise TbeError(f"kernel_dir {value!r} is not a path; give a folder's name")
    return Path(path)


@contextmanager
def build_config(
    target: str | None = None,
    arch: str | None = None,
    kernel_dir: PathLike | None = None,
    tune: bool | None = None,
    batch_invariant: bool | None = None,
) -> Iterator[BuildConfig]:
    """Settings for the builds and loads inside, in this thread or task only.

    What is left out comes from the enclosing block. An `arch` alone implies its target, and a
    change of target drops the enclosing `arch`.
    """
    outer = current_config()
    if target is not None and target not in TARGETS:
        raise TbeError(f"target {target!r} is not supported; use {' or '.join(TARGETS)}")
    if arch is not None:
        owner = target_of(arch)
        if target not in (None, owner):
            raise TbeError(f"arch {arch!r} does not fit target {target!r}; it is for {owner}")
        target = owner
    elif target in (None, outer.target):
        arch = outer.arch
    config = BuildConfig(
        target or outer.named_target,
        arch,
        outer.kernel_dir if kernel_dir is None else parse_folder(kernel_dir),
        outer.tune if tune is None else parse_flag(tune, "tune"),
        outer.batch_invariant
        if batch_invariant is None
        else parse_flag(batch_invariant, "batch_invariant"),
    )
    token = _current.set(config)
    try:
        yield config
    finally:
        _current.reset(token)
