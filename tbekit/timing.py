"""Times warm calls of kernels, for `tbekit bench` and for the tuner."""

import importlib.util
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tbekit.errors import TbeError
from tbekit.reference.transfer import to_cuda
from tbekit.runtime.kernel import Kernel

Timer = Callable[[], float]
_ROUNDS = 7
_GPU_CACHE_BYTES = 128 << 20


def seconds_per_call(
    kernels: Sequence[Kernel], inputs: Sequence[np.ndarray], round_seconds: float, **keywords: Any
) -> list[float]:
    """The median of a few rounds, in which kernels for the same computation take turns."""
    if kernels[0].target == "cuda":
        timers = _gpu_timers(kernels, inputs, keywords)
    else:
        timers = [_cpu_timer(kernel, inputs, keywords, round_seconds) for kernel in kernels]
    rounds = [[timer() for timer in timers] for _ in range(_ROUNDS)]
    return [float(seconds) for seconds in np.median(rounds, axis=0)]


def _cpu_timer(
    kernel: Kernel, inputs: Sequence[Any], keywords: dict[str, Any], round_seconds: float
) -> Timer:
    call = partial(kernel, *inputs, out=kernel(*inputs, **keywords), **keywords)

    def timer() -> float:
        # The batches double, so that reading the clock does not count.
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < round_seconds or not calls:
            for _ in range(calls + 1):
                call()
            calls += calls + 1
        return elapsed / calls

    return timer


def _gpu_timers(
    kernels: Sequence[Kernel], inputs: Sequence[np.ndarray], keywords: dict[str, Any]
) -> list[Timer]:
    """Each replays a graph of calls, so that the host does not count, on inputs out of cache."""
    if not importlib.util.find_spec("torch"):
        raise TbeError("timing a cuda kernel needs PyTorch; install it")
    import torch

    placed = [to_cuda(array) for array in inputs]
    copies = min(64, 1 + _GPU_CACHE_BYTES // max(sum(array.nbytes for array in inputs), 1))
    rotation = [[tensor.clone() for tensor in placed] for _ in range(copies)]
    out = kernels[0](*placed, **keywords)

    def replay(graph: Any, *_alive: Any) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000 / copies

    timers: list[Timer] = []
    for kernel in kernels:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for tensors in rotation:
                kernel(*tensors, out=out, **keywords)
        timers.append(partial(replay, graph, rotation, out))
    return timers
