"""A torch.library operator, with a way around the dispatcher for calls that nothing observes."""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import _C, Tensor
from torch._C._autograd import _profiler_enabled as _is_profiling
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from tbekit.config import build_config, current_config
from tbekit.errors import TbeError
from tbekit.runtime.cache import Memo
from tbekit.runtime.frameworks.torch_tensors import (
    PLAIN_TYPES,
    dispatch_modes,
    has_tangent,
    in_forward_mode,
    is_tracing,
    is_transforming,
)
from tbekit.torch.jobs import Job, prepare, results_of

_DEVICES = {"cpu": "CPU", "cuda": "CUDA"}
_LIBRARY = torch.library.Library("tbekit", "DEF")
OPERATORS: list["TorchOperator"] = []

_has_torch_function = _C._has_torch_function_unary
_dispatch_keys = _C._dispatch_keys
_any_autocast = _C._is_any_autocast_enabled
_any_requires_grad = _C._any_requires_grad
_is_grad_enabled = torch.is_grad_enabled


def _ordinary_keys() -> int:
    keys = _C.DispatchKeySet(_C.DispatchKey.ADInplaceOrView)
    for device in _DEVICES.values():
        for layer in ("", "Autograd", "Autocast"):
            keys = keys.add(getattr(_C.DispatchKey, layer + device))
    return int(keys.raw_repr())


_OTHER_KEYS = ~_ordinary_keys()


def _is_ordinary(x: Any) -> bool:
    """A dense tensor on a CPU or GPU whose memory holds its values, and which nothing wraps."""
    return type(x) in PLAIN_TYPES and not _dispatch_keys(x).raw_repr() & _OTHER_KEYS


def is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested


class Unsupported(TbeError):
    """A call that is refused for its arguments, before anything is built or run."""


class Gradient(NamedTuple):
    saved: Callable[[tuple[Any, ...], Any], tuple[Tensor | None, ...]]  # of (arguments, result)
    backward: Callable[..., Any]  # of (ctx, grad, *saved, *the arguments that are not tensors)


class TorchOperator:
    """`describe` takes the schema's arguments. Under autocast on a device in `float32_on`, the last
    of them, `dtype`, defaults to float32.
    """

    def __init__(
        self,
        schema: str,
        describe: Callable[..., Job],
        gradient: Gradient | None = None,
        float32_on: Collection[str] = (),
        reverses_results: bool = False,
    ) -> None:
        _LIBRARY.define(schema, tags=torch.Tag.pt2_compliant_tag)
        full_name = schema.partition("(")[0]
        self.name, _, overload = full_name.partition(".")
        self.overload = getattr(getattr(torch.ops.tbekit, self.name), overload or "default")
        self._describe = describe
        self._float32_on = float32_on
        self._reverses_results = reverses_results
        self._prepared = Memo()
        parameters = self.overload._schema.arguments
        self._defaults = tuple(parameter.default_value for parameter in parameters[1:])
        is_tensor = ["Tensor" in str(parameter.type) for parameter in parameters]
        self._others = [place for place, found in enumerate(is_tensor[1:]) if found]
        self._lists = [place for place, each in enumerate(parameters[1:]) if each.N]
        self._record = gradient and _recorder(self.name, gradient, is_tensor)

        OPERATORS.append(self)
        torch.library.register_fake(self.overload, self._fake, lib=_LIBRARY)
        _LIBRARY.impl(full_name, self._autograd_kernel, "Autograd", with_keyset=True)
        for device, key in _DEVICES.items():
            _LIBRARY.impl(full_name, self._kernel, key)
            if device in float32_on:
                _LIBRARY.impl(full_name, self._autocast_kernel(key), f"Autocast{key}")

    def call(self, x: Tensor, *rest: Any) -> Any:
        """The same as `overload` with every argument. Each layer of that costs microseconds."""
        if (
            is_dynamo_compiling()
            or type(x) not in PLAIN_TYPES
            or _has_torch_function(x)
            or dispatch_modes()
            or is_transforming()
            or is_tracing()
            or _is_profiling()
            or forward_ad._current_level >= 0
        ):
            return self._dispatch(x, rest)
        if self._float32_on and _any_autocast():
            rest = self._autocast(x, rest)
        records = _is_grad_enabled() and (
            _any_requires_grad(x, *rest) if self._others else x.requires_grad
        )
        try:
            return self._recorded(self._run, x, rest) if records else self._run(x, rest)
        except TbeError:
            if self._are_ordinary(x, rest):
                raise
        return self._dispatch(x, rest)  # which has a way for tensors that a kernel cannot read

    def _autocast(self, x: Tensor, rest: tuple[Any, ...]) -> tuple[Any, ...]:
        device = x.device.type
        applies = device in self._float32_on and torch.is_autocast_enabled(device)
        if applies and rest[-1] is None and x.is_floating_point() and x.dtype != torch.float64:
            return (*rest[:-1], torch.float32)
        return rest

    def _dispatch(self, x: Tensor, rest: tuple[Any, ...]) -> Any:
        if not isinstance(x, Tensor):
            raise Unsupported(f"{self.name}: the input is a {type(x).__name__}; give a tensor")
        if not is_dense(x):
            raise Unsupported(f"{self.name}: the input is sparse or nested; give a dense tensor")
        if not torch.jit.is_tracing():
            self.job(x, rest)  # the dispatcher and the compiler would wrap a refusal in their own
        # PyTorch 2.11 does not take a symbolic int for a list of one.
        listed = [[a] if i in self._lists and isinstance(a, int) else a for i, a in enumerate(rest)]
        return self.overload(x, *listed)

    def _tensors(self, x: Tensor, rest: tuple[Any, ...]) -> list[Tensor]:
        return [x, *[rest[place] for place in self._others if rest[place] is not None]]

    def _are_ordinary(self, x: Tensor, rest: tuple[Any, ...]) -> bool:
        return all(map(_is_ordinary, self._tensors(x, rest)))

    def _recorded(self, run: Callable[..., Any], x: Tensor, rest: tuple[Any, ...]) -> Any:
        """`run(x, rest)`, where an argument needs a gradient."""
        if self._record:
            if is_transforming():
                raise TbeError(self._refusal("the gradients of torch.func"))
            return self._record(run, x, *rest)
        if self._others:
            raise TbeError(self._refusal("a gradient of its own"))
        return run(x.detach(), rest)  # the result is an index or a truth value

    def _run(self, x: Tensor, rest: tuple[Any, ...], is_dispatched: bool = False) -> Any:
        try:
            options, others = _split(rest, self._others) if self._others else (rest, ())
            strides, invariant = x.is_contiguous() or x.stride(), current_config().batch_invariant
            key = x.shape, strides, x.dtype, x.get_device(), options, invariant
            prepared = self._prepared.get(key)
        except (TypeError, AttributeError, RuntimeError):  # these arguments make no key
            if list in map(type, rest):
                rest = tuple([tuple(each) if type(each) is list else each for each in rest])
                return self._run(x, rest, is_dispatched)
            prepared = None
        if prepared is None:
            if not (is_dispatched or self._are_ordinary(x, rest)):
                raise Unsupported(f"{self.name}: an input is not an ordinary tensor")
            prepared = self._prepare(x, rest)
            self._prepared.remember(key, prepared)
        try:
            return prepared(x, *others) if others else prepared(x)
        except TbeError as error:
            if isinstance(error.__cause__, torch.OutOfMemoryError):  # which programs recover from
                raise error.__cause__ from None
            raise

    def _prepare(self, x: Tensor, rest: tuple[Any, ...]) -> Callable[..., Any]:
        call = prepare(self.job(x, rest), self._tensors(x, rest))
        return (lambda x: call(x)[::-1]) if self._reverses_results else call

    def job(self, x: Tensor, rest: tuple[Any, ...]) -> Job:
        try:
            return self._describe(x, *rest)
        except TbeError as error:
            reason = error
        raise Unsupported(f"{self.name}: {reason}")  # torch.compile 2.11 cannot trace `from None`

    def completed(self, rest: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher leaves out the last arguments where they equal their defaults."""
        return rest + self._defaults[len(rest) :]

    def _kernel(self, x: Tensor, *rest: Any) -> Any:
        return self._run(x, self.completed(rest), is_dispatched=True)

    def _fake(self, x: Tensor, *rest: Any) -> Any:
        job = self.job(x, self.completed(rest))
        results = [x.new_empty(shape, dtype=dtype) for shape, dtype in results_of(job)]
        if self._reverses_results:
            results.reverse()
        return tuple(results) if len(results) > 1 else results[0]

    def _autograd_kernel(self, keys: Any, x: Tensor, *rest: Any) -> Any:
        def run(x: Tensor, rest: tuple[Any, ...]) -> Any:
            with _C._AutoDispatchBelowAutograd():
                return self.overload.redispatch(keys & _C._after_autograd_keyset, x, *rest)

        if (self._record or self._others) and in_forward_mode() and _any_tangent(x, *rest):
            raise TbeError(self._refusal("forward-mode derivatives"))
        rest = self.completed(rest)
        records = _is_grad_enabled() and _any_requires_grad(x, *rest)
        return self._recorded(run, x, rest) if records else run(x, rest)

    def _autocast_kernel(self, device_key: str) -> Callable[..., Any]:
        own_key = _C.DispatchKeySet(getattr(_C.DispatchKey, f"Autocast{device_key}"))

        def kernel(x: Tensor, *rest: Any) -> Any:
            rest = self._autocast(x, self.completed(rest))
            with _C._ExcludeDispatchKeyGuard(own_key):
                return self.overload(x, *rest)

        return kernel

    def _refusal(self, what: str) -> str:
        return (
            f"{self.name} does not support {what}; "
            "call PyTorch's function, which tbekit.torch.enabled() leaves to PyTorch there"
        )


def _split(rest: tuple[Any, ...], places: list[int]) -> tuple[Any, Any]:
    """The arguments with what decides a call in place of each tensor, and then those tensors."""
    options, tensors = list(rest), []
    for place in places:
        if (tensor := rest[place]) is not None:
            options[place] = type(tensor), tensor.shape, tensor.dtype
            tensors.append(tensor)
    return tuple(options), tensors


def _any_tangent(*arguments: Any) -> bool:
    return any(has_tangent(argument) for argument in arguments if isinstance(argument, Tensor))


def _recorder(name: str, gradient: Gradient, is_tensor: list[bool]) -> Any:
    """`apply` of an autograd Function, whose first argument computes the result."""
    options = [place for place, found in enumerate(is_tensor) if not found]

    def forward(ctx: Any, run: Callable[..., Any], *arguments: Any) -> Any:
        x = arguments[0]
        result = run(x, arguments[1:])
        ctx.save_for_backward(*gradient.saved(arguments, result))
        ctx.shape, ctx.dtype, ctx.options = x.shape, x.dtype, [arguments[i] for i in options]
        ctx.batch_invariant = current_config().batch_invariant
        ctx.set_materialize_grads(False)
        return result

    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * (1 + len(is_tensor))
        # A backward pass may run after the forward pass's block, or in another thread.
        with build_config(batch_invariant=True) if ctx.batch_invariant else nullcontext():
            found = gradient.backward(ctx, grad, *ctx.saved_tensors, *ctx.options)
        grads = iter(found if isinstance(found, tuple) else [found])
        return None, *[next(grads) if tensor else None for tensor in is_tensor]

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function = type(f"Tbekit{name.title().replace('_', '')}", (torch.autograd.Function,), methods)
    # Function's own `apply` adds only what torch.func needs, and takes as long as a small call.
    return _C._FunctionBase.__dict__["apply"].__get__(None, function)
