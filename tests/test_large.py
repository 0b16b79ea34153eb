"""Tensors past 32-bit indices and grid limits: zeros, with a few values planted."""

import math

import numpy as np
import pytest

from harness.calls import case, label, tensor
from tbekit.reference.transfer import to_numpy

PAST_INT32 = 2**31 + 1001


def run_planted(target, kernel, shape=None):
    """The result for zeros with 1 to 4 at the start, either side of 2**31, and the end."""
    shape = shape or kernel.inputs[0].shape
    size = math.prod(shape)
    if target.name == "cuda":
        torch = pytest.importorskip("torch")
        x = torch.zeros(size, dtype=torch.uint8, device="cuda")
    else:
        x = np.zeros(size, np.uint8)  # pages that are only read take no memory
    middle = 2**31 if size > 2**31 else size // 2
    places = [0, middle - 1, middle, size - 1]
    for value, place in enumerate(places, 1):
        x[place] = value
    return np.unravel_index(places, shape), kernel(x.reshape(shape))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((PAST_INT32,), 0),
        ((2**21 + 1, 1025), 1),
        ((2**16 + 1, 2**15 + 3), 0),
        ((PAST_INT32 // 3, 3), 0),
        # Kept axes longer than the 65,535 blocks of a grid's second and third dimensions.
        ((70_001, 3, 300), 1),
        ((2, 20_000_003), 0),
    ],
    ids=label,
)
@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
def test_sum(target, shape, axis, dynamic):
    stated = shape
    if dynamic:  # one kernel serves them all
        shape, axis = (1,) * (1 - axis) + shape + (1,) * (2 + axis - len(shape)), 1
        stated = (-1, -1, -1)
    kernel = target.kernel(case("reduce_sum_d", tensor(stated, "uint8"), axis, keepdims=True))
    index, result = run_planted(target, kernel, shape)
    expected = np.zeros([1 if a == axis else n for a, n in enumerate(shape)], np.uint8)
    np.add.at(expected, tuple(i * (a != axis) for a, i in enumerate(index)), [1, 2, 3, 4])
    assert np.array_equal(to_numpy(result), expected)


@pytest.mark.parametrize("stated", [PAST_INT32, -1])
def test_index_past_int32(target, stated):
    kernel = target.kernel(case("arg_max_d", tensor((stated,), "uint8"), 0, "int64"))
    assert int(run_planted(target, kernel, (PAST_INT32,))[1]) == PAST_INT32 - 1


def test_output_past_int32(target):
    x = tensor((2**24 + 9, 128), "uint8", scale=20.0, zero_point=0)
    (rows, columns), result = run_planted(target, target.kernel(case("softmax_v2", x, 1)))
    for row, column in zip(rows.tolist(), columns.tolist(), strict=True):
        assert result[row].tolist() == [255 * (c == column) for c in range(128)]
    assert result[-2].tolist() == [2] * 128
