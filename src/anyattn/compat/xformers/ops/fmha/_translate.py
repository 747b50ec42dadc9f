"""xformers' operands and bias -> the arguments of `anyattn.attention`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..... import Sequences, attention, masks
from ...._numbers import whole
from ...._offsets import in_row
from . import attn_bias
from .attn_bias import AttentionBias

Options = dict[str, Any]

_kinds: dict[type, type[AttentionBias]] = {}


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
    """The output in the original's layout, and the LSE in anyattn's if the options ask for it."""
    q, k, v, described = translate(query, key, value, bias)
    found = attention(q, k, v, **described, **options)
    out, lse = found if isinstance(found, tuple) else (found, None)
    return out if query.dim() == 4 else out.view(*query.shape[:-1], value.shape[-1]), lse


def translate(query: Tensor, key: Tensor, value: Tensor, bias: Any) -> tuple[Tensor, Tensor, Tensor, Options]:
    """q, k and v of rank 4, and the options that mean the bias."""
    rank = query.dim()
    if not 3 <= rank <= 5 or key.dim() != rank or value.dim() != rank or query.shape[2:-1] != key.shape[2:-1]:
        raise _misshapen(query, key, value)
    q, k, v = query, key, value
    if rank == 3:
        q, k, v = q.unsqueeze(2), k.unsqueeze(2), v.unsqueeze(2)
    elif rank == 5 and _shared(k) and _shared(v) and k.shape[3] == v.shape[3] > 0:
        q, k, v = q.flatten(2, 3), k.select(3, 0), v.select(3, 0)
    elif rank == 5:
        q, k, v = q.flatten(2, 3), k.flatten(2, 3), v.flatten(2, 3)
    kind = None if bias is None else _kinds.get(type(bias)) or _kind(type(bias))
    options: Options = {}
    if kind is not None:
        options = _structure(query, key, bias, kind)
        if issubclass(kind, attn_bias._Paged):
            if k.shape[1] % bias.page_size:
                raise ValueError(f"key has {k.shape[1]} tokens; that must be a multiple of page_size, {bias.page_size}")
            k, v = (tensor[0].unflatten(0, (-1, bias.page_size)) for tensor in (k, v))
    elif bias is not None:
        options["bias"] = _tensor_bias(bias, rank)
    return q, k, v, options


def _structure(query: Tensor, key: Tensor, bias: Any, kind: Any) -> Options:
    options: Options = {}
    blocks = issubclass(kind, attn_bias._Blocks)
    # The original's objects lack the method, and torch.compile in 2.4 cannot call one through its class.
    if (band := bias._band() if type(bias) is kind else kind._band(bias)) is not None:
        options["mask"] = masks.band(whole("the window", band[0]), whole("the window", band[1]), align=band[2])
    if blocks:
        options["seqs"] = _packed(query, key, bias, kind)
    elif kind is attn_bias.LowerTriangularMaskWithTensorBias:
        # Releases in which a bias is a tensor subclass call the field `_subtensor`.
        options["bias"] = _tensor_bias(bias._bias if hasattr(bias, "_bias") else bias._subtensor, query.dim())
    return options


def _misshapen(*tensors: Tensor) -> ValueError:
    return ValueError(
        f"query, key and value have shapes {', '.join(str(tuple(tensor.shape)) for tensor in tensors)}; all must be"
        " [B, M, K], [B, M, H, K] or [B, M, G, H, K] with the same heads. For grouped heads, expand key and value"
        " along H"
    )


def _shared(tensor: Tensor) -> bool:
    """Whether the heads of a group are one head, expanded. A leaf is owed a gradient for each copy."""
    return tensor.stride(3) == 0 and not (tensor.requires_grad and tensor.is_leaf)


def _kind(cls: type) -> type[AttentionBias] | None:
    """Our class for a bias, or None for a tensor. It goes by name: an installed xformers may have made the bias."""
    for base in cls.__mro__:
        ours = getattr(attn_bias, base.__name__, None) if base.__module__.endswith("fmha.attn_bias") else None
        if ours is not None and ours is not AttentionBias:
            _kinds[cls] = ours
            return ours
        if base is Tensor:
            return None
        if "materialize" in vars(base) or "_create_block_mask" in vars(base):
            raise NotImplementedError(
                f"attn_bias is a {cls.__name__}, which defines a mask of its own; pass what its materialize returns"
            )
    raise ValueError(f"attn_bias is a {cls.__name__}; it must be None, a tensor or an AttentionBias")


def _tensor_bias(bias: Tensor, rank: int) -> Tensor:
    if bias.dim() != rank and (rank, bias.dim()) != (5, 4):
        layout = {3: "[B, Mq, Mkv]", 4: "[B, H, Mq, Mkv]", 5: "[B, G, H, Mq, Mkv]"}[rank]
        raise ValueError(f"attn_bias has shape {tuple(bias.shape)}; with this query it must be {layout}")
    return bias.unsqueeze(1) if rank == 3 else bias.flatten(1, 2) if bias.dim() == 5 else bias


def _packed(query: Tensor, key: Tensor, bias: Any, kind: type) -> Sequences:
    q_shape, k_shape = query.shape, key.shape
    q_batch, rows, kv_batch, columns = q_shape[0], q_shape[1], k_shape[0], k_shape[1]
    if q_batch != 1 or kv_batch != 1:
        raise ValueError(f"query and key have batches of {q_batch} and {kv_batch}; a {kind.__name__} needs 1")
    queries, keys = bias.q_seqinfo, bias.k_seqinfo
    paged = issubclass(kind, attn_bias._Paged)
    if queries.seqstart_py[-1] > rows or (not paged and keys.seqstart_py[-1] > columns):
        raise ValueError(
            f"attn_bias describes {queries.seqstart_py[-1]} queries and {keys.seqstart_py[-1]} keys, but query has"
            f" {rows} and key {columns}"
        )
    return in_row(_sequences(bias, kind))


def _sequences(bias: Any, kind: type) -> Sequences:
    queries, keys = bias.q_seqinfo, bias.k_seqinfo

    def packed(kv_offsets: Tensor | None = None, **keywords: Any) -> Sequences:
        return Sequences.from_offsets(queries.seqstart, kv_offsets, max_q_len=queries.max_seqlen, **keywords)

    def from_starts(used: Tensor, pages: Tensor) -> Sequences:
        padded = Sequences.from_padding(kv_starts=keys.seqstart[:-1], kv_used=used, pages=pages)
        return Sequences(packed()._q, padded._kv, padded._pages)

    if issubclass(kind, attn_bias.BlockDiagonalMask):
        return packed() if keys is queries else packed(keys.seqstart, max_kv_len=keys.max_seqlen)
    if issubclass(kind, attn_bias.BlockDiagonalPaddedKeysMask):
        return packed(keys.seqstart, kv_used=keys.seqlen, max_kv_len=keys.padding)
    if issubclass(kind, attn_bias.PagedBlockDiagonalPaddedKeysMask):
        return packed(kv_used=keys.seqlen, pages=bias.block_tables)
    if issubclass(kind, attn_bias.PagedBlockDiagonalGappyKeysMask):
        return from_starts(keys.seqlen - keys.seqstart[:-1], bias.block_tables)
    stops = [stop for _, stop in keys.intervals()]
    if max(stops) > keys.seqstart_py[-1]:
        raise ValueError(f"attn_bias reaches key {max(stops)}, past its last kv_seqstarts, {keys.seqstart_py[-1]}")
    if all(stop <= following for stop, following in zip(stops, keys.seqstart_py[1:])):
        return packed(keys.seqstart, kv_used=keys.seqlen)
    # Keys that overlap or come out of order have no slots of their own, but sequences may share all of k as one page.
    return from_starts(keys.seqlen, torch.zeros_like(keys.seqlen)[:, None])
