"""xformers' operands and bias -> the arguments of `anyattn.attention`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..... import Sequences, masks
from ...._offsets import in_row
from . import attn_bias
from .attn_bias import AttentionBias

_kinds: dict[type, type[AttentionBias]] = {}


def translate(query: Tensor, key: Tensor, value: Tensor, bias: Any) -> tuple[Tensor, Tensor, Tensor, dict[str, Any]]:
    """q, k, v and the options. With paged keys, q has lost its batch dim."""
    q_shape, k_shape = tuple(query.shape), tuple(key.shape)  # a tuple slices several times faster
    rank = len(q_shape)
    if not 3 <= rank <= 5 or len(k_shape) != rank or value.dim() != rank or q_shape[2:-1] != k_shape[2:-1]:
        raise ValueError(
            f"query, key and value have shapes {_shapes(query, key, value)}; all must be [B, M, K], [B, M, H, K] or"
            " [B, M, G, H, K] with the same heads. For grouped heads, expand key and value along H"
        )
    if rank == 4:
        q, k, v = query, key, value
    elif rank == 3:
        q, k, v = query.unsqueeze(2), key.unsqueeze(2), value.unsqueeze(2)
    elif _shared(key) and _shared(value) and k_shape[3] == value.shape[3] > 0:
        q, k, v = query.flatten(2, 3), key.select(3, 0), value.select(3, 0)
    else:
        q, k, v = query.flatten(2, 3), key.flatten(2, 3), value.flatten(2, 3)
    if bias is None:
        return q, k, v, {}
    kind = _kinds.get(type(bias))
    if kind is None and (kind := _kind(type(bias))) is None:
        return q, k, v, {"bias": _tensor_bias(bias, rank)}
    options: dict[str, Any] = {}
    blocks = issubclass(kind, attn_bias._Blocks)
    # The original's objects lack the method, and torch.compile in 2.4 cannot call one through its class.
    if (band := bias._band() if type(bias) is kind else kind._band(bias)) is not None:
        square = bias.q_seqinfo is bias.k_seqinfo if blocks else q_shape[1] == k_shape[1]
        left, right, align = band
        if not (square or align == "bottom_right"):
            options["mask"] = masks.band(left, right, align=align)
        elif left is None and right == 0:
            options["causal"] = True
        else:
            options["window"] = (left, right)
    if blocks:
        return _packed(q, k, v, bias, kind, options)
    if kind is attn_bias.LowerTriangularMaskWithTensorBias:
        # Releases in which a bias is a tensor subclass call the field `_subtensor`.
        options["bias"] = _tensor_bias(bias._bias if hasattr(bias, "_bias") else bias._subtensor, rank)
    return q, k, v, options


def _shapes(*tensors: Tensor) -> str:
    return ", ".join(str(tuple(tensor.shape)) for tensor in tensors)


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


def _packed(
    q: Tensor, k: Tensor, v: Tensor, bias: Any, kind: type, options: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor, dict[str, Any]]:
    (q_batch, rows, _, _), (kv_batch, columns, _, _) = q.shape, k.shape
    if q_batch != 1 or kv_batch != 1:
        raise ValueError(f"query and key have batches of {q_batch} and {kv_batch}; a {kind.__name__} needs 1")
    queries, keys = bias.q_seqinfo, bias.k_seqinfo
    paged = issubclass(kind, attn_bias._Paged)
    if queries.seqstart_py[-1] > rows or (not paged and keys.seqstart_py[-1] > columns):
        raise ValueError(
            f"attn_bias describes {queries.seqstart_py[-1]} queries and {keys.seqstart_py[-1]} keys, but query has"
            f" {rows} and key {columns}"
        )
    # Every layer gets the same bias. The kernels read its tensors in place, so updates to them need no new Sequences.
    used, tables = getattr(keys, "seqlen", None), bias.block_tables if paged else None
    sources = (queries.seqstart, keys.seqstart, used, tables)
    known = getattr(bias, "_sequences", None)
    if known is None or not _same(known[0], sources) or known[1] != (queries.max_seqlen, keys.max_seqlen):
        seqs = _sequences(bias, kind)
        known = sources, (queries.max_seqlen, keys.max_seqlen), in_row(seqs) if seqs._pages is None else seqs
        if not issubclass(kind, attn_bias.PagedBlockDiagonalGappyKeysMask):  # its lengths are derived
            bias._sequences = known
    options["seqs"] = seqs = known[2]
    if seqs._pages is None:
        return q, k, v, options
    if paged:
        if columns % bias.page_size:
            raise ValueError(f"key has {columns} tokens; that must be a multiple of page_size, {bias.page_size}")
        k, v = (tensor[0].unflatten(0, (columns // bias.page_size, bias.page_size)) for tensor in (k, v))
    return q.squeeze(0), k, v, options


def _same(a: tuple[object, ...], b: tuple[object, ...]) -> bool:
    return a[0] is b[0] and a[1] is b[1] and a[2] is b[2] and a[3] is b[3]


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
