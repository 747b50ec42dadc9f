"""Launches forward.cu, and merge.cu if the keys are split."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..._call import Call, Result
from ..._score.lowering import lower
from .. import scratch
from ..cuda import cells, expression
from ..cuda.compiler import compile_together, loaded
from ..cuda.structs import layout, results, scores, strided
from ..driver import Address
from ..tape import Recorder
from . import builds, grid, structs
from .config import Config, Kernel

_LEAST_KEYS = 256  # in a share
_MOST_SHARES, _INVARIANT_SHARES = 127, 16
_NOT_WORTH_A_LAUNCH = 4  # shares
_WAVES = 4  # of tasks, where their lengths may differ
_MERGED_COLUMNS, _MERGING_WARPS = 128, 4


def run(call: Call, config: Config, recorder: Recorder) -> Result:
    q, k, v = call[:3]
    (batch, rows, heads, _), (pages, page_size, kv_heads, value_dim), device = q.shape, v.shape, q.device
    lowered, family, (kernel,) = lower(call, call.terms), builds.family(config, device), config.kernels
    if q.requires_grad:
        compile_together(builds.of_step(family, call, config, lowered))
    program = loaded(builds.main(family, config, kernel, lowered.code), device.index, kernel.shared)
    result, described = results(call, recorder)
    mask = cells.survey(call, lowered, family, recorder)
    tiles, count = grid.of(call, kernel, mask, 1 if mask.heads > 1 else heads // kv_heads)
    shares, tasks = _shares(call, kernel, count, recorder)
    measures = _measures(call, recorder)
    parameters = structs.Forward(
        q=strided(q),
        k=strided(k, measures[1:4]),
        v=strided(v, measures[5:]),
        layout=(places := layout(call, *measures[:1])),
        grid=tiles,
        pages=structs.Pages(
            table=call.pages, width=call.columns // page_size, count=pages, size=structs.divisor(page_size)
        ),
        shares=shares,
        results=described,
        scores=scores(call, lowered),
    )
    recorder.launch(program, tasks, parameters.field(), expression.captured(lowered).field())
    if shares.most > 1:
        warps = batch * rows * heads * -(-value_dim // _MERGED_COLUMNS)
        last = structs.Merge(layout=places, shares=shares, results=described)
        recorder.launch(
            loaded(builds.merge(family, config), device.index, 0), -(-warps // _MERGING_WARPS), last.field()
        )
    return result


def _measures(call: Call, recorder: Recorder) -> Sequence[int]:
    """Where it can, one tape serves a cache as it grows."""
    if not recorder.measures or call.pages is not None or call.terms or call.score is not None:
        return ()
    return recorder.variable_measures() if call.k is recorder.operands[1] and call.v is recorder.operands[2] else ()


def _shares(call: Call, kernel: Kernel, tiles: int, recorder: Recorder) -> tuple[structs.Shares, int]:
    """With a bound on the number of tasks."""
    rows, part_bytes, side = call.q[..., 0].numel(), 4 * call.v.shape[3] + 8, call.kv_side
    if call.batch_invariant:
        most, wanted, room, tasks = _INVARIANT_SHARES, 0, rows * _INVARIANT_SHARES, tiles * _INVARIANT_SHARES
    else:
        length = 1 << side.max_len.bit_length()  # the same for all the lengths that share a tape
        workers, height = grid.workers(call, kernel), kernel.tiling.rows
        wanted = workers * (1 if side.plain and 8 * tiles <= workers else _WAVES)
        wanted = min(wanted, scratch.cap(recorder.device) // (height * part_bytes))
        most = min(_MOST_SHARES, min(length, call.band.width()) // _LEAST_KEYS)
        if most <= _NOT_WORTH_A_LAUNCH or (2 if side.plain else 1) * tiles > wanted:
            most = 1
        room, tasks = min(rows * most, wanted * height), min(tiles * most, tiles + wanted)
    memory = recorder.buffer((room * part_bytes + 8 * rows,), torch.uint8) if most > 1 else None
    statistics, parts = Address(memory, room * (part_bytes - 8)), Address(memory, room * part_bytes)
    limits = {"room": room, "most": most, "least": _LEAST_KEYS, "wanted": wanted}
    return structs.Shares(outputs=memory, statistics=statistics, parts=parts, **limits), tasks
