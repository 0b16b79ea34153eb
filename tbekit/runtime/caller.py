"""Runs a kernel on arrays: by a framework's short path if it has one, else checking everything."""

import math
import weakref
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import TYPE_CHECKING, Any

from tbekit.descriptors.layouts import Shape
from tbekit.descriptors.shapes import parse_shape
from tbekit.descriptors.tensors import TensorSpec
from tbekit.errors import TbeError
from tbekit.runtime import hardware
from tbekit.runtime.binary import Binary
from tbekit.runtime.frameworks import framework_of
from tbekit.runtime.frameworks.base import Framework, naming
from tbekit.runtime.launch import launch
from tbekit.runtime.library import Library

if TYPE_CHECKING:
    from tbekit.runtime.kernel import Kernel

DEVICE_OF_TARGET = {"llvm": "cpu", "cuda": "cuda"}


class Caller:
    def __init__(self, kernel: "Kernel", library: Library | None) -> None:
        self._kernel = weakref.ref(kernel)
        self._name, self._target, self._arch = kernel.name, kernel.target, kernel.arch
        self._inputs, self._outputs = kernel.inputs, kernel.outputs
        self._library, self._plan = library, kernel.variant.plan
        self._binary: Binary | None = None
        # Operator files merge neighbouring axes before they make their placeholders.
        self._takes_unmerged = kernel.call is None
        self._array_type: type | None = None
        self._copies = False

    @property
    def binary(self) -> Binary:
        # Not a cached_property, whose lock in Python 3.11 a forked child could find taken.
        if self._binary is None:
            obstacle = hardware.obstacle(self._arch, self._plan)
            if obstacle or self._library is None:
                raise TbeError(f"it was built for {self._arch}, but {obstacle}")
            self._binary = Binary(self._inputs, self._outputs, self._library, self._target)
        return self._binary

    def dispatch(self, *inputs: Any, out: Any = None, ori_shape: Any = None) -> Any:
        """Make a checked call, and have later ones with this type of array take its short path."""
        try:
            result = self._checked_call(self.binary, inputs, out, ori_shape)
        except TbeError as error:
            raise TbeError(f"kernel {self._name}: {error}") from error.__cause__
        if inputs:
            self._specialize(inputs)
        return result

    def _specialize(self, inputs: Sequence[Any]) -> None:
        framework, array_type = framework_of(inputs[0]), type(inputs[0])
        # Only a kernel that has met an input in need of a copy looks out for more.
        copies = self._copies or not all(map(framework.is_ready, inputs))
        if (array_type, copies) == (self._array_type, self._copies):
            return
        self._array_type, self._copies = array_type, copies
        kernel, binary = self._kernel(), self.binary
        # The binary does not see tensors that are always empty, so it cannot check them.
        if kernel and all(binary.taken):
            short_path = framework.short_path(binary, array_type, self.dispatch, copies)
            kernel.__call__ = short_path or self.dispatch

    def _checked_call(self, binary: Binary, inputs: Sequence[Any], out: Any, ori_shape: Any) -> Any:
        if len(inputs) != len(self._inputs):
            raise TbeError(
                f"it takes {len(self._inputs)} input(s), not {len(inputs)}; give results as out="
            )
        outputs = self._given_outputs(out)
        given = [(f"input {i}", array) for i, array in enumerate(inputs)]
        given += [(f"out {i}" if len(outputs) > 1 else "out", y) for i, y in enumerate(outputs)]
        if not given:
            raise TbeError("it has no input to take a framework from; give out=")
        lead = given[0][1]
        framework = naming(given[0][0], framework_of, lead)
        shapes = [
            naming(what, self._checked_shape, array, spec, framework, lead)
            for (what, array), spec in zip(given, self._inputs + self._outputs, strict=False)
        ]
        if ori_shape is not None:
            ori_shape = parse_shape(ori_shape, "ori_shape")
        binding = binary.remembered(tuple(shapes[: len(inputs)]), ori_shape)
        for (what, y), shape, spec in zip(
            given[len(inputs) :], shapes[len(inputs) :], binding.outputs, strict=False
        ):
            if shape != spec.shape:
                raise TbeError(f"{what} has shape {shape}, but the result has shape {spec.shape}")
            naming(what, framework.check_writable, y)
        return launch(binding, framework, inputs, outputs, self._takes_unmerged)

    def _given_outputs(self, out: Any) -> Sequence[Any]:
        if out is None:
            return ()
        outputs = out if isinstance(out, tuple | list) else (out,)
        if len(outputs) != len(self._outputs):
            raise TbeError(f"it has {len(self._outputs)} output(s), but out has {len(outputs)}")
        return outputs

    def _checked_shape(
        self, array: Any, spec: TensorSpec, framework: Framework, lead: Any
    ) -> Shape:
        if (other := framework_of(array)) is not framework:
            raise TbeError(
                f"is a {other.name} array, but the first is a {framework.name} array; "
                "use one framework in a call"
            )
        shape, dtype, device = framework.describe(array)
        wanted = DEVICE_OF_TARGET[self._target]
        if device.partition(":")[0] != wanted:
            raise TbeError(
                f"is on device {device}, but target {self._target} needs it on {wanted}; "
                "move it, or build for the other target"
            )
        if array is not lead and device != (first := framework.describe(lead).device):
            raise TbeError(f"is on device {device}, but the first array is on {first}")
        if dtype != spec.dtype:
            raise TbeError(f"has dtype {dtype}, but the kernel was built for {spec.dtype}")
        return spec.shape if self._takes_unmerged and _merges_to(shape, spec.shape) else shape


def _merges_to(shape: Sequence[int], merged: Sequence[int]) -> bool:
    ends, merged_ends = (set(accumulate(s, mul, initial=1)) for s in (shape, merged))
    return math.prod(shape) == math.prod(merged) and merged_ends <= ends
