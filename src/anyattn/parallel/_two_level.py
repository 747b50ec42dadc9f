"""Hierarchical context parallelism ("a2a+p2p"): all-to-all in an inner group, and a ring in an outer one.

Rank `a` of the inner group and `p` of the outer one holds the tokens of rank `p * inner size + a`. Together an inner
group then holds what one rank of the outer group would, and holds it in the same layout, so the two steps nest.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from .._features.sequences import Sequences
from .._features.tracing import outside_the_graph
from .._normalise import normalise
from ._all_to_all import to_heads, to_tokens
from ._api import returned, run_blockwise
from ._link import Link
from ._request import agreed, request, tokens_of
from ._tokens import Tokens


def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """As `parallel.attention`, with `groups=(inner, outer)` for `group` and `strategy`."""
    return outside_the_graph(_attention)(q, k, v, **options)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    groups: tuple[Any, ...],
    layout: str,
    seqs: Sequences | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    inner, outer = map(Link, groups)
    packed = seqs is not None and seqs._q.packed
    q, k, v = (tensor.unsqueeze(0) if packed else tensor for tensor in (q, k, v))
    call = normalise(q, k, v, sinks=sinks)
    share, rest = divmod(q.shape[2], inner.ranks)
    if rest:
        raise ValueError(f"q has {q.shape[2]} heads; they must divide among the {inner.ranks} ranks that trade them")
    q_tokens, kv_tokens = (_inside(each, inner) for each in tokens_of(call, seqs, layout, inner.ranks * outer.ranks))
    operands = to_heads(q, k, v, inner, q_tokens, kv_tokens)
    own_sinks = None if sinks is None else sinks.narrow(0, inner.rank * share, share)
    options.update(layout=layout, strategy="ring", seqs=seqs, sinks=own_sinks)
    made = agreed(outer, functools.partial(request, outer, *operands, **options), return_lse, q)
    out, lse = run_blockwise(outer, made.seeded(outer.rank * inner.ranks + inner.rank))
    return returned(*to_tokens(out, lse if return_lse else None, inner, q_tokens), q_tokens, return_lse)


def _inside(tokens: Tokens, inner: Link) -> Tokens:
    """How the part of the row that an inner group holds is spread over its ranks."""
    parts = tokens.ranks // inner.ranks
    offsets = None if tokens.offsets is None else tuple(edge // parts for edge in tokens.offsets)
    return Tokens(tokens.layout, inner.ranks, tokens.local, (), offsets)
