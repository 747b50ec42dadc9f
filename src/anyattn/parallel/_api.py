"""The public functions of context parallelism: `attention` and `explain`."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._features.sequences import Sequences
from .._features.tracing import is_transforming, outside_the_graph, untraced_on_old_torch
from .._features.visibility import Mask
from .._normalise import flag
from .._score.functions import Score
from . import _all_to_all, _blockwise
from ._link import Link
from ._request import Request, agreed, request
from ._routes import AllGather, Ring
from ._tokens import Pick, Tokens


@untraced_on_old_torch
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None,
    layout: str = "contiguous",
    strategy: str | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    seqs: Sequences | None = None,
    mask: Mask | Tensor | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi: Tensor | None = None,
    score: Score | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    kv_scale: tuple[float | Tensor, float | Tensor] | None = None,
    quantize: bool = False,
    deterministic: bool | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """`anyattn.attention` over the tokens of all ranks. Each passes its own tokens and gets their rows of the result.

    Every rank of the group must make the same call, and run its backward. The options describe the whole input.
    The gradients of `sinks`, `bias` and what `score` reads are this rank's share, to be summed over the group.

    Args:
        group: the ranks that share the tokens, or None for all.
        layout: "contiguous": rank r holds the r-th part of the row. "zigzag": each sequence is cut into `2 * ranks`
            chunks, and rank r holds chunk r and then chunk `2 * ranks - 1 - r`, which evens out causal work.
        strategy: "ring", "all_to_all" or "all_gather". By default it is chosen from the shapes; `explain` says why.
            `bias`, `alibi`, `score` and masks other than bands need "all_to_all".
        seqs: packed or padded sequences. Padding that describes one row holds for every row of the batch.
        kv_scale: must be None, and k and v must not be float8.
        quantize: a permission that is not used: the call runs in full precision.
    """
    return_lse = flag("return_lse", return_lse)
    options: dict[str, Any] = {"causal": causal, "window": window, "mask": mask, "bias": bias, "scale": scale}
    options.update(softcap=softcap, alibi=alibi, sinks=sinks, dropout=dropout, deterministic=deterministic)
    options.update(score=score, kv_scale=kv_scale, quantize=quantize, layout=layout, strategy=strategy, backend=backend)
    return outside_the_graph(_attention)(q, k, v, group, seqs, return_lse, **options)


def explain(q: Tensor, k: Tensor, v: Tensor, *, group: dist.ProcessGroup | None, **options: Any) -> str:
    """The strategy that `attention` would use with these arguments, and why. It sends nothing."""
    inspect.signature(attention).bind(q, k, v, group=group, **options)  # a keyword that it lacks raises
    options.pop("return_lse", None)
    made = request(Link(group), q, k, v, **options)
    return f"{made.strategy}: {made.reason}"


def run_blockwise(link: Link, made: Request) -> tuple[Tensor, Tensor]:
    call, tokens = made.call, made.q_tokens
    route = (Ring if made.strategy == "ring" else AllGather)(link, tokens, made.kv_tokens, call.band)
    in_use = None
    if call.sinks is not None:
        in_use = Pick(run.stored for part in tokens.runs(link.rank) for run in part)
    if tokens.offsets is not None or len(tokens.sequences) <= 1:
        return _blockwise.attend(call, route, in_use)
    # Rows with different padding become packed sequences.
    q, k, v = (tensor.flatten(0, 1).unsqueeze(0) for tensor in (call.q, call.k, call.v))
    out, lse = _blockwise.attend(call._replace(q=q, k=k, v=v), route, in_use)
    rows = call.q.shape[:2]
    return out.squeeze(0).unflatten(0, rows), lse.squeeze(0).unflatten(1, rows).transpose(0, 1).contiguous()


def returned(out: Tensor, lse: Tensor | None, tokens: Tokens, return_lse: bool) -> Any:
    """Drops the batch dim of packed results, and the LSE unless it was asked for."""
    if tokens.offsets is not None:
        out, lse = out.squeeze(0), None if lse is None else lse.squeeze(0)
    return (out, lse) if return_lse else out


def _attention(q: Tensor, k: Tensor, v: Tensor, group: Any, seqs: Any, return_lse: bool, **options: Any) -> Any:
    if is_transforming() or any(isinstance(x, Tensor) and unpack_dual(x).tangent is not None for x in (q, k, v)):
        raise NotImplementedError(
            "parallel.attention takes neither torch.func nor forward mode; `attention` takes both"
        )
    link = Link(group)
    made = agreed(link, functools.partial(request, link, q, k, v, seqs=seqs, **options), return_lse, q)
    made = made.seeded(link.rank)
    if made.strategy == "all_to_all":
        seqs = None if seqs is None else _for_each_row(seqs, len(made.call.q))
        out, lse = _all_to_all.attend(made.call, link, made.q_tokens, made.kv_tokens, seqs, made.whole_row, return_lse)
    else:
        out, lse = run_blockwise(link, made)
    return returned(out, lse, made.q_tokens, return_lse)


def _for_each_row(seqs: Sequences, batch: int) -> Sequences:
    if seqs._q.packed or seqs._count() in (None, batch):
        return seqs
    q_starts, q_used, kv_starts, kv_used = (
        None if x is None else x.expand(batch)
        for side in seqs._sides(torch.device("cpu"))
        for x in (side.starts, side.used)
    )
    return Sequences.from_padding(q_starts=q_starts, q_used=q_used, kv_starts=kv_starts, kv_used=kv_used)
