"""Launches forward.cu, and merge.cu if the keys are split."""

from __future__ import annotations

from collections.abc import Sequence

from ..._call import Call, Result
from ..._score.lowering import lower
from ..cuda import cells, expression, shares
from ..cuda.compiler import compile_together, loaded
from ..cuda.structs import layout, pages, results, scores, strided
from ..tape import Recorder
from . import builds, grid, structs
from .config import Config


def run(call: Call, config: Config, recorder: Recorder) -> Result:
    q, k, v = call[:3]
    heads, kv_heads, device = q.shape[2], k.shape[2], q.device
    lowered, family, (kernel,) = lower(call, call.terms), builds.family(config, device), config.kernels
    if q.requires_grad:
        compile_together(builds.of_step(family, call, config, lowered))
    program = loaded(builds.main(family, config, kernel, lowered.code), device.index, kernel.shared)
    result, described = results(call, recorder)
    mask = cells.survey(call, lowered, family, recorder)
    tiles, count = grid.of(call, kernel, mask, 1 if mask.heads > 1 else heads // kv_heads)
    split, tasks = shares.split(call, count, kernel.tiling.rows, grid.workers(call, kernel), recorder)
    measures = _measures(call, recorder)
    parameters = structs.Forward(
        q=strided(q),
        k=strided(k, measures[1:4]),
        v=strided(v, measures[5:]),
        layout=(places := layout(call, *measures[:1])),
        grid=tiles,
        pages=pages(call),
        shares=split,
        results=described,
        scores=scores(call, lowered),
    )
    recorder.launch(program, tasks, parameters.field(), expression.captured(lowered).field())
    shares.merge(call, family, config.operands, shares.Merge(layout=places, shares=split, results=described), recorder)
    return result


def _measures(call: Call, recorder: Recorder) -> Sequence[int]:
    """Where it can, one tape serves a cache as it grows."""
    if not recorder.measures or call.terms or call.score is not None:
        return ()
    return recorder.variable_measures() if call.k is recorder.operands[1] and call.v is recorder.operands[2] else ()
