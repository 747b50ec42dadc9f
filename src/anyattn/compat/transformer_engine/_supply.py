"""Patches our `forward` onto TransformerEngine's own class, and so onto every subclass of it."""

from __future__ import annotations

import functools
import inspect
import sys
from types import ModuleType
from typing import Any

from .._patching import Patcher
from ._module import DotProductAttention, Unsupported

_SETTLED = 4  # query, key, value and mask come first in every release


def supply(patcher: Patcher) -> None:
    patcher.when_imported("transformer_engine.pytorch", lambda module: _take_over(patcher, module))


def _take_over(patcher: Patcher, module: ModuleType) -> None:
    theirs, ours = module.DotProductAttention.forward, DotProductAttention.forward
    names = list(inspect.signature(theirs).parameters)[1:]  # later positions differ between releases
    fp8_state = sys.modules["transformer_engine.pytorch.module.base"].FP8GlobalStateManager

    def wants_fp8() -> bool:
        recipe = fp8_state.get_fp8_recipe()
        return getattr(recipe, "fp8_dpa", False) or getattr(recipe, "fp8_mha", False)

    @functools.wraps(theirs)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if not (fp8_state.is_fp8_enabled() and wants_fp8()):
            try:
                if len(arguments) <= _SETTLED:
                    return ours(self, *arguments, **keywords)
                return ours(self, **dict(zip(names, arguments)), **keywords)
            except Unsupported:
                pass
        return theirs(self, *arguments, **keywords)

    patcher.set(module.DotProductAttention, "forward", forward)
