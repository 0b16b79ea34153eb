"""The floor: one read of the input and one write of a fresh output, and nothing else."""

import importlib.machinery
import importlib.util
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import Case
from benchmarks.libraries import Calls, Library
from tbekit.runtime.frameworks.numpy_results import REUSE_FROM_BYTES, allocator

# Above this many bytes, one thread is never the faster.
ONE_THREAD_BYTES = 2**20
# (loads in flight per thread, threads per block, blocks per multiprocessor or 0 for no limit)
LAUNCHES = (
    (1, 128, 0),
    (1, 256, 0),
    (2, 256, 0),
    (4, 256, 0),
    (8, 256, 0),
    (4, 512, 2),
    (4, 256, 4),
)


class Floor(Library):
    def __init__(self, target: str, kernel_dir: Path) -> None:
        super().__init__(target, kernel_dir)
        self.module = _compile_cuda() if target == "cuda" else _compile_c()

    def calls(self, case: Case, tag: str) -> Calls:
        if self.target == "cuda":
            calls = {f"launch {launch}": self._launch(case, *launch) for launch in LAUNCHES}
            if case.input_bytes == case.output_bytes:
                calls["memcpy"] = lambda x: x.clone()
            return calls
        return {
            f"threads={threads} streams={streams}": self._loop(case.output_bytes, threads, streams)
            for threads in ((True, False) if case.input_bytes < ONE_THREAD_BYTES else (True,))
            for streams in (True, False)
        }

    def from_numpy(self, array: np.ndarray) -> Any:
        return array.reshape(-1).view(np.uint8)

    def to_numpy(self, result: Any) -> np.ndarray:
        return result[:1]  # nothing checks it

    def _loop(self, size: int, threads: bool, streams: bool) -> Callable[[Any], Any]:
        move, byte = self.module.move, np.dtype(np.uint8)
        # tbekit takes no page faults on a very large result, so the floor must not either.
        empty: Any = allocator(size) if size >= REUSE_FROM_BYTES else np.empty
        return lambda x: move(x, empty(size, byte), threads, streams)

    def _launch(self, case: Case, depth: int, threads: int, resident: int) -> Callable[[Any], Any]:
        import torch

        kernel = self.module.get_function(f"move{depth}")
        reads, writes = case.input_bytes // 16, -(-case.output_bytes // 16)
        blocks = -(-max(reads, writes) // (depth * threads))
        if resident:
            processors = torch.cuda.get_device_properties(0).multi_processor_count
            blocks = min(blocks, resident * processors)

        def call(x: Any) -> Any:
            y = torch.empty(writes * 16, dtype=torch.uint8, device=x.device)
            pointers = np.uint64(x.data_ptr()), np.uint64(y.data_ptr())
            kernel((blocks,), (threads,), (*pointers, np.int64(reads), np.int64(writes)))
            return y

        return call


def _compile_c() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        binary, source = f"{folder}/floor.so", Path(__file__).with_suffix(".c")
        flags = ["-O2", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        include = sysconfig.get_path("include")
        subprocess.run(["cc", *flags, "-I", include, source, "-o", binary], check=True)
        loader = importlib.machinery.ExtensionFileLoader("floor", binary)
        spec = importlib.machinery.ModuleSpec("floor", loader, origin=binary)
        return importlib.util.module_from_spec(spec)


def _compile_cuda() -> Any:
    import cupy

    return cupy.RawModule(code=Path(__file__).with_suffix(".cu").read_text())
