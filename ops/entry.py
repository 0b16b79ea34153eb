"""What every entry point shares: its errors, its record, and the schedule and build at its end."""

import functools
import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec

import numpy as np
from tvm import te

from tbekit.build import build, lower
from tbekit.descriptors.attributes import is_sequence, parse_flag, parse_kernel_name
from tbekit.descriptors.tensors import TENSOR_KEYS, TensorSpec
from tbekit.errors import TbeError
from tbekit.runtime.lifetime import undisturbed
from tbekit.schedules import auto_schedule
from tbekit.version import EDITION

Parameters = ParamSpec("Parameters")
_KEEPDIMS = ("keepdims", "keep_dims", "keepdim", "attr2")


@dataclass(frozen=True)
class Statement:
    """The mathematics of one call: its tensors, in the order that the kernel takes them."""

    inputs: dict[te.Tensor, TensorSpec]
    outputs: dict[te.Tensor, TensorSpec]


class Operator(Generic[Parameters]):
    """An entry point. Calling it builds the kernel that its function states."""

    __name__: str

    def __init__(self, state: Callable[Parameters, Statement]) -> None:
        self._state = state
        self._signature = inspect.signature(state)
        functools.update_wrapper(self, state)

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return f"<tbekit operator {self.__name__}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._stated(args, kwargs) as (statement, arguments):
            schedule = auto_schedule(list(statement.outputs))
            tensors = statement.inputs, statement.outputs
            printed, built = arguments.get("need_print"), arguments.get("need_build", True)
            if printed or not built:
                text = lower(schedule, *tensors)
                if printed:
                    print(text)
            if not built:
                return None
            call = {"op": self.__name__, "arguments": {k: _plain(v) for k, v in arguments.items()}}
            return build(schedule, *tensors, arguments["kernel_name"], call | {"edition": EDITION})

    def describe(self, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
        """The output dicts of a call. Nothing is compiled."""
        with self._stated(args, kwargs) as (statement, _):
            return [spec.to_dict() for spec in statement.outputs.values()]

    def plan(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The plan that a call would get under the current `build_config`. Nothing is compiled."""
        with self._stated(args, kwargs) as (statement, _):
            return auto_schedule(list(statement.outputs)).programs[-1].describe()

    @contextmanager
    def _stated(self, args: Any, kwargs: Any) -> Iterator[tuple[Statement, dict[str, Any]]]:
        try:
            arguments = self._bind(args, kwargs)
            parse_kernel_name(arguments["kernel_name"])
            with undisturbed():
                yield self._state(**arguments), arguments  # type: ignore[call-arg]
        except TbeError as error:
            raise type(error)(f"{self.__name__}: {error}") from None

    def _bind(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Every parameter's value, with any spelling of keepdims filed under the operator's own."""
        own = next((name for name in _KEEPDIMS if name in self._signature.parameters), None)
        spellings = {k: kwargs[k] for k in _KEEPDIMS[:2] if own and k != own and k in kwargs}
        try:
            bound = self._signature.bind(
                *args, **{k: kwargs[k] for k in kwargs if k not in spellings}
            )
        except TypeError as error:
            names = ", ".join(self._signature.parameters)
            raise TbeError(f"{error}; the parameters are {names}") from None
        if own:
            spellings[own] = bound.arguments.get(own)
            flags = {k: parse_flag(v, k) for k, v in spellings.items() if v is not None}
            if len(set(flags.values())) > 1:
                raise TbeError(f"{' and '.join(flags)} disagree; give one of them")
            if flags:
                bound.arguments[own] = any(flags.values())
        bound.apply_defaults()
        return dict(bound.arguments)


def _plain(value: Any) -> Any:
    """An argument as JSON can hold it."""
    if isinstance(value, Mapping):
        return {key: _plain(value[key]) for key in TENSOR_KEYS if value.get(key) is not None}
    if isinstance(value, np.generic | np.ndarray):
        return _plain(value.tolist())
    if is_sequence(value):
        return [_plain(item) for item in value]
    if isinstance(value, np.dtype | type):
        return np.dtype(value).name
    if isinstance(value, numbers.Real) and not isinstance(value, int):
        return float(value) if np.isfinite(float(value)) else str(float(value))
    return value if value is None or isinstance(value, int | str) else str(value)
