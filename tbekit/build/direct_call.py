"""A function that CPython calls directly, for a NumPy call that Python's own steps would double.

It checks the inputs' types, allocates the result and runs. Anything else goes to the usual call.
"""

from collections.abc import Sequence
from typing import Any

from tvm.tirx.script import builder as T

from tbekit.build.calls import Call
from tbekit.build.entry import function
from tbekit.build.numpy_entry import DATA, DTYPE, OBJECT_TYPE, RUN_NUMPY, words_at, write_words
from tbekit.runtime.direct_call import Table
from tbekit.schedules.control import Expr, all_of, equal, keep, typed, when

_NAME = "tbekit_direct_call"
_MOST_INPUTS = 16  # with more, Python's own steps are a small part of a call
_KIND_ORDER_AND_NUMBER = 3  # the word of a dtype that holds these
# Those of METH_FASTCALL, and where to put what it returns.
_PARAMETERS = dict.fromkeys(("holder", "args", "count", "keywords", "answer"), "int64")


def direct_call(call: Call) -> dict[str, Any]:
    """Only for fixed shapes, a few inputs and one result."""
    inputs, results = len(call.arguments) - 1, sum(each.is_output for each in call.arguments)
    if call.dimensions or results != 1 or inputs > _MOST_INPUTS:
        return {}
    return {_NAME: function(_NAME, _PARAMETERS, lambda *given: _body(inputs, *given))}


def _body(inputs: int, holder: Expr, args: Expr, count: Expr, keywords: Expr, answer: Expr) -> None:
    def reply(result: Expr) -> None:
        write_words(words_at(answer), 0, [result])
        T.Return(typed(0, "int32"))

    start = keep(words_at(holder)[DATA])
    words = words_at(start)
    table = Table(*(words[place] for place in range(len(Table._fields))))
    for _ in when(all_of(equal(count, inputs), equal(keywords, 0))):
        arrays = [keep(words_at(args)[place]) for place in range(inputs)]
        for _ in when(all_of(*(equal(words_at(a)[OBJECT_TYPE], table.ndarray) for a in arrays))):
            dtypes = (words[len(table) + place] for place in range(inputs))
            pairs = zip(arrays, dtypes, strict=True)
            for _ in when(all_of(*(_same_dtype(words_at(a)[DTYPE], dtype) for a, dtype in pairs))):
                shape_and_dtype = start + 8 * Table._fields.index("shape")
                result = _apply(table.call, table.empty, shape_and_dtype, 2, 0)
                for _ in when(equal(result, 0)):  # no memory
                    reply(result)
                for _ in when(_runs([*arrays, result])):
                    reply(result)
                _apply(table.release, result, 0, 0, 0)
    write_words(words_at(answer), 0, [_apply(table.call, table.usual, args, count, keywords)])


def _same_dtype(first: Expr, second: Expr) -> Expr:
    """An unpickled array has a dtype object of its own."""
    return equal(*(words_at(dtype)[_KIND_ORDER_AND_NUMBER] for dtype in (first, second)))


def _runs(arrays: Sequence[Expr]) -> Expr:
    """Whether the kernel took these arrays."""
    passed = T.alloc_buffer((2 * len(arrays),), "int64")
    write_words(passed, 0, [word for array in arrays for word in (0, array)])
    args = T.address_of(passed[0])  # also in place of the module and the result, which go unused
    status = T.call_extern("int32", RUN_NUMPY, args, args, typed(len(arrays), "int32"), args)
    return equal(keep(status), 0)


def _apply(*words: Any) -> Expr:
    """Call a function of up to four words. They go in registers, so spare ones do no harm."""
    return keep(T.call_extern("int64", "tbekit_apply", *(typed(word, "int64") for word in words)))
