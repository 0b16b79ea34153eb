"""The tables of a run, as rows of text that the terminal and the docs both lay out."""

import statistics
from collections import defaultdict

from benchmarks import dynamic_report
from benchmarks.forms import FORMS
from benchmarks.libraries import PEERS, title
from benchmarks.results import Row, Run
from benchmarks.tables import Table, describe_case, mean, number, ratios, worst

WITH_EXP = ("softmax", "log_softmax", "logsumexp")


def worst_first(run: Run) -> list[Row]:
    """By speed beside the best peer, or beside the floor in a run without peers."""
    rival = "best" if any(row.best_peer for row in run.rows) else "floor"
    return sorted(run.rows, key=lambda row: row.ratio(rival, "tbekit") or 0)


def peers_of(run: Run) -> list[str]:
    return [name for name in PEERS if any(name in row.micros for row in run.rows)]


def case_table(run: Run) -> Table:
    table = [["case", "op", "shape", "dtype", "axes", "tbekit", "floor", "peer", "", "speed-up"]]
    table[0] += ["/floor", "GB/s", "plan"]
    for row in worst_first(run):
        tagged = [name for name in row.micros if ":" in name and name not in FORMS.values()]
        for name in ("tbekit", *tagged):
            head = describe_case(row.case) if name == "tbekit" else [name[6:], "", "", "", ""]
            times = [number(row.time(which)) for which in (name, "floor", "best")]
            figures = [number(row.ratio("best", name)), number(row.ratio(name, "floor"))]
            figures.append(number(row.bandwidth(name)))
            table.append([*head, *times, row.best_peer or "", *figures, row.notes.get(name, "")])
    return table


def peer_table(run: Run) -> Table:
    table = [["Peer", "Cases", "tbekit's speed-up", "Worst case", "Peer's time / floor"]]
    for name in ("best", *peers_of(run)) if peers_of(run) else ():
        speed_ups, floors = ratios(run.rows, name, "tbekit"), ratios(run.rows, name, "floor")
        label = "Best of each case" if name == "best" else title(name)
        count = str(len(speed_ups or floors))
        table.append([label, count, mean(speed_ups), worst(speed_ups, min), mean(floors)])
    return table


def floor_table(run: Run) -> Table:
    groups = {
        "All": run.rows,
        "Without exp": [row for row in run.rows if row.case.op not in WITH_EXP],
        "Over 16 MB": [r for r in run.rows if r.case.input_bytes + r.case.output_bytes > 16e6],
    }
    table = [["Cases", "Count", "tbekit's time / floor", "Worst case"]]
    for label, rows in groups.items():
        if figures := ratios(rows, "tbekit", "floor"):
            table.append([label, str(len(figures)), mean(figures), worst(figures, max)])
    return table


def group_table(run: Run) -> Table:
    """Geometric means for each mode, type and layout."""
    groups: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in run.rows:
        case = row.case
        groups["mode", "quantized " * case.quantized + case.op].append(row)
        groups["type", case.type_label.partition(">")[0]].append(row)
        for layout in case.layout_label.split(">"):
            groups["layout", layout].append(row)
    table = [["Group", "", "Cases", "Speed-up over best peer", "Time / floor"]]
    for (kind, name), rows in sorted(groups.items()):
        means = mean(ratios(rows, "best", "tbekit")), mean(ratios(rows, "tbekit", "floor"))
        table.append([kind, name, str(len(rows)), *means])
    return table


def host_table(run: Run) -> Table:
    rows = [row for row in run.rows if row.host_micros]
    timed = dict.fromkeys(name for row in rows for name in row.host_micros)
    names = [name for name in timed if name not in FORMS.values()]
    return [["Host µs per call", *map(title, names)]] + [
        [row.host_label, *(number(row.host_micros.get(name)) for name in names)] for row in rows
    ]


def failure_table(run: Run) -> Table:
    cases: dict[tuple[str, str], list[str]] = defaultdict(list)
    for row in run.rows:
        for name, error in row.errors.items():
            brief = error.partition(":")[0] if error.startswith("wrong") else error[:110]
            cases[title(name), brief if name in PEERS else error].append(row.case.name)
    listed = [[name, error, " ".join(names)] for (name, error), names in sorted(cases.items())]
    return [["No time for", "Reason", "Cases"], *listed]


def remarks(run: Run) -> list[str]:
    lines = []
    quantized = [row for row in run.rows if row.case.quantized and row.case.op == "softmax"]
    if figures := ratios(quantized, "onnxruntime", "tbekit"):
        lines.append(
            f"Quantized softmax runs at {mean(figures)}x the speed of ONNX Runtime (the faster of "
            f"QLinearSoftmax and a float softmax); worst case {worst(figures, min)}."
        )
    if builds := {row.case.name: row.build_seconds for row in run.rows if row.build_seconds}:
        median = statistics.median(builds.values())
        lines.append(f"Build time in seconds: median {median:.2f}, longest {worst(builds, max)}.")
    return lines


def setting(run: Run) -> str:
    versions = ", ".join(f"{title(name)} {text}" for name, text in run.versions.items() if text)
    return f"{run.hardware}. {versions}."


def as_text(table: Table) -> str:
    if len(table) == 1:
        return ""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = (" ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    return "\n".join(lines)


def text_report(run: Run) -> str:
    groups = [group_table(run)] if run.suite == "coverage" else []
    tables = [case_table(run), *groups, failure_table(run), host_table(run)]
    tables += [peer_table(run), floor_table(run), *dynamic_report.tables(run)[::-1]]
    borrowed = [f"Libraries not in this run are from {run.borrowed}."] if run.borrowed else []
    closing = "\n".join([*remarks(run), f"Times are in µs. {setting(run)}", *borrowed])
    return "\n\n".join([*filter(None, map(as_text, tables)), closing])
