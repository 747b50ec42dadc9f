"""The private forward and backward calls, which diffusers, TransformerEngine and ring attention import."""

from __future__ import annotations

from typing import Any, Callable, NoReturn

import torch
from torch import Tensor

from ..._features.sequences import Sequences
from .._offsets import packed
from ._conventions import attend, fa2_lse, refuse


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    *,
    seqs: Sequences | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _no_dropout(dropout_p)
    options = softmax_scale, causal, (window_size_left, window_size_right), softcap
    with torch.no_grad():
        out, lse = attend(q, k, v, *options, seqs=seqs, alibi=alibi_slopes, return_lse=True)
    return out, fa2_lse(lse), q.new_empty(0), q.new_zeros(2, dtype=torch.int64)


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    rng_state: Tensor | None = None,
    *,
    seqs: Sequences | None = None,
) -> Tensor:
    """Fill dq, dk and dv with these keys' share of the gradients. `out` and its LSE may cover more keys."""
    _no_dropout(dropout_p)
    if not softmax_lse.is_contiguous() and softmax_lse.mT.is_contiguous():
        softmax_lse = softmax_lse.mT  # the original reads the memory, and diffusers passes a transposed view
    q, k, v = inputs = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    options = softmax_scale, causal, (window_size_left, window_size_right), softcap
    with torch.enable_grad():
        part, lse = attend(
            q, k, v, *options, seqs=seqs, alibi=alibi_slopes, deterministic=deterministic or None, return_lse=True
        )
    with torch.no_grad():
        share = (lse - softmax_lse).exp().masked_fill(lse.isinf(), 0)
        delta, own_delta = ((dout.to(lse.dtype) * tensor).sum(-1).mT for tensor in (out, part))
        upstream = (dout * share.mT.unsqueeze(-1)).to(part.dtype), share * (own_delta - delta)
        for target, gradient in zip((dq, dk, dv), torch.autograd.grad((part, lse), inputs, upstream)):
            if target is not None:
                target.copy_(gradient)
    return delta.contiguous()


def varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *args: Any,
    block_table: None = None,
    leftpad_k: None = None,
    seqused_k: None = None,
    zero_tensors: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    refuse(block_table=block_table, leftpad_k=leftpad_k, seqused_k=seqused_k)
    return forward(q, k, v, *args, seqs=packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), **kwargs)


def varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *args: Any,
    zero_tensors: bool = False,
    **kwargs: Any,
) -> Tensor:
    seqs = packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, *args, seqs=seqs, **kwargs)


def _no_dropout(probability: float) -> None:
    if probability > 0:
        raise NotImplementedError(f"dropout_p is {probability}; only flash_attn's public calls take dropout in anyattn")


def _absent(name: str) -> Callable[..., NoReturn]:
    """Clients import these names whether or not they call them."""

    def call(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"anyattn does not stand in for {name}; use the public flash_attn calls")

    return call


FA2 = {
    prefix + name: call
    for prefix in ("_flash_attn_", "_wrapped_flash_attn_")
    for name, call in (
        ("forward", forward),
        ("backward", backward),
        ("varlen_forward", varlen_forward),
        ("varlen_backward", varlen_backward),
    )
}
FA2_EXTENSION = {
    name: _absent(f"flash_attn_2_cuda.{name}") for name in ("fwd", "bwd", "varlen_fwd", "varlen_bwd", "fwd_kvcache")
}
FA3 = {name: _absent(f"flash_attn_interface.{name}") for name in ("_flash_attn_forward", "_flash_attn_backward")}
