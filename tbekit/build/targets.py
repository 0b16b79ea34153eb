"""Lowers and compiles one program for its target."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tvm import tirx
from tvm.tirx.script import builder as T

from tbekit.build import codegen, toolchain
from tbekit.build.calls import Call
from tbekit.build.codegen import Functions
from tbekit.build.direct_call import direct_call
from tbekit.build.entry import entry, extern, function, table
from tbekit.build.linking import link
from tbekit.build.numpy_entry import numpy_entry
from tbekit.build.threads import side_by_side
from tbekit.descriptors.sizes import ceil_div, least, most
from tbekit.schedules.control import Expr, equal, keep, typed, when
from tbekit.schedules.cpu.function import task_function
from tbekit.schedules.cpu.processors import PROCESSORS, Processor
from tbekit.schedules.cuda.cards import PORTABLE_CLUSTER
from tbekit.schedules.cuda.function import INTRINSICS, kernel_function
from tbekit.schedules.nodes import Buffer

# The parts do not depend on the number of cores, so that the binary does not.
_MOST_PARTS, _STEPS_IN_PART = 4, 5


@dataclass(frozen=True)
class Lowered:
    call: Call
    steps: Functions  # the loop nests
    host: Functions  # what starts them
    shared_bytes: int = 0  # that a card must offer to one block


def lower_program(call: Call) -> Lowered:
    return (_lower_llvm if call.program.target == "llvm" else _lower_cuda)(call)


def compile_program(lowered: Lowered) -> tuple[str, bytes]:
    """The generated source, and the shared library."""
    return (_compile_llvm if lowered.call.program.target == "llvm" else _compile_cuda)(lowered)


def _lower_llvm(call: Call) -> Lowered:
    steps, processor = call.program.steps, PROCESSORS[call.program.arch]
    nests = [task_function(f"step{index}", step, processor) for index, step in enumerate(steps)]

    def start_steps(slots: Expr) -> None:
        for index, step in call.chosen_steps(slots):
            work = nests[index].tasks, step.plan.threads, nests[index].private_bytes
            extern("tbekit_share", slots, index, *map(call.sizes(slots), work))

    def run_tasks(slots: Expr, chosen: Expr, first: Expr, count: Expr, private: Expr) -> None:
        for index, step in enumerate(steps):
            for _ in when(equal(chosen, index)):
                addresses = (call.address(slots, buffer) for buffer in step.problem.buffers)
                pointers = [tirx.reinterpret("handle", address) for address in addresses]
                sizes = [typed(n, "int64") for n in map(call.sizes(slots), nests[index].sizes)]
                arguments = first, count, private, *pointers, *sizes
                T.evaluate(T.call_extern("void", f"step{index}", *arguments))

    numbers = dict.fromkeys(("step", "first", "count"), "int64")
    host = {
        "tbekit_steps": function("tbekit_steps", {"call": "handle"}, start_steps),
        "tbekit_tasks": function(
            "tbekit_tasks", {"call": "handle", **numbers, "private": "handle"}, run_tasks
        ),
        **numpy_entry(call),
        **direct_call(call),
        **entry(call),
    }
    return Lowered(call, {f"step{i}": nest.function for i, nest in enumerate(nests)}, host)


def _lower_cuda(call: Call) -> Lowered:
    steps = call.program.steps
    kernels = [kernel_function(f"step{index}", call.program, index) for index in range(len(steps))]

    def launch(slots: Expr, index: int, buffers: Sequence[Buffer]) -> Expr:
        """The address of a Launch of launch_cuda.c."""
        kernel, sizes, plan = kernels[index], call.sizes(slots), steps[index].plan
        limits = min(most(kernel.shared_bytes), 2**31), most(plan.cluster), kernel.starts_early
        geometry = kernel.blocks, plan.threads, kernel.shared_bytes, plan.cluster
        arguments = [*(call.address(slots, b) for b in buffers), *map(sizes, kernel.sizes)]
        fields = [*map(sizes, (*geometry, *limits, len(arguments))), *arguments]
        return T.address_of(table(fields)[0])

    def start_steps(slots: Expr) -> None:
        for index, step in call.chosen_steps(slots):
            extern("tbekit_launch", slots, index, launch(slots, index, step.problem.buffers))

    def admits(slots: Expr, device: Expr, index: int) -> Expr:
        arguments = device, typed(index, "int64"), launch(slots, index, ())
        return keep(T.call_extern("int32", "tbekit_admits", *arguments)) > 0

    host = {"tbekit_steps": function("tbekit_steps", {"call": "handle"}, start_steps)}
    shared_bytes = max((least(kernel.shared_bytes) for kernel in kernels), default=0)
    functions = {f"step{index}": kernel.function for index, kernel in enumerate(kernels)}
    return Lowered(call, functions, host | entry(call, admits), shared_bytes)


def _parts(steps: Functions) -> list[Functions]:
    """Step n goes to part n modulo their number. Parts are compiled side by side."""
    count = min(_MOST_PARTS, ceil_div(len(steps), _STEPS_IN_PART))
    return [dict(list(steps.items())[first::count]) for first in range(count)]


def _compile_llvm(lowered: Lowered) -> tuple[str, bytes]:
    program = lowered.call.program
    processor = PROCESSORS[program.arch]
    compiler = toolchain.c_compiler(processor.family)

    compiled = partial(codegen.llvm_object, target=processor.llvm_target)
    # The host code stays apart, or it would inline a second copy of each step.
    parts = side_by_side([partial(compiled, f) for f in (*_parts(lowered.steps), lowered.host)])
    files = {f"part{number}.o": content for number, (_, content) in enumerate(parts)}
    flags = ("-DTHREADED",) if any(most(step.plan.threads) > 1 for step in program.steps) else ()
    return "\n".join(source for source, _ in parts), link(compiler, "launch_cpu.c", flags, files)


def _embedding(names: Sequence[str], steps: int) -> bytes:
    """Assembly for the number of steps, and a null-terminated array of these files' contents."""
    lines = [".data", ".balign 8", ".globl tbekit_step_count", f"tbekit_step_count: .quad {steps}"]
    lines += [".globl tbekit_cubins", "tbekit_cubins:"]
    lines += [*(f".quad {name}" for name in names), ".quad 0", ".section .rodata"]
    lines += [f'.balign 64\n{name}: .incbin "{name}"' for name in names]
    return "\n".join([*lines, ""]).encode()


def _compile_cuda(lowered: Lowered) -> tuple[str, bytes]:
    program, family = lowered.call.program, platform.machine()
    nvcc, compiler = toolchain.cuda_compiler(), toolchain.c_compiler(family)
    command = [nvcc, "-cubin", "-w", f"-arch={program.arch}", "kernel.cu"]
    # Which products are fused into sums may differ between two kernels for the same rows.
    command += ["-fmad=false"] * program.batch_invariant

    def compiled(functions: Functions) -> tuple[str, bytes]:
        kernels = codegen.cuda_source(functions, program.arch)
        files = {"kernel.cu": (INTRINSICS + kernels).encode()}
        return kernels, toolchain.run(command, files, "kernel.cubin")

    baseline = Processor(family, "x86-64" if family == "x86_64" else None, 16)
    (_, host), *parts = side_by_side(
        [
            partial(codegen.llvm_object, lowered.host, baseline.llvm_target),
            *(partial(compiled, functions) for functions in _parts(lowered.steps)),
        ]
    )
    cubins = {f"cubin{number}": cubin for number, (_, cubin) in enumerate(parts)}
    files = {"kernel.o": host, **cubins, "cubins.s": _embedding(list(cubins), len(lowered.steps))}
    limits = f"-DMOST_CUBINS={_MOST_PARTS}", f"-DPORTABLE_CLUSTER={PORTABLE_CLUSTER}"
    # It stays loaded, since a captured graph may still launch its code.
    binary = link(compiler, "launch_cuda.c", (*limits, "-Wl,-z,nodelete"), files)
    return INTRINSICS + "".join(kernels for kernels, _ in parts), binary
