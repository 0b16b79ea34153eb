"""Compiles a manifest's changed entries, here or on an executor, and stores the results here."""

import functools
import hashlib
import importlib.metadata
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import tbekit
from tbekit.config import TARGETS, PathLike, build_config
from tbekit.errors import TbeError
from tbekit.manifest.entries import Entry, read
from tbekit.runtime import cache, store
from tbekit.runtime.artifact import Artifact, Variant
from tbekit.runtime.folder import temporary


@dataclass(frozen=True)
class Outcome:
    name: str
    status: Literal["built", "unchanged", "failed"]
    error: str | None = None


@dataclass(frozen=True)
class _Job:
    """All that a worker needs: it shares no settings, hardware or files with the caller."""

    entry: Entry
    archs: tuple[str, ...]
    tune: bool
    batch_invariant: bool

    def cache_key(self, arch: str) -> str:
        settings = [arch, self.tune, self.batch_invariant]
        request = [self.entry.op, self.entry.arguments, *settings, _code_version()]
        return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class _Compiled:
    artifact: Artifact
    candidates: list[Artifact]  # plans to be timed on the machine that they are for


def build(
    manifest: PathLike | Iterable[Entry],
    kernel_dir: PathLike | None = None,
    *,
    executor: Executor | None = None,
    on_outcome: Callable[[Outcome], object] = lambda outcome: None,
) -> list[Outcome]:
    """Build a manifest file or a list of entries, and give each one's outcome, in their order.

    A bad entry is reported, not raised. Without an executor the work is done in this thread.
    """
    entries = (
        list(manifest)
        if isinstance(manifest, Iterable) and not isinstance(manifest, str)
        else read(manifest)
    )
    with build_config(kernel_dir=kernel_dir) as config:
        folder = config.kernel_dir
    outcomes = {}
    for place, outcome in _outcomes(entries, folder, executor):
        outcomes[place] = outcome
        on_outcome(outcome)
    return [outcomes[place] for place in range(len(entries))]


def _outcomes(
    entries: list[Entry], folder: Path, executor: Executor | None
) -> Iterator[tuple[int, Outcome]]:
    uses = Counter(entry.name for entry in entries)
    pending = {}
    for place, entry in enumerate(entries):
        try:
            if uses[entry.name] > 1:
                raise TbeError(f"the name is used {uses[entry.name]} times; give each its own")
            job = _remaining_job(entry, folder)
            if not job.archs:
                yield place, Outcome(entry.name, "unchanged")
            elif executor is None:
                yield place, _stored(entry.name, functools.partial(_compile, job), folder)
            else:
                pending[executor.submit(_compile, job)] = place
        except RuntimeError as error:  # a TbeError, or an executor that has broken down
            yield place, Outcome(entry.name, "failed", str(error))
    for future in as_completed(pending):
        place = pending.pop(future)
        yield place, _stored(entries[place].name, future.result, folder)


def _remaining_job(entry: Entry, folder: Path) -> _Job:
    if entry.fault:
        raise TbeError(entry.fault)
    archs = [arch for target in entry.targets for arch in _architectures(target)]
    with build_config(batch_invariant=entry.batch_invariant) as config:
        archs = archs or list(config.architectures())
    job = _Job(entry, tuple(dict.fromkeys(archs)), config.tune, config.batch_invariant)
    try:
        stored = {variant.cache_key for variant in store.read(entry.name, folder).variants}
    except TbeError:
        return job  # missing or damaged
    return replace(job, archs=()) if stored >= set(map(job.cache_key, job.archs)) else job


def _architectures(target: str) -> tuple[str, ...]:
    with build_config(target) if target in TARGETS else build_config(arch=target) as config:
        return config.architectures()


def _compile(job: _Job) -> _Compiled:
    entry = job.entry
    operators = [
        name for name in tbekit.ops.__all__ if hasattr(getattr(tbekit.ops, name), "describe")
    ]
    if entry.op not in operators:
        raise TbeError(f"op {entry.op!r} is not an operator; use one of {', '.join(operators)}")
    variants: list[Variant] = []
    candidates: list[Artifact] = []
    for arch in job.archs:
        with (
            temporary() as scratch,
            build_config(
                arch=arch, kernel_dir=scratch, tune=job.tune, batch_invariant=job.batch_invariant
            ),
        ):
            kernel = getattr(tbekit.ops, entry.op)(**entry.arguments, kernel_name=entry.name)
            left = _candidates_left(entry.name, scratch) if job.tune else []
        if kernel is None:
            raise TbeError(f"{entry.op} built nothing; set need_build to true")
        key = job.cache_key(arch)
        variants += _keyed(kernel.artifact, key).variants
        candidates += [_keyed(candidate, key) for candidate in left]
    return _Compiled(replace(kernel.artifact, variants=tuple(variants)), candidates)


def _candidates_left(name: str, kernel_dir: Path) -> list[Artifact]:
    from tbekit.tuning import waiting_candidates

    return waiting_candidates(name, kernel_dir)


def _keyed(artifact: Artifact, key: str) -> Artifact:
    return replace(artifact, variants=tuple(replace(v, cache_key=key) for v in artifact.variants))


def _stored(name: str, compiled: Callable[[], _Compiled], folder: Path) -> Outcome:
    try:
        result = compiled()
        store.save(result.artifact, folder)
        if result.candidates:
            from tbekit.tuning import save_candidates  # slow to import, and seldom needed

            save_candidates(result.candidates, folder)
    except TbeError as error:
        return Outcome(name, "failed", str(error))
    except Exception as error:  # a lost worker, say; the other entries go on
        return Outcome(name, "failed", f"{type(error).__name__}: {error}")
    return Outcome(name, "built")


@functools.cache
def _code_version() -> list[str]:
    """The versions, and the generator's own text, which changes between releases in a checkout."""
    try:
        versions = [importlib.metadata.version(name) for name in ("apache-tvm", "apache-tvm-ffi")]
    except importlib.metadata.PackageNotFoundError as error:
        raise TbeError(f"building kernels needs {error.name}, which is not installed") from None
    return [tbekit.__version__, *versions, cache.generator_digest()]
