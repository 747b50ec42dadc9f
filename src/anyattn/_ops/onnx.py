"""A call in standard operators, for an ONNX graph. It holds all the scores at once, and bakes in no length."""

from __future__ import annotations

import torch
from torch import Tensor

from .._call import UNLIMITED, Spec, Tensors, join, stats_dtype
from .._features import intervals, lengths
from .._features.formula import formula
from .._features.predicates import answers


def attend(spec: Spec, tensors: Tensors) -> tuple[Tensor, Tensor]:
    call = join(tensors, spec)
    call = call._replace(max_q_len=0, max_kv_len=0)  # `Side` would compare these with symbolic sizes
    q, k, v, device, wide = call.q, call.k, call.v, call.q.device, stats_dtype(call.q.dtype)
    heads, count, queries = q.shape[2], call.sequences, intervals.places(call)
    batch, head, row = (torch.arange(size, device=device) for size in (q.shape[0], heads, q.shape[1]))
    column = torch.arange(call.columns, device=device)
    batch, head, row, column = batch.view(-1, 1, 1, 1), head.view(-1, 1, 1), row.view(-1, 1), column.view(1, 1, 1, -1)
    head, row = head[None], row[None, None]

    def by_query(tensor: Tensor) -> Tensor:
        return tensor[:, None, :, None]

    start, stop = map(by_query, intervals.seen_columns(call, queries))
    key = column - by_query(queries.kv_start)
    used = by_query(lengths.in_use(call.q_side, count, q.shape[1], device))
    keep = used & (start <= column) & (column < stop)
    for (low, high), origin in ((call.band[:2], queries.index), (call.band[2:], queries.position)):
        if low > -UNLIMITED or high < UNLIMITED:
            keep = keep & (low <= key - by_query(origin)) & (key - by_query(origin) <= high)
    for (tensor,), (block_q, block_kv) in ((mask.tensors, mask.numbers) for mask in call.masks):
        if (block_q, block_kv) != (1, 1):
            tensor = tensor.index_select(2, (row // block_q % tensor.shape[2]).flatten())
            tensor = tensor.index_select(3, (column // block_kv % tensor.shape[3]).flatten())
        keep = keep & tensor
    for term in call.predicates:
        keep = keep & answers(term, batch, head, row, column)
    terms = [] if call.bias is None else [call.bias.to(wide)]
    if call.alibi is not None:
        slopes = call.alibi[queries.sequence % call.alibi.shape[0]].transpose(1, 2)[..., None]
        terms.append(-slopes * (by_query(queries.position) - key).abs().to(wide))
    terms.append(~keep)

    if call.pages is not None:
        pages = call.pages.long().clamp(0, k.shape[0] - 1)
        k, v = k[pages].flatten(1, 2), v[pages].flatten(1, 2)
    if not call.kv_side.plain:  # padding may hold NaN
        v = v.masked_fill(~lengths.in_use(call.kv_side, count, call.columns, device)[..., None, None], 0)
    kv_head = head.flatten() // (heads // k.shape[2])
    q, k, v = (x.transpose(1, 2).to(wide) for x in (q, k.index_select(2, kv_head), v.index_select(2, kv_head)))
    apart = call.q_packed and not call.kv_packed  # each query has its own row of keys, so it becomes a batch row
    if apart:
        q, terms = q.transpose(0, 2), [term.transpose(0, 2) for term in terms]
        k, v = k[queries.sequence[0]], v[queries.sequence[0]]
    gains = (
        torch.dropout(torch.ones_like(q[..., :1] * k[:, :, None, :, 0]), call.dropout, True) if call.dropout else None
    )
    out, stats = formula(call, q, k, v, call.sinks, terms, gains)
    if apart:
        out, stats = out.transpose(0, 2), stats.transpose(1, 3)
    if not call.q_side.plain:
        stats = torch.stack((stats[0].masked_fill(~used[..., 0], 0), stats[1].masked_fill(~used[..., 0], -torch.inf)))
    return out.transpose(1, 2).to(call.q.dtype).contiguous(), stats
