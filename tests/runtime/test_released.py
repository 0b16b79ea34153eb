"""What a release has stored loads, runs and passes `tbekit check`, also on the oldest tvm-ffi.

Each archive in tests/released holds a manifest, and the folder that its release built from it.
"""

import json
import os
import tarfile

import numpy as np
import pytest

import tbekit
from harness.processes import ROOT, WITHOUT_TORCH, python
from tbekit import functional as F
from tbekit import reference
from tbekit.runtime import hardware, store

COMMAND = "from tbekit.cli import main; main()"
WITHOUT_TVM = "import sys; sys.modules['tvm'] = None\n"
# A folder with a subfolder for each version of tvm-ffi to try. `.ci/run` makes one.
OLDER_FFI = os.environ.get("TBEKIT_TEST_OLDER_FFI")
needs_older_ffi = pytest.mark.skipif(not OLDER_FFI, reason="TBEKIT_TEST_OLDER_FFI is not set")


@pytest.fixture(params=sorted(ROOT.glob("tests/released/*.tar.xz")), ids=lambda path: path.name)
def release(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def statuses(folder, *command, start=WITHOUT_TORCH + WITHOUT_TVM, **variables):
    rows = json.loads(python(start + COMMAND, *command, "--json", cwd=folder, **variables))
    return {(row["name"], row["status"]) for row in rows if row["status"] != "skipped"}


def all_passed(folder):
    return {(name, "passed") for name in store.names(folder / "kernel_meta") if name != "own_graph"}


def test_kernels_pass_check(target, release):
    if obstacle := hardware.obstacle("sm_90", {}) if target.name == "cuda" else None:
        pytest.skip(obstacle)
    passed = statuses(release, "check", "--target", target.name, start=WITHOUT_TVM)
    assert passed | {("untuned", "passed")} == all_passed(release) and len(passed) > 10
    with tbekit.build_config(target.name):
        kernel = tbekit.load("own_graph", release / "kernel_meta")
    x = np.full((6, 50), 2, np.float32)
    assert target.run(kernel, x, x)[0].tolist() == [200] * 6


def test_extreme_inputs_would_find_the_first_release_out(release):
    kernel = tbekit.load("norm", release / "kernel_meta")
    with pytest.raises(reference.MismatchError):
        reference.check(kernel, *reference.sample_inputs(kernel, extreme=True))


@pytest.mark.skipif("x86-64-v2" not in hardware.processor_archs(), reason="needs x86-64")
def test_waiting_candidates_are_tuned(release):
    assert statuses(release, "tune", "untuned") == {("untuned", "tuned")}
    assert statuses(release, "check", "untuned") == {("untuned", "passed")}


def test_manifest_builds_over_the_folder(release):
    command = "build", "manifest.json", "--target", "llvm", "-j1"
    assert {status for _, status in statuses(release, *command, start="")} <= {"built", "unchanged"}
    assert statuses(release, "check", "--target", "llvm") == all_passed(release)


@needs_older_ffi
def test_stored_kernels_and_a_warm_cache_run_on_tvm_ffi_0_1_11(release):
    folder = f"{OLDER_FFI}/0.1.11"
    with tbekit.build_config(kernel_dir=release / "kernel_meta"):
        tbekit.ops.softmax_v2({"shape": (640, 1000), "dtype": "float32"}, {}, kernel_name="new")
    assert statuses(release, "check", "--target", "llvm", PYTHONPATH=folder) == all_passed(release)
    F.sum(np.ones((2, 3), np.float32), axis=1)
    program = """
import importlib.util, numpy, tbekit, tvm_ffi
from tbekit import functional as F
x = numpy.ones((2, 3), "f")
assert tvm_ffi.__version__ == "0.1.11" and F.sum(x, axis=1).tolist() == [3, 3]
if importlib.util.find_spec("torch"):
    import torch, tbekit.torch
    t = torch.ones(2, 3)
    assert tbekit.torch.sum(t, 1).tolist() == F.sum(t, axis=1).tolist() == [3, 3]
try:
    F.vector_norm(x, ord=1.2345)
except tbekit.TbeError as error:
    print(error)
"""
    assert "0.1.11 is installed, which can only run them" in python(program, PYTHONPATH=folder)


@needs_older_ffi
def test_oldest_tvm_ffi_of_the_compiler_builds(release):
    variables = {"PYTHONPATH": f"{OLDER_FFI}/0.1.14.post0"}
    built = statuses(release, "build", "manifest.json", "--target", "llvm", start="", **variables)
    assert {status for _, status in built} == {"built"}
    assert statuses(release, "check", "--target", "llvm", **variables) == all_passed(release)
