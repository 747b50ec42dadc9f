"""Offsets and cache lengths, as other libraries pass them -> `Sequences`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._features.sequences import Sequences


def packed(q_offsets: Tensor, kv_offsets: Tensor, max_q_len: Any, max_kv_len: Any) -> Sequences:
    return Sequences.from_offsets(q_offsets, kv_offsets, max_q_len=max_q_len, max_kv_len=max_kv_len)


def in_row(seqs: Sequences) -> Sequences:
    """The same packed sequences, for q, k and v that are `[1, tokens, heads, dim]`."""
    return Sequences(seqs._q, seqs._kv, seqs._pages, in_row=True)


def cached(lengths: Tensor | None, pages: Tensor | None) -> Sequences | None:
    """For a cache that holds `lengths` keys a row."""
    return None if lengths is None and pages is None else Sequences.from_padding(kv_used=lengths, pages=pages)
