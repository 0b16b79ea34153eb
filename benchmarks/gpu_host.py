"""The process that holds the GPU: it makes inputs, checks results and times every library."""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks import data, device_time, kernels, libraries
from benchmarks.cases import Case
from benchmarks.libraries import Library
from benchmarks.worker import Died, describe
from tbekit.descriptors.layouts import Layout

DEVICE = "cuda"
ROTATION_BYTES = 200_000_000
ROUNDS = 3
# A burst has as many calls as fit in BURST_SECONDS, within these limits.
FEWEST_CALLS, MOST_CALLS, BURST_SECONDS = 3, 21, 0.01
HOST_BATCHES, HOST_CALLS = 9, 100


@dataclass
class Entry:
    """One right way for one contender to compute the loaded case."""

    contender: str
    label: str
    library: Library
    call: Callable[..., Any]
    inputs: list[Any]
    calls: int = 1

    def launch(self) -> None:
        for number in range(self.calls):
            result = self.call(self.inputs[number % len(self.inputs)])
        self.library.wait(result)


def _synchronize() -> None:
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:  # a faulting kernel spoils the context for every library
        raise Died(describe(error)) from None


class GpuHost:
    def __init__(self, kernel_dir: Path) -> None:
        self.kernel_dir = kernel_dir
        self.library = functools.cache(
            lambda name: libraries.open_library(name, "cuda", kernel_dir)
        )
        self.ballast = torch.ones(ROTATION_BYTES // 4, device=DEVICE)
        self.entries: list[Entry] = []
        self.copies: dict[Layout, list[torch.Tensor]] = {}

    def hardware(self) -> str:
        return f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"

    def version(self, name: str) -> str:
        return self.library(name).version

    def launches(self, case: Case) -> int:
        return kernels.load_kernel(case, "", "cuda", self.kernel_dir).plan["steps"]

    def load(self, case: Case) -> None:
        self.entries, self.copies = [], {}
        _synchronize()
        torch.cuda.empty_cache()  # JAX and CuPy cannot use what PyTorch holds
        self.case = case
        self.answer = data.Answer(case, data.make_input(case, DEVICE))

    def _rotation(self, layout: Layout) -> list[torch.Tensor]:
        """Copies that fill 200 MB, or one for each call of a burst if that is fewer."""
        if layout not in self.copies:
            x = data.pack(self.answer.x, layout)
            count = min(max(-(-ROTATION_BYTES // x.nbytes), 2), MOST_CALLS)
            self.copies[layout] = [x.clone() for _ in range(count)]
            _synchronize()
        return self.copies[layout]

    def prepare(self, contender: str) -> None:
        name, _, tag = contender.partition(":")
        library = self.library(name)
        try:
            calls = library.calls(self.case, tag)
            copies = self._rotation(libraries.input_layout(contender, self.case))
            inputs = [library.from_torch(x) for x in copies]
            entries = {k: Entry(contender, k, library, call, inputs) for k, call in calls.items()}
            faults = libraries.try_each(entries, self._check)
        finally:
            _synchronize()
        self.entries += [entries[label] for label in libraries.faultless(faults)]

    def _check(self, entry: Entry) -> str | None:
        """The entry's fault, if any. Also sizes its bursts."""
        x = entry.inputs[0]
        result = entry.call(x)
        if entry.contender.partition(":")[0] == "tbekit":
            # Recycled memory may hold another kernel's right answer.
            for y in libraries.as_sequence(result):
                y.view(-1).view(torch.uint8).fill_(0x7F)
            entry.call(x, out=result)
        entry.library.wait(result)
        torch.cuda.synchronize()
        outputs = [entry.library.to_torch(y) for y in libraries.as_sequence(result)]
        fault = libraries.fault(entry.contender, self.answer, outputs)
        for _ in range(2):  # the first may allocate
            start = time.perf_counter()
            entry.launch()
            torch.cuda.synchronize()
        fitting = int(BURST_SECONDS / (time.perf_counter() - start))
        entry.calls = min(max(fitting, FEWEST_CALLS), MOST_CALLS)
        return fault

    def device_times(self) -> list[tuple[str, str, float | None]]:
        # Calls that take milliseconds are steady, and costly to repeat.
        quick = [entry for entry in self.entries if entry.calls > FEWEST_CALLS]
        order = self.entries + quick * (ROUNDS - 1)
        bursts = [device_time.Burst(entry.launch, entry.calls) for entry in order]
        # Reading the ballast pushes the inputs out of L2, and leaves nothing to write back.
        times = device_time.micros_per_call(bursts, self.ballast.sum) if bursts else []
        return [(e.contender, e.label, micros) for e, micros in zip(order, times, strict=True)]

    def host_times(self) -> dict[str, float]:
        times: dict[str, float] = {}
        for entry in self.entries:
            call, x, name = entry.call, entry.inputs[0], entry.contender
            micros = _host_micros(call, x, None)
            times[name] = min(micros, times.get(name, micros))
            if name == "tbekit":
                times["tbekit with out="] = _host_micros(call, x, call(x))
        return times


def _host_micros(call: Callable[..., Any], x: Any, out: Any) -> float:
    """Time to queue a call, in batches too short to fill the launch queue."""
    samples = []
    for _ in range(HOST_BATCHES):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(HOST_CALLS):
            call(x) if out is None else call(x, out=out)
        samples.append((time.perf_counter() - start) / HOST_CALLS)
    return statistics.median(samples) * 1e6


class Precompiler:
    """Fills the disk caches of the libraries that are slow to compile."""

    def __init__(self, kernel_dir: Path) -> None:
        self.kernel_dir = kernel_dir

    def compile(self, case: Case, name: str) -> None:
        torch.cuda.empty_cache()
        library = libraries.open_library(name, "cuda", self.kernel_dir)
        x = data.pack(data.make_input(case, DEVICE), case.peer_layout).clone()
        libraries.try_each(library.calls(case, ""), lambda call: call(library.from_torch(x)))
        _synchronize()
