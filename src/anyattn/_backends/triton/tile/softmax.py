"""The running softmax of the forward pass, and its weights and gradient rebuilt in the backward pass.

The row's maximum is subtracted before any multiplication: a fused multiply-add would leave the rounding error of a
huge maximum in the exponent.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ..records import PerToken, Planes, Scene
from .dropout import kept
from .mask import Place
from .memory import load_values
from .products import Sum, Tile, add_weighted, scaled, zeros
from .scores import INF, LOG2E, scores
from .sequence import Sequence


class Running(NamedTuple):
    total: Sum
    row_max: tl.tensor
    row_sum: tl.tensor


class RowTerms(NamedTuple):
    """What `kernels/row_terms.py` leaves for each query."""

    shift: tl.tensor
    log2_sum: tl.tensor
    delta: tl.tensor


@triton.jit
def begin(rows: tl.constexpr, dims: tl.constexpr) -> Running:
    return Running(zeros(rows, dims), tl.full((rows,), -INF, tl.float32), tl.zeros((rows,), tl.float32))


@triton.jit
def absorb(
    state: Running, x: tl.tensor, v: Tile, scene: Scene, seq: Sequence, at: Place, spec: tl.constexpr
) -> Running:
    """Take in one tile of masked scores and its values."""
    row_max = tl.maximum(state.row_max, tl.max(x, 1))
    shift = tl.where(row_max == -INF, 0.0, row_max)
    weights = tl.exp2((x - shift[:, None]) * (scene.unit * LOG2E))
    decay = tl.exp2((state.row_max - shift) * (scene.unit * LOG2E))
    row_sum = state.row_sum * decay + tl.sum(weights, 1)
    if scene.dropout is not None:
        weights = tl.where(kept(scene, seq, at), weights, 0.0)
    total = add_weighted(scaled(state.total, decay[:, None]), weights, v, spec.v_dims, spec)
    return Running(total, row_max, row_sum)


@triton.jit
def in_units(shift: tl.tensor, unit: tl.tensor) -> tl.tensor:
    return tl.div_rn(shift, tl.zeros_like(shift) + unit)


@triton.jit
def conclude(row_max: tl.tensor, row_sum: tl.tensor, scene: Scene, head: tl.tensor) -> tl.tuple:
    """The factor that turns a running total into the output, and the two statistics."""
    nothing = row_sum == 0
    row_max = tl.where(row_max == -INF, 0.0, row_max)
    shift = row_max * scene.unit
    # The backward pass divides the shift by the unit again. The sum takes up what that round trip loses.
    lost = (row_max - in_units(shift, scene.unit)) * scene.unit
    factor = tl.zeros_like(shift) + 1
    if scene.sinks is not None:
        sink = tl.zeros_like(shift) + tl.load(scene.sinks + head)
        leads = (nothing | (sink > shift)) & (sink != -INF)
        ratio = tl.exp(-tl.abs(sink - shift))
        factor = tl.where(leads, ratio, 1.0)
        row_sum = row_sum * factor + tl.where(leads, 1.0, ratio)
        shift = tl.where(leads, sink, shift)
        lost = tl.where(leads, 0.0, lost)
    if scene.dropout is not None:
        factor *= scene.dropout.gain
    return tl.where(nothing, 0.0, factor / row_sum), shift, tl.log(row_sum) + lost


@triton.jit
def store_pair(planes: Planes, address: tl.tensor, real: tl.tensor, first: tl.tensor, second: tl.tensor) -> None:
    tl.store(planes.data + address, first, mask=real)
    tl.store(planes.data + planes.plane + address, second, mask=real)


@triton.jit
def row_terms(
    terms: PerToken,
    tma: tl.tensor,
    seq: Sequence,
    head: tl.tensor,
    top: tl.tensor,
    axis: tl.constexpr,
    spec: tl.constexpr,
) -> RowTerms:
    """For a tile of queries, with keys along `axis`."""
    return RowTerms(
        tl.expand_dims(load_values(terms, tma, 0, seq.q, head, top, spec.block_q), axis),
        tl.expand_dims(load_values(terms, tma, 1, seq.q, head, top, spec.block_q), axis),
        tl.expand_dims(load_values(terms, tma, 2, seq.q, head, top, spec.block_q), axis),
    )


@triton.jit
def gradient(
    products: tl.tensor,
    d_weights: tl.tensor,
    terms: RowTerms,
    scene: Scene,
    seq: Sequence,
    at: Place,
    spec: tl.constexpr,
) -> tl.tuple:
    """The weights that survive dropout (without its gain), and the gradient of the scores after and before the cap."""
    x, derivative = scores(products, scene, seq, at, spec)
    exponent = (x - terms.shift) * (scene.unit * LOG2E) - terms.log2_sum
    if spec.parts > 0 or spec.k_dims.slices > 1:
        # These products are summed in another order than the forward's, and one ulp of a huge score would overflow.
        exponent = tl.minimum(exponent, 0.0, propagate_nan=tl.PropagateNan.ALL)
    weights = tl.exp2(exponent)
    survivors = weights
    if scene.dropout is not None:
        keep = kept(scene, seq, at)
        survivors = tl.where(keep, weights, 0.0)
        d_weights = tl.where(keep, d_weights * scene.dropout.gain, 0.0)
    d_scores = weights * (d_weights - terms.delta)
    return survivors, d_scores, d_scores * derivative


@triton.jit
def _centre(centres: tl.tensor, feature: tl.tensor, count: tl.constexpr, dims: tl.constexpr) -> tl.tensor:
    features = feature + tl.arange(0, count)
    return tl.load(centres + features, mask=features < dims.dim, other=0.0)[None, :]


@triton.jit
def recentred(
    total: Sum,
    excess: tl.tensor,
    centres: tl.tensor,
    scene: Scene,
    seq: Sequence,
    head: tl.tensor,
    feature: tl.tensor,
    dims: tl.constexpr,
) -> Sum:
    """`dS @ K` without what the excess in each row's sum of dS has added: see `kernels/centres.py`."""
    centres += (seq.number.to(tl.int64) * scene.heads + head) // scene.group * dims.dim
    main = total.main - excess[:, None] * _centre(centres, feature, dims.main, dims)
    tail = total.tail
    if dims.tail > 0:
        tail -= excess[:, None] * _centre(centres, feature + dims.main, dims.tail, dims)
    return Sum(main, tail)
