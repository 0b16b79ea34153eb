"""A compiled kernel, as users hold it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from tbekit.descriptors.shapes import shown
from tbekit.descriptors.tensors import TensorSpec
from tbekit.runtime.artifact import Artifact, Variant
from tbekit.runtime.binary import Binary
from tbekit.runtime.caller import Caller
from tbekit.runtime.library import Library


class Plan(Mapping[str, Any]):
    """The choices behind a kernel's loops. Read its fields as attributes or as keys."""

    __slots__ = ("_fields",)

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._fields:
            raise AttributeError(f"this plan has no field {name!r}")
        return self._fields[name]

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __hash__(self) -> int:
        return hash(frozenset(self.items()))

    def __repr__(self) -> str:
        return f"Plan({', '.join(f'{name}={value!r}' for name, value in self.items())})"


class Kernel:
    """Call it as `kernel(*inputs, out=None, ori_shape=None)`.

    Without `out` the result is allocated in the first input's framework, on its device. Several
    outputs come as a tuple, and `out` is then a tuple too. `ori_shape` is the first input's, and
    is needed only if that is blocked along an axis of -1.
    """

    # `__call__` is a slot, so that a call goes straight to a function made for this kernel and
    # the last type of array it saw. A method in between would add a tenth to a small call.
    __slots__ = ("__call__", "__weakref__", "_caller", "artifact", "variant")
    __call__: Callable[..., Any]

    def __init__(self, artifact: Artifact, variant: Variant, library: Library | None) -> None:
        self.artifact = artifact
        self.variant = variant
        self._caller = Caller(self, library)
        self.__call__ = self._caller.dispatch

    @property
    def name(self) -> str:
        return self.artifact.name

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.artifact.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.artifact.outputs

    @property
    def call(self) -> dict[str, Any] | None:
        """The operator and arguments that built this kernel, or None for a user's own graph."""
        return self.artifact.call

    @property
    def target(self) -> str:
        return self.variant.target

    @property
    def arch(self) -> str:
        return self.variant.arch

    @property
    def plan(self) -> Plan:
        return Plan(self.variant.plan)

    @property
    def source(self) -> str:
        return self.variant.source

    @property
    def binary(self) -> Binary:
        """The entry points, for callers that do their own checks."""
        return self._caller.binary

    def __deepcopy__(self, memo: Any) -> "Kernel":
        return self  # nothing in it changes

    def __reduce__(self) -> tuple[Any, ...]:
        from tbekit.runtime.store import unstored

        return unstored, (replace(self.artifact, variants=(self.variant,)),)

    def __repr__(self) -> str:
        return f"<Kernel {self.name}{signature(self.artifact)}, {self.target} {self.arch}>"


def signature(artifact: Artifact) -> str:
    """Such as "(float16[64, 1000]) -> float16[64]"."""
    inputs, outputs = (
        ", ".join(map(_describe, specs)) for specs in (artifact.inputs, artifact.outputs)
    )
    return f"({inputs}) -> {outputs}"


def _describe(spec: TensorSpec) -> str:
    return f"{spec.dtype}{list(shown(spec.shape))}" + (
        "" if spec.format == "ND" else f" {spec.format}"
    )
