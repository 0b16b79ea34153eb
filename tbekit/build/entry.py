"""The exported function of a kernel: it checks its tensors, then starts the work."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tbekit.build.calls import Argument, Call
from tbekit.build.host_sizes import HostSizes
from tbekit.descriptors.dtypes import itemsize
from tbekit.descriptors.sizes import MAX_ELEMENTS, Extent, largest
from tbekit.schedules.control import (
    Expr,
    Int,
    Variable,
    all_of,
    bind,
    choose,
    equal,
    keep,
    loop,
    typed,
    view,
    when,
)

# TVM's numbers for the fields of a DLTensor and of a tvm-ffi argument.
_DATA, _SHAPE, _STRIDES, _RANK, _BYTE_OFFSET = 1, 2, 3, 4, 8
_DEVICE_ID, _DEVICE_TYPE, _ARGUMENT_KIND, _ARGUMENT_VALUE = 9, 10, 13, 15
_INTEGER, BARE_TENSOR, _TENSOR_OBJECT, _OBJECT_HEADER_BYTES = 1, 7, 70, 24
_DTYPE_WORD = 5  # of a DLTensor, in four-byte words
DEVICE_TYPES = {"llvm": 1, "cuda": 2}
_ALIGNMENTS = {"llvm": 1, "cuda": 16}
RUN = "__tvm_ffi_run"
FFI_PARAMETERS = {"module": "handle", "args": "handle", "count": "int32", "result": "handle"}

Require = Callable[..., None]  # refuses the call unless all its conditions hold
Admits = Callable[[Expr, Expr, int], Any]  # of (the call's array, a device, a step's number)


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


def entry(call: Call, admits: Admits = lambda *_: True) -> dict[str, Any]:
    def body(_module: Expr, args: Expr, count: Expr, _result: Expr) -> None:
        _run(call, admits, args, count)

    return {RUN: function(RUN, FFI_PARAMETERS, body)}


def table(numbers: Sequence[Any]) -> Any:
    """An array of int64, so that one loop serves all arguments and its build time does not grow."""
    array = T.alloc_buffer((max(len(numbers), 1),), "int64")
    for place, number in enumerate(numbers):
        T.buffer_store(array, typed(number, "int64"), [place])
    return array


def packed_dtype(name: str) -> int:
    """The four bytes of a DLDataType."""
    dtype = tvm_ffi.dtype(name)
    return int(dtype.type_code | dtype.bits << 8 | dtype.lanes << 16)


def _run(call: Call, admits: Admits, args: Expr, count: Expr) -> None:
    target, arguments, dimensions = call.program.target, call.arguments, call.dimensions
    signature = ", ".join(f"{a.spec.dtype}{list(a.spec.shape)}" for a in arguments)
    require = required(
        f"this {target} kernel takes contiguous, separate tensors on one device: {signature}"
    )
    # A caller that gives the dimensions first may give its tensors in any shape.
    first = bind(count - len(arguments))
    require(tirx.Or(equal(first, 0), equal(first, len(dimensions))))
    tensors = _Tensors(arguments, args, first, require)
    slots = T.Bind(T.address_of(T.alloc_buffer((call.length,), "int64")[0]))
    for _ in when(bool(dimensions) and equal(first, 0)):
        for dimension in dimensions:
            call.set(slots, dimension, tensors.first_extent(dimension.size))
    for _ in when(bool(dimensions) and first > 0):
        for place, dimension in enumerate(dimensions):
            require(equal(T.tvm_struct_get(args, place, _ARGUMENT_KIND, "int32"), _INTEGER))
            call.set(slots, dimension, T.tvm_struct_get(args, place, _ARGUMENT_VALUE, "int64"))
    sizes = call.sizes(slots)
    for dimension in dimensions:
        size = sizes(dimension.size)
        require(size >= typed(dimension.low, "int64"), size <= typed(dimension.most, "int64"))
    for spec in dict.fromkeys(a.spec for a in arguments if a.spec.is_dynamic):
        extents = (typed(sizes(largest(n, 1)), "int64").astype("float64") for n in spec.shape)
        require(reduce(tirx.Mul, extents) <= tirx.const(MAX_ELEMENTS, "float64"))  # cannot wrap
    for _ in when(equal(first, 0)):
        tensors.check_shapes(sizes)
    for place, start in tensors.checked_starts(sizes, target):
        call.set_tensor(slots, place, start)
    if call.program.steps:
        device = tensors.device(0).astype("int64")
        scratch_bytes = call.choose_branches(slots, partial(admits, slots, device))
        extern("tbekit_call", slots, device, scratch_bytes)


class _Tensors:
    """The DLTensors of a call. Their types are checked at once, and their ranks if `first` is 0."""

    def __init__(
        self, arguments: Sequence[Argument], args: Expr, first: Expr, require: Require
    ) -> None:
        self._arguments, self._args, self._first, self._require = arguments, args, first, require
        self._specs = [argument.spec for argument in arguments]
        dtypes = table([packed_dtype(spec.dtype) for spec in self._specs])
        ranks = table([len(spec.shape) for spec in self._specs])
        for place in self._places():
            kind = self._kind(place)
            require(tirx.Or(equal(kind, BARE_TENSOR), equal(kind, _TENSOR_OBJECT)))
            dtype = view(self._tensor(place), "uint32")[_DTYPE_WORD].astype("int64")
            has_rank = tirx.Or(first > 0, equal(self._rank(place).astype("int64"), ranks[place]))
            require(equal(dtype, dtypes[place]), has_rank)

    def device(self, place: Int) -> Expr:
        return self._field(place, _DEVICE_ID, "int32")

    def first_extent(self, extent: Extent) -> Int:
        """Where it first appears in a shape. One that no shape shows is out of every range."""
        for place, spec in enumerate(self._specs):
            if extent in spec.shape:
                return self._numbers(place, _SHAPE)[spec.shape.index(extent)]
        return -1

    def check_shapes(self, sizes: HostSizes) -> None:
        extents = table([sizes(extent) for spec in self._specs for extent in spec.shape])
        starts = table([*accumulate((len(spec.shape) for spec in self._specs), initial=0)])
        for place in self._places():
            shape = self._numbers(place, _SHAPE)
            for axis in loop(bind(starts[place + 1] - starts[place])):
                self._require(equal(shape[axis], extents[starts[place] + axis]))

    def checked_starts(self, sizes: HostSizes, target: str) -> Iterator[tuple[Int, Expr]]:
        """A loop over each tensor's place and address, which is 0 if it is empty."""
        require, inputs = self._require, sum(not each.is_output for each in self._arguments)
        counts = table([sizes(spec.size) for spec in self._specs])
        widths = table([itemsize(spec.dtype) for spec in self._specs])
        starts, ends = (T.alloc_buffer((len(self._specs) + 1,), "int64") for _ in range(2))
        for place in self._places():
            start = self._contiguous_start(place, counts[place])
            end = keep(start + counts[place] * widths[place])
            require(
                equal(self._field(place, _DEVICE_TYPE, "int32"), DEVICE_TYPES[target]),
                equal(self.device(place), self.device(0)),
                equal(start & (_ALIGNMENTS[target] - 1), 0),
            )
            for other in loop(choose(place >= inputs, place, 0, "int32"), "int32"):
                require(tirx.Or(end <= starts[other], ends[other] <= start))
            T.buffer_store(starts, start, [place])
            T.buffer_store(ends, end, [place])
            yield place, start

    def _contiguous_start(self, place: Int, size: Expr) -> Expr:
        require, rank, elements = self._require, self._rank(place), Variable(typed(1, "int64"))
        shape, strides = self._numbers(place, _SHAPE), self._numbers(place, _STRIDES)
        has_strides = tirx.Not(T.isnullptr(self._field(place, _STRIDES, "handle")))
        for inner in loop(rank, "int32"):
            axis = bind(rank - 1 - inner)
            require(shape[axis] >= 0)
            for _ in when(all_of(has_strides, size > 0, shape[axis] > 1)):
                require(equal(strides[axis], elements.get()))
            elements.set(elements.get() * shape[axis])
        require(equal(elements.get(), size))
        start = tirx.reinterpret("int64", self._field(place, _DATA, "handle"))
        require(tirx.Or(size <= 0, tirx.Not(equal(start, 0))))
        start += self._field(place, _BYTE_OFFSET, "uint64").astype("int64")
        return keep(tirx.Select(size > 0, start, typed(0, "int64")))

    def _places(self) -> Iterator[Int]:
        return loop(len(self._specs), "int32")

    def _kind(self, place: Int) -> Expr:
        return bind(T.tvm_struct_get(self._args, self._first + place, _ARGUMENT_KIND, "int32"))

    def _tensor(self, place: Int) -> Expr:
        header = tirx.Select(equal(self._kind(place), _TENSOR_OBJECT), _OBJECT_HEADER_BYTES, 0)
        value = T.tvm_struct_get(self._args, self._first + place, _ARGUMENT_VALUE, "handle")
        return T.Bind(T.handle_add_byte_offset(value, header))

    def _field(self, place: Int, field: int, dtype: str) -> Expr:
        return T.Bind(T.tvm_struct_get(self._tensor(place), 0, field, dtype))

    def _rank(self, place: Int) -> Expr:
        return self._field(place, _RANK, "int32")

    def _numbers(self, place: Int, field: int) -> Any:
        return view(self._field(place, field, "handle"), "int64")
