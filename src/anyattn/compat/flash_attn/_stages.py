"""FlashAttention 2's private forward and backward calls, which diffusers, ms-swift and ring attention import."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable, NoReturn

import torch
from torch import Tensor

from .._numbers import truth
from ._conventions import Scores, fa2_lse, probability
from ._layout import Layout, attend_in


def gradients(
    layout: Layout,
    inputs: Sequence[Tensor],
    targets: Sequence[Tensor | None],
    whole: tuple[Tensor, Tensor, Tensor],
    scores: Scores,
    deterministic: Any,
    d_lse: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, ...]:
    """Each row's `dout . out`, then these keys' share of the gradients, which are also written to the `targets`.

    `inputs` are q, k, v and any sinks. `whole` is the output, the LSE and `dout`, and may cover more keys.
    """
    (out, whole_lse, dout), leaves = whole, [tensor.detach().requires_grad_() for tensor in inputs]
    options.update(zip(["sinks"], leaves[3:]), deterministic=truth("deterministic", deterministic) or None)
    with torch.enable_grad():
        part, lse = attend_in(layout, leaves[0], leaves[1], leaves[2], scores, return_lse=True, **options)
    with torch.no_grad():
        share = (lse - whole_lse).exp().masked_fill(lse.isinf(), 0)
        delta, own_delta = ((dout.to(lse.dtype) * tensor).sum(-1).mT for tensor in (out, part))
        pull = own_delta - delta if d_lse is None else own_delta - delta + d_lse
        found = list(
            torch.autograd.grad((part, lse), leaves, ((dout * share.mT[..., None]).to(part.dtype), share * pull))
        )
        found[: len(targets)] = (each if target is None else target.copy_(each) for target, each in zip(targets, found))
    return delta.contiguous(), *found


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
    window_size: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Here and below, `window_size` is the spelling of releases before 2.7."""
    scores = _scores(dropout_p, softmax_scale, causal, window_size_left, window_size_right, window_size, softcap)
    return _forward(Layout(), q, k, v, scores, alibi_slopes)


def varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    *,
    window_size: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Tokens outside every sequence get zeros, with or without `zero_tensors`."""
    layout = Layout(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, None, seqused_k, leftpad_k, block_table)
    scores = _scores(dropout_p, softmax_scale, causal, window_size_left, window_size_right, window_size, softcap)
    return _forward(layout, q, k, v, scores, alibi_slopes)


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
    window_size: tuple[int, int] | None = None,
) -> Tensor:
    """Fill dq, dk and dv with these keys' share of the gradients. `out` and its LSE may cover more keys."""
    scores = _scores(dropout_p, softmax_scale, causal, window_size_left, window_size_right, window_size, softcap)
    whole = out, _as_stored(softmax_lse), dout
    return gradients(Layout(), (q, k, v), (dq, dk, dv), whole, scores, deterministic, alibi=alibi_slopes)[0]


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
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
    *,
    window_size: tuple[int, int] | None = None,
) -> Tensor:
    layout, whole = Layout(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), (out, _as_stored(softmax_lse), dout)
    scores = _scores(dropout_p, softmax_scale, causal, window_size_left, window_size_right, window_size, softcap)
    return gradients(layout, (q, k, v), (dq, dk, dv), whole, scores, deterministic, alibi=alibi_slopes)[0]


def _forward(layout: Layout, q: Tensor, k: Tensor, v: Tensor, scores: Scores, alibi: Tensor | None) -> Any:
    with torch.no_grad():
        out, lse = attend_in(layout, q, k, v, scores, alibi=alibi, return_lse=True)
    return out, fa2_lse(lse), q.new_empty(0), q.new_zeros(2, dtype=torch.int64)


def _scores(dropout_p: Any, scale: Any, causal: Any, left: Any, right: Any, window: Any, softcap: Any) -> Scores:
    if probability(dropout_p) > 0:
        raise NotImplementedError(f"dropout_p is {dropout_p}; only flash_attn's public calls take dropout in anyattn")
    return scale, causal, (left, right) if window is None else window, softcap


def _as_stored(lse: Tensor) -> Tensor:
    """The original reads the memory, and diffusers passes a transposed view."""
    return lse.mT if not lse.is_contiguous() and lse.mT.is_contiguous() else lse


def _compiled(name: str) -> Callable[..., NoReturn]:
    """Clients import the extension to see that it loads."""

    def call(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"anyattn does not stand in for flash_attn_2_cuda.{name}; use flash_attn's own calls")

    return call


STAGES = {
    prefix + call.__name__: call
    for prefix in ("_flash_attn_", "_wrapped_flash_attn_")
    for call in (forward, backward, varlen_forward, varlen_backward)
}
EXTENSION = {name: _compiled(name) for name in ("fwd", "bwd", "varlen_fwd", "varlen_bwd", "fwd_kvcache")}
