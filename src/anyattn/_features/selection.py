"""What a term that lists the keys of each query means, in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from .._call import Call, Term
from .intervals import QueryPlaces, places
from .lengths import in_use

NO_KEY = 1 << 40  # it sorts after every column


def listed_columns(term: Term, queries: QueryPlaces, batch: Tensor, row: Tensor) -> Tensor:
    """The stored columns that the term lists for n queries, or `NO_KEY`, as int64 `[n, kv_heads or 1, k]`.

    `batch` and `row` are `[n]`, and name no padding. It raises for an index past the end, and so waits for a GPU.
    """
    indices, *document = [x[batch % len(x), :, row] for x in term.tensors]
    start, length = document or [x[batch, row, None, None] for x in (queries.kv_start, queries.kv_len)]
    indices = indices.long()
    if (past := indices >= length).any():
        n, head, slot = past.nonzero()[0].tolist()
        raise past_the_end(int(indices[n, head, slot]), int(batch[n]), int(row[n]), int(length[n]))
    return (indices + start).masked_fill_(indices < 0, NO_KEY)


def check(call: Call) -> None:
    """Raises for an index past the end."""
    used = in_use(call.q_side, call.sequences, call.q.shape[1], call.q.device).nonzero()
    for term in call.selections:
        listed_columns(term, places(call), *used.unbind(1))


def past_the_end(index: int, batch: int, row: int, length: int) -> ValueError:
    return ValueError(
        f"masks.selected: indices names key {index} for query {row} of batch row {batch}, whose sequence has "
        f"{length} keys. Keys are numbered within their sequence, and a negative index hides"
    )


def is_listed(columns: Tensor, listed: Tensor) -> Tensor:
    """Whether each of `columns` is in its own list. Both have rank 3, and broadcast in all dims but the last."""
    shape = torch.broadcast_shapes(columns.shape[:2], listed.shape[:2])
    columns, listed = (x.expand(*shape, -1).contiguous() for x in (columns, listed.sort().values))
    return listed.gather(2, torch.searchsorted(listed, columns).clamp_(max=listed.shape[2] - 1)) == columns
