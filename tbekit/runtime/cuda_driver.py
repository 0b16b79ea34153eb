"""The few CUDA driver calls that Python makes. Kernels reach the driver on their own."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_void_p

from tbekit.errors import TbeError

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise TbeError("there is no GPU: NVIDIA's driver (libcuda.so.1) is not installed") from None
    _check(driver, driver.cuInit(0), "there is no GPU that CUDA can use")
    return driver


def _check(driver: ctypes.CDLL, status: int, what: str) -> None:
    if status:
        text = c_char_p()
        driver.cuGetErrorString(status, byref(text))
        raise TbeError(f"{what}: {(text.value or b'unknown error').decode()} (CUDA error {status})")


def _call(name: str, *arguments: object) -> None:
    _check(_driver(), getattr(_driver(), name)(*arguments), f"{name} failed")


def current_capability() -> int:
    """Ten times the compute capability of this thread's current GPU, or of the first."""
    device, major, minor = c_int(), c_int(), c_int()
    context = c_void_p()
    _call("cuCtxGetCurrent", byref(context))
    if context:
        _call("cuCtxGetDevice", byref(device))
    else:
        _call("cuDeviceGet", byref(device), 0)
    _call("cuDeviceGetAttribute", byref(major), _CAPABILITY_MAJOR, device)
    _call("cuDeviceGetAttribute", byref(minor), _CAPABILITY_MINOR, device)
    return 10 * major.value + minor.value


@contextmanager
def using(ordinal: int) -> Iterator[None]:
    """Make a GPU this thread's current one."""
    device, context = c_int(), c_void_p()
    _call("cuDeviceGet", byref(device), ordinal)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(context))
        _call("cuDevicePrimaryCtxRelease_v2", device)


def wait_for_default_stream(ordinal: int) -> None:
    with using(ordinal):
        _call("cuStreamSynchronize", None)
