"""`CoreAttention`, and a variant for layers that used megatron-core's own `DotProductAttention`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..transformer_engine import _visibility
from ..transformer_engine._module import add_softmax_offset, drop_extra_state
from ._call import apply_mask, attend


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
            same_lengths = query.shape[:1] == key.shape[:1]
        else:
            same_lengths = packed_seq_params.cu_seqlens_q is packed_seq_params.cu_seqlens_kv is not None
        top_left = name in ("causal", "padding_causal") and not (same_lengths or self._always_masks)
        options = _visibility.band("causal" in name, self.window_size, not top_left)
        if self._always_masks or name == "arbitrary":
            apply_mask(options, attention_mask, packed_seq_params)
        elif "padding" in name and packed_seq_params is None:
            if isinstance(attention_mask, Tensor) and attention_mask.shape[-2] != 1:
                _visibility.hide(options, attention_mask)
            elif attention_mask is not None:
                _visibility.pad(options, attention_mask)
        options["scale"] = self.softmax_scale
        return attend(self, query, key, value, options, self.attention_dropout, attention_bias, packed_seq_params)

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


class LocalCoreAttention(CoreAttention):
    """With the conventions of megatron-core's own `DotProductAttention`, which applies any mask that it is given."""

    _always_masks = True

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if isinstance(self.softmax_offset, nn.Parameter) and self.config.perform_initialization:
            self.config.init_method(self.softmax_offset)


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
