"""Reads a manifest. A fault in one entry stays with that entry."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tbekit.config import TARGETS, PathLike, target_of
from tbekit.descriptors.attributes import parse_flag, parse_kernel_name
from tbekit.descriptors.tensors import TENSOR_KEYS
from tbekit.errors import TbeError


@dataclass(frozen=True)
class Entry:
    name: str
    op: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    targets: tuple[str, ...] = ()  # each a target or an arch; none means build_config's
    fault: str | None = None
    batch_invariant: bool | None = None  # None means build_config's


def read(path: PathLike) -> list[Entry]:
    try:
        document = json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
        _check_keys(document, ("kernels", *_SETTINGS), "the manifest")
        shared = _settings(document)
        if not isinstance(document.get("kernels"), list):
            raise TbeError("'kernels' must be a list")
    except OSError as error:
        raise TbeError(f"cannot read manifest {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise TbeError(f"manifest {path} is not JSON: {error}") from None
    except TbeError as error:
        raise TbeError(f"manifest {path}: {error}") from None
    return [_entry(n, fields, shared) for n, fields in enumerate(document["kernels"], 1)]


def parse_targets(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        raise TbeError(f"targets {value!r} is not a list; give one such as ['llvm', 'sm_90']")
    targets = tuple(str(target).lower() for target in value)
    for target in targets:
        try:
            if target not in TARGETS:
                target_of(target)
        except TbeError as error:
            raise TbeError(f"a target is {', '.join(TARGETS)} or an arch, and {error}") from None
    return targets


# What the manifest sets for all its entries, and an entry for itself.
_SETTINGS: dict[str, Callable[[Any], Any]] = {
    "targets": parse_targets,
    "batch_invariant": lambda value: parse_flag(value, "batch_invariant"),
}


def _settings(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: parse(fields[name]) for name, parse in _SETTINGS.items() if name in fields}


def _entry(number: int, fields: Any, shared: Mapping[str, Any]) -> Entry:
    name = fields.get("name") if isinstance(fields, Mapping) else None
    try:
        _check_keys(fields, ("name", "op", "arguments", *_SETTINGS), "the entry")
        op, arguments = fields.get("op"), fields.get("arguments")
        if not isinstance(op, str) or not isinstance(arguments, dict):
            raise TbeError("give an operator's name as 'op', and an object as 'arguments'")
        if "kernel_name" in arguments:
            raise TbeError("'kernel_name' is among the arguments; give it as the entry's 'name'")
        for parameter, value in arguments.items():
            if isinstance(value, Mapping):
                _check_keys(value, TENSOR_KEYS, parameter)
        return Entry(parse_kernel_name(name), op, arguments, **{**shared, **_settings(fields)})
    except TbeError as error:
        return Entry(name if isinstance(name, str) else f"entry {number}", fault=str(error))


def _check_keys(fields: Any, allowed: Collection[str], what: str) -> None:
    if not isinstance(fields, Mapping):
        raise TbeError(f"{what} must be an object, with keys among {', '.join(allowed)}")
    for key in fields:
        if key not in allowed:
            raise TbeError(f"{what} has an unknown key {key!r}; use {', '.join(allowed)}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise TbeError(f"the key {key!r} is repeated in one object")
    return dict(pairs)
