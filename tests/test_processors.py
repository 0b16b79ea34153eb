"""Kernels for other processors than this one, run through a small C driver or in Bochs."""

import functools
import platform
import random
import shutil
import subprocess
from dataclasses import replace
from math import inf, nan
from pathlib import Path

import numpy as np
import pytest

import tbekit
from harness import bochs
from harness.calls import blocked, case, each_call, tensor
from harness.generators import random_call, random_dynamic_call
from harness.graphs import graph
from harness.memory import junk_like
from harness.targets import noting
from tbekit import reference
from tbekit.reference.tensors import Element
from tbekit.runtime.hardware import processor_archs

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="cross-builds from x86-64")

# By architecture: the C compiler, and the emulator. Nehalem has SSE4 and no AVX.
TOOLS = {
    "aarch64": ("aarch64-linux-gnu-gcc", ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]),
    "x86-64-v2": ("cc", ["qemu-x86_64", "-cpu", "Nehalem"]),
    "x86-64-v4": ("cc", [] if "x86-64-v4" in processor_archs() else ["bochs"]),
}
DLPACK_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}


@functools.cache
def driver(compiler, folder):
    from tvm_ffi import libinfo

    source, program = Path(__file__).parent / "harness" / "driver.c", folder / f"driver-{compiler}"
    includes = [f"-I{path}" for path in libinfo.include_paths()]
    subprocess.run([compiler, "-rdynamic", *includes, source, "-o", program, "-ldl"], check=True)
    return program


def run_with_driver(command, arrays):
    tensors = [
        " ".join(map(str, (DLPACK_CODES[a.dtype.name.rstrip("123468")], a.itemsize * 8, *a.shape)))
        for a in arrays
    ]
    data = b"".join(array.tobytes() for array in arrays)
    data = subprocess.run([*command, *tensors], input=data, stdout=subprocess.PIPE, check=True)
    pieces = np.split(np.frombuffer(data.stdout, np.uint8), np.cumsum([a.nbytes for a in arrays]))
    return [piece.view(a.dtype).reshape(a.shape) for piece, a in zip(pieces, arrays, strict=False)]


@pytest.fixture(params=TOOLS)
def build(request, tmp_path, session_kernels):
    arch = request.param
    compiler, emulator = TOOLS[arch]
    if missing := [tool for tool in (compiler, *emulator[:1]) if not shutil.which(tool)]:
        pytest.skip(f"needs {' and '.join(missing)}")

    def call(arrays):
        [library] = tmp_path.glob("*.so")
        if emulator != ["bochs"]:
            return run_with_driver([*emulator, driver(compiler, session_kernels), library], arrays)
        if bochs.misreads(library):
            pytest.skip("Bochs 2.7 gets one of its mask shifts wrong")
        return bochs.run(library, arrays, tmp_path)[0]

    def build(subject):
        with tbekit.build_config(arch=arch, kernel_dir=tmp_path), noting(subject, arch):
            kernel = subject.entry_point(*subject.args, **subject.kwargs, kernel_name="subject")
        outputs = [junk_like(np.empty(s.shape, Element(s.dtype).dtype)) for s in kernel.outputs]
        return kernel, lambda *inputs: call([*inputs, *outputs])[len(inputs) :]

    return build


@pytest.fixture
def check(build, pytestconfig):
    def check(call):
        kernel, run = build(call)
        with noting(call, kernel.arch):
            for hard, extreme in reference.kinds_of_inputs(kernel):
                inputs = reference.sample_inputs(
                    kernel, pytestconfig.option.seed, hard, None, extreme
                )
                reference.compare(kernel.call, inputs, run(*inputs))

    return check


@each_call(
    [
        case("reduce_sum_d", tensor((300007,)), 0),
        case("reduce_sum_d", tensor((2003, 3), "float16"), 0),
        case("reduce_mean_d", tensor((67, 49), "bfloat16"), 1),
        case("reduce_sum_d", tensor((67, 301), "int8"), 1, "int32"),
        case("reduce_prod_d", tensor((9, 67), "int32"), 0),
        case("reduce_l2_d", tensor((67, 35), "int64"), 1),
        case("reduce_max_d", tensor((67, 259)), 0),
        case("reduce_min_d", tensor((301, 3), "uint8"), 1),
        case("reduce_any_d", tensor((67, 301), "bool"), 1),
        case("arg_max_with_value", tensor((67, 301), "float16"), 1),
        case("softmax_v2", tensor((301, 1001)), 1),
        case("softmax_v2", tensor((5, 21, 37), "float16"), 1),
        case("log_softmax_v2", tensor((301, 10), "bfloat16"), 1),
        case("softmax_v2", tensor((67, 101), "uint8", scale=0.05, zero_point=3), 1),
        case("reduce_log_sum_exp_d", tensor((67, 101), "float64"), 1),
        case("softmax_v2", tensor((19, 197), "bfloat16"), 1),
        case("reduce_sum_d", tensor((203, 301), "bfloat16"), 0),
        case("reduce_sum_d", tensor((3, 9001), "float16"), 1),
        case("arg_max_d", tensor((3, 20011)), 1),
        case("arg_min_d", tensor((41, 67), "float64"), 0),
        case("reduce_mean_d", blocked("NC1HWC0", (2, 19, 5, 7), "NCHW"), [1, 4]),
    ]
)
def test_kernel(check, call):
    check(call)


@pytest.mark.parametrize(("dtype", "reach"), [("float32", 110), ("float64", 760)])
def test_exp_from_underflow_to_overflow(build, dtype, reach):
    info = np.finfo(dtype)
    x = np.array([*np.linspace(-reach, reach, 4090), 0, info.min, info.max, -inf, inf, nan], dtype)
    _, run = build(graph("te.compute(a.shape, lambda i: te.exp(a(i)))", (x.shape, dtype)))
    with np.errstate(over="ignore"):
        expected = np.exp(x.astype(np.longdouble)).astype(dtype)
    np.testing.assert_allclose(run(x)[0], expected, 3 * info.eps, info.smallest_subnormal)


@pytest.mark.skipif(not shutil.which("bochs"), reason="needs bochs")
@each_call(
    [
        case("softmax_v2", tensor((64, 1000)), 1),
        case("reduce_sum_d", tensor((64, 4096), "bfloat16"), 1),
        case("arg_max_d", tensor((4, 50257)), 1),
    ]
)
def test_avx512_takes_far_fewer_instructions_than_avx2(call, tmp_path):
    def instructions(arch):
        with tbekit.build_config(arch=arch, kernel_dir=tmp_path / arch):
            kernel = call.entry_point(*call.args, **call.kwargs)
        outputs = [np.empty(s.shape, Element(s.dtype).dtype) for s in kernel.outputs]
        [library] = (tmp_path / arch).glob("*.so")
        return bochs.run(library, [*reference.sample_inputs(kernel), *outputs], tmp_path)[1]

    assert instructions("x86-64-v4") < 0.7 * instructions("x86-64-v3")


def test_random_call(check, number, pytestconfig):
    check(random_call(random.Random(f"{pytestconfig.option.seed} {number}")))


@pytest.mark.skipif("x86-64-v3" not in processor_archs(), reason="needs AVX2")
@pytest.mark.parametrize("draw", range(8))
def test_avx512_vector_lengths(number, draw, pytestconfig, monkeypatch, tmp_path):
    from tbekit.schedules.cpu.processors import PROCESSORS

    processor = replace(PROCESSORS["x86-64-v3"], vector_bytes=64, in_step=8)
    monkeypatch.setitem(PROCESSORS, "x86-64-v3", processor)
    call = random_call(random.Random(f"{pytestconfig.option.seed} {number} {draw}"))
    with tbekit.build_config(arch="x86-64-v3", kernel_dir=tmp_path), noting(call, "64 bytes"):
        kernel = call.entry_point(*call.args, **call.kwargs)
        for hard in (False, True):
            reference.check(kernel, *reference.sample_inputs(kernel, draw, hard))


@pytest.mark.skipif("x86-64-v3" not in processor_archs(), reason="needs AVX2")
@pytest.mark.only("llvm")
@pytest.mark.sampled(llvm=0.5)
@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_dynamic_vector_lengths(target, number, vector_bytes, monkeypatch, tmp_path):
    from tbekit.schedules.cpu.processors import PROCESSORS

    processor = replace(PROCESSORS["x86-64-v3"], vector_bytes=vector_bytes)
    monkeypatch.setitem(PROCESSORS, "x86-64-v3", processor)
    call = random_dynamic_call(random.Random(f"{target.seed} {number} {vector_bytes}"))
    replace(target, arch="x86-64-v3", folder=tmp_path).check(call)


def pytest_generate_tests(metafunc):
    if "number" in metafunc.fixturenames:
        metafunc.parametrize("number", range(metafunc.config.option.sweep or 4))
