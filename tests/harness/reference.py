"""Dense attention, one sequence at a time, in the dtype of its inputs. It is slow and meant to be read.

It shares nothing with the backends but the dropout hash and the fields of `Sequences` and `Mask`.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from anyattn._call import Side
from anyattn._features.dropout import draw_seed, kept
from anyattn._features.sequences import Sequences
from anyattn._features.visibility import Mask, as_mask


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    seqs: Sequences | None = None,
    mask: Mask | Tensor | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi: Tensor | None = None,
    score: Any = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    kv_scale: tuple[Any, Any] | None = None,
    quantize: bool = False,
    deterministic: bool | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """`anyattn.attention` without its checks. After the same `torch.manual_seed` it drops the same weights."""
    seqs = Sequences.from_padding() if seqs is None else seqs
    mask = Mask() if mask is None else as_mask(mask)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    left, right = window or (None, None)
    seed = draw_seed(q.device) if dropout else None
    q_side, kv_side = seqs._sides(torch.device("cpu"))
    packed = q_side.packed
    q, k, v = q[None] if packed else q, k.to(q.dtype), v.to(q.dtype)
    if seqs._pages is not None:
        pages = seqs._pages.to(k.device).long().clamp(0, len(k) - 1)
        k, v = k[pages].flatten(1, 2), v[pages].flatten(1, 2)
    elif packed:
        k, v = k[None], v[None]
    (batch, rows, heads, _), columns, device = q.shape, k.shape[1], q.device
    k, v = (tensor.repeat_interleave(heads // max(1, k.shape[2]), 2) for tensor in (k, v))
    out = q.new_zeros((batch, rows, heads, v.shape[3]))
    lse = q.new_full((batch, heads, rows), -torch.inf, dtype=torch.promote_types(q.dtype, torch.float32))
    count = len(q_side.starts) - 1 if packed else batch
    head = torch.arange(heads, device=device)[:, None, None]

    for n, own_rows, own_columns in zip(range(count), _spans(q_side, count, rows), _spans(kv_side, count, columns)):
        b, kv_b = 0 if packed else n, 0 if kv_side.packed else n
        row, column = (
            torch.arange(rows, device=device)[own_rows, None],
            torch.arange(columns, device=device)[own_columns],
        )
        i, j = row - own_rows.start, column - own_columns.start
        position = i + len(j) - len(i)
        address = (torch.full((1, 1, 1, 1), b, device=device), head[None], row[None, None], column[None, None, None])

        keys, values = k[kv_b, own_columns], v[kv_b, own_columns]
        if kv_scale is not None:
            keys, values = (_scaled(x, factor, n) for x, factor in zip((keys, values), kv_scale))
        scores = _rounded(torch.matmul, q[b, own_rows].transpose(0, 1), keys.permute(1, 2, 0)) * scale
        if softcap is not None:
            scores = softcap * _rounded(torch.tanh, scores / softcap)
        if bias is not None:
            scores = scores + bias.expand(batch, heads, rows, columns)[b, :, own_rows, own_columns]
        if alibi is not None:
            scores = scores - alibi.expand(count, heads)[n, :, None, None] * (position - j).abs()

        if score is not None and scores.numel():
            lacks_half = torch.__version__ < "2.4" and scores.is_cpu and scores.dtype == torch.float16
            changed = score(scores[None].to(torch.float32 if lacks_half else scores.dtype, copy=True), *address)
            changed = changed.half() if lacks_half else changed
            scores = (changed + 0 * scores.nan_to_num(0, 0, 0)[None])[0]  # it may ignore the score

        def shown_by(mask: Mask, n=n, b=b, i=i, j=j, position=position, address=address, own=(own_rows, own_columns)):
            visible = torch.ones((heads, len(i), len(j)), dtype=torch.bool, device=device)
            visible &= (mask._band.top_low <= j - i) & (j - i <= mask._band.top_high)
            visible &= (mask._band.bottom_low <= j - position) & (j - position <= mask._band.bottom_high)
            for kind, tensors, numbers, function in mask._terms if len(i) and len(j) else ():
                given = [tensor.to(device) for tensor in tensors]
                last = given[0][n] if given and kind in ("prefix", "chunks") else numbers and numbers[-1]
                if kind == "prefix":
                    visible &= (j <= position) | (j < last)
                elif kind == "chunks":
                    visible &= (j + last) // numbers[0] == (position + last) // numbers[0]
                elif kind == "spans":
                    ids = given[0].view(-1, columns)
                    ids = ids[n % len(ids), own[1]]
                    span = ((ids != ids.roll(1)) | (ids < 0)).cumsum(0)
                    together = (span[position.clamp(min=0)] == span) & (position >= 0)
                    visible &= together | ((j <= position) & (j >= position - last))
                elif kind == "intervals":
                    start, stop = (edge.expand(batch, rows)[b, own[0], None] for edge in given)
                    visible &= (start <= j) & (j < stop)
                elif kind == "selected":
                    lists = given[0].expand(batch, -1, -1, -1)[b, :, own[0]].long()
                    visible &= (lists[..., None] == j).any(2).repeat_interleave(heads // len(lists), 0)
                elif kind == "tensor":
                    layout = given[0].expand(batch, heads, -(-rows // numbers[0]), -(-columns // numbers[1]))
                    visible &= layout[b, head, address[2][0] // numbers[0], address[3][0] // numbers[1]]
                elif kind == "any":
                    visible &= shown_by(function[0]) | shown_by(function[1])
                elif kind == "none":
                    visible &= ~shown_by(function[0])
                else:
                    visible &= function(*address).expand(1, *visible.shape)[0]
            return visible

        visible = shown_by(mask)
        if causal:
            visible &= j <= position
        if left is not None:
            visible &= j >= position - left
        if right is not None:
            visible &= j <= position + right
        scores = scores.masked_fill(~visible, -torch.inf)

        if sinks is not None:
            scores = torch.cat((scores, sinks[:, None, None].expand(heads, len(i), 1)), -1)
        empty = (scores == -torch.inf).all(-1, keepdim=True)
        scores = scores.masked_fill(empty, 0)
        weights = _rounded(lambda x: x.softmax(-1), scores).masked_fill(empty, 0)[..., : len(j)]
        if seed is not None:
            weights = weights * kept(seed, dropout, *address)[0] / (1 - dropout if dropout < 1 else 1)
        out[b, own_rows] = _rounded(torch.matmul, weights.to(v.dtype), values.transpose(0, 1)).transpose(0, 1)
        lse[b, :, own_rows] = scores.to(lse.dtype).logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)

    out, lse = (out[0], lse[0]) if packed else (out, lse)
    return (out, lse) if return_lse else out


def _scaled(x: Tensor, factor: Any, sequence: int) -> Tensor:
    """One sequence's `[tokens, heads, dim]`, whose KV heads have been repeated."""
    if isinstance(factor, Tensor):
        factor = torch.atleast_2d(factor)
        factor = factor[sequence % len(factor)].repeat_interleave(x.shape[1] // factor.shape[1])[:, None]
    return (x * factor).to(x.dtype)


def _rounded(operation: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """A 16-bit operation works in float32 and rounds once. Spelt out for CPUs, where an old torch lacks it."""
    if operands[0].is_cpu and operands[0].dtype == torch.float16:
        return operation(*(operand.float() for operand in operands)).half()
    return operation(*operands)


def _spans(side: Side, count: int, size: int) -> list[slice]:
    starts = [0] * count if side.starts is None else _listed(side.starts)
    if side.used is not None:
        return [slice(start, start + used) for start, used in zip(starts, _listed(side.used))]
    return list(map(slice, starts, starts[1:] if side.packed else [size] * count))


def _listed(tensor: Tensor) -> list[int]:
    """Inside torch.func, an old torch has no `tolist`."""
    return [int(number) for number in tensor.cpu()]
