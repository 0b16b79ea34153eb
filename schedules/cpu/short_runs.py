"""Rows that are many short runs, far apart, as when N and a small W of NCW are reduced."""

from tbekit.descriptors.dtypes import itemsize
from tbekit.descriptors.sizes import KIB
from tbekit.schedules.blocked import last_block_apart
from tbekit.schedules.nodes import part
from tbekit.schedules.problem import Problem
from tbekit.schedules.splitting import split

_MANY_RUNS = 32  # no gain at 16, on Zen 3
_INPUT_PER_SCRATCH = 16
_LEAST_MASKED_BYTES = 256 * KIB  # for a further step to pay


def easier_parts(problem: Problem) -> tuple[Problem, ...]:
    """Problems that do the same more quickly when run in order, if there are any."""
    reduced, last = problem.reduced, len(problem.axes) - 1
    if not (problem.is_fixed and len(problem.sweeps) == 1 and problem.full_accesses):
        return ()
    [sweep], runs = problem.sweeps, problem.count(reduced[:-1])
    # A partial product could leave the range, since it is stored without its power of two.
    plain = all(reduction.attr.kind not in (None, "mul") for reduction in sweep.reductions)
    if not plain or reduced[-1] != last or last - 1 not in problem.kept or runs < _MANY_RUNS:
        return ()
    size, run = itemsize(problem.full_accesses[0].buffer.dtype), problem.axes[last].extent
    if any(value.op == "index" for value in problem.work(sweep)):
        # A mask on narrow values costs more than the rest of their work.
        pays = size <= 2 and problem.traffic >= _LEAST_MASKED_BYTES
        return last_block_apart(problem) if pays else ()
    # Runs of 16 values or 32 bytes transpose well. Others are up to five times quicker as columns.
    # Wide values gain only while their partial results stay in the first cache.
    gains = size <= 2 or problem.traffic // runs <= 32 * KIB
    awkward = run * size < 32 and run != 16 and gains
    partial_bytes = sum(itemsize(part(reduction).dtype) for reduction in sweep.reductions)
    small_scratch = runs * size >= _INPUT_PER_SCRATCH * partial_bytes
    return tuple(split(problem, [last])) if awkward and small_scratch else ()
