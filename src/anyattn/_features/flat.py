"""A `Call` taken apart into its tensors and the rest. Autograd saves the first; operators and tapes take both."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._problem import Band, Call, Keep, Predicate, Side

FIXED = 13  # tensors before those of the masks. The first five may get gradients.
_BIAS, _SINKS = 3, 4

Tensors = tuple[Tensor, ...]


class Form(NamedTuple):
    """A call without its tensors."""

    places: tuple[int, ...]  # in `tensors_of`, of those that it has
    numbers: tuple[Any, ...]
    predicates: tuple[Predicate, ...]
    forced: str | None  # the backend
    has_bias: bool
    has_sinks: bool
    masks: int


def flatten(call: Call, forced: str | None) -> tuple[Tensors, Form]:
    """Only the tensors that it has: q, k, v, the bias, the sinks, and so on to those of its masks."""
    tensors = tensors_of(call)
    places = tuple([n for n, tensor in enumerate(tensors) if tensor is not None])
    kinds = _BIAS in places, _SINKS in places, len(call.keeps)
    return tuple([tensors[n] for n in places]), Form(places, numbers_of(call), call.predicates, forced, *kinds)


def unflatten(tensors: Tensors, form: Form) -> Call:
    spread: list[Tensor | None] = [None] * (FIXED + form.masks)
    for place, tensor in zip(form.places, tensors):
        spread[place] = tensor
    return call_of(spread, form.numbers, form.predicates)


def tensors_of(call: Call) -> tuple[Any, ...]:
    q, k, v, q_side, kv_side, _, _, pages, intervals, keeps, _, _, bias, alibi, sinks, _, seed, _ = call
    fixed = (
        q,
        k,
        v,
        bias,
        sinks,
        alibi,
        seed,
        pages,
        intervals,
        q_side.starts,
        q_side.used,
        kv_side.starts,
        kv_side.used,
    )
    return (*fixed, *[keep.tensor for keep in keeps]) if keeps else fixed


def numbers_of(call: Call) -> tuple[tuple[int, ...], tuple[bool, ...], float, float | None, float]:
    _, _, _, q_side, kv_side, scale, band, _, _, keeps, _, softcap, _, _, _, dropout, _, deterministic = call
    sizes = [q_side.max_len, kv_side.max_len, *band]
    for keep in keeps:
        sizes += [keep.block_q, keep.block_kv]
    return tuple(sizes), (q_side.packed, kv_side.packed, deterministic), scale, softcap, dropout


def call_of(tensors: Sequence[Any], numbers: Sequence[Any], predicates: tuple[Predicate, ...] = ()) -> Call:
    q, k, v, bias, sinks, alibi, seed, pages, intervals, q_starts, q_used, kv_starts, kv_used, *masks = tensors
    sizes, (q_packed, kv_packed, deterministic), scale, softcap, dropout = numbers
    q_side, kv_side = Side(sizes[0], q_packed, q_starts, q_used), Side(sizes[1], kv_packed, kv_starts, kv_used)
    band, keeps = Band(*sizes[2:6]), tuple(map(Keep, masks, sizes[6::2], sizes[7::2])) if masks else ()
    return Call(
        q, k, v, q_side, kv_side, scale, band, pages, intervals, keeps, predicates, softcap, bias, alibi, sinks,
        dropout, seed, deterministic,
    )  # fmt: skip
