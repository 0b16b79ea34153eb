"""Large graphs: they build in steps of bounded size up to the limits, and are refused beyond."""

import numpy as np
import pytest

from harness.graphs import graph
from harness.processes import WITHOUT_TORCH, python

SHAPE = (6, 50)


def repeated(step, times, last="y", shape=SHAPE):
    return graph(f"y = a\nfor n in range({times}):\n    y = {step}\n{last}", shape)


def normalizations(times, axis):
    return repeated(f"vdiv(y, broadcast(sum(y, {axis}, True), y.shape))", times)


def normalized(x, axes):
    for axis in axes:
        x = x / x.sum(axis, keepdims=True)
    return x


LONG_GRAPHS = {
    "rows": (normalizations(20, 1), lambda x: normalized(x, [1] * 20)),
    "rows and columns": (normalizations(20, "n % 2"), lambda x: normalized(x, [0, 1] * 10)),
    "stages": (repeated("vadds(y, 0.5)", 1500), lambda x: x + 750),
    "flags": (
        graph("f = vcmp(a, 1.0)\nfor n in range(301): f = vnot(f)\nvsel(f, a, 0.0)", SHAPE),
        lambda x: x * (x >= 1),
    ),
    "integers": (
        repeated("vmax(y, y) if n else cast_to(cast_to(y, 'int8'), 'int64')", 100, "sum(y, 1)"),
        lambda x: np.rint(x).sum(1),
    ),
    "one expression": (
        graph(
            "import functools, operator\n"
            "te.compute(a.shape, lambda *i: functools.reduce(operator.add, [a(*i)] * 600))",
            SHAPE,
        ),
        lambda x: 600 * x,
    ),
    "halvings": (
        repeated(
            "te.compute((2**(13 - n),), lambda i: y[2 * i] + y[2 * i + 1])", 14, shape=(2**14,)
        ),
        lambda x: x.sum(keepdims=True),
    ),
}


@pytest.mark.parametrize("name", LONG_GRAPHS)
def test_long_graph(target, name):
    subject, expected = LONG_GRAPHS[name]
    x = np.random.default_rng(0).uniform(0.5, 2, subject.inputs[0][0]).astype(np.float32)
    [y] = target.run(target.kernel(subject), x)
    np.testing.assert_allclose(y, expected(x.astype(np.float64)), rtol=2e-5)


def test_hundreds_of_inputs_and_outputs(target):
    text = "y = a\nfor x in inputs[1:]: y = vadd(y, x)\n[vadds(y, n) for n in range(40)]"
    kernel = target.kernel(graph(text, *[SHAPE] * 600))
    results = target.run(kernel, *(np.full(SHAPE, n, np.float32) for n in range(600)))
    assert [y.tolist() for y in results] == [np.full(SHAPE, 179700 + n).tolist() for n in range(40)]


@pytest.mark.parametrize("axis", [1, "n % 2"])
def test_work_grows_in_step_with_the_graph(axis):
    def work(times):
        problems = normalizations(times, axis).schedule().problems
        return sum(len(p.work(sweep)) for p in problems for sweep in p.sweeps)

    assert work(160) <= 4.2 * work(40)


TOO_LARGE = f"""{WITHOUT_TORCH}
import functools, math, resource, tbekit
from tbekit import dsl, tvm
x = tvm.placeholder((4,))
with open("/proc/self/statm") as file:
    resource.setrlimit(resource.RLIMIT_AS, (int(file.read().split()[0]) * 4096 + 2**28, -1))
for make in (
    lambda: functools.reduce(dsl.vadd, [tvm.placeholder((4,)) for _ in range(1024)]),
    lambda: functools.reduce(dsl.vadds, range(40_000), x),
    lambda: tvm.compute((4,), lambda i: math.prod([x[i]] * 5000)),
    lambda: tvm.compute((4,), lambda i: math.prod([x[i]] * 100_000)),
):
    try:
        dsl.auto_schedule(make())
    except tbekit.TbeError as error:
        print(error)
"""


def test_graphs_beyond_the_limits_are_refused_in_little_memory():
    causes = "1024 inputs and outputs", "10000 stages", "4096 operations", "4096 operations"
    for cause, refusal in zip(causes, python(TOO_LARGE).splitlines(), strict=True):
        assert cause in refusal


DROPPED = f"""{WITHOUT_TORCH}
import math, threading
from tbekit import dsl, tvm
from tbekit.schedules import limits
from tvm import topi
def drop(step, times):
    y = tvm.placeholder((4,))
    for _ in range(times):
        y = step(y)
def main():
    for _ in range(3):
        drop(dsl.vabs, 500)
    print(len(limits._pinned))
    drop(dsl.vabs, 6000)
    drop(lambda y: dsl.vabs(topi.negative(y)), 3000)
    drop(lambda y: tvm.compute((4,), lambda i: math.prod([1.5] * 500, start=y[i])), 60)
    limits._depths.clear()
    print("dropped")
threading.stack_size(2**19)
threading.Thread(target=main).start()
"""


def test_chains_of_any_length_are_dropped_and_short_ones_leave_nothing():
    assert python(DROPPED).split() == ["0", "dropped"]
