"""The 5HD branch: blocked layouts, and keeping their padding out of every result.

A graph says that a tensor is blocked by passing it through `stored_blocked`, `plain_as_blocked` or
`blocked_as_plain`. The stages in between are written over the physical shape and ignore padding.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from tvm import te, tirx

from tbekit.descriptors.layouts import Layout
from tbekit.descriptors.sizes import is_fixed, least, most, possibly
from tbekit.schedules import nodes
from tbekit.schedules.axes import select_axes, simplify_axes
from tbekit.schedules.formulas import op
from tbekit.schedules.nodes import Affine, Bound, Node, node
from tbekit.schedules.problem import Axis, Problem
from tbekit.schedules.splitting import read_back, to_scratch
from tbekit.schedules.tensors import expression_of, extent_from, row_major_strides, shape_of

_STORED, _FROM_PLAIN, _TO_PLAIN = "stored_blocked", "plain_as_blocked", "blocked_as_plain"


def stored_blocked(tensor: te.Tensor, layout: Layout) -> te.Tensor:
    """`tensor`, which is stored in `layout`, with its padding marked."""
    return _stage(layout.shape, lambda *at: tensor[at], _STORED, layout)


def plain_as_blocked(tensor: te.Tensor, layout: Layout) -> te.Tensor:
    """A row-major logical tensor, indexed as `layout` would store it."""

    def element(*at: Any) -> Any:
        return tensor[tuple(_dot(weights, at) for weights in _weights(layout))]

    return _stage(layout.shape, element, _FROM_PLAIN, layout)


def blocked_as_plain(tensor: te.Tensor, layout: Layout) -> te.Tensor:
    """The row-major logical form of a tensor that is indexed in `layout`, for use as an output."""

    def element(*at: Any) -> Any:
        digits = layout.digits
        return tensor[
            tuple(
                0 if d.axis is None else at[d.axis] // d.weight % expression_of(d.extent or 1)
                for d in digits
            )
        ]

    return _stage(layout.logical_shape, element, _TO_PLAIN, layout)


def real_count(tensor: te.Tensor, axes: Sequence[int], at: Sequence[Any]) -> Any:
    """How many real elements lie along `axes`, from the position `at` on the other axes."""
    shape = list(map(expression_of, shape_of(tensor)))
    count, whole = tirx.const(1, "int64"), set(axes)
    for weights, limit in limits_of(_marked_source(tensor)):
        digits = [axis for axis in axes if weights[axis]]
        whole -= set(digits)
        start = _dot([0 if axis in digits else w for axis, w in enumerate(weights)], at)
        left = expression_of(limit) - start
        if len(digits) == 1:
            weight = weights[digits[0]]
            left = tirx.min(tirx.truncdiv(left + (weight - 1), weight), shape[digits[0]])
        if digits:
            count = count * left
    for axis in whole:
        count = count * shape[axis]
    return count


def limits_of(tensor: te.Tensor) -> list[tuple[list[int], Any]]:
    """For each padded logical axis, its weight on every physical axis and its true extent."""
    if tensor.op.tag not in (_STORED, _FROM_PLAIN, _TO_PLAIN):
        return []
    weights, extents = tensor.op.attrs["weights"], tensor.op.attrs["extents"]
    return [(list(weights[axis]), extent_from(extents[axis])) for axis in tensor.op.attrs["padded"]]


def reads_padding(stage: te.Tensor) -> bool:
    """Whether the stage indexes its input past the end, under guards."""
    return stage.op.tag == _FROM_PLAIN


def computed_as(output: te.Tensor) -> te.Tensor:
    """The tensor over whose axes an output is computed."""
    return output.op.input_tensors[0] if output.op.tag == _TO_PLAIN else output


def plain_strides(output: te.Tensor) -> list[int]:
    """For an output of `blocked_as_plain`, the memory stride of each axis it is computed over."""
    columns = zip(*output.op.attrs["weights"], strict=True)
    return [_dot(column, row_major_strides(output)) for column in columns]


def mark_padding(stage: te.Tensor, value: Node, bounds: tuple[Bound, ...]) -> Node:
    if not bounds:
        return value

    def guarded(leaf: Node) -> Node:
        if leaf.op != "load":
            return leaf
        return node("load", leaf.dtype, attr=replace(leaf.attr, guards=bounds))

    if reads_padding(stage):  # its padding has no memory behind it
        [value] = nodes.rewrite([value], guarded)
    return node("padded", value.dtype, value, attr=bounds)


def mask_padding(problem: Problem) -> Problem:
    """Give reductions their identity in place of padding, and write output padding as zeros."""

    def masked_terms(reduction: Node) -> Node:
        if reduction.op != "reduce":
            return reduction
        bounds = _bounds_under(reduction.args, lambda inner: inner.op != "reduce")
        bounds = [bound for bound in bounds if bound.position.moves_along(problem.reduced)]
        pairs = zip(reduction.args, reduction.attr.identities, strict=True)
        terms = (_where(problem, bounds, source, identity) for source, identity in pairs)
        return node("reduce", reduction.dtype, *terms, attr=reduction.attr)

    at_row_start = nodes.with_strides(
        lambda strides: (0 if axis in problem.reduced else s for axis, s in enumerate(strides))
    )
    problem = problem.rewritten(masked_terms)
    values = []
    for store in problem.stores:
        bounds = _bounds_under([store.value], lambda _: True)
        if store in problem.row_stores:  # a row is padding if its first element is
            bounds = [bound.remapped(at_row_start) for bound in bounds]
            bounds = [bound for bound in bounds if bound.position.moves_along(problem.kept)]
        values.append(_where(problem, bounds, store.value, 0))
    return problem.with_values(values).rewritten(lambda n: n.args[0] if n.op == "padded" else n)


def trim_padding(problem: Problem) -> Problem:
    """End an outer reduced axis where its padding starts, so that its terms need no mask."""
    for test in _masks(problem):
        position, limit = test.args
        for axis in problem.reduced:
            alone = position.attr.strides == tuple(int(a == axis) for a in range(len(problem.axes)))
            outer = axis + 1 < len(problem.axes) and is_fixed(problem.axes[axis].extent)
            shortens = outer and 0 < limit.attr < problem.axes[axis].extent
            if alone and shortens:
                axes = [*problem.axes]
                axes[axis] = Axis(limit.attr, reduced=True)
                return trim_padding(_passing(replace(problem, axes=tuple(axes)), test))
    return problem


def last_block_apart(problem: Problem) -> tuple[Problem, ...]:
    """For one sweep of plain reductions: the blocks without padding, then the last. Or nothing."""
    [sweep], outer = problem.sweeps, problem.reduced[0]
    blocks = problem.axes[outer].extent - 1
    axes = (*problem.axes[:outer], Axis(blocks, reduced=True), *problem.axes[outer + 1 :])
    farthest = [axis.longest - 1 for axis in axes]
    tests = [t for t in _masks(problem) if t.args[0].attr.at(farthest) < t.args[1].attr]
    if not tests:
        return ()
    stores = [to_scratch(problem, problem.kept, nodes.part(r)) for r in sweep.reductions]
    totals = {s.value: op(s.value.args[0].attr.kind, read_back(s), s.value) for s in stores}
    last = problem.with_values(nodes.substitute([s.value for s in problem.stores], totals))
    last = last.over(axes, lambda a: replace(a, offset=a.offset + blocks * a.strides[outer]))
    last = select_axes(last, [axis for axis in range(len(axes)) if axis != outer])
    return simplify_axes(_passing(Problem(axes, tuple(stores)), tests[0])), simplify_axes(last)


def _masks(problem: Problem) -> list[Node]:
    """The tests `rising position < limit` that every term needs, if only rows are stored."""
    reductions = [value for value in problem.nodes if value.op == "reduce"]
    if not reductions or len(problem.row_stores) < len(problem.stores):
        return []
    return [
        test
        for test in problem.nodes
        if test.op == "lt"
        and [arg.op for arg in test.args] == ["index", "const"]
        and test.args[0].attr.offset == 0
        and all(least(stride) >= 0 for stride in test.args[0].attr.strides)
        and all(_is_masked(reduction, test) for reduction in reductions)
    ]


def _is_masked(reduction: Node, test: Node) -> bool:
    pairs = zip(reduction.args, reduction.attr.identities, strict=True)
    return all(
        term.op == "select"
        and term.args[0] is test
        and term.args[2] is nodes.const(identity, term.dtype)
        for term, identity in pairs
    )


def _passing(problem: Problem, test: Node) -> Problem:
    return problem.rewritten(lambda n: n.args[1] if n.op == "select" and n.args[0] is test else n)


def _bounds_under(roots: Sequence[Node], enter: Any) -> list[Bound]:
    marks = (mark for mark in nodes.walk(roots, enter) if mark.op == "padded")
    return list(dict.fromkeys(bound for mark in marks for bound in mark.attr))


def _where(problem: Problem, bounds: Sequence[Bound], value: Node, otherwise: Any) -> Node:
    tests = []
    for bound in bounds:
        farthest = bound.position.at([axis.extent - 1 for axis in problem.axes])
        if possibly(farthest >= bound.limit):
            dtype = "int32" if most(farthest) < 2**31 else "int64"
            position, limit = node("index", dtype, attr=bound.position), bound.limit
            if is_fixed(limit):
                limit = nodes.const(limit, dtype)
            else:
                limit = node("index", dtype, attr=Affine((0,) * len(problem.axes), limit))
            tests.append(node("lt", "bool", position, limit))
    if not tests:
        return value
    real = reduce(lambda a, b: node("and", "bool", a, b), tests)
    return node("select", value.dtype, real, value, nodes.const(otherwise, value.dtype))


def _weights(layout: Layout) -> list[list[int]]:
    logical = range(len(layout.logical_shape))
    return [[d.weight if d.axis == axis else 0 for d in layout.digits] for axis in logical]


def _dot(weights: Sequence[int], values: Sequence[Any]) -> Any:
    return sum(value * weight for weight, value in zip(weights, values, strict=True) if weight)


def _stage(shape: Sequence[int], element: Any, tag: str, layout: Layout) -> te.Tensor:
    attrs = {
        "weights": _weights(layout),
        "extents": list(map(expression_of, layout.logical_shape)),
        "padded": list(layout.padded_axes()),
    }
    extents = list(map(expression_of, shape))
    return te.compute(extents, element, name=tag, tag=tag, attrs=attrs)


def _marked_source(tensor: te.Tensor) -> te.Tensor:
    """The marked tensor that `tensor` is an elementwise function of, if there is one."""
    for source in tensor.op.input_tensors:
        if not limits_of(tensor) and shape_of(source) == shape_of(tensor):
            tensor = _marked_source(source) if limits_of(_marked_source(source)) else tensor
    return tensor
