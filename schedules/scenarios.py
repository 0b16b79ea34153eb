"""Scenarios: the parts of a dynamic problem's range that each get a plan of their own."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from tbekit.descriptors.sizes import (
    Flag,
    Size,
    both,
    ceil_div,
    divisor,
    is_fixed,
    most,
    possibly,
    substitute,
    typical,
    within,
)
from tbekit.schedules.axes import simplify_axes
from tbekit.schedules.problem import Problem


@dataclass(frozen=True)
class Scenario:
    """A problem as it is where `when` holds."""

    problem: Problem
    when: Flag = True

    def open_axes(self, among: Iterable[int]) -> list[int]:
        """Those whose extents are known only at run time."""
        return [axis for axis in among if not is_fixed(self.problem.axes[axis].extent)]

    def where(
        self,
        axis: int,
        low: int = 0,
        high: int | None = None,
        usual: int | None = None,
        multiple: int = 1,
    ) -> "Scenario":
        """The part in which an axis has such an extent, planned for the `usual` one."""
        old = self.problem.axes[axis].extent
        high = most(old) if high is None else high
        unit = math.lcm(multiple, divisor(old))
        when = both(self.when, old >= low, old <= high, old % multiple <= 0)
        if not isinstance(old, Size) or not possibly(when):
            return Scenario(self.problem, when)
        if ceil_div(max(low, 1), unit) > high // unit:  # an empty axis needs no plan of its own
            return Scenario(self.problem, False)
        usual = ceil_div(typical(old) if usual is None else usual, unit)
        new = unit * within(old // unit, ceil_div(low, unit), high // unit, usual)
        return Scenario(self.problem.resized(partial(substitute, old=old, new=new)), when)

    def usually(self, axes: Iterable[int], extent: int) -> "Scenario":
        """The same range, planned for these extents."""
        found = self
        for axis in self.open_axes(axes):
            found = found.where(axis, usual=extent)
        return found

    def exactly(self, axis: int, extent: int) -> "Scenario":
        found = self.where(axis, extent, extent)
        return Scenario(simplify_axes(found.problem), found.when)
