"""SageAttention's functions. anyattn chooses how to round, so the arguments that say how have no effect."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ... import attention
from .._heads_first import TOP_LEFT, attend, mask_and_bias
from .._numbers import bound, real, truth
from .._offsets import packed

# `enable_gqa` comes from callers of SDPA. Heads may always be grouped.
_NO_EFFECT = frozenset("quantization_backend qk_quant_gran pv_accum_dtype smooth_k smooth_v enable_gqa".split())


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """q, k and v are `[batch, heads, len, dim]`, or with "NHD" `[batch, len, heads, dim]`.

    The output is contiguous in that layout, and the LSE is `[batch, heads, q_len]`. `is_causal` is aligned top-left.
    `attn_mask`, `scale` and `dropout_p` mean what they do in SDPA.
    """
    if tensor_layout not in ("HND", "NHD"):
        raise ValueError(f"tensor_layout is {tensor_layout!r}; it must be 'HND' or 'NHD'")
    options = _options(is_causal, sm_scale, return_lse, **kwargs)
    if attn_mask is not None and not isinstance(attn_mask, Tensor):
        raise TypeError(f"attn_mask is a {type(attn_mask).__name__}; it must be a tensor")
    band = options.pop("mask")
    if tensor_layout == "NHD":
        mask, bias = mask_and_bias(attn_mask, band)
        return attention(q, k, v, mask=mask, bias=bias, **options)
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.dim() != 4:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be [batch, heads, len, dim]")
    out, lse = attend(q, k, v, attn_mask, band, **options)
    return out.contiguous() if lse is None else (out.contiguous(), lse)


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    *,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """q, k and v are `[tokens, heads, dim]`, and the LSE is `[heads, tokens]`. It takes no `attn_mask`."""
    seqs = packed(cu_seqlens_q, cu_seqlens_k, bound("max_seqlen_q", max_seqlen_q), bound("max_seqlen_k", max_seqlen_k))
    return attention(q, k, v, seqs=seqs, **_options(is_causal, sm_scale, return_lse, **kwargs))


def sageattn_qk_int8_pv_fp16_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    quantization_backend: str = "triton",
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """`sageattn`, with this kernel's order of arguments. So are the next three."""
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask=attn_mask, **kwargs)


def sageattn_qk_int8_pv_fp16_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **kwargs)


def sageattn_qk_int8_pv_fp8_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp16",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **kwargs)


def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp32",
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **kwargs)


def _options(
    is_causal: Any, sm_scale: Any, return_lse: Any, scale: Any = None, dropout_p: Any = 0.0, **others: Any
) -> dict[str, Any]:
    for name, value in others.items():
        if value is not None and name not in _NO_EFFECT:
            raise NotImplementedError(f"anyattn's sageattention does not take {name} in this function")
    sm_scale, scale = real("sm_scale", sm_scale), real("scale", scale)
    if sm_scale is not None and scale is not None and sm_scale != scale:
        raise ValueError(f"sm_scale is {sm_scale} and scale is {scale}; they mean the same, so give one")
    return {
        "mask": TOP_LEFT if truth("is_causal", is_causal) else None,
        "scale": scale if sm_scale is None else sm_scale,
        "dropout": real("dropout_p", dropout_p) or 0.0,
        "return_lse": truth("return_lse", return_lse),
        "quantize": True,
    }
