"""DTensor rules. Any dimension that is not reduced may be sharded; DTensor moves the others."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._op_schema import RuntimeSchemaInfo
from torch.distributed.tensor.experimental import register_sharding

from tbekit.torch import gradient_operators as backward
from tbekit.torch import operators as forward
from tbekit.torch.jobs import Job, Span
from tbekit.torch.library import OPERATORS, TorchOperator

Placements = tuple[list[Any], list[Any]]


def _rule(operator: TorchOperator) -> Callable[..., list[Placements]]:
    def rule(*arguments: Any) -> list[Placements]:
        tensors = [_stand_in(argument) for argument in arguments]
        job = operator.job(tensors[0], operator.completed(tuple(tensors[1:])))
        return list(_choices(operator, job, arguments[0].mesh.size()))

    return rule


def _stand_in(argument: Any) -> Any:
    meta = getattr(argument, "tensor_meta", None)
    return argument if meta is None else torch.empty(meta.shape, dtype=meta.dtype, device="meta")


def _choices(operator: TorchOperator, job: Job, ranks: int) -> Iterator[Placements]:
    """The placements of the results and of the given tensors, along one dimension of a mesh."""
    yield [Replicate()] * len(job.outputs), [Replicate()] * len(job.inputs)
    kept = [axis for axis in range(len(job.shape)) if axis not in job.axes]
    for place, axis in enumerate(kept):
        results = [
            Shard(axis if len(shape) == len(job.shape) else place)
            for shape, _ in job.outputs.values()
        ]
        if operator is backward.AFFINE:
            results = [Partial(), Partial()]
        spans = job.inputs.values()
        yield results, [Replicate() if span is Span.REDUCED else Shard(axis) for span in spans]
    for axis in job.axes:
        if operator is forward.SUM and job.cast_last is None:
            yield [Partial()], [Shard(axis)]
        elif operator is forward.MEAN and job.shape[axis] % ranks == 0:
            yield [Partial("avg")], [Shard(axis)]


for _operator in OPERATORS:
    register_sharding(_operator.overload)(_rule(_operator))
    # By default, DTensor's cache would ignore a list of dims and all that follows it.
    DTensor._op_dispatcher.sharding_propagator.op_to_schema_info[_operator.overload] = (
        RuntimeSchemaInfo(static_argnum=1)
    )
