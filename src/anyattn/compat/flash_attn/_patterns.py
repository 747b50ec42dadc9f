"""einops' `rearrange` and `repeat` on tensors, for where einops is not installed."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import torch
from torch import Tensor


def repeat(tensor: Tensor | Sequence[Tensor], pattern: str, **sizes: int) -> Tensor:
    """Such as `"b s h d -> (b s) (h g) d"`. An axis that only the right side has is a copy."""
    x = tensor if isinstance(tensor, Tensor) else torch.stack(list(tensor))
    left, _, right = pattern.partition("->")
    rest = " ".join(f"_{n}" for n in range(x.dim() - len(_groups(left, "left")) + 1))
    before, after = (
        _groups(left.replace("...", f" {rest} "), "left"),
        _groups(right.replace("...", f" {rest} "), "right"),
    )
    have, want = ([axis for group in side for axis in group] for side in (before, after))
    sizes.update({axis: int(axis.partition("#")[0]) for axis in have + want if "#" in axis})
    misfit = ValueError(f"the pattern {pattern!r} does not fit shape {tuple(x.shape)} with the sizes {sizes}")
    if len(before) != x.dim() or len(set(have)) < len(have) or len(set(want)) < len(want) or set(have) - set(want):
        raise misfit
    for group, size in zip(before, x.shape):
        unknown = [axis for axis in group if axis not in sizes]
        known = math.prod(sizes[axis] for axis in group if axis in sizes)
        if len(unknown) > 1 or (size % max(known, 1) if unknown else size != known):
            raise misfit
        sizes.update(dict.fromkeys(unknown, size // max(known, 1)))
    if set(want) - set(sizes):
        raise misfit
    x = x.reshape([sizes[axis] for axis in have]).permute([have.index(axis) for axis in want if axis in have])
    x = x[tuple(slice(None) if axis in have else None for axis in want)].expand([sizes[axis] for axis in want])
    return x.reshape([math.prod(sizes[axis] for axis in group) for group in after])


rearrange = repeat


def _groups(side: str, label: str) -> list[list[str]]:
    """The axes of each dim. A number is an axis of its own, and 1 is none."""
    numbered = re.sub(r"\b\d+\b", lambda found: f"{found[0]}#{label}{found.start()}", side)
    groups = (group.strip("()").split() for group in re.findall(r"\([^)]*\)|[^\s()]+", numbered))
    return [[axis for axis in group if not axis.startswith("1#")] for group in groups]
