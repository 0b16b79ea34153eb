"""tbekit through its array interfaces, which keep their kernels in the run's own folder."""

import importlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import INDEXING, LP_NORM_P, SOFTMAXES, Case
from benchmarks.libraries import Calls, Library
from tbekit.runtime import cache

NORM_ORDERS = {"l1": 1, "l2": 2, "lp_norm": LP_NORM_P}


class Functional(Library):
    """NumPy's arrays on a CPU, and PyTorch's on a GPU."""

    module = "tbekit.functional"

    def __init__(self, target: str, kernel_dir: Path) -> None:
        super().__init__(target, kernel_dir)
        os.environ[cache.FOLDER_VARIABLE] = str(kernel_dir.resolve() / "cache")
        self.functions = importlib.import_module(self.module)

    def name_of(self, op: str) -> str:
        return "vector_norm" if op in NORM_ORDERS else op

    def calls(self, case: Case, tag: str) -> Calls:
        op = case.math
        function = getattr(self.functions, self.name_of(op))
        if op in NORM_ORDERS:
            function = partial(function, ord=NORM_ORDERS[op])
        axes = case.axes[0] if op in (*INDEXING, *SOFTMAXES) else case.axes
        return {self.name_of(op): self.over(function, axes)}

    def over(self, function: Any, axes: Any) -> Callable[[Any], Any]:
        return lambda x: function(x, axis=axes)


class Torch(Functional):
    module = "tbekit.torch"

    def over(self, function: Any, axes: Any) -> Callable[[Any], Any]:
        return lambda x: function(x, dim=axes)

    def name_of(self, op: str) -> str:
        return {"max": "amax", "min": "amin"}.get(op) or super().name_of(op)

    def from_numpy(self, array: np.ndarray) -> Any:
        from benchmarks.libraries.pytorch import numpy_to_torch

        return numpy_to_torch(array)

    def to_numpy(self, result: Any) -> np.ndarray:
        from benchmarks.libraries.pytorch import torch_to_numpy

        return torch_to_numpy(result)
