"""With batch_invariant=True, a row's bits depend neither on the other rows nor on its place."""

import math
import random
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from harness.calls import case, label, layer_norm, over_axis_1, tensor
from harness.targets import noting
from tbekit import reference

BATCHES = (1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 31, 64, 131, 256, 1000, 2049, 4096)
WIDTHS = (1, 2, 3, 4, 7, 10, 16, 33, 49, 128, 197, 768, 1001, 4096, 8191, 50257, 262144, 1100003)
# The different rows that batches are made of. In short rows, few show another order of work.
MOST_ROWS, SAMPLE_ELEMENTS = 251, 300_000
MOST_ELEMENTS = 4096 * 1001


def invariant(op, shape, dtype, axes=1):
    x = tensor(shape, dtype)
    if op in ("layer_norm", "softmax_grad"):
        stated = layer_norm(x) if op == "layer_norm" else over_axis_1(op, x)
    else:
        stated = case(op, x, axes)
    return replace(stated, batch_invariant=True)


def sample_rows(target, kernel, shape):
    """Inputs and their results, checked against the reference."""
    inputs = reference.sample_inputs(kernel, target.seed, ori_shape=shape)
    # Among them are some that are done again.
    extreme, *_ = reference.sample_inputs(kernel, target.seed, ori_shape=shape, extreme=True)
    inputs[0][1::3] = extreme[1::3]
    results = target.run(kernel, *inputs)
    reference.compare(kernel.call, inputs, results)
    return inputs, results


def assert_same_rows(target, kernel, sample, batch, axis=0):
    """Run `batch` rows, drawn from the sample's in a random order, and compare their bits.

    `axis` is the batch's, and is counted from the end unless it is the first.
    """
    inputs, expected = sample
    picks = np.random.default_rng(batch).integers(inputs[0].shape[axis], size=batch)
    arrays = [x.take(picks, axis) if x.ndim == inputs[0].ndim else x for x in inputs]
    with noting(kernel.call, f"shape {arrays[0].shape} against {inputs[0].shape}"):
        for result, rows in zip(target.run(kernel, *arrays), expected, strict=True):
            assert_same_bits(result, rows.take(picks, axis))


def assert_same_bits(first, second):
    differing = np.count_nonzero(first.view(np.uint8) != second.view(np.uint8))
    assert not differing


def rows_for(row_shape):
    return min(MOST_ROWS, max(2, SAMPLE_ELEMENTS // math.prod(row_shape)))


def batches_for(row_shape, batches=BATCHES):
    return [n for n in batches if n <= 3 or n * math.prod(row_shape) <= MOST_ELEMENTS]


def check_every_batch(target, kernel, row_shapes):
    for row_shape in row_shapes:
        sample = sample_rows(target, kernel, (rows_for(row_shape), *row_shape))
        for batch in batches_for(row_shape):
            assert_same_rows(target, kernel, sample, batch)


def sampled(*values):
    return pytest.param(*values, marks=pytest.mark.sampled(llvm=0.15, cuda=0.5))


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        ("reduce_sum_d", "float32"),
        ("softmax_v2", "float32"),
        sampled("layer_norm", "float32"),
        sampled("reduce_mean_d", "float16"),
        ("reduce_l2_d", "float32"),
        sampled("reduce_prod_d", "float32"),
        sampled("lp_norm", "float64"),
        sampled("reduce_log_sum_exp_d", "float32"),
        sampled("log_softmax_v2", "bfloat16"),
        sampled("softmax_grad", "float32"),
    ],
)
def test_one_kernel_for_every_batch_and_width(target, op, dtype):
    kernel = target.kernel(invariant(op, (-1, -1), dtype))
    check_every_batch(target, kernel, [(width,) for width in WIDTHS])


@pytest.mark.parametrize("op", ["reduce_sum_d", sampled("softmax_v2")])
def test_middle_axis(target, op):
    kernel = target.kernel(invariant(op, (-1, -1, -1), "float32"))
    check_every_batch(target, kernel, [(3, 5), (21, 33), (197, 4), (1000, 1), (40001, 3)])
    # The inner kept axis holds rows too.
    for length in (3, 21, 197, 4099, 100_003):
        sample = sample_rows(target, kernel, (2, length, rows_for((2, length))))
        for batch in batches_for((2, length)):
            assert_same_rows(target, kernel, sample, batch, axis=-1)


@pytest.mark.sampled(llvm=0.5, cuda=1)
def test_kept_axis_between_reduced_ones(target):
    kernel = target.kernel(invariant("reduce_sum_d", (-1, -1, -1), "float32", [0, 2]))
    for outer, inner in [(3, 5), (16, 49), (8, 3136), (1001, 1), (1, 1001)]:
        (x,), (sums,) = sample_rows(target, kernel, (outer, rows_for((outer, inner)), inner))
        for batch in batches_for((outer, inner)):
            picks = np.arange(batch) % len(sums)
            with noting(f"shape {(outer, batch, inner)}"):
                assert_same_bits(target.run(kernel, x.take(picks, 1))[0], sums[picks])


@pytest.mark.sampled(llvm=0.1, cuda=0.15)
@pytest.mark.parametrize(
    "op", ["reduce_sum_d", "reduce_mean_d", "reduce_l2_d", "softmax_v2", "layer_norm"]
)
@pytest.mark.parametrize(
    "row_shape", [(3,), (10,), (128,), (197,), (1000,), (50257,), (300_000,), (49, 6)], ids=label
)
def test_builds_for_other_batches_agree(target, op, row_shape):
    """Kernels of fixed shapes agree with each other, and with the one whose batch is -1."""
    rng = random.Random(f"{target.seed} {op} {row_shape}")
    possible = batches_for(row_shape)
    batches = [1, rng.choice(possible[1:-1]), possible[-1]]
    dynamic, *fixed = target.kernels(
        *(invariant(op, (batch, *row_shape), "float32") for batch in (-1, *batches))
    )
    sample = sample_rows(target, dynamic, (rows_for(row_shape), *row_shape))
    for batch, kernel in zip(batches, fixed, strict=True):
        assert_same_rows(target, kernel, sample, batch)


@pytest.mark.only("llvm")
@pytest.mark.parametrize("in_step", [4, 8])
def test_narrow_and_wide_bfloat16_columns_agree(target, in_step, monkeypatch, tmp_path):
    """Only wide ones are read in pairs. AVX-512 takes eight registers in step."""
    from tbekit.schedules.cpu.processors import PROCESSORS

    for arch, processor in PROCESSORS.items():
        monkeypatch.setitem(PROCESSORS, arch, replace(processor, in_step=in_step))
    calls = (case("reduce_sum_d", tensor((103, n), "bfloat16"), 0, "float32") for n in (300, 40))
    target = replace(target, folder=tmp_path)
    wide, narrow = target.kernels(*(replace(call, batch_invariant=True) for call in calls))
    rng = np.random.default_rng(0)
    x = np.exp(4 * rng.standard_normal((103, 300))).astype(ml_dtypes.bfloat16)
    assert_same_bits(target.run(wide, x)[0][:40], target.run(narrow, x[:, :40].copy())[0])
