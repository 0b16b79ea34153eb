"""Builds on users' own machines: beside a driver, with any C compiler, and short of room."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tbekit
from harness.calls import DTYPES, FLOATS, NUMBERS
from harness.graphs import graph
from harness.processes import WITHOUT_TORCH, python, shared_library
from tbekit import TbeError
from tbekit.runtime import hardware, store

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
X = np.ones((1024, 1024), np.float32)
BUILD = f"""{WITHOUT_TORCH}
import tbekit
from tbekit import ops
def build(op="reduce_sum_d"):
    x = {{"shape": (1024, 1024), "dtype": "float32"}}
    return getattr(ops, op)(x, {{}}, [1], kernel_name="k")
"""


def build(folder, op="reduce_sum_d", **config):
    with tbekit.build_config(kernel_dir=folder, **config):
        return getattr(tbekit.ops, op)(
            {"shape": X.shape, "dtype": "float32"}, {}, [1], kernel_name="k"
        )


def printed(*command):
    return subprocess.check_output(command, text=True)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


BESIDE_A_DRIVER = f"""{BUILD}
import os, tvm, tvm_ffi
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T
assert "tvm_runtime_cuda" in tvm.base._LOADED_LIBS, "TVM did not find the stand-in"
asked, environment = [], dict(os.environ)

def compile_text(code, *_):
    asked.append(code)
    return bytearray(b"// ptx")

tvm_ffi.register_global_func("tvm_callback_cuda_compile", compile_text, override=True)
with tbekit.build_config(arch="sm_90"):
    assert "step0" in build().source
assert not asked and environment == os.environ

with IRBuilder() as builder, T.prim_func():
    T.func_attr({{"global_symbol": "their_kernel", "calling_conv": 2}})
    T.evaluate(0)
target = tvm.target.Target({{"kind": "cuda", "arch": "sm_90"}})
theirs = tvm.get_global_func("target.build.cuda")(tvm.IRModule({{"f": builder.get()}}), target)
assert theirs.kind == "cuda" and "their_kernel" in asked[0]
"""


@needs_nvcc
def test_cuda_build_beside_a_driver_leaves_tvm_as_it_was(tmp_path):
    import tvm

    runtime = Path(tvm.__file__).parent / "lib/libtvm_runtime_cuda.so"
    needed = re.findall(r"U (cu\w+)", printed("nm", "-D", runtime))
    (tmp_path / "versions").write_text("libcudart.so.13 { global: *; };")
    versioned = [f"-Wl,--version-script={tmp_path / 'versions'}"]
    for name, prefix, flags in (
        ("libcuda.so.1", "cu[A-Z]", []),
        ("libcudart.so.13", "cuda", versioned),
    ):
        functions = (f"int {s}() {{ return 100; }}" for s in needed if re.match(prefix, s))
        shared_library(tmp_path / name, "\n".join(functions), *flags)
    python(BESIDE_A_DRIVER, cwd=tmp_path, LD_LIBRARY_PATH=tmp_path)


ON_FLOATS = (
    *("vexp(a)", "vlog(a)", "vsqrt(a)", "vrsqrt(a)", "vrec(a)", "topi.power(a, b)"),
    *(f"topi.{name}(a)" for name in ("tanh", "sigmoid", "erf", "log2", "log10")),
    *(f"tvm.compute(a.shape, lambda *i: tirx.{f}(a(*i)))" for f in ("exp2", "exp10", "log1p")),
    *("topi.isnan(a)", "topi.isinf(a)", "floor(a)", "ceil(a)", "trunc(a)", "round(a)"),
)
ON_NUMBERS = (
    *(f"{name}(a, b)" for name in ("vadd", "vsub", "vmul", "vdiv", "vmod", "vmin", "vmax")),
    *("vabs(a)", "vrelu(a)", "vmla(a, b, a)", "vcmpsel(a, b, 'lt', b, a)", "vcmp(a, b, 'ne')"),
)
ON_BITS = ("vand(a, b)", "vor(a, b)", "vnot(a)")
ON_INTEGERS = ("topi.left_shift(a, b)", "topi.right_shift(a, b)", "topi.floor_divide(a, b)")


def functions_of(dtype):
    casts = [f"cast_to(a, {other!r})" for other in DTYPES if other != dtype]
    own = ON_FLOATS if dtype in FLOATS else ON_BITS + ON_INTEGERS * (dtype != "bool")
    if dtype == "bfloat16":  # TVM itself refuses these
        own = [text for text in own if not re.search("power|isnan|isinf", text)]
    return [*own, *ON_NUMBERS * (dtype in NUMBERS), *casts]


@pytest.mark.parametrize("arch", hardware.PROCESSOR_ARCHS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_function_links_inside_and_outside_a_reduction(dtype, arch, tmp_path):
    family = "aarch64" if arch == "aarch64" else "x86_64"
    if family != platform.machine() and not shutil.which(f"{family}-linux-gnu-gcc"):
        pytest.skip(f"needs {family}-linux-gnu-gcc")
    # Each has a shape of its own, and so a loop with the vectors that it would have alone.
    inputs, outputs = [], []
    for number, text in enumerate(functions_of(dtype)):
        summed = f"sum(cast_to({text}, 'int32') if {text}.dtype == 'bool' else {text}, 1)"
        shape = (3 + number, 256)
        for each in (text, summed):
            placeholders, results = graph(each, (shape, dtype), (shape, dtype)).tensors()
            inputs, outputs, shape = inputs + placeholders, outputs + results, (3 + number, 1024)
    with tbekit.build_config(arch=arch, kernel_dir=tmp_path):
        schedule = tbekit.dsl.auto_schedule(outputs)
        kernel = tbekit.dsl.build(schedule, {"tensor_list": inputs + outputs})
    assert (kernel.arch, len(schedule.problems)) == (arch, len(outputs))


@pytest.mark.parametrize("arch", [hardware.best_processor_arch(), "aarch64"])
def test_undefined_symbol_fails_the_link(arch):
    from tbekit.build import linking, toolchain

    if arch == "aarch64" and not shutil.which("aarch64-linux-gnu-gcc"):
        pytest.skip("needs aarch64-linux-gnu-gcc")
    compiler = toolchain.c_compiler(arch if arch == "aarch64" else platform.machine())
    code = (
        b".globl tbekit_steps, tbekit_tasks\ntbekit_steps: tbekit_tasks: nop\n.data\n.quad absent\n"
    )
    with pytest.raises(TbeError, match=r"undefined .*absent"):
        linking.link(compiler, "launch_cpu.c", (), {"code.s": code})


def test_binary_that_does_not_load_leaves_the_stored_kernel(tmp_path):
    artifact = build(tmp_path / "other", "reduce_max_d").artifact
    broken = shared_library(tmp_path / "k.so", "extern int absent; int *use = &absent;")
    variant = replace(artifact.variants[0], binary=broken.read_bytes())
    build(tmp_path / "kept")
    before = files(tmp_path / "kept")
    with pytest.raises(TbeError, match="undefined symbol: absent"):
        store.publish(replace(artifact, variants=(variant,)), tmp_path / "kept")
    assert files(tmp_path / "kept") == before


@pytest.mark.parametrize("arch", [None, pytest.param("sm_90", marks=needs_nvcc)])
@pytest.mark.parametrize(
    "compiler",
    ["cc", "clang", " ", "cc -fstack-protector-all -Wp,-D_FORTIFY_SOURCE=3", "cc -fuse-ld=gold"],
)
def test_binary_needs_no_symbol_version_or_path_of_this_machine(
    compiler, arch, tmp_path, monkeypatch
):
    for program in ("clang", "ld.gold"):
        if compiler.endswith(program.removeprefix("ld.")) and not shutil.which(program):
            pytest.skip(f"needs {program}")
    monkeypatch.setenv("CC", compiler)
    kernel = build(tmp_path, arch=arch)
    assert arch or (kernel(X) == 1024).all()
    dynamic = printed("readelf", "-d", *tmp_path.glob("*.so"))
    libraries = {"libc.so.6", "libdl.so.2"} | (set() if arch else {"libm.so.6", "libgomp.so.1"})
    assert set(re.findall(r"\[(.*)\]", dynamic)) == libraries
    assert not re.search("VERNEED|RELR|PATH", dynamic)


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [
        ("'cc", "not a command"),
        ("absent-cc", "was not found"),
        ("true", "true failed: no output"),
        ("sh -c 'kill -9 $$'", "sh failed: Killed"),
    ],
)
def test_bad_compiler_is_named(compiler, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(TbeError, match=cause):
        build(tmp_path)


SHORT_OF_ROOM = f"""{BUILD}
import numpy, resource, tempfile
build()
def refusal():
    try:
        build("softmax_v2")
    except tbekit.TbeError as error:
        assert (tbekit.load("k")(numpy.ones((1024, 1024), "f")) == 1024).all()
        return error
"""


def test_limit_on_file_size_is_an_error_at_any_stage(tmp_path):
    program = """
for limit in (0, 2048, 16384, 2**30):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
    print(refusal())
"""
    *refusals, last = python(SHORT_OF_ROOM + program, cwd=tmp_path).splitlines()
    assert all("raise ulimit -f" in refusal for refusal in refusals) and last == "None"


@pytest.mark.parametrize(("limit", "field", "option"), [("AS", 0, "-v"), ("DATA", 5, "-d")])
def test_limit_on_memory_is_an_error(limit, field, option, tmp_path):
    program = f"""
for mebibytes in (6, 24, 60, 80):
    used = int(open("/proc/self/statm").read().split()[{field}]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_{limit}, (used + mebibytes * 2**20, -1))
    print(refusal())
"""
    printed = python(SHORT_OF_ROOM + program, cwd=tmp_path, OMP_NUM_THREADS=1)
    *refusals, last = printed.splitlines()
    assert all(f"raise ulimit {option}" in refusal for refusal in refusals) and last == "None"


def test_full_temporary_folder_is_an_error(tmp_path, mounted):
    folder = mounted("size=16k")
    program = f"tempfile.tempdir = {str(folder)!r}; print(refusal())"
    assert re.search("(?s)No space left.*TMPDIR", python(SHORT_OF_ROOM + program, cwd=tmp_path))


@pytest.mark.parametrize("options", ["noexec", None])
def test_command_names_tmpdir(options, tmp_path, mounted):
    x = {"shape": [4, 4], "dtype": "float32"}
    entry = {"name": "k", "op": "softmax_v2", "arguments": {"input_x": x, "output_y": {}}}
    (tmp_path / "m.json").write_text(json.dumps({"kernels": [entry]}))
    setting = f"export TMPDIR={mounted(options)}" if options else "ulimit -f 0"
    line = f"{setting}; {sys.executable} -m tbekit build m.json --json"
    done = subprocess.run(line, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout + done.stderr).count("set TMPDIR") == 1 and "Traceback" not in done.stderr


@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9"), "$LIB", "naïve folder"])
def test_any_folder_name_will_do(name, tmp_path):
    assert (build(tmp_path / name)(X) == 1024).all()
    build(tmp_path / name, "reduce_max_d")
    assert (tbekit.load("k", tmp_path / name)(X) == 1).all()
