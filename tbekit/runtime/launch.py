"""The part of a call that follows the checks: copies, allocation, and the binary itself."""

from collections.abc import Sequence
from itertools import compress, zip_longest
from typing import Any

from tbekit.errors import TbeError
from tbekit.runtime.binary import Binding
from tbekit.runtime.frameworks.base import Framework
from tbekit.runtime.lifetime import calls_kernels


def launch(
    binding: Binding,
    framework: Framework,
    inputs: Sequence[Any],
    outputs: Sequence[Any] = (),
    reshapes: bool = False,
) -> Any:
    """Run a binding of fixed shapes. With `reshapes`, arrays are viewed in its shapes first."""
    lead = (inputs or outputs)[0]
    try:
        with framework.launching(*inputs, *outputs):
            readable = [framework.readable(array) for array in inputs]
            results = [
                framework.empty(spec, lead) if y is None or framework.is_misaligned(y) else y
                for y, spec in zip_longest(outputs, binding.outputs)
            ]
            if any(spec.size for spec in binding.outputs):
                arrays = [*readable, *results]
                if reshapes:  # JAX's are copies, which must live until `launching` has waited
                    arrays = _reshaped(binding, arrays)
                _run(binding, framework, arrays)
            for y, result in zip(outputs, results, strict=False):
                if y is not result:
                    y[...] = result
        if outputs:
            framework.mark_written(outputs)
        results = list(outputs) or [framework.finish(result, lead) for result in results]
    except TbeError:
        raise
    except Exception as error:
        raise TbeError(str(error) or type(error).__name__) from error
    return results[0] if len(results) == 1 else tuple(results)


def _reshaped(binding: Binding, arrays: Sequence[Any]) -> list[Any]:
    pairs = zip(arrays, binding.inputs + binding.outputs, strict=True)
    return [a if getattr(a, "shape", s.shape) == s.shape else a.reshape(s.shape) for a, s in pairs]


def _run(binding: Binding, framework: Framework, arrays: Sequence[Any]) -> None:
    arrays = list(compress(arrays, binding.taken))
    tensors = [framework.export(array) for array in arrays]
    try:
        getattr(binding.entries, framework.entry)(*tensors)
    except Exception:
        # The binary has one message for all that it refuses.
        specs = compress(binding.inputs + binding.outputs, binding.taken)
        starts = map(framework.data_address, arrays)
        spans = [(start, spec.nbytes) for start, spec in zip(starts, specs, strict=True)]
        first_output = sum(binding.taken[: len(binding.inputs)])
        for place, (start, size) in enumerate(spans[first_output:], first_output):
            if any(start < other + n and other < start + size for other, n in spans[:place]):
                raise TbeError("out overlaps another argument; give it its own memory") from None
        raise


calls_kernels(_run.__code__.co_filename)
