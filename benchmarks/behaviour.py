"""How CPU kernels share a process with PyTorch, what they cost when idle, and how they scale."""

import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tbekit
from benchmarks import cases, cpu, data, kernels, run
from benchmarks.libraries.pytorch import formulas, torch_to_numpy
from benchmarks.report import as_text
from benchmarks.results import Run
from benchmarks.tables import number

ALTERNATED = ("logit-max", "embedding-norm", "attention")
SCALED = ("xyz-rows", "xyz-columns", "bias-grad", "whole", "avg-pool", "attention", "vocab")
SCALE = 10
TIMED_SECONDS, IDLE_SECONDS = 0.2, 1.0


def _in_turn(calls: Sequence[Callable[[], Any]]) -> list[float]:
    """Each call's median µs, when the calls take turns."""
    cpu.settle()
    samples: list[list[float]] = [[] for _ in calls]
    end = time.perf_counter() + TIMED_SECONDS
    while time.perf_counter() < end:
        for call, taken in zip(calls, samples, strict=True):
            start = time.perf_counter()
            call()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) * 1e6 for taken in samples]


def _idle_millis(call: Callable[[], Any]) -> float:
    """Processor time spent in the pause after a call."""
    cpu.settle()
    call()
    before = time.process_time()
    time.sleep(IDLE_SECONDS)
    return (time.process_time() - before) * 1e3


def alternation_and_idling() -> str:
    table = [["case", "library", "µs alone", "µs alternating", "ratio", "CPU ms in an idle second"]]
    for case in (case for case in cases.workloads("llvm") if case.name in ALTERNATED):
        with tempfile.TemporaryDirectory() as folder, tbekit.build_config(kernel_dir=folder):
            kernel = kernels.build_kernel(case)
        # One array for both, so that taking turns does not change what the caches hold.
        array = cpu.aligned_copy(torch_to_numpy(data.make_input(case, "cpu")))
        ours = partial(kernel, array)
        theirs = partial(formulas(case.op, case.axes, None)["plain"], torch.from_numpy(array))
        rounds = [
            (*_in_turn([ours]), *_in_turn([theirs]), *_in_turn([ours, theirs]))
            for _ in range(cpu.ROUNDS)
        ]
        best = [min(times) for times in zip(*rounds, strict=True)]
        for place, (name, call) in enumerate((("tbekit", ours), ("PyTorch", theirs))):
            alone, mixed = best[place], best[place + 2]
            figures = alone, mixed, mixed / alone, _idle_millis(call)
            table.append([case.name, name, *map(number, figures)])
    return as_text(table)


def scaling() -> str:
    """Growth is shown beside the floor's, since a larger tensor also leaves the caches."""
    usual = [case for case in cases.workloads("llvm") if case.name in SCALED]
    both = [*usual, *(replace(cases.scaled(c, SCALE), name=f"{c.name}-large") for c in usual)]
    result = Run("llvm", "scaling", "python -m benchmarks scaling")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        kernels.build_all(both, "llvm", None, folder, jobs=2)
        run.measure(result, both, ["tbekit", "floor"], folder, 90, folder / "scaling.results")
    table = [["case", "µs", f"µs at {SCALE}x", "growth", "floor's growth"]]
    for small, large in zip(result.rows[: len(usual)], result.rows[len(usual) :], strict=True):
        pairs = [(small.time(name), large.time(name)) for name in ("tbekit", "floor")]
        growths = [after / before if before and after else None for before, after in pairs]
        table.append([small.case.name, *map(number, (*pairs[0], *growths))])
    return as_text(table)
