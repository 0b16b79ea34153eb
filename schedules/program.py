"""What a target's planner hands to the build: problems to run in order, each with its plan."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tbekit.descriptors.sizes import MAX_ELEMENTS, Extent, Flag, is_fixed, least, most
from tbekit.schedules.nodes import Buffer
from tbekit.schedules.problem import Problem


@dataclass(frozen=True)
class Step:
    problem: Problem
    plan: Any  # the target's frozen plan
    is_refusable: bool = False  # some devices of its architecture cannot run it

    @property
    def axes(self) -> str:
        """Such as "k64 r8..128", for 64 kept positions and 8 to 128 reduced ones."""
        return " ".join("kr"[axis.reduced] + _shown(axis.extent) for axis in self.problem.axes)


@dataclass(frozen=True)
class Branch:
    """One way to solve a problem."""

    steps: tuple[Step, ...]
    when: Flag = True
    splits: Extent = 1  # how many workers share one row through scratch memory

    @property
    def scratch(self) -> list[Buffer]:
        """The scratch buffers that it writes."""
        written = (store.access.buffer for step in self.steps for store in step.problem.stores)
        return [buffer for buffer in dict.fromkeys(written) if buffer.scratch]

    def __str__(self) -> str:
        first = self.steps[0]
        fields = vars(first.plan) | {"splits": self.splits}
        words = (
            value
            if isinstance(value, str)
            else name
            if value is True
            else f"{name}={_shown(value)}"
            for name, value in fields.items()
            if value is True or value not in (0, 1)
        )
        return f"{first.axes}: {' '.join(words)}"


@dataclass(frozen=True)
class Program:
    target: str
    arch: str
    # For each problem in turn, a call takes the first branch whose condition holds.
    choices: tuple[tuple[Branch, ...], ...]
    batch_invariant: bool

    @cached_property
    def branches(self) -> tuple[Branch, ...]:
        return tuple(branch for choice in self.choices for branch in choice)

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        return tuple(step for branch in self.branches for step in branch.steps)

    @cached_property
    def written(self) -> set[Buffer]:
        return {store.access.buffer for step in self.steps for store in step.problem.stores}

    def has_neighbour(self, step: Step, side: int) -> bool:
        """Whether a call that runs `step` runs another before it (side 0) or after it (side -1)."""
        return all(branch.steps[side] is not step for branch in self.choices[side])

    def describe(self) -> dict[str, Any]:
        """The plan that is stored with the kernel: the first step's, which reads the input."""
        if not self.steps:
            return {"strategy": "empty", "splits": 1, "steps": 0}
        if not all(step.problem.is_fixed for step in self.steps):
            return {"strategy": "dynamic", "plans": list(map(str, self.branches))}
        first, splits = self.steps[0], self.branches[0].splits
        steps = sum(len(choice[0].steps) for choice in self.choices)
        return vars(first.plan) | {"splits": splits, "steps": steps, "axes": first.axes}


def _shown(extent: Extent) -> str:
    if is_fixed(extent):
        return str(extent)
    return f"{max(least(extent), 0)}..{most(extent) if most(extent) < MAX_ELEMENTS // 64 else ''}"
