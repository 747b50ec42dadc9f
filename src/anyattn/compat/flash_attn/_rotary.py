"""`flash_attn.layers.rotary` and `flash_attn.ops.triton.rotary`, in plain PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._features.cache import Rotary, rotate
from ..._features.lengths import owners
from ..._features.tracing import is_compiling
from ._conventions import unbind


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """x is `[batch, len, heads, dim]`, or `[tokens, heads, dim]` with `cu_seqlens`; cos is `[positions, pairs]`."""
    if x.dim() != (4 if cu_seqlens is None else 3) or cos.dim() != 2 or 2 * cos.shape[1] > x.shape[-1]:
        raise RuntimeError(
            f"x has shape {tuple(x.shape)} and cos {tuple(cos.shape)}; they must be [batch, len, heads, dim] "
            "(with cu_seqlens, [tokens, heads, dim]) and [positions, at most dim / 2]"
        )
    tokens, first = torch.arange(x.shape[-3], device=x.device), seqlen_offsets
    if cu_seqlens is None:
        positions = tokens + (first[..., None] if isinstance(first, Tensor) else first)
    else:
        sequence = owners(cu_seqlens[:-1], tokens)
        first = first[sequence] if isinstance(first, Tensor) and first.dim() else first
        positions = (tokens - cu_seqlens[sequence] + first) * (tokens < cu_seqlens[-1])
    out = rotate(x, positions, Rotary(cos.detach(), sin.detach(), interleaved, True))
    return _overwrite(x, out) if inplace else out


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turn q and k in `[batch, len, 3, heads, dim]`, or in `[batch, len, num_heads_q + 2 * kv_heads, dim]`."""
    q, k, v = unbind("qkv", qkv, 3, num_heads_q)
    tables = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary_emb(q, cos, sin, interleaved, False, seqlen_offsets)
    k = apply_rotary_emb(k, *tables, interleaved, False, seqlen_offsets)
    return _overwrite(qkv, torch.cat((q, k, v), 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Turn k in `[batch, len, 2, kv_heads, dim]`."""
    k, v = unbind("kv", kv, 2)
    return _overwrite(kv, torch.stack((apply_rotary_emb(k, cos, sin, interleaved, False, seqlen_offsets), v), 2))


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """The bare kernel: autograd does not see it, and `conjugate` turns the other way."""
    return apply_rotary_emb(x.data, cos, -sin if conjugate else sin, interleaved, inplace, seqlen_offsets, cu_seqlens)


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """A quarter turn of every pair."""
    real, imaginary = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    return torch.stack((-imaginary, real), -1 if interleaved else -2).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """With a row of the tables for each token: `[len, pairs]` or `[batch, len, pairs]`."""
    rows = torch.arange(cos.shape[:-1].numel(), device=x.device).view(cos.shape[:-1])
    x = x.to(torch.promote_types(x.dtype, cos.dtype))
    return rotate(x, rows, Rotary(cos.flatten(0, -2), sin.flatten(0, -2), interleaved, True))


class RotaryEmbedding(torch.nn.Module):
    """Keeps its buffers and tables under the original's names, which subclasses read and replace."""

    inv_freq: Tensor
    scale: Tensor | None  # xPos: how fast each pair fades with distance

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
        *,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved = dim, float(base), interleaved
        self.scale_base, self.pos_idx_in_fp32 = scale_base, pos_idx_in_fp32
        fading = (torch.arange(0, dim, 2, dtype=torch.float32, device=device) / dim + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", None if scale_base is None else fading, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return 1 / self.base ** (torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim)

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        table = self._cos_cached
        if table is not None and seqlen <= self._seq_len_cached and table.device == device and table.dtype == dtype:
            return
        with torch.inference_mode(False):
            rounded = self.pos_idx_in_fp32 and self.inv_freq.dtype != torch.float32  # by `model.half()`
            rates = self._compute_inv_freq(device) if rounded else self.inv_freq.to(device)
            positions = torch.arange(seqlen, dtype=rates.dtype, device=rates.device)[:, None]
            turn = torch.stack(((positions * rates).cos(), (positions * rates).sin()))
            if self.scale is not None and self.scale_base is not None:
                size = self.scale.to(rates.device) ** ((positions - seqlen // 2) / self.scale_base)
                self._cos_k_cached, self._sin_k_cached = (turn / size).to(dtype)
                turn = turn * size
            self._cos_cached, self._sin_cached = turn.to(dtype)
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Turns q and k in place: in qkv, or in q and `[batch, len, 2, kv_heads, dim]`."""
        if max_seqlen is not None or not isinstance(seqlen_offset, Tensor):
            self._update_cos_sin_cache(int(max_seqlen or qkv.shape[1] + seqlen_offset), qkv.device, qkv.dtype)
        elif self._cos_cached is None or seqlen_offset.is_cpu:  # on a GPU, as in the original, the tables must reach
            self._update_cos_sin_cache(qkv.shape[1] + int(seqlen_offset.max()), qkv.device, qkv.dtype)
        for_q = self._cos_cached, self._sin_cached
        for_k = for_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *for_q, *for_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *for_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *for_k, self.interleaved, seqlen_offset)


def _overwrite(x: Tensor, value: Tensor) -> Tensor:
    """Autograd forbids this for a leaf, or a view from `unbind` or `split`. Those are written unseen."""
    if not (is_compiling() and x.requires_grad and (x.is_leaf or x._base is not None)):  # a compiler cannot try
        try:
            return x.copy_(value)
        except RuntimeError:
            pass
    x.data.copy_(value.detach())
    return value
