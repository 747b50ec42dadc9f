"""From products of q and k to scores, in units of `params.unit`: scale, soft cap, bias, ALiBi and the mask."""

from __future__ import annotations

import triton
import triton.language as tl

from ..records import Grid, Parameters
from .mask import Place, read_grid, visible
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
def _hidden(spec: tl.constexpr) -> tl.tensor:
    """-inf, as inline assembly. LLVM would otherwise remove the branch around the mask, and mask whole tiles too."""
    return tl.inline_asm_elementwise("mov.f32 $0, 0fFF800000;", "=f", [], tl.float32, True, 1) if spec.nvidia else -INF


@triton.jit
def _bias(bias: Grid, tma: tl.tensor, params: Parameters, seq: Sequence, at: Place, spec: tl.constexpr) -> tl.tensor:
    if tma is None:
        values = read_grid(bias, spec.bias_layout, params, seq, at.head, at.i, at.j, 1, 1)
    else:
        batch = tl.where(bias.batch == 0, 0, seq.q.batch)
        head = tl.where(bias.head == 0, 0, at.head)
        values = tma.load([batch, head, seq.q.start + at.top, at.left]).reshape(spec.block_q, spec.block_kv)
        if at.i.shape[0] == 1:
            values = values.T
    return values.to(tl.float32)


@triton.jit
def scores(
    products: tl.tensor, bias_tma: tl.tensor, params: Parameters, seq: Sequence, at: Place, spec: tl.constexpr
) -> tl.tuple:
    """The scores, -inf where hidden, and the soft cap's derivative."""
    x = products
    derivative = 1.0
    if params.softcap is not None:
        x = _tanh(x * (params.scale / params.softcap), spec)
        derivative = 1 - x * x
    if not spec.raw:
        x *= params.scale if params.softcap is None else params.softcap
    if params.bias is not None:
        x += _bias(params.bias, bias_tma, params, seq, at, spec)
    if params.alibi is not None:
        slope = tl.load(params.alibi.slopes + seq.number.to(tl.int64) * params.alibi.stride + at.head)
        # Converting once a row and once a column is cheaper than once a score, and exact up to 2^24 tokens.
        x -= slope / params.unit * tl.abs((at.i + seq.diagonal).to(tl.float32) - at.j.to(tl.float32))
    if at.edge:
        x = tl.where(visible(params, seq, at, spec), x, _hidden(spec))
    return x, derivative
