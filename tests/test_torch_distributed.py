"""The DTensor rules, on two gloo processes."""

import os

import pytest

torch = pytest.importorskip("torch")

from torch import distributed  # noqa: E402
from torch.distributed.tensor import Partial, Shard, distribute_tensor  # noqa: E402
from torch.distributed.tensor.debug import CommDebugMode  # noqa: E402

import tbekit.torch as tt  # noqa: E402
from harness.torch_calls import (  # noqa: E402
    DIFFERENTIABLE,
    DISCRETE,
    WIDTH,
    assert_same,
    inputs_for,
    sample,
    values,
    with_gradients,
)

RANKS = 2


def gathered(each, mesh, placement):
    def run(x, *parameters):
        spread = [distributed.tensor.DTensor.from_local(t, mesh) for t in (x, *parameters)]
        x = spread[0].redistribute(mesh, [placement])
        return values(each.ours(x, *spread[1:])).full_tensor()

    return run


def check_values_and_gradients(mesh):
    for each in DIFFERENTIABLE + DISCRETE:
        inputs = inputs_for(each, 4, 5, WIDTH)  # the middle axis is shared unevenly
        expected = with_gradients(lambda *x, each=each: values(each.theirs(*x)), *inputs)
        for placement in (Shard(1), Shard(2)):
            result = with_gradients(gathered(each, mesh, placement), *inputs)
            assert_same(result, expected, msg=lambda m, a=each, b=placement: f"{a}, {b}: {m}")


def check_placements(mesh):
    whole = sample(4, 4, WIDTH)
    x = distribute_tensor(whole, mesh, [Shard(1)])
    with CommDebugMode() as communication:
        assert tt.softmax(x, 2).placements == (Shard(1),)
        assert tt.max(x, 2).indices.placements == (Shard(1),)
        # Calls that differ only in their dims, or only in keepdim, must not share a placement.
        assert tt.sum(x, [0]).placements == (Shard(0),)
        assert tt.sum(x, [0], True).placements == (Shard(1),)
        assert tt.sum(x, [2]).placements == (Shard(1),)
        assert tt.sum(x, [1, 2]).placements == (Partial(),)
    assert communication.get_total_counts() == 0
    assert_same(tt.mean(x).full_tensor(), whole.mean())
    assert_same(tt.softmax(tt.sum(x, [1, 2]), 0).full_tensor(), whole.sum([1, 2]).softmax(0))
    uneven = distribute_tensor(whole[:, :1], mesh, [Shard(1)])
    assert_same(tt.mean(uneven).full_tensor(), whole[:, :1].mean())


def worker(rank, store_path):
    torch.set_num_threads(1)
    store = distributed.FileStore(store_path, RANKS)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    mesh = distributed.device_mesh.init_device_mesh("cpu", (RANKS,))
    check_values_and_gradients(mesh)
    check_placements(mesh)
    distributed.destroy_process_group()
    # A gloo thread may still be dropping a tensor, and aborts if Python finalizes meanwhile.
    os._exit(0)


def test_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(worker, (str(tmp_path / "store"),), RANKS)
