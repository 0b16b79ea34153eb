"""Every operator with every type and option, against the reference."""

import random

import pytest

from harness.calls import (
    ARG_OPS,
    INPUT_DTYPES,
    NUMBERS,
    QUANTIZED_OPS,
    SOFTMAX_OPS,
    case,
    each_call,
    tensor,
)
from harness.generators import random_axes, random_call, random_plain

RANDOM_CASES = 100
UINT8 = {"dtype": "uint8", "scale": 0.06, "zero_point": 131}
INT8 = {"dtype": "int8", "scale": 0.11, "zero_point": -7}
ROWS_COLUMNS_WHOLE = (((37, 203), 1), ((5, 41, 67), 1), ((70001,), 0))


def pytest_generate_tests(metafunc):
    if "number" in metafunc.fixturenames:
        sweep = metafunc.config.option.sweep
        marks = [] if sweep else [pytest.mark.sampled(cuda=0.25)]
        numbers = [pytest.param(n, marks=marks) for n in range(sweep or RANDOM_CASES)]
        metafunc.parametrize("number", numbers)


def test_random_call(target, number):
    target.check(random_call(random.Random(f"{target.seed} {number}")))


@pytest.mark.sampled(cuda=0.35)
@pytest.mark.parametrize(
    ("op", "dtype"), [(op, dtype) for op, dtypes in INPUT_DTYPES.items() for dtype in dtypes]
)
def test_input_type(target, op, dtype):
    rng = random.Random(f"{target.seed} {op} {dtype}")
    x = random_plain(rng, dtype)
    target.check(case(op, x, random_axes(rng, op, x)))


@pytest.mark.sampled(llvm=0.15, cuda=0.04)
@each_call(
    case(op, tensor((29, 45), dtype), 1, out)
    for op in ("reduce_sum_d", "reduce_mean_d", "reduce_prod_d", "reduce_max_d", "reduce_l2_d")
    for dtype in INPUT_DTYPES[op]
    for out in NUMBERS
    if out != dtype
)
def test_output_type(target, call):
    target.check(call)


@pytest.mark.sampled(cuda=0.3)
@each_call(
    [
        *(case(op, tensor((9, 77), "float16"), 1, "int64") for op in ARG_OPS),
        *(case(op, tensor((9, 77), "float16"), 1, "float32") for op in SOFTMAX_OPS),
        *(case(op, tensor((9, 77), "float32"), 1, "bfloat16") for op in SOFTMAX_OPS),
        case("reduce_any_d", tensor((9, 77), "int8"), 1, "float32"),
        case("reduce_all_d", tensor((9, 77), "uint8"), 0, "bool"),
        *(case("lp_norm", tensor((9, 77)), [1], p=p) for p in (0, 1, 3, 0.5, "inf", "-inf")),
        *(case("lp_norm", tensor((9, 77), "float16"), [0], p=p) for p in (2**31 - 1, -(2**31), 4)),
        *(case("lp_norm", tensor((9, 77)), [1], p=p, epsilon=0) for p in (-1, -2.5, -9)),
        case("lp_norm", tensor((9, 0), "float64"), [1], p=-2),
        case("lp_norm", tensor((9, 77)), [1], p=1 - 2**31),
        case("lp_norm", tensor((9, 77)), [1], epsilon=8.5),
        *(case("reduction", tensor((9, 7, 11)), 1, operation=n, coeff=-1.5) for n in (1, 2, 3, 4)),
        *(case(op, tensor((9, 77)), 1, beta=beta) for op in SOFTMAX_OPS for beta in (0.37, 5, -2)),
        case("bias_add_grad", tensor((4, 19, 5, 6)), "NCHW"),
        case("bias_add_grad", tensor((4, 5, 6, 19)), "NHWC"),
        *(
            case(op, tensor((33, 1031)), axis, impl_mode="high_precision")
            for op, axis in (("reduce_sum_d", 0), ("reduce_mean_d", 1), ("softmax_v2", 1))
        ),
    ]
)
def test_option(target, call):
    target.check(call)


@pytest.mark.sampled(cuda=0.35)
@each_call(
    case(op, tensor(shape, **source), axis)
    for op in QUANTIZED_OPS
    for source in (UINT8, INT8)
    for shape, axis in ROWS_COLUMNS_WHOLE
)
def test_quantized(target, call):
    target.check(call)


@pytest.mark.sampled(llvm=0.6, cuda=0.2)
@each_call(
    case(op, tensor((37, 50), **source), 1, out)
    for op in QUANTIZED_OPS
    for source, out in (
        (UINT8, {"dtype": "int8", "scale": 0.09, "zero_point": 20}),
        (INT8, {"dtype": "uint8", "scale": 0.003, "zero_point": 100}),
        (UINT8, "float32"),
        (INT8, "float16"),
        ({"dtype": "float32"}, UINT8),
    )
)
def test_quantized_conversion(target, call):
    target.check(call)


@each_call(
    [
        case("softmax_v2", tensor((37, 50), **UINT8), 1, beta=2.5),
        case("softmax_v2", tensor((37, 50), **INT8), 0, beta=-0.5),
        case("log_softmax_v2", tensor((37, 50), **INT8), 1, beta=0.4),
        case("arg_max_d", tensor((37, 50), **UINT8), 1),
    ]
)
def test_quantized_option(target, call):
    target.check(call)
