"""Print results that leave their type's range on the way, beside NumPy's, SciPy's and PyTorch's."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg
import scipy.special
import scipy.stats
import torch

import tbekit.torch as tt
from tbekit.reference.transfer import to_numpy, to_torch

Function = Callable[[Any], Any]


def _layer_norm(library: Any) -> Function:
    return lambda x: library.layer_norm(x, x.shape, eps=0.0)


def _along(function: Callable[[Any, int], Any]) -> Function:
    return lambda x: function(x, 0)


# In tbekit, PyTorch, NumPy and SciPy, where they have it.
FUNCTIONS: dict[str, tuple[Function, Function, Function | None, Function | None]] = {
    "sum": (tt.sum, torch.sum, np.sum, None),
    "mean": (tt.mean, torch.mean, np.mean, scipy.stats.tmean),
    "prod": (tt.prod, torch.prod, np.prod, None),
    "norm": (tt.vector_norm, torch.linalg.vector_norm, np.linalg.norm, scipy.linalg.norm),
    "layer_norm": (_layer_norm(tt), _layer_norm(torch.nn.functional), None, scipy.stats.zscore),
    "logsumexp": (
        _along(tt.logsumexp),
        _along(torch.logsumexp),
        np.logaddexp.reduce,
        scipy.special.logsumexp,
    ),
    "softmax": (_along(tt.softmax), _along(torch.softmax), None, scipy.special.softmax),
    "log_softmax": (
        _along(tt.log_softmax),
        _along(torch.log_softmax),
        None,
        scipy.special.log_softmax,
    ),
}


@dataclass(frozen=True)
class Case:
    """Of a result, and of the gradient of its first element, only the first element is shown."""

    function: str
    dtype: str
    values: list[float]
    true: float
    repeats: int = 1
    gradient: bool = False


CASES = [
    Case("sum", "float32", [3e38, 3e38, -3e38, -3e38, 3e38], 3e38),
    Case("mean", "float32", [3e38, 3e38], 3e38),
    Case("mean", "float64", [1e308, 1e308], 1e308),
    Case("prod", "float32", [1e20, 1e20, 0], 0),
    Case("prod", "float32", [1e30, 1e30, 1e-30, 1e-30], 1),
    Case("prod", "float32", [1024, 1 / 1024], 1, repeats=500),
    Case("prod", "float64", [1e30, 1e-30], 1, repeats=500),
    Case("norm", "float32", [1e20], 1e20),
    Case("norm", "float32", [3e-23, 4e-23], 5e-23),
    Case("norm", "bfloat16", [2.0**100], 2.0**101, repeats=4),
    Case("norm", "float64", [1e-200], 2e-200, repeats=4),
    Case("layer_norm", "float32", [0, 1e30, 2e30, 3e30], -3 / math.sqrt(5)),
    Case("layer_norm", "float32", [0, 1e-30, 2e-30, 3e-30], -3 / math.sqrt(5)),
    Case("logsumexp", "float32", [0, -10], math.log1p(math.exp(-10))),
    Case("logsumexp", "float64", [0, -40], math.exp(-40)),
    Case("log_softmax", "float32", [0, -20], -math.exp(-20)),
    Case("norm", "float32", [1e20, 1, 1], 1, gradient=True),
    Case("prod", "float32", [1e30, 1e30, 1e-30], 1, gradient=True),
    Case("logsumexp", "float32", [1e8, 1e8], 0.5, gradient=True),
    Case("logsumexp", "bfloat16", [300, 300], 0.5, gradient=True),
    Case("softmax", "float64", [40, 0], math.exp(-40), gradient=True),
    Case("log_softmax", "float32", [20, 0], math.exp(-20), gradient=True),
]


@np.errstate(all="ignore")
def results(case: Case, device: str) -> list[float | None]:
    x = np.tile(case.values, case.repeats).astype(case.dtype)

    def of_tensor(function: Function) -> float:
        tensor = to_torch(x).to(device).requires_grad_(case.gradient)
        result = function(tensor).flatten()[0]
        shown = torch.autograd.grad(result, tensor)[0] if case.gradient else result
        return float(to_numpy(shown).flat[0])

    def of_array(function: Function | None) -> float | None:
        if function is None or case.gradient or case.dtype == "bfloat16":
            return None
        return float(np.ravel(function(x))[0])

    ours, in_torch, *others = FUNCTIONS[case.function]
    return [of_tensor(ours), of_tensor(in_torch), *map(of_array, others)]


def cell(result: float | None, true: float) -> str:
    if result is None:
        return ""
    return f"{result:.6g}" if math.isclose(result, true, rel_tol=1e-5) else f"**{result:.6g}**"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=("llvm", "cuda"), default="llvm")
    device = {"llvm": "cpu", "cuda": "cuda"}[parser.parse_args().target]
    print("| Function | Type | Input | True | tbekit | PyTorch | NumPy | SciPy |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    for case in CASES:
        values = ", ".join(f"{value:g}" for value in case.values)
        cells = (
            "gradient of " * case.gradient + case.function,
            case.dtype,
            values + f"; {case.repeats} times" * (case.repeats > 1),
            *(cell(each, case.true) for each in (case.true, *results(case, device))),
        )
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
