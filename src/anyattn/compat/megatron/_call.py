"""Turns a layer's config and `packed_seq_params` into a call of `anyattn.attention`."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from ..transformer_engine import _layouts, _lengths, _visibility
from ..transformer_engine._context import Context, context_of


def apply_mask(options: dict[str, Any], attention_mask: Tensor | None, packed: Any) -> None:
    if attention_mask is not None:
        if packed is not None:
            raise ValueError("attention_mask came with packed_seq_params, which already define the mask; pass None")
        _visibility.hide(options, attention_mask)


def attend(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
    dropout: float,
    bias: Tensor | None,
    packed: Any,
) -> Tensor:
    """The forward pass of our classes and of megatron-core's patched one. `options` holds the scale and the masks."""
    config, layout = module.config.__dict__, "sbhd"
    context = None
    if config["context_parallel_size"] > 1 or (packed is not None and _names_its_group(packed)):
        context = _context(module, packed)
    if context is not None and (bias is not None or _visibility.is_dense(options)):
        name = "attention_mask" if bias is None else "attention_bias"
        raise NotImplementedError(f"{name} is not supported with context parallelism; pass None")
    if packed is not None:
        layout = packed.qkv_format or layout
        if layout == "thd":
            slots = (packed.cu_seqlens_q_padded, packed.cu_seqlens_kv_padded)
            offsets = (packed.cu_seqlens_q, packed.cu_seqlens_kv, *slots, packed.max_seqlen_q, packed.max_seqlen_kv)
            options["seqs"] = _lengths.packed(*offsets)
        elif packed.cu_seqlens_q is not None:
            options["seqs"] = _lengths.padded(packed.cu_seqlens_q, packed.cu_seqlens_kv)
    if bias is not None:
        if layout == "thd":
            raise NotImplementedError("attention_bias is not supported with packed input")
        options["bias"] = bias
    if softcap := config.get("attn_logit_softcapping"):
        options["softcap"] = softcap
    if config.get("softmax_type", "vanilla") != "vanilla":
        options["sinks"] = module.softmax_offset.to(q.device)
    if config.get("deterministic_mode") or config.get("batch_invariant_mode"):
        options["deterministic"] = True
    if config.get("qk_clip") or config.get("log_max_attention_logit"):
        largest = _layouts.max_logit(q, k, v, layout, options, context)
        before = getattr(module, "current_max_attn_logits", None)
        module.current_max_attn_logits = largest if before is None else torch.maximum(before, largest)
    if not (dropout and module.training):
        return _layouts.attend(q, k, v, layout, options, context)
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    # Tensor-parallel ranks hold different heads, so they must draw from different streams.
    tracked = q.is_cuda and not config["sequence_parallel"] and get_cuda_rng_tracker().is_initialized()
    with get_cuda_rng_tracker().fork() if tracked else contextlib.nullcontext():
        return _layouts.attend(q, k, v, layout, {**options, "dropout": dropout}, context)


def _names_its_group(packed: Any) -> bool:
    return getattr(packed, "cp_group", None) is not None or getattr(packed, "local_cp_size", None) is not None


def _context(module: Any, packed: Any) -> Context | None:
    config, comm_type = module.config, getattr(module, "cp_comm_type", None)
    group = getattr(packed, "cp_group", None)
    if group is None:
        size = getattr(packed, "local_cp_size", None)
        if (config.context_parallel_size if size is None else size) == 1:
            return None
        if size is not None:
            raise ValueError(f"packed_seq_params has local_cp_size {size} and no cp_group; it needs both")
        group = getattr(getattr(module, "pg_collection", None), "hcp" if comm_type == "a2a+p2p" else "cp", None)
    if group is None:
        from megatron.core.parallel_state import get_context_parallel_group, get_hierarchical_context_parallel_groups

        group = get_hierarchical_context_parallel_groups() if comm_type == "a2a+p2p" else get_context_parallel_group()
    layout = getattr(config, "attention_cp_layout", "zigzag")
    return context_of(group, comm_type, layout == "zigzag")
