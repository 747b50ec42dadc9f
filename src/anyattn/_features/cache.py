"""Appending to a KV cache, with rotary positions: the parameters, their checks and their meaning in plain PyTorch."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .arguments import float_tensor, on_device


class Rotary(NamedTuple):
    """Turns the first `2 * pairs` features of q and the new keys."""

    cos: Tensor  # [positions, pairs]
    sin: Tensor
    interleaved: bool  # a pair is two neighbours, or else one feature of each half
    ordered: bool  # queries take successive positions, or else all that of the first new key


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


def check(step: Append) -> None:
    """Everything but the values of the lengths and pages."""
    q, k, v, k_cache, v_cache, lengths, left_padding, pages, rotary = step
    (batch, _, _, dim), device, cache_shape = q.shape, q.device, k_cache.shape
    if v_cache.dim() != 4 or cache_shape[:3] != v_cache.shape[:3] or cache_shape[3] != dim:
        raise ValueError(
            f"k_cache has shape {tuple(cache_shape)} and v_cache {tuple(v_cache.shape)}; only their last dims may "
            f"differ, and k_cache's must be q's, {dim}"
        )
    if pages is None and cache_shape[0] < batch:
        raise ValueError(f"k_cache has {cache_shape[0]} rows; it needs one for each of q's {batch}")
    for name, tensor, cache in (("k", k, k_cache), ("v", v, v_cache)):
        fitting = (batch, *k.shape[1:2], *cache.shape[2:])
        if tensor.shape != fitting or not tensor.dtype == cache.dtype == q.dtype:
            raise ValueError(
                f"{name} is {tensor.dtype} {tuple(tensor.shape)} and its cache {cache.dtype}; to fit q and the cache "
                f"they must be {q.dtype}, and {name} {fitting}"
            )
        if not tensor.device == cache.device == device:
            on_device(name, tensor, device)
            on_device(f"{name}_cache", cache, device)
    for name, rows in (("lengths", lengths), ("left padding", left_padding), ("pages", pages)):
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
    """That the rotary tables reach every new token. It reads the lengths."""
    if step.rotary is not None and step.lengths.numel():
        needed = int(step.lengths.max()) + max(step.k.shape[1], step.q.shape[1] if step.rotary.ordered else 1)
        if needed > step.rotary.cos.shape[0]:
            raise ValueError(f"rotary_cos has {step.rotary.cos.shape[0]} positions; the new tokens need {needed}")


def used_after(step: Append) -> Tensor:
    """The number of keys that each row then holds."""
    used = step.lengths + step.k.shape[1]
    return used if step.left_padding is None else used - step.left_padding


def append_plainly(step: Append) -> tuple[Tensor, Tensor]:
    """Write the caches; return the rotated q and `used_after`."""
    q, k, v, k_cache, v_cache, lengths, _, pages, rotary = step
    positions = lengths[:, None] + torch.arange(k.shape[1], device=q.device)
    if rotary is not None:
        steps = torch.arange(q.shape[1] if rotary.ordered else 1, device=q.device)
        q, k = rotate(q, lengths[:, None] + steps, rotary), rotate(k, positions, rotary)
    if pages is None:
        slots = torch.arange(q.shape[0], device=q.device)[:, None], positions
    else:
        slots = pages.gather(1, positions // k_cache.shape[1]).long(), positions % k_cache.shape[1]
    k_cache[slots], v_cache[slots] = k, v
    return q, used_after(step)


def rotate(x: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
    cos, sin, width = rotary.cos[positions].unsqueeze(2), rotary.sin[positions].unsqueeze(2), 2 * rotary.cos.shape[1]
    turning = x[..., :width].to(torch.promote_types(x.dtype, torch.float32))
    real, imaginary = (turning[..., ::2], turning[..., 1::2]) if rotary.interleaved else turning.chunk(2, -1)
    pair = (real * cos - imaginary * sin, real * sin + imaginary * cos)
    turned = torch.stack(pair, -1 if rotary.interleaved else -2).flatten(-2).to(x.dtype)
    return turned if width == x.shape[-1] else torch.cat((turned, x[..., width:]), -1)
