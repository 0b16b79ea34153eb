"""Compare a kernel's results with the reference."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tbekit.errors import TbeError
from tbekit.reference.operators import Expected, expect
from tbekit.reference.sizes import fixed_call, keywords
from tbekit.reference.transfer import to_cuda, to_numpy

# Elements judged at a time, so that the temporaries stay in cache.
PIECE = 2**15


class MismatchError(TbeError):
    """A result is further from the reference than the contract allows."""


def call_of(kernel: Any) -> Mapping[str, Any]:
    if kernel.call is None:
        raise TbeError(f"kernel {kernel.name} is not a built-in operator, so it has no reference")
    return dict(kernel.call)


def edition_of(call: Mapping[str, Any]) -> int:
    """Of the rules for values. The first allowed a result to overflow or underflow on the way."""
    return int(call.get("edition", 1))


@np.errstate(all="ignore")
def evaluate(
    op_name: str, arguments: Mapping[str, Any], *arrays: Any, ori_shape: Sequence[int] | None = None
) -> tuple[np.ndarray, ...]:
    """An operator's outputs, correctly rounded. `arguments` holds its parameters by name."""
    outputs = _expect({"op": op_name, "arguments": arguments}, arrays, ori_shape)
    return tuple(expected.stored() for expected in outputs)


def _expect(
    call: Mapping[str, Any], inputs: Sequence[Any], ori_shape: Sequence[int] | None
) -> list[Expected]:
    arrays = [to_numpy(array) for array in inputs]
    arguments = fixed_call(call, arrays, ori_shape)["arguments"]
    return expect(call["op"], {**arguments, "edition": edition_of(call)}, arrays)


def check(kernel: Any, *arrays: Any, ori_shape: Sequence[int] | None = None) -> None:
    """Run `kernel` on `arrays`, and raise MismatchError unless every result is right."""
    call = call_of(kernel)
    placed = map(to_cuda, arrays) if kernel.target == "cuda" else arrays
    compare(call, arrays, kernel(*placed, **keywords(kernel, ori_shape)), ori_shape)


@np.errstate(all="ignore")
def compare(
    call: Mapping[str, Any],
    inputs: Sequence[Any],
    results: Any,
    ori_shape: Sequence[int] | None = None,
) -> None:
    """Raise MismatchError unless `results` (an array, or several) are right for `inputs`.

    Each -1 of the call is read from the inputs. `ori_shape` is the first one's logical shape, which
    is needed if padding hides a -1.
    """
    op, outputs = call["op"], _expect(call, inputs, ori_shape)
    results = results if isinstance(results, tuple | list) else [results]
    if len(results) != len(outputs):
        raise MismatchError(f"{op}: got {len(results)} outputs, expected {len(outputs)}")
    for number, (result, expected) in enumerate(zip(results, outputs, strict=True)):
        _compare_output(f"{op}: output {number}", to_numpy(result), expected)


def _compare_output(what: str, result: np.ndarray, expected: Expected) -> None:
    nearest = expected.stored()
    if (result.shape, result.dtype) != (nearest.shape, nearest.dtype):
        raise MismatchError(
            f"{what} is {result.dtype} {result.shape}, expected {nearest.dtype} {nearest.shape}"
        )
    got, wanted = result.reshape(-1), nearest.reshape(-1)
    differing = np.flatnonzero((got != wanted) & ((got == got) | (wanted == wanted)))
    if not differing.size:
        return
    expected = expected.flattened()
    wrong = []
    for places in np.array_split(differing, -(-differing.size // PIECE)):
        low, high, unconstrained = _allowed(expected, places, wanted[places])
        wrong.append(places[~((low <= got[places]) & (got[places] <= high) | unconstrained)])
    places = np.concatenate(wrong)
    if not places.size:
        return
    got, wanted = got[places], wanted[places]
    low, high, _ = _allowed(expected, places, wanted)
    # Worst by how many tolerances it is off; a NaN on one side only is worse than any.
    error, width = abs(got.astype(float) - wanted), high.astype(float) - low
    worst = np.argmax(error / np.maximum(width, 1e-100))
    index = tuple(int(i) for i in np.unravel_index(places[worst], result.shape))
    raise MismatchError(
        f"{what} differs from the reference in {places.size} of {result.size} elements; "
        f"the worst is at {index}: got {got[worst].item()}, expected {wanted[worst].item()} "
        f"(allowed: {low[worst].item()} to {high[worst].item()})"
    )


def _allowed(
    expected: Expected, places: np.ndarray, nearest: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The least and greatest right result at each place, and where anything is right."""
    element = expected.element
    value, slack = expected.value[places], expected.slack[places]
    value = value if value.dtype == np.longdouble else value.astype(np.float64)
    real = np.True_ if expected.padding is None else ~expected.padding[places]
    if element.scale is not None:
        slack = np.where(np.isfinite(slack), slack, 0) + element.scale
    loose = real & np.isfinite(value) & (slack > 0)
    low, high = (np.where(loose, element.store(value + s), nearest) for s in (-slack, slack))
    return low, high, real & np.isposinf(slack) & ~np.isinf(value)
