"""Options that say where kernels come from, and the `target` fixture. See docs/testing.md."""

import contextlib
import importlib
import importlib.util
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness.skips import Skips  # noqa: E402
from harness.targets import Mode, Target  # noqa: E402
from tbekit.runtime import cache  # noqa: E402

TARGETS = ("llvm", "cuda")
# Without a GPU, this share of the cuda tests compile their kernels, for this card.
COMPILED_SHARE = 0.2
COMPILED_ARCH = "sm_90"
HAS_GPU = Path("/dev/nvidiactl").exists() and importlib.util.find_spec("torch") is not None


def pytest_addoption(parser):
    add = parser.getgroup("tbekit").addoption
    add("--target", choices=TARGETS, help="run only the kernel tests, and only for this target")
    add("--arch", help="the processor or card to build for; needs --target")
    add("--plans-of", metavar="ARCH", help="give --arch the plans and code of an older card")
    add("--build-into", type=Path, metavar="DIR", help="compile missing kernels; run nothing")
    add("--prebuilt", type=Path, metavar="DIR", help="run the kernels of --build-into")
    add("--seed", type=int, default=0, help="seed of the random cases, samples and inputs")
    add("--sweep", type=int, metavar="N", help="the number of random cases")
    add("--all-cases", action="store_true", help="run every case of the sampled tests")
    add("--last-skipped", action="store_true", help="run what the last run lacked something for")


def pytest_configure(config):
    for marker in (
        "only(target): a kernel test that has a meaning on one target only",
        "sampled(llvm=1, cuda=1): the share of a test's cases that run without --all-cases",
        "sanitizer: the short set to run under compute-sanitizer",
    ):
        config.addinivalue_line("markers", marker)
    option = config.option
    if (option.arch or option.build_into or option.prebuilt) and not option.target:
        raise pytest.UsageError("--arch, --build-into and --prebuilt need --target")
    if option.plans_of and not option.arch:
        raise pytest.UsageError("--plans-of needs --arch")
    if option.prebuilt:
        # Prebuilt kernels must work without the compiler, even where it is installed.
        sys.modules["tvm"] = None
    config.pluginmanager.register(Skips(config))


def mode_of(option, target):
    if option.prebuilt:
        return Mode.LOAD
    if option.build_into or (target == "cuda" and not HAS_GPU):
        return Mode.COMPILE
    return Mode.BUILD_AND_RUN


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("only")
        metafunc.parametrize("target", only.args if only else TARGETS, indirect=True)


def is_selected(item, option):
    if "target" not in item.fixturenames:
        return not option.target
    target = item.callspec.params["target"]
    if option.target not in (None, target):
        return False
    sampled = item.get_closest_marker("sampled")
    share = sampled.kwargs.get(target, 1) if sampled else 1
    if mode_of(option, target) is Mode.COMPILE and not option.target:
        share *= COMPILED_SHARE
    return option.all_cases or random.Random(f"{option.seed} {item.name}").random() < share


def pytest_collection_modifyitems(config, items):
    selected = {item: is_selected(item, config.option) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not selected[item]])
    items[:] = [item for item in items if selected[item]]


@pytest.fixture(scope="session")
def session_kernels(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture(scope="session", autouse=True)
def cache_folder(request, tmp_path_factory):
    """No test writes to the user's cache. A cross-build carries its own."""
    carried = request.config.option.prebuilt or request.config.option.build_into
    folder = carried.resolve() / "cache" if carried else tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(cache.FOLDER_VARIABLE, str(folder))
        yield folder


def imitate_card(older, arch, monkeypatch):
    """Plan and compile as for `older`, and only then assemble for `arch`."""
    from tbekit.build import toolchain
    from tbekit.schedules.cuda import cards

    monkeypatch.setitem(cards.CARDS, int(arch[3:]), cards.card_of(older))
    swaps, run = {f"-arch={arch}": f"-gencode=arch=compute_{older[3:]},code={arch}"}, toolchain.run
    monkeypatch.setattr(
        toolchain, "run", lambda command, *rest: run([swaps.get(w, w) for w in command], *rest)
    )


@pytest.fixture
def target(request, session_kernels, monkeypatch):
    """Builds or loads, runs and checks kernels: once for llvm and once for cuda."""
    name, option = request.param, request.config.option
    mode, arch = mode_of(option, name), option.arch
    if name == "cuda" and mode is Mode.COMPILE:
        arch = arch or COMPILED_ARCH
        if not option.target and not shutil.which("nvcc"):
            pytest.skip("nvcc is not installed")
    if option.plans_of:
        imitate_card(option.plans_of, arch, monkeypatch)
    folder = option.prebuilt or option.build_into or session_kernels / name
    return Target(name, arch, mode, folder.resolve(), option.seed)


@pytest.fixture
def cached(target):
    """`target`, for kernels that are built on first use. To cross-build, run them on the CPU."""
    crossing = target.mode is Mode.COMPILE and target.arch
    with cache.also_building_for(target.arch) if crossing else contextlib.nullcontext():
        yield target


@pytest.fixture
def ops():
    """The entry points. Test modules do not import them, since that needs the compiler."""
    return importlib.import_module("tbekit.ops")


@pytest.fixture
def mounted(tmp_path):
    """Mounts a file system in memory, with the options given."""
    folder = tmp_path / "mounted"

    def mount(options):
        folder.mkdir()
        command = ["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder]
        if subprocess.run(command, capture_output=True).returncode:
            pytest.skip("needs the right to mount")
        return folder

    yield mount
    if folder.is_mount():
        subprocess.run(["umount", "--lazy", folder], check=True)
