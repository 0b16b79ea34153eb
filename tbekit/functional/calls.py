"""From a function's arguments to a prepared call, which is kept for arguments like them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tbekit.config import current_config
from tbekit.descriptors import dtypes
from tbekit.descriptors.attributes import is_sequence, parse_axis, parse_flag
from tbekit.descriptors.layouts import Shape
from tbekit.descriptors.shapes import reduced_shape
from tbekit.errors import TbeError
from tbekit.functional.recipes import DTYPES, FUNCTIONS, Kind, Recipe
from tbekit.runtime import cache
from tbekit.runtime.binary import Call
from tbekit.runtime.forms import merged
from tbekit.runtime.frameworks import framework_of
from tbekit.runtime.frameworks.base import Framework, naming
from tbekit.runtime.prepared import Operand, Result, bind, call_of

_calls = cache.Memo()
_traits: dict[type, Callable[[Any], Hashable]] = {}
_find_call = _calls.get


def apply(name: str, x: Any, axis: Any, keepdims: Any, option: Any) -> Any:
    try:
        # True and 1.0 equal 1, but are no axes.
        key: Any = (
            name,
            type(x),
            _traits[type(x)](x),
            tuple(map(type, axis)) if type(axis) is tuple else type(axis),
            axis,
            keepdims,
            option,
            current_config().batch_invariant,
        )
        call = _find_call(key)
    except Exception:  # a new type of array, a list of axes, or something to refuse
        if type(axis) is list:
            return apply(name, x, tuple(axis), keepdims, option)
        key = call = None
    try:
        return (call or _prepare(key, name, x, axis, keepdims, option))(x)
    except TbeError as error:
        raise TbeError(f"{name}: {error}") from error.__cause__


def _prepare(key: Hashable, name: str, x: Any, axis: Any, keepdims: Any, option: Any) -> Call:
    framework = naming("x", framework_of, x)
    shape, dtype, device = naming("x", framework.describe, x)
    if dtype not in DTYPES:
        raise TbeError(f"x has dtype {dtype}; use one of {', '.join(DTYPES)}")
    kind, make_recipe = FUNCTIONS[name]
    axes, keepdims = _parse_axes(axis, shape, kind), parse_flag(keepdims, "keepdims")
    recipe = make_recipe(dtype, option)
    if recipe.result == "uint64" and option is None:
        recipe = recipe._replace(result=framework.unsigned_total)
    recipe = _held_by(framework, recipe, dtype)
    casts = [each for each in recipe.casts if each != dtype]

    # The order in memory decides the order of the additions, and which index comes first.
    may_permute = not (
        casts or current_config().batch_invariant or (kind is Kind.INDEX and axis is None)
    )
    order = framework.memory_order(x) if may_permute else None
    if order:
        shape, axes = tuple(shape[a] for a in order), {order.index(a) for a in axes}
    form = merged(shape, axes, dtypes.itemsize(recipe.casts[-1]))
    result_shape = shape if kind is Kind.NORMALIZATION else reduced_shape(shape, axes, keepdims)
    entry = recipe.entry
    arguments = {
        entry.x: Operand(shape, recipe.casts[-1], form),
        entry.y: Result(result_shape, recipe.computed),
        entry.axes: form.axes[0] if kind is Kind.INDEX else form.axes,
    }
    binding = bind(entry.op, device, **arguments, **dict(recipe.options))
    call = call_of(binding, framework, type(x), copies=bool(casts) or not framework.is_ready(x))
    if order:
        whole = keepdims or kind is Kind.NORMALIZATION
        kept = [a for place, a in enumerate(order) if whole or place not in axes]
        call = _permuting(call, framework, order, sorted(range(len(kept)), key=kept.__getitem__))
    if casts or recipe.result != recipe.computed:
        call = _casting(call, framework, casts, recipe)
    if any(framework.nearest(each) != each for each in (*casts, recipe.computed)):
        call = _with_wide_types(call, framework)
    if key is None:
        _traits[type(x)] = framework.traits
    else:
        _calls.remember(key, call)
    return call


def _parse_axes(axis: Any, shape: Shape, kind: Kind) -> set[int]:
    if axis is None:
        axes = set(range(len(shape)))
    elif is_sequence(axis) and kind is not Kind.INDEX:
        axes = {parse_axis(each, shape, "axis") for each in axis}
        if len(axes) < len(axis):
            raise TbeError(f"axis {axis} names an axis twice; give each once")
    else:
        axes = {parse_axis(axis, shape, "axis")}
    if kind in (Kind.EXTREME, Kind.INDEX) and not all(shape[a] for a in axes):
        raise TbeError(f"x has shape {shape}, and no element to pick along an empty axis")
    return axes


def _held_by(framework: Framework, recipe: Recipe, dtype: str) -> Recipe:
    """The recipe for a result that the library has. Integers keep their 64 bits on the way."""
    first, *stand_ins = recipe.casts
    casts = (first if first == dtype else framework.nearest(first), *stand_ins)
    computed, result = recipe.computed, framework.nearest(recipe.result)
    if result != recipe.result:  # a narrowed integer saturates
        # Kernels lack uint32. float64 holds all of it, and the conversion saturates too.
        computed = "float64" if result == "uint32" else result
    return Recipe(recipe.entry, casts, computed, result, recipe.options)


def _with_wide_types(call: Call, framework: Framework) -> Call:
    def widened(x: Any) -> Any:
        with framework.with_wide_types():
            return call(x)

    return widened


def _permuting(call: Call, framework: Framework, order: Sequence[int], back: Sequence[int]) -> Call:
    permuted = framework.permuted
    if back == sorted(back):
        return lambda x: call(permuted(x, order))
    return lambda x: permuted(call(permuted(x, order)), back)


def _casting(call: Call, framework: Framework, casts: Sequence[str], recipe: Recipe) -> Call:
    def converted(x: Any) -> Any:
        for dtype in casts:
            x = framework.cast(x, dtype)
        y = call(x)
        return y if recipe.result == recipe.computed else framework.cast(y, recipe.result)

    return converted
