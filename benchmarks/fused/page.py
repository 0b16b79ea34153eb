"""A fused run's tables, for the terminal and for the docs."""

import statistics
from pathlib import Path

from benchmarks import report
from benchmarks.fused.timers import COMPILE_SECONDS
from benchmarks.libraries import title
from benchmarks.results import Run
from benchmarks.tables import Table, number

INTRODUCTION = """# Speed of fused operators

The operators and examples of [dsl.md](dsl.md), by the method of [benchmarks.md](benchmarks.md).
`python -m benchmarks.fused publish FILE...` writes this page from saved runs.

- Times are in µs, and means are geometric. A speed-up is the best peer's time divided by tbekit's.
- The floor reads every input and writes every output once.
- For `layer_norm` the peers give only y, while tbekit also gives the mean and the variance.
- `softmax_grad` runs in its default mode, which sums in float64.
- Build times are in seconds, from an empty cache, with the compiler already started.

To build on one machine and time on a GPU elsewhere:

```sh
python -m benchmarks.fused build --target cuda --arch sm_90 --kernel-dir build/fused
python -m benchmarks.fused run --target cuda --prebuilt build/fused
```"""


def case_table(run: Run) -> Table:
    names = ["tbekit", "floor", *report.peers_of(run)]
    table = [["Case", "Shape", "Type", *map(title, names), "Speed-up", "Time / floor"]]
    table[0] += ["Build", "torch.compile's build"]
    for row in report.worst_first(run):
        ratios = row.ratio("best", "tbekit"), row.ratio("tbekit", "floor")
        figures = map(number, [*map(row.time, names), *ratios, row.build_seconds])
        head = row.case.name, "x".join(map(str, row.case.shape)), row.case.dtype
        table.append([*head, *figures, row.notes.get(COMPILE_SECONDS, "-")])
    return table


def summary(run: Run) -> str:
    ratios = [ratio for row in run.rows if (ratio := row.ratio("tbekit", "floor"))]
    mean = number(statistics.geometric_mean(ratios) if ratios else None)
    return " ".join([f"tbekit takes {mean}x the floor's time.", *report.remarks(run)])


def tables(run: Run) -> list[Table]:
    return [report.peer_table(run), case_table(run), report.failure_table(run)]


def text(run: Run) -> str:
    plans = [["Case", "Plan"], *([r.case.name, r.notes.get("tbekit", "")] for r in run.rows)]
    parts = [*map(report.as_text, [plans, *tables(run)]), summary(run), report.setting(run)]
    return "\n\n".join(filter(None, parts))


def publish(runs: list[Run], path: Path) -> None:
    from benchmarks.publish import _markdown

    parts = [INTRODUCTION]
    for run in runs:
        heading = "## GPU" if run.target == "cuda" else "## CPU"
        parts += [heading, f"`{run.command}`", report.setting(run), summary(run)]
        parts += map(_markdown, tables(run))
    path.write_text("\n\n".join(filter(None, parts)) + "\n")
