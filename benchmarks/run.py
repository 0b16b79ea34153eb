"""Measures a list of cases, saving after each so that an interrupted run keeps its results."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import kernels, libraries
from benchmarks.cases import Case
from benchmarks.cpu import CpuTimer
from benchmarks.forms import FORMS, kernel_forms
from benchmarks.results import Row, Run
from benchmarks.worker import Failed, describe


def measure(
    run: Run,
    cases: list[Case],
    names: list[str],
    kernel_dir: Path,
    timeout: float,
    path: Path,
    forms: Sequence[str] = (),
) -> None:
    if run.target == "cuda":
        from benchmarks.gpu import GpuTimer
    timer = (GpuTimer if run.target == "cuda" else CpuTimer)(names, kernel_dir, timeout)
    started = time.monotonic()
    try:
        run.hardware = timer.hardware()
        rows = [Row(case) for case in cases]
        missing = {}
        for name in names:
            try:
                run.versions[name] = timer.version(name)
            except Failed as error:
                missing[name] = str(error)
                print(f"{name} is not usable: {error}", file=sys.stderr, flush=True)
        builds = kernels.read_build_log(kernel_dir) if "tbekit" in names else {}
        contenders = {}
        for row in rows:
            build = builds.get(row.case.name, {})
            row.build_seconds = build.get("seconds")
            row.errors |= missing | ({"tbekit": build["error"]} if "error" in build else {})
            tags = kernels.tags(row.case, kernel_dir) if "tbekit" in run.versions else []
            for form in kernel_forms(row.case, forms) if "tbekit" in run.versions else []:
                build = builds.get(kernels.log_name(row.case, form), {})
                if "seconds" in build:
                    row.builds[form] = build["name"], build["seconds"]
                if "error" in build:
                    row.errors[FORMS[form]] = build["error"]
                else:
                    tags.append(form)
            contenders[row.case] = [
                name for name in names if name not in row.errors and libraries.takes(name, row.case)
            ] + [f"tbekit:{tag}" for tag in tags]
        timer.start(rows, contenders)
        for number, row in enumerate(rows, 1):
            try:
                timer.measure(row, contenders[row.case])
            except Exception as error:
                row.errors |= dict.fromkeys(contenders[row.case], describe(error))
                row.micros.clear()
            run.rows.append(row)
            run.save(path)
            times = " ".join(f"{name} {micros:.4g}" for name, micros in row.micros.items())
            failed = f" FAILED {' '.join(row.errors)}" if row.errors else ""
            progress = f"[{number}/{len(rows)} {time.monotonic() - started:.0f}s]"
            print(f"{progress} {row.case.name}: {times}{failed}", file=sys.stderr, flush=True)
    finally:
        timer.close()
