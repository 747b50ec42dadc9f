"""Sequences that are marked token by token: by a padding mask, by positions that start anew, or by both.

The fastest kernels take starts and lengths. Those cannot describe a hole in a sequence, and they need the number of
documents on the host. Mask terms describe anything, on slower kernels. Where the host can read the marks it chooses
between the two. Where it cannot, the device does, row by row: the call runs as two parts, and the one with mask terms
gets only the rows that the other cannot take, usually none.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._call import MAX_TOKENS, NO_BAND, UNLIMITED, Band, Call, Side, Term, changed
from .._score.programs import substituted, variable
from .._score.values import read
from .intervals import QueryPlaces, seen_columns
from .lengths import count_up_to
from .snapshots import is_capturing, moved
from .tracing import is_exporting_onnx, is_plainly_eager

# Kernels set scratch memory aside for each sequence, so an unknown number of documents gets only so much room.
_TOKENS_A_DOCUMENT, _SPARE_DOCUMENTS = 64, 16


class Frame(NamedTuple):
    """What the parts depend on, beside the marks."""

    batch: int
    rows: int
    columns: int
    band: Band
    bare: bool  # the call has no bias, ALiBi, score or mask term, all of which rely on where tokens are stored
    device: torch.device


class Part(NamedTuple):
    """Some rows of a call. With packed sides, the rows of the batch are joined into one."""

    band: Band
    q: Side = Side()
    kv: Side = Side()
    terms: tuple[Term, ...] = ()
    documents: QueryPlaces | None = None


class Marks:
    """The user's tensors. `keep` hides keys, and unless `keys_only` makes padding of their queries too."""

    def __init__(self, keep: Tensor | None, positions: Tensor | None, keys_only: bool) -> None:
        self.keep, self.positions, self.keys_only = keep, positions, keys_only

    def with_batch(self, *operands: Tensor) -> tuple[Tensor, ...]:
        """One row of documents may come as `[tokens, heads, dim]`."""
        flat = self.positions is not None and all([isinstance(x, Tensor) and x.dim() == 3 for x in operands])
        return tuple([x.unsqueeze(0) for x in operands]) if flat else operands

    def calls(self, call: Call) -> list[Call]:
        """In place of one that was made without `seqs`. Each gives padding where another gives a result."""
        bare = len(call.terms) == 0 and call.bias is None and call.alibi is None and call.score is None
        bare = bare and call.k_scale is None and call.v_scale is None
        frame = Frame(call.q.shape[0], call.q.shape[1], call.k.shape[1], call.band, bare, call.q.device)
        return [_applied(part, call) for part in self.parts(frame)]

    def attend(self, call: Call, run: Callable[[Call, bool], Any], return_lse: bool) -> tuple[Tensor, Tensor | None]:
        total, total_lse = None, None
        for part in self.calls(call):
            out, lse = run(part, return_lse)
            if part.q_packed and call.q.shape[0] != 1:
                batch, rows, heads, _ = call.q.shape
                out = out.view(batch, rows, heads, out.shape[3])
                lse = None if lse is None else lse.view(heads, batch, rows).transpose(0, 1).contiguous()
            total = out if total is None else total + out
            total_lse = lse if total_lse is None else torch.maximum(total_lse, lse)
        return total, total_lse  # type: ignore[return-value]

    def parts(self, frame: Frame, may_wait: bool = False) -> list[Part]:
        """With `may_wait`, the host reads marks that are on a GPU."""
        self._check(frame)
        if frame.batch == 0 or frame.rows == 0 or frame.columns == 0:
            return [Part(frame.band)]
        given = [x for x in (self.keep, self.positions) if x is not None]
        known = is_plainly_eager() and not is_capturing(frame.device)
        known = known and all([type(x) is Tensor and (x.is_cpu or (may_wait and not x.is_meta)) for x in given])
        keep, numbers, count = self._read(frame, given[0].device if known else frame.device, known)
        if keep is None and numbers is None:
            return [Part(frame.band)]
        general = None
        if keep is not None and not self.keys_only:
            exact, general, fits = _of_tokens(keep, frame)
        elif not _may_use_lengths(frame, known):
            return [_as_terms(keep, numbers, frame, known)]
        elif numbers is not None:
            exact, fits = _of_documents(keep, numbers, count, frame, known)
        else:
            exact, fits = _of_keys(keep, frame)  # type: ignore[arg-type]
        if known and fits.all():
            return [_placed(exact, frame.device)]
        general = _as_terms(keep, numbers, frame, known) if general is None else _placed(general, frame.device)
        if known or not _may_use_lengths(frame, known):
            return [general]
        chosen = fits if numbers is None else fits[_rows_of(exact.q.starts, frame)]
        return [_only(exact, chosen, frame), _only(general, ~fits, frame)]

    def _read(self, frame: Frame, device: torch.device, known: bool) -> tuple[Tensor | None, Tensor | None, int]:
        """The kept keys, each token's document counted from 1 through the joined rows, and how many get room.

        The host drops either tensor if it is `known` to say nothing.
        """
        keep = None if self.keep is None else moved("seqs", self.keep, device).bool().expand(frame.batch, -1)
        if keep is not None and known and keep.all():
            keep = None
        if self.positions is None:
            return keep, None, frame.batch
        positions = moved("seqs", self.positions, device).long().expand(frame.batch, -1)
        starts = (positions != positions.roll(1, 1) + 1) | (torch.arange(frame.rows, device=device) == 0)
        numbers = starts.flatten().long().cumsum(0)
        if not known:
            return keep, numbers, frame.batch + frame.batch * frame.rows // _TOKENS_A_DOCUMENT + _SPARE_DOCUMENTS
        count = int(numbers[-1])
        return keep, None if count == frame.batch else numbers, count

    def _check(self, frame: Frame) -> None:
        for name, tensor in (("keep", self.keep), ("positions", self.positions)):
            if tensor is not None and (tensor.shape[-1] != frame.columns or not _fits_batch(tensor, frame.batch)):
                raise ValueError(
                    f"seqs: {name} has shape {tuple(tensor.shape)}; it needs one entry a key, "
                    f"{(frame.batch, frame.columns)}, or one row for all"
                )
        if self.positions is not None and frame.rows != frame.columns:
            raise ValueError(f"seqs from positions needs as many queries as keys, not {frame.rows} and {frame.columns}")
        if not self.keys_only and frame.rows > frame.columns:
            raise ValueError(
                f"seqs: keep marks {frame.columns} tokens a row, but q has {frame.rows}; "
                "for cross attention, pass keys_only=True"
            )


class Settled(Marks):
    """Marks as they were at one time, worked out once for all the layers of a model. It may wait for the GPU."""

    def __init__(self, marks: Marks, frame: Frame) -> None:
        super().__init__(None, marks.positions, marks.keys_only)
        self._parts = marks.parts(frame, may_wait=True)

    def calls(self, call: Call) -> list[Call]:
        return [_applied(part, call) for part in self._parts]

    def is_trivial(self) -> bool:
        """Each row is one whole sequence."""
        part = self._parts[0]
        return len(part.terms) == 0 and part.documents is None and part.kv.starts is None


def _fits_batch(tensor: Tensor, batch: int) -> bool:
    return tensor.dim() == 1 or tensor.shape[0] == batch or tensor.shape[0] == 1


def _may_use_lengths(frame: Frame, known: bool) -> bool:
    """A second part would cost a decoding step more than mask terms do."""
    top_left = frame.band.top_low != -UNLIMITED or frame.band.top_high != UNLIMITED
    if not frame.bare or (top_left and frame.rows != frame.columns):
        return False
    return known or not (is_exporting_onnx() or frame.rows == 1)


def _runs(keep: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each slot of the joined rows: its first kept token, the end of its last, and whether no hole lies between."""
    before = pad(keep.flatten().long().cumsum(0), (1, 0))
    counts = before[offsets]
    first = torch.minimum(count_up_to(before, counts[:-1]) - 1, offsets[1:])
    end = torch.maximum(count_up_to(before, counts[1:] - 1), first)
    return first, end, end - first == counts[1:] - counts[:-1]


def _row_runs(keep: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As `_runs`, for each row and counted inside it. Each step of decoding asks, so it takes few kernels."""
    steps = torch.arange(keep.shape[1] + 1, dtype=torch.int32, device=keep.device)
    first = torch.where(keep, steps[:-1], steps[-1]).amin(1)
    end = torch.where(keep, steps[1:], first[:, None]).amax(1)
    return first, end, end - first == keep.sum(1)


def _of_tokens(keep: Tensor, frame: Frame) -> tuple[Part, Part, Tensor]:
    """The part for rows without a hole, that for any row, and which rows have none."""
    (first, end, whole), cached = _row_runs(keep), frame.columns - frame.rows
    q_first, q_end = (first - cached).clamp(min=0), (end - cached).clamp(min=0)
    q, kv = Side(MAX_TOKENS, False, q_first, q_end - q_first), Side(MAX_TOKENS, False, first, end - first)
    terms = _hiding(keep[:, None, None, :], frame), _hiding(keep[:, None, cached:, None], frame)
    return Part(frame.band, q, kv), Part(frame.band, q, kv, terms), whole


def _of_keys(keep: Tensor, frame: Frame) -> tuple[Part, Tensor]:
    """The starts and lengths of one sequence a row, and the rows for which they are exact."""
    first, end, whole = _row_runs(keep)
    band, q_first, exact = _along_band(first, end, whole, 0, frame.columns, frame)
    return Part(band, Side(MAX_TOKENS, False, q_first), Side(MAX_TOKENS, False, first, end - first)), exact


def _of_documents(keep: Tensor | None, numbers: Tensor, count: int, frame: Frame, known: bool) -> tuple[Part, Tensor]:
    """The starts and lengths of `count` sequences, and the rows for which they are exact."""
    steps = torch.arange(count + 1, device=numbers.device)
    offsets = count_up_to(numbers, steps)
    longest = int((offsets[1:] - offsets[:-1]).max()) if known else frame.columns
    counted = numbers.view(frame.batch, -1)[:, -1] <= count
    if keep is None:
        side = Side(longest, True, offsets)
        return Part(frame.band, side, side), counted
    first, end, whole = _runs(keep, offsets)
    band, q_first, exact = _along_band(first, end, whole, offsets[:-1], offsets[1:], frame)
    q_first = offsets[:-1] if q_first is None else q_first
    q = Side(longest, True, torch.cat((q_first, offsets[-1:])), offsets[1:] - q_first)
    kv = Side(longest, True, torch.cat((first, offsets[-1:])), end - first)
    inexact = steps.new_zeros(frame.batch).scatter_add(0, _rows_of(offsets, frame), (~exact).long())
    return Part(band, q, kv), counted & (inexact == 0)


def _along_band(
    first: Tensor, end: Tensor, whole: Tensor, slot_start: Tensor | int, slot_end: Tensor | int, frame: Frame
) -> tuple[Band, Tensor | None, Tensor]:
    """For sequences cut to their runs of keys: the band, where the queries start if later, and which are exact."""
    band = frame.band
    if band == NO_BAND:
        return band, None, whole
    if frame.rows != frame.columns:
        return band, None, whole & (end == slot_end)
    # Counted from the first kept key, the diagonal is where it was. The queries before that must see nothing.
    band = Band(max(band.top_low, band.bottom_low), min(band.top_high, band.bottom_high))
    return band, first, whole if band.top_high <= 0 else whole & ((first == slot_start) | (first == end))


def _rows_of(offsets: Tensor, frame: Frame) -> Tensor:
    """The batch row of each packed sequence that is not empty."""
    return (offsets[:-1] // frame.rows).clamp(max=frame.batch - 1)


def _as_terms(keep: Tensor | None, numbers: Tensor | None, frame: Frame, known: bool) -> Part:
    documents = None
    if numbers is not None:
        numbers = moved("seqs", numbers, frame.device).view(frame.batch, -1)
        first, end = count_up_to(numbers, numbers - 1), count_up_to(numbers, numbers)
        index = torch.arange(frame.rows, device=frame.device) - first
        row = torch.arange(frame.batch, device=frame.device)[:, None].expand(-1, frame.rows)
        documents = QueryPlaces(row, index, index, first, end - first)
    terms = () if keep is None else (_hiding(keep[:, None, None, :], frame),)
    if keep is not None and known:
        first, end, whole = _row_runs(keep)
        if whole.all():  # kernels skip by intervals sooner than by a mask tensor
            edges = [moved("seqs", x, frame.device)[:, None].repeat(1, frame.rows) for x in (first, end)]
            terms = (Term("intervals", tuple(edges)),)
    return Part(frame.band, Side(), Side(), terms, documents)


def _hiding(keep: Tensor, frame: Frame) -> Term:
    return Term("tensor", (moved("seqs", keep, frame.device),), (1, 1))


def _only(part: Part, chosen: Tensor, frame: Frame) -> Part:
    """With its other sequences empty."""
    sides = []
    for side, size in ((part.q, frame.rows), (part.kv, frame.columns)):
        used = side.used
        if used is None:
            used = (
                size
                if side.starts is None
                else side.starts[1:] - side.starts[:-1]
                if side.packed
                else size - side.starts
            )
        sides.append(Side(side.max_len, side.packed, side.starts, chosen.long() * used))
    return _placed(Part(part.band, sides[0], sides[1], part.terms, part.documents), frame.device)


def _placed(part: Part, device: torch.device) -> Part:
    def placed(side: Side) -> Side:
        starts, used = [None if x is None else moved("seqs", x.int(), device) for x in (side.starts, side.used)]
        return Side(side.max_len, side.packed, starts, used)

    q, shared = placed(part.q), part.kv.starts is part.q.starts and part.kv.used is part.q.used
    return Part(part.band, q, q if shared else placed(part.kv), part.terms, part.documents)


def _in_documents(term: Term, documents: QueryPlaces) -> Term:
    if term.kind == "selected":
        return Term(term.kind, (*term.tensors, *[x[:, None, :, None] for x in (documents.kv_start, documents.kv_len)]))
    if term.kind != "predicate":
        return term
    first = read(documents.kv_start, variable("batch"), variable("row"))
    return substituted(term, {"q_start": first, "kv_start": first})


def _applied(part: Part, call: Call) -> Call:
    """Derived lengths are in bounds whatever the marks hold, so the call stays `checked`."""
    terms, q, kv = call.terms, part.q, part.kv
    if part.documents is not None:  # the call's own intervals count from the start of each document
        others = [_in_documents(x, part.documents) for x in terms if x.kind in ("tensor", "predicate", "selected")]
        terms = (*others, Term("intervals", seen_columns(call, part.documents)))
    changes: dict[str, Any] = {
        "terms": terms + part.terms,
        "band": part.band,
        "q_starts": q.starts,
        "q_used": q.used,
        "kv_starts": kv.starts,
        "kv_used": kv.used,
    }
    if q.packed:
        changes.update({"q_packed": True, "kv_packed": True, "max_q_len": q.max_len, "max_kv_len": kv.max_len})
        if call.q.shape[0] != 1:
            changes.update({name: x.flatten(0, 1).unsqueeze(0) for name, x in zip("qkv", (call.q, call.k, call.v))})
    return changed(call, changes)
