"""Changes of layout."""

from dataclasses import replace
from typing import Any

from tvm import te

from tbekit.descriptors import dtypes
from tbekit.descriptors.attributes import is_integer
from tbekit.descriptors.layouts import BLOCKED_FORMATS, Layout, make_layout, parse_format
from tbekit.descriptors.shapes import parse_dynamic_shape, parse_shape, shown
from tbekit.descriptors.tensors import TensorSpec, parse_quantization, parse_tensor
from tbekit.dsl.stages import extents
from tbekit.errors import TbeError
from tbekit.ops.entry import Operator, Statement
from tbekit.ops.operands import output_fields
from tbekit.schedules.blocked import blocked_as_plain, plain_as_blocked


def trans_data_compute(x: te.Tensor, layout: Layout, towards_layout: bool) -> te.Tensor:
    """A row-major logical tensor as `layout` stores it, or the other way round."""
    return plain_as_blocked(x, layout) if towards_layout else blocked_as_plain(x, layout)


@Operator
def trans_data(
    src: Any,
    dst: Any,
    src_format: str,
    dst_format: str,
    groups: int = 1,
    kernel_name: str = "trans_data",
) -> Statement:
    """Convert between a plain and a blocked layout, or two plain ones. Padding becomes zeros."""
    old, new = parse_format(src_format, "src_format"), parse_format(dst_format, "dst_format")
    if not is_integer(groups) or groups != 1:
        raise TbeError(f"groups {groups!r} is not supported; use 1")
    if old in BLOCKED_FORMATS and new in BLOCKED_FORMATS:
        raise TbeError(f"{old} cannot become {new} in one step; go through a plain format")
    given, wanted = output_fields(src, "src"), output_fields(dst, "dst")
    if parse_format(given.get("format"), "src format", default=old) not in (old, "ND"):
        raise TbeError(f"src format {given['format']!r} disagrees with src_format {old!r}")
    plain = {} if old in BLOCKED_FORMATS else {"ori_format": old}
    source = parse_tensor({**given, "format": old, **plain}, "src")
    if dtypes.parse_dtype(wanted.get("dtype") or source.dtype, "dst dtype") != source.dtype:
        raise TbeError(f"dst dtype {wanted['dtype']!r} differs from src's; use {source.dtype}")
    if parse_quantization(wanted, source.dtype, "dst") not in (None, source.quantization):
        raise TbeError("dst's scale and zero_point differ from src's; leave them out")

    x = te.placeholder(extents(source.shape), source.dtype, name="src")
    if old in BLOCKED_FORMATS:
        result = _in_plain_format(source, new)
        layout = make_layout(old, result.shape, new, source.shape[-1])
        if layout.shape != source.shape:
            raise TbeError(f"{old} from {source.ori_format} cannot become {new}")
    else:
        result = _in_format(source, new, wanted)
        layout = result.layout
    if (asked := _asked_shape(wanted)) not in (None, shown(result.shape)):
        raise TbeError(
            f"dst shape {asked} disagrees with src, which {new} stores as {shown(result.shape)}"
        )
    output = trans_data_compute(x, layout, towards_layout=old not in BLOCKED_FORMATS)
    return Statement({x: source}, {output: result})


def _asked_shape(dst: Any) -> tuple[int, ...] | None:
    shape = dst.get("shape")
    return None if shape is None else shown(parse_dynamic_shape(shape, None, "dst"))


def _in_plain_format(source: TensorSpec, format: str) -> TensorSpec:
    shape = make_layout(format, source.ori_shape, source.ori_format, block=1).shape
    return replace(source, shape=shape, format=format, ori_shape=shape, ori_format=format)


def _in_format(source: TensorSpec, format: str, wanted: Any) -> TensorSpec:
    asked = _asked_shape(wanted)
    block = max(asked[-1], 1) if asked else 32 if dtypes.itemsize(source.dtype) == 1 else 16
    shape = make_layout(format, source.shape, source.format, block).shape
    permuted = len(shape) == len(format) and sorted(format) == sorted(source.format)
    if (
        format not in (*BLOCKED_FORMATS, "ND")
        and source.format not in ("ND", format)
        and not permuted
    ):
        raise TbeError(f"src of shape {source.shape} cannot go from {source.format} to {format}")
    return replace(source, shape=parse_shape(shape, "dst shape"), format=format)
