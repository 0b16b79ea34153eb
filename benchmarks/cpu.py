"""Times cases on the CPU, with one process per library and one process awake at a time."""

import contextlib
import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import libraries
from benchmarks.cases import Case
from benchmarks.results import Row
from benchmarks.worker import Failed, Worker

ROUNDS = 3
WARM_SECONDS, TIMED_SECONDS = 0.01, 0.03
LEAST_SAMPLES = 5
# Shorter calls are timed in batches, so that reading the clock does not count.
SAMPLE_SECONDS = 20e-6
# Calls longer than this are sampled once, and only again if they could still be the best.
SLOW_SECONDS = 0.05


def median_micros(function: Callable[[Any], Any], x: Any) -> float:
    clock = time.perf_counter
    start, warm_calls = clock(), 0
    while clock() - start < WARM_SECONDS:
        function(x)
        warm_calls += 1
    estimate = (clock() - start) / warm_calls
    batch = range(max(1, int(SAMPLE_SECONDS / estimate)))
    least = 1 if estimate > SLOW_SECONDS else LEAST_SAMPLES
    samples: list[float] = []
    end = clock() + TIMED_SECONDS
    while len(samples) < least or clock() < end:
        start = clock()
        for _ in batch:
            function(x)
        samples.append((clock() - start) / len(batch))
    return statistics.median(samples) * 1e6


def settle() -> None:
    """Wait for this process's thread pools to stop spinning, for half a second at most."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.0005:
            return


def aligned_copy(array: np.ndarray) -> np.ndarray:
    """Every library reads the same kind of memory: NumPy's, starting on a cache line."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class _Host:
    """One library, inside its process."""

    def __init__(self, name: str, kernel_dir: Path) -> None:
        self.library = libraries.open_library(name, "llvm", kernel_dir)
        self.ready: dict[str, tuple[Any, dict[str, Callable[[Any], Any]]]] = {}

    def version(self) -> str:
        return self.library.version

    def prepare(self, case: Case, contender: str, array: np.ndarray) -> dict[str, Any]:
        """The outputs of each call that works."""
        calls = self.library.calls(case, contender.partition(":")[2])
        # A library's kernels share one input, since its place in memory changes the time.
        earlier = [x for x, _ in self.ready.values()]
        x = earlier[0] if earlier else self.library.from_numpy(aligned_copy(array))
        self.ready[contender] = x, calls
        outputs = libraries.try_each(calls, lambda call: self._outputs(call(x)))
        settle()
        return outputs

    def _outputs(self, result: Any) -> list[np.ndarray]:
        return [self.library.to_numpy(y) for y in libraries.as_sequence(result)]

    def time(self, contender: str, label: str) -> float:
        x, calls = self.ready[contender]
        micros = median_micros(calls[label], x)
        settle()
        return micros

    def forget(self) -> None:
        self.ready.clear()


class CpuTimer:
    def __init__(self, names: list[str], kernel_dir: Path, timeout: float) -> None:
        self.workers = {name: Worker(_Host, name, kernel_dir, timeout=timeout) for name in names}

    def start(self, rows: list[Row], contenders: dict[Case, list[str]]) -> None:
        """Nothing comes before the cases on a CPU."""

    def hardware(self) -> str:
        info = Path("/proc/cpuinfo").read_text()
        fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", info, re.MULTILINE))
        details = [f"{key} {fields[key]}" for key in ("cpu family", "model") if key in fields]
        details += [
            name for flag, name in (("avx2", "AVX2"), ("avx512f", "AVX-512")) if flag in info
        ]
        processor = fields.get("model name", os.uname().machine)
        return f"{len(os.sched_getaffinity(0))} cores of {processor} ({', '.join(details)})"

    def version(self, name: str) -> str:
        return self.workers[name].call("version")

    def measure(self, row: Row, contenders: list[str]) -> None:
        standing = self._right_calls(row, contenders)
        for _ in range(ROUNDS):
            for contender, labels in list(standing.items()):
                try:
                    for label in labels:
                        micros = self._worker(contender).call("time", contender, label)
                        row.record(contender, micros, label)
                    standing[contender] = [row.notes[contender]]
                except Failed as error:
                    row.errors[contender] = str(error)
                    row.micros.pop(contender, None)
                    del standing[contender]
            hopeless = max(SLOW_SECONDS * 1e6, 4 * (row.time("best") or np.inf))
            standing = {
                name: kept for name, kept in standing.items() if row.micros[name] < hopeless
            }
        for contender in contenders:
            with contextlib.suppress(Failed):  # a library that is broken holds nothing
                self._worker(contender).call("forget")

    def _right_calls(self, row: Row, contenders: list[str]) -> dict[str, list[str]]:
        # Imported here to keep PyTorch out of the other libraries' processes.
        from benchmarks import data
        from benchmarks.libraries.pytorch import numpy_to_torch, torch_to_numpy

        case = row.case
        x = data.make_input(case, "cpu")
        answer = data.Answer(case, x)
        arrays = {
            layout: torch_to_numpy(data.pack(x, layout))
            for layout in {case.layout, case.peer_layout}
        }
        right = {}
        for contender in contenders:
            array = arrays[libraries.input_layout(contender, case)]
            try:
                outputs = self._worker(contender).call("prepare", case, contender, array)
                tensors = {label: [numpy_to_torch(y) for y in ys] for label, ys in outputs.items()}
                faults = {
                    label: libraries.fault(contender, answer, ys) for label, ys in tensors.items()
                }
                right[contender] = libraries.faultless(faults)
            except Failed as error:
                row.errors[contender] = str(error)
        settle()
        return right

    def _worker(self, contender: str) -> Worker:
        return self.workers[contender.partition(":")[0]]

    def close(self) -> None:
        for worker in self.workers.values():
            worker.close()
