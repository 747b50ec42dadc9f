"""A call in standard operators, for an ONNX graph. It holds all the scores at once, and bakes in no length."""

from __future__ import annotations

import torch
from torch import Tensor

from .._call import Spec, Tensors, join, stats_dtype
from .._features import intervals, lengths
from .._features.formula import formula
from .._score import builtins
from .._score.evaluate import evaluate, in_dtype
from .._score.programs import variable


def attend(spec: Spec, tensors: Tensors) -> tuple[Tensor, Tensor]:
    call = join(tensors, spec)
    if call.selections:
        raise NotImplementedError("masks.selected cannot be exported to ONNX; give the same keys as a bool mask")
    call = call._replace(max_q_len=0, max_kv_len=0)  # `Side` would compare these with symbolic sizes
    q, k, v, device, wide = call.q, call.k, call.v, call.q.device, stats_dtype(call.q.dtype)
    heads, count, queries = q.shape[2], call.sequences, intervals.places(call)
    batch, head, row = (torch.arange(size, device=device) for size in (q.shape[0], heads, q.shape[1]))
    column = torch.arange(call.columns, device=device)
    batch, head, row, column = batch.view(-1, 1, 1, 1), head.view(-1, 1, 1), row.view(-1, 1), column.view(1, 1, 1, -1)
    head, row = head[None], row[None, None]

    def by_query(tensor: Tensor) -> Tensor:
        return tensor[:, None, :, None]

    used = by_query(lengths.in_use(call.q_side, count, q.shape[1], device))
    if call.pages is not None:
        pages = call.pages.long().clamp(0, k.shape[0] - 1)
        k, v = k[pages].flatten(1, 2), v[pages].flatten(1, 2)
    if not call.kv_side.plain:  # padding may hold NaN
        v = v.masked_fill(~lengths.in_use(call.kv_side, count, call.columns, device)[..., None, None], 0)
    kv_head = head.flatten() // (heads // k.shape[2])
    q, k, v = (x.transpose(1, 2).to(wide) for x in (q, k.index_select(2, kv_head), v.index_select(2, kv_head)))
    apart = call.q_packed and not call.kv_packed  # each query has its own row of keys, so it becomes a batch row
    if apart:
        q, k, v = q.transpose(0, 2), k[queries.sequence[0]], v[queries.sequence[0]]

    def swapped(x: Tensor) -> Tensor:
        return x.transpose(0, 2) if apart else x

    known = {"batch": batch, "head": head, "row": row, "column": column}
    known["score"] = swapped(q @ k.transpose(2, 3) * call.scale)

    def given(name: str) -> Tensor:
        if name in ("bias", "captured"):
            return in_dtype(getattr(call, name), wide)
        return known[name] if name in known else intervals.variable(name, queries, batch, row)

    at = builtins.Place()
    shown = builtins.all_of([at.key >= 0, builtins.in_band(call.band, at), builtins.visible(call.terms, at)])
    assert shown is not None
    scores, keep = evaluate([builtins.score(call, variable("score"), at), shown], given, wide, device)
    keep = keep & used & (column < by_query(queries.kv_start + queries.kv_len))
    scores = swapped(scores + torch.zeros_like(known["score"]))
    gains = torch.dropout(torch.ones_like(scores), call.dropout, True) if call.dropout else None
    out, stats = formula(scores, v, call.sinks, swapped(~keep), gains)
    if apart:
        out, stats = out.transpose(0, 2), stats.transpose(1, 3)
    if not call.q_side.plain:
        stats = torch.stack((stats[0].masked_fill(~used[..., 0], 0), stats[1].masked_fill(~used[..., 0], -torch.inf)))
    return out.transpose(1, 2).to(call.q.dtype).contiguous(), stats
