"""Exits, forks and signals, while other threads call kernels or build them."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness.processes import ROOT, WITHOUT_TORCH, python

START = f"""{WITHOUT_TORCH}
import itertools, os, signal, threading, time
import numpy as np, tbekit
from tbekit import functional as F
x = np.ones((1000, 1000), "f")
sizes = itertools.count(100)
def build():
    shape = {{"shape": (next(sizes), 300), "dtype": "float32"}}
    return tbekit.ops.softmax_v2(shape, {{}}, kernel_name=f"k{{os.getpid()}}")
def keep_doing(work):
    def loop():
        while True:
            work()
    work()
    threading.Thread(target=loop, daemon=True).start()
"""


@pytest.mark.parametrize(
    "work", ["F.sum(x, axis=1)", "F.sum(x[:, ::2], axis=1)", "build()", "tbekit.load(name)"]
)
def test_exit_while_daemon_threads_work(work, tmp_path):
    name = "name = build().name" if "name" in work else ""
    python(
        f"{START}{name}\nfor _ in range(3): keep_doing(lambda: {work})\ntime.sleep(0.1)",
        cwd=tmp_path,
    )


def test_daemon_thread_works_for_an_earlier_exit_handler(tmp_path):
    handler = "import atexit; atexit.register(lambda: (go.set(), worker.join()))\n"
    program = """
name, go = build().name, threading.Event()
worker = threading.Thread(target=lambda: go.wait() and print(tbekit.load(name).target), daemon=True)
worker.start()
"""
    assert python(handler + START + program, cwd=tmp_path) == "llvm"


def test_fork_while_other_threads_build_and_load(tmp_path):
    program = """
name = build().name
keep_doing(build)
keep_doing(lambda: tbekit.load(name))
keep_doing(lambda: F.sum(x[: next(sizes)], axis=1))
for turn in range(12):
    time.sleep(0.013 * turn)
    signal.alarm(50)
    if not (child := os.fork()):
        signal.alarm(50)
        os._exit(not build())
    assert os.waitpid(child, 0)[1] == 0
"""
    python(START + program, cwd=tmp_path)


def test_thread_builds_after_the_main_one_has_ended(tmp_path):
    program = "threading.Thread(target=lambda: print(build().target)).start()"
    assert python(START + program, cwd=tmp_path) == "llvm"


def test_every_interrupt_of_a_build_arrives(tmp_path):
    program = """
build()
for turn in range(30):
    try:
        threading.Timer(0.001 + 0.007 * turn, os.kill, (os.getpid(), signal.SIGINT)).start()
        for _ in range(50):
            build()
    except KeyboardInterrupt:
        print("interrupted")
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler and build()
"""
    restored = "signal.signal(signal.SIGINT, signal.default_int_handler)"  # a runner may ignore it
    assert python(START + restored + program, cwd=tmp_path).split() == ["interrupted"] * 30


def test_one_interrupt_ends_a_wait_for_a_lock(tmp_path):
    program = """
import fcntl
signal.signal(signal.SIGINT, signal.default_int_handler)
name = build().name
fcntl.flock(os.open("kernel_meta", os.O_RDONLY), fcntl.LOCK_EX)
signal.alarm(30)
for work in (build, lambda: tbekit.load(name)):
    try:
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        work()
    except KeyboardInterrupt:
        print("interrupted")
"""
    assert python(START + program, cwd=tmp_path).split() == ["interrupted"] * 2


def test_native_interrupt_handler_is_kept(tmp_path):
    program = """
import faulthandler
signal.signal(signal.SIGINT, signal.default_int_handler)
faulthandler.register(signal.SIGINT, sys.stdout, chain=False)
build()
signal.raise_signal(signal.SIGINT)
"""
    assert "most recent call first" in python(START + program, cwd=tmp_path)


def session(number):
    """The processes of a session that still run."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, _, its_session = path.read_text().rpartition(")")[2].split()[:4]
        except OSError:
            continue
        found += [path.parent.name] * (int(its_session) == number and state != "Z")
    return found


def eventually(condition):
    end = time.monotonic() + 60
    while not condition() and time.monotonic() < end:
        time.sleep(0.05)
    return condition()


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGKILL, -9)]
)
def test_workers_and_compilers_end_with_the_command(number, status, tmp_path):
    kernels = json.loads((ROOT / "build_scripts/models.json").read_text())["kernels"]
    (tmp_path / "m.json").write_text(json.dumps({"kernels": kernels}))
    (tmp_path / "tmp").mkdir()
    started = tmp_path / "started"
    variables = {"CC": f"sh -c 'touch {started}; sleep 600'", "TMPDIR": str(tmp_path / "tmp")}
    main = "import signal, tbekit.cli as c; signal.signal(2, signal.default_int_handler); c.main()"
    command = subprocess.Popen(
        [sys.executable, "-c", main, "build", "m.json", "-j2"],
        cwd=tmp_path,
        env=os.environ | variables,
        start_new_session=True,
    )
    assert eventually(started.exists)
    command.send_signal(number)
    assert command.wait(60) == status
    assert eventually(lambda: not session(command.pid))
    assert number == signal.SIGKILL or not os.listdir(tmp_path / "tmp")
