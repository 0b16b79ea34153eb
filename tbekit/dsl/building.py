"""The last two lines of an operator file: its schedule and its build."""

from collections.abc import Mapping, Sequence
from typing import Any

from tvm import te

from tbekit import build as compiler
from tbekit import schedules
from tbekit.descriptors.attributes import parse_flag, parse_kernel_name
from tbekit.descriptors.dtypes import parse_dtype
from tbekit.descriptors.tensors import TensorSpec
from tbekit.dsl.tensors import named_errors, shape_from
from tbekit.errors import TbeError
from tbekit.runtime.kernel import Kernel
from tbekit.schedules import Schedule
from tbekit.schedules.limits import check_tensor_count
from tbekit.schedules.tensors import dtype_of, key_of


def _tensors(value: Any, what: str) -> list[te.Tensor]:
    tensors = list(value) if isinstance(value, list | tuple) else [value]
    if not tensors or not all(isinstance(tensor, te.Tensor) for tensor in tensors):
        kinds = ", ".join(type(tensor).__name__ for tensor in tensors) or "nothing"
        raise TbeError(f"{what} holds {kinds}; give a list of tensors")
    return tensors


@named_errors
def auto_schedule(outs: te.Tensor | Sequence[te.Tensor], option: Any = None) -> Schedule:
    """Plan the graph that ends in `outs`, for the target of the current `build_config`."""
    return schedules.auto_schedule(_tensors(outs, "outs"))


@named_errors
def cce_build_code(sch: Schedule, config_map: Mapping[str, Any] | None = None) -> Kernel | None:
    """Build and store the kernel. It takes `tensor_list`'s placeholders, and gives the rest."""
    if not isinstance(sch, Schedule):
        raise TbeError(f"sch is a {type(sch).__name__}; give the result of auto_schedule")
    if not isinstance(config_map, Mapping) or "tensor_list" not in config_map:
        raise TbeError("the config has no 'tensor_list'; give the inputs, then the outputs")
    name = parse_kernel_name(config_map.get("name", "cce_op"))
    listed = _tensors(config_map["tensor_list"], "tensor_list")
    check_tensor_count(len(listed))
    if len(set(map(key_of, listed))) < len(listed):
        raise TbeError("tensor_list holds a tensor twice; give each once")
    inputs = {t: _spec(t) for t in listed if isinstance(t.op, te.PlaceholderOp)}
    outputs = {t: _spec(t) for t in listed if not isinstance(t.op, te.PlaceholderOp)}
    _require_listed(sch, listed)
    if any(key_of(output) not in sch.buffers for output in outputs):
        # TBE's files often schedule only the last of their outputs.
        sch = schedules.auto_schedule(list(outputs), like=sch)
        _require_listed(sch, listed)
    if parse_flag(config_map.get("print_ir"), "print_ir"):
        print(compiler.lower(sch, inputs, outputs))
    if not parse_flag(config_map.get("need_build", True), "need_build"):
        return None
    return compiler.build(sch, inputs, outputs, name, None)


def _spec(tensor: te.Tensor) -> TensorSpec:
    what = f"tensor {tensor.name!r}:"
    shape = shape_from(tensor.shape, f"{what} shape")
    return TensorSpec.plain(shape, parse_dtype(dtype_of(tensor), f"{what} dtype"))


def _require_listed(schedule: Schedule, listed: Sequence[te.Tensor]) -> None:
    keys = set(map(key_of, listed))
    if missing := [op.name for op, index in schedule.buffers if (op, index) not in keys]:
        raise TbeError(
            f"tensor_list lacks {', '.join(map(repr, missing))}; "
            "give every placeholder of the graph, and every output"
        )
