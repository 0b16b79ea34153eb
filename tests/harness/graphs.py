"""Users' graphs, as data that needs no compiler: written by hand, or drawn at random."""

import hashlib
import importlib
import math
from dataclasses import dataclass, field

import numpy as np

from harness.generators import random_shape
from tbekit.reference.tensors import Element


@dataclass(frozen=True)
class Graph:
    """Python text over placeholders a, b, c..., whose last line gives the outputs.

    It sees the DSL's functions, `tvm`, `te`, `topi`, and all the placeholders as `inputs`.
    `Target.kernels` takes it as a call.
    """

    text: str
    inputs: tuple  # a shape and a dtype for each
    args = ()
    batch_invariant = False
    kwargs = {}  # noqa: RUF012 (never changed)

    @property
    def kernel_name(self):
        return f"graph_{hashlib.sha256(repr(self).encode()).hexdigest()[:16]}"

    def tensors(self):
        """The placeholders and the outputs."""
        names = dict(vars(importlib.import_module("tbekit.dsl")))
        for module in ("tbekit.tvm", "tvm.te", "tvm.tirx", "tvm.topi"):
            names[module.partition(".")[2]] = importlib.import_module(module)
        labels = [*"abcdefgh", *["input"] * len(self.inputs)]
        inputs = [
            names["tvm"].placeholder(*k, n) for k, n in zip(self.inputs, labels, strict=False)
        ]
        return inputs, self._run(names | dict(self._named(inputs), inputs=inputs))

    def evaluate(self, functions, arrays):
        """The outputs, with other functions in place of the DSL's."""
        return self._run(functions | dict(self._named(arrays)))

    def schedule(self):
        return importlib.import_module("tbekit.dsl").auto_schedule(self.tensors()[1])

    def entry_point(self, kernel_name):
        dsl, (inputs, outputs) = importlib.import_module("tbekit.dsl"), self.tensors()
        config = {"name": kernel_name, "tensor_list": inputs + outputs}
        return dsl.build(dsl.auto_schedule(outputs), config)

    def samples(self, seed=0):
        rng = np.random.default_rng(seed)
        noise = [(rng.standard_normal(shape), Element(dtype)) for shape, dtype in self.inputs]
        return [kind.store(x if kind.is_float else x * 20) for x, kind in noise]

    def _named(self, values):
        return zip("abcdefgh", values, strict=False)

    def _run(self, names):
        *steps, last = self.text.split("\n")
        exec("\n".join(steps), names)
        outputs = eval(last, names)
        return list(outputs) if isinstance(outputs, tuple | list) else [outputs]


def graph(text, *inputs):
    """Inputs are (shape, dtype) pairs, or the shapes of float32 tensors."""
    paired = (x if x and isinstance(x[-1], str) else (x, "float32") for x in inputs)
    return Graph(text, tuple(paired))


def numpy_functions(rng=None, error=0.0):
    """The DSL in float64. With `rng`, each rounded result is off by about `error`."""

    def rough(value, size=None):
        noise = rng.uniform(-1, 1, np.shape(value)) * error if rng else 0
        return value + noise * abs(value if size is None else size)

    def reducing(fold):
        return lambda x, axis, keepdims: np.atleast_1d(fold(x, tuple(axis), keepdims))

    tests = {"lt": np.less, "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal}
    return {
        **dict.fromkeys(("vadd", "vadds"), lambda a, b: rough(a + b, abs(a) + abs(b))),
        **dict.fromkeys(("vmul", "vmuls"), lambda a, b: rough(a * b)),
        **dict.fromkeys(("vmax", "vmaxs"), np.maximum),
        **dict.fromkeys(("vmin", "vmins"), np.minimum),
        "vsub": lambda a, b: rough(a - b, abs(a) + abs(b)),
        "vdiv": lambda a, b: rough(a / b),
        "vabs": np.abs,
        "vrelu": lambda a: np.maximum(a, 0),
        "vexp": lambda a: rough(np.exp(a)),
        "vlog": lambda a: rough(np.log(a)),
        "vsqrt": lambda a: rough(np.sqrt(a)),
        "vrsqrt": lambda a: rough(a**-0.5),
        "vrec": lambda a: rough(1 / a),
        "vaxpy": lambda a, b, s: rough(s * a + b, abs(s * a) + abs(b)),
        "vmla": lambda a, b, c: rough(a * b + c, abs(a * b) + abs(c)),
        "vmadd": lambda a, b, c: rough(a * c + b, abs(a * c) + abs(b)),
        "vcmp": lambda a, b, test: tests[test](a, b),
        "vsel": np.where,
        "floor": np.floor,
        "cast_to": lambda a, dtype: a.astype(np.float64),
        "broadcast": np.broadcast_to,
        "sum": reducing(lambda x, *over: rough(_sum(x, *over), _sum(abs(x), *over))),
        "reduce_max": reducing(lambda x, axes, keep: x.max(axes, keepdims=keep)),
        "reduce_min": reducing(lambda x, axes, keep: x.min(axes, keepdims=keep)),
    }


def _sum(x, axes, keepdims):
    return x.sum(axes, keepdims=keepdims)


# {x}, {y} and {z} are any values, and {p} is one that is at least 1. Tests and roundings jump, so
# they take {i} and {j}, which are inputs and so exact.
STEPS = (
    *(f"{name}({{x}}, {{y}})" for name in ("vadd", "vsub", "vmul", "vmax", "vmin")),
    *(f"{name}({{x}}, 0.75)" for name in ("vadds", "vmuls", "vmaxs", "vmins")),
    *(f"{name}({{p}})" for name in ("vlog", "vsqrt", "vrsqrt", "vrec")),
    *(f"vsel(vcmp({{i}}, {{j}}, '{test}'), {{x}}, {{y}})" for test in ("lt", "ge", "eq", "ne")),
    "vdiv({x}, {p})",
    "vdiv({x}, {p})",
    "vrelu({x})",
    "vexp(vmins({x}, 2))",
    "vaxpy({x}, {y}, -0.5)",
    "vmla({x}, {y}, {z})",
    "vmadd({x}, {y}, {z})",
    "vadd({x}, cast_to(floor({i}), '{dtype}'))",
)


@dataclass
class _Drawing:
    rng: object
    dtype: str
    shapes: dict  # of each value, by name
    lines: list = field(default_factory=list)

    def pick(self, names=None):
        """Recent values are likelier, so that graphs grow deep."""
        names = names or list(self.shapes)
        return self.rng.choices(names, [2**place for place in range(len(names))])[0]

    def add(self, text, shape):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        self.shapes[name] = shape

    def elementwise(self, inputs):
        step = self.rng.choice(STEPS)
        picked = {key: self.pick(inputs if key in "ij" else None) for key in "xyzpij"}
        picked = {key: name for key, name in picked.items() if f"{{{key}}}" in step}
        shape = np.broadcast_shapes(*(self.shapes[name] for name in picked.values()))
        texts = {key: f"broadcast({name}, {shape})" for key, name in picked.items()}
        texts["p"] = f"vadds(vabs({texts.get('p')}), 1)"
        self.add(step.format(**texts, dtype=self.dtype), shape)

    def reduction(self, axes, whole):
        name, fold = self.pick(), self.rng.choice(["sum", "sum", "reduce_max", "reduce_min"])
        text = f"{fold}(broadcast({name}, {whole}), {axes}, True)"
        if fold == "sum":  # a mean, to stay within float16
            text = f"vmuls({text}, {1 / math.prod(whole[axis] for axis in axes)})"
        self.add(text, tuple(1 if axis in axes else n for axis, n in enumerate(whole)))


def random_graph(rng, kinds_of_axes):
    """A graph whose reductions run over up to `kinds_of_axes` different sets of axes."""
    rank = rng.randint(1, 4)
    shape = random_shape(rng, rank, 10 ** rng.uniform(2, 5.5))
    dtype = rng.choice(["float32", "float32", "float16", "bfloat16", "float64"])
    smaller = (tuple(rng.choice([1, n, n]) for n in shape) for _ in range(rng.randint(0, 2)))
    inputs = dict(zip("abc", [*smaller, shape], strict=False))
    choices = [sorted(rng.sample(range(rank), rng.randint(1, rank))) for _ in range(kinds_of_axes)]
    drawing = _Drawing(rng, dtype, dict(inputs))
    for _ in range(rng.randint(2, 9)):
        if choices and rng.random() < 0.35:
            drawing.reduction(rng.choice(choices), shape)
        else:
            drawing.elementwise(list(inputs))
    computed = list(drawing.shapes)[len(inputs) :]
    outputs = sorted({computed[-1], *rng.sample(computed, rng.randint(0, 2))})
    text = "\n".join([*drawing.lines, ", ".join(outputs)])
    return Graph(text, tuple((shape, dtype) for shape in inputs.values()))
