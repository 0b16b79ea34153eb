"""The package's version, which pyproject.toml and the store read."""

__version__ = "0.2.0"
# Of the rules for values. A stored kernel is held to those that it was built under.
EDITION = 2
