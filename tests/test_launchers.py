"""What the launchers do when a thread stalls, or when the card refuses a launch."""

import ctypes
import subprocess
import sys
from pathlib import Path

import pytest

from harness.calls import case, label, tensor

ROOT = Path(__file__).parent.parent
# Calls, as seconds: (the pause before, the caller's own work, the wait for the other thread).
QUICK, STALLED, LONG = (0, 1e-4, 0), (0, 1e-4, 0.1), (0, 0.1, 0.1)

# The driver refuses work on the default stream while a blocking stream is being captured.
REFUSED_LAUNCH = """
import ctypes, sys, torch, tbekit

with tbekit.build_config(target="cuda"):
    kernel = tbekit.load(*sys.argv[1:])
x = torch.ones(kernel.inputs[0].shape, device="cuda")
y = kernel(x)
torch.cuda.synchronize()
driver, stream, graph = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
assert driver.cuStreamCreate(ctypes.byref(stream), 0) == 0
assert driver.cuStreamBeginCapture_v2(stream, 0) == 0
try:
    kernel(x, out=y)
except tbekit.TbeError as error:
    print(error)
driver.cuStreamEndCapture(stream, ctypes.byref(graph))
assert (kernel(x + 1) == 2 * x.shape[1]).all(), "the kernel did not recover"
"""


@pytest.mark.parametrize(
    ("calls", "threads"),
    [
        ([STALLED, QUICK, STALLED, QUICK], [2, 2, 2, 2]),
        ([LONG, LONG, LONG], [2, 2, 2]),
        ([STALLED, STALLED, QUICK, (0.9, 0, 0), (0.2, 0, 0), QUICK], [2, 2, 1, 1, 2, 2]),
        ([STALLED, STALLED, (2, 0, 0.1), QUICK], [2, 2, 2, 1]),
    ],
    ids=["stalls apart", "long work", "alone for ten stalls' time", "still busy afterwards"],
)
def test_caller_works_alone_after_two_stalls(tmp_path, calls, threads):
    source, library = ROOT / "tests/harness/fake_clock.c", tmp_path / "launcher.so"
    flags = ["-shared", "-fPIC", "-fopenmp", "-I", ROOT / "tbekit/build"]
    subprocess.run(["cc", *flags, source, "-o", library, "-lm"], check=True)
    threads_in_call = ctypes.CDLL(library).threads_in_call
    assert [threads_in_call(*map(ctypes.c_double, call)) for call in calls] == threads


@pytest.mark.only("cuda")
@pytest.mark.parametrize("shape", [(512, 128), (1, 2**22)], ids=label)  # the second needs scratch
def test_failed_launch_is_raised(target, shape):
    kernel = target.kernel(case("reduce_sum_d", tensor(shape), 1))
    line = [sys.executable, "-c", REFUSED_LAUNCH, kernel.name, target.folder]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert kernel.name in done.stdout and "CUDA error" in done.stdout
