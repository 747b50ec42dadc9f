"""FlashAttention 4's `flash_attn.cute`. Its calls always give a pair, whose LSE is None unless it is needed.

The original has no `dropout_p`. Trainers move from FlashAttention 2 to 4 on finding it, and would lose their dropout.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import merge
from .._numbers import truth
from ._conventions import Scores, descaled, probability, refuse
from ._layout import Layout, attend_in
from ._stages import gradients

__all__ = ["flash_attn_combine", "flash_attn_func", "flash_attn_varlen_func"]

# The later arguments of the original. These tune its kernels, and change no result.
_TUNING = frozenset(
    "config tile_mn mma_pv_is_rs intra_wg_overlap _arch m_block_size n_block_size num_threads num_stages_Q"
    " num_stages_dO SdP_swapAB dKV_swapAB dQ_swapAB AtomLayoutMSdP AtomLayoutNdKV AtomLayoutMdQ V_in_regs num_splits"
    " pack_gqa scheduler_metadata disable_scheduler_metadata seqlen_k_per_split gather_bwd_recompute_p"
    " gather_bwd_token_chunk".split()
)
# These hold CuTe code, its data, or block scales.
_REFUSED = frozenset(
    "score_mod score_mod_bwd mask_mod aux_tensors aux_scalars block_sparse_tensors block_sparse_tensors_bwd"
    " gather_kv_indices scales".split()
)
_DESCALES = "q_descale", "k_descale", "v_descale"


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    *,
    return_lse: bool = False,
    dropout_p: float = 0.0,
    **later: Any,
) -> tuple[Tensor, Tensor | None]:
    """q is `[batch, q_len, heads, dim]`; k and v are `[batch, kv_len, kv_heads, dim]`."""
    kv_scale = _kv_scale(qv, gather_kv_indices=gather_kv_indices, **later)
    scores = softmax_scale, causal, window_size, softcap
    return _run(Layout(), q, k, v, qv, scores, learnable_sink, deterministic, return_lse, kv_scale, dropout_p)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    *,
    return_lse: bool = False,
    dropout_p: float = 0.0,
    **later: Any,
) -> tuple[Tensor, Tensor | None]:
    """A side that has offsets is `[tokens, heads, dim]`."""
    kv_scale = _kv_scale(qv, gather_kv_indices=gather_kv_indices, **later)
    layout = Layout(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k, None, page_table)
    scores = softmax_scale, causal, window_size, softcap
    return _run(layout, q, k, v, qv, scores, learnable_sink, deterministic, return_lse, kv_scale, dropout_p)


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
    virtual_batch_idx: Tensor | None = None,
    return_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """As FlashAttention 3's, also on packed tokens. Every row is merged, whether or not a sequence uses it."""
    total, lse = merge(out_partial, lse_partial.mT)
    return total.to(out_dtype or total.dtype) if out is None else out.copy_(total), lse.mT if return_lse else None


def _flash_attn_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    learnable_sink: Tensor | None = None,
    *,
    return_lse: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    **later: Any,
) -> tuple[Tensor, Tensor | None]:
    kv_scale = _kv_scale(qv, **later)
    layout = Layout(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k, None, page_table)
    scores = softmax_scale, causal, (window_size_left, window_size_right), softcap
    with torch.no_grad():
        found, stats = _run(layout, q, k, v, qv, scores, learnable_sink, False, return_lse or lse is not None, kv_scale)
        return found if out is None else out.copy_(found), stats if lse is None else lse.copy_(stats)


def _flash_attn_bwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    dout: Tensor,
    lse: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float = 0.0,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    deterministic: bool = False,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    dlse: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    **later: Any,
) -> tuple[Tensor, ...]:
    """dq, dk and dv, and the gradient of any sinks."""
    kv_scale = _kv_scale(None, **later)
    layout = Layout(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k)
    inputs = (q, k, v) if learnable_sink is None else (q, k, v, learnable_sink)
    scores = softmax_scale, causal, (window_size_left, window_size_right), softcap
    return gradients(layout, inputs, (dq, dk, dv), (out, lse, dout), scores, deterministic, dlse, kv_scale=kv_scale)[1:]


def _validate_head_dims(head_dim: int, head_dim_v: int, compute_capability: int, alignment: int) -> None:
    """Clients catch the original's `AssertionError`. Here any card takes any head dim."""
    if min(head_dim, head_dim_v) < 1:
        raise AssertionError(f"the head dims are {head_dim} and {head_dim_v}; both must be 1 or more")


def _kv_scale(qv: Tensor | None, **later: Any) -> Any:
    """Check the later arguments. The scales are the only ones that are served and change the result."""
    for name, value in later.items():
        if name in _REFUSED:
            refuse(**{name: value})
        elif name not in _TUNING and name not in _DESCALES:
            raise TypeError(f"FlashAttention 4 has no argument {name!r}")
    return descaled(qv, *[later.get(name) for name in _DESCALES])


def _run(
    layout: Layout,
    q: Any,
    k: Any,
    v: Tensor,
    qv: Any,
    scores: Scores,
    sinks: Any,
    deterministic: Any,
    return_lse: Any,
    kv_scale: Any,
    dropout_p: Any = 0.0,
) -> tuple[Tensor, Any]:
    if k is v and v.shape[-1] == 512:  # the original's sign of latent attention with no rotary part
        q, qv = None, q if qv is None else qv
    latent = qv is not None
    if q is None:
        q, k, qv = qv, v, None
    options: dict[str, Any] = {"sinks": sinks, "deterministic": truth("deterministic", deterministic) or None}
    options.update(dropout=probability(dropout_p), kv_scale=kv_scale)
    if not (truth("return_lse", return_lse) or q.requires_grad or k.requires_grad or v.requires_grad):
        return attend_in(layout, q, k, v, scores, qv, **options), None
    out, lse = attend_in(layout, q, k, v, scores, qv, return_lse=True, **options)
    return out, lse.mT if latent else lse
