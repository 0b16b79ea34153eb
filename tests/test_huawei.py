"""The parameters of Huawei's own operator tests, read from ../shared when it is there."""

import json
from pathlib import Path

import pytest

import tbekit
from harness.calls import FUSED_OPS, INPUT_DTYPES, call
from harness.targets import carried

CASES = Path(__file__).resolve().parents[2] / "shared" / "tbe-cases.json"
MOST_ELEMENTS_BUILT = 4 * 2**20


def read_cases():
    cases = json.loads(CASES.read_text())["cases"] if CASES.exists() else []
    return {f"{c['op']}-{n}": c for n, c in enumerate(cases) if c["op"] in INPUT_DTYPES | FUSED_OPS}


def lacks_a_rank(case):
    return any(-2 in x["shape"] for x in case["inputs"])


def is_valid(case):
    return case["expect"] == "success" and case["consistent"] and not lacks_a_rank(case)


def is_small(case):
    return case["elements"] is not None and case["elements"] <= MOST_ELEMENTS_BUILT


SELECTIONS = {
    "valid": is_valid,
    "small": lambda case: is_valid(case) and is_small(case),
    "dynamic": lambda case: is_valid(case) and case["elements"] is None,
    "rankless": lacks_a_rank,
    "faulty": lambda case: case["expect"] == "error" and case["reason"],
}


def pytest_generate_tests(metafunc):
    (parameter,) = SELECTIONS.keys() & set(metafunc.fixturenames)
    calls = {
        name: call(c["op"], *c["inputs"], *c["outputs"], *c["args"], **c.get("kwargs", {}))
        for name, c in carried(metafunc.config.option, "huawei", read_cases).items()
        if SELECTIONS[parameter](c)
    }
    metafunc.parametrize(parameter, list(calls.values()), ids=list(calls))


def test_success_case_validates(valid):
    outputs = tbekit.validate(valid.entry_point, *valid.args, **valid.kwargs)
    assert len(outputs) == FUSED_OPS.get(valid.op, 2 if valid.op.endswith("with_value") else 1)


@pytest.mark.sampled(llvm=0.08, cuda=0.02)
def test_success_case_matches_the_reference(target, small):
    target.check(small)


@pytest.mark.sampled(llvm=0.02, cuda=0.03)
def test_dynamic_case_matches_the_reference(target, dynamic):
    target.check(dynamic)


def test_unknown_rank_is_refused(rankless):
    with pytest.raises(tbekit.TbeError, match=f"{rankless.op}: .*unknown rank"):
        tbekit.validate(rankless.entry_point, *rankless.args, **rankless.kwargs)


def test_error_case_is_refused(faulty):
    with pytest.raises(tbekit.TbeError, match=faulty.op):
        tbekit.validate(faulty.entry_point, *faulty.args, **faulty.kwargs)
