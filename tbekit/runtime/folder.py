"""File operations on a kernel folder that are safe against other processes and against crashes.

The lock orders the processes of one machine only, so the rest must be safe without it too.
"""

import errno
import fcntl
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tbekit.errors import TbeError
from tbekit.runtime.lifetime import interruptible, undisturbed

_PARTIAL_SUFFIX = ".tbekit-partial"
_ABANDONED_SECONDS = 3600  # a younger file may belong to a writer on another machine
_CHOICE = "set TMPDIR to choose another temporary folder"


@contextmanager
def opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def locked(folder: Path, *, exclusive: bool) -> Iterator[None]:
    """Lock the folder itself, which needs no lock file and so works where it is read-only."""
    # In this order, or the holder could wait for a fork that waits for one who wants the lock.
    with undisturbed(), opened(folder) as descriptor:
        with interruptible():
            fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        try:
            yield
        finally:
            # Closing is not enough if a fork has copied the descriptor meanwhile.
            fcntl.flock(descriptor, fcntl.LOCK_UN)


def sync(folder: Path) -> None:
    """Make the renames so far last through a crash, where the file system offers that."""
    with opened(folder) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise


def require_runnable(folder: Path, remedy: str) -> None:
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise TbeError(f"no kernel can be loaded from {folder}, which is mounted noexec; {remedy}")


@contextmanager
def temporary(files: Mapping[str, bytes] = {}) -> Iterator[Path]:
    """A folder that holds `files`, for the block. An error that it causes there names TMPDIR."""
    with ExitStack() as removal:
        try:
            # Not a TemporaryDirectory, which an exit handler removes under a thread that uses it.
            folder = Path(tempfile.mkdtemp(prefix="tbekit-")).absolute()
            removal.callback(shutil.rmtree, folder, ignore_errors=True)
            for name, content in files.items():
                (folder / name).write_bytes(content)
        except OSError as error:
            raise TbeError(
                f"cannot write in the temporary folder: {error}; "
                "set TMPDIR to one that has room, or raise ulimit -f"
            ) from None
        try:
            yield folder
        except TbeError as error:
            text = str(error)
            if _CHOICE in text or not (str(folder) in text or os.strerror(errno.ENOSPC) in text):
                raise
            raise TbeError(f"{text}; {_CHOICE}") from None


@contextmanager
def name_aside(folder: Path) -> Iterator[Path]:
    """A name that no other writer has. What is left under it is removed."""
    path = folder / f".{uuid.uuid4().hex}{_PARTIAL_SUFFIX}"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """Write aside and rename, so that a loaded binary is never changed."""
    with suppress(FileNotFoundError, PermissionError):
        if path.read_bytes() == content:
            return
    with name_aside(path.parent) as partial:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def remove_abandoned(folder: Path) -> None:
    """Remove what killed writers have left."""
    for path in folder.glob(f".*{_PARTIAL_SUFFIX}"):
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_ctime > _ABANDONED_SECONDS:
                path.unlink()
