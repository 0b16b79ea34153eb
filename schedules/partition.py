"""Splits a te graph into problems that run in order, and meet in scratch memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tvm import te

from tbekit.descriptors.shapes import parse_shape
from tbekit.descriptors.sizes import typical
from tbekit.errors import TbeError
from tbekit.schedules import blocked, nodes
from tbekit.schedules.graph import Buffers, Domain, Reader, TooLarge, domain_of, folded
from tbekit.schedules.indices import NotLinear
from tbekit.schedules.limits import PASS_REDUCTIONS, PASS_STAGES, checked_producers, cuts
from tbekit.schedules.nodes import Buffer, Node, node, with_strides
from tbekit.schedules.ordering import parts_first
from tbekit.schedules.problem import Problem
from tbekit.schedules.tensors import Key, key_of, producers, shape_of


@dataclass(frozen=True, eq=False)
class _Piece:
    """A problem with one store."""

    problem: Problem

    @property
    def result(self) -> Buffer:
        return self.problem.stores[0].access.buffer

    @cached_property
    def needs(self) -> list[Buffer]:
        return [b for b in self.problem.buffers if b.scratch and b is not self.result]


def partition(outputs: Sequence[te.Tensor]) -> tuple[list[Problem], dict[Key, Buffer]]:
    """The problems that compute `outputs`, and the buffer behind each argument."""
    tensors = checked_producers(outputs)
    for tensor in tensors:
        parse_shape(shape_of(tensor), f"the shape of tensor {tensor.name!r}")
    buffers, pieces = Buffers(cuts(tensors)), {}
    for output in outputs:
        if isinstance(output.op, te.PlaceholderOp):
            raise TbeError(f"output {output.name!r} is a placeholder; give a computed tensor")
    wanted = [(output, buffers.argument(output)) for output in outputs]
    for tensor, buffer in wanted:  # which grows
        if buffer not in pieces:
            pieces[buffer] = piece = _piece(tensor, buffer, buffers)
            wanted += [(buffers.results[need], need) for need in piece.needs]
    return list(_reusing_saved(_grouped(list(pieces.values())))), buffers.arguments


def _piece(result: te.Tensor, buffer: Buffer, buffers: Buffers) -> _Piece:
    while True:
        try:
            return _Piece(_read(result, buffer, buffers))
        except TooLarge as large:
            buffers.cuts.update(large.args)


def _read(result: te.Tensor, buffer: Buffer, buffers: Buffers) -> Problem:
    """Over the axes of the latest reduction that it can share a pass with, or else its own."""
    digits = [[n] if n != 1 else [] for n in shape_of(blocked.computed_as(result))]
    loaded = buffers.cuts - {key_of(result)}
    inlined = producers([result], lambda tensor: key_of(tensor) not in loaded)
    domains: list[Domain] = [domain_of(t) for t in inlined if key_of(t) not in loaded]
    for domain in dict.fromkeys(filter(None, reversed(domains))):
        try:
            problem = Reader(buffers, domain, digits).problem(result, buffer)
        except NotLinear:
            if domain_of(result):
                raise
            continue
        if problem and any(value.op == "reduce" for value in problem.nodes):
            return problem
    while True:
        try:
            problem = Reader(buffers, (), digits).problem(result, buffer)
            assert problem, "without a domain there is nothing to match"
            return problem
        except NotLinear as error:
            if error.cure is None:
                raise
            axis, block = error.cure
            cut, place = [(cut, place) for cut in digits for place in range(len(cut))][axis]
            cut[place : place + 1] = cut[place] // block, block


def _grouped(pieces: list[_Piece]) -> list[Problem]:
    """Each round takes the piece that the longest chain waits for, and all that can join it."""
    by_result = {piece.result: piece for piece in pieces}
    chains = dict.fromkeys(pieces, 1)
    for piece in reversed([*parts_first(pieces, lambda p: map(by_result.__getitem__, p.needs))]):
        for need in map(by_result.__getitem__, piece.needs):
            chains[need] = max(chains[need], chains[piece] + 1)
    left = sorted(
        pieces, key=lambda p: (-chains[p], not p.problem.reduced, -typical(p.problem.size))
    )
    problems = []
    while left:
        missing = {piece.result for piece in left}
        first, *others = (piece for piece in left if missing.isdisjoint(piece.needs))
        problem = first.problem
        left.remove(first)
        for piece in others:
            if _is_full(problem):
                break
            if joined := _joined(problem, piece.problem):
                problem = joined
                left.remove(piece)
        problems.append(problem)
    return problems


def _is_full(problem: Problem) -> bool:
    reductions = sum(value.op == "reduce" for value in problem.nodes)
    return max(reductions, len(problem.stores)) >= 2 * PASS_REDUCTIONS or (
        len(problem.nodes) >= 2 * PASS_STAGES
    )


def _reusing_saved(problems: Sequence[Problem]) -> Iterator[Problem]:
    """Load a reduction that an earlier problem over the same axes saved, instead of redoing it."""
    saved: dict[Domain, dict[Node, Node]] = {}
    for problem in problems:
        known = saved.setdefault(problem.axes, {})
        yield problem.with_values(nodes.substitute([s.value for s in problem.stores], known))
        for store in problem.stores:
            if store.access.buffer.scratch and store.value.op == "part":
                known[store.value] = node("load", store.value.dtype, attr=store.access)


def _joined(group: Problem, piece: Problem) -> Problem | None:
    """One problem that does the work of both, if they run over the same axes."""
    if piece.reduced:
        # The rows and the columns of a square have equal extents, but each needs its own plan.
        along_rows = {_along_rows(group), _along_rows(piece)} - {None}
        fits = group.axes == piece.axes and len(along_rows) < 2
        return replace(group, stores=group.stores + piece.stores) if fits else None
    axes = group.axes + piece.axes
    before = group.over(axes, with_strides(lambda old: (*old, *[0] * len(piece.axes))))
    after = piece.over(axes, with_strides(lambda old: (*[0] * len(group.axes), *old)))
    return folded(Problem(axes, before.stores + after.stores), len(group.axes), {})


def _along_rows(problem: Problem) -> bool | None:
    """Whether memory runs along a reduced axis. None if no tensor spans the problem."""
    for access in problem.full_accesses:
        strides = access.address.strides
        return problem.axes[strides.index(min(strides, key=typical))].reduced
    return None
