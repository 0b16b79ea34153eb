"""How large a graph may be, and where a large one is cut so that its build time stays in step."""

import ctypes
import math
from collections.abc import Iterable, Sequence
from typing import Any

import tvm
from tvm import te, tirx

from tbekit.descriptors.sizes import typical
from tbekit.errors import TbeError
from tbekit.runtime.bounded import Bounded
from tbekit.schedules.expressions import operands_of
from tbekit.schedules.ordering import parts_first
from tbekit.schedules.tensors import Key, key_of, producers, shape_of

MOST_TENSORS = 1024  # that a kernel takes and gives
MOST_STAGES = 10_000
MOST_OPERATIONS = 4096  # on each element, in one pass

# Each reduction of a pass redoes the stages under it, and compilers slow down on long functions.
PASS_STAGES, PASS_REDUCTIONS = 128, 8
_REMEDY = "build it as several kernels"

# Freeing a plain stage takes as much stack as about this many operations of an expression.
_STAGE_DEPTH = 8
_depths = Bounded()  # of recent stages: how far freeing each would recurse, in operations
_pinned: set[Key] = set()


def checked_producers(outputs: Sequence[te.Tensor]) -> list[te.Tensor]:
    """Every tensor of the graph, inputs first, or a refusal before much time or memory is spent."""
    stages, arguments = 0, len(outputs)

    def counted(tensor: te.Tensor) -> bool:
        nonlocal stages, arguments
        is_input = isinstance(tensor.op, te.PlaceholderOp)
        stages, arguments = stages + (not is_input), arguments + is_input
        if stages > MOST_STAGES:
            keep_for_good(tuple(outputs))
            raise TbeError(f"the graph has over {MOST_STAGES} stages; {_REMEDY}")
        check_tensor_count(arguments)
        return True

    return list(producers(outputs, counted))


def check_tensor_count(count: int) -> None:
    if count > MOST_TENSORS:
        raise TbeError(f"the graph has over {MOST_TENSORS} inputs and outputs; {_REMEDY}")


def checked_operations(body: Any) -> int:
    """How many operations `body` has, those in its indices included, unless that is too many."""
    count = 0

    def parts(expr: Any) -> Iterable[Any]:
        nonlocal count
        if (count := count + 1) > MOST_OPERATIONS:
            keep_for_good(body)
            raise too_many_operations()
        if isinstance(expr, tirx.Reduce):
            return expr.source
        inner = expr.args if isinstance(expr, tvm.ir.Call) else operands_of(expr)
        return [
            each
            for each in inner
            if not isinstance(each, te.Tensor | tvm.ir.StringImm | tirx.IntImm | tirx.FloatImm)
        ]

    roots = body if isinstance(body, list | tuple) else [body]
    list(parts_first(filter(tvm.ir.is_prim_expr, roots), parts))
    return count


def too_many_operations() -> TbeError:
    return TbeError(
        f"the graph takes over {MOST_OPERATIONS} operations for each element in one pass; "
        "write its longest expressions as several stages, or as reductions"
    )


def keep_for_good(objects: object) -> None:
    """TVM frees a chain by recursion, which on a very long one would overflow the stack."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


keep_for_good(_pinned)


def keep_shallow(result: te.Tensor | Sequence[te.Tensor], operations: int = 0) -> None:
    """Make a new stage safe to drop, by keeping about one link in 500 of a chain for good."""
    tensors = [result] if isinstance(result, te.Tensor) else result
    new, depths = set(map(key_of, tensors)), dict[Key, int]()

    def is_unknown(tensor: te.Tensor) -> bool:
        key = key_of(tensor)
        if (depth := 0 if key in _pinned else _depths.get(key)) is not None:
            depths[key] = depth
        return depth is None

    for tensor in producers(tensors, is_unknown):
        if (key := key_of(tensor)) not in depths:
            below = [depths[key_of(source)] for source in tensor.op.input_tensors]
            depth = max(below) + max(_STAGE_DEPTH, operations * (key in new)) if below else 0
            if depth > MOST_OPERATIONS:
                _pinned.add(key)
            depths[key] = _depths.remember(key, 0 if key in _pinned else depth)


def cuts(tensors: Sequence[te.Tensor]) -> set[Key]:
    """The stages to pass through scratch memory, of a graph's tensors with its inputs first."""
    cut: set[Key] = set()
    inlined: dict[Key, set[Key]] = {}  # under each stage, itself included
    reductions: set[Key] = set()

    def under(sources: Iterable[te.Tensor]) -> set[Key]:
        return set().union(*(inlined[key] for key in map(key_of, sources) if key not in cut))

    def fullness(stages: set[Key]) -> float:
        return max(len(stages) / PASS_STAGES, len(stages & reductions) / PASS_REDUCTIONS)

    for tensor in tensors:
        key, sources = key_of(tensor), list(tensor.op.input_tensors)
        if getattr(tensor.op, "reduce_axis", ()):
            reductions.add(key)
        own = {key} if sources else set()
        while fullness(own | under(sources)) > 1:
            fullest = max(sources, key=lambda source: fullness(under([source])))
            sources.remove(fullest)
            cut.add(key_of(_before_broadcast(fullest)))
        inlined[key] = own | under(sources)
    return cut


def _before_broadcast(tensor: te.Tensor) -> te.Tensor:
    sources = list(tensor.op.input_tensors)
    if len(sources) != 1 or not sources[0].op.input_tensors:
        return tensor
    return min(tensor, sources[0], key=lambda each: typical(math.prod(shape_of(each))))
