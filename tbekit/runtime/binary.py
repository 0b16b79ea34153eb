"""A loaded kernel's entry points, and their setting to the sizes of one call."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from tbekit.descriptors.layouts import Shape
from tbekit.descriptors.sizes import least, most
from tbekit.descriptors.tensors import TensorSpec
from tbekit.runtime.bounded import Bounded
from tbekit.runtime.dimensions import Dimensions, Sizes
from tbekit.runtime.library import Library

# Up to here a call takes a few microseconds. Getting the GIL back can take milliseconds.
KEEP_GIL_BYTES = 64 * 1024

Call = Callable[..., Any]
Specs = tuple[TensorSpec, ...]


class Entries(NamedTuple):
    run: Call
    # Takes NumPy's arrays by address, and trusts their dtypes. On a GPU it refuses them all.
    run_numpy: Call


class Binding(NamedTuple):
    """The fixed signature of a call, and entry points that check it before they write."""

    inputs: Specs
    outputs: Specs
    entries: Entries
    taken: tuple[bool, ...]  # which arguments they take: not those that are always empty


class Binary:
    def __init__(self, inputs: Specs, outputs: Specs, library: Library, target: str) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.dimensions = Dimensions(inputs)
        self._library = library
        self._bindings = Bounded()
        specs, on_gpu = inputs + outputs, target == "cuda"
        self._patterns = [(self.dimensions.pattern(spec.shape), spec.dtype) for spec in specs]
        self.taken = tuple(bool(spec.size) for spec in specs)
        names = "run", "run" if on_gpu else "run_numpy"
        nbytes = sum(spec.nbytes for spec in specs)
        self._for_small, self._for_large = (
            Entries(*(library.function(name, release_gil=on_gpu or is_large) for name in names))
            for is_large in (False, True)
        )
        # The entry points, if every call has the same.
        self.entries: Entries | None = None
        if not self.dimensions.has_hidden:
            if on_gpu or least(nbytes) > KEEP_GIL_BYTES:
                self.entries = self._for_large
            elif most(nbytes) <= KEEP_GIL_BYTES:
                self.entries = self._for_small

    def direct_call(self) -> int:
        """The address of a CPU binary's direct call, or 0. It keeps the GIL, so must be brief."""
        if self.entries is not self._for_small:
            return 0
        return int(self._library.function("direct_call", release_gil=False)())

    def at(self, sizes: Sizes) -> Binding:
        """For arrays of the kernel's own shapes."""
        specs = tuple([TensorSpec.plain(shape.at(sizes), dtype) for shape, dtype in self._patterns])
        count = len(self.inputs)
        return self.told(sizes if self.dimensions.has_hidden else (), specs[:count], specs[count:])

    def told(self, sizes: Sizes, inputs: Specs, outputs: Specs) -> Binding:
        """Given its dimensions as numbers, a binary takes any shape that has enough elements."""
        is_large = sum([spec.nbytes for spec in inputs + outputs]) > KEEP_GIL_BYTES
        entries = self._for_large if is_large else self._for_small
        if sizes:
            entries = Entries(partial(entries.run, *sizes), partial(entries.run_numpy, *sizes))
        return Binding(inputs, outputs, entries, self.taken)

    def for_shapes(self, shapes: Mapping[int, Shape], ori_shape: Shape | None) -> Binding:
        """For inputs of these shapes, by their numbers, or else an error that says why not."""
        return self.at(self.dimensions.read(shapes, ori_shape))

    def remembered(self, shapes: tuple[Shape, ...], ori_shape: Shape | None) -> Binding:
        """As `for_shapes`, for all the inputs."""
        return self._bindings.get((shapes, ori_shape)) or self._bindings.remember(
            (shapes, ori_shape), self.for_shapes(dict(enumerate(shapes)), ori_shape)
        )
