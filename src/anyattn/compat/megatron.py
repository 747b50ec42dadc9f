"""A `core_attention` module for megatron-core, a helper that puts it into a spec, and a patch of the stock ones."""

from __future__ import annotations

import contextlib
import copy
import functools
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ._patching import Patcher, patch
from .transformer_engine import _layouts, _visibility
from .transformer_engine._context import Context, context_of
from .transformer_engine._module import add_softmax_offset, drop_extra_state

__all__ = ["CoreAttention", "replace_core_attention"]

Spec = TypeVar("Spec")


class CoreAttention(nn.Module):
    """For the `core_attention` slot of a layer spec, with the arguments and conventions of `TEDotProductAttention`.

    So `attention_mask` counts for the mask types `padding` and `arbitrary` and is ignored for the others.
    """

    _always_masks = False
    softmax_offset: Tensor | None

    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: Any,
        attention_type: str = "self",
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        k_channels: int | None = None,
        v_channels: int | None = None,
        num_splits: int | None = None,
        cp_comm_type: str | None = None,
        pg_collection: Any = None,
    ) -> None:
        """The head dims come from the tensors, and anyattn chooses its own `num_splits`."""
        super().__init__()
        self.config, self.layer_number = config, layer_number
        self.attn_mask_type, self.attention_type = attn_mask_type, attention_type
        self.softmax_scale, self.window_size = softmax_scale, _window(config, layer_number)
        self.attention_dropout = config.attention_dropout if attention_dropout is None else attention_dropout
        self.cp_comm_type, self.pg_collection = cp_comm_type, pg_collection
        self.current_max_attn_logits: Tensor | None = None
        on_gpu = torch.cuda.is_available() and not config.use_cpu_initialization
        heads = config.num_attention_heads // config.tensor_model_parallel_size
        zeros = torch.zeros(heads, dtype=config.params_dtype, device="cuda" if on_gpu else "cpu")
        add_softmax_offset(self, getattr(config, "softmax_type", "vanilla"), zeros)
        if isinstance(self.softmax_offset, nn.Parameter):
            from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes

            set_tensor_model_parallel_attributes(self.softmax_offset, True, 0, 1)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
        num_splits: int | None = None,
        bf16_backward: bool | None = None,
    ) -> Tensor:
        """`[s, b, heads, dim]` gives `[s, b, heads * dim]`; packed, `[t, heads, dim]` gives `[t, heads * dim]`."""
        name = (attn_mask_type or self.attn_mask_type).name
        if packed_seq_params is None:
            same_lengths = query.shape[0] == key.shape[0]
        else:
            same_lengths = packed_seq_params.cu_seqlens_q is packed_seq_params.cu_seqlens_kv is not None
        top_left = name in ("causal", "padding_causal") and not (same_lengths or self._always_masks)
        options = _visibility.band("causal" in name, self.window_size, not top_left)
        if self._always_masks or name == "arbitrary":
            _apply_mask(options, attention_mask, packed_seq_params)
        elif "padding" in name and packed_seq_params is None:
            if isinstance(attention_mask, Tensor) and attention_mask.shape[-2] != 1:
                _visibility.hide(options, attention_mask)
            elif attention_mask is not None:
                _visibility.pad(options, attention_mask)
        options["scale"] = self.softmax_scale
        return _attend(self, query, key, value, options, self.attention_dropout, attention_bias, packed_seq_params)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        drop_extra_state(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        if not isinstance(self.softmax_offset, nn.Parameter):
            return {}
        from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

        groups = {}
        if metadata and "dp_cp_group" in metadata:
            groups = {"tp_group": getattr(self.pg_collection, "tp", None), "dp_cp_group": metadata["dp_cp_group"]}
        state = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(state, prefix, {"softmax_offset": 0}, sharded_offsets, **groups)


class _LocalCoreAttention(CoreAttention):
    """With the conventions of megatron-core's own `DotProductAttention`, which applies any mask that it is given."""

    _always_masks = True

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if isinstance(self.softmax_offset, nn.Parameter) and self.config.perform_initialization:
            self.config.init_method(self.softmax_offset)


_SUCCESSORS = {
    "TEDotProductAttention": CoreAttention,
    "Gemma4TEDotProductAttention": CoreAttention,
    "DotProductAttention": _LocalCoreAttention,
    "Gemma4DotProductAttention": _LocalCoreAttention,
}


def replace_core_attention(spec: Spec) -> Spec:
    """Put anyattn into each `core_attention` slot of a layer spec, a block spec or a list of them, and return it.

    Each layer keeps the mask conventions of the class that it had.
    """
    slots = _slots(spec)
    if not slots:
        raise ValueError(f"spec is a {type(spec).__name__} with no core_attention slot; pass a layer or block spec")
    successors = [_successor(holder.core_attention) for holder in slots]
    for holder, successor in zip(slots, successors):
        holder.core_attention = successor
    return spec


def _slots(spec: Any) -> list[Any]:
    if isinstance(spec, (list, tuple)):
        return [slot for each in spec for slot in _slots(each)]
    if isinstance(spec, type):
        return []
    if hasattr(spec, "core_attention"):
        return [spec]
    names = ("layer_specs", "submodules", "self_attention", "cross_attention")
    return _slots([getattr(spec, name) for name in names if getattr(spec, name, None) is not None])


def _successor(current: Any) -> Any:
    if current is None or (isinstance(current, type) and issubclass(current, CoreAttention)):
        return current or CoreAttention
    name = getattr(current, "__name__", repr(current))
    if name not in _SUCCESSORS:
        raise ValueError(
            f"core_attention is {name}, whose own logic would be lost by replacing it; call"
            " anyattn.patch('megatron') instead, which serves subclasses as they are"
        )
    return _SUCCESSORS[name]


def _window(config: Any, layer_number: int) -> tuple[int, int] | None:
    if getattr(getattr(config, "text_config", None), "use_bidirectional_attention", None) == "vision":
        raise NotImplementedError(
            "use_bidirectional_attention='vision' needs Megatron-Bridge's own attention class: leave the spec as it is"
            " and call anyattn.patch('megatron')"
        )
    window = config.window_size
    if not window:
        return None
    if isinstance(window, int):  # Megatron-Bridge's Gemma: a count of keys, and a pattern of layers
        pattern = getattr(config, "interleaved_attn_pattern", None)
        if not pattern:
            raise ValueError(f"window_size is {window}; without interleaved_attn_pattern it must be (left, right)")
        if isinstance(pattern[0], str):
            slides = pattern[layer_number - 1] == "sliding_attention"
        else:
            slides = (layer_number - 1) % sum(pattern) < pattern[0]
        return (window - 1, 0) if slides else None
    skip = getattr(config, "window_attn_skip_freq", None)
    slides = skip is None or (layer_number % skip != 0 if isinstance(skip, int) else skip[layer_number - 1])
    return window if slides else None


def _apply_mask(options: dict[str, Any], attention_mask: Tensor | None, packed: Any) -> None:
    if attention_mask is not None:
        if packed is not None:
            raise ValueError("attention_mask came with packed_seq_params, which already define the mask; pass None")
        _visibility.hide(options, attention_mask)


def _attend(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
    dropout: float,
    bias: Tensor | None,
    packed: Any,
) -> Tensor:
    """What our classes and the patched local class share. `options` holds the scale and the masks."""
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
            lengths = (packed.cu_seqlens_q, packed.cu_seqlens_kv, *slots, packed.max_seqlen_q, packed.max_seqlen_kv)
            options["seqs"] = _visibility.packed(*lengths, split=context is not None)
        elif packed.cu_seqlens_q is not None:
            options["seqs"] = _visibility.padded(packed.cu_seqlens_q, packed.cu_seqlens_kv)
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


def _patch(patcher: Patcher) -> None:
    patcher.on_undo(patch("transformer_engine").undo)  # TEDotProductAttention is a subclass of that library's class
    local = "megatron.core.transformer.dot_product_attention"
    patcher.when_imported(local, lambda module: _take_over(patcher, module))


def _take_over(patcher: Patcher, module: ModuleType) -> None:
    """Serve megatron-core's unfused class, and let it take packed input and context parallelism."""
    construct = module.DotProductAttention.__init__

    @functools.wraps(construct)
    def __init__(self: Any, config: Any, *arguments: Any, **keywords: Any) -> None:
        unsplit = copy.copy(config)
        unsplit.context_parallel_size = 1
        construct(self, unsplit, *arguments, **keywords)
        self.config, self.cp_comm_type = config, keywords.get("cp_comm_type")

    def forward(
        self: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        # Like the original, it goes by the constructor's mask type, which Gemma 4's subclass relies on.
        softmax = self.scale_mask_softmax
        options = _visibility.band("causal" in self.attn_mask_type.name, getattr(softmax, "window_size", None), True)
        _apply_mask(options, attention_mask, packed_seq_params)
        options["scale"] = self.softmax_scale * (softmax.scale or 1)  # layer scaling divides, and the softmax undoes it
        return _attend(self, query, key, value, options, self.attention_dropout.p, attention_bias, packed_seq_params)

    patcher.set(module.DotProductAttention, "__init__", __init__)
    patcher.set(module.DotProductAttention, "forward", forward)
