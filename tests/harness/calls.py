"""Calls of entry points, as data that needs no compiler."""

import hashlib
import importlib
import math
from dataclasses import dataclass, field

import pytest

from tbekit.reference.formats import Format
from tbekit.reference.tensors import read_tensor

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("int8", "uint8", "int32", "int64")
NUMBERS = FLOATS + INTEGERS
DTYPES = (*NUMBERS, "bool")

ARG_OPS = ("arg_max_d", "arg_min_d", "arg_max_with_value", "arg_min_with_value")
SOFTMAX_OPS = ("softmax_v2", "log_softmax_v2")
QUANTIZED_OPS = (*SOFTMAX_OPS, "reduce_sum_d", "reduce_mean_d", "reduce_max_d", "reduce_min_d")
# The input types of every operator that `case` can call.
INPUT_DTYPES = {
    **dict.fromkeys(("reduce_sum_d", "reduce_mean_d", "reduce_max_d", "reduce_min_d"), DTYPES),
    **dict.fromkeys(("reduce_any_d", "reduce_all_d", *ARG_OPS), DTYPES),
    **dict.fromkeys(("reduce_prod_d", "reduce_l1_d", "reduce_l2_d", "bias_add_grad"), NUMBERS),
    **dict.fromkeys(("reduce_sum_square_d", "square_sum_v1", "euclidean_norm_d"), NUMBERS),
    **dict.fromkeys(("reduce_log_sum_d", "reduce_log_sum_exp_d", "lp_norm"), FLOATS),
    **dict.fromkeys(("l2_loss", "custom_l2_loss", "reduction", *SOFTMAX_OPS), FLOATS),
}
# How many outputs each operator of test_fused_operators.py has.
FUSED_OPS = {
    "softmax_grad": 1,
    "log_softmax_grad": 1,
    "softmax_cross_entropy_with_logits": 2,
    "layer_norm": 3,
    "bn_training_reduce": 2,
    "square_sum_v2": 2,
    "square_sum_all": 2,
}


@dataclass(frozen=True)
class Call:
    op: str
    args: tuple
    kwargs: dict = field(default_factory=dict)
    batch_invariant: bool = False

    def __str__(self):
        """The Python expression, ready to paste."""
        keywords = (f"{name}={value!r}" for name, value in sorted(self.kwargs.items()))
        text = f"ops.{self.op}({', '.join([*map(repr, self.args), *keywords])})"
        return "with build_config(batch_invariant=True): " * self.batch_invariant + text

    @property
    def kernel_name(self):
        return f"{self.op}_{hashlib.sha256(str(self).encode()).hexdigest()[:16]}"

    @property
    def entry_point(self):
        return getattr(importlib.import_module("tbekit.ops"), self.op)


def call(op, *args, **kwargs):
    return Call(op, args, kwargs)


def tensor(shape, dtype="float32", **fields):
    return {"shape": tuple(shape), "dtype": dtype, **fields}


def blocked(format, ori_shape, ori_format, dtype="float32", block=16, **fields):
    """The dict of a logical tensor stored in `format`, with C0 = `block`."""
    shape = Format(format, ori_shape, ori_format, block).shape
    return tensor(shape, dtype, format=format, ori_shape=ori_shape, ori_format=ori_format, **fields)


def opened(x, axes=None):
    """The dict `x` with -1 for some of its logical axes; for all of them by default."""
    form = read_tensor(x).format
    axes = range(len(form.ori_shape)) if axes is None else axes
    # Each axis's first place holds its extent, or its number of blocks.
    places = [form.owners.index(axis) for axis in axes]
    shapes = {"shape": tuple(-1 if p in places else n for p, n in enumerate(x["shape"]))}
    if "ori_shape" in x:
        shapes["ori_shape"] = tuple(-1 if a in axes else n for a, n in enumerate(x["ori_shape"]))
    return x | shapes


def case(op, x, axes=None, out=None, **kwargs):
    """A call of any operator on tensor dict `x`. `out` is the output's dict or dtype.

    `axes` goes to the parameter that says what is reduced: for bias_add_grad, the data format.
    """
    y = {"dtype": out} if isinstance(out, str) else out or {}
    match op:
        case "custom_l2_loss":
            return call(op, x["shape"], x["dtype"], need_build=True)
        case "l2_loss":
            return call(op, x, y, **kwargs)
        case "arg_max_with_value" | "arg_min_with_value":
            return call(op, x, y, {}, axes, **kwargs)
        case "reduction":
            return call(op, x, y, axis=axes, **kwargs)
        case "lp_norm":
            return call(op, x, y, axes=axes, **kwargs)
    return call(op, x, y, axes, **kwargs)


def layer_norm(x, norm_axis=-1, params_axis=-1, **options):
    weights = tensor(x.get("ori_shape", x["shape"])[params_axis:], x["dtype"])
    return call("layer_norm", x, weights, weights, {}, {}, {}, norm_axis, params_axis, **options)


def over_axis_1(op, x):
    """A call of any operator, fused or not, with 1 as its axis if it takes one."""
    if op not in FUSED_OPS:
        return case(op, x, "NHWC" if op == "bias_add_grad" else [1] if op == "square_sum_v1" else 1)
    if op == "layer_norm":
        return layer_norm(x, 1)
    inputs = [x] if op in ("bn_training_reduce", "square_sum_v2") else [x, x]
    axis = [1] if op in ("softmax_grad", "log_softmax_grad", "square_sum_v2") else []
    return call(op, *inputs, *[{}] * FUSED_OPS[op], *axis)


def label(value):
    """A short test id for a call, a tensor dict or a shape."""
    if isinstance(value, Call):
        parts = [*filter(lambda arg: arg != {}, value.args), value.kwargs]
        return "-".join(filter(None, [value.op, *map(label, parts)]))
    if isinstance(value, dict):
        return "-".join(map(label, value.values()))
    if isinstance(value, tuple | list):
        return ("x" if isinstance(value, tuple) else ",").join(map(label, value)) or "none"
    return f"{value:g}" if isinstance(value, float) and math.isfinite(value) else str(value)


def each_call(calls):
    """Run a test once for each distinct call, as its parameter `call`."""
    return pytest.mark.parametrize("call", [*{str(c): c for c in calls}.values()], ids=label)
