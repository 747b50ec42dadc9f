"""For each mask that is one interval of keys a query: `Rows` -> where that interval starts and stops."""

from __future__ import annotations

import torch
from torch import Tensor

from .._features.visibility import Rows


def prefix(rows: Rows, length: int | Tensor) -> tuple[Tensor, Tensor]:
    return torch.zeros_like(rows.local), torch.maximum(rows.position + 1, _each("prefix length", length, rows))


def chunks(rows: Rows, size: int, offset: int | Tensor) -> tuple[Tensor, Tensor]:
    start = rows.position - (rows.position + _each("chunk offset", offset, rows)) % size
    return start, start + size


def spans(rows: Rows, ids: Tensor, reach: int) -> tuple[Tensor, Tensor]:
    labels = ids.to(rows.local.device)
    labels = labels[None] if labels.dim() == 1 else labels
    if labels.shape[1] != rows.columns or labels.shape[0] not in (1, rows.local.shape[0], rows.sequences):
        raise ValueError(f"spans: ids has shape {tuple(ids.shape)}; it needs one entry a key, {rows.columns} a row")
    edge = (labels != labels.roll(1, 1)) | (labels < 0)
    runs = edge.cumsum(1)
    first, end = torch.searchsorted(runs, runs), torch.searchsorted(runs, runs, right=True)
    at = (rows.sequence % labels.shape[0], (rows.kv_start + rows.position).clamp(0, rows.columns - 1))
    stop = torch.where(rows.position < 0, 0, end[at] - rows.kv_start)
    return torch.minimum(rows.position - reach, first[at] - rows.kv_start), stop


def intervals(rows: Rows, start: Tensor, stop: Tensor) -> tuple[Tensor, Tensor]:
    batch, size = rows.local.shape
    for name, edge in (("start", start), ("stop", stop)):
        if edge.shape[-1] != size or (edge.dim() == 2 and edge.shape[0] not in (1, batch)):
            raise ValueError(f"intervals: {name} has shape {tuple(edge.shape)}; it must fit {(batch, size)}")
    return start.to(rows.local.device), stop.to(rows.local.device)


def _each(name: str, value: int | Tensor, rows: Rows) -> Tensor:
    """A number, or one a sequence, for each query."""
    if not isinstance(value, Tensor):
        return torch.full_like(rows.local, value)
    if value.shape[0] != rows.sequences:
        raise ValueError(f"the {name} has {value.shape[0]} entries; it needs one a sequence, {rows.sequences}")
    return value.to(rows.local.device)[rows.sequence]
