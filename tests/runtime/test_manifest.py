"""Manifests and the command line."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import tbekit
from tbekit import TbeError
from tbekit.runtime import hardware


def entry(name, axis=1, **changes):
    arguments = {"x": {"shape": [4, 6], "dtype": "FLOAT32"}, "y": {}, "axis": [axis]}
    return {"name": name, "op": "reduce_sum_d", "arguments": arguments, **changes}


def write(folder, *entries):
    """As an editor on Windows saves it."""
    path = folder / "manifest.json"
    path.write_text(json.dumps({"kernels": entries}, indent=1), "utf-8-sig", newline="\r\n")
    return path


def statuses(folder, *entries, **options):
    outcomes = tbekit.manifest.build(write(folder, *entries), folder / "kernel_meta", **options)
    return [outcome.status for outcome in outcomes]


def command(folder, *arguments, blocked="tvm torch"):
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({blocked.split()}));"
        "from tbekit.cli import main; main()"
    )
    line = [sys.executable, "-c", script, *arguments]
    return subprocess.run(line, cwd=folder, capture_output=True, text=True)


def test_only_changed_and_damaged_kernels_are_built(tmp_path):
    assert statuses(tmp_path, *map(entry, "abc")) == ["built"] * 3
    next(tmp_path.glob("kernel_meta/c.*.so")).unlink()
    assert statuses(tmp_path, entry("a"), entry("b", 0), entry("c")) == [
        "unchanged",
        "built",
        "built",
    ]


@pytest.mark.parametrize(
    "bad, cause",
    [
        ([entry("k", 5)], "out of range"),
        ([entry("k"), entry("k")], "used 2 times"),
        ([entry("../k")], "C identifier"),
        ([entry("k", op="__class__")], "not an operator"),
        ([entry("k", target=["llvm"])], "unknown key 'target'"),
        ([entry("k", targets=["sm90"])], "'sm90' is not supported"),
        ([entry("k", arguments={"x": {"fromat": "ND"}})], "unknown key 'fromat'"),
        ([entry("k", batch_invariant="no")], "batch_invariant"),
        ([7], "must be an object"),
    ],
)
def test_bad_entry_does_not_stop_the_others(tmp_path, bad, cause):
    *failed, good = tbekit.manifest.build(write(tmp_path, *bad, entry("good")), tmp_path / "out")
    assert all(cause in outcome.error for outcome in failed)
    assert good.status == "built"


@pytest.mark.parametrize(
    "text, cause",
    [("{", "not JSON"), ('{"kernel": []}', "unknown key"), ('{"a": 1, "a": 2}', "repeated")],
)
def test_bad_manifest(tmp_path, text, cause):
    (tmp_path / "m.json").write_text(text)
    with pytest.raises(TbeError, match=cause):
        tbekit.manifest.read(tmp_path / "m.json")


def test_dask_cluster(tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(host="127.0.0.1", **options) as client:
        found = statuses(tmp_path, entry("a"), entry("b", 5), executor=client.get_executor())
    assert found == ["built", "failed"]
    assert tbekit.load("a", tmp_path / "kernel_meta").outputs[0].shape == (4,)


def test_commands(tmp_path):
    manifest = write(tmp_path, entry("a"), entry("bad", 5))
    built = command(tmp_path, "build", manifest, "--json", "-j1", blocked="torch")
    assert [row["status"] for row in json.loads(built.stdout)] == ["built", "failed"]
    assert built.returncode == 1
    assert command(tmp_path, "build", write(tmp_path, entry("a"))).stdout.endswith("1 unchanged\n")
    assert "(float32[4, 6]) -> float32[4]" in command(tmp_path, "list").stdout
    assert "strategy=" in command(tmp_path, "show", "a").stdout
    assert json.loads(command(tmp_path, "bench", "--json").stdout)[0]["microseconds"] > 0
    assert command(tmp_path, "check").returncode == 0
    assert command(tmp_path, "check", "a", "absent", "--junit", "report.xml").returncode == 1
    suite = ElementTree.parse(tmp_path / "report.xml").getroot()
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert command(tmp_path, "show", "absent").returncode == 2


def test_commands_on_a_dynamic_kernel(tmp_path):
    x = {"shape": [-1, 2, 3, 1, 16], "dtype": "float32", "format": "NC1HWC0"}
    x |= {"ori_shape": [-1, -1, 3, 1], "ori_format": "NCHW"}
    x["range"] = [[2, None], [2, 2], [3, 3], [1, 1], [16, 16]]
    assert statuses(tmp_path, entry("a", arguments={"x": x, "y": {}, "axis": [1, 4]})) == ["built"]
    assert "-1" in command(tmp_path, "list").stdout
    assert "dynamic" in command(tmp_path, "show", "a").stdout
    assert command(tmp_path, "check").returncode == 0
    timed = command(tmp_path, "bench", "--json", "--shape", "2,17,3,1", "--shape", "900,32,3,1")
    assert [row["shape"][0] for row in json.loads(timed.stdout)] == [2, 900]
    outside = command(tmp_path, "check", "--shape", "1,17,3,1")
    assert outside.returncode == 1 and "(2 or more, 17 to 32, 3, 1)" in outside.stdout
    assert command(tmp_path, "check", "--shape", "2x17").returncode == 2


def test_batch_invariance_is_part_of_the_cache_key(tmp_path):
    assert statuses(tmp_path, entry("a")) == ["built"]
    assert statuses(tmp_path, entry("a", batch_invariant=True)) == ["built"]
    with tbekit.build_config(batch_invariant=True):
        assert statuses(tmp_path, entry("a")) == ["unchanged"]
        assert statuses(tmp_path, entry("a", batch_invariant=False)) == ["built"]


def test_entry_overrides_the_settings_of_its_manifest(tmp_path):
    kernels = [entry("a"), entry("b", batch_invariant=False)]
    (tmp_path / "m.json").write_text(json.dumps({"batch_invariant": True, "kernels": kernels}))
    assert [e.batch_invariant for e in tbekit.manifest.read(tmp_path / "m.json")] == [True, False]


def test_candidates_built_for_another_machine_are_tuned_there(tmp_path, monkeypatch):
    kernel = entry("a", targets=[hardware.best_processor_arch()])
    with tbekit.build_config(tune=True):
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(hardware, "obstacle", lambda *_: "this is another machine")
            assert statuses(tmp_path, kernel) == ["built"]
        assert command(tmp_path, "tune", "a").stdout.endswith("1 tuned\n")
        assert statuses(tmp_path, kernel) == ["unchanged"]
    assert tbekit.load("a", tmp_path / "kernel_meta").plan.tuned
