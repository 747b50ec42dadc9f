"""What programs ask before a call. anyattn plans each call itself, so a schedule is only a placeholder."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

_COLUMNS = 8  # of FlashMLA's schedule, and so of the buffers that servers copy one into


@dataclasses.dataclass
class FlashMLASchedMeta:
    have_initialized: bool = False
    config: Any = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(cache_seqlens: Tensor | None = None, *sizes: Any, **options: Any) -> tuple[Any, Any]:
    """Two tensors if it is given the lengths, as in older releases. Otherwise a `FlashMLASchedMeta` and None."""
    return (FlashMLASchedMeta(), None) if cache_seqlens is None else _placeholders("cache_seqlens", cache_seqlens)


def get_mla_decoding_metadata(seqlens_k: Tensor, *sizes: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """The two tensors of a `FlashMLASchedMeta`."""
    return _placeholders("seqlens_k", seqlens_k)


def has_legacy() -> bool:
    """Whether calls with `use_legacy=True`, such as dense decoding, can run."""
    return True


def _placeholders(name: str, lengths: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(lengths, Tensor):
        raise TypeError(f"{name} is a {type(lengths).__name__}; it must be a tensor [batch]")
    return lengths.new_zeros(1, _COLUMNS, dtype=torch.int32), lengths.new_zeros(lengths.numel() + 1, dtype=torch.int32)
