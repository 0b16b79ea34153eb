"""The share of the processors that a container, or any other control group, allows."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIP, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cpu_quotas() -> Iterator[int]:
    """In whole cores, rounded up: for this process's group and each above it that has one."""
    with suppress(OSError):  # no control groups
        for line in os.fsdecode(MEMBERSHIP.read_bytes()).splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                yield from _quotas(MOUNT, Path(group), "cpu.max")
            elif "cpu" in controllers.split(","):  # version 1
                yield from _quotas(
                    MOUNT / "cpu", Path(group), "cpu.cfs_quota_us", "cpu.cfs_period_us"
                )


def _quotas(mount: Path, group: Path, *files: str) -> Iterator[int]:
    # A container may see only its own group, at the top of the mount.
    for folder in (mount / each.relative_to("/") for each in (group, *group.parents)):
        with suppress(OSError):
            quota, period = b" ".join((folder / name).read_bytes() for name in files).split()
            if quota.isdigit():  # else "max" or -1
                yield math.ceil(int(quota) / int(period))
