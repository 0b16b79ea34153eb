"""`tbekit check`, `bench` and `tune`, which run stored kernels without the compiler."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any
from xml.etree import ElementTree

import typer

import tbekit
from tbekit.cli.common import DEFAULT_DIR, AsJson, KernelDir, Names, Row, Target, report
from tbekit.errors import TbeError
from tbekit.runtime import hardware, store
from tbekit.runtime.kernel import Kernel

BENCH_ROUND_SECONDS = 0.01
# About how many elements the shapes have that are drawn for a kernel with -1.
BENCH_ELEMENTS = 1e6
CHECK_ELEMENTS = (0, 1, 30, 1e3, 1e3, 3e4, 3e4, 3e5, 3e6)

Work = Callable[[Kernel], Iterator[Row]]
Shapes = Annotated[
    list[str] | None,
    typer.Option(help="The first input's logical shape, such as 64,1000. May be repeated."),
]


def check(
    names: Names = None,
    kernel_dir: KernelDir = DEFAULT_DIR,
    target: Target = None,
    shape: Shapes = None,
    seed: Annotated[int, typer.Option(min=0, help="Seed of the inputs.")] = 0,
    junit: Annotated[Path | None, typer.Option(help="Also write JUnit XML here.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compare every variant that runs here with the reference, on ordinary and hard inputs."""
    from tbekit import reference

    given = _parse_shapes(shape)

    def compare(kernel: Kernel) -> Iterator[Row]:
        draws = enumerate(CHECK_ELEMENTS, seed)
        for sizes in dict.fromkeys(given or [reference.sample_shape(kernel, *d) for d in draws]):
            for hard, extreme in reference.kinds_of_inputs(kernel):
                inputs = reference.sample_inputs(kernel, seed, hard, sizes, extreme)
                try:
                    reference.check(kernel, *inputs, ori_shape=sizes)
                except TbeError as error:
                    raise TbeError(f"at shape {sizes}: {error}") from None
        yield {"status": "passed"}

    rows = _run_all(names, kernel_dir, target, compare)
    if junit:
        _write_junit(rows, junit)
    _report(rows, as_json)


def bench(
    names: Names = None,
    kernel_dir: KernelDir = DEFAULT_DIR,
    target: Target = None,
    shape: Shapes = None,
    as_json: AsJson = False,
) -> None:
    """Time every variant that runs here, in microseconds per warm call with out=."""
    from tbekit import reference
    from tbekit.reference.sizes import keywords
    from tbekit.timing import seconds_per_call

    given = _parse_shapes(shape)

    def time(kernel: Kernel) -> Iterator[Row]:
        for sizes in given or [reference.sample_shape(kernel, elements=BENCH_ELEMENTS)]:
            inputs = reference.sample_inputs(kernel, ori_shape=sizes)
            extra = keywords(kernel, sizes)
            (seconds,) = seconds_per_call([kernel], inputs, BENCH_ROUND_SECONDS, **extra)
            yield {"status": "timed", "shape": sizes, "microseconds": round(seconds * 1e6, 2)}

    _report(_run_all(names, kernel_dir, target, time), as_json)


def tune(
    names: Annotated[list[str], typer.Argument(help="Kernels that were built with tune=True.")],
    kernel_dir: KernelDir = DEFAULT_DIR,
    target: Target = None,
    as_json: AsJson = False,
) -> None:
    """Time each kernel's stored candidates on this machine, and keep the fastest."""
    rows: list[Row] = []
    with tbekit.build_config(target=target):
        for name in names:
            try:
                plan = dict(tbekit.tune(name, kernel_dir).plan)
                rows.append({"name": name, "status": "tuned", "plan": plan})
            except TbeError as error:
                rows.append({"name": name, "status": "failed", "error": str(error)})
    report(rows, as_json)


def _parse_shapes(texts: list[str] | None) -> list[tuple[int, ...]]:
    for text in texts or []:
        if not re.fullmatch(r"[0-9]{1,13}(,[0-9]{1,13})*", text):
            raise TbeError(f"--shape {text!r} is not a shape; give sizes such as 64,1000")
    return [tuple(map(int, text.split(","))) for text in texts or []]


def _run_all(names: list[str] | None, folder: Path, target: str | None, work: Work) -> list[Row]:
    with tbekit.build_config(target=target):
        return [
            row for name in names or store.names(folder) for row in _run(name, folder, target, work)
        ]


def _run(name: str, folder: Path, target: str | None, work: Work) -> Iterator[Row]:
    def row(arch: str | None, **fields: Any) -> Row:
        return {"name": name, "arch": arch, **fields}

    try:
        artifact = store.read(name, folder)
    except TbeError as error:
        yield row(None, status="failed", error=str(error))
        return
    for arch, plan in ((v.arch, v.plan) for v in artifact.variants if target in (None, v.target)):
        obstacle = hardware.obstacle(arch, plan)
        if obstacle or artifact.call is None:
            yield row(arch, status="skipped", error=obstacle or "a user's graph has no reference")
            continue
        try:
            with tbekit.build_config(arch=arch):
                results = list(work(tbekit.load(name, folder)))
        except (TbeError, MemoryError) as error:
            results = [{"status": "failed", "error": str(error)}]
        yield from (row(arch, **result) for result in results)


def _report(rows: list[Row], as_json: bool) -> None:
    report(rows, as_json)
    if all(row["status"] == "skipped" for row in rows):
        raise TbeError("no kernel could run here")


def _write_junit(rows: list[Row], path: Path) -> None:
    statuses = [row["status"] for row in rows]
    suite = ElementTree.Element("testsuite", name="tbekit check", tests=str(len(rows)))
    suite.set("failures", str(statuses.count("failed")))
    suite.set("skipped", str(statuses.count("skipped")))
    for row in rows:
        case = ElementTree.SubElement(
            suite, "testcase", classname=row["name"], name=row["arch"] or "files"
        )
        if row["status"] != "passed":
            tag = "failure" if row["status"] == "failed" else "skipped"
            ElementTree.SubElement(case, tag, message=row["error"])
    try:
        ElementTree.ElementTree(suite).write(path, encoding="utf-8", xml_declaration=True)
    except OSError as error:
        raise TbeError(f"cannot write {path}: {error.strerror}") from None
