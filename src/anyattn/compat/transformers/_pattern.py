"""Reads a transformers `mask_function` as structure, so that no score is ever tested against a mask we understand.

transformers composes each mask with a few factories. The patch makes those record their arguments, since torch.compile
cannot look inside a closure. Any other function is kept whole, as a predicate, which is slower and still right.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

FACTORIES = (
    "and_masks",
    "or_masks",
    "sliding_window_overlay",
    "sliding_window_bidirectional_overlay",
    "chunked_overlay",
    "blockwise_overlay",
    "packed_sequence_mask_function",
    "remap_positions_for_packed_sequence",
)


class Made:
    """A mask function, with the name of its factory and the arguments that it was made from."""

    def __init__(self, function: MaskFunction, factory: str, arguments: tuple[Any, ...]) -> None:
        self.function, self.factory, self.arguments = function, factory, arguments
        self.__name__ = factory  # which vmap asks for

    def __call__(self, batch_idx: Tensor, head_idx: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return self.function(batch_idx, head_idx, q_idx, kv_idx)


class Frame(NamedTuple):
    """The tensors of one layer: stored query i has position `q_offset + i`, and stored key j `kv_offset + j`."""

    batch: int
    q_len: int
    kv_len: int
    q_offset: Any  # a static cache counts in a tensor, which stays one where the host may not read it
    kv_offset: Any
    device: torch.device


class Pattern(NamedTuple):
    """Query p sees key j when every part allows it. Both are positions in the whole text, cached or not."""

    left: int | None = None  # p - left <= j
    right: int | None = None  # j <= p + right
    chunks: tuple[tuple[int, Any], ...] = ()  # a size, and where each row starts counting
    spans: tuple[tuple[Tensor, int | None], ...] = ()  # the arguments of `masks.spans`
    documents: Tensor | None = None  # bool [batch, len]: the tokens that start one
    predicates: tuple[MaskFunction, ...] = ()


def read(function: Any, frame: Frame, may_look: bool, is_custom: bool) -> Pattern:
    """Without `may_look` no tensor's values are read. `is_custom` says that the model added functions of its own."""
    if not isinstance(function, Made) and getattr(function, "__module__", "") == "transformers.masking_utils":
        if function.__name__ == "causal_mask_function":
            return Pattern(right=0)
        if function.__name__ == "bidirectional_mask_function":
            return Pattern()
    factory, given = (function.factory, function.arguments) if isinstance(function, Made) else ("", ())
    if factory == "sliding_window_overlay":
        return Pattern(left=given[0] - 1)
    if factory == "sliding_window_bidirectional_overlay":
        return Pattern(given[0], given[0])
    if factory == "chunked_overlay":
        return Pattern(chunks=((given[0], given[1] if len(given) > 1 else 0),))
    if factory == "and_masks":
        pattern = Pattern()
        for part in given:
            pattern = _both(pattern, read(part, frame, may_look, is_custom))
        return pattern
    if factory == "remap_positions_for_packed_sequence":  # inside a document, distances are the same either way
        pattern = read(given[0], frame, may_look, is_custom)
        if not (pattern.predicates or pattern.spans):
            return pattern
    if factory == "packed_sequence_mask_function" and given[0].shape[1] == frame.q_len == frame.kv_len:
        ids = given[0]
        if _in_runs(ids, torch.ones_like(ids, dtype=torch.bool)) if may_look else not is_custom:
            return Pattern(documents=_run_starts(ids))
    is_blockwise = factory == "or_masks" and len(given) == 2 and getattr(given[1], "factory", "") == "blockwise_overlay"
    if is_blockwise and may_look:
        found = _with_spans(read(given[0], frame, may_look, is_custom), given[1].arguments[0], frame)
        if found is not None:
            return found
    return Pattern(predicates=(function,))


def _both(one: Pattern, other: Pattern) -> Pattern:
    documents = one.documents if other.documents is None else other.documents
    if one.documents is not None and other.documents is not None:
        documents = one.documents | other.documents
    left, right = _tighter(one.left, other.left), _tighter(one.right, other.right)
    chunks, spans = one.chunks + other.chunks, one.spans + other.spans
    return Pattern(left, right, chunks, spans, documents, one.predicates + other.predicates)


def _with_spans(base: Pattern, ids: Tensor, frame: Frame) -> Pattern | None:
    """`base`, or else the same id, if that is not negative. None unless `masks.spans` says just that."""
    first, kv_offset = int(frame.q_offset), int(frame.kv_offset)
    if not (ids[:, first : first + frame.q_len] >= 0).any():
        return base
    ids, horizon = ids[:, kv_offset : kv_offset + frame.kv_len], first + frame.q_len - kv_offset
    if base.right != 0 or base.chunks or base.spans or base.predicates or ids.shape[1] != frame.kv_len:
        return None
    if (ids[:, horizon:] >= 0).any() or not _in_runs(ids, ids >= 0):
        return None
    return Pattern(spans=((ids, base.left),), documents=base.documents)


def _run_starts(ids: Tensor) -> Tensor:
    return (ids != ids.roll(1, 1)) | (torch.arange(ids.shape[1], device=ids.device) == 0)


def _in_runs(ids: Tensor, counted: Tensor) -> bool:
    """Whether the counted tokens that share an id lie side by side."""
    ordered, order = ids.long().sort(-1)
    return bool((_run_starts(ids) & counted).sum() == (_run_starts(ordered) & counted.gather(1, order)).sum())


def _tighter(one: int | None, other: int | None) -> int | None:
    return other if one is None else one if other is None else min(one, other)
