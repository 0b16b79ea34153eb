"""Get a call's kernel for one target, run it and check it."""

import contextlib
import enum
import functools
import os
import pickle
import random
from dataclasses import dataclass
from pathlib import Path

import pytest

import tbekit
from harness.generators import varied_shapes
from harness.memory import Fenced, against_guard_page, junk_like
from harness.skips import COMPILED_ONLY
from tbekit import reference
from tbekit.reference.sizes import Unknowns, keywords
from tbekit.reference.transfer import to_cuda, to_numpy

# Hard values land in few places, so small kernels get several tries.
HARD_TRIES = 6
HARD_ELEMENTS = 500_000


class Mode(enum.Enum):
    BUILD_AND_RUN = enum.auto()
    COMPILE = enum.auto()
    LOAD = enum.auto()


@dataclass(frozen=True)
class Target:
    name: str
    arch: str | None
    mode: Mode
    folder: Path
    seed: int

    def config(self):
        return tbekit.build_config(target=self.name, arch=self.arch, kernel_dir=self.folder)

    def kernels(self, *calls):
        """The calls' kernels. When only compiling, the test ends here: ask for all at once."""
        with self.config():
            for call in calls:
                if self.mode is not Mode.LOAD and not self._holds(call):
                    with noting(call), tbekit.build_config(batch_invariant=call.batch_invariant):
                        call.entry_point(*call.args, **call.kwargs, kernel_name=call.kernel_name)
            if self.mode is Mode.COMPILE:
                pytest.skip(COMPILED_ONLY)
            return [tbekit.load(call.kernel_name) for call in calls]

    def kernel(self, call):
        return self.kernels(call)[0]

    def plan(self, call):
        with self.config():
            return call.entry_point.plan(*call.args, **call.kwargs)

    def place(self, array):
        """A NumPy array, where this target's kernels can read it."""
        return to_cuda(array) if self.name == "cuda" else array

    def run(self, kernel, *arrays, **keywords):
        """A kernel's results for NumPy inputs, as a list of NumPy arrays."""
        results = kernel(*map(self.place, arrays), **keywords)
        return [to_numpy(r) for r in (results if isinstance(results, tuple) else [results])]

    def check(self, *calls, shapes=20, elements=300_000):
        """Compare each call's kernel with the reference, on ordinary, hard and extreme inputs.

        A call with -1 is checked at so many `shapes`, of up to so many `elements`.
        """
        for call, kernel in zip(calls, self.kernels(*calls), strict=True):
            with noting(call, kernel.plan):
                if unknowns := Unknowns(kernel.call):
                    rng = random.Random(f"{self.seed} {call}")
                    self.check_at(kernel, varied_shapes(rng, unknowns.ori_bounds, shapes, elements))
                    continue
                tries = min(HARD_TRIES, 1 + HARD_ELEMENTS // (kernel.inputs[0].size + 1))
                for kind in reference.kinds_of_inputs(kernel):
                    for attempt in range(tries if any(kind) else 1):
                        self._check_once(
                            kernel, self.seed + any(kind) + attempt, kind, None, not attempt
                        )

    def check_at(self, kernel, ori_shapes):
        """Check a dynamic kernel at each logical shape of its first input."""
        for seed, ori_shape in enumerate(ori_shapes, self.seed):
            for kind in reference.kinds_of_inputs(kernel):
                self._check_once(kernel, seed, kind, ori_shape, repeats=not kind[0])

    def _check_once(self, kernel, seed, kind, ori_shape, repeats):
        hard, extreme = kind
        with noting(f"sample_inputs(kernel, {seed}, {hard}, {ori_shape}, {extreme=})"):
            inputs = reference.sample_inputs(kernel, seed, hard, ori_shape, extreme)
            extra = keywords(kernel, ori_shape)
            results = self.run(kernel, *inputs, **extra)
            reference.compare(kernel.call, inputs, results, ori_shape)
            if repeats:
                repeat(kernel, inputs, results, **extra)

    def _holds(self, call):
        return (self.folder / f"{call.kernel_name}.json").exists()


@contextlib.contextmanager
def noting(*notes):
    """Add what reproduces a failure to its report."""
    try:
        yield
    except Exception as error:
        error.add_note("; ".join(map(str, notes)))
        raise


def _out(arrays):
    return tuple(arrays) if len(arrays) > 1 else arrays[0]


def same_bits(first, second):
    return all(a.tobytes() == b.tobytes() for a, b in zip(first, second, strict=True))


def repeat(kernel, inputs, results, **keywords):
    """Demand the same bits again, in memory that shows any access outside an array."""
    again = _repeat_on_gpu if kernel.target == "cuda" else _repeat_on_cpu
    again(functools.partial(kernel, **keywords), inputs, results)


def _repeat_on_cpu(kernel, inputs, results):
    try:
        for threads, edge in ((1, "end"), (2, "start"), (7, "end")):
            tbekit.set_num_threads(threads)
            guarded = [against_guard_page(array, edge) for array in inputs]
            outputs = [against_guard_page(junk_like(result), edge) for result in results]
            kernel(*guarded, out=_out(outputs))
            assert same_bits(outputs, results), f"other bits with {threads} threads"
            assert same_bits(guarded, inputs), "the input was changed"
    finally:
        tbekit.set_num_threads(None)


def _repeat_on_gpu(kernel, inputs, results):
    for shift in (0, 1):
        fenced = [Fenced(array, shift) for array in inputs]
        outputs = [Fenced(junk_like(result), shift) for result in results]
        kernel(*(f.tensor for f in fenced), out=_out([f.tensor for f in outputs]))
        assert all(f.is_intact() for f in fenced + outputs), "a write went outside an array"
        again = [to_numpy(f.tensor) for f in outputs]
        assert same_bits(again, results), f"other bits, {shift} elements off alignment"


def carried(option, name, make):
    """What `make()` returns, carried from --build-into to --prebuilt, where it cannot run."""
    if option.prebuilt:
        return pickle.loads((option.prebuilt / f"{name}.pickle").read_bytes())
    value = make()
    if option.build_into:
        option.build_into.mkdir(parents=True, exist_ok=True)
        # Several pytest workers may write the same file.
        draft = option.build_into / f"{name}.{os.getpid()}"
        draft.write_bytes(pickle.dumps(value))
        draft.replace(option.build_into / f"{name}.pickle")
    return value
