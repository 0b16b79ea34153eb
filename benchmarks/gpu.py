"""Times cases on a GPU. The work is done in a process that is replaced if a kernel faults."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.cases import Case
from benchmarks.gpu_host import GpuHost, Precompiler
from benchmarks.results import Row
from benchmarks.worker import Died, Failed, Worker, share_out

HOST_TIME_CASES = 3
# Each precompiling process holds a CUDA context and takes a while to start.
MOST_PRECOMPILERS, CASES_PER_PRECOMPILER = 12, 3


class GpuTimer:
    def __init__(self, names: list[str], kernel_dir: Path, timeout: float) -> None:
        self.kernel_dir, self.timeout = kernel_dir, timeout
        self.cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = self.cache.name
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # its pool outweighs one small kernel
        self.worker = Worker(GpuHost, kernel_dir, timeout=timeout)

    def hardware(self) -> str:
        return self.worker.call("hardware")

    def version(self, name: str) -> str:
        return self.worker.call("version", name)

    def start(self, rows: list[Row], contenders: dict[Case, list[str]]) -> None:
        self._precompile(contenders)
        # Host times come first, since a process launches more slowly once it has been profiled.
        for row in self._host_cases(rows, contenders):
            names = [name for name in contenders[row.case] if name != "floor"]
            try:
                self._prepare(row, names)
                row.host_micros = self.worker.call("host_times")
            except Failed as error:
                print(f"no host times for {row.case.name}: {error}", file=sys.stderr)

    def _host_cases(self, rows: list[Row], contenders: dict[Case, list[str]]) -> list[Row]:
        """The smallest few, and the smallest whose kernel is launched in two steps."""
        rows = sorted(rows, key=lambda row: row.case.input_bytes)
        for row in (row for row in rows if "tbekit" in contenders[row.case]):
            with contextlib.suppress(Failed):  # it will recur, and be reported, when measured
                row.launches = self.worker.call("launches", row.case)
        two_steps = next((row for row in rows if row.launches == 2), None)
        return [row for n, row in enumerate(rows) if n < HOST_TIME_CASES or row is two_steps]

    def _precompile(self, contenders: dict[Case, list[str]]) -> None:
        def compile_case(worker: Worker, case: Case) -> None:
            for name in {"compile", "cupy"}.intersection(contenders[case]):
                with contextlib.suppress(Failed):  # it will recur, and be reported, when measured
                    worker.call("compile", case, name)

        cases = [case for case, names in contenders.items() if "compile" in names]
        cores = len(os.sched_getaffinity(0))
        jobs = min(MOST_PRECOMPILERS, cores, len(cases) // CASES_PER_PRECOMPILER)
        if jobs > 1:
            workers = [
                Worker(Precompiler, self.kernel_dir, timeout=self.timeout) for _ in range(jobs)
            ]
            share_out(workers, cases, compile_case)
        # Launch sizes tuned on a crowded card would handicap torch.compile; it now tunes afresh.
        for choice in Path(self.cache.name).rglob("*.best_config"):
            choice.unlink()

    def _prepare(self, row: Row, contenders: list[str]) -> None:
        self.worker.call("load", row.case)
        for contender in contenders:
            if contender in row.errors:
                continue
            try:
                self.worker.call("prepare", contender)
            except Failed as error:
                row.errors[contender] = str(error)
                if isinstance(error, Died):
                    return self._prepare(row, contenders)
        return None

    def measure(self, row: Row, contenders: list[str]) -> None:
        self._prepare(row, contenders)
        for contender, label, micros in self.worker.call("device_times"):
            if micros:
                row.record(contender, micros, label)
        for contender in set(contenders) - {*row.micros, *row.errors}:
            row.errors[contender] = "the profiler did not see the same kernels in every call"

    def close(self) -> None:
        self.worker.close()
        self.cache.cleanup()
