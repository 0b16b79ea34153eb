"""The entry point for NumPy arrays, which DLPack would take longer to describe than to reduce."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from tbekit.build.calls import Call
from tbekit.build.entry import (
    BARE_TENSOR,
    DEVICE_TYPES,
    FFI_PARAMETERS,
    RUN,
    extern,
    function,
    packed_dtype,
    required,
    table,
)
from tbekit.schedules.control import Expr, bind, choose, equal, keep, loop, typed, view

RUN_NUMPY = "__tvm_ffi_run_numpy"
# Where NumPy's C ABI keeps these, in 8-byte words, after an object header of two.
OBJECT_TYPE, DATA, _RANK, _SHAPE, DTYPE, _FLAGS = 1, 2, 3, 4, 7, 8
_C_CONTIGUOUS, _WRITEABLE = 0x1, 0x400
_ARGUMENT_WORDS = 2  # of a tvm-ffi argument: its kind, then its value
_TENSOR_WORDS = 6


def numpy_entry(call: Call) -> dict[str, Any]:
    """As `run`, with the address of each array object. Only the caller can check their dtypes."""
    return {RUN_NUMPY: function(RUN_NUMPY, FFI_PARAMETERS, lambda *given: _forward(call, *given))}


def _forward(call: Call, module: Expr, args: Expr, count: Expr, result: Expr) -> None:
    require = required("this kernel takes contiguous NumPy arrays, and writable outputs")
    given, first = view(args, "int64"), bind(count.astype("int64") - len(call.arguments))
    require(tirx.Or(equal(first, 0), equal(first, len(call.dimensions))))
    words = _ARGUMENT_WORDS * (len(call.dimensions) + len(call.arguments))
    passed = T.alloc_buffer((max(words, 1),), "int64")
    for word in loop(first * _ARGUMENT_WORDS):
        T.buffer_store(passed, given[word], [word])
    count_of_arrays, inputs = len(call.arguments), sum(not a.is_output for a in call.arguments)
    dtypes = table([packed_dtype(argument.spec.dtype) for argument in call.arguments])
    tensors = T.alloc_buffer((max(_TENSOR_WORDS * count_of_arrays, 1),), "int64")
    for place in loop(count_of_arrays):
        word = bind((first + place) * _ARGUMENT_WORDS)
        array, start = keep(given[word + 1]), typed(place * _TENSOR_WORDS, "int64")
        flags = typed(
            choose(place < inputs, _C_CONTIGUOUS, _C_CONTIGUOUS | _WRITEABLE, "int32"), "int32"
        )
        require(equal(words_at(array, "int32")[2 * _FLAGS] & flags, flags))
        write_words(tensors, start, _dl_tensor(array, dtypes[place]))
        address = tirx.reinterpret("int64", T.address_of(tensors[start]))
        write_words(passed, word, [BARE_TENSOR, address])
    extern(RUN, module, T.address_of(passed[0]), count, result)


def _dl_tensor(array: Expr, dtype: Expr) -> list[Any]:
    """The words of a DLTensor for the array, with neither strides nor an offset."""
    words, rank = words_at(array), words_at(array, "int32")[2 * _RANK].astype("int64")
    return [words[DATA], DEVICE_TYPES["llvm"], rank + (dtype << 32), words[_SHAPE], 0, 0]


def words_at(address: Expr, dtype: str = "int64") -> Any:
    return view(T.Bind(tirx.reinterpret("handle", address)), dtype)


def write_words(buffer: Any, first: Any, words: Sequence[Any]) -> None:
    for place, word in enumerate(words):
        T.buffer_store(buffer, typed(word, "int64"), [first + place])
