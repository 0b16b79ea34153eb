"""The errors that tbekit raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class TbeError(RuntimeError):
    """Base of every tbekit error. The message names the cause and what would work."""


@contextmanager
def needing_the_compiler(alternative: str) -> Iterator[None]:
    """Explain a failed import of the compiler, which a deployment does not have."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "tvm":
            raise
        raise TbeError(
            "building kernels needs the TVM compiler, which is not installed; "
            f"install tbekit with its dependencies, or {alternative}"
        ) from None
