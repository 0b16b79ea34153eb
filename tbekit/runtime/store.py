"""Kernels by name in a folder. docs/artifacts.md describes the format."""

import importlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from tbekit.config import BuildConfig, PathLike, current_config, parse_folder
from tbekit.descriptors.attributes import parse_kernel_name
from tbekit.errors import TbeError
from tbekit.runtime import hardware, records
from tbekit.runtime.artifact import Artifact, Variant
from tbekit.runtime.folder import (
    locked,
    name_aside,
    remove_abandoned,
    sync,
    temporary,
    write_atomically,
)
from tbekit.runtime.kernel import Kernel
from tbekit.runtime.library import Library
from tbekit.runtime.lifetime import undisturbed
from tbekit.runtime.records import Record
from tbekit.version import __version__


def save(artifact: Artifact, kernel_dir: PathLike) -> None:
    """Store `artifact`. Variants of the same computation for other architectures are kept."""
    with _storing(artifact, parse_folder(kernel_dir)):
        pass


def publish(artifact: Artifact, kernel_dir: PathLike) -> Kernel:
    """Store `artifact` if it loads, and return its Kernel.

    One for another machine is stored too, and its Kernel can be inspected.
    """
    folder = parse_folder(kernel_dir)
    variants = sorted(artifact.variants, key=lambda v: hardware.rank(v.arch), reverse=True)
    # Asking about the GPU starts CUDA, which a build should not do: Kernel asks at the first call.
    loadable = [v for v in variants if v.target == "cuda" or not hardware.obstacle(v.arch, v.plan)]
    with _storing(artifact, folder):
        kernels = [_open(artifact, variant, folder) for variant in loadable]
    return kernels[0] if kernels else Kernel(artifact, variants[0], None)


def unstored(artifact: Artifact) -> Kernel:
    """A Kernel for `artifact` that leaves no files behind."""
    with temporary() as folder:
        return publish(artifact, folder)


def load(name: str, kernel_dir: PathLike | None = None) -> Kernel:
    """The stored kernel `name`, in the best variant that fits `build_config` and this machine."""
    config = current_config()
    folder = config.kernel_dir if kernel_dir is None else parse_folder(kernel_dir)
    with undisturbed():
        importlib.import_module("tvm_ffi")  # can take seconds, so not while holding the lock
    with _reading(name, folder) as record:
        entry = _choose(record["variants"], config)
        with _advising_a_build():
            variant = _read_variant(name, entry, folder)
        return _open(records.decode(record, (variant,)), variant, folder)


def read(name: str, kernel_dir: PathLike) -> Artifact:
    """The stored artifact with all its variants, verified but not loaded."""
    folder = parse_folder(kernel_dir)
    with _reading(name, folder) as record, _advising_a_build():
        variants = tuple(_read_variant(name, entry, folder) for entry in record["variants"])
        return records.decode(record, variants)


def names(kernel_dir: PathLike) -> list[str]:
    """The kernels in a folder, damaged ones included."""
    folder = parse_folder(kernel_dir)
    try:
        paths = [path for path in folder.iterdir() if path.suffix == ".json"]
    except OSError as error:
        raise TbeError(f"cannot list the kernels in {folder}: {error.strerror}") from None
    return sorted(path.stem for path in paths if path.stem.isidentifier())


def _choose(entries: Sequence[Record], config: BuildConfig) -> Record:
    held = ", ".join(f"{entry['target']} {entry['arch']}" for entry in entries)
    if config.named_target or len({entry["target"] for entry in entries}) > 1:
        entries = [entry for entry in entries if entry["target"] == config.target]
    if config.arch:
        entries = [entry for entry in entries if entry["arch"] in config.architectures()]
    if not entries:
        raise TbeError(f"it was built for {held}, not for {config.arch or config.target}")
    for entry in sorted(entries, key=lambda entry: hardware.rank(entry["arch"]), reverse=True):
        if not (obstacle := hardware.obstacle(entry["arch"], entry["plan"])):
            return entry
    raise TbeError(f"it was built for {', '.join(e['arch'] for e in entries)}, but {obstacle}")


def _open(artifact: Artifact, variant: Variant, folder: Path) -> Kernel:
    path = folder / records.binary_file(artifact.name, variant)
    return Kernel(artifact, variant, Library(variant, path))


@contextmanager
def _reading(name: str, folder: Path) -> Iterator[Record]:
    """The record of `name`, whose files stay in place until the block ends."""
    parse_kernel_name(name)
    try:
        with locked(folder, exclusive=False):
            with _advising_a_build():
                record = _read_record(name, folder)
            yield record
    except OSError as error:
        raise TbeError(f"cannot load kernel {name} from {folder}: {error.strerror}") from None
    except TbeError as error:
        raise TbeError(f"cannot load kernel {name} from {folder}: {error}") from None


@contextmanager
def _advising_a_build() -> Iterator[None]:
    try:
        yield
    except TbeError as error:
        raise TbeError(f"{error}; build the kernel into this folder") from None


def _read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise TbeError(f"{path.name} is missing") from None


def _read_record(name: str, folder: Path) -> Record:
    return records.parse(name, _read_file(folder / f"{name}.json"))


def _read_variant(name: str, entry: Record, folder: Path) -> Variant:
    return records.decode_variant(name, entry, lambda file_name: _read_file(folder / file_name))


@contextmanager
def _storing(artifact: Artifact, folder: Path) -> Iterator[None]:
    """Inside, the new files are in place. The old record stands until the block ends well."""
    name = parse_kernel_name(artifact.name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder, exclusive=True):
            variants = artifact.variants + _variants_to_keep(artifact, folder)
            text, files = records.encode(replace(artifact, variants=variants))
            try:
                _write_all(files, folder)
                yield
                write_atomically(folder / f"{name}.json", text)
                _write_all(files, folder)  # in case another machine has removed them meanwhile
            finally:
                _remove_unused(name, folder)
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise TbeError(f"cannot store kernel {name} in {folder}: {cause}") from None


def _write_all(files: Mapping[str, bytes], folder: Path) -> None:
    for file_name, content in files.items():
        write_atomically(folder / file_name, content)
    sync(folder)


def _remove_unused(name: str, folder: Path) -> None:
    def used() -> set[str]:
        if not (folder / f"{name}.json").exists():
            return set()
        return records.file_names(_read_record(name, folder))

    remove_abandoned(folder)
    present = {file for file in os.listdir(folder) if records.is_content_file(name, file)}
    with suppress(TbeError):  # a record that cannot be read may still need them all
        for file_name in present - used():
            with name_aside(folder) as aside, suppress(FileNotFoundError):
                (folder / file_name).rename(aside)
                if file_name in used():  # by a record that another machine has just written
                    aside.rename(folder / file_name)


def _variants_to_keep(artifact: Artifact, folder: Path) -> tuple[Variant, ...]:
    """The sound, stored variants that compute the same as `artifact` on other architectures."""
    try:
        record = _read_record(artifact.name, folder)
    except TbeError:
        return ()
    if (
        not records.same_computation(artifact, records.decode(record, ()))
        or record["tbekit_version"] != __version__
    ):
        return ()
    kept = []
    for entry in record["variants"]:
        if all(entry["arch"] != variant.arch for variant in artifact.variants):
            with suppress(TbeError):
                kept.append(_read_variant(artifact.name, entry, folder))
    return tuple(kept)
