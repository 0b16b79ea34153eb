"""From a te graph to a planned program for each architecture."""

from tbekit import compiler  # noqa: F401
from tbekit.schedules.auto import Schedule, auto_schedule

__all__ = ["Schedule", "auto_schedule"]
