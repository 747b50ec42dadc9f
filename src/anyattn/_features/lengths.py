"""Where each sequence starts and how long it is: as checked lists on the host, or as tensors on the device."""

from __future__ import annotations

from operator import gt, sub
from typing import NamedTuple

import torch
from torch import Tensor

from .._call import Call, Side
from .tracing import is_exporting_onnx


class Extents(NamedTuple):
    starts: list[int]
    lengths: list[int]


def read(name: str, side: Side, count: int, size: int) -> Extents:
    """Raises unless the sequences fit rows of `size` tokens. It waits for tensors that are on a GPU."""
    starts = [0] * count if side.starts is None else side.starts.tolist()
    if starts and not 0 <= min(starts) <= max(starts) <= size:
        outside = min(starts) if min(starts) < 0 else max(starts)
        raise ValueError(f"seqs reaches token {outside} of {name}, which has {size}")
    rooms = list(map(sub, starts[1:] if side.packed else [size] * count, starts))
    if rooms and min(rooms) < 0:
        n = rooms.index(min(rooms))
        raise ValueError(f"seqs: offsets of {name} must not decrease, but {starts[n + 1]} follows {starts[n]}")
    if side.used is None:
        return Extents(starts[:count], rooms)
    used = side.used.tolist()
    if used and (min(used) < 0 or any(map(gt, used, rooms))):
        n = next(n for n in range(count) if not 0 <= used[n] <= rooms[n])
        raise ValueError(f"seqs: sequence {n} uses {used[n]} tokens of {name}, but has room for {rooms[n]}")
    return Extents(starts[:count], used)


def check_pages(pages: Tensor, keys: Extents, k: Tensor) -> None:
    """Only the entries that hold a key: the others may hold anything."""
    starts, lengths = torch.tensor(keys, dtype=torch.int64, device=pages.device)[..., None]
    first = torch.arange(pages.shape[1], device=pages.device) * k.shape[1]
    used = (first < starts + lengths) & (first + k.shape[1] > starts) & (lengths > 0)
    bad = pages[used & ((pages < 0) | (pages >= k.shape[0]))]
    if bad.numel():
        raise ValueError(f"seqs: pages names page {int(bad[0])}, but k has pages 0 to {k.shape[0] - 1}")


def read_call(call: Call) -> tuple[Extents, Extents]:
    """Those of the queries and of the keys."""
    queries = read("q", call.q_side, call.sequences, call.q.shape[1])
    alike = call.kv_starts is call.q_starts and call.kv_used is call.q_used and call.columns == call.q.shape[1]
    keys = queries if alike else read("k", call.kv_side, call.sequences, call.columns)
    if call.pages is not None and not call.checked:
        check_pages(call.pages, keys, call.k)
    return queries, keys


def extents(side: Side, count: int, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The starts and lengths as int64 tensors, clamped to rows of `size` tokens."""
    starts = torch.zeros(count, dtype=torch.int64, device=device) if side.starts is None else side.starts.long()
    starts = starts.clamp(0, size)
    starts, lengths = (starts[:-1], starts[1:] - starts[:-1]) if side.packed else (starts, size - starts)
    return starts, (lengths if side.used is None else torch.minimum(lengths, side.used.long())).clamp(min=0)


def in_use(side: Side, count: int, size: int, device: torch.device) -> Tensor:
    """Which stored tokens belong to a sequence: bool `[batch, size]`."""
    (starts, lengths), stored = extents(side, count, size, device), torch.arange(size, device=device)
    if not side.packed:
        return (stored >= starts[:, None]) & (stored < (starts + lengths)[:, None])
    return (stored < (starts + lengths)[owners(starts, stored)])[None] & (stored >= starts[0])


def owners(starts: Tensor, tokens: Tensor) -> Tensor:
    """The packed sequence in whose slot each token lies."""
    return (count_up_to(starts, tokens) - 1).clamp(min=0)


def count_up_to(ordered: Tensor, values: Tensor) -> Tensor:
    """For each value, how many entries of its row of `ordered` are no larger."""
    if is_exporting_onnx():  # which has no binary search
        return (ordered.unsqueeze(-2) <= values.unsqueeze(-1)).long().sum(-1)
    return torch.searchsorted(ordered.contiguous(), values, right=True)
