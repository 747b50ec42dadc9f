"""`Mask`, the value behind `anyattn.masks`. Like `Sequences`, it keeps the user's tensors and remembers nothing."""

from __future__ import annotations

import torch
from torch import Tensor

from .._call import Band, Term
from .tracing import untraced_on_old_torch

COMPOUND = ("any", "none")  # a score is visible if any, or none, of some masks keeps it


class Mask:
    """Which keys each query sees. Make one with `anyattn.masks`, and combine masks and bool tensors with &, |, ~."""

    def __init__(self, band: Band | None = None, terms: tuple[Term, ...] = ()) -> None:
        """Private: use the functions of `anyattn.masks`. A term of a kind in `COMPOUND` has masks as its function."""
        self._band, self._terms = Band() if band is None else band, terms

    @untraced_on_old_torch
    def __and__(self, other: Mask | Tensor) -> Mask:
        other = as_mask(other)
        return Mask(self._band.intersect(other._band), self._terms + other._terms)

    @untraced_on_old_torch
    def __or__(self, other: Mask | Tensor) -> Mask:
        other = as_mask(other)
        return Mask(self._band.hull(other._band), (Term("any", (), (), (self, other)),))

    @untraced_on_old_torch
    def __invert__(self) -> Mask:
        return Mask(None, (Term("none", (), (), (self,)),))

    __rand__, __ror__ = __and__, __or__

    def __bool__(self) -> bool:
        """`first and second` would silently drop the first."""
        raise TypeError("a mask has no truth value; combine masks with &, | and ~, and test for one with `is None`")


def as_mask(mask: Mask | Tensor) -> Mask:
    return mask if isinstance(mask, Mask) else Mask(None, (dense_term(mask),))


def dense_term(mask: object) -> Term:
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask is a {type(mask).__name__}; it must be a value from anyattn.masks or a bool tensor")
    if mask.dtype is not torch.bool:
        raise TypeError(f"mask has dtype {mask.dtype}; it must be bool (True keeps). Pass additive masks as bias")
    return Term("tensor", (mask,), (1, 1))
