"""build_config(tune=True), on one machine and across two."""

import numpy as np
import pytest

import tbekit
from tbekit import TbeError, reference, tuning
from tbekit.runtime import store

X = {"shape": (300, 1000), "dtype": "float32"}


def tuned_sum(folder, x=X, **config):
    with tbekit.build_config(kernel_dir=folder, tune=True, **config):
        return tbekit.ops.reduce_sum_d(x, {}, 1, kernel_name="rows")


def test_the_winner_is_right_stored_and_reused(tmp_path, monkeypatch):
    kernel = tuned_sum(tmp_path)
    reference.check(kernel, *reference.sample_inputs(kernel, 1, hard=True))
    assert kernel.plan.tuned
    assert tbekit.load("rows", tmp_path).plan == kernel.plan
    assert tuning.waiting_candidates("rows", tmp_path) == []

    monkeypatch.setattr(tuning, "_fastest", lambda kernels: pytest.fail("tuned again"))
    assert tuned_sum(tmp_path).variant == kernel.variant


def test_another_request_under_the_same_name_is_tuned_afresh(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "_fastest", lambda kernels: kernels[-1])
    assert tuned_sum(tmp_path).plan.rules != "{}"
    monkeypatch.setattr(tuning, "_fastest", lambda kernels: kernels[0])
    assert tuned_sum(tmp_path, {**X, "shape": (301, 1000)}).plan.rules == "{}"


def test_a_wrong_candidate_is_an_error(tmp_path, monkeypatch):
    def zeros(kernel, seed):
        monkeypatch.setattr(reference, "compare", lambda c, x, y: compare(c, x, y + 1))
        return [np.zeros(X["shape"], "float32")]

    compare = reference.compare
    monkeypatch.setattr(reference, "sample_inputs", zeros)
    with pytest.raises(reference.MismatchError):
        tuned_sum(tmp_path)


def test_candidates_wait_for_the_machine_that_can_run_them(tmp_path, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(tbekit.runtime.hardware, "obstacle", lambda arch, plan: "not here")
        assert "tuned" not in tuned_sum(tmp_path).plan
    kernel = tuning.tune("rows", tmp_path)
    assert kernel.plan.tuned
    reference.check(kernel, *reference.sample_inputs(kernel, 1))
    with pytest.raises(TbeError, match="no candidates"):
        tuning.tune("rows", tmp_path)


def test_each_architecture_is_tuned_by_itself(tmp_path, monkeypatch):
    def only_sse(arch, plan=None):
        return None if arch == "x86-64-v2" else "not here"

    monkeypatch.setattr(tbekit.runtime.hardware, "obstacle", only_sse)
    for _ in range(2):
        tuned_sum(tmp_path, arch="portable")
        variants = store.read("rows", tmp_path).variants
        assert [variant.arch for variant in variants if "tuned" in variant.plan] == ["x86-64-v2"]
    waiting = {c.variants[0].arch for c in tuning.waiting_candidates("rows", tmp_path)}
    assert waiting == {"x86-64-v3", "x86-64-v4"}
