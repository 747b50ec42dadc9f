"""What differs between torch versions when torch.compile meets our code."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])

HAS_OPERATORS = hasattr(torch.library, "custom_op")  # torch 2.4


def _never() -> bool:
    return False


is_compiling: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", _never)


def untraced_on_old_torch(function: _Function) -> _Function:
    """Without custom operators, the call breaks the graph. Those tracers would crash inside it."""
    if HAS_OPERATORS:
        return function

    @functools.wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        if "torch._dynamo" in sys.modules:  # importing it takes a second
            return torch._dynamo.disable(function)(*arguments, **options)
        return function(*arguments, **options)

    return cast(_Function, wrapper)
