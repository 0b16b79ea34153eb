"""What entry points accept, infer and refuse. Almost nothing here compiles."""

import copy
import inspect
import shutil

import ml_dtypes
import numpy as np
import pytest

import tbekit
from harness.calls import (
    ARG_OPS,
    DTYPES,
    INPUT_DTYPES,
    SOFTMAX_OPS,
    blocked,
    call,
    case,
    label,
    tensor,
)

X = tensor((2, 3, 4))
BYTES = tensor((2, 3, 4), "uint8", scale=0.5, zero_point=3)
PADDED = blocked("NC1HWC0", (2, 19, 5, 7), "NCHW")
PERFORMANCE = "impl_mode='high_performance'"
# TBE's parameters, in order. K is kernel_name, whose default is the operator's name.
SIGNATURES = {
    "custom_l2_loss": "shape dtype kernel_name='cce_tf_l2_loss' need_build=False need_print=False",
    "l2_loss": "x y K",
    "reduce_sum_d": "x y axis keepdims=None K",
    "reduce_prod_d": "x y axes keep_dims=None K",
    "reduce_mean_d": f"input_x output_y axes keepdims=None K {PERFORMANCE}",
    "reduce_max_d": "x y axis keepdims=False K",
    "reduce_min_d": "input_min output_min axis keep_dims=None K",
    "reduce_all_d": "input_data output_data axes keepdims=None K",
    **dict.fromkeys(SOFTMAX_OPS, f"input_x output_y axis=-1 K {PERFORMANCE}"),
    **dict.fromkeys(ARG_OPS[:2], "x y dimension K"),
    **dict.fromkeys(ARG_OPS[2:], "x index value dimension K"),
    "square_sum_v1": "input_x output1 attr1 attr2=True K impl_mode=None",
    "euclidean_norm_d": "input_data output_data axes=None keepdims=False K",
    "reduction": "input_x output_y operation=1 axis=0 coeff=1.0 K",
    "lp_norm": "x y p=2 axes=None keepdim=False epsilon=1e-12 K",
    "bias_add_grad": "x y data_format K",
    "trans_data": "src dst src_format dst_format groups=1 K",
    **{
        f"reduce_{mode}_d": "x y axes keepdims=None K"
        for mode in ("any", "l1", "l2", "sum_square", "log_sum", "log_sum_exp")
    },
}


def validate(call):
    return tbekit.validate(call.entry_point, *call.args, **call.kwargs)


def some_call(op, x, **options):
    return case(op, x, "NCHW" if op == "bias_add_grad" else 1, **options)


@pytest.mark.parametrize("op", SIGNATURES)
def test_signature_is_tbes(ops, op):
    parameters = inspect.signature(getattr(ops, op)).parameters.values()
    positional = [
        p.name if p.default is p.empty else f"{p.name}={p.default!r}"
        for p in parameters
        if p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    assert " ".join(positional) == SIGNATURES[op].replace("K", f"kernel_name={op!r}")


@pytest.mark.parametrize(
    ("axes", "shape"),
    [
        (0, (3, 4)),
        (-1, (2, 3)),
        ([2, 0], (3,)),
        ((1, 1, -2), (2, 4)),
        (range(1, 3), (2,)),
        (np.int64(1), (2, 4)),
        ([np.int32(0), np.uint8(1)], (4,)),
        (None, ()),
        ([], ()),
    ],
    ids=repr,
)
def test_axes(axes, shape):
    assert tuple(validate(case("reduce_sum_d", X, axes))[0]["shape"]) == shape


@pytest.mark.parametrize("spelling", ["keepdims", "keep_dims"])
@pytest.mark.parametrize(
    "op", [op for op in INPUT_DTYPES if op not in (*SOFTMAX_OPS, "custom_l2_loss")]
)
def test_both_spellings_of_keepdims(op, spelling):
    kept, dropped = (validate(some_call(op, X, **{spelling: flag}))[0] for flag in (True, False))
    assert len(kept["shape"]) == 3
    assert [n for n in kept["shape"] if n > 1] == list(dropped["shape"])


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (call("reduce_sum_d", X, None, 1), {"shape": (2, 4), "dtype": "float32"}),
        (case("reduce_sum_d", X | {"dtype": "FLOAT16", "format": "nd"}, 1), {"dtype": "float16"}),
        (case("reduce_sum_d", X | {"dtype": np.dtype("int8")}, 1), {"dtype": "int8"}),
        (case("reduce_sum_d", X | {"dtype": ml_dtypes.bfloat16}, 1), {"dtype": "bfloat16"}),
        (case("reduce_sum_d", X | {"param_type": "input"}, 1), {"shape": (2, 4)}),
        (case("reduce_sum_d", X, 1, "Int32"), {"dtype": "int32"}),
        (case("reduce_sum_d", X, 1, {"shape": [8, 1]}), {"shape": (8, 1)}),
        (case("reduce_sum_d", X, 1, X), {"shape": (2, 4)}),
        (case("reduce_sum_d", X, None, {"shape": [1]}), {"shape": (1,)}),
        (case("reduce_sum_d", tensor((3,), "bool"), 0), {"dtype": "int32"}),
        (case("reduce_mean_d", tensor((3,), "bool"), 0), {"dtype": "float32"}),
        (case("reduce_any_d", X, 1), {"dtype": "bool"}),
        (case("reduce_any_d", tensor((3,), "int8"), 0), {"dtype": "int8"}),
        (case("l2_loss", X), {"shape": ()}),
        (case("arg_max_d", X, 1, X), {"dtype": "int32"}),
        (case("arg_max_d", tensor((2**31 + 1,)), 0, "int64"), {"dtype": "int64"}),
        (case("softmax_v2", tensor((3, 1)), -1), {"shape": (3, 1)}),
        (case("reduce_sum_d", PADDED, [1, 4], keepdims=True), {"shape": (2, 1, 5, 7, 1)}),
        (case("reduce_sum_d", PADDED, [1, 4]), {"shape": (2, 5, 7)}),
        (case("softmax_v2", PADDED, 1), PADDED),
        (case("bias_add_grad", PADDED, "NCHW"), {"shape": (2, 16)}),
        (case("reduce_mean_d", BYTES, 1), {"scale": 0.5, "zero_point": 3}),
        (case("softmax_v2", BYTES, 1), {"scale": 1 / 256, "zero_point": 0}),
        (case("softmax_v2", BYTES, 1, "int8"), {"scale": 1 / 256, "zero_point": -128}),
        (case("log_softmax_v2", BYTES, 1), {"scale": 16 / 256, "zero_point": 255}),
        (case("log_softmax_v2", BYTES, 1, "int8"), {"scale": 16 / 256, "zero_point": 127}),
        (case("reduce_sum_d", tensor((1,) * 32), 31), {"shape": (1,) * 31}),
        (case("reduce_sum_d", tensor((2**20, 2**20)), 0), {"shape": (2**20,)}),
        (case("reduce_sum_d", X, 1, kernel_name="k" * 200), {"shape": (2, 4)}),
    ],
    ids=lambda value: label(value)[:60],
)
def test_inferred_output(call, expected):
    (output,) = validate(call)
    assert {key: output[key] for key in expected} == expected


@pytest.mark.parametrize("op", INPUT_DTYPES)
def test_types_without_a_meaning_are_refused(op):
    accepted = []
    for dtype in DTYPES:
        try:
            validate(some_call(op, tensor((2, 3), dtype)))
            accepted.append(dtype)
        except tbekit.TbeError as error:
            assert dtype in str(error)
    assert tuple(accepted) == INPUT_DTYPES[op]


def summing(x=X, axes=1, **options):
    return case("reduce_sum_d", x, axes, **options)


# Each with the words that its message must hold, besides the operator's name.
REFUSED = [
    (summing(axes=3), "axis; 3; -3 to 2"),
    (summing(axes=[0, -4]), "axis; -4"),
    (summing(axes=1.0), "axis; 1.0"),
    (summing(axes="1"), "axis; '1'"),
    (summing(axes=True), "axis; True"),
    (summing(axes=[[0]]), "axis; [0]"),
    (summing(keepdims="no"), "keepdims; 'no'"),
    (summing(keepdims=True, keep_dims=False), "keepdims; keep_dims"),
    (summing(impl_mode="fast"), "impl_mode; 'fast'; high_precision"),
    (summing(x=None), "x; dict"),
    (summing(x={"shape": (2, 3)}), "dtype"),
    (summing(x={"dtype": "float32"}), "shape"),
    (summing(tensor((2, 3), "float8")), "dtype; float8; float32"),
    (summing(tensor((2, 3), format="NCWH")), "format; NCWH; NCHW"),
    (summing(tensor((2, 3.0))), "shape; 3.0"),
    (summing(tensor((2, -3))), "shape; -3"),
    (summing(tensor((1,) * 33)), "33; 32"),
    (summing(tensor((2**20, 2**20 + 1))), "elements; 2**40"),
    (summing(out="complex64"), "complex64"),
    (summing(out="bool"), "bool"),
    (call("reduce_sum_d", X, [2, 4], 1), "y; dict"),
    (summing(PADDED | {"ori_shape": (2, 33, 5, 7)}), "ori_shape; (2, 33, 5, 7)"),
    (summing(PADDED | {"ori_shape": None}), "ori_shape"),
    (summing(PADDED | {"ori_format": "ND"}), "ori_format; NCHW"),
    (summing(X | {"scale": 0.5}), "scale; float32; int8"),
    (summing(BYTES | {"scale": 0}), "scale; positive"),
    (summing(BYTES | {"scale": float("nan")}), "scale; nan"),
    (summing(BYTES | {"zero_point": 256}), "zero_point; 256; 255"),
    (case("reduce_prod_d", BYTES, 1), "scale"),
    *(
        (summing(kernel_name=name), "kernel_name; identifier")
        for name in ("", "1st", "a-b", "../up", "a b", "é", "k\n", None)
    ),
    (summing(kernel_name="k" * 201), "kernel_name; 201; 200"),
    (case("softmax_v2", PADDED, 4), "axis; 4; -4 to 3"),
    (case("softmax_v2", X, 1, beta=float("inf")), "beta; inf"),
    (case("softmax_v2", X, 1, beta=0), "beta; 0"),
    (case("arg_max_d", X, [0, 1]), "dimension; [0, 1]"),
    (case("arg_max_d", tensor((3, 0)), 1), "empty"),
    (case("arg_min_with_value", tensor((0, 3)), 0), "empty"),
    (case("arg_max_d", tensor((2**31 + 1,)), 0), "int32; int64"),
    (case("lp_norm", X, p="two"), "p; two"),
    (case("lp_norm", X, p=10**400), "p; fits float32"),
    (case("lp_norm", X, epsilon=1e39), "epsilon; fits float32"),
    (case("reduce_sum_d", tensor((2,), "int8", scale=1e-40), 0), "scale; positive"),
    (call("reduce_sum_d", {"shape": (2,), "dtype": np.floating}, {}, 0), "dtype; floating"),
    (call("reduce_sum_d", X, {}, range(10**12)), "axis; out of range"),
    (case("softmax_v2", X, 1, beta=0), "beta; non-zero"),
    (case("lp_norm", X, p="two"), "p; two"),
    (case("reduction", X, 0, operation=5), "operation; 5"),
    (case("reduction", X, 0, coeff="1"), "coeff"),
    (case("bias_add_grad", X, "CHW"), "data_format; CHW"),
    (call("custom_l2_loss", (2, 3), "int8"), "dtype; int8"),
    (call("reduce_sum_d", {**X, "format": np.array([1, 2])}, {}, 0), "format; not supported"),
    (call("trans_data", PADDED, {"shape": (2, 5, 7, 19)}, "NC1HWC0", "NCHW"), "dst shape"),
    (call("trans_data", X, {}, "ND", "ZZ"), "dst_format; ZZ"),
    (call("trans_data", X, {}, "ND", "NC1HWC0"), "NC1HWC0"),
    (call("trans_data", PADDED, {}, "NC1HWC0", "NCHW", 2), "groups; 2"),
]


@pytest.mark.parametrize(("call", "words"), REFUSED, ids=[words for _, words in REFUSED])
def test_bad_input_is_refused_with_its_cause(call, words, tmp_path):
    with pytest.raises(tbekit.TbeError) as validating:
        validate(call)
    with tbekit.build_config(kernel_dir=tmp_path), pytest.raises(RuntimeError) as building:
        call.entry_point(*call.args, **call.kwargs)
    message = str(validating.value)
    assert [word for word in (call.op, *words.split("; ")) if word not in message] == [], message
    assert str(building.value) == message
    assert not list(tmp_path.iterdir())


def test_dicts_are_never_changed(ops, tmp_path):
    arguments = ({"shape": [2, 3], "dtype": "FLOAT32", "other": [1]}, {"shape": [2, 3]}, [-1, 1])
    before = copy.deepcopy(arguments)
    with tbekit.build_config(kernel_dir=tmp_path):
        ops.reduce_sum_d(*arguments)
    assert arguments == before


@pytest.mark.parametrize("need_print", [False, True])
@pytest.mark.parametrize("need_build", [False, True])
def test_custom_l2_loss_flags(ops, tmp_path, monkeypatch, capsys, need_build, need_print):
    monkeypatch.chdir(tmp_path)
    kernel = ops.custom_l2_loss((2, 3), "float32", need_build=need_build, need_print=need_print)
    assert ("prim_func" in capsys.readouterr().out) == need_print
    if need_build:
        assert kernel(np.full((2, 3), 2, np.float32)) == 12
        assert (tmp_path / "kernel_meta" / "cce_tf_l2_loss.json").exists()
    else:
        assert kernel is None
        assert not list(tmp_path.iterdir())


def test_no_c_compiler(ops, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with tbekit.build_config(kernel_dir=tmp_path), pytest.raises(tbekit.TbeError, match="C comp"):
        ops.reduce_sum_d(X, {}, 1)


def test_no_cuda_compiler(ops, tmp_path, monkeypatch):
    for tool in ("cc", "gcc", "ld", "as"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    for variable in ("PATH", "CUDA_HOME"):
        monkeypatch.setenv(variable, str(tmp_path))
    config = tbekit.build_config(target="cuda", arch="sm_90", kernel_dir=tmp_path)
    with config, pytest.raises(tbekit.TbeError, match="nvcc"):
        ops.reduce_sum_d(X, {}, 1)


def test_an_output_shape_with_kept_axes_keeps_the_layout():
    [y] = validate(call("reduce_sum_d", PADDED, {"shape": (2, 2, 1, 1, 16)}, [2, 3]))
    assert (y["format"], y["ori_shape"]) == ("NC1HWC0", (2, 19, 1, 1))
