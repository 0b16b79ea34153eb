"""Kernels for other cards use only what those have, and run only where they can."""

import shlex
import shutil
from dataclasses import replace

import pytest

import tbekit
from harness.calls import case, each_call, tensor
from harness.processes import ROOT
from tbekit import TbeError
from tbekit.runtime import cuda_driver, hardware, store

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
KIB = 1024


@needs_nvcc
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_100"])
@each_call(
    [
        case("softmax_v2", tensor((8, 151936), "bfloat16"), 1),
        case("log_softmax_v2", tensor((1 << 20, 10), "float16"), 1),
        case("reduce_max_d", tensor((1 << 24,)), 0),
        case("reduce_min_d", tensor((1 << 22, 3), "uint8"), 0),
        case("arg_max_d", tensor((32, 128257)), 1),
    ]
)
def test_compiles(arch, call, tmp_path):
    with tbekit.build_config(arch=arch, kernel_dir=tmp_path):
        kernel = call.entry_point(*call.args, **call.kwargs)
    assert kernel.arch == arch
    assert b"\x7fELF" in kernel.variant.binary[4:]  # the card's machine code, inside the library
    if arch != "sm_100":
        assert kernel.plan.cluster == 1
        assert "wait_for_last_kernel();" not in kernel.source


@pytest.mark.parametrize(
    ("built", "here", "runs"),
    [
        (80, 86, True),
        (86, 80, False),
        (80, 87, False),
        (87, 89, False),
        (87, 87, True),
        (89, 90, False),
    ],
)
def test_which_machine_code_runs(built, here, runs, monkeypatch):
    monkeypatch.setattr(cuda_driver, "current_card", lambda: cuda_driver.Card(here, 99 * KIB))
    assert (hardware.obstacle(f"sm_{built}", {}) is None) == runs


@needs_nvcc
def test_load_knows_the_shared_memory_that_a_kernel_needs(tmp_path, monkeypatch):
    call = case("log_softmax_v2", tensor((4096, 256), "float16"), 0)
    with tbekit.build_config(arch="sm_80", kernel_dir=tmp_path):
        kernel = call.entry_point(*call.args, **call.kwargs)
    needed = kernel.plan.shared_bytes
    assert 0 < needed <= 99 * KIB  # which sm_86 has
    monkeypatch.setattr(cuda_driver, "current_card", lambda: cuda_driver.Card(86, needed))
    assert store.load(kernel.name, tmp_path).arch == "sm_80"
    monkeypatch.setattr(cuda_driver, "current_card", lambda: cuda_driver.Card(86, needed - 1))
    with pytest.raises(TbeError, match=f"needs {needed} bytes of shared memory"):
        store.load(kernel.name, tmp_path)


@pytest.fixture
def lesser(target, monkeypatch):
    """The GPU, as a card that has neither memory pools nor clusters of 16."""
    monkeypatch.setenv("CC", shlex.join(["cc", "-include", f"{ROOT}/tests/harness/lesser_card.h"]))
    return replace(target, folder=target.folder / "lesser")


@pytest.mark.only("cuda")
@each_call(
    [
        case("softmax_v2", tensor((8, 151936)), 1),
        case("log_softmax_v2", tensor((3, 262144), "bfloat16"), 1),
        case("softmax_v2", tensor((2, 1 << 21)), 1),
        case("reduce_sum_d", tensor((4, 300000)), 1),
        case("reduce_sum_d", tensor((1 << 23,)), 0),
        case("arg_max_d", tensor((2, 128256)), 1),
    ]
)
def test_lesser_card(lesser, call):
    lesser.check(call)


@pytest.mark.only("cuda")
@pytest.mark.parametrize("op", ["softmax_v2", "reduce_sum_d"])
def test_lesser_card_at_any_size(lesser, op):
    kernel = lesser.kernel(case(op, tensor((-1, -1)), 1))
    lesser.check_at(kernel, [(8, 151936), (5, 70000), (1, 1 << 21), (2, 250000), (1, 1 << 23)])


@pytest.mark.only("cuda")
def test_scratch_without_pools_on_two_streams_and_in_a_graph(lesser):
    kernel = lesser.kernel(case("reduce_sum_d", tensor((1 << 23,)), 0))
    import torch

    assert kernel.plan.steps > 1
    inputs = [torch.full((1 << 23,), float(n), device="cuda") for n in range(3)]
    graph, streams, totals = torch.cuda.CUDAGraph(), [torch.cuda.Stream() for _ in range(2)], []
    with torch.cuda.graph(graph):
        captured = kernel(inputs[2])
    torch.cuda.synchronize()
    for turn in range(200):
        graph.replay()
        with torch.cuda.stream(streams[turn % 2]):
            totals.append(kernel(inputs[turn % 2]))
    torch.cuda.synchronize()
    assert [total.item() for total in (*totals, captured)] == [0, 1 << 23] * 100 + [2 << 23]
