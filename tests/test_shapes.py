"""Shapes that reach every kind of plan, every narrow width, and both sides of each threshold."""

import functools
import itertools

import pytest

from harness.calls import ARG_OPS, case, each_call, label, tensor
from harness.targets import carried

# One of each kind, small enough for compute-sanitizer.
CORE_SHAPES = [
    ((3001, 3), [1]),
    ((40000, 10), [1]),
    ((515, 49), [1]),
    ((130, 128), [1]),
    ((67, 1001), [1]),
    ((9, 8192), [1]),
    ((3, 50257), [1]),
    ((1, 262144), [1]),
    ((2, 1100003), [1]),
    ((300007,), [0]),
    ((67, 1024), [0]),
    ((1031, 259), [0]),
    ((8192, 128), [0]),
    ((40001, 3), [0]),
    ((30011, 33), [0]),
    ((1201, 5, 3), [1]),
    ((5, 21, 1000), [1]),
    ((17, 24, 49), [0, 2]),
    ((5, 6, 7, 8, 9), [1, 3]),
]
MORE_SHAPES = [
    ((), []),
    ((1,), [0]),
    ((2, 3), [1]),
    ((513, 1), [1]),
    ((4, 1, 300), [1]),
    ((2000, 197), [1]),
    ((300, 4096), [1]),
    ((40, 32768), [1]),
    ((2, 262145), [1]),
    ((128, 64, 256), [0, 1, 2]),
    ((3, 200003), [0]),
    *(((100003, kept), [0]) for kept in (2, 4, 5, 6, 7)),
    ((3, 20011, 6), [1]),
    ((501, 49, 16), [1]),
    ((64, 3, 3136), [0, 2]),
    ((2003, 21, 5), [0, 2]),
    ((2, 3, 2, 3, 2, 3, 2, 3), [0, 2, 4, 6]),
]
EMPTY_SHAPES = [((0, 5), [1]), ((5, 0), [1]), ((0, 5), [0]), ((3, 0, 4), [0, 1, 2])]
# These differ in element size, in combiner, and in their number of stages and outputs.
MAIN_PROBES = [("reduce_sum_d", "float32"), ("softmax_v2", "float32")]
OTHER_PROBES = [
    ("reduce_max_d", "uint8"),
    ("arg_max_with_value", "float16"),
    ("log_softmax_v2", "bfloat16"),
    ("reduce_log_sum_exp_d", "float64"),
    ("reduce_mean_d", "int32"),
    ("reduce_min_d", "float32"),
    ("reduce_any_d", "bool"),
]


def probes(shapes, operators):
    for (shape, axes), (op, dtype) in itertools.product(shapes, operators):
        if op not in ARG_OPS:
            yield case(op, tensor(shape, dtype), axes)
        elif len(axes) == 1 and shape[axes[0]]:
            yield case(op, tensor(shape, dtype), axes[0])


@pytest.mark.sanitizer
@each_call(
    [
        *probes(CORE_SHAPES, MAIN_PROBES),
        *probes(CORE_SHAPES[1::2], OTHER_PROBES[:1]),
        *probes(CORE_SHAPES[::2], OTHER_PROBES[1:2]),
    ]
)
def test_core_shape(target, call):
    target.check(call)


@pytest.mark.sampled(cuda=0.6)
@each_call(probes(MORE_SHAPES, MAIN_PROBES))
def test_more_shapes(target, call):
    target.check(call)


@pytest.mark.sampled(llvm=0.3, cuda=0.1)
@each_call(probes(CORE_SHAPES + MORE_SHAPES, OTHER_PROBES))
def test_shape_with_other_operators(target, call):
    target.check(call)


@pytest.mark.sampled(llvm=0.6, cuda=0.2)
@each_call(probes(EMPTY_SHAPES, MAIN_PROBES + OTHER_PROBES))
def test_empty(target, call):
    target.check(call)


@pytest.mark.sampled(cuda=0.2)
@each_call(
    probes(
        [((67, n), [axis]) for n in (64, 129, 256, 9001) for axis in (0, 1)],
        [("reduce_sum_d", "bfloat16"), ("softmax_v2", "bfloat16"), ("reduce_l1_d", "float16")],
    )
)
def test_half_precision_at_even_and_odd_widths(target, call):
    target.check(call)


def widths(axis):
    """Each width from 1 to 70, with the probes taking turns."""
    turns = itertools.cycle(MAIN_PROBES + OTHER_PROBES)
    for width, probe in zip(range(1, 71), turns, strict=False):
        yield from probes([((147, width), [axis])], [probe])


@pytest.mark.sampled(cuda=0.2)
@each_call([*widths(0), *widths(1)])
def test_width(target, call):
    target.check(call)


@pytest.mark.sampled(llvm=0.15, cuda=0.03)
@each_call(probes([((147, n), [axis]) for n in range(1, 71) for axis in (0, 1)], MAIN_PROBES))
def test_width_in_float32(target, call):
    target.check(call)


# Plan fields that follow an extent's value or divisors, and so change at every step.
INCIDENTAL = ("axes", "vector", "peel", "unroll", "blocks_at_once")


def kind(plan):
    """A plan without its sizes: only whether each is more than 1, and a row more than a warp."""
    fields = {k: v > 1 if type(v) is int else v for k, v in plan.items() if k not in INCIDENTAL}
    return fields, plan.get("row_threads", 0) > 32


def thresholds(kind_at, ladder):
    """The extents on either side of each change of kind along `ladder`, and its last rung."""
    changes = {}

    def search(low, high):
        change = str((kind_at(low), kind_at(high)))
        # Two kinds may alternate without end, so each pair is located once.
        if kind_at(low) == kind_at(high) or change in changes:
            return
        if high - low == 1:
            changes[change] = low, high
        else:
            search(low, (low + high) // 2)
            search((low + high) // 2, high)

    for rungs in itertools.pairwise(ladder):
        search(*rungs)
    return sorted({ladder[-1], *itertools.chain(*changes.values())})


@pytest.mark.parametrize(("op", "dtype"), MAIN_PROBES)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((3, "n"), 1), ((600, "n"), 1), (("n", 24), 1), ((300, "n"), 0), (("n", 40), 0)],
    ids=label,
)
def test_either_side_of_each_threshold(target, pytestconfig, op, dtype, shape, axis):
    def call_at(extent):
        return case(op, tensor([extent if n == "n" else n for n in shape], dtype), axis)

    def search():
        longest = 3_000_000 // next(n for n in shape if n != "n")
        ladder = [2**power for power in range(1, longest.bit_length())]
        return thresholds(functools.cache(lambda n: kind(target.plan(call_at(n)))), ladder)

    extents = carried(pytestconfig.option, f"thresholds-{op}-{label(shape)}-{axis}", search)
    target.check(*map(call_at, extents))
