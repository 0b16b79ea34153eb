"""tbekit.functional against NumPy. Kernels are shared through the session's cache folder."""

import inspect
import json
import os
import random
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import tbekit
from harness.targets import Mode
from tbekit import TbeError
from tbekit import functional as F
from tbekit.reference.transfer import to_numpy, to_torch
from tbekit.runtime import cache


def logsumexp(x, axis=None, keepdims=False):
    return np.logaddexp.reduce(x, axis, keepdims=keepdims)


def log_softmax(x, axis=-1):
    return x - np.log(np.exp(x).sum(axis, keepdims=True))


STANDARD = ("sum", "mean", "prod", "max", "min", "any", "all", "argmax", "argmin")
REFERENCES = {name: getattr(np, name) for name in STANDARD} | {
    "vector_norm": np.linalg.vector_norm,
    "logsumexp": logsumexp,
    "softmax": lambda x, axis=-1: np.exp(log_softmax(x, axis)),
    "log_softmax": log_softmax,
}


def sample(*shape, dtype="float32"):
    """Small whole numbers, with ties and zeros. Their sums are exact in any order."""
    low = 0 if dtype == "bool" or dtype.startswith("u") else -3
    return np.random.default_rng(shape).integers(low, 4, shape).astype(dtype)


def check(name, x, move=lambda x: x, **arguments):
    """Compare the values, shape and dtype, on the first call and on the prepared one."""
    expected = np.asarray(REFERENCES[name](x, **arguments))
    moved = move(x)
    for _ in range(3):
        result = getattr(F, name)(moved, **arguments)
        np.testing.assert_allclose(to_numpy(result), expected, 1e-5, 1e-6, strict=True)
    return result


def in_torch(target):
    pytest.importorskip("torch")
    on_gpu = target.name == "cuda" and target.mode is not Mode.COMPILE
    return lambda x: to_torch(x).to("cuda" if on_gpu else "cpu")


def stored(folder):
    return sorted(folder.glob("*/*/*/*.json"))


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path / "cache"))
    cache.forget()
    yield tmp_path / "cache"
    cache.forget()


def in_new_process(script, **options):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", REFERENCES)
def test_rows(name):
    for shape in [(4, 9), (2, 3, 1), (5,), (0, 3)]:
        check(name, sample(*shape), axis=-1)
    check(name, sample(3, 4), axis=None)
    check(name, sample(), axis=None)
    if "softmax" not in name:
        check(name, sample(2, 3, 5), axis=2, keepdims=True)
        check(name, sample(2, 3), keepdims=True)


@pytest.mark.parametrize("name", [*STANDARD, "vector_norm"])
def test_signature_is_the_standards(name):
    xp = pytest.importorskip("array_api_strict")

    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert parameters(getattr(F, name)) == parameters(getattr(xp, name, xp.linalg.vector_norm))


def test_random_shapes_axes_and_strides(request):
    rng = random.Random(request.config.option.seed)
    for _ in range(300):
        x = sample(*(rng.choice([0, 1, 1, 2, 3, 5, 8, 17]) for _ in range(rng.randint(0, 3))))
        x = x.transpose(rng.sample(range(x.ndim), x.ndim))
        x = x[..., :: rng.choice([1, 1, 1, 2, -1])] if x.ndim else x
        axes = rng.sample(range(-x.ndim, 0), rng.randint(0, x.ndim))
        check("sum", x, axis=tuple(axes), keepdims=rng.random() < 0.5)


def test_alternating_axes():
    check("sum", sample(2, 3, 4, 5), axis=(1, 3))
    assert F.sum(sample(2, 3, 4, 5), axis=[3, 1]).shape == (2, 4)


@pytest.mark.parametrize("name", ["argmax", "softmax"])
def test_permuted_arrays(name):
    x = sample(3, 4, 5).transpose(1, 2, 0)
    for axis in (1, None):
        check(name, x, axis=axis)


def test_a_transpose_is_not_copied():
    x = sample(300, 400).T
    check("sum", x, axis=1)
    tracemalloc.start()
    F.sum(x, axis=1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 10


@pytest.mark.parametrize(
    "name, dtype",
    [
        *(("sum", dtype) for dtype in ("bool", "int8", "uint8", "int16", "uint32", "uint64")),
        ("prod", "bool"),
        ("mean", "uint16"),
        ("max", "int16"),
        ("argmin", "uint16"),
        ("vector_norm", "int8"),
    ],
)
def test_integer_types(name, dtype):
    x = sample(3, 50, dtype=dtype)
    if dtype != "bool":
        x[0, :40], x[1, 7] = np.iinfo(dtype).max, np.iinfo(dtype).min
    check(name, x, axis=1)


@pytest.mark.parametrize(
    "dtype, asked",
    [("int8", "int8"), ("int8", np.uint16), ("float32", np.int16), ("float64", "f4")],
)
def test_dtype_converts_first_and_wraps(dtype, asked):
    check("sum", (sample(3, 200) + 2.75).astype(dtype), axis=1, dtype=asked)


@pytest.mark.parametrize(
    "dtype, asked, exact_up_to",
    [
        ("int32", np.float32, 2**24),
        ("int64", np.float64, 2**53),
        ("int16", np.float16, 2**11),
        ("int32", ml_dtypes.bfloat16, 2**8),
    ],
)
def test_integers_are_rounded_to_a_float_dtype_first(dtype, asked, exact_up_to):
    assert F.sum(np.array([exact_up_to + 1, -exact_up_to], dtype), dtype=asked) == 0


def test_half_precision_can_sum_into_float32():
    x = np.full((2, 3000), 100, ml_dtypes.bfloat16)
    check("sum", x, axis=1, dtype=np.float32)


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("order", [0, 1, -2, np.inf, -np.inf])
def test_orders(order):
    x = sample(4, 9)
    x[0], x[1] = 0, 2
    assert check("vector_norm", x, axis=1, ord=order)[0] == 0


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["sum", "prod", "mean", "any", "all", "vector_norm", "logsumexp"])
def test_over_nothing(name):
    check(name, sample(3, 0), axis=1)
    check(name, sample(2, 3), axis=())


def test_numpy_forms():
    x = sample(4, 6)
    for form in (x.astype(">f4"), np.broadcast_to(x, x.shape), np.broadcast_to(x[0], x.shape)):
        check("sum", form, axis=1)
    check("sum", np.float32(3))


@pytest.mark.parametrize(
    "name, x, arguments, cause",
    [
        ("sum", [1.0], {}, "x is a list"),
        ("sum", np.ma.zeros((2, 3), "float32"), {"axis": 1}, "masked"),
        ("sum", sample(2, 3), {"axis": 2}, "axis 2 is out of range"),
        ("sum", sample(2, 3), {"axis": True}, "not an axis"),
        ("sum", sample(2, 3), {"axis": 1.0}, "not an axis"),
        ("sum", sample(2, 3), {"axis": (1, -1)}, "twice"),
        ("sum", sample(2, 3), {"keepdims": "yes"}, "not a flag"),
        ("sum", sample(2, 3), {"dtype": complex}, "dtype 'complex128'"),
        ("sum", sample(2, 3, dtype="complex64"), {}, "dtype complex64"),
        ("max", sample(2, 3, dtype="uint64"), {}, "uint64"),
        ("max", sample(0, 0), {"axis": 1}, "empty axis"),
        ("argmin", sample(2, 0), {}, "empty axis"),
        ("argmax", sample(2, 3), {"axis": (0, 1)}, "not an axis"),
        ("vector_norm", sample(2, 3), {"ord": "inf"}, "ord 'inf'.*float"),
        ("sum", sample(2, 3), {"axis": (1.0,)}, "not an axis"),
        ("sum", sample(2, 3), {"axis": (True,)}, "not an axis"),
        ("softmax", sample(), {}, "a scalar has no axes"),
    ],
)
def test_refusals(name, x, arguments, cause):
    for axis in (1, (1,)):  # a prepared call must not hide them
        check("sum", sample(2, 3), axis=axis)
    with pytest.raises(TbeError, match=f"^{name}: .*{cause}"):
        getattr(F, name)(x, **arguments)


def test_strict_arrays():
    xp = pytest.importorskip("array_api_strict")
    for name, dtype, arguments in [
        ("sum", "uint8", {}),
        ("sum", "int8", {"dtype": xp.int16}),
        ("max", "int16", {"keepdims": True}),
        ("argmax", "float32", {"axis": 1}),
    ]:
        x = xp.asarray(sample(3, 5, dtype=dtype), device=xp.Device("device1"))
        ours, theirs = getattr(F, name)(x, **arguments), getattr(xp, name)(x, **arguments)
        assert (type(ours), ours.dtype, ours.shape) == (type(x), theirs.dtype, theirs.shape)
        assert xp.all(ours == theirs)  # which also needs them on one device


def test_torch(cached):
    move = in_torch(cached)
    for shape in [(4, 9), (0, 3), (3, 0), (2, 70_000)]:
        assert check("sum", sample(*shape), move, axis=1).device == move(sample()).device
    x = sample(3, 4, 5)
    check("sum", x.transpose(2, 0, 1), lambda _: move(x).permute(2, 0, 1), axis=2)
    check("sum", x[1:], lambda _: move(x)[1:], axis=-1)
    check("sum", x.ravel()[1:], lambda _: move(x).ravel()[1:])  # misaligned
    check("softmax", x[..., ::2], lambda _: move(x)[..., ::2])
    check("softmax", x, move)
    total = F.sum(move(np.full(300, 255, np.uint8)))
    assert (total.item(), str(total.dtype)) == (300 * 255, "torch.int64")
    asked = F.sum(move(np.full(3, 255, np.uint8)), dtype="uint64")
    assert (asked.item(), str(asked.dtype)) == (3 * 255, "torch.uint64")
    with pytest.raises(TbeError, match="requires grad"):
        F.softmax(move(x).requires_grad_())
    with pytest.raises(TbeError, match="device meta"):
        F.softmax(move(x).to("meta"))


@pytest.mark.only("cuda")
def test_cupy(cached):
    move = np.asarray if cached.mode is Mode.COMPILE else pytest.importorskip("cupy").asarray
    x = sample(3, 4, 5)
    check("sum", x.transpose(2, 0, 1), lambda _: move(x).transpose(2, 0, 1), axis=2)
    check("sum", sample(3, 0), move, axis=1)
    check("sum", sample(3, 5, dtype="uint8"), move, axis=1)
    assert type(check("softmax", x, move)) is type(move(x))


@pytest.mark.only("cuda")
def test_cupy_in_managed_memory(cached):
    x = sample(3, 5)
    check("sum", x, axis=1)  # for a cross-build
    if cached.mode is not Mode.COMPILE:
        cupy = pytest.importorskip("cupy")
        with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
            check("sum", x, cupy.asarray, axis=1)


def in_jax(target, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    on_gpu = target.name == "cuda" and target.mode is not Mode.COMPILE
    return jax, lambda x: jax.device_put(x, jax.devices("gpu" if on_gpu else "cpu")[0])


def test_jax(cached, monkeypatch):
    jax, move = in_jax(cached, monkeypatch)
    x = move(sample(4, 9))
    for name in ("softmax", "argmax") * 3:
        ours = getattr(F, name)(x, axis=1)
        theirs = getattr(jax.nn if name == "softmax" else jax.numpy, name)(x, axis=1)
        assert ours.devices() == x.devices()
        np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), 1e-5, strict=True)
    with pytest.raises(TbeError, match="traced"):
        jax.jit(lambda a: F.softmax(a, axis=1))(x)


@pytest.mark.parametrize(
    "name, values, dtype, asked, expected, result",
    [
        ("sum", (255, 2**24), "uint8", None, 4278190080, "uint32"),
        ("sum", (2**31 - 1, 2), "uint32", None, 2**32 - 2, "uint32"),
        ("sum", (2**31, 3), "uint32", None, 2**32 - 1, "uint32"),
        ("prod", (255, 4), "uint8", None, 255**4, "uint32"),
        ("prod", (255, 300), "uint8", None, 2**32 - 1, "uint32"),
        ("sum", (2**30, 3), "int32", None, 2**31 - 1, "int32"),
        ("sum", (2**30 + 1, 3), "int32", "int32", 3 - 2**30, "int32"),
        ("sum", (2**30 + 1, 3), "int32", "int8", 3, "int8"),
        ("max", (2**32 - 1, 3), "uint32", None, 2**32 - 1, "uint32"),
        ("mean", (2**31, 3), "uint32", None, 2**31, "float32"),
    ],
)
def test_jax_without_64_bit_types(
    cached, monkeypatch, name, values, dtype, asked, expected, result
):
    jax, move = in_jax(cached, monkeypatch)
    x = move(np.full(values[1], values[0], dtype))
    for _ in range(3):
        y = getattr(F, name)(x, **{"dtype": asked} if asked else {})
        assert (y.item(), y.dtype.name) == (expected, result)
    assert not jax.config.jax_enable_x64


def test_jax_array_with_another_layout(cached, monkeypatch):
    jax, _ = in_jax(cached, monkeypatch)
    x, move = sample(3, 2), in_torch(cached)
    check("sum", x.T, lambda _: jax.numpy.from_dlpack(move(x).T.contiguous()), axis=1)
    for name in ("sum", "softmax"):
        check(name, x.T, lambda _: jax.numpy.from_dlpack(move(x).T), axis=1)


@pytest.mark.parametrize("row", [(5000,), (700, 3)])
def test_batch_invariance(cached, row):
    move = in_torch(cached) if cached.name == "cuda" else np.asarray
    x = np.random.default_rng(0).standard_normal((300, *row), np.float32)  # over 1 MB
    F.sum(move(x[:1]), axis=1)  # this prepared call is not invariant
    with tbekit.build_config(batch_invariant=True):
        whole = to_numpy(F.sum(move(x), axis=1))
        np.testing.assert_allclose(whole, x.sum(1, np.float64), atol=1e-3)
        for part in (slice(0, 1), slice(299, 300), slice(7, 10), slice(1, 200)):
            for batch in (x[part], np.asfortranarray(x[part])):
                assert to_numpy(F.sum(move(batch), axis=1)).tobytes() == whole[part].tobytes()


def test_short_rows_of_a_large_array(cached):
    move = in_torch(cached) if cached.name == "cuda" else np.asarray
    for rows, axis in [(30_000, 1), (30_001, 1), (30_000, 0)]:
        check("sum", sample(rows, 10), move, axis=axis)


def test_a_thousand_shapes_and_threads_need_few_builds(own_cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arrays = [sample(a, b, c) for a in range(1, 11) for b in range(1, 11) for c in range(1, 11)]

    def total(x):
        with tbekit.build_config(arch="sm_80", kernel_dir="elsewhere", tune=True):
            return F.sum(x, axis=-1)

    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(arrays, pool.map(total, arrays), strict=True):
            np.testing.assert_array_equal(y, x.sum(-1), strict=True)
    assert len(stored(own_cache)) == 1
    assert os.listdir() == ["cache"]
    assert own_cache.stat().st_mode & 0o077 == 0


def test_a_later_process_needs_no_compiler():
    check("sum", sample(2, 3), axis=1)
    script = """
import sys; sys.modules.update(tvm=None, torch=None)
import numpy, tbekit
print(tbekit.functional.sum(numpy.ones((7, 9), "float32")))
try: tbekit.functional.min(numpy.ones(3, "int8"))
except tbekit.TbeError as error: print(error)
"""
    total, refusal = in_new_process(script).splitlines()
    assert total == "63.0"
    assert "needs the TVM compiler" in refusal


def test_a_damaged_entry_is_built_again(own_cache):
    x = sample(2, 3, dtype="bool")
    check("any", x, axis=1)
    [record] = stored(own_cache)
    [binary] = record.parent.glob("*.so")
    binary.unlink()  # this process has it mapped
    binary.write_bytes(b"damage")
    cache.forget()
    check("any", x, axis=1)
    name = json.loads(record.read_text())["kernelName"]
    assert tbekit.load(name, record.parent)(x).tolist() == x.any(1).tolist()


def test_the_cache_folder(own_cache, tmp_path, monkeypatch):
    own_cache.touch()
    with pytest.raises(TbeError, match="set TBEKIT_CACHE_DIR to a folder of your own"):
        F.sum(sample(3))
    monkeypatch.delenv(cache.FOLDER_VARIABLE)
    monkeypatch.setenv("HOME", str(tmp_path))
    for value, parent in [("/var/kept", "/var/kept"), ("relative", tmp_path / ".cache")]:
        monkeypatch.setenv("XDG_CACHE_HOME", value)
        assert str(F.cache_folder()) == f"{parent}/tbekit"
