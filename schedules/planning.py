"""The planner of each target, and the variations of its rules that are worth timing."""

from collections.abc import Mapping, Sequence
from typing import Any

from tbekit.descriptors.sizes import KIB
from tbekit.schedules.cpu.planner import plan_cpu
from tbekit.schedules.cpu.rules import CpuRules
from tbekit.schedules.cuda.planner import plan_cuda
from tbekit.schedules.cuda.rules import CudaRules
from tbekit.schedules.problem import Problem
from tbekit.schedules.program import Program

Changes = Mapping[str, Any]  # of the default rules, by name

_PLANNERS: dict[str, Any] = {"llvm": (plan_cpu, CpuRules), "cuda": (plan_cuda, CudaRules)}
VARIATIONS: dict[str, Sequence[Changes]] = {
    "llvm": (
        {"layout_rank": 1},
        {"terms": 8},
        {"streams": 1, "halves": False},
        {"totals_bytes": 16 * KIB},
        {"tile_bytes": 16 * KIB, "run_bytes": 2 * KIB},
        {"prefetch": False},
        {"instructions_per_thread": 4000},
        {"instructions_per_thread": 32000},
    ),
    "cuda": (
        {"unroll": 4},
        {"loads": 8},
        {"waves": 2},
        {"block": 128},
        {"block": 512},
        {"cluster": 1},
        {"run_bytes": 512},
        {"held": 16},
        {"held": 64},
        {"staged_run_bytes": 0},
        {"staged_run_bytes": 512},
    ),
}


def plan(problems: Sequence[Problem], target: str, arch: str, changes: Changes) -> Program:
    """A program that runs the problems in order."""
    planner, rules = _PLANNERS[target]
    parts = [planner(problem, arch, rules(**changes)) for problem in problems if problem.stores]
    steps = tuple(step for part in parts for step in part.steps)
    return Program(target, arch, steps, splits=parts[0].splits if parts else 1)
