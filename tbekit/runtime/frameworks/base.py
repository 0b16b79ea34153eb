"""The steps of a call that differ between array libraries."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from tbekit.descriptors.layouts import Shape
from tbekit.descriptors.tensors import TensorSpec
from tbekit.errors import TbeError

CUDA_ALIGNMENT = 16

Call = Callable[..., Any]


class Binding(NamedTuple):
    """A kernel's signature and entry points. These check their arguments before they write."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    run: Call
    run_bits: Call  # takes uint16 in place of bfloat16
    taken: tuple[bool, ...]  # which arguments they take: not those that are always empty


class Description(NamedTuple):
    shape: Shape
    dtype: str
    device: str  # "cpu", "cuda:0", ...


class Framework(ABC):
    """Complaints about an array are TbeErrors that leave out their subject: "is read-only"."""

    name: str
    bfloat16_as_bits = False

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
        """What the binary is given for `array`: a tensor that has `data_ptr()`."""
        return array

    def launching(self, like: Any) -> AbstractContextManager[Any]:
        """Selects the device and stream of a call."""
        return nullcontext()

    def finish(self, result: Any, like: Any) -> Any:
        """What the user gets for an array from `empty`."""
        return result

    def short_path(self, binding: Binding, array_type: type, checked: Call) -> Call | None:
        """A call that leaves checking to the binary, and passes anything unusual to `checked`."""
        return None


def is_aligned(address: int) -> bool:
    return address % CUDA_ALIGNMENT == 0


def check_contiguous(contiguous: bool) -> None:
    if not contiguous:
        raise TbeError("is not contiguous; give a C-contiguous array")
