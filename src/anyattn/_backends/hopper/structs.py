"""The parameters of the Hopper kernels. Each struct has the name of its counterpart in the CUDA source."""

from __future__ import annotations

from ctypes import c_float, c_int, c_int64, c_ubyte

import torch
from torch import Tensor

from ..._features.snapshots import is_capturing
from ..cuda.cells import Cells
from ..cuda.key_gradients import KeyGradients
from ..cuda.shares import Shares
from ..cuda.structs import (
    Divisor,
    Layout,
    Order,
    Pages,
    Pointer,
    Results,
    Saved,
    Scores,
    Statistics,
    Strided,
    Struct,
    fields,
)
from ..driver import MAP_BYTES, SWIZZLE_128, Address, Mapped, current_stream, lasting_zero, tensor_map
from ..tape import Recorder

_ROWS = 1 << 30
_CACHED_BYTES = 24 << 20  # of the 50 MB L2 cache, whose two halves each keep a copy of what both read
_QUEUE_SLOTS = 4

_tickets: dict[tuple[int, int], Address] = {}


class Source(Struct):
    _fields_ = (
        *fields(map=c_ubyte * MAP_BYTES, data=Pointer, batch_step=c_int64, token_step=c_int64, head_step=c_int64),
        *fields(_to_64_bytes=c_ubyte * 32),
    )


class Lists(Struct):
    _fields_ = fields(cells=Cells, entries=Pointer, room=c_int, turns=c_int)


class Schedule(Struct):
    _fields_ = fields(tickets=Pointer, heads=c_int, query_heads=c_int, order=Order, lists=Lists)


class Forward(Struct):
    _fields_ = (
        *fields(q=Source, k=Source, v=Source, layout=Layout, schedule=Schedule),
        *fields(results=Results, scores=Scores),
    )


class Serving(Struct):
    _fields_ = (
        *fields(q=Source, k=Source, v=Source, layout=Layout, schedule=Schedule),
        *fields(fold=Divisor, height=c_int, run=Divisor, pages=Pages, shares=Shares, results=Results, scores=Scores),
    )


class Rounded(Struct):
    _fields_ = fields(keys=Pointer, values=Pointer, scales=Pointer, centres=Pointer, slots=c_int)


class Round(Struct):
    _fields_ = fields(k=Strided, v=Strided, layout=Layout, rounded=Rounded)


class ForwardEight(Struct):
    _fields_ = fields(rounded=Rounded, _to_64_bytes=c_ubyte * 24, plain=Forward)


class Selection(Struct):
    _fields_ = (
        *fields(q=Strided, k=Strided, v=Strided, keys=Pointer, counts=Pointer, head_step=c_int64, width=c_int),
        *fields(size=Divisor, queries=c_int, rows=c_int, heads=c_int, group=c_int, tiles=c_int),
    )


class SelectedForward(Struct):
    _fields_ = fields(selection=Selection, shares=Shares, results=Results, scores=Scores)


class SelectedBackward(Struct):
    _fields_ = (
        *fields(selection=Selection, d_out=Strided, out=Pointer, saved=Saved),
        *fields(dq=Pointer, dk=Pointer, dv=Pointer, centred=c_int64, scores=Scores),
    )


class QuerySums(Struct):
    _fields_ = fields(sums=Pointer, turns=Pointer, in_order=c_int)


class Backward(Struct):
    _fields_ = (
        *fields(q=Source, k=Source, v=Source, d_out=Source, layout=Layout, schedule=Schedule),
        *fields(statistics=Statistics, centres=Pointer, sums=QuerySums, dq=Pointer, to=KeyGradients, scores=Scores),
    )


class Finish(Struct):
    _fields_ = fields(layout=Layout, centres=Pointer, sums=QuerySums, dq=Pointer, scale=c_float)


class Slabs(Struct):
    _fields_ = (
        *fields(cells=Pointer, query_carry=Pointer, key_carry=Pointer, counters=Pointer),
        *fields(kv_heads=c_int, tiles=c_int, width=c_int, ring=c_int, banks=c_int, mask=Cells),
    )


class SlabBackward(Struct):
    _fields_ = (
        *fields(q=Source, k=Source, v=Source, d_out=Source, layout=Layout, statistics=Statistics, centres=Pointer),
        *fields(slabs=Slabs, dq=Pointer, dk=Pointer, dv=Pointer, scores=Scores),
    )


def source(tensor: Tensor, box_rows: int, fold: int | None = None) -> Source:
    """With `fold` it is for a `FoldedSlice`, and a box has as many whole tokens as fit, or a part of one."""
    batch_step, token_step, head_step = (stride * tensor.element_size() // 16 for stride in tensor.stride()[:3])
    token_step = token_step or 1  # only a single token has no stride
    axes = [(_ROWS, 16 * token_step, box_rows), (_ROWS, 16, 1), (_ROWS, 16 * _ROWS, 1)]  # size, stride and box
    if fold is not None:
        heads = fold, 16 * (head_step if fold > 1 else 1), min(fold, box_rows)
        axes[:1] = heads, (_ROWS, 16 * token_step, max(1, box_rows // fold))
    sizes, steps, box = zip(*axes)
    columns = tensor.shape[3] * tensor.element_size() // 2  # two float8 count as one element
    encoded = tensor_map(tensor.data_ptr(), 2, (columns, *sizes), steps, (64, *box), SWIZZLE_128)
    encoded = (c_ubyte * MAP_BYTES).from_buffer_copy(encoded)  # type: ignore[assignment]
    found = Source(map=encoded, data=tensor, batch_step=batch_step, token_step=token_step, head_step=head_step)
    found.variables.append((0, Mapped(tensor)))
    return found


def lists(recorder: Recorder, cells: Cells, workers: int, blocks: int, turns: bool = False) -> Lists:
    """For so many thread blocks, whose tiles stream at most `blocks` blocks."""
    entries = recorder.buffer((workers, _QUEUE_SLOTS, blocks + 1, 2), torch.int32) if cells.size else None
    return Lists(cells=cells, entries=entries, room=blocks + 1, turns=turns)


def schedule(recorder: Recorder, streamed_token_bytes: int, sharers: int, **given: object) -> Schedule:
    order = Order(sharers=sharers, cached_tokens=_CACHED_BYTES // streamed_token_bytes)
    return Schedule(tickets=_ticket_counter(recorder), order=order, **given)


def _ticket_counter(recorder: Recorder) -> Tensor | Address:
    """The counter from which blocks take their tiles (see schedule.cuh).

    Kernels reset it to zero, so each stream reuses one. A CUDA graph may replay on any stream, so it gets its own.
    """
    if is_capturing(recorder.device):
        return recorder.buffer((1,), torch.int32, zeroed=True)
    key = recorder.device.index, current_stream()
    if key not in _tickets:
        _tickets.setdefault(key, lasting_zero())
    return _tickets[key]
