"""Index expressions as linear functions of a set of axes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import te, tirx

from tbekit.descriptors.sizes import is_fixed, least, surely
from tbekit.errors import TbeError
from tbekit.schedules.nodes import Affine
from tbekit.schedules.tensors import extent_from, shape_of


class NotLinear(TbeError):
    """`cure` is an axis and a block length, if cutting the axis in such blocks may help."""

    def __init__(self, message: str = "", cure: tuple[int, int] | None = None) -> None:
        super().__init__(message)
        self.cure = cure


@dataclass(frozen=True)
class Space:
    extents: tuple[Any, ...]

    def along(self, axis: int | None, offset: Any = 0) -> Affine:
        return Affine(tuple(int(index == axis) for index in range(len(self.extents))), offset)

    def weighted(self, weights: Sequence[Any], terms: Sequence[Affine]) -> Affine:
        pairs = list(zip(weights, terms, strict=True))
        axes = range(len(self.extents))
        strides = (sum(w * term.strides[axis] for w, term in pairs) for axis in axes)
        return Affine(tuple(strides), sum(w * term.offset for w, term in pairs))

    def stays_below(self, index: Affine, limit: Any) -> bool:
        """Whether the index is from 0 to `limit - 1` everywhere."""
        moves = [(s, n) for s, n in zip(index.strides, self.extents, strict=True) if s]
        first = index.offset + sum(s * (n - 1) for s, n in moves if least(s) < 0)
        last = index.offset + sum(s * (n - 1) for s, n in moves if least(s) >= 0)
        return (surely(first >= 0) and surely(last < limit)) or any(n == 0 for _, n in moves)

    def position(
        self, tensor: te.Tensor, indices: Sequence[Any], variables: Mapping[Any, Affine]
    ) -> tuple[Affine, ...]:
        try:
            return tuple(self.affine(index, variables) for index in indices)
        except NotLinear as error:
            raise NotLinear(
                f"tensor {tensor.name!r} of shape {shape_of(tensor)} is read at an index that is "
                "not linear in the axes (a gather or a reshape), which the schedules "
                "cannot compute",
                error.cure,
            ) from None

    def affine(self, expr: Any, variables: Mapping[Any, Affine]) -> Affine:
        if (extent := extent_from(expr)) is not None:
            return self.along(None, extent)
        if isinstance(expr, tvm.ir.Var):
            if expr not in variables:
                raise NotLinear(f"the graph uses the variable {expr.name!r}; give a constant")
            return variables[expr]
        if isinstance(expr, tirx.Cast) and str(expr.ty.dtype) in ("int32", "int64"):
            return self.affine(expr.value, variables)
        quotient = isinstance(expr, tirx.FloorDiv | tirx.Div)
        remainder = isinstance(expr, tirx.FloorMod | tirx.Mod)
        if not (quotient or remainder or isinstance(expr, tirx.Add | tirx.Sub | tirx.Mul)):
            raise NotLinear
        a, b = self.affine(expr.a, variables), self.affine(expr.b, variables)
        if isinstance(expr, tirx.Add | tirx.Sub):
            return self.weighted((1, 1 if isinstance(expr, tirx.Add) else -1), (a, b))
        if isinstance(expr, tirx.Mul) and any(b.strides):
            a, b = b, a
        if any(b.strides):
            raise NotLinear
        if isinstance(expr, tirx.Mul):
            return self.weighted((b.offset,), (a,))
        return self._divided(a, b.offset)[remainder]

    def _divided(self, index: Affine, divisor: int) -> tuple[Affine, Affine]:
        """The quotient and the remainder, if each axis moves only one of them."""
        if not is_fixed(divisor, index.offset, *index.strides):
            raise NotLinear
        if divisor <= 0 or min(index.offset, *index.strides, 0) < 0:
            raise NotLinear
        whole = tuple(0 if stride % divisor else stride // divisor for stride in index.strides)
        quotient = Affine(whole, index.offset // divisor)
        rest = self.weighted((1, -divisor), (index, quotient))
        if self.stays_below(rest, divisor):
            return quotient, rest
        for axis, (stride, extent) in enumerate(zip(rest.strides, self.extents, strict=True)):
            block = divisor // stride if stride and divisor % stride == 0 else extent
            if is_fixed(extent) and block < extent and extent % block == 0:
                raise NotLinear(cure=(axis, block))
        raise NotLinear
