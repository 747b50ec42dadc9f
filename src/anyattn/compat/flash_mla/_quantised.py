"""Sparse decoding over caches whose rows carry their own scales. Only the chosen rows are dequantised."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from ... import attention
from .._offsets import cached

_ROWS = 1 << 16  # dequantised at a time, so that scratch memory does not grow with the batch
_QUANTISED = 512  # values in a row


def _e4m3(stored: Tensor) -> Tensor:
    return stored.view(torch.float8_e4m3fn).float()


def _scaled(values: Tensor, scales: Tensor) -> Tensor:
    """Each scale covers an equal run of the values."""
    return values.unflatten(-1, (scales.shape[-1], _QUANTISED // scales.shape[-1])).mul_(scales[..., None]).flatten(-2)


def _v32(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """512 e4m3 values, four float32 scales, and any rotary values in bfloat16."""
    latent = _scaled(_e4m3(rows[..., :512]), rows[..., 512:528].view(torch.float32)).to(dtype)
    return latent if rows.shape[-1] == 528 else torch.cat((latent, rows[..., 528:].view(torch.bfloat16).to(dtype)), -1)


def _v41(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """512 e4m3 values and 16 e8m0 scales."""
    return _scaled(_e4m3(rows[..., :512]), (rows[..., 512:].float() - 127).exp2()).to(dtype)


def _v41_fp4(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """512 e2m1 values, the even ones in the low half of a byte, and 32 e4m3 scales."""
    codes = torch.stack((rows[..., :256] & 15, rows[..., :256] >> 4), -1).flatten(-2)
    # Moved to the places of e4m3's fields, a code means a 64th of its value.
    return _scaled(_e4m3((codes & 7) << 2 | (codes & 8) << 4), 64 * _e4m3(rows[..., 256:])).to(dtype)


class Format(NamedTuple):
    dim: int
    size: int  # of a row, in bytes
    read: Callable[[Tensor, torch.dtype], Tensor]


_V32 = Format(576, 656, _v32)
_CURRENT = {"V32": _V32, "V41": Format(512, 528, _v41), "V41_FP4": Format(512, 288, _v41_fp4)}
# FlashMLA documents V4.1's rows for its current kernels alone, and on the legacy side 528 bytes can mean two formats.
_LEGACY = {"V32": _V32}
_NAMED = {"V32": _V32, "V32_NO_ROPE": Format(512, 528, _v32)}


def format_of(name: str, cache: Tensor, dim: int, kv_format: str | None, legacy: bool) -> Format:
    if kv_format is not None and kv_format not in _NAMED:
        raise NotImplementedError(f"kv_format is {kv_format!r}; anyattn's flash_mla takes {' and '.join(_NAMED)}")
    known = {kv_format: _NAMED[kv_format]} if kv_format else _LEGACY if legacy else _CURRENT
    for each in known.values():
        if (each.dim, each.size) == (dim, cache.shape[-1]):
            return each
    sizes = ", ".join(f"{key} ({each.size} bytes at dim {each.dim})" for key, each in known.items())
    raise NotImplementedError(
        f"{name} has rows of {cache.shape[-1]} bytes at head dim {dim}; with kv_format={kv_format!r} and "
        f"use_legacy={legacy}, anyattn's flash_mla reads {sizes}"
    )


def over_rows(
    q: Tensor, cache: Tensor, form: Format, width: int, slots: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """As `over_slots`. Each query becomes a sequence of its own, whose keys are its chosen rows."""
    slots = slots.flatten(0, 1).sort(descending=True).values  # hidden ones go last, beyond the sequence's length
    stored, step, outs, lses = cache.view(torch.uint8), max(_ROWS // max(slots.shape[1], 1), 1), [], []
    for queries, chosen in zip(q.flatten(0, 1)[:, None].split(step), slots.split(step)):
        seqs, chosen = cached((chosen >= 0).sum(1, dtype=torch.int32), None), chosen.clamp(min=0).long()
        keys = form.read(stored[chosen // cache.shape[1], chosen % cache.shape[1]], q.dtype)
        out, lse = attention(queries, keys, keys[..., :width], seqs=seqs, return_lse=True, **options)
        outs.append(out)
        lses.append(lse)
    return torch.cat(outs)[:, 0].unflatten(0, q.shape[:2]), torch.cat(lses)[..., 0].unflatten(0, q.shape[:2]).mT
