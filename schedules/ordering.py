"""Visiting a graph without recursion, so that its depth is not limited by a stack."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def parts_first(
    roots: Iterable[Item],
    parts_of: Callable[[Item], Iterable[Item]],
    key: Callable[[Item], Hashable] = lambda item: item,
) -> Iterator[Item]:
    """Each reachable item once, after its parts, and otherwise in the order given."""
    seen: set[Hashable] = set()
    path: list[Item] = []
    left = [iter(roots)]
    while left:
        for item in left[-1]:
            if (name := key(item)) not in seen:
                seen.add(name)
                path.append(item)
                left.append(iter(parts_of(item)))
                break
        else:
            left.pop()
            if path:
                yield path.pop()
