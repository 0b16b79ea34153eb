"""The memory that the process's limits leave to a build. LLVM ends the process if it runs out."""

import math
import resource
from pathlib import Path

from tbekit.errors import TbeError

_LEAST_BYTES = 64 << 20
# Each limit, with its option of ulimit, and the field of /proc/self/statm that counts against it.
_LIMITS = ((resource.RLIMIT_AS, "-v", 0), (resource.RLIMIT_DATA, "-d", 5))


def require_room() -> float:
    """The bytes that are left beyond what a build needs at least."""
    spare = math.inf
    for kind, option, field in _LIMITS:
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            pages = int(Path("/proc/self/statm").read_text().split()[field])
            if (left := limit - pages * resource.getpagesize()) < _LEAST_BYTES:
                raise TbeError(
                    f"the limit on memory leaves {max(left, 0) >> 20} MiB, and a build needs "
                    f"{_LEAST_BYTES >> 20}; raise ulimit {option}"
                )
            spare = min(spare, left - _LEAST_BYTES)
    return spare
