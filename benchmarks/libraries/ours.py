"""tbekit's stored kernels, loaded without the compiler."""

from collections.abc import Mapping
from typing import Any

import tbekit
from benchmarks.cases import Case
from benchmarks.kernels import load_kernel
from benchmarks.libraries import Calls, Library


class Tbekit(Library):
    version = tbekit.__version__

    def calls(self, case: Case, tag: str) -> Calls:
        kernel = load_kernel(case, tag, self.target, self.kernel_dir)
        return {_brief(kernel.plan): kernel}


def _brief(plan: Mapping[str, Any]) -> str:
    """The plan on one short line, without the fields that are off, zero or one."""
    return " ".join(
        str(value) if name == "strategy" else name if value is True else f"{name}={value}"
        for name, value in plan.items()
        if name != "plans" and (value is True or value not in (0, 1, None))
    )
