"""Lowers and compiles one program for its target."""

import platform
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx
from tvm.tirx.script import builder as T

from tbekit.build import toolchain
from tbekit.build.calls import Call
from tbekit.build.direct_call import direct_call
from tbekit.build.entry import entry, extern, function
from tbekit.build.numpy_entry import numpy_entry
from tbekit.descriptors.sizes import ceil_div, most
from tbekit.schedules.control import Expr, equal, typed, when
from tbekit.schedules.cpu.function import task_function
from tbekit.schedules.cpu.processors import PROCESSORS, Processor
from tbekit.schedules.cuda.function import INTRINSICS, kernel_function

Functions = dict[str, Any]
# The parts do not depend on the number of cores, so that the binary does not.
_MOST_PARTS, _STEPS_IN_PART = 4, 5


@dataclass(frozen=True)
class Lowered:
    call: Call
    steps: Functions  # the loop nests
    host: Functions  # what starts them


def lower_program(call: Call) -> Lowered:
    steps, host = (_lower_llvm if call.program.target == "llvm" else _lower_cuda)(call)
    return Lowered(call, steps, host | entry(call))


def compile_program(lowered: Lowered) -> tuple[str, bytes]:
    """The generated source, and the shared library."""
    return (_compile_llvm if lowered.call.program.target == "llvm" else _compile_cuda)(lowered)


def _lower_llvm(call: Call) -> tuple[Functions, Functions]:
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
    return {f"step{index}": nest.function for index, nest in enumerate(nests)}, {
        "tbekit_steps": function("tbekit_steps", {"call": "handle"}, start_steps),
        "tbekit_tasks": function(
            "tbekit_tasks", {"call": "handle", **numbers, "private": "handle"}, run_tasks
        ),
        **numpy_entry(call),
        **direct_call(call),
    }


def _lower_cuda(call: Call) -> tuple[Functions, Functions]:
    steps = call.program.steps
    kernels = [kernel_function(f"step{index}", call.program, index) for index in range(len(steps))]

    def start_steps(slots: Expr) -> None:
        for index, step in call.chosen_steps(slots):
            kernel, sizes, plan = kernels[index], call.sizes(slots), step.plan
            limits = min(most(kernel.shared_bytes), 2**31), most(plan.cluster), kernel.starts_early
            geometry = kernel.blocks, plan.threads, kernel.shared_bytes, plan.cluster
            addresses = [call.address(slots, buffer) for buffer in step.problem.buffers]
            count = len(addresses) + len(kernel.sizes)
            fields = [
                *map(sizes, (*geometry, *limits, count)),
                *addresses,
                *map(sizes, kernel.sizes),
            ]
            launch = T.alloc_buffer((len(fields),), "int64")  # a Launch of launch_cuda.c
            for place, value in enumerate(fields):
                T.buffer_store(launch, typed(value, "int64"), [place])
            extern("tbekit_launch", slots, index, T.address_of(launch[0]))

    host = {"tbekit_steps": function("tbekit_steps", {"call": "handle"}, start_steps)}
    return {f"step{index}": kernel.function for index, kernel in enumerate(kernels)}, host


def _generate(functions: Functions, target: dict[str, Any]) -> Any:
    """Run TVM's code generator alone. Its simplifier would change what NaN and rounding do."""
    chosen = tvm.target.Target(target)
    module = tvm.IRModule({name: f.with_attr("target", chosen) for name, f in functions.items()})
    return tvm.get_global_func(f"target.build.{target['kind']}")(module, chosen)


def _object_file(module: Any) -> bytes:
    with toolchain.scratch_folder() as folder:
        module.write_to_file(str(folder / "kernel.o"))
        return (folder / "kernel.o").read_bytes()


def _parts(steps: Functions) -> list[Functions]:
    """Step n goes to part n modulo their number. Parts are compiled side by side."""
    count = min(_MOST_PARTS, ceil_div(len(steps), _STEPS_IN_PART))
    return [dict(list(steps.items())[first::count]) for first in range(count)]


def _compile_llvm(lowered: Lowered) -> tuple[str, bytes]:
    program = lowered.call.program
    processor = PROCESSORS[program.arch]
    compiler = toolchain.c_compiler(processor.family)

    def compiled(functions: Functions) -> tuple[str, bytes]:
        module = _generate(functions, processor.llvm_target)
        return str(module.inspect_source("ll")), _object_file(module)

    # The host code stays apart, or it would inline a second copy of each step.
    with ThreadPoolExecutor() as pool:
        parts = list(pool.map(compiled, [*_parts(lowered.steps), lowered.host]))
    files = {f"part{number}.o": content for number, (_, content) in enumerate(parts)}
    flags = ("-fopenmp",) if any(most(step.plan.threads) > 1 for step in program.steps) else ()
    # The metadata holds addresses in this process, and would differ from build to build.
    source = re.sub(r"(?m)^!\d+ = .*\n", "", "\n".join(source for source, _ in parts))
    return source, toolchain.link(compiler, "launch_cpu.c", flags, files)


def _embedding(names: Sequence[str]) -> bytes:
    """Assembly for a null-terminated array of pointers to these files' contents."""
    lines = [".data", ".balign 8", ".globl tbekit_cubins", "tbekit_cubins:"]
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
        module = _generate(functions, {"kind": "cuda", "arch": program.arch})
        # TVM's preamble includes headers that nothing here uses, and that nvcc is slow to read.
        kernels = "".join(str(module.inspect_source("cuda")).partition('extern "C"')[1:])
        files = {"kernel.cu": (INTRINSICS + kernels).encode()}
        return kernels, toolchain.run(command, files, "kernel.cubin")

    baseline = Processor(family, "x86-64" if family == "x86_64" else None, 16)
    with ThreadPoolExecutor() as pool:
        pending = pool.map(compiled, _parts(lowered.steps))
        host = _object_file(_generate(lowered.host, baseline.llvm_target))
        parts = list(pending)
    cubins = {f"cubin{number}": cubin for number, (_, cubin) in enumerate(parts)}
    files = {"kernel.o": host, **cubins, "cubins.s": _embedding(list(cubins))}
    # It stays loaded, since a captured graph may still launch its code.
    binary = toolchain.link(compiler, "launch_cuda.c", ("-ldl", "-Wl,-z,nodelete"), files)
    return INTRINSICS + "".join(kernels for kernels, _ in parts), binary
