"""The exported function of a kernel: it checks its tensors, then starts the work."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tbekit.build.calls import Argument, Call
from tbekit.build.host_sizes import HostSizes
from tbekit.descriptors.dtypes import itemsize
from tbekit.descriptors.sizes import MAX_ELEMENTS, largest
from tbekit.descriptors.tensors import TensorSpec
from tbekit.schedules.control import (
    Expr,
    Variable,
    all_of,
    bind,
    equal,
    keep,
    loop,
    typed,
    view,
    when,
)

# TVM's numbers for the fields of a DLTensor and of a tvm-ffi argument.
_DATA, _SHAPE, _STRIDES, _RANK, _TYPE_CODE, _TYPE_BITS, _TYPE_LANES, _BYTE_OFFSET = range(1, 9)
_DEVICE_ID, _DEVICE_TYPE, _ARGUMENT_KIND, _ARGUMENT_VALUE = 9, 10, 13, 15
_INTEGER, BARE_TENSOR, _TENSOR_OBJECT, _OBJECT_HEADER_BYTES = 1, 7, 70, 24
DEVICE_TYPES = {"llvm": 1, "cuda": 2}
_ALIGNMENTS = {"llvm": 1, "cuda": 16}
RUN = "__tvm_ffi_run"
FFI_PARAMETERS = {"module": "handle", "args": "handle", "count": "int32", "result": "handle"}

Require = Callable[..., None]  # refuses the call unless all its conditions hold


def extern(name: str, *args: Any) -> None:
    """Call a C function of the binary, and pass on its error. Numbers are passed as int64."""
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


def required(refusal: str) -> Require:
    def require(*conditions: Expr) -> None:
        for _ in when(tirx.Not(reduce(tirx.And, conditions))):
            extern("tbekit_refuse", tvm.ir.StringImm(refusal))

    return require


def entry(call: Call) -> dict[str, Any]:
    return {RUN: function(RUN, FFI_PARAMETERS, lambda _, args, count, __: _run(call, args, count))}


def _run(call: Call, args: Expr, count: Expr) -> None:
    target, arguments, dimensions = call.program.target, call.arguments, call.dimensions
    signature = ", ".join(f"{a.spec.dtype}{list(a.spec.shape)}" for a in arguments)
    require = required(
        f"this {target} kernel takes contiguous, separate tensors on one device: {signature}"
    )
    # A caller that gives the dimensions first may give its tensors in any shape.
    first = bind(count - len(arguments))
    require(tirx.Or(equal(first, 0), equal(first, len(dimensions))))
    tensors = [
        _typed_tensor(args, first + place, argument.spec.dtype, require)
        for place, argument in enumerate(arguments)
    ]
    slots = T.Bind(T.address_of(T.alloc_buffer((call.length,), "int64")[0]))
    for _ in when(equal(first, 0)):
        _read_shapes(call, slots, tensors, require)
    for _ in when(bool(dimensions) and first > 0):
        for place, dimension in enumerate(dimensions):
            require(equal(T.tvm_struct_get(args, place, _ARGUMENT_KIND, "int32"), _INTEGER))
            call.set(slots, dimension, T.tvm_struct_get(args, place, _ARGUMENT_VALUE, "int64"))
    sizes = call.sizes(slots)
    for dimension in dimensions:
        size = sizes(dimension.size)
        require(size >= typed(dimension.low, "int64"), size <= typed(dimension.most, "int64"))

    devices = [bind(T.tvm_struct_get(tensor, 0, _DEVICE_ID, "int32")) for tensor in tensors]
    spans: list[tuple[Argument, Expr, Expr]] = []
    for argument, tensor, device in zip(arguments, tensors, devices, strict=True):
        start, end = _checked_span(tensor, argument.spec, sizes, require)
        require(
            equal(T.tvm_struct_get(tensor, 0, _DEVICE_TYPE, "int32"), DEVICE_TYPES[target]),
            equal(device, devices[0]),
            equal(start & (_ALIGNMENTS[target] - 1), 0),
            *(
                tirx.Or(end <= other_start, other_end <= start)
                for other, other_start, other_end in spans
                if argument.is_output or other.is_output
            ),
        )
        spans.append((argument, start, end))
        call.set(slots, argument.buffer, start)
    if call.program.steps:
        extern("tbekit_call", slots, devices[0].astype("int64"), call.choose_branches(slots))


def _typed_tensor(args: Expr, place: Expr, name: str, require: Require) -> Expr:
    kind = bind(T.tvm_struct_get(args, place, _ARGUMENT_KIND, "int32"))
    require(tirx.Or(equal(kind, BARE_TENSOR), equal(kind, _TENSOR_OBJECT)))
    header = tirx.Select(equal(kind, _TENSOR_OBJECT), _OBJECT_HEADER_BYTES, 0)
    tensor = T.tvm_struct_get(args, place, _ARGUMENT_VALUE, "handle")
    tensor = T.Bind(T.handle_add_byte_offset(tensor, header))
    dtype = tvm_ffi.dtype(name)
    require(
        equal(T.tvm_struct_get(tensor, 0, _TYPE_CODE, "uint8"), dtype.type_code),
        equal(T.tvm_struct_get(tensor, 0, _TYPE_BITS, "uint8"), dtype.bits),
        equal(T.tvm_struct_get(tensor, 0, _TYPE_LANES, "uint16"), 1),
    )
    return tensor


def _numbers(tensor: Expr, field: int) -> Any:
    return view(T.Bind(T.tvm_struct_get(tensor, 0, field, "handle")), "int64")


def _read_shapes(call: Call, slots: Expr, tensors: Sequence[Expr], require: Require) -> None:
    """Take each dimension from where it first appears, and check all shapes."""
    entries = []
    for argument, tensor in zip(call.arguments, tensors, strict=True):
        require(equal(T.tvm_struct_get(tensor, 0, _RANK, "int32"), len(argument.spec.shape)))
        shape = _numbers(tensor, _SHAPE)
        entries += [(extent, shape[axis]) for axis, extent in enumerate(argument.spec.shape)]
    for dimension in call.dimensions:
        # One that no shape shows is out of every range.
        call.set(slots, dimension, dict(reversed(entries)).get(dimension.size, -1))
    sizes = call.sizes(slots)
    for extent, entry in entries:
        require(equal(entry, typed(sizes(extent), "int64")))


def _checked_span(
    tensor: Expr, spec: TensorSpec, sizes: HostSizes, require: Require
) -> tuple[Expr, Expr]:
    """The addresses at which a contiguous tensor starts and ends. Both are 0 if it is empty."""
    if spec.is_dynamic:  # in floats, which cannot wrap round
        extents = (typed(sizes(largest(n, 1)), "int64").astype("float64") for n in spec.shape)
        require(reduce(tirx.Mul, extents) <= tirx.const(MAX_ELEMENTS, "float64"))
    size, elements = keep(typed(sizes(spec.size), "int64")), Variable(typed(1, "int64"))
    rank = bind(T.tvm_struct_get(tensor, 0, _RANK, "int32"))
    shape, strides = _numbers(tensor, _SHAPE), _numbers(tensor, _STRIDES)
    has_strides = tirx.Not(T.isnullptr(T.tvm_struct_get(tensor, 0, _STRIDES, "handle")))
    for inner in loop(rank, "int32"):
        axis = bind(rank - 1 - inner)
        for _ in when(all_of(has_strides, size > 0, shape[axis] > 1)):
            require(equal(strides[axis], elements.get()))
        elements.set(elements.get() * shape[axis])
    require(equal(elements.get(), size))
    start = tirx.reinterpret("int64", T.tvm_struct_get(tensor, 0, _DATA, "handle"))
    require(tirx.Or(size <= 0, tirx.Not(equal(start, 0))))
    start += T.tvm_struct_get(tensor, 0, _BYTE_OFFSET, "uint64").astype("int64")
    start = keep(tirx.Select(size > 0, start, typed(0, "int64")))
    return start, start + size * itemsize(spec.dtype)
