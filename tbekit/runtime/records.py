"""An artifact as files: the JSON record, and the names of the files that it refers to."""

import hashlib
import json
import re
from collections.abc import Callable
from typing import Any

from tbekit.descriptors.sizes import from_json, to_json
from tbekit.descriptors.tensors import Quantization, TensorSpec
from tbekit.errors import TbeError
from tbekit.runtime.artifact import Artifact, Variant
from tbekit.version import __version__

FORMAT_VERSION = 2
BINARY_SUFFIX, SOURCE_SUFFIX = ".so", ".txt"

Record = dict[str, Any]


def is_content_file(name: str, file_name: str) -> bool:
    """Whether `file_name` has the form of a binary or source file of kernel `name`."""
    prefix = f"{name}."
    return file_name.startswith(prefix) and bool(
        re.fullmatch(r"[a-z0-9_-]+\.[0-9a-f]{16}\.(so|txt)", file_name.removeprefix(prefix))
    )


def binary_file(name: str, variant: Variant) -> str:
    return _stem(name, variant.arch, _sha256(variant.binary)) + BINARY_SUFFIX


def file_names(record: Record) -> set[str]:
    entries = record["variants"]
    return {n for e in entries for n in (e["binFileName"] + e["binFileSuffix"], e["source_file"])}


def identity(artifact: Artifact) -> Record:
    """The fields that say what a kernel computes."""
    fields = {
        "format_version": FORMAT_VERSION,
        "tbekit_version": __version__,
        "kernelName": artifact.name,
        "call": artifact.call,
        "graph": artifact.graph,
        "inputs": list(map(_encode_spec, artifact.inputs)),
        "outputs": list(map(_encode_spec, artifact.outputs)),
    }
    return dict(json.loads(json.dumps(fields)))


def same_computation(a: Artifact, b: Artifact) -> bool:
    """Whether their variants can share a name, however the two calls were spelt."""
    return (a.graph, a.inputs, a.outputs) == (b.graph, b.inputs, b.outputs)


def encode(artifact: Artifact) -> tuple[bytes, dict[str, bytes]]:
    """The record's text, and the files that it refers to by name."""
    files, entries = {}, []
    for variant in sorted(artifact.variants, key=lambda v: (v.target, v.arch)):
        source = variant.source.encode()
        entry: Record = {
            "target": variant.target,
            "arch": variant.arch,
            "plan": variant.plan,
            "binFileName": binary_file(artifact.name, variant).removesuffix(BINARY_SUFFIX),
            "binFileSuffix": BINARY_SUFFIX,
            "sha256": _sha256(variant.binary),
            "source_file": _stem(artifact.name, variant.arch, _sha256(source)) + SOURCE_SUFFIX,
            "source_sha256": _sha256(source),
            "cache_key": variant.cache_key,
        }
        files[entry["binFileName"] + BINARY_SUFFIX] = variant.binary
        files[entry["source_file"]] = source
        entries.append(entry)
    record = identity(artifact) | {"variants": entries}
    record["checksum"] = _checksum(record)
    return (json.dumps(record, indent=2) + "\n").encode(), files


def parse(name: str, text: bytes) -> Record:
    """Check a record's syntax, version and checksum."""
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TbeError(f"{name}.json is damaged ({error})") from None
    version = record.get("format_version") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise TbeError(f"{name}.json is damaged or not tbekit's: it has no format_version")
    if version != FORMAT_VERSION:
        age = "newer" if version > FORMAT_VERSION else "older"
        raise TbeError(
            f"{name}.json has format {version}, {age} than the format {FORMAT_VERSION} "
            f"that tbekit {__version__} reads"
        )
    if record.pop("checksum", None) != _checksum(record):
        raise TbeError(f"{name}.json is damaged: its checksum does not match")
    if record["kernelName"] != name:
        raise TbeError(f"{name}.json is the record of {record['kernelName']!r}, renamed")
    return dict(record)


def decode_variant(name: str, entry: Record, read: Callable[[str], bytes]) -> Variant:
    def verified(file_name: str, sha256: str) -> bytes:
        if not is_content_file(name, file_name):
            raise TbeError(f"{name}.json is damaged: it refers to {file_name!r}")
        content = read(file_name)
        if _sha256(content) != sha256:
            raise TbeError(f"{file_name} is truncated or altered: its checksum does not match")
        return content

    binary = verified(entry["binFileName"] + entry["binFileSuffix"], entry["sha256"])
    source = verified(entry["source_file"], entry["source_sha256"]).decode()
    return Variant(
        entry["target"], entry["arch"], entry["plan"], source, binary, entry["cache_key"]
    )


def decode(record: Record, variants: tuple[Variant, ...]) -> Artifact:
    inputs, outputs = (tuple(map(_decode_spec, record[key])) for key in ("inputs", "outputs"))
    return Artifact(
        record["kernelName"], inputs, outputs, record["call"], variants, record["graph"]
    )


def _encode_spec(spec: TensorSpec) -> Record:
    if not spec.is_dynamic:
        return spec.to_dict()
    # A -1 does not say which other entries it equals.
    sizes = {key: list(map(to_json, getattr(spec, key))) for key in ("shape", "ori_shape")}
    return spec.to_dict() | {"sizes": sizes}


def _decode_spec(fields: Record) -> TensorSpec:
    sizes = fields.get("sizes", fields)
    return TensorSpec(
        tuple(map(from_json, sizes["shape"])),
        fields["dtype"],
        fields["format"],
        tuple(map(from_json, sizes["ori_shape"])),
        fields["ori_format"],
        Quantization(fields["scale"], fields["zero_point"]) if "scale" in fields else None,
    )


def _stem(name: str, arch: str, sha256: str) -> str:
    # A process that has loaded a path never reads it again, so new code needs a new name.
    return f"{name}.{arch}.{sha256[:16]}"


def _checksum(record: Record) -> str:
    return _sha256(json.dumps(record, sort_keys=True).encode())


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
