"""Each case's inputs, its float64 answer, and the check of a result."""

from collections.abc import Sequence

import torch

from benchmarks.data import TOLERANCES
from benchmarks.fused.cases import ENTROPY, FusedCase
from benchmarks.fused.torch_calls import IDIOMS
from benchmarks.libraries import as_sequence


def make_inputs(case: FusedCase, device: str) -> list[torch.Tensor]:
    torch.manual_seed(0)
    inputs = [torch.randn(operand.shape, device=device) for operand in case.inputs]
    if case.op == "softmax_grad":
        inputs[0] = inputs[0].softmax(-1)
    elif case.op == "log_softmax_grad":
        inputs[1] = inputs[1].log_softmax(-1)
    elif case.op == ENTROPY:
        inputs[1] = (inputs[1] * 4).softmax(-1)
    elif case.op == "masked_softmax":
        inputs[1] = inputs[1] > -1
    return [x.to(getattr(torch, o.dtype)) for x, o in zip(inputs, case.inputs, strict=True)]


class Answer:
    def __init__(self, case: FusedCase, device: str) -> None:
        self.case, inputs = case, make_inputs(case, device)
        self.x = torch.cat([x.view(-1).view(torch.uint8) for x in inputs])
        wide = [x.double() if x.is_floating_point() else x for x in inputs]
        self.values = list(as_sequence(IDIOMS[case.op]["plain"](*wide)))
        self.from_peers = len(self.values)
        if case.op == "layer_norm":  # most peers cannot give these
            self.values += [wide[0].mean(-1), wide[0].var(-1, correction=0)]

    def fault(self, outputs: Sequence[torch.Tensor], ours: bool, plain: bool) -> str | None:
        """Why the outputs are wrong, or None. Every layout here is plain."""
        if len(outputs) != (len(self.values) if ours else self.from_peers):
            return f"wrong result: {len(outputs)} outputs"
        for output, values, operand in zip(outputs, self.values, self.case.outputs, strict=False):
            tolerance = TOLERANCES[operand.dtype][0] if ours else TOLERANCES[self.case.dtype][1]
            limits = torch.finfo(getattr(torch, operand.dtype))
            # Terms cancel, so errors go with a typical result's size.
            allowed = values.abs().add_(values.square().mean().sqrt()).mul_(tolerance)
            error = (output.reshape(values.shape) - values).abs_()
            if wrong := int((~(error <= allowed.add_(limits.tiny * limits.eps))).sum()):
                return f"wrong result: {wrong} of {output.numel()} values"
        return None
