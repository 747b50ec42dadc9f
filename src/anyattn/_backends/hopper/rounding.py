"""Launches round_blocks.cu, which rounds K and V for forward_eight.cu."""

from __future__ import annotations

import torch

from ..._call import Call
from ..cuda.compiler import loaded
from ..cuda.structs import layout, strided
from ..tape import Recorder
from . import builds, structs
from .config import Config

_SHARED = 1 << 10


def run(call: Call, config: Config, recorder: Recorder) -> structs.Rounded:
    batch, columns, kv_heads, dim = call.k.shape
    slots = batch * (columns // config.block_kv)
    blocks = max(1, kv_heads * slots)
    keys, values = (recorder.buffer((blocks, config.block_kv, dim), torch.uint8) for _ in range(2))
    scales, centres = recorder.buffer((blocks, 2)), recorder.buffer((call.sequences, kv_heads, dim), call.k.dtype)
    rounded = structs.Rounded(keys=keys, values=values, scales=scales, centres=centres, slots=slots)
    parameters = structs.Round(k=strided(call.k), v=strided(call.v), layout=layout(call), rounded=rounded)
    kernel = loaded(builds.rounding(config), recorder.device.index, _SHARED)
    recorder.launch(kernel, 2 * kv_heads * slots, parameters.field())
    return rounded
