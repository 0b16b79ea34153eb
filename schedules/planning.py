"""The planner of each target, and the variations of its rules that are worth timing."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tbekit.descriptors.dtypes import is_float
from tbekit.descriptors.sizes import KIB, Flag, surely
from tbekit.schedules.cpu.planner import plan_cpu
from tbekit.schedules.cpu.rules import CpuRules
from tbekit.schedules.cuda.planner import plan_cuda
from tbekit.schedules.cuda.rules import CudaRules
from tbekit.schedules.problem import Problem
from tbekit.schedules.program import Branch, Program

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
        {"short_runs": False},
        {"skip_vectors": 256},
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
    choices = (
        _reachable(planner(problem, arch, _rules_for(problem, rules(**changes))))
        for problem in problems
        if problem.stores
    )
    return Program(target, arch, tuple(choices), rules(**changes).batch_invariant)


def _rules_for(problem: Problem, rules: Any) -> Any:
    """Integers give the same bits in any order, and so need no care."""
    reductions = (value for value in problem.nodes if value.op == "reduce")
    in_floats = any(is_float(term.dtype) for value in reductions for term in value.args)
    return replace(rules, batch_invariant=rules.batch_invariant and in_floats)


def _reachable(branches: Iterable[Branch]) -> tuple[Branch, ...]:
    """The branches that can be the first to hold."""
    found: list[Branch] = []
    settled: set[Flag] = {False}  # conditions under which an earlier branch is sure to be taken
    for branch in branches:
        if branch.when not in settled:
            found.append(branch)
        if not any(step.is_refusable for step in branch.steps):
            settled.add(branch.when)
            if surely(branch.when):
                return tuple(found)
    raise AssertionError("a planner's last branch must suit every size")
