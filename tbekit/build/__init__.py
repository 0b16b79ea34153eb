"""Compiles a schedule into an artifact and stores it."""

from tbekit import compiler  # noqa: F401
from tbekit.build.artifacts import build, lower

__all__ = ["build", "lower"]
