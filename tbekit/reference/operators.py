"""The table of operators: their parameters, axes, output types and mathematics."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from tbekit.errors import TbeError
from tbekit.reference import fused
from tbekit.reference import mathematics as m
from tbekit.reference.formats import BLOCKED, CHANNEL_BLOCKED, Format, Shape, permute
from tbekit.reference.tensors import Element, Tensor, read_element, read_tensor

Arguments = Mapping[str, Any]
AxesRule = Callable[[Tensor, Arguments], Shape]
TypeRule = Callable[[Element, Arguments], Element]
BYTES = ("int8", "uint8")


@dataclass(frozen=True)
class Expected:
    """One output: its true values, the error allowed in them, and the type that stores them."""

    value: np.ndarray
    slack: np.ndarray
    element: Element
    padding: np.ndarray | None = None

    def flattened(self) -> "Expected":
        padding = None if self.padding is None else self.padding.reshape(-1)
        return Expected(self.value.reshape(-1), self.slack.reshape(-1), self.element, padding)

    def stored(self) -> np.ndarray:
        stored = self.element.store(self.value)
        if self.padding is None:
            return stored
        return np.where(self.padding, np.zeros((), stored.dtype), stored)


def physical(name: str) -> AxesRule:
    return lambda x, arguments: m.listed_axes(arguments.get(name), len(x.shape))


def _every_axis(x: Tensor, arguments: Arguments) -> Shape:
    return tuple(range(len(x.shape)))


def _softmax_axes(x: Tensor, arguments: Arguments) -> Shape:
    return x.format.physical_axes(m.listed_axes(arguments.get("axis", -1), len(x.format.ori_shape)))


def _trailing_axes(x: Tensor, arguments: Arguments) -> Shape:
    rank = len(x.format.ori_shape)
    return x.format.physical_axes(tuple(range(arguments.get("axis", 0) % rank, rank)))


def _square_sum_axes(x: Tensor, arguments: Arguments) -> Shape:
    if x.format.name != "FRACTAL_NZ":
        return m.listed_axes(arguments["attr1"], len(x.shape))
    return x.format.physical_axes(m.listed_axes(arguments["attr1"], len(x.format.ori_shape)))


def _all_but_channels(x: Tensor, arguments: Arguments) -> Shape:
    if x.format.name in CHANNEL_BLOCKED:
        channel = x.format.owners[-1]
    else:
        channel = 1 if arguments["data_format"].upper() == "NCHW" else len(x.format.ori_shape) - 1
    return tuple(place for place, owner in enumerate(x.format.owners) if owner != channel)


def like_input(for_bool: str = "bool") -> TypeRule:
    def rule(source: Element, fields: Arguments) -> Element:
        target = read_element(fields, for_bool if source.name == "bool" else source.name)
        inherits = target.scale is None and target.name in BYTES
        if not inherits:
            return target
        moved = source.scale is not None and source.name != target.name
        shift = {"int8": -128, "uint8": 128}[target.name] if moved else 0
        return replace(source, name=target.name, zero_point=source.zero_point + shift)

    return rule


SAME_TYPE = like_input()


def _probability(scale: float, zero_points: dict[str, int]) -> TypeRule:
    def rule(source: Element, fields: Arguments) -> Element:
        target = read_element(fields, source.name)
        if source.scale is not None and target.scale is None and target.name in BYTES:
            return Element(target.name, scale, zero_points[target.name])
        return target

    return rule


def _truth(source: Element, fields: Arguments) -> Element:
    return read_element(fields, source.name if source.name in BYTES else "bool")


def _index(source: Element, fields: Arguments) -> Element:
    return Element("int64" if read_element(fields, "int32").name == "int64" else "int32")


def _asked_shape(
    fields: Arguments, inferred: Shape, with_ones: Shape, axes: Shape, varying: Collection[int]
) -> Shape:
    """An output dict's shape counts if it fits the result at every size."""
    if fields.get("shape") is None:
        return inferred
    asked, rank = tuple(fields["shape"]), len(with_ones)
    stated = [-1 if a - rank in varying and a not in axes else n for a, n in enumerate(with_ones)]
    if asked == tuple(stated):
        return with_ones
    usable = min([0, *asked, *stated]) == 0 and math.prod(asked) == math.prod(inferred)
    return asked if usable else inferred


@dataclass(frozen=True)
class Output:
    parameter: str
    compute: Callable[[m.Problem], m.Estimate]
    element: TypeRule = SAME_TYPE


@dataclass(frozen=True)
class Reduction:
    """An operator over groups of its input. `data` names its kind of input in samples.py."""

    source: str
    axes: AxesRule
    outputs: Sequence[Output]
    data: str
    keepdims: str = "keepdims"
    keepdims_default: bool = False
    needs_elements: bool = False  # it has no result for an empty group

    def tensor(self, arguments: Arguments) -> Tensor:
        # Without a parameter of its own, the shape and dtype are among the arguments.
        return read_tensor(arguments[self.source] if self.source else arguments)

    def expect(self, arguments: Arguments, array: np.ndarray) -> list[Expected]:
        x = self.tensor(arguments)
        axes, real, values = self.axes(x, arguments), x.format.real(), x.element.load(array)
        results = []
        for output in self.outputs:
            fields = arguments.get(output.parameter) or {}
            target = output.element(x.element, fields)
            problem = m.Problem(values, axes, real, x.element, target, dict(arguments))
            estimate = output.compute(problem)
            value = np.asarray(estimate.value)
            shape, padding = x.shape, None if real is None else ~real
            if self.data != "logits":
                shape = self._reduced_shape(x.shape, axes, arguments)
                padding = x.format.padding_after(axes)
            shape = _asked_shape(
                fields, shape, value.shape, () if self.data == "logits" else axes, x.varying
            )
            slack = np.broadcast_to(estimate.slack, value.shape).reshape(shape)
            padding = None if padding is None else padding.reshape(shape)
            results.append(Expected(value.reshape(shape), slack, target, padding))
        return results

    def _reduced_shape(self, shape: Shape, axes: Shape, arguments: Arguments) -> Shape:
        # Another spelling, which can only have come by keyword, overrides the operator's own.
        names = sorted({"keepdims", "keep_dims", self.keepdims}, key=self.keepdims.__eq__)
        given = (arguments[name] for name in names if arguments.get(name) is not None)
        if next(given, self.keepdims_default):
            return tuple(1 if axis in axes else n for axis, n in enumerate(shape))
        return tuple(n for axis, n in enumerate(shape) if axis not in axes)


class TransData:
    source = "src"
    data = "any values"

    def tensor(self, arguments: Arguments) -> Tensor:
        name = arguments["src_format"].upper()
        plain = {} if name in BLOCKED else {"ori_format": name}
        return read_tensor({**arguments["src"], "format": name, **plain})

    def expect(self, arguments: Arguments, array: np.ndarray) -> list[Expected]:
        x, name = self.tensor(arguments), arguments["dst_format"].upper()
        logical = x.format.unpack(array)
        if name in BLOCKED:
            shape = (arguments.get("dst") or {}).get("shape")
            block = shape[-1] if shape else 32 if array.itemsize == 1 else 16
            value = Format(name, logical.shape, x.format.ori_format, block).pack(logical)
        else:
            value = permute(logical, x.format.ori_format, name).copy()
        return [Expected(value, np.broadcast_to(0.0, value.shape), Element(x.element.name))]


@dataclass(frozen=True)
class Fused:
    """An operator of fused.py. `sources` gives each input's kind in samples.py."""

    compute: Callable[..., list[fused.Result]]
    sources: Mapping[str, str]
    outputs: str
    # How the inputs' logical shapes go together, from the last axis on.
    shapes: Literal["equal", "broadcast", "unrelated"] = "equal"

    def expect(self, arguments: Arguments, *arrays: np.ndarray) -> list[Expected]:
        tensors = tensors_of(self, arguments)
        operands = [
            fused.Operand(t, t.element.load(a)) for t, a in zip(tensors, arrays, strict=True)
        ]
        varying = {axis for x in tensors for axis in x.varying}
        expected = []
        for name, result in zip(
            self.outputs.split(), self.compute(arguments, *operands), strict=True
        ):
            fields, value = arguments.get(name) or {}, np.asarray(result.estimate.value)
            shape = _asked_shape(fields, result.shape, value.shape, result.axes, varying)
            slack = np.broadcast_to(result.estimate.slack, value.shape).reshape(shape)
            padding = None if result.padding is None else result.padding.reshape(shape)
            element = read_element(fields, result.dtype or tensors[0].element.name)
            expected.append(Expected(value.reshape(shape), slack, element, padding))
        return expected


Operator = Reduction | TransData | Fused


def sources_of(operator: Operator) -> list[str]:
    return list(operator.sources) if isinstance(operator, Fused) else [operator.source]


def tensors_of(operator: Operator, arguments: Arguments) -> list[Tensor]:
    if isinstance(operator, Fused):
        return [read_tensor(arguments[name]) for name in operator.sources]
    return [operator.tensor(arguments)]


def _plain(
    compute: Callable[[m.Problem], m.Estimate],
    data: str,
    parameters: str = "x y axes keepdims",
    element: TypeRule = SAME_TYPE,
) -> Reduction:
    """A reduction with one output, over physical axes."""
    source, output, axes, keepdims = parameters.split()
    return Reduction(source, physical(axes), [Output(output, compute, element)], data, keepdims)


def _arg(*outputs: Output) -> Reduction:
    return Reduction("x", physical("dimension"), outputs, "any values", needs_elements=True)


def _softmax(compute: Callable[[m.Problem], m.Estimate], element: TypeRule) -> Reduction:
    return Reduction("input_x", _softmax_axes, [Output("output_y", compute, element)], "logits")


OPERATORS: dict[str, Operator] = {
    "reduce_sum_d": _plain(m.total, "terms", "x y axis keepdims", like_input("int32")),
    "reduce_mean_d": _plain(
        m.mean, "averaged", "input_x output_y axes keepdims", like_input("float32")
    ),
    "reduce_prod_d": _plain(m.product, "factors", "x y axes keep_dims"),
    "reduce_max_d": _plain(m.maximum, "any values", "x y axis keepdims"),
    "reduce_min_d": _plain(m.minimum, "any values", "input_min output_min axis keep_dims"),
    "reduce_all_d": _plain(
        m.all_true, "mostly true", "input_data output_data axes keepdims", _truth
    ),
    "reduce_any_d": _plain(m.any_true, "mostly false", element=_truth),
    "reduce_l1_d": _plain(m.total_of_magnitudes, "magnitudes"),
    "reduce_l2_d": _plain(m.norm, "rooted"),
    "reduce_sum_square_d": _plain(m.total_of_squares, "squared"),
    "reduce_log_sum_d": _plain(m.log_of_total, "positive"),
    "reduce_log_sum_exp_d": _plain(m.log_sum_exp, "exponents"),
    "euclidean_norm_d": _plain(m.norm, "rooted", "input_data output_data axes keepdims"),
    "lp_norm": _plain(m.lp_norm, "powered", "x y axes keepdim"),
    "l2_loss": Reduction("x", _every_axis, [Output("y", m.half_total_of_squares)], "squared"),
    "custom_l2_loss": Reduction("", _every_axis, [Output("", m.half_total_of_squares)], "squared"),
    "square_sum_v1": Reduction(
        "input_x",
        _square_sum_axes,
        [Output("output1", m.total_of_squares)],
        "squared",
        keepdims="attr2",
        keepdims_default=True,
    ),
    "reduction": Reduction(
        "input_x", _trailing_axes, [Output("output_y", m.caffe_reduction)], "squared"
    ),
    "bias_add_grad": Reduction("x", _all_but_channels, [Output("y", m.total)], "terms"),
    "arg_max_d": _arg(Output("y", m.index_of_maximum, _index)),
    "arg_min_d": _arg(Output("y", m.index_of_minimum, _index)),
    "arg_max_with_value": _arg(
        Output("index", m.index_of_maximum, _index), Output("value", m.maximum)
    ),
    "arg_min_with_value": _arg(
        Output("index", m.index_of_minimum, _index), Output("value", m.minimum)
    ),
    "softmax_v2": _softmax(m.softmax, _probability(1 / 256, {"uint8": 0, "int8": -128})),
    "log_softmax_v2": _softmax(m.log_softmax, _probability(16 / 256, {"uint8": 255, "int8": 127})),
    "trans_data": TransData(),
    "softmax_grad": Fused(
        fused.softmax_grad, {"softmax": "terms", "grad_softmax": "terms"}, "grad_x"
    ),
    "log_softmax_grad": Fused(
        fused.log_softmax_grad, {"input_dy": "terms", "input_x": "terms"}, "output_z"
    ),
    "softmax_cross_entropy_with_logits": Fused(
        fused.cross_entropy,
        {"input_features": "logits", "input_labels": "positive"},
        "output_loss output_backprop",
        "broadcast",
    ),
    "layer_norm": Fused(
        fused.layer_norm,
        {"input_x": "terms", "input_gamma": "terms", "input_beta": "terms"},
        "output_y output_mean output_variance",
    ),
    "bn_training_reduce": Fused(fused.bn_training_reduce, {"x": "terms"}, "sum square_sum"),
    "square_sum_v2": Fused(fused.square_sum_v2, {"input_x": "squared"}, "output1 output2"),
    "square_sum_all": Fused(
        fused.square_sum_all,
        {"input_x": "squared", "input_y": "squared"},
        "output_x output_y",
        "unrelated",
    ),
}


def find(op_name: str) -> Operator:
    if op_name not in OPERATORS:
        raise TbeError(f"the reference has no operator {op_name!r}; it has {', '.join(OPERATORS)}")
    return OPERATORS[op_name]


def expect(op_name: str, arguments: Arguments, arrays: Sequence[Any]) -> list[Expected]:
    operator = find(op_name)
    wanted = [(x.shape, x.element.name) for x in tensors_of(operator, arguments)]
    arrays = [np.asarray(array) for array in arrays]
    given = [(array.shape, array.dtype.name) for array in arrays]
    if given != wanted:
        raise TbeError(f"{op_name} takes the arrays {wanted}, not {given}")
    return operator.expect(arguments, *arrays)
