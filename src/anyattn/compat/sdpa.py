"""torch's `scaled_dot_product_attention` and `varlen_attn`."""

from __future__ import annotations

import math
import warnings
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import masks
from .._api import attention
from .._features.sequences import Sequences
from ._offsets import packed
from ._patching import Patcher
from ._torch_first import torch_is_better

__all__ = ["scaled_dot_product_attention", "varlen_attn"]

_TOP_LEFT = masks.band(None, 0, align="top_left")
_BOTTOM_RIGHT = masks.band(None, 0)
_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
_TORCHS_KERNEL = torch._C.DispatchKey.CompositeImplicitAutograd


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As torch's: `[..., heads, len, dim]` of any rank from 2, with `is_causal` aligned top-left.

    `attn_mask` is bool (True keeps), additive, or a `CausalBias`. A mask and `is_causal` are intersected.
    """
    band = _TOP_LEFT if is_causal else None
    if attn_mask is not None and type(attn_mask) is not Tensor and hasattr(attn_mask, "seq_len_kv"):
        band, attn_mask = _causal_bias(attn_mask, is_causal, query, key), None
    q_shape, k_shape, v_shape = query.shape, key.shape, value.shape
    rank = len(q_shape)
    try:
        if 2 < rank == len(k_shape) == len(v_shape) and q_shape[0] == k_shape[0] == v_shape[0] and v_shape[-1]:
            if rank == 4 and k_shape[1] == v_shape[1] and (enable_gqa or q_shape[1] == k_shape[1]) and q_shape[3]:
                return _rank_4(query, key, value, attn_mask, band, dropout_p, scale)
            if rank == 3 and attn_mask is None and q_shape[2]:
                q, k, v = query.unsqueeze(2), key.unsqueeze(2), value.unsqueeze(2)
                return _attend(q, k, v, None, band, dropout_p, scale).squeeze(2)
        return _any_rank(query, key, value, attn_mask, band, dropout_p, scale, enable_gqa)
    except (TypeError, ValueError) as error:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (query, key, value))
        raise RuntimeError(f"scaled_dot_product_attention on {shapes}: {error}") from error


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Any, band: Any, dropout: float, scale: float | None) -> Tensor:
    """On `[batch, len, heads, dim]`."""
    bias, causal = None, False
    if band is _BOTTOM_RIGHT or (band is not None and q.shape[1] == k.shape[1]):
        band, causal = None, True
    if mask is None:
        mask = band
    elif mask.dtype != torch.bool:
        mask, bias = band, mask
    elif band is not None:
        mask = band & mask
    return attention(q, k, v, causal=causal, mask=mask, bias=bias, dropout=dropout, scale=scale)


def _rank_4(q: Tensor, k: Tensor, v: Tensor, mask: Any, band: Any, dropout: float, scale: float | None) -> Tensor:
    # Like torch's, the result is laid out as the query is, and programs rely on that to `view` it.
    heads_first = q.is_contiguous()
    if heads_first and (mask is None or mask.dim() <= 2) and k.is_contiguous() and v.is_contiguous():
        (batch, heads, q_len, dim), (_, kv_heads, kv_len, key_dim), (_, _, v_len, v_dim) = q.shape, k.shape, v.shape
        if heads == kv_heads:
            # With each head as an item of the batch, neither the result nor the gradients need a copy.
            items = batch * heads
            q, k, v = q.view(items, q_len, 1, dim), k.view(items, kv_len, 1, key_dim), v.view(items, v_len, 1, v_dim)
            return _attend(q, k, v, mask, band, dropout, scale).view(batch, heads, q_len, v_dim)
    out = _attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, band, dropout, scale).transpose(1, 2)
    return out.contiguous() if heads_first else out


def _any_rank(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, band: Any, dropout: float, scale: float | None, grouped: bool
) -> Tensor:
    rank = max(q.dim(), k.dim(), v.dim())
    if min(q.dim(), k.dim(), v.dim()) < (3 if grouped else 2):
        raise ValueError("query, key and value need a rank of 2 or more, and with enable_gqa 3 or more")
    if mask is not None and mask.dim() > rank:
        raise ValueError(f"attn_mask has shape {tuple(mask.shape)}; it must broadcast to the scores, of rank {rank}")
    value_dim = v.shape[-1]
    if q.shape[-1] == k.shape[-1] == 0 or value_dim == 0:
        scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
        q, k, v = (torch.nn.functional.pad(tensor, (0, 1)) for tensor in (q, k, v))
    if rank == 3 and not grouped:
        # As a batch rather than as heads, the result needs no copy.
        q, k, v = (_raised(tensor, 3).unsqueeze(1) for tensor in (q, k, v))
        mask = None if mask is None else _raised(mask, 3).unsqueeze(1)
    q, k, v = (_raised(tensor, max(rank, 4)) for tensor in (q, k, v))
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    counts = q.shape[-3], k.shape[-3], v.shape[-3]
    heads = counts[0] if grouped else torch.broadcast_shapes(*((count,) for count in counts))[0]
    kv_heads = math.lcm(*counts[1:])
    q = _merged(q, batch, heads)
    k, v = _merged(k, batch, kv_heads), _merged(v, batch, kv_heads)
    if mask is not None and mask.dim() > 4:
        alike = all(size == 1 for size in mask.shape[:-3])
        mask = _merged(mask, mask.shape[:-3] if alike else batch, mask.shape[-3])
    elif mask is not None and mask.dim() == 4 and len(batch) > 1 and mask.shape[0] != 1:
        mask = _merged(mask, batch, mask.shape[-3])
    out = _rank_4(q, k, v, mask, band, dropout, scale)
    lead = (*batch, heads) if rank > 3 else (batch[0] * heads,)[: rank - 2]
    return out[..., :value_dim].reshape(*lead, q.shape[2], value_dim).contiguous()


def _raised(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(None,) * (rank - tensor.dim())] if tensor.dim() < rank else tensor


def _merged(tensor: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """`[..., some heads, rows, columns]` -> `[product of batch, heads, rows, columns]`, as a view where one exists."""
    if tensor.shape[-3] not in (1, heads):
        tensor = tensor.repeat_interleave(heads // max(tensor.shape[-3], 1), -3)
    shape = (heads, *tensor.shape[-2:])
    return tensor.expand(*batch, *shape).reshape(math.prod(batch), *shape)


def _causal_bias(bias: Any, is_causal: bool, query: Tensor, key: Tensor) -> masks.Mask:
    if is_causal:
        raise ValueError("a CausalBias cannot be combined with is_causal=True")
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return _TOP_LEFT
    if (bias.seq_len_q, bias.seq_len_kv) != (query.shape[-2], key.shape[-2]):
        raise RuntimeError(
            f"attn_mask is a CausalBias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, "
            f"but there are {query.shape[-2]} and {key.shape[-2]}"
        )
    return _BOTTOM_RIGHT


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Any,
    max_q: int,
    max_k: int,
    is_causal: bool = False,
    return_aux: Any = None,
    *,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    """As `torch.nn.attention.varlen.varlen_attn` of any release: `[tokens, heads, dim]`, aligned bottom-right.

    Grouped heads work with or without `enable_gqa`. `num_splits=1` asks for reproducible bits.
    """
    if seqused_k is None and block_table is None:
        seqs = packed(cu_seq_q, cu_seq_k, max_q, max_k)
    else:
        seqs = Sequences.from_offsets(
            cu_seq_q, cu_seq_k, kv_used=seqused_k, pages=block_table, max_q_len=max_q, max_kv_len=max_k
        )
    left, right = window_size
    return_lse = return_aux is not None and return_aux.lse
    result = attention(
        query,
        key,
        value,
        seqs=seqs,
        causal=is_causal,
        window=(None if left < 0 else left, None if right < 0 else right),
        scale=scale,
        deterministic=num_splits == 1 or None,
        return_lse=return_lse,
    )
    return (result[0], result[1].detach().masked_fill(result[1] == -math.inf, math.inf)) if return_lse else result


def _varlen_attn_out(out: Tensor, *args: Any, **kwargs: Any) -> Any:
    with torch.no_grad():
        result = varlen_attn(*args, **kwargs)
        return (out.copy_(result[0]), result[1]) if isinstance(result, tuple) else out.copy_(result)


def _kernel(*args: Any, **kwargs: Any) -> Tensor:
    """What the operator runs once it is patched. A program that leans on torch's plain operators keeps them."""
    query = args[0]
    if (
        (type(query) is not Tensor and hasattr(query, "__tensor_flatten__"))  # DTensor and the like
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or (not torch._C._get_flash_sdp_enabled() and _asks_for_second_derivatives(args[:3]))
        or torch_is_better(*args, **kwargs)
    ):
        return _OPERATOR._op_dk(_TORCHS_KERNEL, *args, **kwargs)  # `decompose`, less its host time
    return scaled_dot_product_attention(*args, **kwargs)


def _asks_for_second_derivatives(operands: tuple[Tensor, ...]) -> bool:
    """A program does that by choosing the math backend alone."""
    alone = torch._C._get_math_sdp_enabled() and not torch._C._get_mem_efficient_sdp_enabled()
    return alone and any(tensor.requires_grad for tensor in operands)


def _patch(patcher: Patcher) -> None:
    # Replacing the operator's kernel, not the Python function, reaches every reference to it, C++ callers included.
    libraries = [torch.library.Library("aten", "IMPL")]

    def remove() -> None:
        library = libraries.pop()
        if hasattr(library, "_destroy"):  # before torch 2.1, losing the last reference does it
            library._destroy()

    patcher.on_undo(remove)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key in ("CPU", "AutogradCPU", "CUDA", "AutogradCUDA"):
            libraries[0].impl("scaled_dot_product_attention", _kernel, key)

    def edit_bias(module: ModuleType) -> None:
        original = module.CausalBias._dispatch

        def dispatch(*args: Any, **kwargs: Any) -> Tensor:
            # torch.jit.trace records the operator, and cannot record our kernels.
            return (original if torch.jit.is_tracing() else scaled_dot_product_attention)(*args, **kwargs)

        patcher.set(module.CausalBias, "_dispatch", staticmethod(dispatch))

    def edit_varlen(module: ModuleType) -> None:
        names = {"varlen_attn": varlen_attn, "varlen_attn_out": _varlen_attn_out}
        patcher.replace(module, {name: call for name, call in names.items() if hasattr(module, name)})

    patcher.when_imported("torch.nn.attention.bias", edit_bias)
    patcher.when_imported("torch.nn.attention.varlen", edit_varlen)
