"""One adapter per library. Each is imported only in the process that times it."""

import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import Case
from benchmarks.forms import INTERFACES, has_function
from benchmarks.worker import Failed, describe
from tbekit.descriptors.layouts import Layout

Calls = dict[str, Callable[[Any], Any]]

# Name: (title, module, class).
PEERS = {
    "torch": ("PyTorch", "pytorch", "Eager"),
    "compile": ("torch.compile", "pytorch", "Compiled"),
    "numpy": ("NumPy", "numpy_like", "NumPy"),
    "jax": ("JAX", "numpy_like", "Jax"),
    "onnxruntime": ("ONNX Runtime", "onnx_runtimes", "OnnxRuntime"),
    "openvino": ("OpenVINO", "onnx_runtimes", "OpenVino"),
    "cupy": ("CuPy", "numpy_like", "CuPy"),
    "liger": ("Liger", "pytorch", "Liger"),
}
LIBRARIES = {
    "tbekit": ("tbekit", "ours", "Tbekit"),
    "floor": ("floor", "floor", "Floor"),
    "tbekit.functional": ("tbekit.functional", "interfaces", "Functional"),
    "tbekit.torch": ("tbekit.torch", "interfaces", "Torch"),
    **PEERS,
}
ON_TARGET = {
    "llvm": ["tbekit", "floor", "torch", "compile", "numpy", "jax", "onnxruntime", "openvino"],
    "cuda": ["tbekit", "floor", "torch", "compile", "jax", "cupy", "liger"],
}


class Library:
    """Arrays arrive as NumPy's on a CPU and as PyTorch's on a GPU. Conversion is never timed."""

    version = ""

    def __init__(self, target: str, kernel_dir: Path) -> None:
        self.target, self.kernel_dir = target, kernel_dir

    def calls(self, case: Case, tag: str) -> Calls:
        """The ways to compute the case, by label. The fastest right one counts."""
        raise NotImplementedError

    def from_numpy(self, array: np.ndarray) -> Any:
        return array

    def to_numpy(self, result: Any) -> np.ndarray:
        return np.asarray(result)

    def from_torch(self, tensor: Any) -> Any:
        return tensor

    def to_torch(self, result: Any) -> Any:
        import torch

        return result if isinstance(result, torch.Tensor) else torch.from_dlpack(result)

    def wait(self, result: Any) -> None:
        """Return once the work behind `result` has at least been handed to the device."""


def open_library(name: str, target: str, kernel_dir: Path) -> Library:
    _, module, adapter = LIBRARIES[name]
    return getattr(importlib.import_module(f"{__name__}.{module}"), adapter)(target, kernel_dir)


def title(name: str) -> str:
    return LIBRARIES[name][0] if name in LIBRARIES else name


def takes(name: str, case: Case) -> bool:
    if name in INTERFACES:
        return has_function(case)
    last_axis = (len(case.shape) - 1,)
    return name != "liger" or (case.op, case.axes, case.quantized) == ("softmax", last_axis, False)


def input_layout(contender: str, case: Case) -> Layout:
    return case.peer_layout if contender in (*PEERS, *INTERFACES) else case.layout


def as_sequence(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else (result,)


def try_each(options: dict[str, Any], action: Callable[[Any], Any]) -> dict[str, Any]:
    """`action` on each option that it works for. Raises if there is none."""
    results, errors = {}, []
    for label, option in options.items():
        try:
            results[label] = action(option)
        except Exception as error:
            errors.append(describe(error))
    if not results:
        raise Failed(errors[0])
    return results


def fault(contender: str, answer: Any, outputs: Sequence[Any]) -> str | None:
    if contender == "floor":
        return None
    try:
        return answer.fault(
            outputs, ours=contender not in PEERS, plain=contender in (*PEERS, *INTERFACES)
        )
    except RuntimeError as error:
        return f"wrong result: {describe(error)}"


def faultless(faults: dict[str, str | None]) -> list[str]:
    """The labels of the right calls. Raises if there is none."""
    labels = [label for label, found in faults.items() if found is None]
    if not labels:
        raise Failed(next(iter(faults.values())))
    return labels
