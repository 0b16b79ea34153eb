"""Wraps a step's body in a CUDA kernel."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tbekit.descriptors.sizes import Size, least, most, typical
from tbekit.errors import TbeError
from tbekit.schedules.arithmetic import stored_as
from tbekit.schedules.control import size_parameters, view, with_parameters
from tbekit.schedules.cuda.arithmetic import do
from tbekit.schedules.cuda.cards import card_of
from tbekit.schedules.cuda.emitter import KernelEmitter
from tbekit.schedules.cuda.memory import Memory, SharedMemory, Window
from tbekit.schedules.cuda.plan import Launch
from tbekit.schedules.nodes import Buffer
from tbekit.schedules.program import Program

INTRINSICS = (Path(__file__).parent / "intrinsics.cuh").read_text(encoding="utf-8")
_DEVICE_KERNEL = 2  # TVM's number for this calling convention
_MOST_BLOCKS = 2**31 - 1
_VECTORS_IN_LINE, _LEAST_PEELED_VECTORS = 8, 256


@dataclass(frozen=True)
class KernelFunction:
    """function(*the problem's buffers, *sizes)"""

    function: Any
    sizes: tuple[Size, ...]
    blocks: Any
    shared_bytes: Any
    starts_early: bool  # it may be launched while the step before it still runs


def kernel_function(name: str, program: Program, index: int) -> KernelFunction:
    step = program.steps[index]
    problem, plan = step.problem, step.plan
    launch, shared = Launch(problem, plan), SharedMemory()
    if least(launch.blocks) > _MOST_BLOCKS:
        raise TbeError(f"{problem.size} elements need more blocks than a CUDA grid has")
    card = card_of(program.arch)
    follows, leads = (
        card.overlaps_launches and program.has_neighbour(step, side) for side in (0, -1)
    )
    with IRBuilder() as builder, size_parameters() as sizes, T.prim_func():
        T.func_name(name)
        T.func_attr({"global_symbol": name, "calling_conv": _DEVICE_KERNEL})
        T.func_attr({"tirx.launch_bounds_min_blocks_per_sm": plan.blocks_at_once})
        pointers = {b: T.arg(b.name, T.handle(stored_as(b.dtype))) for b in problem.buffers}
        with (
            T.launch_thread("blockIdx.x", min(most(launch.blocks), _MOST_BLOCKS)) as block,
            T.launch_thread("threadIdx.x", launch.most_threads) as thread,
        ):
            windows = {
                b: Window(view(p, stored_as(b.dtype)), _load(b, launch, program.written))
                for b, p in pointers.items()
            }
            if follows:
                do("wait_for_last_kernel")
            if leads:
                do("let_next_kernel_start")
            KernelEmitter(launch, Memory(launch, windows), shared).emit(block, thread)
    if least(shared.size) > card.shared_bytes:
        raise TbeError(
            f"the graph's reductions need {shared.size} bytes of shared memory, and "
            f"{program.arch} has {card.shared_bytes}; build it as several kernels"
        )
    function = with_parameters(builder.get(), sizes.values())
    return KernelFunction(function, tuple(sizes), launch.blocks, shared.size, follows)


def _load(buffer: Buffer, launch: Launch, written: set[Buffer]) -> str:
    if buffer.scratch or buffer in written:  # by this call, so a cache could be stale
        return "load_fresh"
    streamed = any(access.buffer is buffer for access in launch.problem.full_accesses)
    return "load_once" if streamed and _takes_lines_once(launch) else "load_read_only"


def _takes_lines_once(launch: Launch) -> bool:
    """If so, passing the first cache by saves 1 to 5%. If not, it costs up to a fifth."""
    problem, plan = launch.problem, launch.plan
    if len(problem.sweeps) != 1 or problem.sweeps[0].stores:
        return False
    vectors = typical(problem.axes[-1].extent) // plan.vector
    if plan.strategy == "columns":
        return True
    if plan.peel:  # the ends of a run share their lines with it
        return vectors >= _LEAST_PEELED_VECTORS
    return typical(plan.row_threads) >= min(vectors, _VECTORS_IN_LINE)
