"""Loading tiles of q, k, v and dO, and storing results. Offsets have 64 bits."""

from __future__ import annotations

import triton
import triton.language as tl

from ..records import WINDOW, Operand, Output, Pages, PerToken
from .float8 import widened
from .products import Sum, Tile, add_inner, split, unlift
from .sequence import Extent, clamp

_WINDOW = tl.constexpr(WINDOW)


@triton.jit
def _paged_offset(x: Operand, pages: Pages, at: Extent, column: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    entry = at.batch.to(tl.int64) * pages.width + tl.minimum(column // spec.page_size, pages.width - 1)
    page = clamp(tl.load(pages.table + entry), 0, pages.total - 1)
    return page.to(tl.int64) * x.batch + (column % spec.page_size).to(tl.int64) * x.row


@triton.jit
def row_pointers(
    x: Operand, at: Extent, head: tl.tensor, first: tl.tensor, rows: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """Pointers to the tokens `first + rows` of a sequence. With pages, `rows` must be a whole tile, in order."""
    base = x.data + head.to(tl.int64) * x.head
    if x.pages is None:
        base += at.batch.to(tl.int64) * x.batch + (at.start + first).to(tl.int64) * x.row
        pointers = base + rows.to(tl.int64) * x.row
    elif spec.page_run > 1 and 4 * spec.page_run >= rows.shape[0]:
        # Look up the tile's few pages as scalars. A look-up for each row would be repeated by all its threads.
        offsets = _paged_offset(x, x.pages, at, first, spec) + tl.zeros_like(rows)
        for n in tl.static_range(spec.page_run, rows.shape[0], spec.page_run):
            offsets = tl.where(rows < n, offsets, _paged_offset(x, x.pages, at, first + n, spec))
        pointers = base + tl.multiple_of(offsets + (rows % spec.page_run).to(tl.int64) * x.row, 8)
    else:
        pointers = base + _paged_offset(x, x.pages, at, at.start + first + rows, spec)
    return pointers


@triton.jit
def read(
    pointers: tl.tensor, real: tl.tensor, feature: tl.tensor, count: tl.constexpr, limit: tl.constexpr
) -> tl.tensor:
    """Loads `count` features from `feature` on. Zeros where not `real`, and from feature `limit` on unless it is 0."""
    features = (feature + tl.arange(0, count))[None, :]
    if limit == 0:
        values = tl.load(pointers[:, None] + features, mask=real[:, None], other=0.0)
    else:
        values = tl.load(pointers[:, None] + features, mask=real[:, None] & (features < limit), other=0.0)
    return values


@triton.jit
def value_pointers(x: PerToken, plane: tl.constexpr, at: Extent, head: tl.tensor, index: tl.tensor) -> tl.tensor:
    return x.data + ((1 + plane * x.heads + head).to(tl.int64) * x.size + at.quad * 4) + index


@triton.jit
def in_quads(at: Extent, index: tl.tensor) -> tl.tensor:
    return (index >= 0) & (index < tl.cdiv(at.length, 4) * 4)


@triton.jit
def load_values(
    x: PerToken, tma: tl.tensor, plane: tl.constexpr, at: Extent, head: tl.tensor, first: tl.tensor, count: tl.constexpr
) -> tl.tensor:
    """Loads `count` values from token `first` on. Those beyond the sequence's padded end are zeros."""
    if tma is None:
        index = first + tl.arange(0, count)
        values = tl.load(value_pointers(x, plane, at, head, index), mask=in_quads(at, index), other=0.0)
    else:
        quads = tl.cdiv(at.length, 4)
        values = tma.load([plane * x.heads + head, at.quad + quads, x.size - quads * 4 + first]).reshape(count)
    return values


@triton.jit
def _corner(x: Operand, at: Extent, head: tl.tensor, first: tl.tensor) -> tl.tuple:
    """A tile's TMA coordinates. A tile wholly past the end could fault, so it is moved to start at the last token."""
    offset = at.batch.to(tl.int64) * (x.batch >> 3) + (at.start + at.length - _WINDOW).to(tl.int64) * (x.row >> 3)
    offset += head.to(tl.int64) * (x.head >> 3)
    high, low = (offset >> 30).to(tl.int32), offset.to(tl.int32)
    return high & (_WINDOW - 1), low & (_WINDOW - 1), _WINDOW - tl.maximum(at.length - first, 1)


@triton.jit
def _piece(
    tma: tl.tensor,
    pointers: tl.tensor,
    real: tl.tensor,
    corner: tl.tuple,
    part: tl.constexpr,
    feature: tl.tensor,
    count: tl.constexpr,
    limit: tl.constexpr,
    dims: tl.constexpr,
) -> tl.tensor:
    if tma is not None and count == dims.main:
        values = tma.load([corner[0], corner[1], corner[2], part + feature]).reshape(real.shape[0], count)
    else:
        values = read(pointers + part, real, feature, count, limit)
    return values


@triton.jit
def load_rows(
    x: Operand,
    tma: tl.tensor,
    at: Extent,
    head: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    feature: tl.tensor,
    dims: tl.constexpr,
    spec: tl.constexpr,
) -> Tile:
    width: tl.constexpr = dims.readable if x.scales is None else dims.part
    limit: tl.constexpr = 0 if width % (dims.main + dims.tail) == 0 else width
    pointers = row_pointers(x, at, head, first, rows, spec)
    corner = _corner(x, at, head, first)
    high = _piece(tma, pointers, real, corner, 0, feature, dims.main, limit, dims)
    tail = high
    if dims.tail > 0:
        tail = _piece(tma, pointers, real, corner, 0, feature + dims.main, dims.tail, limit, dims)
    if high.dtype == tl.int8:
        high, tail = widened(high, spec), widened(tail, spec)
    if spec.parts == 0:
        tile = Tile(high, high, tail, tail, high)
    elif x.scales is None:
        tile = split(high, tail, dims)
    else:
        low = high
        tail_low = tail
        if spec.parts == 2:
            low = _piece(tma, pointers, real, corner, width, feature, dims.main, limit, dims)
            if dims.tail > 0:
                tail_low = _piece(tma, pointers, real, corner, width, feature + dims.main, dims.tail, limit, dims)
        tile = Tile(high, low, tail, tail_low, load_values(x.scales, None, 0, at, head, first, rows.shape[0]))
    return tile


@triton.jit
def load(
    x: Operand,
    tma: tl.tensor,
    at: Extent,
    head: tl.tensor,
    first: tl.tensor,
    count: tl.constexpr,
    feature: tl.tensor,
    dims: tl.constexpr,
    spec: tl.constexpr,
) -> Tile:
    """`count` tokens from `first`. Those past the sequence's end read as zeros, but see `_corner`."""
    rows = tl.arange(0, count)
    real = (first + rows >= 0) & (first + rows < at.length)
    return load_rows(x, tma, at, head, first, rows, real, feature, dims, spec)


@triton.jit
def _add_slice(
    total: tl.tensor, a: tl.tuple, b: tl.tuple, n: tl.tensor, dims: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    """Add slice n of `a @ b.T`. Each is (operand, descriptor, extent, head, first token)."""
    left = load(a[0], a[1], a[2], a[3], a[4], total.shape[0], n * dims.main, dims, spec)
    right = load(b[0], b[1], b[2], b[3], b[4], total.shape[1], n * dims.main, dims, spec)
    if spec.parts == 2 and dims.slices > 2:
        total += add_inner(tl.zeros_like(total), left, right, dims, spec)
    else:
        total = add_inner(total, left, right, dims, spec)
    return total


@triton.jit
def _unlifted(total: tl.tensor, a: tl.tuple, b: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    if spec.parts > 0:
        row_scale = load_values(a[0].scales, None, 0, a[2], a[3], a[4], total.shape[0])
        total = unlift(total, row_scale, load_values(b[0].scales, None, 0, b[2], b[3], b[4], total.shape[1]))
    return total


@triton.jit
def streamed(a: tl.tuple, b: tl.tuple, dims: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """`a @ b.T`, a slice of the head dim at a time."""
    total = tl.zeros((spec.block_q, spec.block_kv), tl.float32)
    for n in range(dims.slices):
        total = _add_slice(total, a, b, n, dims, spec)
    return _unlifted(total, a, b, spec)


@triton.jit
def streamed_pair(q: tl.tuple, k: tl.tuple, d_out: tl.tuple, v: tl.tuple, spec: tl.constexpr) -> tl.tuple:
    """`q @ k.T` and `d_out @ v.T`, in one pipeline where they are equally long."""
    if spec.parts < 2 and spec.k_dims.slices == spec.v_dims.slices:
        first = tl.zeros((spec.block_q, spec.block_kv), tl.float32)
        second = tl.zeros((spec.block_q, spec.block_kv), tl.float32)
        for n in range(spec.k_dims.slices):
            first = _add_slice(first, q, k, n, spec.k_dims, spec)
            second = _add_slice(second, d_out, v, n, spec.v_dims, spec)
        pair = _unlifted(first, q, k, spec), _unlifted(second, d_out, v, spec)
    else:
        pair = streamed(q, k, spec.k_dims, spec), streamed(d_out, v, spec.v_dims, spec)
    return pair


@triton.jit
def output_rows(out: Output, at: Extent, head: tl.tensor, index: tl.tensor, dims: tl.constexpr) -> tl.tensor:
    return out.data + ((at.batch.to(tl.int64) * out.size + at.start + index) * out.heads + head) * dims.dim


@triton.jit
def write(pointers: tl.tensor, real: tl.tensor, feature: tl.tensor, x: tl.tensor, limit: tl.constexpr) -> None:
    features = (feature + tl.arange(0, x.shape[1]))[None, :]
    x = x.to(pointers.dtype.element_ty)
    tl.store(pointers[:, None] + features, x, mask=real[:, None] & (features < limit))


@triton.jit
def store(
    out: Output, at: Extent, head: tl.tensor, index: tl.tensor, feature: tl.tensor, total: Sum, dims: tl.constexpr
) -> None:
    pointers = output_rows(out, at, head, index, dims)
    write(pointers, index < at.length, feature, total.main, dims.dim)
    if dims.tail > 0:
        write(pointers, index < at.length, feature + dims.main, total.tail, dims.dim)


@triton.jit
def carried(
    carry: Output, at: Extent, head: tl.tensor, index: tl.tensor, feature: tl.tensor, dims: tl.constexpr
) -> Sum:
    """Read back a slice that `store` left in float32."""
    main = read(output_rows(carry, at, head, index, dims), index < at.length, feature, dims.main, dims.dim)
    return Sum(main, tl.zeros((index.shape[0], 1), tl.float32))
