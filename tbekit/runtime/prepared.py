"""Calls of cached kernels, worked out once for each shape of the arguments."""

from contextlib import nullcontext
from typing import Any, NamedTuple

from tbekit.config import current_config
from tbekit.descriptors.layouts import Shape
from tbekit.descriptors.tensors import TensorSpec
from tbekit.errors import TbeError
from tbekit.runtime import cache, cuda_driver, hardware
from tbekit.runtime.binary import Binary, Binding, Call
from tbekit.runtime.forms import Form
from tbekit.runtime.frameworks.base import Framework, naming
from tbekit.runtime.launch import launch


class Entry(NamedTuple):
    """An operator of one input and one output, and its names for those and for the axes."""

    op: str
    x: str = "x"
    y: str = "y"
    axes: str = "axes"


_OTHER_NAMES = {
    "reduce_sum_d": ("x", "y", "axis"),
    "reduce_mean_d": ("input_x", "output_y", "axes"),
    "reduce_max_d": ("x", "y", "axis"),
    "reduce_min_d": ("input_min", "output_min", "axis"),
    "reduce_all_d": ("input_data", "output_data", "axes"),
    "arg_max_d": ("x", "y", "dimension"),
    "arg_min_d": ("x", "y", "dimension"),
    "softmax_v2": ("input_x", "output_y", "axis"),
    "log_softmax_v2": ("input_x", "output_y", "axis"),
}


def entry_of(op: str) -> Entry:
    return Entry(op, *_OTHER_NAMES.get(op, ()))


class Operand(NamedTuple):
    """An input: the array's own shape, and the form in which the kernel reads its elements."""

    shape: Shape
    dtype: str
    form: Form


class Result(NamedTuple):
    """An output. Any shape will do that has the kernel's number of elements."""

    shape: Shape
    dtype: str


_binaries = cache.Memo()


def bind(op: str, device: str, **arguments: Any) -> Binding:
    """The cached kernel of `tbekit.ops.<op>` for "cpu" or "cuda:N", set to these arguments' sizes.

    Operands and Results stand for the tensor dicts, in the order that the kernel takes them. Other
    arguments are hashable, and JSON can hold them.
    """
    operands = [value for value in arguments.values() if type(value) is Operand]
    results = [value for value in arguments.values() if type(value) is Result]
    request = *arguments, *map(_without_sizes, arguments.values())
    key = op, device, request, current_config().batch_invariant
    binary = _binaries.get(key) or _binaries.remember(key, _load(op, arguments, device))
    places = binary.dimensions.places.values()
    inputs, outputs = (
        tuple([TensorSpec.plain(tuple(each.shape), each.dtype) for each in group])
        for group in (operands, results)
    )
    return binary.told(
        [operands[number].form.sizes[axis] for number, axis in places], inputs, outputs
    )


def call_of(binding: Binding, framework: Framework, array_type: type, copies: bool = True) -> Call:
    """`call(*inputs)`, for arrays that have the shapes, dtypes and device given to `bind`.

    Without `copies` it is a little quicker, but slow for an input that is not contiguous.
    """

    def checked(*inputs: Any) -> Any:
        for array in inputs:
            naming("an input", framework.describe, array)
        return launch(binding, framework, inputs)

    return framework.short_path(binding, array_type, checked, copies) or checked


def _without_sizes(value: Any) -> Any:
    if type(value) is Operand:
        return value.form.shape, value.dtype
    return value.dtype if type(value) is Result else value


def _as_argument(value: Any) -> Any:
    if type(value) is Operand:
        return {"shape": value.form.shape, "dtype": value.dtype}
    return {"dtype": value.dtype} if type(value) is Result else value


def _load(op: str, arguments: dict[str, Any], device: str) -> Binary:
    arguments = {name: _as_argument(value) for name, value in arguments.items()}
    kind, _, ordinal = device.partition(":")
    if kind not in ("cpu", "cuda"):
        raise TbeError(f"device {device} is not supported; use the CPU or an NVIDIA GPU")
    with cuda_driver.using(int(ordinal)) if kind == "cuda" else nullcontext():
        arch = hardware.gpu_arch() if kind == "cuda" else hardware.best_processor_arch()
        return cache.cached_kernel(op, arguments, arch).binary
