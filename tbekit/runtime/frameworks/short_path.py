"""Writes the Python function for one signature, as dataclasses writes an __init__.

A loop over the arguments would double the time of a small call. The text holds only the fixed
templates of a framework and argument numbers; every value comes in through a variable.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tbekit.descriptors.shapes import parse_shape
from tbekit.descriptors.tensors import TensorSpec
from tbekit.runtime.binary import Binary, Binding, Call
from tbekit.runtime.bounded import Bounded
from tbekit.runtime.lifetime import calls_kernels

_FOR_KERNEL = """
def make(run_once, sized, checked, dtypes):
    {dtypes}, = dtypes
    {once}
    def call({inputs_or_missing}, /, *more, out=None, ori_shape=None):
        try:
            if not more and {inputs_are_plain} and {ori_shape_is_plain}:
                {always}
                if out is None:
                    {allocating}
                    {outputs} = {allocations}
                    run({exports})
                    return {outputs}
                {outputs} = out
                if {outputs_are_plain}:
                    run({exports})
                    {written}
                    return {outputs}
        except Exception:
            pass  # the checked call mends it or says why not
        return checked(*given({inputs}), *more, out=out, ori_shape=ori_shape)
    return call
"""
_FOR_BINDING = """
def make(run_once, sized, checked, dtypes):
    {dtypes}, = dtypes
    {once}
    def call({inputs}):
        try:
            if {inputs_are_plain}:
                {outputs} = {allocations}
                run({exports})
                return {outputs}
        except Exception:
            pass
        return checked({inputs})
    return call
"""
_MISSING = object()


class Parameter(NamedTuple):
    """Expressions in which {a} stands for the array, and {i} for its place among the arguments.

    They can use `dtype{i}`, and for an output `shape{i}` and `extra{i}`.
    """

    is_plain: str  # whether the binary's own checks are enough for it
    export: str = "{a}"
    allocation: str = ""  # for an output; the first input is a0


@dataclass(frozen=True, eq=False)
class Dialect:
    """What the short paths of one framework share."""

    names: dict[str, Any]  # for its expressions
    dtype: Callable[[str], Any]
    extra: Callable[[TensorSpec], Any] = lambda spec: None
    condition: str = "True"
    entry: str = "run"
    written: str = ""  # `Framework.mark_written` as a statement; {} stands for the arrays

    def sized(self, binding: Binding) -> tuple[Any, ...]:
        """What changes with the shapes: the entry point, then each output's shape and extra."""
        facts = [fact for spec in binding.outputs for fact in (spec.shape, self.extra(spec))]
        return getattr(binding.entries, self.entry), *facts


class _Lookup(NamedTuple):
    """What a dynamic kernel's sizes are looked up by, and when."""

    inputs: tuple[int, ...]
    by_ori_shape: bool
    changes_run: bool

    @classmethod
    def of(cls, binary: Binary) -> "_Lookup":
        if binary.dimensions.has_hidden:  # told its dimensions, the binary checks no shape
            return cls(tuple(range(len(binary.inputs))), by_ori_shape=True, changes_run=True)
        numbers = {place.input for place in binary.dimensions.places.values() if place}
        return cls(tuple(sorted(numbers)), by_ori_shape=False, changes_run=not binary.entries)


class _ByShapes(Bounded):
    """Quicker than lru_cache, which would wrap a lone shape in another tuple."""

    def __init__(self, binary: Binary, dialect: Dialect, lookup: _Lookup) -> None:
        self._binary, self._dialect, self._lookup = binary, dialect, lookup

    def __missing__(self, key: Any) -> Any:
        numbers, by_ori_shape, _ = self._lookup
        parts = key if len(numbers) + by_ori_shape > 1 else (key,)
        ori_shape = parse_shape(parts[-1], "ori_shape") if by_ori_shape else None
        binding = self._binary.for_shapes(dict(zip(numbers, parts, strict=False)), ori_shape)
        return self.remember(key, self._dialect.sized(binding))


def write_call(
    dialect: Dialect, source: Binding | Binary, parameters: Sequence[Parameter], checked: Call
) -> Call:
    """`parameters` has one entry for each input, then for each output.

    The call of a Binary takes what a Kernel takes, and that of a Binding only the inputs.
    """
    template, lookup, run = _FOR_KERNEL, None, None
    sized: Any
    if isinstance(source, Binding):
        template, sized = _FOR_BINDING, dialect.sized(source)
    elif not source.dimensions.places:
        sized = dialect.sized(source.at(()))
    else:
        lookup = _Lookup.of(source)
        run = source.entries and getattr(source.entries, dialect.entry)
        sized = _ByShapes(source, dialect, lookup)
    make = _maker(template, dialect, tuple(parameters), len(source.inputs), lookup)
    dtypes = [dialect.dtype(spec.dtype) for spec in source.inputs + source.outputs]
    call: Call = make(run, sized, checked, dtypes)
    return call


@functools.cache
def _maker(
    template: str,
    dialect: Dialect,
    parameters: tuple[Parameter, ...],
    count: int,
    lookup: _Lookup | None,
) -> Call:
    places = range(len(parameters))
    names = [f"a{place}" for place in places]
    plain, exports, allocations = (
        [text.format(a=names[place], i=place) for place, text in enumerate(texts)]
        for texts in zip(*parameters, strict=True)
    )
    outputs_are_plain = plain[count:]
    by_ori_shape = lookup and lookup.by_ori_shape
    if len(outputs_are_plain) > 1:  # unpacking would also take the rows of one array
        outputs_are_plain.insert(0, "type(out) is tuple")
    if by_ori_shape:
        outputs_are_plain += [f"a{place}.shape == shape{place}" for place in places[count:]]
    source = template.format(
        dtypes=", ".join(f"dtype{place}" for place in places),
        inputs=", ".join(names[:count]),
        inputs_or_missing=", ".join(f"{name}=missing" for name in names[:count]),
        outputs=", ".join(names[count:]),
        inputs_are_plain=" and ".join([*plain[:count], dialect.condition]),
        ori_shape_is_plain="True" if by_ori_shape else "ori_shape is None",
        outputs_are_plain=" and ".join(outputs_are_plain),
        allocations=", ".join(allocations[count:]),
        exports=", ".join(exports),
        written=dialect.written.format(", ".join(names[count:])),
        **_sizing(places[count:], lookup, any("shape" in each for each in allocations)),
    )
    namespace: dict[str, Any] = dialect.names | {"missing": _MISSING, "given": _given}
    exec(compile(source, calls_kernels("<tbekit short path>"), "exec"), namespace)
    make: Call = namespace["make"]
    return make


def _sizing(outputs: range, lookup: _Lookup | None, needs_shapes: bool) -> dict[str, str]:
    """The lines that set what `Dialect.sized` gives, each run as seldom as it can be."""
    lines = dict.fromkeys(("once", "always", "allocating"), "")
    facts = ", ".join(f"shape{place}, extra{place}" for place in outputs)
    if lookup is None:
        return lines | {"once": f"run, {facts} = sized"}
    key = ", ".join(
        [f"a{n}.shape" for n in lookup.inputs] + ["tuple(ori_shape)"] * lookup.by_ori_shape
    )
    if lookup.changes_run:
        return lines | {"always": f"run, {facts} = sized[{key}]"}
    allocating = f"_, {facts} = sized[{key}]" if needs_shapes else ""
    return lines | {"once": "run = run_once", "allocating": allocating}


def _given(*inputs: Any) -> list[Any]:
    return [each for each in inputs if each is not _MISSING]
