"""The command line. docs/benchmarks.md describes the method."""

import argparse
import os
import shlex
import sys
import tempfile
from pathlib import Path

from benchmarks import cases as suites
from benchmarks import kernels, report
from benchmarks.cases import Case
from benchmarks.forms import FORMS, INTERFACES
from benchmarks.libraries import ON_TARGET, PEERS
from benchmarks.results import Run
from benchmarks.run import measure
from benchmarks.sweep import sweep

SUITES = "workloads, coverage, sweep, long-rows or a JSON file"
AVX2_ARCH = "x86-64-v3"
AVX2_ENVIRONMENT = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def select_cases(options: argparse.Namespace) -> list[Case]:
    if options.suite == "sweep":
        cases = sweep(options.seed, options.count)
    elif options.suite in ("workloads", "coverage"):
        cases = getattr(suites, options.suite)(options.target)
    elif options.suite == "long-rows":
        cases = suites.read_cases(Path(__file__).with_name("long-rows.json"), options.target)
    elif Path(options.suite).is_file():
        cases = suites.read_cases(Path(options.suite), options.target)
    else:
        sys.exit(f"{options.suite!r} is not {SUITES} of cases")
    if unknown := set(options.only) - {case.name for case in cases}:
        sys.exit(f"{options.suite} has no case named {', '.join(sorted(unknown))}")
    return [case for case in cases if not options.only or case.name in options.only]


def build_command(options: argparse.Namespace) -> bool:
    return build_into(options.kernel_dir, select_cases(options), options)


def build_into(folder: Path, cases: list[Case], options: argparse.Namespace) -> bool:
    target, arch, forms = options.target, options.arch, forms_of(options)
    return kernels.build_all(cases, target, arch, folder, options.jobs, forms)


def forms_of(options: argparse.Namespace) -> list[str]:
    return [form for form in FORMS if {form, "all"} & set(options.forms)]


def run_command(options: argparse.Namespace) -> bool:
    cases, names = select_cases(options), options.libraries or ON_TARGET[options.target]
    if strangers := set(names) - set(ON_TARGET[options.target]):
        sys.exit(f"{', '.join(sorted(strangers))} cannot run on {options.target}")
    names = [*names, *(FORMS[form] for form in forms_of(options) if FORMS[form] in INTERFACES)]
    if options.arch == AVX2_ARCH:
        os.environ.update(AVX2_ENVIRONMENT)
    # The recorded command leaves out this machine's paths.
    words = ["python", "-m", "benchmarks", "run", Path(options.suite).name]
    if options.suite == "sweep":
        words += ["--seed", str(options.seed), "--count", str(options.count)]
    words += ["--target", options.target] + ["--avx2"] * (options.arch == AVX2_ARCH)
    for flag in ("only", "libraries", "forms"):
        words += [f"--{flag}", *getattr(options, flag)] if getattr(options, flag) else []
    run = Run(options.target, Path(options.suite).stem, shlex.join(words))
    path = options.save or Path("build", "benchmarks", f"{run.target}-{run.suite}.json")
    if options.beside and options.beside.resolve() == path.resolve():
        sys.exit(f"this run would overwrite {path}; give --save another file")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.prebuilt or Path(scratch)
        if "tbekit" in names and not options.prebuilt:
            build_into(folder, cases, options)
        measure(run, cases, names, folder, options.timeout, path, forms_of(options))
    show(run, options.beside)
    print(f"Saved as {path}")
    return all(name in PEERS for row in run.rows for name in row.errors)


def show(run: Run, beside: Path | None) -> bool:
    if beside:
        run.borrow(beside)
    print(report.text_report(run))
    return True


def publish_command(options: argparse.Namespace) -> bool:
    from benchmarks.publish import publish, publish_dynamic

    options.docs.mkdir(parents=True, exist_ok=True)
    write = publish_dynamic if options.dynamic else publish
    write([Run.load(path) for path in options.results], options.docs)
    return True


def threads_command(options: argparse.Namespace) -> bool:
    from benchmarks.behaviour import alternation_and_idling

    print(alternation_and_idling())
    return True


def scaling_command(options: argparse.Namespace) -> bool:
    from benchmarks.behaviour import scaling

    print(scaling())
    return True


def make_parser() -> argparse.ArgumentParser:
    selection = argparse.ArgumentParser(add_help=False)
    add = selection.add_argument
    add("suite", nargs="?", default="workloads", help=SUITES)
    add("--target", choices=ON_TARGET, default="llvm")
    add("--seed", type=int, default=0, help="of the sweep")
    add("--count", type=int, default=100, help="of the sweep's cases")
    add("--only", nargs="+", default=[], metavar="CASE")
    add("--forms", nargs="+", default=[], choices=[*FORMS, "all"], help="beside the fixed kernel")
    add("--arch", help="processor or card to build for; the default is this machine's")
    add("--avx2", dest="arch", action="store_const", const=AVX2_ARCH, help="tbekit and PyTorch")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="build processes")

    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(required=True)
    beside_help = "saved run that supplies the libraries left out"

    command = commands.add_parser("run", parents=[selection], help="time a suite")
    command.add_argument("--libraries", nargs="+", choices=["tbekit", "floor", *PEERS])
    command.add_argument("--prebuilt", type=Path, metavar="DIR", help="kernels from `build`")
    command.add_argument("--save", type=Path, metavar="FILE")
    command.add_argument("--beside", type=Path, metavar="FILE", help=beside_help)
    command.add_argument("--timeout", type=float, default=90, help="seconds for one step")
    command.set_defaults(action=run_command)

    command = commands.add_parser("build", parents=[selection], help="only build the kernels")
    command.add_argument("--kernel-dir", type=Path, required=True, metavar="DIR")
    command.set_defaults(action=build_command)

    command = commands.add_parser("report", help="print a saved run")
    command.add_argument("result", type=Path)
    command.add_argument("--beside", type=Path, metavar="FILE", help=beside_help)
    command.set_defaults(action=lambda options: show(Run.load(options.result), options.beside))

    command = commands.add_parser("publish", help="write saved runs' tables and charts as docs")
    command.add_argument("results", type=Path, nargs="+")
    command.add_argument("--docs", type=Path, default=Path("docs"), metavar="DIR")
    command.add_argument("--dynamic", action="store_true", help="the page of runs with --forms")
    command.set_defaults(action=publish_command)

    command = commands.add_parser("threads", help="calls alternating with PyTorch's; idle CPU use")
    command.set_defaults(action=threads_command)
    command = commands.add_parser("scaling", help="CPU time at ten times the size")
    command.set_defaults(action=scaling_command)
    return parser


if __name__ == "__main__":
    arguments = make_parser().parse_args()
    try:
        sys.exit(0 if arguments.action(arguments) else 1)
    except FileNotFoundError as error:
        sys.exit(str(error))
