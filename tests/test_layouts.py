"""Blocked and permuted layouts, with NaN or junk as padding."""

import numpy as np
import pytest

from harness.calls import SOFTMAX_OPS, blocked, call, case, each_call, tensor

# Each with the physical axes of its cut dimension, which is never a whole number of blocks.
LAYOUTS = [
    (("NC1HWC0", (2, 19, 5, 7), "NCHW"), 16, [1, 4]),
    (("NC1HWC0", (2, 5, 7, 3), "NHWC"), 8, [1, 4]),
    (("NC1HWC0", (3, 70, 20, 21), "NCHW"), 32, [1, 4]),
    (("NC1DHWC0", (2, 11, 3, 4, 5), "NCDHW"), 8, [1, 5]),
    (("NDC1HWC0", (2, 3, 4, 5, 37), "NDHWC"), 16, [2, 5]),
    (("FRACTAL_NZ", (3, 21, 35), "ND"), 16, [1, 4]),
]
REDUCTIONS = [
    ("reduce_mean_d", "float16"),
    ("reduce_max_d", "float32"),
    ("reduce_prod_d", "float32"),
    ("reduce_min_d", "int8"),
    ("reduce_all_d", "bool"),
    ("reduce_log_sum_exp_d", "float32"),
]
PADDED = blocked("NC1HWC0", (2, 19, 5, 7), "NCHW")
NZ = blocked("FRACTAL_NZ", (3, 21, 35), "ND")
PERMUTED = blocked("NHWC", (2, 19, 5, 7), "NCHW")
QUANTIZED = blocked("NC1HWC0", (2, 37, 5, 7), "NCHW", "uint8", 32, scale=0.05, zero_point=9)


def reductions(operators):
    for layout, block, cut in LAYOUTS:
        for op, dtype in operators:
            x = blocked(*layout, dtype, block)
            others = [axis for axis in range(len(x["shape"])) if axis not in cut]
            for axes in (cut, others, cut[:1], cut[1:], []):
                yield case(op, x, axes)


@pytest.mark.sampled(cuda=0.3)
@each_call(reductions([("reduce_mean_d", "float32")]))
def test_mean_counts_no_padding(target, call):
    target.check(call)


@pytest.mark.sampled(llvm=0.15, cuda=0.04)
@each_call(reductions(REDUCTIONS))
def test_reduction_over_physical_axes(target, call):
    target.check(call)


@pytest.mark.sampled(llvm=0.4, cuda=0.15)
@each_call(
    case(op, blocked(*layout, dtype, block), axis)
    for layout, block, _ in LAYOUTS
    for op, dtype in zip(SOFTMAX_OPS, ("float32", "float16"), strict=True)
    for axis in range(len(layout[1]))
)
def test_softmax_over_original_axes(target, call):
    target.check(call)


@pytest.mark.sanitizer
@each_call(
    [
        case("reduce_sum_d", PADDED, [1, 4], keepdims=True),
        case("reduce_min_d", PADDED, [2, 3], keepdims=True),
        case("softmax_v2", PADDED, 1),
        case("softmax_v2", NZ, -1),
        case("softmax_v2", QUANTIZED, 1),
    ]
)
def test_common_blocked_call(target, call):
    target.check(call)


@pytest.mark.sampled(cuda=0.35)
@each_call(
    [
        *(case("arg_max_with_value", PADDED, axis) for axis in (1, 2, 4)),
        case("arg_min_d", blocked("NC1HWC0", (2, 3, 5, 7), "NCHW", "int32"), 1),
        case("reduce_sum_d", blocked("NC1HWC0", (2, 32, 5, 7), "NCHW"), [1, 4]),
        case("reduce_sum_d", blocked("NC1HWC0", (2, 7, 5, 7), "NCHW", block=3), [1, 4]),
        case("reduce_mean_d", QUANTIZED, [2, 3]),
        case("reduce_mean_d", QUANTIZED, [1, 4]),
        case("log_softmax_v2", QUANTIZED, 2),
        case("softmax_v2", blocked("NC1HWC0", (19, 6), "NCHW"), 0),
        case("softmax_v2", blocked("NC1HWC0", (4, 6, 19), "NHWC"), -1),
        case("softmax_v2", NZ, [1, 2]),
        case("softmax_v2", PERMUTED, 1),
        case("reduce_sum_d", PERMUTED, 1),
        case("reduction", PADDED, 1, operation=4),
        case("reduction", PADDED, 2, operation=2),
        case("square_sum_v1", NZ, [1]),
        case("square_sum_v1", PADDED, [1, 4]),
        case("bias_add_grad", PADDED, "NCHW"),
        case("bias_add_grad", blocked("NDC1HWC0", (2, 3, 4, 5, 37), "NDHWC"), "NHWC"),
        case("bias_add_grad", NZ, "NHWC"),
        case("lp_norm", PADDED, [2, 3], p="-inf"),
        case("lp_norm", blocked("FRACTAL_NZ", (8, 13), "ND", "bfloat16", 32), [2, 3], p=1.5),
        case("l2_loss", NZ),
        *(case(op, NZ, [2, 3]) for op in ("reduce_mean_d", "reduce_log_sum_exp_d")),
        case("reduce_prod_d", blocked("FRACTAL_NZ", (1, 35), "ND", "int32"), [1, 2]),
        case("arg_min_with_value", blocked("FRACTAL_NZ", (13, 35), "ND"), 2),
    ]
)
def test_operator_on_a_layout(target, call):
    target.check(call)


@pytest.mark.sampled(cuda=0.3)
@each_call(
    case(op, blocked("FRACTAL_NZ", (2, 251, 533), "ND", dtype, block), [1, 4])
    for op, dtype, block in [
        ("reduce_max_d", "bfloat16", 8),
        ("reduce_mean_d", "float16", 16),
        ("reduce_mean_d", "int8", 8),
        ("reduce_prod_d", "float16", 8),
        ("reduce_all_d", "bool", 16),
    ]
)
def test_many_blocks_before_the_padded_one(target, call):
    target.check(call)


def conversions():
    types = ("float32", "float16", "int8", "bfloat16", "int64", "bool")
    for ((format, shape, plain), block, _), dtype in zip(LAYOUTS, types, strict=True):
        stored = blocked(format, shape, plain, dtype, block)
        yield call("trans_data", tensor(shape, dtype, format=plain), stored, plain, format)
        yield call("trans_data", stored, {}, format, plain)
    nchw = tensor((2, 37, 5, 7), "uint8", format="NCHW")
    yield call("trans_data", nchw, {}, "NCHW", "NC1HWC0")
    yield call("trans_data", nchw, {}, "NCHW", "NHWC")
    yield call("trans_data", PADDED, {}, "NC1HWC0", "NHWC")
    yield call("trans_data", tensor((2, 3, 4, 5, 6), format="NDHWC"), {}, "NDHWC", "NCDHW")


@pytest.mark.sampled(cuda=0.4)
@each_call(conversions())
def test_trans_data(target, call):
    target.check(call)


def test_blocking_then_reducing_equals_reducing(target):
    x = np.random.default_rng(0).standard_normal(PADDED["ori_shape"], np.float32)
    block, reduce = target.kernels(
        call("trans_data", tensor(x.shape, format="NCHW"), PADDED, "NCHW", "NC1HWC0"),
        case("reduce_max_d", PADDED, [1, 4]),
    )
    np.testing.assert_array_equal(target.run(reduce, *target.run(block, x))[0], x.max(1))


@each_call(
    case("reduce_max_d", blocked("NC1HWC0", ori_shape, "NCHW"), axes)
    for ori_shape, axes in [((3, 19, 0, 2), [2]), ((3, 0, 2, 2), [1, 4]), ((3, 0, 2, 2), [1])]
)
def test_reduction_over_nothing_leaves_padding_zero(target, call):
    target.check(call)
