"""Keeps PyTorch's fused inference paths open under a function mode.

nn.TransformerEncoder, its layer and nn.MultiheadAttention leave those paths, which are quicker and
zero the padded positions, if `torch.overrides.has_torch_function` is true. Any mode makes it so.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily

_NAME = "has_torch_function"
_ASKERS = (torch.nn.TransformerEncoder.__module__, torch.nn.MultiheadAttention.__module__)


class _Overrides(ModuleType):
    """All other code must get PyTorch's own function: its compilers know it by identity."""

    hidden: type

    @property
    def has_torch_function(self) -> Any:
        theirs = vars(self)[_NAME]
        is_asker = sys._getframe(1).f_globals.get("__name__") in _ASKERS
        return partial(_without_mode, theirs) if is_asker else theirs

    @has_torch_function.setter
    def has_torch_function(self, value: Any) -> None:
        vars(self)[_NAME] = value


def _without_mode(has_torch_function: Callable[[Any], bool], arguments: Any) -> bool:
    if not isinstance(_get_current_function_mode(), _Overrides.hidden):
        return has_torch_function(arguments)
    with _pop_mode_temporarily():
        return _without_mode(has_torch_function, arguments)


def hide_from_fused_paths(mode: type) -> None:
    """From now on those modules choose their path as if no `mode` were active."""
    _Overrides.hidden = mode
    torch.overrides.__class__ = _Overrides
