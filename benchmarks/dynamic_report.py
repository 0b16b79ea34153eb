"""The tables that set a case's other forms beside its fixed kernel, and beside PyTorch."""

import statistics

from benchmarks.forms import FORMS, INTERFACES, KERNEL_FORMS
from benchmarks.libraries import title
from benchmarks.results import Row, Run
from benchmarks.tables import Table, describe_case, mean, number, ratios, worst

LARGE_BYTES = 1e6


def forms_of(run: Run) -> dict[str, str]:
    """The forms that the run timed, with their contenders."""
    return {form: name for form, name in FORMS.items() if any(name in r.micros for r in run.rows)}


def _is_large(row: Row) -> bool:
    return row.case.input_bytes > LARGE_BYTES


def _comparable(row: Row, name: str) -> bool:
    """An interface gets the plain tensor, where the fixed kernel may get a blocked one."""
    return name not in INTERFACES or row.case.peer_layout.shape == row.case.layout.shape


def kernel_table(run: Run) -> Table:
    table = [["Kernel", "Cases", "Time / fixed", "Worst case", "Kernels built"]]
    table[0] += ["Median build, s", "Longest build, s"]
    for form, name in forms_of(run).items():
        if form in KERNEL_FORMS:
            times = ratios(run.rows, name, "tbekit")
            builds = {r.case.name: r.builds[form] for r in run.rows if form in r.builds}
            distinct = dict(builds.values())
            median = statistics.median(distinct.values()) if distinct else None
            longest = worst({case: seconds for case, (_, seconds) in builds.items()}, max)
            figures = mean(times), worst(times, max), str(len(distinct)), number(median), longest
            table.append([form, str(len(times)), *figures])
    return table


def interface_table(run: Run) -> Table:
    table = [["Interface, over 1 MB", "Cases", "Time / fixed", "Worst case"]]
    table[0] += ["Speed-up over PyTorch", "Worst case"]
    for name in (name for name in forms_of(run).values() if name in INTERFACES):
        rows = [row for row in run.rows if _is_large(row) and name in row.micros]
        times = ratios((row for row in rows if _comparable(row, name)), name, "tbekit")
        gains = ratios(rows, "torch", name)
        figures = mean(times), worst(times, max), mean(gains), worst(gains, min)
        table.append([name, str(len(rows)), *figures])
    return table


def small_call_table(run: Run) -> Table:
    """Whole calls on a CPU. On a GPU, the host's time to queue a call."""
    on_gpu = run.target == "cuda"
    calls = {
        row.host_label: row.host_micros if on_gpu else row.micros
        for row in run.rows
        if (row.host_micros if on_gpu else row.case.input_bytes < 2**14)
    }
    order = ("tbekit", FORMS["dynamic"], *INTERFACES, "torch", "numpy")
    names = [name for name in order if any(name in times for times in calls.values())]
    return [["Host µs per call" if on_gpu else "µs per small call", *map(title, names)]] + [
        [case, *(number(times.get(name)) for name in names)] for case, times in calls.items()
    ]


def case_table(run: Run) -> Table:
    """The fixed kernel's time in µs, then every other time as a multiple of it."""
    names = [*forms_of(run).values()] + ["torch"] * any("torch" in r.micros for r in run.rows)
    table = [["Case", "Operator", "Shape", "Type", "Axes", "Fixed, µs"]]
    table[0] += [title(name).removeprefix("tbekit:") for name in names]
    for row in run.rows:
        multiples = (number(row.ratio(name, "tbekit")) for name in names)
        table.append([*describe_case(row.case), number(row.time("tbekit")), *multiples])
    return table


def tables(run: Run) -> list[Table]:
    if not forms_of(run):
        return []
    return [kernel_table(run), interface_table(run), small_call_table(run), case_table(run)]
