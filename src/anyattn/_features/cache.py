"""Appending to a KV cache, with rotary positions: the parameters, their checks and their meaning in plain PyTorch."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .arguments import float_tensor, on_device
from .lengths import owners
from .scales import FLOAT8


class Rotary(NamedTuple):
    """Turns the first `2 * pairs` features of q and the new keys."""

    cos: Tensor  # [positions, pairs]
    sin: Tensor
    interleaved: bool  # a pair is two neighbours, or else one feature of each half
    ordered: bool  # queries take successive positions, or else all that of the first new key
    starts: Tensor | None = None  # each row's first position, by default its length. Like that, contiguous int32.


class Append(NamedTuple):
    q: Tensor
    k: Tensor  # [batch, new tokens, kv_heads, dim]
    v: Tensor
    k_cache: Tensor  # [batch or pages, size, kv_heads, dim]
    v_cache: Tensor
    lengths: Tensor  # where each row's new tokens go. This and the next two are contiguous int32 on q's device.
    left_padding: Tensor | None
    pages: Tensor | None
    rotary: Rotary | None
    q_offsets: Tensor | None = None  # with these, q is packed: [tokens, heads, dim]
    new_offsets: Tensor | None = None  # and with these, k and v


def check(step: Append) -> None:
    """Everything but the values of the lengths and pages."""
    q, k, v, k_cache, v_cache, lengths, left_padding, pages, rotary, q_offsets, new_offsets = step
    batch = q.shape[0] if q_offsets is None else q_offsets.shape[0] - 1
    dim, device, cache_shape = q.shape[-1], q.device, k_cache.shape
    if v_cache.dim() != 4 or cache_shape[:3] != v_cache.shape[:3] or cache_shape[3] != dim:
        raise ValueError(
            f"k_cache has shape {tuple(cache_shape)} and v_cache {tuple(v_cache.shape)}; only their last dims may "
            f"differ, and k_cache's must be q's, {dim}"
        )
    if pages is None and cache_shape[0] < batch:
        raise ValueError(f"k_cache has {cache_shape[0]} rows; it needs one for each of q's {batch}")
    dtype = k_cache.dtype if k_cache.dtype in FLOAT8 else q.dtype
    for name, tensor, cache in (("k", k, k_cache), ("v", v, v_cache)):
        fitting = (*((batch, *k.shape[1:2]) if new_offsets is None else k.shape[:1]), *cache.shape[2:])
        if tensor.shape != fitting or not tensor.dtype == cache.dtype == dtype:
            raise ValueError(
                f"{name} is {tensor.dtype} {tuple(tensor.shape)} and its cache {cache.dtype}; to fit q and the cache "
                f"they must be {dtype}, and {name} {fitting}"
            )
        if not tensor.device == cache.device == device:
            on_device(name, tensor, device)
            on_device(f"{name}_cache", cache, device)
    if new_offsets is not None and new_offsets.shape[0] != batch + 1:
        raise ValueError(f"the new tokens have {new_offsets.shape[0]} offsets, but q has a batch of {batch}")
    starts = None if rotary is None else rotary.starts
    for name, rows in (("lengths", lengths), ("left padding", left_padding), ("pages", pages), ("positions", starts)):
        if rows is not None and rows.shape[0] != batch:
            raise ValueError(f"the cache's {name} describe {rows.shape[0]} sequences, but q has a batch of {batch}")
    if rotary is not None:
        cos, sin = float_tensor("rotary_cos", rotary.cos, device), float_tensor("rotary_sin", rotary.sin, device)
        if cos.dim() != 2 or cos.shape != sin.shape or cos.dtype != sin.dtype or not 0 < 2 * cos.shape[1] <= dim:
            raise ValueError(
                f"rotary_cos is {cos.dtype} {tuple(cos.shape)} and rotary_sin {sin.dtype} {tuple(sin.shape)}; "
                f"both must be [positions, at most {dim // 2}] of one dtype"
            )


def check_positions(step: Append) -> None:
    """That the offsets of the new tokens fit them, and the rotary tables reach each one. It reads the lengths."""
    offsets, rotary = step.new_offsets, step.rotary
    if offsets is not None and (offsets[0] < 0 or (offsets.diff() < 0).any() or offsets[-1] > step.k.shape[0]):
        raise ValueError(f"the offsets of the new tokens must rise from 0 to at most k's {step.k.shape[0]}")
    if rotary is not None and step.lengths.numel():
        starts = step.lengths if rotary.starts is None else rotary.starts
        queries = _counts(step.q, step.q_offsets) if rotary.ordered else 1
        needed = max(int((starts + count).max()) for count in (queries, _counts(step.k, offsets)))
        if needed > rotary.cos.shape[0]:
            raise ValueError(f"rotary_cos has {rotary.cos.shape[0]} positions; the new tokens need {needed}")


def used_after(step: Append) -> Tensor:
    """The number of keys that each row then holds. A row that only pads the batch starts from a negative length."""
    used = step.lengths + _counts(step.k, step.new_offsets)
    return (used if step.left_padding is None else used - step.left_padding).clamp(min=0)


def append_plainly(step: Append) -> tuple[Tensor, Tensor]:
    """Write the caches; return the rotated q and `used_after`. A token whose slot is outside them is not written."""
    q, k, v, k_cache, v_cache, lengths, _, pages, rotary, q_offsets, new_offsets = step
    row, index, written = _tokens(k, new_offsets)
    if rotary is not None:
        starts, (q_row, q_index, q_real) = lengths if rotary.starts is None else rotary.starts, _tokens(q, q_offsets)
        q = rotate(q, ((starts[q_row] + q_index * rotary.ordered) * q_real).clamp(min=0), rotary)
        k = rotate(k, ((starts[row] + index) * written).clamp(min=0), rotary)
    if k.numel() and k_cache.numel():
        count, size = k_cache.shape[:2]
        position, width = lengths[row] + index, 1 if pages is None else pages.shape[1]
        page = row if pages is None else pages[row, (position // size).clamp(0, width - 1)].long()
        written = (written & (position >= 0) & (position < width * size) & (page >= 0) & (page < count)).flatten()
        # Shapes must not depend on values, so a token that is left out repeats the write of one that is not.
        token = torch.where(written, torch.arange(written.shape[0], device=k.device), written.int().argmax())
        slots = page.flatten()[token].clamp(0, count - 1), position.flatten()[token] % size
        for stored, new in ((k_cache, k), (v_cache, v)):
            if stored.dtype in FLOAT8:  # older versions of torch cannot index it
                stored, new = stored.view(torch.uint8), new.view(torch.uint8)
            stored[slots] = torch.where(written[token, None, None], new.flatten(0, -3)[token], stored[slots])
    return q, used_after(step)


def _counts(x: Tensor, offsets: Tensor | None) -> Tensor | int:
    return x.shape[1] if offsets is None else offsets.diff()


def _tokens(x: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """For each token of x: its sequence, its index in that, and whether it is in one at all."""
    first = torch.arange(x.shape[0], device=x.device)
    if offsets is None:
        row, index = torch.broadcast_tensors(first[:, None], torch.arange(x.shape[1], device=x.device))
        return row, index, index >= 0
    row = owners(offsets[:-1], first)
    return row, first - offsets[row], (first >= offsets[0]) & (first < offsets[-1])


def rotate(x: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
    if x.dtype in FLOAT8:  # a turned pair can leave the range, and must not become NaN
        largest = torch.finfo(x.dtype).max
        return rotate(x.float(), positions, rotary).clamp(-largest, largest).to(x.dtype)
    cos, sin, width = rotary.cos[positions].unsqueeze(-2), rotary.sin[positions].unsqueeze(-2), 2 * rotary.cos.shape[1]
    turning = x[..., :width].to(torch.promote_types(x.dtype, torch.float32))
    real, imaginary = (turning[..., ::2], turning[..., 1::2]) if rotary.interleaved else turning.chunk(2, -1)
    pair = (real * cos - imaginary * sin, real * sin + imaginary * cos)
    turned = torch.stack(pair, -1 if rotary.interleaved else -2).flatten(-2).to(x.dtype)
    return turned if width == x.shape[-1] else torch.cat((turned, x[..., width:]), -1)
