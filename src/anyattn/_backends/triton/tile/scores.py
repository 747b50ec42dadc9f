"""From products of q and k to scores, in units of `params.unit`: the call's expression, and the mask."""

from __future__ import annotations

import triton
import triton.language as tl

from ..records import Parameters
from .mask import Place, read_grid, variables, visible
from .operations import real
from .sequence import Sequence

INF = tl.constexpr(float("inf"))


@triton.jit
def _hidden(spec: tl.constexpr) -> tl.tensor:
    """-inf, as inline assembly. LLVM would otherwise remove the branch around the mask, and mask whole tiles too."""
    return tl.inline_asm_elementwise("mov.f32 $0, 0fFF800000;", "=f", [], tl.float32, True, 1) if spec.nvidia else -INF


@triton.jit
def read_bias(tma: tl.tensor, params: Parameters, seq: Sequence, at: Place, spec: tl.constexpr) -> tl.tensor:
    if params.bias is None:
        values = tl.zeros((), tl.float32)
    elif tma is None:
        values = read_grid(params.bias, spec.bias_layout, params, seq, at.head, at.i, at.j, 1, 1)
    else:
        batch = tl.where(params.bias.batch == 0, 0, seq.q.batch)
        head = tl.where(params.bias.head == 0, 0, at.head)
        values = tma.load([batch, head, seq.q.start + at.top, at.left]).reshape(spec.block_q, spec.block_kv)
        if at.i.shape[0] == 1:
            values = values.T
    return real(values)


@triton.jit
def scores(
    products: tl.tensor, bias_tma: tl.tensor, params: Parameters, seq: Sequence, at: Place, spec: tl.constexpr
) -> tl.tuple:
    """The scores, -inf where hidden, and their derivative by the products, apart from `params.slope_factor`."""
    bias = read_bias(bias_tma, params, seq, at, spec)
    x, slope = spec.functions.score(products, bias, variables(params, seq, at), params.captured, spec)
    x = tl.broadcast(x, products)[0]
    if spec.curved:
        slope = tl.broadcast(slope, products)[0]
    if at.edge:
        shown = visible(params, seq, at, spec)
        x = tl.where(shown, x, _hidden(spec))
        if spec.curved:  # that of a hidden score may be anything
            slope = tl.where(shown, slope, 0.0)
    return x, slope
