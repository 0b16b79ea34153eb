"""The user's limits on threads, under each OpenMP that a machine may have."""

import os
from pathlib import Path

import pytest

import tbekit
from harness.processes import WITHOUT_TORCH, python, shared_library
from tbekit.runtime import cgroups

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
LLVM_OPENMP = sorted(Path("/usr/lib").glob("llvm-*/lib/libomp.so.5"))
CALL = """
import ctypes, os, sys, threading, time, numpy as np, tbekit
kernel, x = tbekit.load("k", sys.argv[1]), np.ones((1024, 1024), "f")
def threads_started():
    before = set(os.listdir("/proc/self/task"))
    assert (kernel(x) == 1024).all()
    return len(set(os.listdir("/proc/self/task")) - before)
def in_new_thread(work):
    thread = threading.Thread(target=work)
    thread.start(), thread.join()
    time.sleep(0.5)  # a thread that is still ending can hide another from the listing
def works_after_fork():
    if not (child := os.fork()):
        os._exit(int(not (kernel(x) == 1024).all()))
    return os.waitpid(child, 0)[1] == 0
"""
# The calls of OpenMP 4.5, on one thread.
OLD_OPENMP = """
void GOMP_parallel(void (*work)(void *), void *data) { work(data); }
int omp_get_max_threads() { return 2; }
int omp_get_num_threads() { return 1; }
int omp_get_thread_num() { return 0; }
double omp_get_wtime() { return 0; }
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with tbekit.build_config(kernel_dir=tmp_path_factory.mktemp("threaded")) as config:
        tbekit.ops.reduce_sum_d(
            {"shape": (1024, 1024), "dtype": "float32"}, {}, [1], kernel_name="k"
        )
    return config.kernel_dir


def test_openmp_older_than_5(folder, tmp_path):
    (tmp_path / "versions").write_text("GOMP_4.0 { GOMP_*; }; OMP_1.0 { omp_*; };")
    shared_library(
        tmp_path / "libgomp.so.1", OLD_OPENMP, f"-Wl,--version-script={tmp_path}/versions"
    )
    program = f"{WITHOUT_TORCH}{CALL}print(threads_started(), works_after_fork())"
    assert python(program, folder, LD_LIBRARY_PATH=tmp_path) == "0 True"


@pytest.mark.skipif(not LLVM_OPENMP, reason="needs LLVM's libomp")
def test_llvm_openmp_under_the_gnu_name(folder, tmp_path):
    (tmp_path / "libgomp.so.1").symlink_to(LLVM_OPENMP[0])
    program = f"""{WITHOUT_TORCH}{CALL}
ctypes.CDLL("libgomp.so.1").omp_set_num_threads(3)
print(threads_started(), works_after_fork(), tbekit.get_num_threads(), (kernel(x) == 1024).all())
"""
    assert python(program, folder, LD_LIBRARY_PATH=tmp_path, OMP_NUM_THREADS=2) == "2 True 3 True"


def test_limit_of_pytorch_holds_in_a_new_thread(folder):
    pytest.importorskip("torch")
    program = f"""{CALL}
import torch
for count in (1, 2):
    torch.set_num_threads(count)
    in_new_thread(lambda: print(threads_started()))
    in_new_thread(lambda: print(tbekit.get_num_threads()))
"""
    assert python(program, folder).split() == ["0", "1", "1", "2"]


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/a/b", {"a/b/cpu.max": "450000 100000", "a/cpu.max": "50000 100000"}, [5, 1]),
        ("0::/hidden", {"cpu.max": "200000 100000"}, [2]),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/a",
            {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"},
            [3],
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, []),
    ],
)
def test_quotas_are_read(membership, files, quotas, tmp_path, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    assert list(cgroups.cpu_quotas()) == quotas


@pytest.mark.parametrize(("asked", "printed"), [("", "0 1"), ("2", "1 2")])
def test_quota_holds_unless_threads_are_asked_for(asked, printed, folder):
    quota = "import tbekit; tbekit.runtime.threads.cpu_quotas = lambda: [1]"
    program = f"{WITHOUT_TORCH}{quota}{CALL}print(threads_started(), tbekit.get_num_threads())"
    assert python(program, folder, OMP_NUM_THREADS=asked) == printed
