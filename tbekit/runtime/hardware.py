"""Which architectures this machine's processor and GPU can run."""

import functools
import platform
import re
from collections.abc import Mapping
from typing import Any

from tbekit.errors import TbeError
from tbekit.runtime import cuda_driver

# What each level adds to the one before, in NumPy's names.
_X86_FEATURES = {
    "x86-64-v2": ("SSE3", "SSSE3", "SSE41", "SSE42", "POPCNT"),
    "x86-64-v3": ("AVX", "AVX2", "F16C", "FMA3", "BMI", "BMI2", "LZCNT", "MOVBE"),
    "x86-64-v4": ("AVX512F", "AVX512CD", "AVX512VL", "AVX512BW", "AVX512DQ"),
}
X86_LEVELS = tuple(_X86_FEATURES)
PROCESSOR_ARCHS = (*X86_LEVELS, "aarch64")
_EMBEDDED = {87, 88, 101}  # Tegra chips share no machine code with the rest of their generation


@functools.cache
def processor_archs() -> tuple[str, ...]:
    """The architectures that this processor runs, the best one last."""
    if platform.machine() != "x86_64":
        return ("aarch64",) if platform.machine() == "aarch64" else ()
    # NumPy asks the processor itself. Under an emulator /proc/cpuinfo describes the host.
    from numpy._core._multiarray_umath import __cpu_features__ as features

    levels = []
    for level, needed in _X86_FEATURES.items():
        # Before 2.4 NumPy does not list the scalar extensions that come with AVX2.
        if not all(features.get(name, True) for name in needed):
            break
        levels.append(level)
    return tuple(levels)


def best_processor_arch() -> str:
    if not processor_archs():
        raise TbeError(
            f"this processor ({platform.machine()}) is not supported; "
            f"kernels run on {', '.join(PROCESSOR_ARCHS)}"
        )
    return processor_archs()[-1]


def gpu_arch() -> str:
    """The architecture of this thread's current GPU, or of the first."""
    return f"sm_{cuda_driver.current_card().capability}"


def compute_capability(arch: str) -> int:
    """90 for "sm_90", and 0 for anything that does not name a GPU."""
    match = re.fullmatch(r"sm_([1-9][0-9]{1,2})", arch)
    return int(match[1]) if match else 0


def rank(arch: str) -> int:
    """Orders the architectures of one target: where two run, the higher is faster."""
    return compute_capability(arch) or PROCESSOR_ARCHS.index(arch)


def obstacle(arch: str, plan: Mapping[str, Any]) -> str | None:
    """Why code for `arch`, with a variant's `plan`, cannot run here, or None if it can."""
    try:
        if not (built := compute_capability(arch)):
            if arch in processor_archs():
                return None
            return f"this processor is {best_processor_arch()}"
        here, shared_bytes = cuda_driver.current_card()
    except TbeError as error:
        return str(error)
    # Machine code runs on later cards of its own generation only.
    inherits = built // 10 == here // 10 and built < here and _EMBEDDED.isdisjoint((built, here))
    if built != here and not inherits:
        return f"this GPU is sm_{here}"
    if (needed := plan.get("shared_bytes", 0)) > shared_bytes:
        return f"it needs {needed} bytes of shared memory, and this sm_{here} has {shared_bytes}"
    return None
