"""torch's flash kernel for CPUs and its memory-efficient kernel for CUDA, behind one signature.

Operands are `[members, heads, length, dim]` with any strides and grouped heads. A mask is additive, at rank 4.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._problem import Problem

_aten = torch.ops.aten
_HAS_CPU_KERNEL = hasattr(_aten, "_scaled_dot_product_flash_attention_for_cpu")
# Before torch 2.1 the CUDA kernel takes no mask and no scale.
_HAS_CUDA_KERNEL = any(
    argument.name == "attn_bias" for argument in _aten._scaled_dot_product_efficient_attention.default._schema.arguments
)
_ALIGNMENT = 16  # elements in a row of a CUDA mask; bytes elsewhere
_LSE_ROWS = 32  # the CUDA kernel pads its LSE to a multiple of this
_GRID = 65535
CPU_KEYS_THAT_SHOW_NAN = 64  # with fewer than a vector holds, the CPU kernel turns NaN into zeros


def takes(problem: Problem, backward: bool) -> bool:
    if problem.device.kind == "cpu":
        return _HAS_CPU_KERNEL and problem.dim == problem.value_dim
    return (
        problem.device.kind == "cuda"
        and _HAS_CUDA_KERNEL
        and problem.dtype != torch.float64
        and problem.dim % 8 == problem.value_dim % 8 == 0
        and max(problem.dim, problem.value_dim) <= 1024
        and not (backward and problem.deterministic)
    )


def fits(q: Tensor, k: Tensor) -> bool:
    """The CUDA kernel has a grid axis each for members and heads, 32-bit offsets, and scratch in padded tiles."""
    if q.is_cpu:
        return _HAS_CPU_KERNEL
    members, heads, q_len, dim = q.shape
    padded = members * heads * (max(q_len, k.shape[2]) + 128) * (dim + 128)
    return max(members, heads) <= _GRID and padded < min(1 << 31, (1 << 26) + 32 * max(q.numel(), k.numel()))


def forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    shape = q.shape[:3]
    k, v, mask, q = _ungrouped(k, v, mask, causal, q)
    if q.is_cpu:
        out, lse = _aten._scaled_dot_product_flash_attention_for_cpu.default(
            q, k, v, 0.0, causal, attn_mask=mask, scale=scale
        )
    else:
        out, lse, *_ = _aten._scaled_dot_product_efficient_attention.default(
            q, k, v, mask, True, 0.0, causal, scale=scale
        )
        lse = lse[..., : q.shape[2]]
    return (out, lse) if q.shape[:3] == shape else (out.reshape(*shape, -1), lse.reshape(shape))


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    shape, kv_heads = q.shape, k.shape[1]
    k, v, mask, q, out, d_out = _ungrouped(k, v, mask, causal, q, out, d_out)
    lse = lse.reshape(q.shape[:3])
    if q.is_cpu:
        dq, dk, dv = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            d_out, q, k, v, out, lse, 0.0, causal, attn_mask=mask, scale=scale
        )
    else:
        lse = pad(lse, (0, -lse.shape[2] % _LSE_ROWS), value=torch.inf).contiguous()
        no_seed, wanted = torch.zeros((), dtype=torch.int64, device="cpu"), [True, True, True, False]
        dq, dk, dv, _ = _aten._scaled_dot_product_efficient_attention_backward.default(
            d_out, q, k, v, mask, out, lse, no_seed, no_seed, 0.0, wanted, causal, scale=scale
        )
    if dk.shape[1] != kv_heads:
        dk, dv = (tensor.unflatten(1, (kv_heads, -1)).sum(2) for tensor in (dk, dv))
    return dq.reshape(shape), dk, dv


def _ungrouped(k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, *by_query: Tensor) -> tuple[Any, ...]:
    """The operands with as many KV heads as query heads, laid out as the kernel needs them.

    The query heads of one KV head become more rows. Causality would not survive that, so there the keys are repeated.
    """
    (members, heads, rows, _), (_, kv_heads, columns, _) = by_query[0].shape, k.shape
    share = heads // kv_heads
    if share > 1 and causal:
        k, v = k.repeat_interleave(share, 1), v.repeat_interleave(share, 1)
    elif share > 1:
        by_query = tuple(tensor.reshape(members, kv_heads, share * rows, -1) for tensor in by_query)
        if mask is not None:
            mask = mask.expand(-1, max(share, mask.shape[1]), -1, -1).reshape(len(mask), -1, share * rows, columns)
    if mask is not None and not k.is_cpu:
        mask = pad(mask, (0, -columns % _ALIGNMENT))[..., :columns].expand(*by_query[0].shape[:3], columns)
    return _laid_out(k), _laid_out(v), mask, *map(_laid_out, by_query)


def _laid_out(tensor: Tensor) -> Tensor:
    if tensor.is_cpu:
        usable = tensor.stride(3) == 1 and tensor.stride(2) >= tensor.shape[3] and tensor.stride(2) < 1 << 24
        return tensor if usable else tensor.clone(memory_format=torch.contiguous_format)
    (_, heads, length, dim), (member_step, *steps) = tensor.shape, tensor.stride()
    whole_tokens = 0 < member_step <= length * heads * dim and member_step % (heads * dim) == 0  # windows overlap
    if whole_tokens and steps == [dim, heads * dim, 1] and tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    return tensor.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)
