"""The attention functions of `xformers.ops.fmha`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..... import merge
from ....._features.autocast import autocast_for
from ...._numbers import real
from ._translate import attend
from .attn_bias import AttentionBias


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Attention on `[B, M, K]`, `[B, M, H, K]` or `[B, M, G, H, K]`, with dropout probability `p`."""
    if op is not None:
        wants_packed_lse(op)
    out = _attend(query, key, value, attn_bias, p, scale, False)[0]
    return out if output_dtype is None else out.to(output_dtype)


def memory_efficient_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """The same without autograd."""
    with torch.no_grad():
        return memory_efficient_attention(query, key, value, attn_bias, p, scale, op=op, output_dtype=output_dtype)


def memory_efficient_attention_forward_requires_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the LSE for `memory_efficient_attention_backward`, without autograd."""
    with torch.no_grad():
        return memory_efficient_attention_partial(
            query, key, value, attn_bias, p, scale, op=op, output_dtype=output_dtype or query.dtype
        )


def memory_efficient_attention_partial(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The output, widened to float32 by default, and the LSE `[B, (G,) H, M]`, for `merge_attentions`."""
    _refuse_dropout(p)
    packed = wants_packed_lse(op)
    out, lse = _attend(query, key, value, attn_bias, p, scale, True)
    if not packed and hasattr(attn_bias, "q_seqinfo"):
        rows = [lse[0, ..., start:stop].movedim(-1, 0) for start, stop in attn_bias.q_seqinfo.intervals()]  # type: ignore[union-attr]
        lse = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-torch.inf).movedim(1, -1)
    return out.to(output_dtype or lse.dtype), lse


def memory_efficient_attention_backward(
    grad: Tensor,
    output: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`(dq, dk, dv)`. It runs the forward pass again.

    `output` and `lse` may be merged over more keys than these, as in ring attention: the result is these keys' part.
    """
    wants_packed_lse(op)
    dq, dk, dv = gradients(grad, output, lse, query, key, value, attn_bias, p, scale)
    return dq, dk, dv


def gradients(
    grad: Tensor,
    output: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any,
    p: float,
    scale: float | None,
    of_bias: bool = False,
) -> tuple[Tensor, ...]:
    _refuse_dropout(p)
    inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value, attn_bias)[: 3 + of_bias]]
    q, k, v, bias = (*inputs, attn_bias)[:4]
    with torch.enable_grad():
        own_output, own_lse = _attend(q, k, v, bias, p, scale, True)
    if not grad.shape == output.shape == own_output.shape:
        raise ValueError(
            f"grad has shape {tuple(grad.shape)} and output {tuple(output.shape)}; both must be {own_output.shape}"
        )
    with torch.no_grad():
        # What the merge of this part with the rest would send back to it.
        share = (own_lse - _packed_lse(lse, own_lse, attn_bias)).exp().masked_fill(own_lse.isinf(), 0)
        rows = (*query.shape[:-1], 1)
        d_output = grad * share.movedim(-1, 1).reshape(rows)
        d_lse = (d_output * (own_output.to(share.dtype) - output)).sum(-1)
        d_lse = d_lse.reshape(share.movedim(-1, 1).shape).movedim(1, -1)
    return torch.autograd.grad((own_output, own_lse), inputs, (d_output.to(query.dtype), d_lse))


def merge_attentions(
    attn_split: Tensor | Sequence[Tensor],
    lse_split: Tensor | Sequence[Tensor],
    write_lse: bool = True,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Attention over all the keys, from the results of `memory_efficient_attention_partial` over each part."""
    grouped = len(attn_split) > 0 and attn_split[0].dim() == 5
    outs = [out.flatten(2, 3) if grouped else out for out in attn_split]
    if output_dtype is not None:
        outs = [out.to(torch.promote_types(out.dtype, output_dtype)) for out in outs]
    out, lse = merge(outs, [lse.flatten(1, 2) if grouped else lse for lse in lse_split])
    if grouped:
        out, lse = out.view(attn_split[0].shape), lse.reshape(lse_split[0].shape)
    return out.to(output_dtype or out.dtype), lse if write_lse else None


def _attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Any, p: float, scale: float | None, return_lse: bool
) -> tuple[Tensor, Any]:
    if (cast := autocast_for(query)) is not None and cast != query.dtype == key.dtype == value.dtype:
        with torch.autocast(query.device.type, enabled=False):  # the original computes in the query's dtype
            return _attend(query, key, value, bias, p, scale, return_lse)
    try:
        out, lse = attend(
            query, key, value, bias, scale=real("scale", scale), dropout=real("p", p), return_lse=return_lse
        )
    except TypeError as error:
        refuse_quantised(key, value)
        raise ValueError(str(error)) from None
    return out, None if lse is None else lse.reshape(query.shape[0], *(query.shape[2:-1] or (1,)), query.shape[1])


def refuse_quantised(key: Tensor, value: Tensor) -> None:
    if key.dtype == value.dtype == torch.int32:
        raise NotImplementedError("key and value are int32: a quantised cache is not supported") from None


def wants_packed_lse(op: object) -> bool:
    """Check `op`, an operator or a pair of them, and read the forward one's layout."""
    stages = op if isinstance(op, (tuple, list)) and len(op) == 2 else (op,)
    for stage in stages:
        # By name, since an installed xformers may have made it before the patch.
        if stage is not None and not any(base.__name__ == "AttentionOpBase" for base in getattr(stage, "__mro__", ())):
            raise ValueError(f"op is {op!r}; it must be None, an operator class of xformers or a pair of them")
    return getattr(stages[0], "VARLEN_LSE_PACKED", True)


def _refuse_dropout(p: float) -> None:
    if p != 0:
        raise NotImplementedError(f"p is {p}; dropout needs memory_efficient_attention, which keeps its seed")


def _packed_lse(lse: Tensor, like: Tensor, bias: Any) -> Tensor:
    """An LSE in either of the original's layouts, perhaps with a padded last dim, in the shape of `like`."""
    given = tuple(lse.shape)
    if hasattr(bias, "q_seqinfo") and lse.shape[0] == len(bias.q_seqinfo.seqstart_py) - 1 > 1:
        rows = [row[..., : stop - start] for row, (start, stop) in zip(lse, bias.q_seqinfo.intervals())]
        lse = torch.cat(rows, dim=-1).unsqueeze(0)
    lse = lse[..., : like.shape[-1]]
    if lse.shape != like.shape:
        raise ValueError(f"lse has shape {given}; it must be {tuple(like.shape)}")
    return lse
