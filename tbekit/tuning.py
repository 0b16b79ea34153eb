"""Times the candidate plans of a kernel and keeps the fastest. This needs no compiler."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from tbekit import reference
from tbekit.config import PathLike, current_config, parse_folder
from tbekit.descriptors.attributes import parse_kernel_name
from tbekit.errors import TbeError
from tbekit.reference.transfer import to_cuda, to_numpy
from tbekit.runtime import hardware, records, store
from tbekit.runtime.artifact import Artifact
from tbekit.runtime.frameworks.numpy_arrays import numpy_dtype
from tbekit.runtime.kernel import Kernel
from tbekit.timing import seconds_per_call

_ROUND_SECONDS = 0.003
_LEAST_GAIN = 1.03  # a smaller one may be noise, and the default plan is kept


def _folder(name: str, kernel_dir: PathLike) -> Path:
    return parse_folder(kernel_dir) / "candidates" / parse_kernel_name(name)


def save_candidates(candidates: Sequence[Artifact], kernel_dir: PathLike) -> None:
    """Store a kernel's plans, of one variant each, for `tune`. An arch's default comes first."""
    for arch, plans in groupby(candidates, lambda candidate: candidate.variants[0].arch):
        folder = _folder(candidates[0].name, kernel_dir) / arch
        shutil.rmtree(folder, ignore_errors=True)
        for number, candidate in enumerate(plans):
            store.save(replace(candidate, name=f"plan{number:02}"), folder)


def waiting_candidates(name: str, kernel_dir: PathLike) -> list[Artifact]:
    folders = sorted(_folder(name, kernel_dir).glob("*/"))
    return [replace(store.read(p, f), name=name) for f in folders for p in store.names(f)]


def recorded_rules(request: Artifact, arch: str, kernel_dir: PathLike) -> str | None:
    """The changes to the default rules that won when the same request was last tuned, as JSON."""
    try:
        stored = store.read(request.name, kernel_dir)
    except TbeError:  # missing or damaged, and about to be replaced
        return None
    plans = (variant.plan for variant in stored.variants if variant.arch == arch)
    rules = next((plan["rules"] for plan in plans if plan.get("tuned")), None)
    return rules if records.same_computation(stored, request) else None


def tune(name: str, kernel_dir: PathLike | None = None) -> Kernel:
    """Time the candidates that a build with `tune=True` left, and store the fastest as `name`."""
    kernel_dir = current_config().kernel_dir if kernel_dir is None else kernel_dir
    waiting, stored = waiting_candidates(name, kernel_dir), store.read(name, kernel_dir)
    waiting = [candidate for candidate in waiting if records.same_computation(candidate, stored)]
    winners = []
    for arch, plans in groupby(waiting, lambda candidate: candidate.variants[0].arch):
        if usable := [c for c in plans if not hardware.obstacle(arch, c.variants[0].plan)]:
            best = _fastest([store.unstored(candidate) for candidate in usable]).variant
            winners.append(replace(best, plan=best.plan | {"tuned": True}))
    if not winners:
        raise TbeError(f"kernel {name} has no candidates that run here; build it with tune=True")
    kernel = store.publish(replace(stored, variants=tuple(winners)), kernel_dir)
    for winner in winners:
        shutil.rmtree(_folder(name, kernel_dir) / winner.arch)
    return kernel


def _fastest(kernels: Sequence[Kernel]) -> Kernel:
    default = kernels[0]
    try:
        inputs = _sample_inputs(default)
    except MemoryError:
        raise TbeError(
            "there is no memory for sample inputs of this size; use tune=False"
        ) from None
    placed = [to_cuda(array) for array in inputs] if default.target == "cuda" else inputs
    for kernel in kernels:
        _check(kernel, default, inputs, placed)
    seconds = seconds_per_call(kernels, inputs, _ROUND_SECONDS)
    seconds[0] /= _LEAST_GAIN
    return kernels[seconds.index(min(seconds))]


def _sample_inputs(kernel: Kernel) -> list[Any]:
    if kernel.call is not None:
        return list(reference.sample_inputs(kernel, seed=0))
    random = np.random.default_rng(0)
    return [random.uniform(0.5, 4, s.shape).astype(numpy_dtype(s.dtype)) for s in kernel.inputs]


def _check(kernel: Kernel, default: Kernel, inputs: Sequence[Any], placed: Sequence[Any]) -> None:
    """A user's own graph has no reference, so its default plan stands in for one."""
    if kernel.call is not None:
        reference.compare(kernel.call, inputs, kernel(*placed))
        return
    for got, expected in zip(_results(kernel, placed), _results(default, placed), strict=True):
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        if not np.allclose(got, expected, rtol=0, atol=scale / 100, equal_nan=True):
            raise reference.MismatchError(f"{kernel.plan} disagrees with the default plan")


def _results(kernel: Kernel, inputs: Sequence[Any]) -> list[np.ndarray]:
    results = kernel(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    return [to_numpy(result).astype(np.float64) for result in results]
