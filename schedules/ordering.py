"""Orders in which to visit a graph, and to combine values."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")


def parts_first(
    roots: Iterable[Item],
    parts_of: Callable[[Item], Iterable[Item]],
    key: Callable[[Item], Hashable] = lambda item: item,
) -> Iterator[Item]:
    """Each reachable item once, after its parts, and otherwise in the order given.

    It does not recurse, so no stack limits the graph's depth.
    """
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


def balanced(combine: Callable[[Any, Any], Any], items: Sequence[Any]) -> Any:
    """Combine items in order, as a tree of least depth."""
    if len(items) == 1:
        return items[0]
    middle = (len(items) + 1) // 2
    return combine(balanced(combine, items[:middle]), balanced(combine, items[middle:]))
