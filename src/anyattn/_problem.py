"""`Problem`: what planning needs to know of a call. It holds no tensor, and only the class of a length."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ._call import FEW_QUERIES, NO_BAND, Call, split
from ._device import Device
from ._score.programs import untraced

MOST_SUMMED = 1 << 18  # elements of a gradient that kernels sum exactly, in 256 bytes each
_TILE = 64  # rows
_LONG = 1024  # tokens: fewer queries may not fill a card, and fewer keys are not worth splitting
_SHORT = (16, 32, 48, *range(_TILE, 257, 32))  # tokens
_FEW_KEYS, _MANY_QUERIES = 128, 256
_KEY_TILE = 128  # keys that a tile of hopper's backward pass holds. With a larger value, dQ would be wrong
_LARGE = 4096  # keys, and queries that read each
_CROWD = 1 << 16  # queries of all heads, which fill a card with the tallest tiles twice
_MANY = 512  # heads of all sequences: with fewer, launching a short call takes longer than running it

# From torch 2.9 on, reading the old switch for TF32 raises once the new one has been set.
_HAS_NEW_SWITCH = hasattr(torch.backends, "fp32_precision")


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
    PREDICATE = "predicate, or masks combined with | or ~"
    SELECTED = "keys selected by each query"
    SELECTED_AND_MORE = "selected keys with a bias, ALiBi, dropout, a function, a mask by head or a second selection"
    KV_SCALE = "kv_scale"
    SOFTCAP = "softcap"
    BIAS = "bias"
    BIAS_GRAD = "bias gradient"
    ALIBI = "alibi"
    SCORE = "score function"
    SCORE_GRAD = "gradient of the tensors that a score function reads"
    LARGE_SUM = "deterministic gradient of a large tensor that several scores read"
    SINKS = "sinks"
    DROPOUT = "dropout"


class Problem(NamedTuple):
    device: Device
    dtype: torch.dtype  # of q and the output
    dim: int
    value_dim: int
    features: frozenset[Feature] = frozenset()
    kv_dtype: torch.dtype | None = None  # of k and v, if it is not q's
    few_queries: bool = False  # decoding
    deterministic: bool = False
    tf32: bool = False  # float32 operands, and the user has allowed TF32
    untraced: str | None = None  # why a score function or predicate needs real tensors
    long_cache: bool = False  # a short run of queries has many times as many keys
    group_rows: int = 16  # a sequence's queries times a KV head's heads, rounded up to 16 or 32, or else 64
    page_alignment: int = _TILE  # pages start at multiples of this many of a sequence's keys. A power of two
    short: int = 0  # there are many whole batch rows, of at most so many tokens, and each head has its own keys
    few_keys: int = 0  # whole batch rows have at most so many keys, and many times as many queries
    one_key_tile: bool = False  # a batch row holds one sequence at most, and has room for only one tile of keys
    brief: bool = False  # there is a crowd of queries, and no sequence is long
    narrow: bool = False  # a window shows each query no more keys than a short sequence has
    shared_bias: bool = False  # all batch rows have the same bias, and no other tensor of the scores has a gradient
    latent: bool = False  # see `Call`
    v_in_k: bool = False  # v has k's strides and fewer columns, as a view of k's first columns has
    quantize: bool = False  # the forward pass may round to eight bits
    large: bool = False  # each of many keys is read by so many queries that rounding it first can pay

    @property
    def fits_one_tile(self) -> bool:
        """Whether it is `short` enough that one tile holds all the scores of a sequence."""
        return 0 < self.short <= _TILE


def problem_of(call: Call, device: Device, bias_needs_grad: bool) -> Problem:
    q, sides, blocks = call.q, (call.q_side, call.kv_side), [mask.numbers for mask in call.masks]
    uses = {
        Feature.BAND: call.band != NO_BAND,
        Feature.PACKED: call.q_packed,
        Feature.PADDED: any(side.used is not None or not (side.packed or side.plain) for side in sides),
        Feature.PAGED: call.pages is not None,
        Feature.INTERVALS: call.intervals,
        Feature.DENSE_MASK: (1, 1) in blocks,
        Feature.BLOCK_MASK: blocks.count((1, 1)) < len(blocks),
        Feature.PREDICATE: call.predicates,
        Feature.SELECTED: call.selections,
        Feature.SELECTED_AND_MORE: call.selections and _is_more_than_lists(call),
        Feature.KV_SCALE: call.k_scale is not None or call.scales_v,
        Feature.SOFTCAP: call.softcap is not None,
        Feature.BIAS: call.bias is not None,
        Feature.BIAS_GRAD: bias_needs_grad,
        Feature.ALIBI: call.alibi is not None,
        Feature.SCORE: call.score is not None,
        Feature.SCORE_GRAD: call.captured is not None,
        Feature.LARGE_SUM: call.deterministic and any(x.numel() > MOST_SUMMED for x in _summed(call, bias_needs_grad)),
        Feature.SINKS: call.sinks is not None,
        Feature.DROPOUT: call.dropout > 0,
    }
    is_long = sides[0].max_len <= _LONG and sides[1].max_len >= max(_LONG, 4 * sides[0].max_len)
    rows = sides[0].max_len * q.shape[2] // max(1, call.k.shape[2])
    return Problem(
        device,
        q.dtype,
        q.shape[3],
        call.v.shape[3],
        features=frozenset([feature for feature, used in uses.items() if used]),
        kv_dtype=None if call.k.dtype == q.dtype else call.k.dtype,
        # The kernel of a deterministic sequence must not depend on the lengths of the others.
        few_queries=sides[0].max_len <= FEW_QUERIES and (sides[0].plain or not call.deterministic),
        deterministic=call.deterministic,
        tf32=uses_tf32(q),
        untraced=(program := untraced(split(call)[1])) and program.reason,
        long_cache=call.mixes_requests if call.deterministic else is_long,
        group_rows=_TILE if rows > 32 else 32 if rows > 16 else 16,
        page_alignment=_page_alignment(call),
        short=_short(call),
        few_keys=_few_keys(call),
        one_key_tile=not call.kv_packed and call.columns <= _KEY_TILE,
        brief=not call.deterministic and sides[1].max_len <= _LONG and math.prod(q.shape[:3]) >= _CROWD,
        narrow=call.band.width() <= _SHORT[-1],
        shared_bias=call.bias is not None and call.bias.shape[0] == 1 and call.captured is None,
        latent=call.latent,
        v_in_k=call.v.shape[3] < q.shape[3] and call.v.stride() == call.k.stride(),
        quantize=call.quantize,
        large=call.quantize and _is_large(call),
    )


def _is_more_than_lists(call: Call) -> bool:
    """Kernels fold the mask into one list of keys for each query and KV head, and then know no score's column."""
    by_head = any(mask.tensors[0].shape[1] > 1 for mask in call.masks)
    placed = call.dropout or call.predicates or not (call.bias is call.alibi is call.score is None)
    return bool(by_head or placed) or len(call.selections) > 1


def _is_large(call: Call) -> bool:
    """Sequences of their own lengths always count as large, so that none changes how another is computed."""
    if not (call.q_side.plain and call.kv_side.plain):
        return True
    readers = min(call.q.shape[1], call.band.width()) * call.q.shape[2] // call.k.shape[2]
    return min(readers, call.columns, call.band.width()) >= _LARGE


def _page_alignment(call: Call) -> int:
    if call.pages is None:
        return _TILE
    return math.gcd(call.k.shape[1], _TILE) if call.kv_starts is None else 1


def is_cache(rows: int, columns: int) -> bool:
    """Whether so many keys look like a cache, which grows from call to call, beside so many queries."""
    return rows == 1 or 4 * rows < columns


def _has_whole_rows(call: Call) -> bool:
    """Never if a sequence needs one kernel in any batch."""
    return (
        call.q_side.plain and call.kv_side.plain and call.pages is None and not (call.selections or call.deterministic)
    )


def _few_keys(call: Call) -> int:
    rows, columns = call.q.shape[1], call.k.shape[1]
    few = _has_whole_rows(call) and columns <= _FEW_KEYS and rows >= _MANY_QUERIES
    return columns + -columns % 16 if few else 0


def _short(call: Call) -> int:
    """Never over a cache, where one plan serves many lengths."""
    (batch, rows, heads, _), (_, columns, kv_heads, _) = call.q.shape, call.k.shape
    if not _has_whole_rows(call) or heads != kv_heads or batch * heads < _MANY or is_cache(rows, columns):
        return 0
    return next((size for size in _SHORT if size >= max(rows, columns)), 0)


def _summed(call: Call, bias_needs_grad: bool) -> list[Tensor]:
    shared = bias_needs_grad and not call.has_own_biases
    return [x for x in (call.bias if shared else None, call.captured) if x is not None]


def uses_tf32(q: Tensor) -> bool:
    if q.dtype is not torch.float32 or not q.is_cuda:
        return False
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if _HAS_NEW_SWITCH else matmul.allow_tf32
