"""auto_schedule: reads a graph's structure, never an operator's name."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import te

from tbekit.config import current_config, target_of
from tbekit.runtime.lifetime import undisturbed
from tbekit.schedules import blocked, planning, rewrites
from tbekit.schedules.axes import simplify_axes
from tbekit.schedules.nodes import Buffer
from tbekit.schedules.partition import partition
from tbekit.schedules.problem import Problem
from tbekit.schedules.program import Program
from tbekit.schedules.ranges.checks import with_checks
from tbekit.schedules.tensors import Key


@dataclass(frozen=True)
class Schedule:
    problems: tuple[Problem, ...]
    buffers: dict[Key, Buffer]
    programs: tuple[Program, ...]  # one for each architecture of the build configuration
    batch_invariant: bool


@undisturbed()
def auto_schedule(
    outputs: te.Tensor | Sequence[te.Tensor], like: Schedule | None = None
) -> Schedule:
    """Plan the graph that ends in `outputs`, for the target of `like` or of `build_config`."""
    parts, buffers = partition([outputs] if isinstance(outputs, te.Tensor) else outputs)
    problems = tuple(map(_simplified, with_checks([_masked(part) for part in parts])))
    config = current_config()
    archs = [program.arch for program in like.programs] if like else config.architectures()
    invariant = (like or config).batch_invariant
    rules = {"batch_invariant": invariant}
    programs = (planning.plan(problems, target_of(arch), arch, rules) for arch in archs)
    return Schedule(problems, buffers, tuple(programs), invariant)


def _masked(problem: Problem) -> Problem:
    problem = rewrites.compare_bytes_once(rewrites.mark_shifted_exponentials(problem))
    is_blocked = any(node.op == "padded" for node in problem.nodes)  # the 5HD branch
    return (
        blocked.trim_padding(simplify_axes(blocked.mask_padding(problem)))
        if is_blocked
        else problem
    )


def _simplified(problem: Problem) -> Problem:
    return rewrites.cheapen_smooth_values(simplify_axes(problem))
