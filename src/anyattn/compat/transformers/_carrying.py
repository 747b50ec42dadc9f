"""Hooks that bring `position_ids` to attention in models that use them only for their embeddings, such as ALBERT."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor

from ._choice import NAMES, hides_positions, modules_with_indices
from ._mask import PADDING, POSITIONS, ModelMask


def carry_positions(model: Any) -> None:
    cls: Any = type(model)
    if not (hides_positions(cls) or modules_with_indices(cls)):
        return
    encoders = [child for name, child in model.named_children() if name == "encoder"]
    for module, hook in [(model, _as_keywords), *[(encoder, _into_the_mask) for encoder in encoders]]:
        if hook not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(hook, with_kwargs=True)


def _as_keywords(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Models hand unknown keywords down to their layers. A caller who brings a full mask has said all."""
    given = {**dict(zip(inspect.signature(model.forward).parameters, args)), **kwargs} if len(args) > 1 else kwargs
    positions, padding = given.get("position_ids"), given.get("attention_mask")
    if positions is None or model.config._attn_implementation not in NAMES:
        return None
    if padding is not None and not (isinstance(padding, Tensor) and padding.dim() == 2):
        return None
    return args, {**kwargs, POSITIONS: positions, PADDING: padding}


def _into_the_mask(encoder: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Some encoders' layers, such as SigLIP's, drop the keywords."""
    if kwargs.get(POSITIONS) is None or not isinstance(mask := kwargs.get("attention_mask"), ModelMask):
        return None
    return args, {**kwargs, "attention_mask": mask.told(kwargs[POSITIONS], False)}
