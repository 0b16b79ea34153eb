"""A kernel as a Python object, among other libraries' state."""

import copy
import pickle

import numpy as np
import pytest

import tbekit
from tbekit import TbeError
from tbekit.runtime import store

X = {"shape": (64, 4096), "dtype": "float32"}


@pytest.fixture
def kernel(ops, tmp_path):
    with tbekit.build_config(kernel_dir=tmp_path):
        return ops.reduce_sum_d(X, {}, 1, kernel_name="rows")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda k: pickle.loads(pickle.dumps(k))])
def test_a_copy_runs(kernel, duplicate):
    assert (duplicate(kernel)(np.ones(X["shape"], "float32")) == 4096).all()


def test_another_spelling_of_the_call_keeps_other_variants(kernel, ops, tmp_path):
    with tbekit.build_config(kernel_dir=tmp_path, arch="x86-64-v2"):
        ops.reduce_sum_d(X, None, [-1], keep_dims=False, kernel_name="rows")
    assert {v.arch for v in store.read("rows", tmp_path).variants} == {kernel.arch, "x86-64-v2"}


@pytest.mark.filterwarnings("ignore")
def test_a_trace_is_refused(kernel):
    torch = pytest.importorskip("torch")
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")
    x = torch.ones(X["shape"])
    kernel(x)
    with pytest.raises(TbeError, match="traced"):
        torch.jit.trace(lambda a: kernel(a), x)


def test_a_caller_that_flushes_subnormals_gets_the_same_bits(kernel):
    torch = pytest.importorskip("torch")
    x = np.full(X["shape"], 2.0**-140, "float32")
    torch.set_flush_denormal(True)
    try:
        y = kernel(x)
    finally:
        torch.set_flush_denormal(False)
    assert (y == np.float32(2.0**-128)).all()
