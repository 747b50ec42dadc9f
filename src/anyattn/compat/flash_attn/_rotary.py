"""flash_attn's rotary embeddings. Models import them as soon as they find that package, so the patch supplies them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._features.cache import Rotary, rotate
from ..._features.lengths import owners
from ._conventions import refuse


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
    tokens, rotary = torch.arange(x.shape[-3], device=x.device), Rotary(cos, sin, interleaved, True)
    if cu_seqlens is None:
        first = seqlen_offsets[:, None] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets
        out = rotate(x, tokens[None] + first, rotary)
    else:
        sequence = owners(cu_seqlens[:-1], tokens)
        first = seqlen_offsets[sequence] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets
        positions = (tokens - cu_seqlens[sequence] + first) * (tokens < cu_seqlens[-1])
        out = rotate(x[None], positions[None], rotary)[0]
    return x.copy_(out) if inplace else out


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


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables under the original's names, which subclasses read."""

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: None = None,
        device: Any = None,
        *,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        refuse(scale_base=scale_base, pos_idx_in_fp32=None if pos_idx_in_fp32 else False)
        self.dim, self.base, self.interleaved = dim, float(base), interleaved
        self._seq_len_cached = 0
        self._cos_cached = self._sin_cached = torch.empty(0)

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        table = self._cos_cached
        if seqlen > self._seq_len_cached or table.device != device or table.dtype != dtype:
            with torch.inference_mode(False):
                pairs = torch.arange(0, self.dim, 2, dtype=torch.float32, device=device)
                angles = torch.arange(seqlen, device=device)[:, None] / self.base ** (pairs / self.dim)
                self._cos_cached, self._sin_cached = angles.cos().to(dtype), angles.sin().to(dtype)
            self._seq_len_cached = seqlen

    def forward(
        self, qkv: Tensor, kv: Tensor | None = None, seqlen_offset: int | Tensor = 0, max_seqlen: int | None = None
    ) -> Any:
        """Turns q and k in place: `[batch, len, 3, heads, dim]`, or q and `[batch, len, 2, kv_heads, dim]`."""
        reach = max_seqlen or qkv.shape[1] + int(torch.as_tensor(seqlen_offset).max())
        self._update_cos_sin_cache(reach, qkv.device, qkv.dtype)
        for part in (qkv[:, :, 0], qkv[:, :, 1]) if kv is None else (qkv, kv[:, :, 0]):
            apply_rotary_emb(part, self._cos_cached, self._sin_cached, self.interleaved, True, seqlen_offset)
        return qkv if kv is None else (qkv, kv)


MODULES: dict[str, dict[str, object]] = {
    "flash_attn.layers": {},
    "flash_attn.layers.rotary": {
        "RotaryEmbedding": RotaryEmbedding,
        "apply_rotary_emb": apply_rotary_emb,
        "apply_rotary_emb_func": apply_rotary_emb,
    },
    "flash_attn.ops": {},
    "flash_attn.ops.triton": {},
    "flash_attn.ops.triton.rotary": {"apply_rotary": apply_rotary},
}
