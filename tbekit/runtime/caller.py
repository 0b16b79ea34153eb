"""Runs a kernel on arrays: by a framework's short path if it has one, else checking everything."""

import math
import weakref
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import mul
from typing import TYPE_CHECKING, Any

from tbekit.descriptors.tensors import TensorSpec
from tbekit.errors import TbeError
from tbekit.runtime import hardware
from tbekit.runtime.frameworks import framework_of
from tbekit.runtime.frameworks.base import Binding, Framework
from tbekit.runtime.launch import launch
from tbekit.runtime.library import Library

if TYPE_CHECKING:
    from tbekit.runtime.kernel import Kernel

# Up to here a call takes a few microseconds. Getting the GIL back can take milliseconds.
KEEP_GIL_BYTES = 64 * 1024
DEVICE_OF_TARGET = {"llvm": "cpu", "cuda": "cuda"}


class Caller:
    def __init__(self, kernel: "Kernel", library: Library | None) -> None:
        self._kernel = weakref.ref(kernel)
        self._name, self._target, self._arch = kernel.name, kernel.target, kernel.arch
        self._inputs, self._outputs = kernel.inputs, kernel.outputs
        self._library = library
        # Operator files merge neighbouring axes before they make their placeholders.
        self._takes_unmerged = kernel.call is None
        self._binding: Binding | None = None
        self._array_type: type | None = None

    def dispatch(self, *inputs: Any, out: Any = None) -> Any:
        """Make a checked call, and have later ones with this type of array take its short path."""
        try:
            binding = self._binding or self._bind()
            result = self._checked_call(binding, inputs, out)
        except TbeError as error:
            raise TbeError(f"kernel {self._name}: {error}") from error.__cause__
        if inputs and type(inputs[0]) is not self._array_type:
            self._specialize(binding, inputs[0])
        return result

    def _bind(self) -> Binding:
        obstacle = hardware.obstacle(self._arch)
        if obstacle or self._library is None:
            raise TbeError(f"it was built for {self._arch}, but {obstacle}")
        specs = self._inputs + self._outputs
        on_gpu = self._target == "cuda"
        release_gil = on_gpu or sum(spec.nbytes for spec in specs) > KEEP_GIL_BYTES
        run = run_bits = self._library.function("run", release_gil)
        if not on_gpu and any(spec.dtype == "bfloat16" and spec.size for spec in specs):
            run_bits = self._library.function("run_bits", release_gil)
        self._binding = Binding(
            self._inputs, self._outputs, run, run_bits, tuple(bool(s.size) for s in specs)
        )
        return self._binding

    def _specialize(self, binding: Binding, array: Any) -> None:
        self._array_type = type(array)
        kernel = self._kernel()
        # The binary does not see empty tensors, so it cannot check them.
        if kernel and all(spec.size for spec in self._inputs + self._outputs):
            short_path = framework_of(array).short_path(binding, type(array), self.dispatch)
            kernel.__call__ = short_path or self.dispatch

    def _checked_call(self, binding: Binding, inputs: Sequence[Any], out: Any) -> Any:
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
        framework = _naming(given[0][0], framework_of, lead)
        for (what, array), spec in zip(given, self._inputs + self._outputs, strict=False):
            _naming(what, self._check, array, spec, framework, lead)
        for what, array in given[len(inputs) :]:
            _naming(what, framework.check_writable, array)
        return launch(binding, framework, inputs, outputs, self._takes_unmerged)

    def _given_outputs(self, out: Any) -> Sequence[Any]:
        if out is None:
            return ()
        outputs = out if isinstance(out, tuple | list) else (out,)
        if len(outputs) != len(self._outputs):
            raise TbeError(f"it has {len(self._outputs)} output(s), but out has {len(outputs)}")
        return outputs

    def _check(self, array: Any, spec: TensorSpec, framework: Framework, lead: Any) -> None:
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
        if shape != spec.shape and not (self._takes_unmerged and _merges_to(shape, spec.shape)):
            raise TbeError(f"has shape {shape}, but the kernel was built for {spec.shape}")


def _merges_to(shape: Sequence[int], merged: Sequence[int]) -> bool:
    ends, merged_ends = (set(accumulate(s, mul, initial=1)) for s in (shape, merged))
    return math.prod(shape) == math.prod(merged) and merged_ends <= ends


def _naming(what: str, check: Callable[..., Any], *arguments: Any) -> Any:
    """Run a check whose complaint lacks a subject, and give it one."""
    try:
        return check(*arguments)
    except TbeError as error:
        raise TbeError(f"{what} {error}") from None
    except Exception as error:
        raise TbeError(f"{what} cannot be used: {error}") from error
