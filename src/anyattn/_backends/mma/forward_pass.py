"""Launches forward.cu, and merge.cu if the keys are split."""

from __future__ import annotations

from collections.abc import Sequence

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
_INVARIANT_SHARES = 16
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
    shares = _shares(call, kernel, count, recorder)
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
    recorder.launch(program, count * shares.count, parameters.field(), expression.captured(lowered).field())
    if shares.count > 1:
        warps = batch * rows * heads * -(-value_dim // _MERGED_COLUMNS)
        last = structs.Merge(layout=places, shares=shares, results=described)
        recorder.launch(
            loaded(builds.merge(family, config), device.index, 0), -(-warps // _MERGING_WARPS), last.field()
        )
    return result


def _measures(call: Call, recorder: Recorder) -> Sequence[int]:
    """Where it can, one tape serves a cache as it grows."""
    plain = call.kv_side.plain and call.checked and call.pages is None and not call.terms and call.score is None
    taken = call.k is recorder.operands[1] and call.v is recorder.operands[2] if recorder.measures else False
    return recorder.variable_measures() if plain and taken else ()


def _shares(call: Call, kernel: Kernel, tiles: int, recorder: Recorder) -> structs.Shares:
    rows, value_dim, side = call.q[..., 0].numel(), call.v.shape[3], call.kv_side
    if call.batch_invariant:
        count = _INVARIANT_SHARES
    else:
        length = 1 << side.max_len.bit_length() >> 1  # the same for all the lengths that share a tape
        waves = 1 if side.plain else 2  # if lengths may differ, shorter shares balance better
        count = min(waves * grid.workers(call, kernel) // tiles, min(length, call.band.width()) // _LEAST_KEYS)
        count = max(1, min(count, scratch.cap(recorder.device) // (4 * rows * value_dim)))
    outputs = recorder.buffer((rows * count * (value_dim + 2),)) if count > 1 else None
    statistics = Address(outputs, 4 * rows * count * value_dim)
    return structs.Shares(outputs=outputs, statistics=statistics, count=count, least=_LEAST_KEYS // kernel.tiling.block)
