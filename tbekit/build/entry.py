"""The exported function of a kernel: it checks its tensors, then starts the work."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tbekit.descriptors.dtypes import itemsize
from tbekit.descriptors.sizes import round_up
from tbekit.descriptors.tensors import TensorSpec
from tbekit.schedules.control import Expr, bind, equal, view, when
from tbekit.schedules.nodes import Buffer
from tbekit.schedules.program import Program

# TVM's numbers for the fields of a DLTensor and of a tvm-ffi argument.
_DATA, _SHAPE, _STRIDES, _RANK, _TYPE_CODE, _TYPE_BITS, _TYPE_LANES, _BYTE_OFFSET = range(1, 9)
_DEVICE_ID, _DEVICE_TYPE, _ARGUMENT_KIND, _ARGUMENT_VALUE = 9, 10, 13, 15
_BARE_TENSOR, _TENSOR_OBJECT, _OBJECT_HEADER_BYTES = 7, 70, 24
_DEVICE_TYPES = {"llvm": 1, "cuda": 2}
_ALIGNMENTS = {"llvm": 1, "cuda": 16}
# A call is an array of addresses: these for the launcher's own use, then one for each tensor.
_SCRATCH_SLOT, _LAUNCHER_SLOTS = 0, 3


@dataclass(frozen=True)
class Argument:
    spec: TensorSpec
    buffer: Buffer | None  # None if the graph never reads it
    is_output: bool


class Call:
    """Where the buffers of a program are found, given the array that describes one call."""

    def __init__(self, program: Program, arguments: Sequence[Argument]) -> None:
        self.program = program
        self.arguments = [argument for argument in arguments if argument.spec.size]
        self._places: dict[Buffer | None, tuple[int, int]] = {
            argument.buffer: (slot, 0)
            for slot, argument in enumerate(self.arguments, _LAUNCHER_SLOTS)
        }
        self.scratch_bytes = 0
        for buffer in program.scratch:
            self._places[buffer] = _SCRATCH_SLOT, self.scratch_bytes
            self.scratch_bytes += round_up(buffer.size * itemsize(buffer.dtype), 256)

    def address(self, call: Expr, buffer: Buffer) -> Expr:
        slot, offset = self._places[buffer]
        return bind(view(call, "int64")[slot] + offset)


def extern(name: str, *args: Any) -> None:
    """Call a function of the launcher, and pass on its error. Numbers are passed as int64."""
    typed = (tirx.const(arg, "int64") if isinstance(arg, int) else arg for arg in args)
    for _ in when(T.call_extern("int32", name, *typed) < 0):
        T.evaluate(tirx.call_intrin("int32", "tirx.tvm_throw_last_error"))


def function(name: str, parameters: Mapping[str, str], body: Callable[..., None]) -> Any:
    """A C function that returns 0, or -1 on an error. Parameters map names to types."""
    with IRBuilder() as builder, T.prim_func():
        T.func_name(name)
        T.func_attr({"global_symbol": name})
        T.func_ret(tirx.const(0, "int32").ty)
        variables = [
            T.arg(label, T.handle() if dtype == "handle" else tirx.Var(label, dtype))
            for label, dtype in parameters.items()
        ]
        body(*variables)
        T.Return(tirx.const(0, "int32"))
    return builder.get()


def entry_functions(call: Call) -> dict[str, Any]:
    """`run`, and `run_bits` for frameworks that can pass bfloat16 only as uint16."""
    names = {"__tvm_ffi_run": "bfloat16"}
    if call.program.target == "llvm" and any(a.spec.dtype == "bfloat16" for a in call.arguments):
        names["__tvm_ffi_run_bits"] = "uint16"
    parameters = {"module": "handle", "args": "handle", "count": "int32", "result": "handle"}
    return {
        name: function(name, parameters, lambda _, args, count, __, d=d: _run(call, args, count, d))
        for name, d in names.items()
    }


def _run(call: Call, args: Expr, count: Expr, bfloat16_as: str) -> None:
    target, arguments = call.program.target, call.arguments
    signature = ", ".join(f"{a.spec.dtype}{list(a.spec.shape)}" for a in arguments)

    def require(*conditions: Expr) -> None:
        for _ in when(tirx.Not(reduce(tirx.And, conditions))):
            extern("tbekit_refuse", tvm.ir.StringImm(refusal))

    refusal = f"this {target} kernel takes contiguous, separate tensors on one device: {signature}"
    require(equal(count, len(arguments)))
    slots = T.alloc_buffer((_LAUNCHER_SLOTS + len(arguments),), "int64")
    devices = []
    spans: list[tuple[Argument, Expr, Expr]] = []
    for place, argument in enumerate(arguments):
        spec = argument.spec
        tensor = _checked_tensor(args, place, spec, bfloat16_as, require)
        start = tirx.reinterpret("int64", T.tvm_struct_get(tensor, 0, _DATA, "handle"))
        start = bind(start + T.tvm_struct_get(tensor, 0, _BYTE_OFFSET, "uint64").astype("int64"))
        devices.append(bind(T.tvm_struct_get(tensor, 0, _DEVICE_ID, "int32")))
        end = start + tirx.const(spec.nbytes, "int64")
        require(
            equal(T.tvm_struct_get(tensor, 0, _DEVICE_TYPE, "int32"), _DEVICE_TYPES[target]),
            equal(devices[-1], devices[0]),
            equal(start & (_ALIGNMENTS[target] - 1), 0),
            *(
                tirx.Or(end <= other_start, other_end <= start)
                for other, other_start, other_end in spans
                if argument.is_output or other.is_output
            ),
        )
        spans.append((argument, start, end))
        T.buffer_store(slots, start, [_LAUNCHER_SLOTS + place])
    if call.program.steps:
        extern(
            "tbekit_call", T.address_of(slots[0]), devices[0].astype("int64"), call.scratch_bytes
        )


def _checked_tensor(
    args: Expr, place: int, spec: TensorSpec, bfloat16_as: str, require: Callable[..., None]
) -> Expr:
    kind = bind(T.tvm_struct_get(args, place, _ARGUMENT_KIND, "int32"))
    require(tirx.Or(equal(kind, _BARE_TENSOR), equal(kind, _TENSOR_OBJECT)))
    header = tirx.Select(equal(kind, _TENSOR_OBJECT), _OBJECT_HEADER_BYTES, 0)
    tensor = T.tvm_struct_get(args, place, _ARGUMENT_VALUE, "handle")
    tensor = T.Bind(T.handle_add_byte_offset(tensor, header))
    dtype = tvm_ffi.dtype(bfloat16_as if spec.dtype == "bfloat16" else spec.dtype)
    require(
        equal(T.tvm_struct_get(tensor, 0, _RANK, "int32"), len(spec.shape)),
        equal(T.tvm_struct_get(tensor, 0, _TYPE_CODE, "uint8"), dtype.type_code),
        equal(T.tvm_struct_get(tensor, 0, _TYPE_BITS, "uint8"), dtype.bits),
        equal(T.tvm_struct_get(tensor, 0, _TYPE_LANES, "uint16"), 1),
    )
    shape, strides = (T.Bind(T.tvm_struct_get(tensor, 0, f, "handle")) for f in (_SHAPE, _STRIDES))
    sizes, steps, stride = [], [], 1
    shape_view, strides_view = view(shape, "int64"), view(strides, "int64")
    for axis, extent in reversed(list(enumerate(spec.shape))):
        sizes.append(equal(shape_view[axis], tirx.const(extent, "int64")))
        if extent > 1:
            steps.append(equal(strides_view[axis], tirx.const(stride, "int64")))
        stride *= extent
    if sizes:
        require(*sizes)
    for _ in when(bool(steps) and tirx.Not(T.isnullptr(strides))):
        require(*steps)
    return tensor
