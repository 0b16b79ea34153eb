"""Builds each case's tbekit kernel. Only the build processes import the compiler."""

import hashlib
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tbekit
from benchmarks.cases import INDEXING, LP_NORM_P, SOFTMAXES, Case
from benchmarks.forms import (
    DYNAMIC_FORMS,
    FORMS,
    INTERFACES,
    has_function,
    kernel_forms,
    open_axes,
    stated_shape,
)
from benchmarks.libraries import open_library
from benchmarks.worker import Failed, Worker, share_out
from tbekit.config import current_config
from tbekit.descriptors.layouts import row_major
from tbekit.runtime import cache
from tbekit.runtime.frameworks.numpy_arrays import numpy_dtype

BUILD_LOG = "builds.jsonl"
ENTRY_POINTS = {
    "logsumexp": "reduce_log_sum_exp_d",
    "argmax": "arg_max_d",
    "argmin": "arg_min_d",
    "argmax_with_value": "arg_max_with_value",
    "argmin_with_value": "arg_min_with_value",
    "softmax": "softmax_v2",
    "log_softmax": "log_softmax_v2",
    "euclidean_norm": "euclidean_norm_d",
    **{
        op: op
        for op in (
            "l2_loss",
            "square_sum_v1",
            "lp_norm",
            "reduction",
            "bias_add_grad",
            "trans_data",
        )
    },
}


def entry_point_call(case: Case, tag: str = "") -> tuple[str, tuple[Any, ...]]:
    """The name of the case's function in `tbekit.ops`, and its positional arguments."""
    unknown = open_axes(case, tag)
    logical = {
        "ori_shape": stated_shape(row_major(case.shape), unknown),
        "ori_format": case.ori_format,
    }
    x: dict[str, Any] = {
        "shape": stated_shape(case.layout, unknown),
        "dtype": case.dtype,
        "format": case.format,
        **logical,
    }
    y: dict[str, Any] = {"dtype": case.result_dtype}
    if case.quantized:
        x["scale"], x["zero_point"] = case.quantization
        y["scale"], y["zero_point"] = case.result_quantization
    physical = list(case.layout.physical_axes(case.axes))
    rest: tuple[Any, ...]
    match case.op:
        case "trans_data":
            y |= {
                "shape": stated_shape(case.result_layout, unknown),
                "format": case.to_format,
                **logical,
            }
            rest = (y, case.format, case.to_format)
        case op if op in INDEXING:
            (axis,) = physical
            rest = ({}, y, axis) if op.endswith("_with_value") else ({}, axis)
        case op if op in SOFTMAXES:
            rest = (y, list(case.axes))
        case "l2_loss":
            rest = (y,)
        case "lp_norm":
            rest = (y, LP_NORM_P, physical)
        case "reduction":
            rest = (y, 2, case.axes[0])  # operation 2 sums absolute values
        case "bias_add_grad":
            rest = (y, "NHWC" if 1 in case.axes else "NCHW")
        case "square_sum_v1" if case.format == "FRACTAL_NZ":
            rest = (y, list(case.axes), False)
        case _:
            rest = (y, physical, False)
    return ENTRY_POINTS.get(case.op, f"reduce_{case.op}_d"), (x, *rest)


def kernel_name(case: Case, tag: str = "") -> str:
    """A dynamic kernel is named by its call, so that the cases that it serves share it."""
    if tag in DYNAMIC_FORMS:
        digest = hashlib.sha256(repr(entry_point_call(case, tag)).encode()).hexdigest()
        return f"dynamic_{case.op}_{digest[:12]}"
    return f"{case.kernel_name}__{tag}" if tag else case.kernel_name


def build_kernel(case: Case, tag: str = "") -> Any:
    """Build under the current `build_config`. A tagged kernel is timed as one more row."""
    from tbekit import ops

    name, arguments = entry_point_call(case, tag)
    with tbekit.build_config(batch_invariant=tag == "invariant" or None):
        return getattr(ops, name)(*arguments, kernel_name=kernel_name(case, tag))


def load_kernel(case: Case, tag: str, target: str, folder: Path) -> tbekit.Kernel:
    with tbekit.build_config(target=target, kernel_dir=folder):
        return tbekit.load(kernel_name(case, tag))


def log_name(case: Case, form: str) -> str:
    return kernel_name(case, form) if form else case.name


class _Builder:
    def __init__(self, config: dict[str, Any]) -> None:
        from tbekit import ops  # noqa: F401  (the import is not part of a build's time)

        self.config = config

    def build(self, case: Case, form: str) -> float:
        start = time.perf_counter()
        with tbekit.build_config(**self.config):
            if FORMS.get(form) in INTERFACES:
                self._fill_cache(case, FORMS[form])
            else:
                build_kernel(case, form)
        return time.perf_counter() - start

    def _fill_cache(self, case: Case, name: str) -> None:
        """An interface builds what it needs at its first call, which here is on the CPU."""
        library = open_library(name, "llvm", self.config["kernel_dir"])
        x = library.from_numpy(np.zeros(case.shape, numpy_dtype(case.dtype)))
        with cache.also_building_for(current_config().architectures()[0]):
            for call in library.calls(case, "").values():
                call(x)


def build_all(
    cases: list[Case],
    target: str,
    arch: str | None,
    folder: Path,
    jobs: int,
    forms: Sequence[str] = (),
) -> bool:
    """Build into `folder`, and log each time or error there. True if all were built."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"target": target, "arch": arch, "kernel_dir": folder}
    interfaces = [form for form in forms if FORMS[form] in INTERFACES]
    wanted = {
        log_name(case, form): (case, form)
        for case in cases
        for form in ("", *kernel_forms(case, forms), *interfaces * has_function(case))
    }

    def build(worker: Worker, name: str) -> None:
        case, form = wanted[name]
        entry: dict[str, Any] = {"name": name}
        try:
            entry["seconds"] = worker.call("build", case, form)
            if form:
                print(f"{case.name} {form}: built in {entry['seconds']:.2f} s", flush=True)
        except Failed as error:
            entry["error"] = str(error)
            print(f"{case.name} {form or 'fixed'}: build failed: {error}", flush=True)
        with (folder / BUILD_LOG).open("a") as log:
            log.write(json.dumps(entry) + "\n")

    share_out([Worker(_Builder, config, timeout=60) for _ in range(jobs)], list(wanted), build)
    log = read_build_log(folder)
    return all("seconds" in log[name] for name in wanted)


def read_build_log(folder: Path) -> dict[str, dict[str, Any]]:
    """The latest entry for each case. A folder filled by other means has none."""
    path = folder / BUILD_LOG
    lines = path.read_text().splitlines() if path.exists() else []
    return {entry["name"]: entry for entry in map(json.loads, lines)}


def tags(case: Case, folder: Path) -> list[str]:
    """The tags of the case's stored kernels, apart from those of its forms."""
    prefix = f"{case.kernel_name}__"
    stored = {path.stem.removeprefix(prefix) for path in folder.glob(f"{prefix}*.json")}
    return sorted(stored - FORMS.keys())
