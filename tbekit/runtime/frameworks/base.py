"""The steps of a call that differ between array libraries."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from tbekit.descriptors.layouts import Shape
from tbekit.descriptors.tensors import TensorSpec
from tbekit.errors import TbeError
from tbekit.runtime.binary import Binary, Binding, Call
from tbekit.runtime.frameworks.dlpack_abi import address_of

CUDA_ALIGNMENT = 16


class Description(NamedTuple):
    shape: Shape
    dtype: str
    device: str  # "cpu", "cuda:0", ...


class Framework(ABC):
    """Complaints about an array are TbeErrors that leave out their subject: "is read-only"."""

    name: str
    entry = "run"  # the one of a binary's Entries that takes what `export` gives
    unsigned_total = "uint64"  # the type of a sum of unsigned integers

    @abstractmethod
    def describe(self, array: Any) -> Description:
        """Refuses an array whose memory does not hold its values."""

    @abstractmethod
    def readable(self, array: Any) -> Any:
        """`array`, or a copy if the kernel cannot read it where it lies."""

    @abstractmethod
    def check_writable(self, array: Any) -> None: ...

    @abstractmethod
    def empty(self, spec: TensorSpec, like: Any) -> Any: ...

    def is_misaligned(self, array: Any) -> bool:
        """Whether a result must be computed elsewhere and then assigned to `array`."""
        return False

    def export(self, array: Any) -> Any:
        """What the binary is given for `array`, which the caller keeps alive."""
        return array

    def data_address(self, array: Any) -> int:
        return address_of(self.export(array))

    def launching(self, like: Any, *others: Any) -> AbstractContextManager[Any]:
        """Selects the device and stream of a call with these arrays."""
        return nullcontext()

    def mark_written(self, arrays: Sequence[Any]) -> None:
        """Tell the library that a kernel has changed these arrays of the user's."""
        return None

    def finish(self, result: Any, like: Any) -> Any:
        """What the user gets for an array from `empty`."""
        return result

    def short_path(
        self, source: Binding | Binary, array_type: type, checked: Call, copies: bool
    ) -> Call | None:
        """A call that leaves checking to the binary, and passes anything unusual to `checked`.

        With `copies` it spends a little time to find the inputs that need a copy, and makes it.
        """
        return None

    # The rest serves callers that pick a kernel to suit an array.

    def traits(self, array: Any) -> Hashable:
        """Equal for arrays that are described alike and lie in memory alike. It must be quick."""
        return self.describe(array)

    def is_ready(self, array: Any) -> bool:
        """Whether a short path takes `array` without `copies`."""
        return True

    def memory_order(self, array: Any) -> tuple[int, ...] | None:
        """For an array that is not contiguous, the order of axes in which it is, if any."""
        return None

    def permuted(self, array: Any, order: Sequence[int]) -> Any:
        return array.transpose(order)

    def cast(self, array: Any, dtype: str) -> Any:
        return array.astype(dtype)

    def nearest(self, dtype: str) -> str:
        """The type that this library uses where the array API asks for `dtype`."""
        return dtype

    def with_wide_types(self) -> AbstractContextManager[Any]:
        """Inside, `nearest` changes no type."""
        return nullcontext()


def dense_order(shape: Shape, strides: Sequence[int], unit: int) -> tuple[int, ...] | None:
    """The axes from outermost to innermost, unless the elements have gaps or overlap."""
    order = sorted(range(len(shape)), key=strides.__getitem__, reverse=True)
    for axis in reversed(order):
        if shape[axis] != 1 and strides[axis] != unit:
            return None
        unit *= shape[axis]
    return tuple(order)


def is_aligned(address: int) -> bool:
    return address % CUDA_ALIGNMENT == 0


def check_contiguous(contiguous: bool) -> None:
    if not contiguous:
        raise TbeError("is not contiguous; give a C-contiguous array")


def naming(what: str, check: Callable[..., Any], *arguments: Any) -> Any:
    """Run a check whose complaint lacks a subject, and give it one."""
    try:
        return check(*arguments)
    except TbeError as error:
        raise TbeError(f"{what} {error}") from None
    except Exception as error:
        raise TbeError(f"{what} cannot be used: {error}") from error
