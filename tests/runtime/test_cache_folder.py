"""The cache in places that cannot hold it, and where there is no compiler to fill it."""

import os
import pwd

import numpy as np
import pytest

from harness.processes import WITHOUT_TORCH, python
from tbekit import TbeError
from tbekit import functional as F
from tbekit.runtime import cache

X = np.ones((2, 3), np.float32)


@pytest.fixture
def moved_to(monkeypatch):
    def move(folder):
        monkeypatch.setenv(cache.FOLDER_VARIABLE, str(folder))
        cache.forget()

    yield move
    cache.forget()


def test_no_home_folder(moved_to, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    moved_to("")
    with pytest.raises(TbeError, match=r"no home folder.*set TBEKIT_CACHE_DIR"):
        F.sum(X)


def test_file_in_place_of_the_folder(moved_to, tmp_path):
    (tmp_path / "file").touch()
    moved_to(tmp_path / "file")
    with pytest.raises(TbeError, match=r"File exists; set TBEKIT_CACHE_DIR"):
        F.sum(X)


def test_noexec_folder(moved_to, mounted):
    moved_to(mounted("noexec"))
    with pytest.raises(TbeError, match=r"mounted noexec; set TBEKIT_CACHE_DIR"):
        F.sum(X)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to act as two users")
def test_cache_of_another_user_works_after_the_remedy(mounted):
    program = f"""{WITHOUT_TORCH}
import os, numpy, tbekit
from tbekit import functional as F
def total():
    tbekit.runtime.cache.forget()
    try:
        print(F.sum(numpy.ones(3, "f")))
    except tbekit.TbeError as error:
        print(error)
total(), os.seteuid(65534), total(), os.seteuid(0)
os.system("chmod -R a+rX $TBEKIT_CACHE_DIR"), os.seteuid(65534), total()
"""
    folder = mounted("mode=755")
    # By way of the working folder, since those above it are closed to other users.
    printed = python(program, cwd=folder, TBEKIT_CACHE_DIR="/proc/self/cwd/cache")
    first, refusal, last = printed.splitlines()
    assert first == last == "3.0" and "belongs to user 0" in refusal and "chmod -R a+rX" in refusal


@pytest.mark.parametrize(
    ("lack", "cause"),
    [
        ("sys.modules['tvm'] = None", "tvm is not installed"),
        ("import tvm_ffi; tvm_ffi.__version__ = '0.1.11'", "0.1.11 is installed"),
    ],
)
def test_without_a_usable_compiler_the_cache_serves_and_builds_are_refused(lack, cause):
    program = f"""{WITHOUT_TORCH}{lack}
import importlib, numpy, tbekit
from tbekit import functional as F
x = numpy.ones((2, 3), "f")
print(F.sum(x, axis=1))
modules = [lambda m=m: importlib.import_module("tbekit." + m) for m in "ops dsl te tvm".split()]
for asked in (lambda: F.vector_norm(x, ord=1.2345), *modules):
    try:
        asked()
    except tbekit.TbeError as error:
        print(error)
"""
    F.sum(X, axis=1)
    total, *refusals = python(program).splitlines()
    assert total == "[3. 3.]" and [cause in refusal for refusal in refusals] == [True] * 5
