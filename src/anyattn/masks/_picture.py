"""A mask as text. It is evaluated a block at a time, from the same expression that the kernels get."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Callable

import torch
from torch import Tensor

from .._call import Call, Term
from .._features import intervals, lengths, selection
from .._features.arguments import integer
from .._features.sequences import Sequences
from .._features.visibility import COMPOUND, Mask, as_mask
from .._normalise import normalise
from .._score import builtins, functions
from .._score.evaluate import evaluate
from .._score.programs import in_order

_BLOCK = 1024  # the most queries, and the most keys, that are evaluated at once
_SHADES = ".+#"
_RANK_4 = ("tensor", "selected")

Shown = Callable[[Tensor, Tensor], Tensor]  # from rows and columns to bool [rows, columns]


def picture(
    mask: Mask | Tensor | None,
    q_len: int,
    kv_len: int | None = None,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    seqs: Sequences | None = None,
    batch: int = 0,
    head: int = 0,
    cells: int = 32,
    tile: int = 128,
    device: torch.device | str | None = None,
) -> str:
    """What one head of one batch row sees, as text with queries going down, and the share of tiles that are skipped.

    It looks at every score, in linear memory. A tile counts as skipped if none of its scores is visible.

    Args:
        mask: as in `attention`, like `causal`, `window` and `seqs`.
        q_len: the queries that a batch row stores.
        kv_len: the keys that it stores, or that its pages have room for. The default is `q_len`.
        batch: the batch row to draw.
        head: the query head to draw. Unless a mask tensor has more, there is one for each head of `selected`.
        cells: the most cells on each side of the picture.
        tile: the side of a tile, up to 1024.
        device: where to evaluate. The default is where the mask's tensors are.
    """
    q_len = integer("q_len", q_len, 1)
    kv_len = q_len if kv_len is None else integer("kv_len", kv_len, 1)
    batch, head, cells = integer("batch", batch, 0), integer("head", head, 0), integer("cells", cells, 1)
    if (tile := integer("tile", tile, 1)) > _BLOCK:
        raise ValueError(f"tile is {tile}; it must be {_BLOCK} or less")
    if seqs is not None and not isinstance(seqs, Sequences):
        raise TypeError(f"seqs is a {type(seqs).__name__}; it must be an anyattn.Sequences")
    terms = [] if mask is None else list(_leaves(as_mask(mask)))
    device = _device_of(terms) if device is None else torch.device(device)
    q, k = _operands(terms, seqs, q_len, kv_len, batch, head, device)
    if seqs is None or seqs._marks is None:
        calls = [normalise(q, k, k, mask=mask, causal=causal, window=window, seqs=seqs)]
        lengths.read_call(calls[0])
    else:
        calls = seqs._marks.calls(normalise(q, k, k, mask=mask, causal=causal, window=window))
    parts = [_shown(call, batch, head, q_len, kv_len) for call in calls]
    return _drawn(parts, q_len, kv_len, cells, tile, device)


def _leaves(mask: Mask) -> Iterator[Term]:
    for term in mask._terms:
        yield from [x for part in term.function for x in _leaves(part)] if term.kind in COMPOUND else [term]


def _device_of(terms: list[Term]) -> torch.device:
    traced = [functions.predicate(x.function, builtins.Place(), False) for x in terms if x.kind == "predicate"]
    tensors = [x for term in terms for x in term.tensors] + [x.held for x in in_order(traced) if x.op == "read"]
    return next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))


def _operands(
    terms: list[Term], seqs: Sequences | None, q_len: int, kv_len: int, batch: int, head: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """A q and a k that take no memory, with the batch size and the head count that the mask and `seqs` imply."""
    batches, heads, kv_heads = list[int](), list[int](), 1
    for kind, x in [(term.kind, x) for term in terms for x in term.tensors]:
        if kind == "tensor":
            heads += x.shape[-3:-2]
        elif kind == "selected":
            kv_heads = max(kv_heads, x.shape[1])
        batches += x.shape[-4:-3] if kind in _RANK_4 else x.shape[:-1] if kind in ("spans", "intervals") else x.shape
    if seqs is not None and seqs._marks is not None:
        batches += [n for x in (seqs._marks.keep, seqs._marks.positions) if x is not None for n in x.shape[:-1]]
    count = None if seqs is None else seqs._count()
    if count is None:
        count = max([n for n in batches if n != 1], default=batch + 1)
    q_shape = [1 if seqs is not None and seqs._q.packed else count, q_len]
    k_shape = [q_shape[0], kv_len]
    head_count = max([n for n in heads if n != 1], default=head + 1 if kv_heads == 1 else kv_heads)
    for name, index, size in (("batch", batch, q_shape[0]), ("head", head, head_count)):
        if index >= size:
            raise ValueError(f"{name} is {index}; it must be below {size}")
    if seqs is not None and (pages := seqs._pages) is not None:
        if pages.numel() == 0 or kv_len % pages.shape[1] != 0:
            raise ValueError(f"kv_len is {kv_len}; it must be the page size times the {pages.shape[1]} pages of a row")
        k_shape = [max(int(pages.max()), 0) + 1, kv_len // pages.shape[1]]
    q_flat, kv_flat = (False, False) if seqs is None else seqs._flat
    zero = torch.zeros((), dtype=torch.float32, device=device)
    return zero.expand(*q_shape[q_flat:], head_count, 1), zero.expand(*k_shape[kv_flat:], kv_heads, 1)


def _shown(call: Call, batch: int, head: int, q_len: int, kv_len: int) -> Shown:
    device, queries, at = call.q.device, intervals.places(call), builtins.Place()
    others = [term for term in call.terms if term.kind != "selected"]
    root = builtins.all_of([at.key >= 0, builtins.in_band(call.band, at), builtins.visible(others, at)])
    used = lengths.in_use(call.q_side, call.sequences, call.q.shape[1], device)
    line, before = (0, batch) if call.q_packed else (batch, 0)  # marked documents may have joined the rows into one
    fixed = {name: torch.full((1, 1, 1, 1), n, device=device) for name, n in (("batch", line), ("head", head))}

    def shown(rows: Tensor, columns: Tensor) -> Tensor:
        row, column = (rows + before * q_len).view(1, 1, -1, 1), (columns + before * kv_len).view(1, 1, 1, -1)
        known = {**fixed, "row": row, "column": column}

        def given(name: str) -> Tensor:
            return known[name] if name in known else intervals.variable(name, queries, fixed["batch"], row)

        assert root is not None
        (keep,) = evaluate([root], given, torch.float32, device)
        keep = (keep & used[line, row] & (column < given("kv_start") + given("kv_len")))[0, 0]
        for term in call.selections:
            real = used[line, row.flatten()]
            stored = row.flatten()[real]
            listed = selection.listed_columns(term, queries, torch.full_like(stored, line), stored)
            own = head * listed.shape[1] // call.q.shape[2]
            keep[real] &= selection.is_listed(column[0], listed[:, own : own + 1])[:, 0]
        return keep

    return shown


def _drawn(parts: list[Shown], q_len: int, kv_len: int, cells: int, tile: int, device: torch.device) -> str:
    high, wide, step = _ceil(q_len, cells), _ceil(kv_len, cells), _BLOCK // tile * tile
    rows, columns = torch.arange(q_len, device=device), torch.arange(kv_len, device=device)
    counts, visited = rows.new_zeros(_ceil(q_len, high), _ceil(kv_len, wide)), rows.new_zeros(())
    for row in rows.split(step):
        strip = rows.new_zeros(len(row), counts.shape[1])
        for column in columns.split(step):
            keep = functools.reduce(torch.logical_or, [shown(row, column) for shown in parts])
            strip.index_add_(1, column // wide, keep.long())
            whole = torch.nn.functional.pad(keep, (0, -len(column) % tile, 0, -len(row) % tile))
            visited += whole.reshape(len(whole) // tile, tile, -1, tile).any(3).any(1).sum()
        counts.index_add_(0, row // high, strip)
    sizes = torch.outer((rows // high).bincount(), (columns // wide).bincount())
    shades = ((counts > 0).long() + (counts == sizes)).tolist()
    tiles = _ceil(q_len, tile) * _ceil(kv_len, tile)
    return "\n".join(
        [
            *[" ".join(_SHADES[shade] for shade in line) for line in shades],
            f"A cell is {high} x {wide} of {q_len} x {kv_len} scores: # all visible, + some, . none",
            f"{_percent(int(counts.sum()), q_len * kv_len)} of scores are visible",
            f"{_percent(tiles - int(visited), tiles)} of {tile} x {tile} tiles are skipped",
        ]
    )


def _ceil(size: int, unit: int) -> int:
    return -(-size // unit)


def _percent(part: int, whole: int) -> str:
    """0% and 100% are exact."""
    rounded = round(100 * part / whole)
    return "<1%" if rounded == 0 and part > 0 else ">99%" if rounded == 100 and part < whole else f"{rounded}%"
