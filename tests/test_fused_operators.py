"""The operators that are written in the DSL, against the reference."""

import inspect

import numpy as np
import pytest

import tbekit
from harness.calls import (
    FLOATS,
    FUSED_OPS,
    blocked,
    call,
    each_call,
    label,
    layer_norm,
    over_axis_1,
    tensor,
)
from tbekit import reference

ENTROPY = "softmax_cross_entropy_with_logits"
PERFORMANCE = "impl_mode='high_performance'"
SIGNATURES = {
    "softmax_grad": "softmax grad_softmax grad_x axis=-1 K impl_mode='high_precision'",
    "log_softmax_grad": "input_dy input_x output_z axis=-1 K",
    ENTROPY: f"input_features input_labels output_loss output_backprop K {PERFORMANCE}",
    "layer_norm": "input_x input_gamma input_beta output_y output_mean output_variance "
    f"begin_norm_axis begin_params_axis epsilon=1e-12 K {PERFORMANCE}",
    "bn_training_reduce": "x sum square_sum K",
    "square_sum_v2": "input_x output1 output2 attr1 attr2=True K",
    "square_sum_all": "input_x input_y output_x output_y kernel_name='square_sum'",
}
X = tensor((6, 20))
PADDED = blocked("NC1HWC0", (2, 19, 5, 7), "NCHW")
FRACTAL = blocked("FRACTAL_NZ", (3, 21, 45), "ND", "float16")


@pytest.mark.parametrize("op", FUSED_OPS)
def test_signature_is_tbes(ops, op):
    positional = [
        p.name if p.default is p.empty else f"{p.name}={p.default!r}"
        for p in inspect.signature(getattr(ops, op)).parameters.values()
        if p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    assert " ".join(positional) == SIGNATURES[op].replace("K", f"kernel_name={op!r}")


@pytest.mark.sampled(llvm=0.25, cuda=0.25)
@each_call(
    over_axis_1(op, tensor(shape, dtype))
    for op in FUSED_OPS
    for number, shape in enumerate(
        [(37, 203), (501, 10), (3, 70001), (5, 21, 9, 13), (64, 768), (7, 1), (1, 33), (0, 5)]
    )
    for dtype in FLOATS[number % 2 :: 2]
)
def test_shape_and_type(target, call):
    target.check(call)


@pytest.mark.sampled(llvm=0.6, cuda=0.6)
@each_call(
    [
        *(over_axis_1(op, x) for op in FUSED_OPS if op != ENTROPY for x in [PADDED]),
        call("softmax_grad", FRACTAL, FRACTAL, {}),
        call("softmax_grad", X, X, {"dtype": "float16"}, [0, 1], impl_mode="high_performance"),
        call("bn_training_reduce", tensor((4, 5, 6, 19), "float16", format="NHWC"), {}, {}),
        call("bn_training_reduce", blocked("NDC1HWC0", (2, 19, 3, 4, 5), "NCDHW"), {}, {}),
        call("square_sum_v2", tensor((4, 33, 9)), {}, {}, [0, 2], False),
        call("square_sum_all", X, tensor((1001,), "float16"), {}, {}),
        call(ENTROPY, tensor((33, 50)), tensor((50,)), {}, {}),
        call(ENTROPY, tensor((1, 50)), tensor((33, 1)), {}, {}, impl_mode="high_precision"),
        layer_norm(FRACTAL),
        layer_norm(FRACTAL, 1, 0),
        layer_norm(tensor((5, 6, 35)), 2, 1, epsilon=0.5, impl_mode="keep_fp16"),
        layer_norm(tensor((5, 6, 35)), 0, 2, impl_mode="high_precision"),
    ]
)
def test_layout_and_option(target, call):
    target.check(call)


@pytest.mark.parametrize("op", FUSED_OPS)
def test_runs_as_one_pass(ops, op):
    stated = over_axis_1(op, tensor((64, 100)))
    assert stated.entry_point.plan(*stated.args)["steps"] == 1


@pytest.mark.sanitizer
def test_layer_norm_with_a_large_mean(target):
    kernel = target.kernel(layer_norm(tensor((4, 1000))))
    noise, gamma, beta = reference.sample_inputs(kernel)
    x = noise * np.float32([[1], [1], [0.01], [0]]) + np.float32([[1e4], [-1e6], [1e3], [1234.567]])
    results = target.run(kernel, x, gamma, beta)
    reference.compare(kernel.call, (x, gamma, beta), results)
    assert np.array_equal(results[0][-1], beta)


def test_cross_entropy_ignores_a_masked_class(target):
    kernel = target.kernel(call(ENTROPY, tensor((1, 3)), tensor((1, 3)), {}, {}))
    loss, gradient = target.run(kernel, np.float32([[2, -np.inf, 2]]), np.float32([[1, 0, 0]]))
    np.testing.assert_allclose(loss, [np.log(2)], rtol=1e-6)
    assert gradient.tolist() == [[-0.5, 0, 0.5]]


@pytest.mark.parametrize(
    ("faulty", "cause"),
    [
        (call("softmax_grad", X, tensor((6, 21)), {}), "shape"),
        (call("softmax_grad", PADDED, tensor(PADDED["shape"]), {}), "layout"),
        (call("log_softmax_grad", X, tensor((6, 20), "float16"), {}), "dtype"),
        (call(ENTROPY, X, tensor((7,)), {}, {}), "broadcast"),
        (call(ENTROPY, tensor((2, 6, 20)), X, {}, {}), "rank 2 or 4"),
        (call(ENTROPY, PADDED, PADDED, {}, {}), "NC1HWC0"),
        (call("layer_norm", X, tensor((20,)), tensor((6,)), {}, {}, {}, 1, 1), "input_beta"),
        (layer_norm(X, 2), "begin_norm_axis"),
        (layer_norm(X, epsilon=-1), "epsilon"),
        (call("bn_training_reduce", tensor((2, 3, 4), format="NCHW"), {}, {}), "channel"),
        (call("square_sum_all", X, tensor((4,), "int32"), {}, {}), "input_y dtype"),
    ],
    ids=label,
)
def test_refusal(faulty, cause):
    with pytest.raises(tbekit.TbeError, match=f"^{faulty.op}: .*{cause}"):
        tbekit.validate(faulty.entry_point, *faulty.args, **faulty.kwargs)
