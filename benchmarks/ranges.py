"""Print what it costs to be right over the whole range. See docs/accuracy.md."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import tbekit
from benchmarks import cases, data, kernels
from benchmarks.cases import EXACT, Case
from tbekit.descriptors.dtypes import is_float
from tbekit.reference.transfer import to_numpy
from tbekit.timing import seconds_per_call

_ROUND_SECONDS = 0.01


def measure(case: Case, folder: Path, options: argparse.Namespace) -> list[float]:
    """Seconds: of the other kernel, of ours, and of ours on rows of zeros and on rows of NaN."""
    pair = [kernels.load_kernel(case, "", options.target, at) for at in (options.beside, folder)]
    x = to_numpy(data.pack(data.make_input(case, "cpu"), case.layout))
    # A result's place in memory can matter as much as the code, so each round has new ones.
    rounds = [seconds_per_call(pair, [x], _ROUND_SECONDS) for _ in range(options.rounds)]
    uniform = (np.full_like(x, value) for value in (0, np.nan))
    unusual = (seconds_per_call(pair[1:], [each], _ROUND_SECONDS)[0] for each in uniform)
    return [*np.median(rounds, axis=0), *unusual]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("beside", type=Path, help="the workloads' kernels, from another release")
    parser.add_argument("--target", choices=("llvm", "cuda"), default="llvm")
    parser.add_argument("--only", nargs="+", metavar="CASE")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    chosen = [
        case
        for case in cases.workloads(options.target)
        if is_float(case.dtype)
        and case.math not in EXACT
        and case.name in (options.only or [case.name])
    ]
    print("| Case | Before, µs | Now, µs | Now / before | All zeros / now | All NaN / now |")
    print("|---|--:|--:|--:|--:|--:|")
    ratios = []
    with tempfile.TemporaryDirectory() as folder, tbekit.build_config(options.target, None, folder):
        for case in chosen:
            kernels.build_kernel(case)
            before, now, zeros, nans = measure(case, Path(folder), options)
            ratios.append([now / before, zeros / now, nans / now])
            times = f"{before * 1e6:.4g} | {now * 1e6:.4g}"
            print(
                "| {} | {} | {:.3f} | {:.1f} | {:.1f} |".format(case.name, times, *ratios[-1]),
                flush=True,
            )
    means = np.exp(np.log(ratios).mean(0))
    print("| Geometric mean | | | {:.3f} | {:.1f} | {:.1f} |".format(*means))


if __name__ == "__main__":
    main()
