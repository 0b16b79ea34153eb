"""Wraps a step's loop nest in a function that runs a range of its tasks."""

from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tbekit.descriptors.dtypes import itemsize
from tbekit.descriptors.sizes import Size, most, round_up
from tbekit.schedules.arithmetic import stored_as
from tbekit.schedules.control import (
    Expr,
    bind,
    loop,
    run_time,
    size_parameters,
    typed,
    view,
    with_parameters,
)
from tbekit.schedules.cpu.arithmetic import helper_functions
from tbekit.schedules.cpu.emitter import emit_tile
from tbekit.schedules.cpu.memory import Array, on_stack
from tbekit.schedules.cpu.plan import Nest
from tbekit.schedules.cpu.processors import Processor
from tbekit.schedules.cpu.tile import Rows, Tile
from tbekit.schedules.program import Step

# Larger working arrays come from the heap, since a caller's thread may have a small stack.
_MOST_STACK_BYTES = 32 * 1024


@dataclass(frozen=True)
class TaskFunction:
    """function(first task, task count, private memory, *the problem's buffers, *sizes)"""

    function: Any
    sizes: tuple[Size, ...]
    tasks: Any
    private_bytes: Any  # that each thread must supply


class _WorkingArrays:
    def __init__(self, private: Expr) -> None:
        self._private = private
        self._stack_bytes = self.private_bytes = 0

    def allocate(self, dtype: str, size: Any) -> Array:
        nbytes = round_up(size * itemsize(dtype), 64)
        if self._stack_bytes + most(nbytes) <= _MOST_STACK_BYTES:
            self._stack_bytes += most(nbytes)
            return on_stack(dtype, most(size))
        offset = typed(run_time(self.private_bytes), "int64")
        start = T.Bind(T.handle_add_byte_offset(self._private, offset))
        self.private_bytes += nbytes
        return Array(view(start, dtype), dtype)


def task_function(name: str, step: Step, processor: Processor) -> TaskFunction:
    nest = Nest(step.problem, step.plan)
    with IRBuilder() as builder, size_parameters() as sizes, T.prim_func():
        T.func_name(name)
        T.func_attr({"global_symbol": name, "tirx.noalias": True})
        first, count = (T.arg(label, tirx.Var(label, "int64")) for label in ("first", "count"))
        working = _WorkingArrays(T.arg("private", T.handle()))
        pointers = {buffer: T.arg(buffer.name, T.handle()) for buffer in step.problem.buffers}
        arrays = {
            buffer: Array(view(pointer, stored_as(buffer.dtype)), stored_as(buffer.dtype))
            for buffer, pointer in pointers.items()
        }
        with helper_functions() as helpers:
            # LLVM aligns spilled registers only in a frame that has an aligned array in use.
            on_stack("uint8", 64).prefetch(0)
            for task in loop(count if nest.tasks != 1 else 1):
                number = bind(first + task) if nest.tasks != 1 else 0
                emit_tile(
                    Tile(nest, processor, arrays, working.allocate, Rows.of_task(nest, number))
                )
        if helpers:
            with T.attr(0, "pragma_import_llvm", tvm.ir.StringImm("".join(helpers.values()))):
                T.evaluate(0)
    function = with_parameters(builder.get(), sizes.values())
    return TaskFunction(function, tuple(sizes), nest.tasks, working.private_bytes)
