"""Tables as rows of text, and the cells that the reports share."""

import statistics
from collections.abc import Callable, Iterable

from benchmarks.cases import Case
from benchmarks.results import Row

Table = list[list[str]]  # the first row is the heading


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def describe_case(case: Case) -> list[str]:
    layout = "" if case.layout_label == "ND" else f" {case.layout_label}"
    axes = "" if case.to_format else ",".join(map(str, case.axes))
    return [case.name, case.op, "x".join(map(str, case.shape)) + layout, case.type_label, axes]


def ratios(rows: Iterable[Row], above: str, below: str) -> dict[str, float]:
    return {row.case.name: ratio for row in rows if (ratio := row.ratio(above, below))}


def mean(by_case: dict[str, float]) -> str:
    return number(statistics.geometric_mean(by_case.values()) if by_case else None)


def worst(by_case: dict[str, float], pick: Callable[..., str]) -> str:
    if not by_case:
        return "-"
    name = pick(by_case, key=by_case.__getitem__)
    return f"{number(by_case[name])} ({name})"
