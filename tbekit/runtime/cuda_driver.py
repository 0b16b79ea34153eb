"""The few CUDA driver calls that Python makes. Kernels reach the driver on their own."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import NamedTuple

from tbekit.errors import TbeError

_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MOST_SHARED = 75, 76, 97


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


class Card(NamedTuple):
    capability: int  # ten times the compute capability
    shared_bytes: int  # that one block can have


def current_card() -> Card:
    """This thread's current GPU, or the first."""
    device, context = c_int(), c_void_p()
    _call("cuCtxGetCurrent", byref(context))
    if context:
        _call("cuCtxGetDevice", byref(device))
    else:
        _call("cuDeviceGet", byref(device), 0)

    def attribute(number: int) -> int:
        value = c_int()
        _call("cuDeviceGetAttribute", byref(value), number, device)
        return value.value

    major, minor = attribute(_CAPABILITY_MAJOR), attribute(_CAPABILITY_MINOR)
    return Card(10 * major + minor, attribute(_MOST_SHARED))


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
