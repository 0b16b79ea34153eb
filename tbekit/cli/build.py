"""`tbekit build`."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

from tbekit import manifest as manifests
from tbekit.cli.common import DEFAULT_DIR, AsJson, KernelDir, report
from tbekit.cli.workers import workers
from tbekit.config import build_config
from tbekit.manifest.entries import parse_targets


def build(
    manifest: Annotated[Path, typer.Argument(help="A JSON list of kernels.")],
    kernel_dir: KernelDir = DEFAULT_DIR,
    target: Annotated[
        list[str] | None,
        typer.Option(help="A target or arch, in place of the manifest's. May be repeated."),
    ] = None,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", min=1, help="Processes; one per core by default.")
    ] = None,
    tune: Annotated[bool, typer.Option("--tune", help="Build with tune=True.")] = False,
    as_json: AsJson = False,
) -> None:
    """Build the kernels of a manifest that are missing, damaged or changed."""
    entries = manifests.read(manifest)
    if target:
        entries = [replace(entry, targets=parse_targets(target)) for entry in entries]
    console = Console(stderr=True)
    with (
        workers(jobs or len(os.sched_getaffinity(0))) as pool,
        build_config(tune=tune),
        Progress(console=console, transient=True, disable=not console.is_terminal) as bar,
    ):
        task = bar.add_task("Building", total=len(entries))
        outcomes = manifests.build(
            entries, kernel_dir, executor=pool, on_outcome=lambda _: bar.advance(task)
        )
    report([asdict(outcome) for outcome in outcomes], as_json)
