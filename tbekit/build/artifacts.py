"""From a schedule and the order of its tensors to a stored kernel."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import tvm
from tvm import te

from tbekit import tuning
from tbekit.build.calls import Argument, Call
from tbekit.build.memory import require_room
from tbekit.build.targets import compile_program, lower_program
from tbekit.config import current_config
from tbekit.descriptors.tensors import TensorSpec
from tbekit.errors import TbeError
from tbekit.runtime import hardware, store
from tbekit.runtime.artifact import Artifact, Variant
from tbekit.runtime.kernel import Kernel
from tbekit.runtime.lifetime import checkpoint, undisturbed
from tbekit.schedules import Schedule
from tbekit.schedules.planning import VARIATIONS, Changes, plan
from tbekit.schedules.program import Program
from tbekit.schedules.tensors import key_of

Tensors = Mapping[te.Tensor, TensorSpec]  # in the order of the kernel's arguments


def _arguments(schedule: Schedule, inputs: Tensors, outputs: Tensors) -> list[Argument]:
    return [
        Argument(spec, schedule.buffers.get(key_of(tensor)), is_output=tensors is outputs)
        for tensors in (inputs, outputs)
        for tensor, spec in tensors.items()
    ]


@undisturbed()
def lower(schedule: Schedule, inputs: Tensors, outputs: Tensors) -> str:
    """The loop nests as TVMScript. Nothing is compiled or written."""
    arguments = _arguments(schedule, inputs, outputs)
    lowered = (lower_program(Call(program, arguments)) for program in schedule.programs)
    return "\n".join(tvm.IRModule(each.steps).script() for each in lowered)


@undisturbed()
def build(
    schedule: Schedule, inputs: Tensors, outputs: Tensors, name: str, call: dict[str, Any] | None
) -> Kernel:
    """Compile for each architecture of the schedule, and store the result under `name`."""
    config, arguments = current_config(), _arguments(schedule, inputs, outputs)
    if config.tune and any(spec.is_dynamic for spec in inputs.values()):
        raise TbeError("tune=True needs a fixed shape to time; give every size, or use tune=False")
    if config.tune and schedule.batch_invariant:
        raise TbeError("tune=True would undo batch_invariant=True; use one of them")
    specs = tuple(inputs.values()), tuple(outputs.values())
    blank = Artifact(name, *specs, call, (), _digest(schedule, arguments))

    def compiled(program: Program, **notes: Any) -> Variant:
        require_room()
        lowered = lower_program(Call(program, arguments))
        source, binary = compile_program(lowered)
        notes |= {"shared_bytes": lowered.shared_bytes} if lowered.shared_bytes else {}
        return Variant(program.target, program.arch, program.describe() | notes, source, binary)

    variants, candidates = [], []
    for program in schedule.programs:
        replanned = partial(plan, schedule.problems, program.target, program.arch)
        if not config.tune:
            variants.append(compiled(program))
        elif rules := tuning.recorded_rules(blank, program.arch, config.kernel_dir):
            variants.append(compiled(replanned(json.loads(rules)), rules=rules, tuned=True))
        else:
            plans = [compiled(p, rules=r) for r, p in _distinct(replanned, program.target).items()]
            variants.append(plans[0])
            candidates += [replace(blank, variants=(variant,)) for variant in plans]
    checkpoint()
    kernel = store.publish(replace(blank, variants=tuple(variants)), config.kernel_dir)
    tuning.save_candidates(candidates, config.kernel_dir)
    # Candidates for another machine wait there for `tbekit.tune`.
    if any(not hardware.obstacle(v.arch, v.plan) for each in candidates for v in each.variants):
        return tuning.tune(name, config.kernel_dir)
    return kernel


def _distinct(replanned: Callable[[Changes], Program], target: str) -> dict[str, Program]:
    """The default program and its variations, by the changes that give each, as JSON."""
    found: dict[Any, tuple[str, Program]] = {}
    for changes in ({}, *VARIATIONS[target]):
        program = replanned(changes)
        key = tuple((step.problem.axes, step.plan) for step in program.steps)
        found.setdefault(key, (json.dumps(changes), program))
    return dict(found.values())


def _digest(schedule: Schedule, arguments: Sequence[Argument]) -> str:
    """Equal for graphs that compute the same from the same arguments, on any target."""
    facts: list[Any] = [argument.buffer for argument in arguments]
    facts += ["batch invariant"] * schedule.batch_invariant
    for problem in schedule.problems:
        numbers = {value: number for number, value in enumerate(problem.nodes)}
        facts += [(n.op, n.dtype, [numbers[arg] for arg in n.args], n.attr) for n in problem.nodes]
        facts += [problem.axes, [(store.access, numbers[store.value]) for store in problem.stores]]
    return hashlib.sha256(repr(facts).encode()).hexdigest()
