"""The online softmax of the forward pass, and the recomputation of P and dS in the backward pass.

The row's maximum is subtracted before any multiplication: a fused multiply-add would leave the rounding error of a
huge maximum in the exponent.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ..records import Parameters, PerToken, Planes
from .dropout import kept
from .mask import Place, variables
from .memory import load_values
from .operations import LOG2E
from .products import Sum, Tile, add_weighted, scaled, zeros
from .scores import INF
from .sequence import Sequence


class Running(NamedTuple):
    total: Sum
    row_max: tl.tensor
    row_sum: tl.tensor


@triton.jit
def begin(rows: tl.constexpr, dims: tl.constexpr) -> Running:
    return Running(zeros(rows, dims), tl.full((rows,), -INF, tl.float32), tl.zeros((rows,), tl.float32))


@triton.jit
def absorb(
    state: Running, x: tl.tensor, v: Tile, params: Parameters, seq: Sequence, at: Place, spec: tl.constexpr
) -> Running:
    """One step of the online softmax: adds a tile of masked scores and its values to the state."""
    row_max = tl.maximum(state.row_max, tl.max(x, 1))
    shift = tl.where(row_max == -INF, 0.0, row_max)
    weights = tl.exp2((x - shift[:, None]) * (params.unit * LOG2E))
    decay = tl.exp2((state.row_max - shift) * (params.unit * LOG2E))
    row_sum = state.row_sum * decay + tl.sum(weights, 1)
    total = add_weighted(scaled(state.total, decay[:, None]), surviving(weights, params, seq, at), v, spec.v_dims, spec)
    return Running(total, row_max, row_sum)


@triton.jit
def in_units(shift: tl.tensor, unit: tl.tensor) -> tl.tensor:
    return tl.div_rn(shift, tl.zeros_like(shift) + unit)


@triton.jit
def conclude(row_max: tl.tensor, row_sum: tl.tensor, params: Parameters, head: tl.tensor) -> tl.tuple:
    """The factor that turns a running total into the output, and the two statistics."""
    nothing = row_sum == 0
    row_max = tl.where(row_max == -INF, 0.0, row_max)
    shift = row_max * params.unit
    # The backward pass divides the shift by the unit again. The log of the sum makes up for the rounding error.
    lost = (row_max - in_units(shift, params.unit)) * params.unit
    factor = tl.zeros_like(shift) + 1
    if params.sinks is not None:
        sink = tl.zeros_like(shift) + tl.load(params.sinks + head)
        leads = (nothing | (sink > shift)) & (sink != -INF)
        ratio = tl.exp(-tl.abs(sink - shift))
        factor = tl.where(leads, ratio, 1.0)
        row_sum = row_sum * factor + tl.where(leads, 1.0, ratio)
        shift = tl.where(leads, sink, shift)
        lost = tl.where(leads, 0.0, lost)
    if params.dropout is not None:
        factor *= params.dropout.gain
    return tl.where(nothing, 0.0, factor / row_sum), shift, tl.log(row_sum) + lost


@triton.jit
def gained(factor: tl.tensor, params: Parameters, seq: Sequence, head: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """A factor for each row of the output, times the scale of v, as a column."""
    if spec.has_gain:
        zero = seq.number * 0  # the gain depends on neither the query nor the key
        at = Place(head, zero, zero, zero, zero, zero)
        factor *= spec.functions.gain(variables(params, seq, at), params.captured, spec)
    return factor[:, None]


@triton.jit
def store_pair(planes: Planes, address: tl.tensor, real: tl.tensor, first: tl.tensor, second: tl.tensor) -> None:
    tl.store(planes.data + address, first, mask=real)
    tl.store(planes.data + planes.plane + address, second, mask=real)


@triton.jit
def row_term(
    terms: PerToken,
    tma: tl.tensor,
    plane: tl.constexpr,
    seq: Sequence,
    head: tl.tensor,
    top: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """One of the terms that `kernels/row_terms.py` leaves for each query of a tile."""
    return load_values(terms, tma, plane, seq.q, head, top, spec.block_q)


@triton.jit
def row_terms(terms: PerToken, seq: Sequence, head: tl.tensor, top: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """The shift, log2 of the sum, and delta, as columns."""
    return (
        row_term(terms, None, 0, seq, head, top, spec)[:, None],
        row_term(terms, None, 1, seq, head, top, spec)[:, None],
        row_term(terms, None, 2, seq, head, top, spec)[:, None],
    )


@triton.jit
def rebuild(x: tl.tensor, shift: tl.tensor, log2_sum: tl.tensor, params: Parameters, spec: tl.constexpr) -> tl.tensor:
    """Recomputes P from masked scores and the forward pass's statistics."""
    exponent = (x - shift) * (params.unit * LOG2E) - log2_sum
    if spec.parts > 0 or spec.k_dims.slices > 1:
        # These products are summed in another order than the forward's, and one ulp of a huge score would overflow.
        exponent = tl.minimum(exponent, 0.0, propagate_nan=tl.PropagateNan.ALL)
    return tl.exp2(exponent)


@triton.jit
def surviving(x: tl.tensor, params: Parameters, seq: Sequence, at: Place) -> tl.tensor:
    """Zeroes the dropped elements. It does not scale the others by `1 / (1 - p)`."""
    if params.dropout is not None:
        x = tl.where(kept(params.dropout, params, seq, at), x, 0.0)
    return x


@triton.jit
def gradient(
    weights: tl.tensor, d_weights: tl.tensor, delta: tl.tensor, params: Parameters, seq: Sequence, at: Place
) -> tl.tensor:
    """dS: the gradient of the final scores."""
    if params.dropout is not None:
        d_weights = surviving(d_weights * params.dropout.gain, params, seq, at)
    return weights * (d_weights - delta)


@triton.jit
def _centre(centres: tl.tensor, feature: tl.tensor, count: tl.constexpr, dims: tl.constexpr) -> tl.tensor:
    features = feature + tl.arange(0, count)
    return tl.load(centres + features, mask=features < dims.dim, other=0.0)[None, :]


@triton.jit
def recentred(
    total: Sum,
    excess: tl.tensor,
    centres: tl.tensor,
    params: Parameters,
    seq: Sequence,
    head: tl.tensor,
    feature: tl.tensor,
    dims: tl.constexpr,
) -> Sum:
    """Corrects `dS @ K`, given the `excess` by which each row of dS misses its sum: see `kernels/centres.py`."""
    centres += (seq.number.to(tl.int64) * params.heads + head) // params.group * dims.dim
    main = total.main - excess[:, None] * _centre(centres, feature, dims.main, dims)
    tail = total.tail
    if dims.tail > 0:
        tail -= excess[:, None] * _centre(centres, feature + dims.main, dims.tail, dims)
    return Sum(main, tail)
