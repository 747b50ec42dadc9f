"""One attention call in normal form: `Call` holds the data, `Problem` what planning needs to know of it."""

from __future__ import annotations

import enum
from functools import cache
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from ._device import Device

MAX_TOKENS = 1 << 29  # a position plus a band edge still fits in 32 bits
MAX_ROWS = 1 << 30  # tokens times heads in one operand: kernels number their programs in 32 bits
UNLIMITED = 1 << 30

# From torch 2.9 on, reading the old switch for TF32 raises once the new one has been set.
_HAS_NEW_SWITCH = hasattr(torch.backends, "fp32_precision")

Predicate = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class Side(NamedTuple):
    """Where the sequences lie in the queries, or in the keys and values. Tensors are contiguous int32.

    Packed: all lie in batch row 0, sequence n in the slot `starts[n] : starts[n + 1]`.
    Otherwise sequence n lies in batch row n, in the slot from `starts[n]` (or 0) to the row's end.
    Its tokens are the first `used[n]` of the slot, or all. Tokens of no sequence are padding.
    Values on a GPU are unchecked: a kernel clamps them to its buffers.
    """

    max_len: int  # a bound on the longest sequence; the caller's word, where the lengths are on a GPU
    packed: bool = False
    starts: Tensor | None = None
    used: Tensor | None = None

    @property
    def plain(self) -> bool:
        """Each batch row is one whole sequence."""
        return self.starts is None and self.used is None


class Band(NamedTuple):
    """Inclusive limits on `j - i`, for query i and key j counted inside their sequence.

    The first pair holds as it is (top-left alignment), the second after adding `kv_len - q_len` (bottom-right).
    """

    top_low: int = -UNLIMITED
    top_high: int = UNLIMITED
    bottom_low: int = -UNLIMITED
    bottom_high: int = UNLIMITED

    def limits(self, q_len: int, kv_len: int) -> tuple[int, int]:
        """Query i of a sequence with these lengths sees keys `i + low` to `i + high`."""
        shift = kv_len - q_len
        return max(self.top_low, self.bottom_low + shift), min(self.top_high, self.bottom_high + shift)

    def width(self) -> int:
        """A bound on the keys that one query sees, whatever the lengths."""
        return max(0, min(self.top_high - self.top_low, self.bottom_high - self.bottom_low) + 1)

    def intersect(self, other: Band) -> Band:
        return Band(max(self[0], other[0]), min(self[1], other[1]), max(self[2], other[2]), min(self[3], other[3]))


NO_BAND = Band()


class Keep(NamedTuple):
    """A bool tensor of rank 4, whose element [b, h, r // block_q, c // block_kv] keeps the score [b, h, r, c]."""

    tensor: Tensor
    block_q: int
    block_kv: int


class Call(NamedTuple):
    """Validated operands and options.

    `bias`, `keeps`, `predicates` and dropout address a score as [batch, head, row, column], by where its query and
    key are stored, not by their place in a sequence. A dimension of size 1 broadcasts. With `pages`, k and v are
    [pages, page_size, kv_heads, dim], and column c of sequence n is slot `c % page_size` of page
    `pages[n, c // page_size]`; `kv_side` then describes those virtual rows.
    """

    q: Tensor  # [batch, rows, heads, dim], any strides
    k: Tensor  # [batch, columns, kv_heads, dim]
    v: Tensor  # [batch, columns, kv_heads, value_dim]
    q_side: Side
    kv_side: Side
    scale: float
    band: Band = NO_BAND
    pages: Tensor | None = None  # int32 [sequences, pages a sequence], contiguous
    # int32 [batch, rows, 2], contiguous: a query sees only keys start <= j < stop, counted inside its sequence
    intervals: Tensor | None = None
    keeps: tuple[Keep, ...] = ()
    predicates: tuple[Predicate, ...] = ()
    softcap: float | None = None
    bias: Tensor | None = None  # rank 4, any floating dtype
    alibi: Tensor | None = None  # [sequences or 1, heads]: adds -slope * |i - j + kv_len - q_len|
    sinks: Tensor | None = None  # [heads]; like alibi, contiguous and in the dtype of the statistics
    dropout: float = 0.0
    seed: Tensor | None = None  # int64 [2], when dropout > 0
    deterministic: bool = False

    @property
    def sequences(self) -> int:
        starts = self.q_side.starts
        return starts.shape[0] - 1 if self.q_side.packed and starts is not None else self.q.shape[0]

    @property
    def columns(self) -> int:
        return self.k.shape[1] if self.pages is None else self.pages.shape[1] * self.k.shape[1]

    @property
    def batch_invariant(self) -> bool:
        """Deterministic decoding: the bits of a sequence's result must not depend on the rest of its batch."""
        return self.deterministic and self.q_side.max_len <= FEW_QUERIES


class Result(NamedTuple):
    """What every forward returns and every backward reads.

    `stats` is [2, batch, heads, rows], contiguous, float32 (float64 for float64): a shift near the row's largest
    score, and the natural log of the sum of `exp(score - shift)`, sink included. Their sum is the LSE; kept apart
    they hold the normaliser even when the shift is huge. Padding and rows with an empty sum have (0, -inf).
    """

    out: Tensor  # [batch, rows, heads, value_dim], contiguous
    stats: Tensor


class Upstream(NamedTuple):
    """The gradients that reach a backward. They may have any strides, and hold anything in padding rows."""

    d_out: Tensor
    d_lse: Tensor | None  # [batch, heads, rows]
    bias_needs_grad: bool
    # The result was taken over more keys than the call has, as in a ring. The gradients are then these keys' share:
    # P comes from the given statistics and delta from the given output, and a row of dS has no known sum.
    partial: bool = False


class Gradients(NamedTuple):
    """Contiguous, in the shapes and dtypes of the operands, and exactly zero in padding."""

    dq: Tensor
    dk: Tensor
    dv: Tensor
    d_bias: Tensor | None
    # [batch, heads, rows]: sum(out * d_out) - d_lse, in the dtype of the statistics. Free in padding and without sinks.
    delta: Tensor


class Stage(str, enum.Enum):
    FORWARD = "forward"
    BACKWARD = "backward"


class Feature(str, enum.Enum):
    """What a call uses beyond plain attention. A backend lists those it takes, and so refuses any new one."""

    BAND = "causal, window or band"
    PACKED = "packed sequences"
    PADDED = "used lengths"
    PAGED = "paged keys"
    INTERVALS = "prefix, chunk or span mask"
    DENSE_MASK = "bool mask"
    BLOCK_MASK = "block-sparse mask"
    PREDICATE = "predicate mask"
    SOFTCAP = "softcap"
    BIAS = "bias"
    BIAS_GRAD = "bias gradient"
    ALIBI = "alibi"
    SINKS = "sinks"
    DROPOUT = "dropout"


class Problem(NamedTuple):
    """A call without its tensors and lengths: the key of a plan."""

    device: Device
    dtype: torch.dtype
    dim: int
    value_dim: int
    features: frozenset[Feature] = frozenset()
    keeps: int = 0  # how many mask tensors
    few_queries: bool = False  # no sequence has more than FEW_QUERIES: decoding
    deterministic: bool = False
    tf32: bool = False  # float32 operands, and the user has allowed TF32


FEW_QUERIES = 16


def stats_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def problem_of(call: Call, device: Device, bias_needs_grad: bool) -> Problem:
    q, _, v, q_side, kv_side, _, band, pages, intervals, keeps, predicates, softcap, bias, alibi, sinks, *_ = call
    dtype, (q_bound, packed, q_starts, q_used), (_, kv_packed, kv_starts, kv_used) = q.dtype, q_side, kv_side
    offset = (q_starts is not None and not packed) or (kv_starts is not None and not kv_packed)
    dense_keeps = sum(keep[1:] == (1, 1) for keep in keeps) if keeps else 0
    present = (  # in the order of Feature
        band != NO_BAND,
        packed,
        offset or q_used is not None or kv_used is not None,
        pages is not None,
        intervals is not None,
        dense_keeps > 0,
        dense_keeps < len(keeps),
        predicates != (),
        softcap is not None,
        bias is not None,
        bias_needs_grad,
        alibi is not None,
        sinks is not None,
        call.dropout > 0,
    )
    few_queries, tf32 = q_bound <= FEW_QUERIES, uses_tf32(q)
    return _problem(device, dtype, q.shape[3], v.shape[3], present, len(keeps), few_queries, call.deterministic, tf32)


@cache
def _problem(
    device: Device, dtype: torch.dtype, dim: int, value_dim: int, present: tuple[bool, ...], *rest: Any
) -> Problem:
    features = frozenset(feature for feature, used in zip(Feature, present) if used)
    return Problem(device, dtype, dim, value_dim, features, *rest)


def uses_tf32(q: Tensor) -> bool:
    if q.dtype is not torch.float32 or not q.is_cuda:
        return False
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if _HAS_NEW_SWITCH else matmul.allow_tf32
