"""`flash_attn.modules.mha` for one device. Its parameters have the original's names, so checkpoints load."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from ... import masks
from ._conventions import attend
from ._fa2 import flash_attn_with_kvcache
from ._layout import Layout, attend_in
from ._rotary import RotaryEmbedding


@dataclasses.dataclass
class InferenceParams:
    """Of `flash_attn.utils.generation`: each layer's cache, and where the next tokens go."""

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0
    batch_size_offset: int = 0
    key_value_memory_dict: dict[Any, Tensor] = dataclasses.field(default_factory=dict)
    lengths_per_sample: Tensor | None = None

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        self.max_seqlen, self.max_batch_size, self.seqlen_offset = max_seqlen, max_batch_size, 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()


def get_alibi_slopes(nheads: int) -> list[float]:
    power = 1 << (nheads.bit_length() - 1)
    steps = [*range(2, 2 * power + 1, 2), *range(1, 2 * (nheads - power), 2)]
    return [2 ** (-4 * step / power) for step in steps]


class _Inner(nn.Module):
    alibi_slopes: Tensor | None

    def __init__(
        self,
        causal: bool = False,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
        alibi_slopes: Tensor | None = None,
        window_size: tuple[int, int] = (-1, -1),
        deterministic: bool = False,
    ) -> None:
        super().__init__()
        self.causal, self.softmax_scale, self.drop = causal, softmax_scale, nn.Dropout(attention_dropout)
        self.window_size, self.deterministic = window_size, deterministic
        self.register_buffer("alibi_slopes", alibi_slopes, persistent=False)

    def _attend(self, q: Tensor, kv: Tensor, causal: bool | None, layout: Layout, keep: Tensor | None = None) -> Tensor:
        scores = self.softmax_scale, self.causal if causal is None else causal, self.window_size, None
        options: dict[str, Any] = {"dropout": self.drop.p * self.training, "alibi": self.alibi_slopes}
        options["deterministic"] = self.deterministic or None
        k, v = kv.unbind(-3)
        if keep is None:
            return attend_in(layout, q, k, v, scores, **options)
        return attend(q, k, v, scores, mask=keep.bool()[:, None, None], **options)


class FlashSelfAttention(_Inner):
    def __init__(
        self,
        causal: bool = False,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
        window_size: tuple[int, int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
    ) -> None:
        super().__init__(causal, softmax_scale, attention_dropout, alibi_slopes, window_size, deterministic)

    def forward(
        self, qkv: Tensor, causal: bool | None = None, cu_seqlens: Tensor | None = None, max_seqlen: int | None = None
    ) -> Tensor:
        layout = Layout(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
        return self._attend(qkv[..., 0, :, :], qkv[..., 1:, :, :], causal, layout)


class FlashCrossAttention(_Inner):
    def forward(
        self,
        q: Tensor,
        kv: Tensor,
        causal: bool | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        cu_seqlens_k: Tensor | None = None,
        max_seqlen_k: int | None = None,
    ) -> Tensor:
        return self._attend(q, kv, causal, Layout(cu_seqlens, cu_seqlens_k, max_seqlen, max_seqlen_k))


class SelfAttention(_Inner):
    def forward(self, qkv: Tensor, causal: bool | None = None, key_padding_mask: Tensor | None = None) -> Tensor:
        return self._attend(qkv[:, :, 0], qkv[:, :, 1:], causal, Layout(), key_padding_mask)


class CrossAttention(_Inner):
    def forward(
        self, q: Tensor, kv: Tensor, causal: bool | None = None, key_padding_mask: Tensor | None = None
    ) -> Tensor:
        if key_padding_mask is None or not (self.causal if causal is None else causal):
            return self._attend(q, kv, causal, Layout(), key_padding_mask)
        # The diagonal ends at each row's count of keys.
        keep = key_padding_mask.bool()
        options: dict[str, Any] = {"dropout": self.drop.p * self.training}
        stop = torch.arange(1 - q.shape[1], 1, device=q.device) + keep.sum(-1, keepdim=True)
        mask = masks.intervals(torch.zeros_like(stop), stop) & keep[:, None, None]
        k, v = kv.unbind(-3)
        return attend(q, k, v, (self.softmax_scale, False, None, None), mask=mask, **options)


class MHA(nn.Module):
    """`fused_bias_fc` and `checkpointing` save the original time and memory, and change no result."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_heads_kv: int | None = None,
        cross_attn: bool = False,
        qkv_proj_bias: bool = True,
        out_proj_bias: bool = True,
        dropout: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        layer_idx: int | None = None,
        dwconv: bool = False,
        rotary_emb_dim: int = 0,
        rotary_emb_base: float = 10000.0,
        rotary_emb_scale_base: float | None = None,
        rotary_emb_interleaved: bool = False,
        use_alibi: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        fused_bias_fc: bool = False,
        use_flash_attn: bool = False,
        return_residual: bool = False,
        checkpointing: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.embed_dim, self.num_heads, self.num_heads_kv = embed_dim, num_heads, num_heads_kv or num_heads
        if embed_dim % num_heads or num_heads % self.num_heads_kv:
            raise ValueError(
                f"embed_dim {embed_dim}, num_heads {num_heads} and num_heads_kv {num_heads_kv} must divide"
            )
        self.head_dim, self.rotary_emb_dim, self.layer_idx = embed_dim // num_heads, rotary_emb_dim, layer_idx
        self.cross_attn, self.causal, self.dwconv, self.use_flash_attn = cross_attn, causal, dwconv, use_flash_attn
        self.return_residual, self.checkpointing = return_residual, checkpointing
        widths = {"q": embed_dim, "kv": 2 * self.num_heads_kv * self.head_dim}
        joined = {"qkv": sum(widths.values())}
        for name, width in (widths if cross_attn else joined).items():
            self.add_module(f"W{name}", nn.Linear(embed_dim, width, qkv_proj_bias, device, dtype))
        for name, width in ({} if not dwconv else joined if self.num_heads_kv == num_heads else widths).items():
            self.add_module(
                f"dwconv_{name}", nn.Conv1d(width, width, 3, padding=2, groups=width, device=device, dtype=dtype)
            )
        if rotary_emb_dim:
            turn = rotary_emb_base, rotary_emb_interleaved, rotary_emb_scale_base
            self.rotary_emb = RotaryEmbedding(rotary_emb_dim, *turn, device)
        slopes = torch.tensor(get_alibi_slopes(num_heads), device=device) if use_alibi else None
        self.inner_attn, self.inner_cross_attn = (
            kind(causal, softmax_scale, dropout, alibi_slopes=slopes, window_size=window_size)
            for kind in (
                (FlashSelfAttention, FlashCrossAttention) if use_flash_attn else (SelfAttention, CrossAttention)
            )
        )
        self.out_proj = nn.Linear(embed_dim, embed_dim, out_proj_bias, device, dtype)

    def allocate_inference_cache(self, batch_size: int, max_seqlen: int, dtype: Any = None) -> Tensor:
        return self.out_proj.weight.new_empty(batch_size, max_seqlen, 2, self.num_heads_kv, self.head_dim, dtype=dtype)

    def forward(
        self,
        x: Tensor,
        x_kv: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        mixer_subset: Any = None,
        inference_params: Any = None,
        **kwargs: Any,
    ) -> Any:
        if cu_seqlens is not None and (self.dwconv or self.rotary_emb_dim or not self.use_flash_attn):
            raise ValueError("cu_seqlens needs use_flash_attn, and neither dwconv nor rotary_emb_dim")
        if key_padding_mask is not None and self.use_flash_attn:
            raise ValueError("key_padding_mask is for use_flash_attn=False; otherwise pack the tokens")
        if inference_params is not None and (self.dwconv or cu_seqlens is not None or key_padding_mask is not None):
            raise ValueError("inference_params takes no dwconv, cu_seqlens or key_padding_mask")
        q, kv = self._project(x, x_kv, mixer_subset)
        if self.use_flash_attn:
            kwargs.update(cu_seqlens=cu_seqlens, max_seqlen=max_seqlen)
        else:
            kwargs.update(key_padding_mask=key_padding_mask)
        if inference_params is not None:
            context = self._continue(q, kv, inference_params)
        else:
            q, kv = self.rotary_emb(q, kv) if self.rotary_emb_dim else (q, kv)
            if self.cross_attn or self.num_heads_kv != self.num_heads:
                if cu_seqlens is not None and x_kv is None:
                    kwargs = {"cu_seqlens_k": cu_seqlens, "max_seqlen_k": max_seqlen, **kwargs}
                context = self.inner_cross_attn(q, kv, **kwargs)
            else:
                context = self.inner_attn(torch.cat((q.unsqueeze(-3), kv), -3), **kwargs)
        out = self.out_proj(context.flatten(-2))
        return (out, x) if self.return_residual else out

    def _project(self, x: Tensor, x_kv: Tensor | None, subset: Any) -> tuple[Tensor, Tensor]:
        layers: Any = self._modules
        if self.cross_attn:
            q, kv = layers["Wq"](x if subset is None else x[:, subset]), layers["Wkv"](x if x_kv is None else x_kv)
        elif x_kv is None and subset is None:
            q, kv = self._convolved("qkv", layers["Wqkv"](x)).tensor_split([self.embed_dim], -1)
        else:
            raise ValueError("x_kv and mixer_subset are for cross_attn")
        q, kv = self._convolved("q", q), self._convolved("kv", kv)
        return q.unflatten(-1, (-1, self.head_dim)), kv.unflatten(-1, (2, -1, self.head_dim))

    def _convolved(self, name: str, x: Tensor) -> Tensor:
        """Over each token and the two before it."""
        layer = self._modules.get(f"dwconv_{name}")
        return x if layer is None else layer(x.mT)[..., :-2].mT

    def _continue(self, q: Tensor, kv: Tensor, params: Any) -> Tensor:
        caches, inner, first = params.key_value_memory_dict, self.inner_cross_attn, params.batch_size_offset
        if self.layer_idx is None:
            raise ValueError("inference_params needs layer_idx in the constructor")
        if self.layer_idx not in caches:
            caches[self.layer_idx] = self.allocate_inference_cache(params.max_batch_size, params.max_seqlen, kv.dtype)
        lengths = params.seqlen_offset if params.lengths_per_sample is None else params.lengths_per_sample[: len(q)]
        q, kv = self.rotary_emb(q, kv, lengths, params.max_seqlen) if self.rotary_emb_dim else (q, kv)
        operands = *caches[self.layer_idx][first : first + len(q)].unbind(2), *kv.unbind(2)
        options: dict[str, Any] = {
            name: getattr(inner, name) for name in ("softmax_scale", "causal", "window_size", "alibi_slopes")
        }
        return flash_attn_with_kvcache(q, *operands, cache_seqlens=lengths, **options)  # type: ignore[misc]
