"""Each case's input, its float64 answer, and the check of a result. All on the case's device."""

from collections.abc import Sequence

import torch

from benchmarks import repack
from benchmarks.cases import EXACT, INDEXING, SQUARING, Case
from benchmarks.libraries import pytorch
from tbekit.descriptors import dtypes
from tbekit.descriptors.layouts import Layout

# Relative error allowed to (tbekit, a peer). A peer that fails has no time, which would favour
# tbekit, so peers may be as rough as a plain running sum or half-precision intermediates.
TOLERANCES = {
    "float64": (1e-11, 1e-9),
    "float32": (2e-5, 1e-2),
    "float16": (2e-3, 3e-2),
    "bfloat16": (1e-2, 1e-1),
}


def make_input(case: Case, device: str) -> torch.Tensor:
    """The logical tensor, the same on every run."""
    torch.manual_seed(0)
    op, dtype = case.math, getattr(torch, case.dtype)

    def chosen(chance: float) -> torch.Tensor:
        return torch.rand(case.shape, device=device) < chance

    if op in ("any", "all") or (case.dtype == "bool" and op in ("max", "min")):
        # Nine results in ten need every input, so stopping early gains little.
        return (chosen(0.1 / case.count) ^ (op in ("all", "min"))).to(dtype)
    if case.dtype == "bool":
        return chosen(0.5)
    if op == "prod":  # a few twos and halves among ones, so that no length overflows
        x = 1 + chosen(min(0.5, 1 / case.count)).to(dtype)
        if case.dtype != "uint8":
            x = torch.where(chosen(0.5), x, -x)
        return torch.where(chosen(0.5), x, 1 / x) if dtype.is_floating_point else x
    if dtype.is_floating_point:
        x = torch.randn(case.shape, dtype=dtype, device=device)
        return x.abs() + 0.5 if op == "log_sum" else x
    limit = 2**33 if case.dtype == "int64" else 1000  # int64 must not pass as int32
    limit = 127 if op in SQUARING or case.dtype in dtypes.QUANTIZABLE else limit
    middle = 128 if case.dtype == "uint8" else 0
    return torch.randint(middle - limit, middle + limit + 1, case.shape, dtype=dtype, device=device)


def pack(x: torch.Tensor, layout: Layout) -> torch.Tensor:
    return repack.follow(x, repack.packing(layout), pytorch.REPACK).contiguous()


class Answer:
    """What a case must give for the logical input `x`."""

    def __init__(self, case: Case, x: torch.Tensor) -> None:
        self.case, self.x = case, x
        self.least_scale: torch.Tensor | float = 0.0
        if case.op == "trans_data":
            self.values = pack(x, case.result_layout)
            return
        op = case.op[3:6] if case.op in INDEXING else case.math
        wide = x if op in EXACT else x.double()
        if case.quantized and op not in EXACT:
            wide = (wide - case.quantization[1]) * case.quantization[0]
        values = pytorch.formulas(op, case.axes, None)["plain"](wide)
        if case.quantized and op not in EXACT:
            scale, zero_point = case.result_quantization
            values = (values / scale + zero_point).clamp(*dtypes.integer_range(case.dtype))
        elif op in ("sum", "mean"):  # terms cancel, so errors go with a typical sum's size
            typical = torch.linalg.vector_norm(wide, dim=case.axes)
            self.least_scale = typical.reshape(case.result_shape) / (
                case.count if op == "mean" else 1
            )
        elif op in ("log_sum", "logsumexp", "log_softmax"):
            self.least_scale = 1.0
        self.values = values.reshape(case.result_shape)

    def fault(self, outputs: Sequence[torch.Tensor], ours: bool, plain: bool) -> str | None:
        """Why the outputs are wrong, or None. Unless `plain`, they are in the case's own layout."""
        case = self.case
        expected_outputs = 2 if case.op.endswith("_with_value") else 1
        if len(outputs) != expected_outputs:
            return f"wrong result: {len(outputs)} outputs"
        for place, output in enumerate(outputs):
            if not plain and not case.to_format:
                stored = output.reshape(case.result_layout.shape)
                output = repack.follow(stored, repack.unpacking(case.result_layout), pytorch.REPACK)
            if output.numel() != self.values.numel():
                return f"wrong result: shape {tuple(output.shape)}"
            output = output.reshape(self.values.shape)
            if case.op in INDEXING and place == 0:
                if output.min() < 0 or output.max() >= case.count:
                    return "wrong result: an index is out of range"
                output = self.x.gather(case.axes[0], output.long())  # any of equals will do
            wrong = int((~self._is_close(output, ours)).sum())
            if wrong:
                return f"wrong result: {wrong} of {output.numel()} values"
        return None

    def _is_close(self, output: torch.Tensor, ours: bool) -> torch.Tensor:
        case = self.case
        if case.math in EXACT:
            return output == self.values
        error = (output.double() - self.values).abs_()
        if case.quantized:
            return error <= (1.001 if ours else 2.0)
        # Integers are held to float64's own accuracy, which is exact for all but huge sums.
        dtype = case.result_dtype if dtypes.is_float(case.result_dtype) else "float64"
        limits = torch.finfo(getattr(torch, dtype))
        tolerance = TOLERANCES[dtype][0 if ours else 1]
        if not ours and case.dtype in dtypes.HALVES:
            tolerance = max(tolerance, TOLERANCES[case.dtype][1])
        allowed = self.values.abs().add_(self.least_scale).mul_(tolerance)
        return error <= allowed.add_(limits.tiny * limits.eps)
