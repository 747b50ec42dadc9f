"""The all-to-all strategy (Ulysses): each rank gets all the tokens of its share of the heads, so any option works."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .. import _ops
from .._call import SEQUENCE_FIELDS, Call, Term
from .._features.arguments import broadcastable, float_tensor
from .._features.sequences import Sequences
from .._features.visibility import COMPOUND, Mask, as_mask
from .._normalise import normalise
from ._link import Link
from ._order import joined, parted
from ._tokens import Tokens

_PLACED = ("q", "k", "v", "bias", "sinks", "captured", "alibi", "terms", "score", *SEQUENCE_FIELDS)


def own_options(call: Call, link: Link, mask: Any, bias: Any, alibi: Any, score: Any) -> dict[str, Any]:
    """Cuts the mask, bias, slopes, score and sinks, which are given for all heads, down to this rank's heads."""
    batch, rows, heads, _ = call.q.shape
    own = slice(link.rank * heads // link.ranks, (link.rank + 1) * heads // link.ranks)

    def by_score(name: str, tensor: Tensor, block_q: int = 1, block_kv: int = 1) -> Tensor:
        shape = (batch, heads, -(-rows * link.ranks // block_q), -(-call.k.shape[1] * link.ranks // block_kv))
        tensor = broadcastable(name, tensor, shape)
        return tensor if tensor.shape[1] == 1 else tensor[:, own]

    def own_term(term: Term) -> Term:
        if term.kind == "tensor":
            return term._replace(tensors=(by_score("mask", term.tensors[0], *term.numbers),))
        if term.kind == "predicate":
            return term._replace(function=lambda b, h, i, j: term.function(b, h + own.start, i, j))
        return term._replace(function=tuple(map(own_mask, term.function))) if term.kind in COMPOUND else term

    def own_mask(mask: Mask) -> Mask:
        return Mask(mask._band, tuple(map(own_term, mask._terms)))

    options: dict[str, Any] = {"sinks": None if call.sinks is None else call.sinks[own]}
    if mask is not None:
        options["mask"] = own_mask(as_mask(mask))
    if score is not None:
        options["score"] = (lambda s, b, h, i, j: score(s, b, h + own.start, i, j)) if callable(score) else score
    if bias is not None:
        options["bias"] = by_score("bias", float_tensor("bias", bias, call.q.device))
    if alibi is not None:
        if float_tensor("alibi", alibi, call.q.device).shape[-1:] != (heads,):
            raise ValueError(f"alibi has shape {tuple(alibi.shape)}; it must end in the number of heads, {heads}")
        options["alibi"] = alibi[..., own]
    return options


def attend(
    call: Call,
    link: Link,
    q_tokens: Tokens,
    kv_tokens: Tokens,
    seqs: Sequences | None,
    options: dict[str, Any],
    return_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    q, k, v = to_heads(call.q, call.k, call.v, link, q_tokens, kv_tokens)
    # The call has every option but those that depend on where a token or a head is stored.
    placed = normalise(q, k, v, seqs=seqs, **options)
    whole = call._replace(**{name: getattr(placed, name) for name in _PLACED})
    return to_tokens(*_ops.attend(whole, return_lse), link, q_tokens)


def to_heads(q: Tensor, k: Tensor, v: Tensor, link: Link, q_tokens: Tokens, kv_tokens: Tokens) -> list[Tensor]:
    """Exchanges this rank's tokens (4-D) for all tokens of its heads. The results are 3-D if sequences are packed."""
    if (copies := link.ranks // math.gcd(k.shape[2], link.ranks)) > 1:
        k, v = k.repeat_interleave(copies, 2), v.repeat_interleave(copies, 2)
    traded = [_Trade.apply(t, link, tokens, True) for t, tokens in ((q, q_tokens), (k, kv_tokens), (v, kv_tokens))]
    return traded if q_tokens.offsets is None else [tensor.squeeze(0) for tensor in traded]


def to_tokens(out: Tensor, lse: Tensor | None, link: Link, tokens: Tokens) -> tuple[Tensor, Tensor | None]:
    """The inverse of `to_heads`, for the output and the LSE."""
    out = _Trade.apply(out, link, tokens, False)
    return out, None if lse is None else _Trade.apply(lse.mT[..., None], link, tokens, False)[..., 0].mT.contiguous()


class _Trade(torch.autograd.Function):
    """`[batch, local, heads, dim]` to `[batch, ranks * local, heads / ranks, dim]`, or back."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, link: Link, tokens: Tokens, to_heads: bool) -> Tensor:
        ctx.back = link, tokens, not to_heads
        if to_heads:
            shares = tensor.unflatten(2, (link.ranks, tensor.shape[2] // link.ranks)).movedim(2, 0)
            return joined(link.transpose(shares), tokens)
        shares = link.transpose(parted(tensor, tokens)).movedim(0, 2)
        return shares.clone(memory_format=torch.contiguous_format).flatten(2, 3).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Trade.apply(gradient, *ctx.back), None, None, None
