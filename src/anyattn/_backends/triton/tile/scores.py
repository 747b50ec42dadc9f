"""From products of q and k to scores, in units of `scene.unit`: scale, soft cap, bias, ALiBi and the mask."""

from __future__ import annotations

import triton
import triton.language as tl

from ..records import Scene
from .mask import Place, grid_row, grid_vectors, inside, visible
from .sequence import Sequence

INF = tl.constexpr(float("inf"))
LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def _tanh(x: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    if spec.nvidia and spec.parts == 0:
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        # The closed form cancels near zero, where the cap would multiply its error.
        x2 = x * x
        series = x + x * x2 * (-1 / 3 + x2 * (2 / 15 + x2 * (-17 / 315 + x2 * (62 / 2835 - x2 * (1382 / 155925)))))
        y = tl.where(x2 < 0.09, series, 1 - 2 / (tl.exp2(x * (2 * LOG2E)) + 1))
    return y


@triton.jit
def bias_is_regular(scene: Scene, seq: Sequence) -> tl.tensor:
    """Whole tiles read the bias in vectors. Where they cannot, every tile counts as an edge."""
    return seq.number >= 0 if scene.bias is None else (scene.bias.regular != 0) & (seq.kv.start % 8 == 0)


@triton.jit
def scores(products: tl.tensor, scene: Scene, seq: Sequence, at: Place, spec: tl.constexpr) -> tl.tuple:
    """The scores, -inf where hidden, and the soft cap's derivative."""
    x = products
    derivative = 1.0
    if scene.softcap is not None:
        ratio = _tanh(x * (scene.scale / scene.softcap), spec)
        derivative = 1 - ratio * ratio
        x = ratio * scene.softcap
    elif not spec.raw:
        x *= scene.scale
    if scene.bias is not None:
        # Outside the branch below, the load joins the loop's pipeline.
        rows = seq.q.start + tl.minimum(at.i, seq.q.length - 1)
        x += tl.load(grid_vectors(scene.bias, seq, at, rows, 8), mask=at.edge == 0, other=0).to(tl.float32)
    if scene.alibi is not None:
        slope = tl.load(scene.alibi.slopes + seq.number.to(tl.int64) * scene.alibi.stride + at.head)
        # Converting once a row and once a column is cheaper than once a score, and exact up to 2^24 tokens.
        x -= slope * tl.abs((at.i + seq.diagonal).to(tl.float32) - at.j.to(tl.float32))
    if at.edge:
        if scene.bias is not None:
            row = scene.bias.data + grid_row(scene.bias, seq, at.head, seq.q.start + at.i)
            column = (seq.kv.start + at.j).to(tl.int64) * scene.bias.column
            x += tl.load(row + column, mask=inside(seq, at), other=0).to(tl.float32)
        x = tl.where(visible(scene, seq, at, spec), x, -INF)
    return x, derivative
