"""CUDA streams and graphs, with a whole-tensor sum, which needs scratch memory."""

import numpy as np
import pytest

from harness.calls import call, tensor
from harness.producers import exchange_api

pytestmark = pytest.mark.only("cuda")
SIZE = 2**22
SLEEP_CYCLES = 200_000_000


@pytest.fixture
def total(target):
    kernel = target.kernel(call("reduce_sum_d", tensor((SIZE,), "float32"), {}, [0]))
    kernel(target.place(np.zeros(SIZE, np.float32))).item()
    return kernel


@pytest.fixture
def torch(total):
    return pytest.importorskip("torch")


def test_call_joins_the_current_stream_without_waiting(total, torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(SIZE, device="cuda")
        y = total(x)
        torch.cuda._sleep(SLEEP_CYCLES)
        total(x.fill_(1), out=y)
        assert not torch.cuda.current_stream().query()
        assert y.item() == SIZE


def test_graph_replays_on_new_data(total, torch):
    x, graph = torch.zeros(SIZE, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = total(x)
    for value in (1, 2, 3):
        x.fill_(value)
        graph.replay()
        assert y.item() == value * SIZE


def test_two_streams_share_no_scratch(total, torch):
    streams = {value: torch.cuda.Stream() for value in (1, 2)}
    inputs, results = {}, []
    for value, stream in streams.items():
        with torch.cuda.stream(stream):
            inputs[value] = torch.full((SIZE,), float(value), device="cuda")
            torch.cuda._sleep(SLEEP_CYCLES)
    for value in (1, 2) * 100:
        with torch.cuda.stream(streams[value]):
            results.append(total(inputs[value]))
    torch.cuda.synchronize()
    assert torch.stack(results).tolist() == [SIZE, 2 * SIZE] * 100


class Producer:
    """Another library, which works on a stream of its own."""

    def __init__(self, torch, tensor, stream):
        self.torch, self.tensor, self.stream = torch, tensor, stream
        self.__dlpack_device__ = tensor.__dlpack_device__

    def __dlpack__(self, **options):
        with self.torch.cuda.stream(self.stream):
            return self.tensor.__dlpack__(**options)


def telling(torch, tensor, stream):
    producer = Producer(torch, tensor, stream)
    producer.__dlpack_c_exchange_api__ = exchange_api(tensor, stream.cuda_stream)
    return producer


@pytest.mark.parametrize("streams", ["one", "two", "only the result's is told"])
def test_a_producer_with_its_own_stream_is_ordered(total, torch, streams):
    first = torch.cuda.Stream()
    second = first if streams == "one" else torch.cuda.Stream()
    x, y = torch.zeros(SIZE, device="cuda"), total(torch.zeros(SIZE, device="cuda"))
    source = (telling if streams in ("one", "two") else Producer)(torch, x, first)
    torch.cuda.synchronize()
    with torch.cuda.stream(first):
        torch.cuda._sleep(SLEEP_CYCLES)
        x.fill_(1)
    total(source, out=telling(torch, y, second))
    assert streams == "two" or not first.query()
    with torch.cuda.stream(second):
        assert y.item() == SIZE
