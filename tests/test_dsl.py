"""An operator file in TBE's style, the build's config, and the checks and helpers around them."""

import importlib

import numpy as np
import pytest

import tbekit
from harness.calls import blocked, tensor
from harness.graphs import graph

# Only the imports differ from a file for TBE's 2020 release.
OPERATOR_FILE = """
from tbekit import dsl as generic
from tbekit import te, tvm
from tbekit.dsl import fusion_manager, util
from tbekit.dsl import platform as tbe_platform

@fusion_manager.register("scaled_distance")
def scaled_distance_compute(x, y, output, scale, kernel_name="scaled_distance"):
    dtype = x.dtype.lower()
    shape = util.produce_shapes(util.shape_to_list(x.shape), util.shape_to_list(y.shape))[2]
    if tbe_platform.cce_conf.api_check_support("te.lang.cce.vsqrt", "float32"):
        x, y = te.lang.cce.cast_to(x, "float32"), te.lang.cce.cast_to(y, "float32")
    gap = te.lang.cce.vsub(te.lang.cce.broadcast(x, shape), te.lang.cce.broadcast(y, shape))
    total = te.lang.cce.sum(te.lang.cce.vmul(gap, gap), axis=len(shape) - 1)
    result = te.lang.cce.vmuls(te.lang.cce.vsqrt(total), tvm.const(scale, dtype=total.dtype))
    return te.lang.cce.cast_to(result, dtype)

@util.check_input_type(dict, dict, dict, (int, float), str)
def scaled_distance(x, y, output, scale, kernel_name="scaled_distance"):
    util.check_kernel_name(kernel_name)
    util.compare_tensor_dict_key(x, y, "dtype")
    util.check_dtype_rule(x.get("dtype"), ("float16", "float32"))
    util.check_shape_rule(x.get("shape"))
    first = tvm.placeholder(x.get("shape"), name="x", dtype=x.get("dtype").lower())
    second = tvm.placeholder(y.get("shape"), name="y", dtype=first.dtype)
    result = scaled_distance_compute(first, second, output, scale, kernel_name)
    with tvm.target.cce():
        schedule = generic.auto_schedule(result)
    config = {"name": kernel_name, "tensor_list": [first, second, result], "print_ir": False}
    te.lang.cce.cce_build_code(schedule, config)
"""


@pytest.fixture
def dsl(tmp_path):
    with tbekit.build_config(kernel_dir=tmp_path):
        yield importlib.import_module("tbekit.dsl")


def test_operator_file(dsl):
    names = {}
    exec(OPERATOR_FILE, names)
    names["scaled_distance"](tensor((2, 2), "Float16"), tensor((2,), "float16"), {}, 0.5)
    result = tbekit.load("scaled_distance")(np.float16([[4, 5], [1, 3]]), np.float16([1, 1]))
    assert (result.dtype, result.tolist()) == (np.float16, [2.5, 1])
    assert dsl.fusion_manager.get_op_compute("scaled_distance") is names["scaled_distance_compute"]
    with pytest.raises(tbekit.TbeError, match="scaled_distance: scale is a str"):
        names["scaled_distance"]({}, {}, {}, scale="1")


def test_tensor_list_orders_the_arguments(dsl):
    (a, b, unused), (gap, total) = graph("y = vsub(a, b)\ny, sum(y, 0)", *[(2,)] * 3).tensors()
    kernel = dsl.build(dsl.auto_schedule(total), {"tensor_list": [b, unused, a, total, gap]})
    results = kernel(np.float32([1, 2]), np.float32([0, 0]), np.float32([10, 30]))
    assert (kernel.name, [y.tolist() for y in results]) == ("cce_op", [[37], [9, 28]])


def test_print_ir_without_a_build(dsl, capsys, tmp_path):
    [a], [y] = graph("vexp(a)", (8,)).tensors()
    config = {"tensor_list": [a, y], "print_ir": True, "need_build": False}
    assert dsl.build(dsl.auto_schedule(y), config) is None
    assert "prim_func" in capsys.readouterr().out and not list(tmp_path.iterdir())


def test_faulty_config_is_refused(dsl):
    (a, b), [y] = graph("vadd(a, b)", (8,), (8,)).tensors()
    for config, cause in (
        ({}, "no 'tensor_list'"),
        ({"tensor_list": [a, y]}, "lacks 'b'"),
        ({"tensor_list": [a, b]}, "lacks 'compute'"),
        ({"tensor_list": [a, a, b, y]}, "twice"),
        ({"tensor_list": [a, b, y, 3]}, "int"),
        ({"tensor_list": [a, b, y], "name": "../y"}, "C identifier"),
    ):
        with pytest.raises(tbekit.TbeError, match=f"cce_build_code: .*{cause}"):
            dsl.build(dsl.auto_schedule(y), config)


def test_digest_tells_graphs_apart(dsl):
    texts = ("vsub(a, b)", "vsub(a, b)", "vsub(b, a)")
    first, again, other = (graph(t, (8,), (8,)).entry_point("k").artifact.graph for t in texts)
    assert first == again != other


@pytest.mark.parametrize(
    ("name", "args", "result"),
    [
        ("produce_shapes", ((3, 1), (2, 1, 4)), ([1, 3, 1], [2, 1, 4], [2, 3, 4])),
        ("refine_shapes_for_broadcast", ((2, 3, 1, 4, 5), (4, 5)), ([6, 20], [1, 20])),
        ("refine_shapes_for_broadcast", ((), (1, 1)), ([1], [1])),
        ("refine_shape_axes", ((2, 3, 4, 5), (-1, 2)), ([6, 20], [1])),
        ("simplify_axis_shape", ((2, 3, 4), [0, 2]), ([2, 3, 4], [0, 2])),
        ("shape_refine", ((1, 3, 1, 4),), [3, 4]),
        ("shape_refine", ((1, 3, 1, 4), [0, 3]), ([3, 4], [1])),
        ("shape_refine", ((1, 3, 1, 4), 2), ([3, 1, 4], [1])),
        ("scalar2tensor_one", ((),), [1]),
        ("axis_check", (4, -1), 3),
        ("axis_check", (4, (3, -4, 0)), [0, 3]),
        ("check_tensor_shape_size", ((2**16, 2**15),), 2**31),
        ("check_dtype", ("FLOAT16", ["Float16"]), None),
        *(
            (
                "check_and_init_5hdc_reduce_support",
                (blocked("NC1HWC0", (1, 3, 2, 2), "NCHW", t), a),
                flag,
            )
            for t, a, flag in (
                ("float16", [1, 4], True),
                ("float16", [1], False),
                ("float32", [1, 4], False),
            )
        ),
    ],
)
def test_helper(dsl, name, args, result):
    assert getattr(dsl.util, name)(*args) == result


@pytest.mark.parametrize(
    ("name", "args", "cause"),
    [
        ("check_shape_rule", ((),), "rank"),
        ("check_shape_rule", ((1,) * 9,), "rank"),
        ("check_shape_rule", ((3, 0),), "dimension"),
        ("check_shape", ((2**16, 2**15),), "size"),
        ("check_shape_size", ((4, 4), 15), "size"),
        ("check_reduce_shape_rule", ((10**5, 10**4),), "size"),
        ("check_dtype_rule", ("int8", ("float16",)), "'int8'"),
        ("check_kernel_name", ("1st",), "identifier"),
        ("broadcast_shapes", ((2, 3), (4,)), "broadcast"),
        ("axis_check", (2, [2]), "rank 2"),
        ("compare_tensor_dict_key", ({"shape": (2,)}, {"shape": [3]}, "shape"), "shape"),
    ],
)
def test_check_refuses(dsl, name, args, cause):
    with pytest.raises(tbekit.TbeError, match=cause):
        getattr(dsl.util, name)(*args)


def test_check_op_params(dsl):
    c = dsl.para_check
    axes = (c.REQUIRED_ATTR_INT, c.REQUIRED_ATTR_LIST_INT)

    @c.check_op_params(c.REQUIRED_INPUT, c.REQUIRED_OUTPUT, axes, c.OPTION_ATTR_BOOL, c.KERNEL_NAME)
    def op(x, y, axis, keep=True, kernel_name="op"):
        return axis

    good = {"x": tensor((2,)), "y": {}, "axis": [0], "keep": None}
    assert op(**good) == [0]
    for name, bad in {"x": {}, "y": 1, "axis": [0.5], "keep": "no", "kernel_name": "-"}.items():
        with pytest.raises(tbekit.TbeError, match=f"^op: {name}"):
            op(**good | {name: bad})


def test_platform_queries(dsl):
    supports = dsl.platform.api_check_support
    assert supports("te.lang.cce.vexp", "float32") and supports("tbe.dsl.reduce_sum", "int32")
    assert supports("te.lang.cce.cast_to", "f322s32") and supports("te.lang.cce.vsel", "float16")
    assert not supports("te.lang.cce.vexp", "int32") and not supports("tik.vexp", "float32")
    with tbekit.build_config(arch="sm_90"):
        assert dsl.platform.cce_conf.get_soc_spec("SOC_VERSION") == "sm_90"
    with pytest.raises(tbekit.TbeError, match="UB_SIZE"):
        dsl.platform.get_soc_spec("UB_SIZE")


def doubling(shape):
    from tbekit import dsl, tvm

    x = tvm.placeholder(shape, name="x")
    twice = dsl.vmuls(x, 2)
    return dsl, x, twice, dsl.vmuls(twice, 2)


def test_a_kernel_takes_arrays_whose_axes_the_file_merged(tmp_path):
    dsl, x, y, _ = doubling((6, 4))
    with tbekit.build_config(kernel_dir=tmp_path):
        kernel = dsl.build(dsl.auto_schedule(y), {"tensor_list": [x, y]})
    a, out = np.arange(24, dtype="float32").reshape(2, 3, 4), np.empty((2, 3, 4), "float32")
    assert np.array_equal(kernel(a), 2 * a.reshape(6, 4))
    assert np.array_equal(kernel(a, out=out), 2 * a)
    with pytest.raises(tbekit.TbeError, match="has shape"):
        kernel(a.reshape(4, 6))


def test_an_unscheduled_output_keeps_the_schedules_target(tmp_path):
    dsl, x, first, second = doubling((6, 4))
    with tbekit.build_config(arch="x86-64-v2"):
        schedule = dsl.auto_schedule(second)
    with tbekit.build_config(kernel_dir=tmp_path):
        assert dsl.build(schedule, {"tensor_list": [x, first, second]}).arch == "x86-64-v2"


def test_attrs_are_kept_and_can_be_assigned(dsl):
    from tbekit import tvm

    given = {"n": 4, "format": "NC1HWC0" * 2, "ori_shape": [2, 2], "scale": 0.5}
    x = tvm.placeholder((4,), attrs=given)
    attrs = x.op.attrs
    assert attrs == given and "n" in attrs and "m" not in attrs
    assert [attrs[key].value for key in ("n", "format", "scale")] == [4, given["format"], 0.5]
    assert [size.value for size in attrs["ori_shape"]] == [2, 2]
    y = tvm.compute((attrs["n"],), lambda i: x[i] * attrs["n"], attrs={"weights": "any"})
    z = dsl.vmuls(y, attrs["scale"])
    assert not z.op.attrs and y.op.attrs == {"weights": "any"}
    z.op.attrs["format"] = "ND"
    y.op.attrs = x.op.attrs
    del x.op.attrs["n"], y
    source = z.op.input_tensors[0]
    assert (z.op.output(0).op.attrs, source.op.attrs["n"].value) == ({"format": "ND"}, 4)
    assert list(source.op.input_tensors[0].op.attrs) == ["format", "ori_shape", "scale"]
    kernel = dsl.build(dsl.auto_schedule(z), {"tensor_list": [x, z]})
    assert kernel(np.float32([1, 2, 3, 4])).tolist() == [2, 4, 6, 8]
    with pytest.raises(tbekit.TbeError, match=r"placeholder: attrs is \[4\]"):
        tvm.placeholder((4,), attrs=[4])
