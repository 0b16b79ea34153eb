"""The few shapes with -1 that stand for every shape: neighbouring axes of one kind are merged."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tbekit.config import current_config
from tbekit.descriptors.layouts import Shape
from tbekit.descriptors.shapes import UNKNOWN_SIZE

# A short innermost axis usually runs faster if it is fixed. That costs a build for each length,
# which only a large array repays.
LONGEST_FIXED_AXIS = 32
FIXED_FROM_BYTES = 1_000_000


class Form(NamedTuple):
    """How a kernel sees an array."""

    sizes: Shape  # in this call
    shape: Shape  # as the kernel is built: -1, or the size
    axes: tuple[int, ...] = ()  # the reduced ones


def merged(shape: Sequence[int], axes: Collection[int], itemsize: int) -> Form:
    """The form for reducing `axes`, which are counted from the front and may be none.

    With K for kept and R for reduced it is (K, R), (K, R, K), (R, K, R) or a longer alternation.
    """
    # A batch of one row must get the kernel of any other batch.
    invariant = current_config().batch_invariant
    sizes: list[int] = []
    reduced: list[bool] = []
    for axis, size in enumerate(shape):
        is_reduced = axis in axes
        if size == 1 and (is_reduced or not invariant):
            continue
        if reduced and reduced[-1] == is_reduced:
            sizes[-1] *= size
        else:
            sizes.append(size)
            reduced.append(is_reduced)
    if True not in reduced:
        sizes, reduced = [math.prod(sizes), 1], [False, True]
    elif reduced[0] and len(reduced) < 3:
        sizes, reduced = [1, *sizes], [False, *reduced]
    built = [UNKNOWN_SIZE] * len(sizes)
    is_large = math.prod(sizes) * itemsize >= FIXED_FROM_BYTES
    if is_large and sizes[-1] <= LONGEST_FIXED_AXIS and not invariant:
        built[-1] = sizes[-1]
    return Form(tuple(sizes), tuple(built), tuple(range(not reduced[0], len(sizes), 2)))
