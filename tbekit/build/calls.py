"""The array that describes one call: where its buffers are, its sizes, and its branches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tvm.tirx.script import builder as T

from tbekit.build.host_sizes import HostSizes
from tbekit.descriptors.dtypes import itemsize
from tbekit.descriptors.sizes import round_up
from tbekit.descriptors.tensors import TensorSpec, dimensions_of
from tbekit.schedules.control import (
    Expr,
    Flag,
    Int,
    Variable,
    all_of,
    bind,
    equal,
    typed,
    view,
    when,
)
from tbekit.schedules.nodes import Buffer
from tbekit.schedules.program import Branch, Program, Step

_SCRATCH_SLOT, _LAUNCHER_SLOTS = 0, 3


@dataclass(frozen=True)
class Argument:
    spec: TensorSpec
    buffer: Buffer | None  # None if the graph never reads it
    is_output: bool


class Call:
    """After the launcher's own slots, the array has one for each of these.

    A tensor: its address. A dimension: its size. A choice: the number of the branch that is taken.
    A scratch buffer: its offset.
    """

    def __init__(self, program: Program, arguments: Sequence[Argument]) -> None:
        self.program = program
        self.arguments = [argument for argument in arguments if argument.spec.size]
        self.dimensions = dimensions_of(a.spec for a in arguments if not a.is_output)
        scratch = (buffer for branch in program.branches for buffer in branch.scratch)
        tensors = (argument.buffer for argument in self.arguments)
        owners = [*tensors, *self.dimensions, *range(len(program.choices)), *scratch]
        self._slots = {owner: slot for slot, owner in enumerate(owners, _LAUNCHER_SLOTS)}
        self.length = _LAUNCHER_SLOTS + len(owners)

    def _get(self, slots: Expr, owner: Any) -> Expr:
        return view(slots, "int64")[self._slots[owner]]

    def set(self, slots: Expr, owner: Any, value: Any) -> None:
        T.buffer_store(view(slots, "int64"), typed(value, "int64"), [self._slots[owner]])

    def set_tensor(self, slots: Expr, place: Int, address: Expr) -> None:
        T.buffer_store(view(slots, "int64"), address, [_LAUNCHER_SLOTS + place])

    def address(self, slots: Expr, buffer: Buffer) -> Expr:
        start = view(slots, "int64")[_SCRATCH_SLOT] if buffer.scratch else 0
        # Only a dynamic kernel's steps can name a tensor that is always empty, and never read it.
        return (
            bind(start + self._get(slots, buffer)) if buffer in self._slots else typed(0, "int64")
        )

    def sizes(self, slots: Expr) -> HostSizes:
        return HostSizes({each: self._get(slots, each) for each in self.dimensions})

    def choose_branches(self, slots: Expr, admits: Callable[[int], Flag]) -> Expr:
        """Fill in the choices and the scratch offsets, and return the bytes of scratch.

        `admits` asks the device about a step that it may refuse, by the step's number.
        """
        total = Variable(typed(0, "int64"))
        for choice in range(len(self.program.choices)):
            self.set(slots, choice, -1)
        for choice, number, branch, steps in self._numbered():
            for _ in when(number == 0 or self._get(slots, choice) < 0):
                sizes = self.sizes(slots)
                for _ in when(sizes(branch.when) > 0):
                    for _ in when(all_of(*(admits(n) for n, step in steps if step.is_refusable))):
                        self.set(slots, choice, number)
                        for buffer in branch.scratch:
                            self.set(slots, buffer, total.get())
                            nbytes = round_up(buffer.size * itemsize(buffer.dtype), 256)
                            total.set(total.get() + typed(sizes(nbytes), "int64"))
        return total.get()

    def chosen_steps(self, slots: Expr) -> Iterator[tuple[int, Step]]:
        """Each step with its number, inside the test that its branch is taken."""
        for choice, number, _branch, steps in self._numbered():
            is_only = len(self.program.choices[choice]) == 1
            for _ in when(is_only or equal(self._get(slots, choice), number)):
                yield from steps

    def _numbered(self) -> Iterator[tuple[int, int, Branch, list[tuple[int, Step]]]]:
        """Each branch after the number of its choice and its own, then its numbered steps."""
        first = 0
        for choice, branches in enumerate(self.program.choices):
            for number, branch in enumerate(branches):
                yield choice, number, branch, list(enumerate(branch.steps, first))
                first += len(branch.steps)
