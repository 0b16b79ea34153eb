"""Writes the speed pages of the docs, whole, from saved runs."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks import dynamic_report, report
from benchmarks.libraries import PEERS, title
from benchmarks.results import Run
from benchmarks.tables import Table, describe_case, number

PAGES = {"llvm": ("speed-cpu", "CPU speed"), "cuda": ("speed-gpu", "GPU speed")}
MARKERS = dict(zip(PEERS, "s^vD<>Ph", strict=True))
# Slower times are drawn at the chart's edge, so that the range near the floor stays readable.
CHART_LIMIT = {"llvm": 64, "cuda": 16}


def publish_dynamic(runs: list[Run], docs: Path) -> None:
    parts = [
        "# Speed of dynamic shapes, batch invariance and the array interfaces",
        "`python -m benchmarks publish --dynamic` writes this page; "
        "[benchmarks.md](benchmarks.md#other-forms-of-a-case) has the method. Each section comes "
        "from one run, and means are geometric. `fixed` is the kernel built for the case's own "
        "shape. `batch` has -1 as its first axis, `dynamic` has -1 everywhere, and `invariant` is "
        "the fixed shape with `batch_invariant=True`. A section's last table gives each time as a "
        "multiple of the fixed kernel's.",
    ]
    for run in runs:
        parts += [f"## {PAGES[run.target][1]}: {run.suite}", f"`{run.command}`"]
        parts += [report.setting(run), *map(_markdown, dynamic_report.tables(run)), _missing(run)]
    _write(docs / "speed-dynamic.md", parts)


def _write(path: Path, parts: list[str]) -> None:
    path.write_text("\n\n".join(filter(None, parts)) + "\n")


def _missing(run: Run) -> str:
    failures = _markdown(report.failure_table(run))
    return failures and f"<details><summary>Missing times</summary>\n\n{failures}\n\n</details>"


def publish(runs: list[Run], docs: Path) -> None:
    for target, (stem, heading) in PAGES.items():
        chosen = [run for run in runs if run.target == target]
        if not chosen:
            continue
        parts = [
            f"# {heading}",
            "`python -m benchmarks publish` writes this page; [benchmarks.md](benchmarks.md) has "
            "the method. Each section comes from one run. Times are in µs, and means are "
            "geometric. A speed-up is a peer's time divided by tbekit's. The floor is the time "
            "it takes just to move the bytes.",
        ]
        draw(chosen[0], docs / f"{stem}.png")
        parts += _section(chosen[0], f"{stem}.png")
        for run in chosen[1:]:
            parts += _section(run, None)
        _write(docs / f"{stem}.md", parts)


def _section(run: Run, chart: str | None) -> list[str]:
    losses = [
        f"`{row.case.name}` ({number(ratio)}x {title(row.best_peer or '')})"
        for row in report.worst_first(run)
        if (ratio := row.ratio("best", "tbekit")) and ratio < 0.995
    ]
    return [
        f"## {run.suite.capitalize()}" + ", held to AVX2" * ("--avx2" in run.command),
        f"`{run.command}`",
        report.setting(run),
        _markdown(report.peer_table(run)),
        _markdown(report.floor_table(run)),
        f"A peer is faster on {', '.join(losses)}." if losses else "",
        *report.remarks(run),
        f"![Each case's time as a multiple of the floor]({chart})" if chart else "",
        _markdown(report.host_table(run)),
        _markdown(report.group_table(run)) if run.suite == "coverage" else "",
        _markdown(_all_times(run)),
        _missing(run),
    ]


def _all_times(run: Run) -> Table:
    names = ["tbekit", "floor", *report.peers_of(run)]
    table = [["Case", "Operator", "Shape", "Type", "Axes", *map(title, names), "Speed-up"]]
    table[0].append("GB/s")
    for row in report.worst_first(run):
        times = [number(row.time(name)) for name in names]
        figures = row.ratio("best", "tbekit"), row.bandwidth("tbekit")
        table.append([*describe_case(row.case), *times, *map(number, figures)])
    return table


def _markdown(table: Table) -> str:
    if len(table) == 1:
        return ""
    rows = [table[0], ["---"] * len(table[0]), *table[1:]]
    return "\n".join(f"| {' | '.join(c.replace('|', '/') for c in row)} |" for row in rows)


def draw(run: Run, path: Path) -> None:
    rows, limit = report.worst_first(run), CHART_LIMIT[run.target]
    with rc_context({"font.size": 9}):
        figure = Figure(figsize=(9, 1.6 + 0.24 * len(rows)), dpi=110, layout="constrained")
        plot = figure.subplots()
        plot.axvline(1, color="0.4", linewidth=1, label="floor")
        for name in (*report.peers_of(run), "tbekit"):
            ratios = {y: r for y, row in enumerate(rows) if (r := row.ratio(name, "floor"))}
            colour = f"C{list(PEERS).index(name)}" if name in PEERS else "black"
            plot.scatter(
                [min(ratio, limit) for ratio in ratios.values()],
                list(ratios),
                s=26 if name in PEERS else 42,
                marker=MARKERS.get(name, "o"),
                color=colour,
                alpha=0.75 if name in PEERS else 1,
                linewidths=0,
                label=title(name),
                zorder=3,
            )
        plot.set_xscale("log", base=2)
        ticks = [2**power for power in range(limit.bit_length())]
        plot.set_xticks(ticks, [f"{tick}x" + " or more" * (tick == limit) for tick in ticks])
        plot.set_xlabel(f"Time as a multiple of the floor; left is faster\n{run.hardware}")
        plot.set_yticks(range(len(rows)), [row.case.name for row in rows])
        plot.set_ylim(-0.7, len(rows) - 0.3)
        plot.grid(color="0.92")
        plot.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside upper center", ncols=8, frameon=False, columnspacing=1)
        figure.savefig(path)
