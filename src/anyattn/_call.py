"""`Call`, the one record of an attention call, and what its two passes return.

Backends see nothing but this record. Cache keys, autograd's inputs and the operator's arguments are all made from it
by `split`, so a new field reaches each of them without an edit.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

MAX_TOKENS = 1 << 29  # a position plus a band edge still fits in 32 bits
MAX_ROWS = 1 << 30  # tokens times heads in one operand: kernels number their programs in 32 bits
UNLIMITED = 1 << 30
FEW_QUERIES = 16  # a call with no more than this in any sequence counts as decoding
INVARIANT_SHARES = 16  # at most so many split the keys of a deterministic query, each with a float32 output


class Side(NamedTuple):
    """Where the sequences lie in the queries, or in the keys and values.

    Packed: all lie in batch row 0, sequence n in the slot `starts[n] : starts[n + 1]`.
    Otherwise sequence n lies in batch row n, in the slot from `starts[n]` (or 0) to the row's end.
    Its tokens are the first `used[n]` of the slot, or all. Tokens of no sequence are padding.
    """

    max_len: int = MAX_TOKENS
    packed: bool = False
    starts: Any = None
    used: Any = None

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

    def hull(self, other: Band) -> Band:
        return Band(min(self[0], other[0]), max(self[1], other[1]), min(self[2], other[2]), max(self[3], other[3]))

    def intersect(self, other: Band) -> Band:
        return Band(max(self[0], other[0]), min(self[1], other[1]), max(self[2], other[2]), min(self[3], other[3]))


NO_BAND = Band()


class Term(NamedTuple):
    """A part of the mask beyond its band, or a score function. A score is visible if every part keeps it.

    kind         tensors                                numbers
    "tensor"     bool, rank 4                           the rows and columns of scores that one element stands for
    "prefix"     none, or the lengths [sequences]       the length
    "chunks"     none, or the offsets [sequences]       the size and the offset
    "spans"      numbers of runs [lines, columns]       how far a query looks back
    "intervals"  starts and stops [batch or 1, rows]
    "selected"   indices [batch or 1, kv_heads or 1, rows, k], and for marked documents the first column and the
                 length of each query's own, [batch, 1, rows, 1]
    "predicate"  those that `function` reads            those that it reads
    "score"      likewise                               likewise
    """

    kind: str
    tensors: tuple[Tensor, ...] = ()
    numbers: tuple[int, ...] = ()
    function: Any = None  # see `_score/programs.py`


class Call(NamedTuple):
    """Checked operands and options. The tensors come first, and the first six of them can have gradients.

    The bias, mask tensors, functions and dropout address a score as [batch, head, row, column], by where its query and
    key are stored. A dimension of size 1 broadcasts. With `pages`, k and v are [pages, page_size, kv_heads, dim], and
    column c of sequence n is slot `c % page_size` of page `pages[n, c // page_size]`.
    """

    q: Tensor  # [batch, rows, heads, dim], any strides
    k: Tensor  # [batch, columns, kv_heads, dim], in q's dtype or, in a forward pass, in float8
    v: Tensor  # [batch, columns, kv_heads, value_dim]
    bias: Tensor | None = None  # rank 4, any floating dtype
    sinks: Tensor | None = None  # [heads]; like alibi, contiguous and in the dtype of the statistics
    captured: Tensor | None = None  # the tensors that `score` reads and that get gradients, flat and end to end
    alibi: Tensor | None = None  # [sequences or 1, heads]: adds -slope * |i - j + kv_len - q_len|
    k_scale: Tensor | None = None  # [sequences or 1, kv_heads or 1]: multiplies k. A number is part of `scale`
    v_scale: Tensor | None = None  # likewise. A number is `v_factor`
    seed: Tensor | None = None  # int64 [2], when dropout > 0
    pages: Tensor | None = None  # [sequences, pages a sequence]. This and the next four are contiguous int32
    q_starts: Tensor | None = None  # see `Side`
    q_used: Tensor | None = None
    kv_starts: Tensor | None = None
    kv_used: Tensor | None = None

    terms: tuple[Term, ...] = ()
    score: Term | None = None

    band: Band = NO_BAND
    scale: float = 1.0
    v_factor: float = 1.0
    softcap: float | None = None
    dropout: float = 0.0
    deterministic: bool = False
    quantize: bool = False  # the forward pass may round to eight bits
    latent: bool = False  # v is a view of k that nobody else has, so a backward pass may add dv to dk and give zeros
    backend: str | None = None
    q_packed: bool = False
    kv_packed: bool = False
    max_q_len: int = MAX_TOKENS
    max_kv_len: int = MAX_TOKENS
    # The host has seen the lengths and pages. If not, they may hold anything and the two maxima are only hints:
    # a backend must stay inside its buffers, report bad values, and be right for longer sequences too.
    checked: bool = True

    @property
    def q_side(self) -> Side:
        return Side(min(self.max_q_len, self.q.shape[1]), self.q_packed, self.q_starts, self.q_used)

    @property
    def kv_side(self) -> Side:
        return Side(min(self.max_kv_len, self.columns), self.kv_packed, self.kv_starts, self.kv_used)

    @property
    def sequences(self) -> int:
        return self.q_starts.shape[0] - 1 if self.q_packed and self.q_starts is not None else self.q.shape[0]

    @property
    def columns(self) -> int:
        return self.k.shape[1] if self.pages is None else self.pages.shape[1] * self.k.shape[1]

    @property
    def masks(self) -> list[Term]:
        return [term for term in self.terms if term.kind == "tensor"]

    @property
    def predicates(self) -> list[Term]:
        return [term for term in self.terms if term.kind == "predicate"]

    @property
    def selections(self) -> list[Term]:
        return [term for term in self.terms if term.kind == "selected"]

    @property
    def intervals(self) -> list[Term]:
        """The terms that leave each query one interval of keys."""
        return [term for term in self.terms if term.kind not in ("tensor", "predicate", "selected")]

    @property
    def has_own_biases(self) -> bool:
        """No two scores share an element of the bias."""
        batch, rows, heads, _ = self.q.shape
        return self.bias is not None and self.bias.shape == (batch, heads, rows, self.columns)

    @property
    def scales_v(self) -> bool:
        return self.v_scale is not None or self.v_factor != 1

    @property
    def mixes_requests(self) -> bool:
        """Its sequences have caches, and queries of their own lengths: some may decode while others prefill."""
        return not self.q_side.plain and (self.pages is not None or self.kv_used is not None)

    @property
    def batch_invariant(self) -> bool:
        """Deterministic serving: the bits of a sequence's result must not depend on the rest of its batch."""
        return self.deterministic and (self.q_side.max_len <= FEW_QUERIES or self.mixes_requests)


NAMED = Call._fields.index("terms")  # how many tensors have a field of their own
LEARNED = Call._fields[:6]
SEQUENCE_FIELDS = (
    *("pages", "q_starts", "q_used", "kv_starts", "kv_used"),
    *("q_packed", "kv_packed", "max_q_len", "max_kv_len", "checked"),
)

Tensors = tuple[Optional[Tensor], ...]
Spec = tuple[Any, ...]  # all of a call but its tensors. It is hashable

_PLACES = {name: at for at, name in enumerate(Call._fields)}


def changed(call: Call, changes: dict[str, Any]) -> Call:
    """As `_replace`, which torch.compile follows only from 2.11 on."""
    values: list[Any] = list(call)
    for name, value in changes.items():
        values[_PLACES[name]] = value
    return Call(*values)


def split(call: Call) -> tuple[Tensors, Spec]:
    """The named tensors and then those of the terms and the score; and the rest, which starts with those."""
    fields: tuple[Any, ...] = tuple(call)
    tensors, terms, score = fields[:NAMED], fields[NAMED], fields[NAMED + 1]
    if not terms and score is None:
        return tensors, fields[NAMED:]
    counted = []
    for kind, own, numbers, function in terms if score is None else (*terms, score):
        tensors += own
        counted.append((kind, len(own), numbers, function))
    return tensors, (tuple(counted), None, *fields[NAMED + 2 :])


def join(tensors: Sequence[Any], spec: Spec) -> Call:
    """The inverse of `split`. Tensors after those of the call are ignored."""
    terms, at = [], NAMED
    for kind, count, numbers, function in spec[0]:
        terms.append(Term(kind, tuple(tensors[at : at + count]), numbers, function))
        at += count
    score = terms.pop() if terms and spec[0][-1][0] == "score" else None
    return Call._make((*tensors[:NAMED], tuple(terms), score, *spec[2:]))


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
    d_bias: Tensor | None = None
    d_sinks: Tensor | None = None  # each query's share: [batch, heads, rows], with any strides
    d_captured: Tensor | None = None


def stats_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
