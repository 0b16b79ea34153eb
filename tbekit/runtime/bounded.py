"""A table for what is worked out once for each shape."""

from collections.abc import Hashable
from typing import Any

MAX_ENTRIES = 4096


class Bounded(dict[Hashable, Any]):
    """Starts afresh when it is full: keeping an order of use would slow down every look-up."""

    def remember(self, key: Hashable, value: Any) -> Any:
        if len(self) >= MAX_ENTRIES:
            self.clear()
        self[key] = value
        return value
