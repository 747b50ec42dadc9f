"""Patches megatron-core's stock attention classes, and so every subclass of them."""

from __future__ import annotations

import copy
import functools
from types import ModuleType
from typing import Any

from torch import Tensor

from .._patching import Patcher, patch
from ..transformer_engine import _visibility
from ._call import apply_mask, attend


def supply(patcher: Patcher) -> None:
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
        apply_mask(options, attention_mask, packed_seq_params)
        options["scale"] = self.softmax_scale * (softmax.scale or 1)  # the softmax's scale undoes layer scaling
        return attend(self, query, key, value, options, self.attention_dropout.p, attention_bias, packed_seq_params)

    patcher.set(module.DotProductAttention, "__init__", __init__)
    patcher.set(module.DotProductAttention, "forward", forward)
