"""JAX arrays. JAX does not lend its stream, so a GPU call waits before and after the kernel."""

import functools
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax
import tvm_ffi

from tbekit.descriptors.tensors import TensorSpec
from tbekit.errors import TbeError
from tbekit.runtime import cuda_driver
from tbekit.runtime.binary import Call
from tbekit.runtime.frameworks.base import Description, Framework


class JaxArrays(Framework):
    name = "JAX"

    def describe(self, array: Any) -> Description:
        if isinstance(array, jax.core.Tracer):
            raise TbeError("is being traced; call the kernel outside jax.jit, grad and vmap")
        if len(array.devices()) != 1:
            raise TbeError("is spread over several devices; give an array on one device")
        (device,) = array.devices()
        place = f"cuda:{device.local_hardware_id}" if device.platform == "gpu" else device.platform
        return Description(array.shape, array.dtype.name, place)

    def readable(self, array: Any) -> Any:
        # JAX keeps the layout of an imported array, and gives a copy the usual one.
        return array if self.export(array).is_contiguous() else jax.numpy.copy(array)

    def check_writable(self, array: Any) -> None:
        raise TbeError("is a JAX array, which is immutable; leave out= out")

    def empty(self, spec: TensorSpec, like: Any) -> Any:
        if self.nearest(spec.dtype) != spec.dtype:
            raise TbeError(f"its result is {spec.dtype}, for which JAX needs jax_enable_x64")
        (device,) = like.devices()
        return _allocator(spec.shape, spec.dtype, device)()

    def export(self, array: Any) -> Any:
        return tvm_ffi.from_dlpack(array.block_until_ready())

    @contextmanager
    def launching(self, like: Any, *others: Any) -> Iterator[None]:
        (device,) = like.devices()
        if device.platform != "gpu":
            yield
            return
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", device.local_hardware_id), 0):
            yield
        cuda_driver.wait_for_default_stream(device.local_hardware_id)

    def traits(self, array: Any) -> Hashable:
        return array.shape, array.dtype, array.sharding, jax.config.jax_enable_x64

    def nearest(self, dtype: str) -> str:
        return str(jax.dtypes.canonicalize_dtype(jax.numpy.dtype(dtype)))

    def with_wide_types(self) -> AbstractContextManager[Any]:
        if hasattr(jax, "enable_x64"):
            return jax.enable_x64(True)
        from jax.experimental import enable_x64  # its place in older releases

        return enable_x64()


@functools.lru_cache(maxsize=1024)
def _allocator(shape: tuple[int, ...], dtype: str, device: Any) -> Call:
    """A compiled function's result is a buffer of its own, which the kernel may fill."""
    sharding = jax.sharding.SingleDeviceSharding(device)
    return jax.jit(lambda: jax.numpy.zeros(shape, dtype), out_shardings=sharding)


FRAMEWORK = JaxArrays()
