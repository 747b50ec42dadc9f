"""Launches forward.cu, forward_wide.cu, forward_latent.cu or forward_eight.cu."""

from __future__ import annotations

import math

from ..._call import Call, Result
from ..._device import describe
from ..._score.lowering import lower
from ..cuda import cells, expression, shares
from ..cuda.compiler import compile_together, loaded
from ..cuda.structs import Struct, divisor, layout, pages, results, scores
from ..tape import Recorder
from . import builds, rounding, structs
from .config import Config

_EDGE = 128  # keys that forward_eight.cu takes at a time in 16 bits


def run(call: Call, config: Config, recorder: Recorder) -> Result:
    q, k, v = call[:3]
    (_, _, heads, dim), (_, _, kv_heads, value_dim), device = q.shape, v.shape, q.device
    lowered = lower(call, call.terms)
    if q.requires_grad and config.backward is not None:
        compile_together(builds.of_step(call, config, lowered))
    kernel = loaded(builds.main(config, lowered.code), device.index)
    result, described = results(call, recorder)
    cluster = 2 if config.name == "forward_wide" else 1
    workers = describe(device).processors // cluster
    fold, unit = _fold(call, config), _unit(call, config)
    rounds = config.name == "forward_eight"
    box = _EDGE if rounds else config.block_kv if call.pages is None else unit
    k_box, v_box = (min(box, config.block_kv // 2), min(box, 32)) if cluster == 2 else (box, box)
    mask = cells.survey(call, lowered, builds.FAMILY, recorder)
    lists = structs.lists(recorder, mask, workers * cluster, -(-call.columns // config.block_kv))
    groups = {"heads": heads // fold, "sharers": heads // kv_heads // fold, "query_heads": 1}
    common = {
        "q": structs.source(q, config.block_q // cluster, fold if config.serves else None),
        "k": structs.source(k, k_box),
        "v": structs.source(v, v_box),
        "layout": (places := layout(call)),
        "schedule": structs.schedule(
            recorder, (1 if rounds else k.element_size()) * (dim + value_dim), lists=lists, **groups
        ),
        "results": described,
        "scores": scores(call, lowered),
    }
    captured = expression.captured(lowered).field()
    if not config.serves:
        plain: Struct = structs.Forward(**common)
        parameters = (
            structs.ForwardEight(rounded=rounding.run(call, config, recorder), plain=plain) if rounds else plain
        )
        recorder.launch(kernel, workers * cluster, parameters.field(), captured)
        return result
    height = config.block_q // fold
    split, _ = shares.split(call, _most_tiles(call, height) * heads // fold, config.block_q, workers, recorder, True)
    own = {"fold": divisor(fold), "height": height, "run": divisor(unit), "pages": pages(call), "shares": split}
    recorder.launch(kernel, workers * cluster, structs.Serving(**common, **own).field(), captured)
    parts = shares.Merge(layout=places, shares=split, results=described)
    shares.merge(call, builds.FAMILY, config.operands, parts, recorder)
    return result


def _fold(call: Call, config: Config) -> int:
    """How many query heads share a tile. A cluster must be able to halve it, and TMA needs a stride for the heads."""
    group = call.q.shape[2] // call.k.shape[2]
    if not config.serves or call.q.stride(2) == 0:
        return 1
    if config.name == "forward_wide":
        return math.gcd(group, config.block_q)
    return next(fold for fold in range(min(group, config.block_q), 0, -1) if group % fold == 0)


def _most_tiles(call: Call, height: int) -> int:
    """Of one head, with `height` tokens in each. It is tighter than `slots`, which must match the kernels' count."""
    batch, rows = call.q.shape[:2]
    return (rows + call.sequences * (height - 1)) // height if call.q_packed else batch * -(-rows // height)


def _unit(call: Call, config: Config) -> int:
    """Blocks start at multiples of so many keys, which therefore lie in one page."""
    return 1 if call.pages is None or ("GATHERS", True) in config.macros else math.gcd(call.k.shape[1], config.block_kv)
