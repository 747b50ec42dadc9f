"""A copy of a function that goes on seeing what its variables hold now, for those that cannot be traced."""

from __future__ import annotations

import contextlib
import copy
import functools
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

from .snapshots import snapshot

_LIBRARIES = ("torch", "numpy", "functools", "contextlib")  # their functions hold nothing of the user's


def frozen(function: Any, kept: tuple[Tensor, ...]) -> Any:
    """It follows closures, defaults, containers, and those globals and attributes that the code names."""
    copies: dict[int, tuple[Any, Any]] = {id(x): (x, x) for x in kept}
    names = {"_buffers"}  # of a torch.nn.Module

    def freeze(value: Any) -> Any:
        if id(value) not in copies:
            copies[id(value)] = value, value  # for a value that leads back to itself
            copies[id(value)] = value, copied(value)
        return copies[id(value)][1]

    def copied(value: Any) -> Any:
        if isinstance(value, Tensor):
            return snapshot(value.detach())
        if isinstance(value, FunctionType):
            return value if str(value.__globals__.get("__name__")).startswith(_LIBRARIES) else of_function(value)
        if isinstance(value, MethodType):
            return MethodType(freeze(value.__func__), freeze(value.__self__))
        if isinstance(value, functools.partial):
            return functools.partial(freeze(value.func), *freeze(value.args), **freeze(value.keywords))
        if type(value) in (list, tuple, set):
            return type(value)(map(freeze, value))
        if type(value) is dict:
            return {key: freeze(item) for key, item in value.items()}
        if isinstance(value, (type, ModuleType)):
            return value
        return of_object(value) if hasattr(value, "__dict__") else copy.copy(value)

    def of_function(old: FunctionType) -> FunctionType:
        names.update(own := _names(old.__code__))
        variables = {
            **old.__globals__,
            **{name: freeze(old.__globals__[name]) for name in own & old.__globals__.keys()},
        }
        cells = tuple(CellType() for _ in old.__closure__ or ())
        for cell, source in zip(cells, old.__closure__ or ()):
            with contextlib.suppress(ValueError):  # a variable that has no value yet
                cell.cell_contents = freeze(source.cell_contents)
        new = FunctionType(old.__code__, variables, old.__name__, freeze(old.__defaults__), cells)
        new.__kwdefaults__ = freeze(old.__kwdefaults__)
        return new

    def of_object(old: Any) -> Any:
        for name in ("__call__", "forward", *names):
            if isinstance(method := getattr(type(old), name, None), FunctionType):
                names.update(_names(method.__code__))
        new = copy.copy(old)
        vars(new).update({name: freeze(vars(old)[name]) for name in names & vars(old).keys()})
        return new

    return freeze(function)


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
