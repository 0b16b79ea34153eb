"""The kernel folder under damage, races and crashes, and deployment from it."""

import errno
import fcntl
import json
import multiprocessing
import os
import random
import resource
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tbekit
from tbekit import TbeError
from tbekit.runtime import hardware, store, threads

X = np.arange(1, 7, dtype=np.float32).reshape(2, 3)
SUMS, MAXES = [6, 15], [3, 6]
FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
needs_qemu = pytest.mark.skipif(
    not (shutil.which("qemu-x86_64") and "x86-64-v2" in hardware.processor_archs()),
    reason="needs qemu-user on x86-64",
)


def build(folder, op="reduce_sum_d", shape=X.shape, **config):
    with tbekit.build_config(kernel_dir=folder, **config):
        x = {"shape": shape, "dtype": "float32"}
        return getattr(tbekit.ops, op)(x, {}, [1], kernel_name="k")


def result(folder, name="k"):
    return tbekit.load(name, folder)(X).tolist()


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def start(work, *arguments):
    process = FORK.Process(target=work, args=arguments, daemon=True)
    process.start()
    return process


def succeeds(process):
    process.join(60)
    return process.exitcode == 0


@pytest.fixture(scope="module")
def artifacts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    return [build(folder, op).artifact for op in ("reduce_sum_d", "reduce_max_d")]


def test_rebuild_keeps_loaded_kernels_and_no_old_files(tmp_path):
    old = build(tmp_path)
    build(tmp_path, "reduce_max_d")
    assert (old(X).tolist(), result(tmp_path), len(files(tmp_path))) == (SUMS, MAXES, 3)


def test_same_request_gives_same_bytes(tmp_path):
    for folder in "ab":
        build(tmp_path / folder)
    assert files(tmp_path / "a") == files(tmp_path / "b")


def test_a_name_holds_architectures_of_one_computation(tmp_path, artifacts):
    other = replace(artifacts[0].variants[0], target="cuda", arch="sm_999")
    store.save(replace(artifacts[0], variants=(other,)), tmp_path)
    with pytest.raises(TbeError, match=r"built for sm_999, but .*GPU"):
        tbekit.load("k", tmp_path)
    store.save(artifacts[0], tmp_path)
    assert (result(tmp_path), len(store.read("k", tmp_path).variants)) == (SUMS, 2)
    store.save(artifacts[1], tmp_path)
    assert store.read("k", tmp_path) == artifacts[1]


@pytest.mark.parametrize(
    "pattern, damage, cause",
    [
        ("*.so", lambda data: data[:100], "truncated or altered"),
        ("*.so", lambda data: data[:-1] + b"x", "truncated or altered"),
        ("*.json", lambda data: data[:100], "damaged"),
        ("*.json", lambda data: b"[]", "damaged"),
        ("*.json", lambda data: data.replace(b"float32", b"float64"), "checksum"),
        ("*.json", lambda d: json.dumps(json.loads(d) | {"format_version": 9}).encode(), "newer"),
    ],
)
def test_damage_is_named_and_repaired(tmp_path, artifacts, pattern, damage, cause):
    store.save(artifacts[0], tmp_path)
    (path,) = tmp_path.glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(TbeError, match=cause):
        tbekit.load("k", tmp_path)
    store.save(artifacts[0], tmp_path)
    assert result(tmp_path) == SUMS


def test_a_name_is_not_a_path(tmp_path):
    with pytest.raises(TbeError, match="C identifier"):
        tbekit.load("../k", tmp_path)


def test_eight_writers_and_a_reader(tmp_path, artifacts):
    def write(number):
        for turn in range(20):
            artifact = replace(artifacts[turn % 2], name=f"k{number}" if turn % 3 else "k")
            assert store.publish(artifact, tmp_path)(X).tolist() == (SUMS, MAXES)[turn % 2]

    store.save(artifacts[0], tmp_path)
    writers = [start(write, number) for number in range(8)]
    for _ in range(200):
        assert result(tmp_path) in (SUMS, MAXES)
    assert all(map(succeeds, writers))
    assert len(files(tmp_path)) == 3 * 9


def test_writers_that_share_no_lock(tmp_path, artifacts, monkeypatch):
    """As two machines on NFS. They write the same names, with the same or other contents."""

    def write(machine):
        for number in range(150):
            together.wait()
            for turn in range(3):
                artifact = artifacts[(machine * number + turn) % 2]
                store.save(replace(artifact, name=f"k{number}"), tmp_path)

    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    together = FORK.Barrier(2, timeout=30)
    assert all(map(succeeds, [start(write, machine) for machine in range(2)]))
    assert all(result(tmp_path, f"k{number}") in (SUMS, MAXES) for number in range(150))


def test_record_is_on_disk_before_old_files_go(tmp_path, artifacts, monkeypatch):
    synced = []
    store.save(artifacts[0], tmp_path)
    old = files(tmp_path)
    monkeypatch.setattr(store, "sync", lambda folder: synced.append(files(folder)))
    store.save(artifacts[1], tmp_path)
    new = files(tmp_path)
    assert synced == [new | old, old | new]


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.EIO])
def test_folder_that_cannot_be_synced(code, tmp_path, monkeypatch):
    def fsync(descriptor):
        if os.path.isdir(descriptor):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(TbeError, match="Input/output") if code == errno.EIO else nullcontext():
        build(tmp_path)


def test_killed_writers_leave_a_good_kernel(tmp_path, artifacts, monkeypatch):
    def write_forever():
        while True:
            for artifact in artifacts:
                store.save(artifact, tmp_path)

    store.save(artifacts[0], tmp_path)
    delays = random.Random(0)
    for _ in range(15):
        writer = start(write_forever)
        time.sleep(delays.uniform(0.02, 0.1))
        writer.kill()
        writer.join()
        assert result(tmp_path) in (SUMS, MAXES)
    monkeypatch.setattr("tbekit.runtime.folder._ABANDONED_SECONDS", 0)
    store.save(artifacts[0], tmp_path)
    assert len(files(tmp_path)) == 3


def test_write_that_runs_out_of_room_changes_nothing(tmp_path, artifacts):
    def write_without_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        with pytest.raises(TbeError, match=r"cannot store kernel k .* too large"):
            store.save(artifacts[1], tmp_path)

    store.save(artifacts[0], tmp_path)
    before = files(tmp_path)
    assert succeeds(start(write_without_room))
    assert files(tmp_path) == before


def test_moved_read_only_folder_loads_and_refuses_builds(tmp_path, artifacts):
    def use():
        os.chdir(moved)
        if os.geteuid() == 0:
            os.seteuid(65534)  # permissions do not bind root
        assert store.read("k", ".") == artifacts[0]
        with pytest.raises(TbeError, match="Permission denied"):
            store.save(artifacts[1], ".")

    store.save(artifacts[0], tmp_path / "a")
    moved = (tmp_path / "a").rename(tmp_path / "b")
    moved.chmod(0o555)
    assert succeeds(start(use))
    assert result(moved) == SUMS


def test_threads_and_forked_children(tmp_path):
    x = np.ones((1024, 1024), np.float32)
    kernel = build(tmp_path, shape=x.shape)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: kernel(x * n)[-1], range(16))) == [
            1024 * n for n in range(16)
        ]
    kernel(x)
    build(tmp_path / "built", "reduce_max_d", x.shape)
    shutil.copytree(tmp_path / "built", tmp_path / "unloaded")

    def child():
        assert (kernel(x) == 1024).all()
        assert (tbekit.load("k", tmp_path / "unloaded")(x) == 1).all()

    assert succeeds(start(child))


def test_settings_nest_and_stay_in_their_thread():
    with tbekit.build_config(arch="sm_80", kernel_dir="a"), ThreadPoolExecutor(1) as pool:
        with tbekit.build_config(target="llvm") as inner:
            assert (inner.arch, inner.kernel_dir) == (None, Path("a"))
        assert tbekit.config.current_config().target == "cuda"
        assert pool.submit(tbekit.config.current_config).result().target == "llvm"
    with pytest.raises(TbeError, match="sm_75 and up"), tbekit.build_config(arch="sm_70"):
        pass


@pytest.mark.parametrize("count", [-1, 1.5, True, 10**6])
def test_bad_thread_count(count):
    with pytest.raises(TbeError, match="use 1 to 1024"):
        tbekit.set_num_threads(count)


def test_missing_openmp_is_named(monkeypatch):
    monkeypatch.setattr(threads, "OPENMP_LIBRARY", "libabsent.so.1")
    with pytest.raises(TbeError, match="install the libgomp1 package"):
        threads.openmp.__wrapped__()


def test_kernel_for_another_machine_is_inspected_but_not_called(tmp_path, artifacts):
    foreign = "x86-64-v2" if "aarch64" in hardware.processor_archs() else "aarch64"
    variant = replace(artifacts[0].variants[0], arch=foreign)
    kernel = store.publish(replace(artifacts[0], variants=(variant,)), tmp_path)
    assert kernel.plan.strategy == variant.plan["strategy"]
    with pytest.raises(TbeError, match=f"built for {foreign}, but this processor is"):
        kernel(X)


def test_rebuilds_leak_no_files(tmp_path, artifacts):
    def rebuild():
        before = os.listdir("/proc/self/fd")
        for artifact in artifacts * 20:
            store.publish(artifact, tmp_path)(X)
        assert os.listdir("/proc/self/fd") == before

    assert succeeds(start(rebuild))  # alone, so that no other test's threads open files


def deployed(folder, *emulator):
    """Load and call in a process that has no compiler, PyTorch or command line."""
    script = (
        "import sys; sys.modules.update(dict.fromkeys('tvm torch ml_dtypes typer rich'.split()));"
        "import numpy, tbekit; k = tbekit.load('k', sys.argv[1]);"
        "print(k.arch, k(numpy.ones((2, 3), 'f')))"
    )
    command = [*emulator, sys.executable, "-c", script, folder]
    # OpenBLAS may be pinned to a processor that the emulated one is not.
    variables = {name: value for name, value in os.environ.items() if name != "OPENBLAS_CORETYPE"}
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def test_loading_needs_only_numpy_and_tvm_ffi(tmp_path, artifacts):
    store.save(artifacts[0], tmp_path)
    assert deployed(tmp_path).stdout.endswith("[3. 3.]\n")


@needs_qemu
def test_older_processor_picks_its_variant_or_is_refused(tmp_path):
    emulator = ("qemu-x86_64", "-cpu", "Nehalem")
    build(tmp_path, arch="x86-64-v3")
    assert "x86-64-v3, but this processor is x86-64-v2" in deployed(tmp_path, *emulator).stderr
    build(tmp_path, arch="portable")
    assert deployed(tmp_path, *emulator).stdout == "x86-64-v2 [3. 3.]\n"


def test_c_example(tmp_path, artifacts):
    from tvm_ffi import libinfo

    store.save(artifacts[0], tmp_path)
    source, program = Path(__file__).parents[2] / "examples/call_kernel.c", tmp_path / "call"
    includes = [f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"]
    library = Path(libinfo.find_libtvm_ffi())
    link = [library, f"-Wl,-rpath,{library.parent}", "-ldl"]
    subprocess.run(["cc", source, *includes, *link, "-o", program], check=True)
    assert subprocess.check_output([program, *tmp_path.glob("*.so")], text=True) == "6 15\n"
