"""Kernels with -1 in their shapes: each is built once, and checked at many shapes."""

import random
from dataclasses import replace

import numpy as np
import pytest

import tbekit
from harness.calls import (
    FUSED_OPS,
    INPUT_DTYPES,
    blocked,
    call,
    case,
    each_call,
    label,
    layer_norm,
    opened,
    over_axis_1,
    tensor,
)
from harness.generators import random_dynamic_call

RANDOM_CASES = 4
ENTROPY = "softmax_cross_entropy_with_logits"
MATRIX, CUBE = tensor((-1, -1)), tensor((-1, -1, -1))
ROW_SUM, ROW_SOFTMAX = case("reduce_sum_d", MATRIX, 1), case("softmax_v2", MATRIX, 1)
RANGED = case("reduce_sum_d", tensor((-1, -1), range=[(2, 9), (16, None)]), 1)
FIVE_HD = blocked("NC1HWC0", (2, 19, 5, 7), "NCHW")
FRACTAL = blocked("FRACTAL_NZ", (3, 21, 45), "ND", "float16")
HIDDEN_MEAN = case("reduce_mean_d", opened(FIVE_HD, [0, 1]), [1, 4])
TO_5HD = call("trans_data", tensor((-1, -1, 5, -1)), {}, "NCHW", "NC1HWC0")
EVERY_ENTRY_POINT = [*(over_axis_1(op, MATRIX) for op in INPUT_DTYPES | FUSED_OPS), TO_5HD]


def pytest_generate_tests(metafunc):
    if "number" in metafunc.fixturenames:
        metafunc.parametrize("number", range(metafunc.config.option.sweep or RANDOM_CASES))


def validate(stated):
    return tbekit.validate(stated.entry_point, *stated.args, **stated.kwargs)


def ones(target, *shapes):
    return [target.place(np.ones(shape, np.float32)) for shape in shapes]


def test_no_entry_point_is_left_out(ops):
    operators = {name for name in ops.__all__ if hasattr(getattr(ops, name), "describe")}
    assert {stated.op for stated in EVERY_ENTRY_POINT} == operators
    assert all(map(validate, EVERY_ENTRY_POINT))


@pytest.mark.sampled(llvm=0.15, cuda=0.15)
@each_call(EVERY_ENTRY_POINT)
def test_entry_point(target, call):
    target.check(call)


def test_random_call(target, number):
    target.check(random_dynamic_call(random.Random(f"{target.seed} {number}")))


@each_call([ROW_SUM, ROW_SOFTMAX, case("reduce_sum_d", CUBE, 1)])
def test_many_shapes(target, call):
    target.check(call, shapes=40, elements=3_000_000)
    target.check(call, shapes=150, elements=20_000)


@pytest.mark.sampled(llvm=0.08, cuda=0.4)
@each_call(
    case(op, tensor(shape, dtype), axes)
    for op, dtype in [
        ("reduce_mean_d", "float16"),
        ("log_softmax_v2", "bfloat16"),
        ("reduce_max_d", "uint8"),
        ("reduce_sum_d", "int32"),
        ("arg_min_with_value", "float32"),
    ]
    for shape, axes in [((-1,), 0), ((-1, -1), 1), ((-1, -1), 0), ((-1, -1, -1), [0, 2])]
    if isinstance(axes, int) or not op.startswith("arg")
)
def test_many_shapes_of_other_types(target, call):
    target.check(call, shapes=60, elements=2_000_000)


@pytest.mark.sampled(cuda=0.5)
@each_call([case("arg_max_d", MATRIX, 0), case("reduce_prod_d", MATRIX, 0)])
def test_columns_with_two_accumulators(target, call):
    target.check(call)


@pytest.mark.sanitizer
@each_call([ROW_SUM, ROW_SOFTMAX])
def test_every_short_width(target, call):
    shapes = [(rows, width) for width in range(71) for rows in (1, 37)]
    target.check_at(target.kernel(call), [*shapes, (3, 50257), (1, 262144), (2, 1100003)])


@pytest.mark.sampled(llvm=0.15, cuda=0.3)
@each_call(
    case(op, tensor(shape), axis)
    for op in ("reduce_sum_d", "softmax_v2")
    for shape, axis in [
        ((-1, 3), 1),
        ((-1, 3), 0),
        ((-1, 197), 1),
        ((-1, 50257), 1),
        ((8, -1), 1),
        ((21, -1), 0),
        ((-1, 12, -1, -1), 3),
        ((-1, 0), 1),
        ((-1, -1, 3, 97, -1), [0, 1, 2, 3]),
    ]
)
def test_some_axes_fixed(target, call):
    target.check(call, shapes=25, elements=1_000_000)


@pytest.mark.sampled(llvm=0.25, cuda=0.4)
@each_call(
    [
        case("reduce_max_d", opened(FIVE_HD), [1, 4]),
        case("reduce_sum_d", opened(FIVE_HD), [0, 2, 3], keepdims=True),
        case("reduce_mean_d", opened(FIVE_HD, [0, 2, 3]), [1, 4]),
        case("softmax_v2", opened(FIVE_HD, [1, 3]), 1),
        case("softmax_v2", opened(FRACTAL), -1),
        case("reduce_sum_d", opened(FRACTAL, [1]), [2, 3]),
        case("reduce_sum_d", opened(blocked("NHWC", (2, 3, 4, 5), "NCHW"), [1, 3]), [3]),
        case("arg_max_with_value", opened(FIVE_HD, [1]), 4),
        over_axis_1("softmax_grad", opened(FIVE_HD, [0, 1])),
        over_axis_1("bn_training_reduce", opened(FIVE_HD)),
        layer_norm(opened(FRACTAL)),
        call("trans_data", opened(FIVE_HD), {}, "NC1HWC0", "NCHW"),
        call("trans_data", MATRIX, {}, "ND", "FRACTAL_NZ"),
    ]
)
def test_layout(target, call):
    target.check(call, elements=30_000)


@pytest.mark.sampled(llvm=0.15, cuda=0.3)
@each_call(
    [
        call(ENTROPY, MATRIX, tensor((-1,)), {}, {}),
        call(ENTROPY, tensor((1, -1)), tensor((-1, 1)), {}, {}),
        call(ENTROPY, MATRIX, tensor((-1, 3)), {"shape": (-1, 1)}, {}),
        call("layer_norm", CUBE, tensor((48,)), tensor((-1,)), {}, {}, {}, 1, 2),
        call("square_sum_all", MATRIX, tensor((-1,), "float16"), {}, {}),
        case("reduce_sum_d", MATRIX, 1, {"shape": (-1, 1)}),
        case("reduce_sum_d", tensor((-1, 6)), 0, {"shape": (2, 3)}),
        case("reduce_sum_d", tensor((-1, 6), range=[(1, 2), (6, 6)]), 1, {"shape": (1, 2)}),
    ]
)
def test_inputs_and_outputs_go_together(target, call):
    target.check(call)


def test_range_is_kept(target):
    kernel = target.kernel(RANGED)
    target.check_at(kernel, [(2, 16), (9, 16), (2, 100_003), (9, 4099)])
    for shape in [(1, 16), (10, 16), (2, 15), (0, 0), (32,), (2, 16, 1)]:
        with pytest.raises(tbekit.TbeError, match=kernel.name):
            kernel(*ones(target, shape))


def test_wrong_out_is_refused_before_it_is_written(target):
    kernel = target.kernel(RANGED)
    x, *outs = ones(target, (4, 16), (3,), (5,), (4, 1))
    for out in outs:
        with pytest.raises(tbekit.TbeError, match=kernel.name):
            kernel(x, out=out)
        assert (out == 1).all()


def test_inputs_that_disagree_are_refused(target):
    kernel = target.kernel(over_axis_1("softmax_grad", tensor((-1, 8))))
    for shapes in [((3, 8), (4, 8)), ((3, 8), (1, 8)), ((0, 8), (1, 8)), ((2, 4), (2, 4))]:
        with pytest.raises(tbekit.TbeError, match=kernel.name):
            kernel(*ones(target, *shapes))


def test_size_hidden_by_padding_must_be_given(target):
    kernel = target.kernel(HIDDEN_MEAN)
    target.check_at(kernel, [(2, channels, 5, 7) for channels in (0, 1, 15, 16, 17, 32, 100)])
    (x,) = ones(target, (2, 2, 5, 7, 16))
    with pytest.raises(tbekit.TbeError, match="ori_shape"):
        kernel(x)
    for ori_shape in [(2, 16, 5, 7), (2, 33, 5, 7), (3, 19, 5, 7), (2, 19, 7, 5), (2, -1, 5, 7)]:
        with pytest.raises(tbekit.TbeError, match=kernel.name):
            kernel(x, ori_shape=ori_shape)


def test_index_of_an_empty_row_is_refused(target):
    kernel = target.kernel(case("arg_max_d", tensor((3, -1)), 1))
    with pytest.raises(tbekit.TbeError, match=kernel.name):
        kernel(*ones(target, (3, 0)))


def test_outputs_show_their_ranges():
    (output,) = validate(replace(RANGED, kwargs={"keepdims": True}))
    assert (output["shape"], output["range"]) == ((-1, 1), [(2, 9), (1, 1)])
    (output,) = validate(case("softmax_v2", tensor((-1, 4), range=[(7, 7), (4, 4)]), 1))
    assert output["shape"] == (7, 4)


def ranged(*pairs):
    return case("reduce_sum_d", tensor((-1, 8), range=pairs), 1)


@pytest.mark.parametrize(
    ("faulty", "cause"),
    [
        (case("reduce_sum_d", tensor((-2,)), 0), "unknown rank"),
        (case("softmax_v2", tensor((4, -2)), 0), "unknown rank"),
        (case("reduce_sum_d", FIVE_HD | {"ori_shape": (-2,)}, 0), "unknown rank"),
        (case("reduce_sum_d", tensor((-3, 8)), 0), "negative"),
        (ranged((1, 4)), "range"),
        (ranged((5, 4), (8, 8)), "range"),
        (ranged((-1, 4), (8, 8)), "range"),
        (ranged((None, 4), (8, 8)), "range"),
        (ranged((1, 4.5), (8, 8)), "range"),
        (ranged((1, 2, 3), (8, 8)), "range"),
        (ranged(1, 8), "range"),
        (ranged((1, 4), (1, 7)), "range"),
        (ranged((2**40, None), (8, 8)), "too many"),
        (case("reduce_sum_d", FIVE_HD | {"shape": (-1, 2, 5, 7, 16)}, 0), "disagrees"),
        (case("reduce_sum_d", opened(FIVE_HD) | {"shape": (-1,) * 5}, 0), "C0"),
        (case("arg_max_d", tensor((-1,), range=[(0, 0)]), 0), "empty"),
        (call("softmax_grad", tensor((-1,), range=[(1, 4)]), tensor((5,)), {}), "shape"),
        (call("softmax_grad", MATRIX, tensor((-1,)), {}), "shape"),
    ],
    ids=label,
)
def test_refusal(faulty, cause):
    with pytest.raises(tbekit.TbeError, match=f"^{faulty.op}: .*{cause}"):
        validate(faulty)


@pytest.mark.parametrize(("rows", "invariant"), [(-1, False), (4, True)])
def test_tuning_is_refused(ops, tmp_path, rows, invariant):
    with (
        pytest.raises(tbekit.TbeError, match="tune"),
        tbekit.build_config(kernel_dir=tmp_path, tune=True, batch_invariant=invariant),
    ):
        ops.reduce_sum_d(tensor((rows, 8)), {}, [1])
