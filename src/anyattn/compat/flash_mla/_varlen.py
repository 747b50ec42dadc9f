"""FlashMLA's dense prefill over packed sequences."""

from __future__ import annotations

from torch import Tensor

from ... import attention
from .._numbers import bound, real, truth, whole
from .._offsets import packed
from ._conventions import laid_out, operand

_AXES = "tokens", "heads", "dim"


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """The output, and the LSE `[tokens, heads]` with its tokens adjacent in memory.

    Without `is_varlen` the sequences share the tokens equally, and the offsets give only their number.
    """
    operands = [operand(name, x, *_AXES) for name, x in (("q", q), ("k", k), ("v", v))]
    batch = laid_out("cu_seqlens_qo", cu_seqlens_qo, "batch + 1").shape[0] - 1
    if truth("is_varlen", is_varlen):
        hints = bound("max_seqlen_qo", max_seqlen_qo), bound("max_seqlen_kv", max_seqlen_kv)
        seqs = packed(cu_seqlens_qo, laid_out("cu_seqlens_kv", cu_seqlens_kv, batch + 1), *hints)
    elif batch < 1 or any([x.shape[0] % batch for x in operands]):
        sizes = f"{q.shape[0]} queries and {k.shape[0]} keys"
        raise ValueError(f"is_varlen is False, but {sizes} do not make {batch} sequences of equal length")
    else:
        seqs, operands = None, [x.reshape(batch, x.shape[0] // batch, *x.shape[1:]) for x in operands]
    out, lse = attention(
        *operands,
        seqs=seqs,
        causal=truth("causal", causal),
        scale=real("softmax_scale", softmax_scale),
        dropout=real("dropout_p", dropout_p),
        deterministic=truth("deterministic", deterministic) or None,
        return_lse=True,
    )
    if seqs is None:
        out, lse = out.flatten(0, 1), lse.transpose(0, 1).flatten(1)
    return out, lse.contiguous().T


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """q, k and v lie side by side in the last dim."""
    q, k, v = _parts("qkv", qkv, head_dim_qk, 2)
    options = dropout_p, softmax_scale, causal, deterministic, is_varlen
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """k and v lie side by side in the last dim."""
    k, v = _parts("kv", kv, head_dim_qk, 1)
    options = dropout_p, softmax_scale, causal, deterministic, is_varlen
    return flash_attn_varlen_func(q, k, v, cu_seqlens_qo, cu_seqlens_kv, max_seqlen_qo, max_seqlen_kv, *options)


def _parts(name: str, joined: Tensor, head_dim_qk: int, count: int) -> tuple[Tensor, ...]:
    """`count` views of that width, and then the values."""
    total, width = operand(name, joined, *_AXES).shape[2], whole("head_dim_qk", head_dim_qk)
    if width is None or not 0 < count * width < total:
        raise ValueError(f"head_dim_qk is {width}; it must be positive and leave values in {name}'s {total} columns")
    return joined.split([width] * count + [total - count * width], 2)
