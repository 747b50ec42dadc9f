"""FlexAttention's `score_mod` and `mask_mod`, which are written for one score, as anyattn's functions."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from ..._features.tracing import is_compiling, needs_gradient
from ..._score import functions
from ..._score.builtins import Place
from ..._score.programs import Untraced
from ..._score.values import BOOL, REAL, cast

Mod = Callable[..., Any]


def as_score(score_mod: Mod) -> Mod:
    def score(x: Any, batch: Any, head: Any, row: Any, column: Any) -> Any:
        if isinstance(x, Tensor):
            return _mapped("score_mod", score_mod, x.dtype, x, batch, head, row, column)
        return cast(score_mod(x, batch, head, row, column), REAL)

    return score


def as_predicate(mask_mod: Mod) -> Mod:
    def keep(batch: Any, head: Any, row: Any, column: Any) -> Any:
        if isinstance(row, Tensor):
            return _mapped("mask_mod", mask_mod, torch.bool, batch, head, row, column)
        return cast(mask_mod(batch, head, row, column), BOOL)

    return keep


def are_traceable(score_mod: Mod | None, mask_mod: Mod | None, query: Tensor) -> bool:
    if mask_mod is not None and functions.predicate(as_predicate(mask_mod), Place(query), is_compiling()).op == "call":
        return False
    if score_mod is None:
        return True
    term, _ = functions.score(as_score(score_mod), query, needs_gradient, is_compiling())
    return not isinstance(term.function, Untraced)


def _mapped(name: str, mod: Mod, dtype: torch.dtype, *arguments: Tensor) -> Tensor:
    """`mod` at each element of tensors of one rank that broadcast. It sees scalars, and no argument is expanded."""

    def checked(*scalars: Tensor) -> Tensor:
        found = mod(*scalars)
        if not isinstance(found, Tensor):
            raise TypeError(f"{name} returned a {type(found).__name__}; it must return a tensor with one element")
        if found.numel() != 1:
            raise ValueError(f"{name} returned shape {tuple(found.shape)}; it must return one element")
        return found.to(dtype)

    shape, function = torch.broadcast_shapes(*(x.shape for x in arguments)), checked
    for dim in reversed(range(len(shape))):
        if shape[dim] != 1:
            function = torch.vmap(function, tuple(None if x.shape[dim] == 1 else 0 for x in arguments))
    return function(*(x.squeeze() for x in arguments)).reshape(shape)
