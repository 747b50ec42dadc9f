"""The attention calls of a transformers model, seen by running it on a few tokens without any weights."""

from __future__ import annotations

import inspect
from functools import cache, partial
from typing import Any, Callable, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only
from transformers.masking_utils import sdpa_mask

from .shape import Layer

_NAME = "anyattn-explain"
_OWN_ATTENTION = "its layers compute attention by themselves"
_TOKENS = 8
_LARGE = 1 << 19  # elements
_FAR = (1 << 20) + 1  # a position beyond any window, and inside a chunk


def attention_calls(config: Any) -> list[Layer]:
    """Raises `ValueError` for a model with no attention, or with some that cannot be seen."""
    seen: list[Layer] = []

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
        seen.append(_layer(module, query, key, value, *args, **options))
        return query.new_zeros(query.shape[0], query.shape[2], query.shape[1], value.shape[3]), None

    transformers.AttentionInterface.register(_NAME, attend)
    transformers.AttentionMaskInterface.register(_NAME, _mask)
    try:
        text = config.get_text_config()
        model = _build(text if type(text) in transformers.MODEL_MAPPING else config)
        with torch.no_grad(), _WithoutWeights():
            model(**_inputs(model))
    finally:
        for interface in (transformers.AttentionInterface, transformers.AttentionMaskInterface):
            del interface._global_mapping[_NAME]
    if not seen:
        named = any(word in type(part).__name__ for part in model.modules() for word in ("Attention", "Attn"))
        raise ValueError(_OWN_ATTENTION if named else "it has no attention layers")
    return seen


def _build(config: Any) -> Any:
    config._experts_implementation = "eager"  # the others run only on some devices and dtypes
    auto = transformers.AutoModel if type(config) in transformers.MODEL_MAPPING else transformers.AutoModelForCausalLM
    try:
        with torch.device("meta"):
            return auto.from_config(config, attn_implementation=_NAME, trust_remote_code=False).float().eval()
    except KeyError as error:  # from a table of attention classes
        if error.args == (_NAME,):
            raise ValueError(_OWN_ATTENTION) from None
        raise


def _inputs(model: Any) -> dict[str, Tensor]:
    """Text alone, if the model takes text."""
    config, taken = model.config, inspect.signature(model.forward).parameters
    ids = torch.ones(1, _TOKENS, dtype=torch.int64)
    inputs = {name: ids for name in ("input_ids", "decoder_input_ids") if name in taken}
    if "input_ids" in inputs:
        return inputs
    if "pixel_values" in taken:
        size = config.image_size if isinstance(config.image_size, (list, tuple)) else [config.image_size] * 2
        inputs["pixel_values"] = torch.zeros(1, config.num_channels, *size)
    elif "input_features" in taken:
        inputs["input_features"] = torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions)
    elif "input_values" in taken:
        inputs["input_values"] = torch.zeros(1, 16000)
    return inputs


class _Mask(NamedTuple):
    causal: bool
    window: int | None
    chunked: bool = False


def _mask(**options: Any) -> Tensor:
    """The usual bool mask, with the function that it was made from."""
    options.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    mask: Any = sdpa_mask(**options)
    mask.read = cache(partial(_read, options["mask_function"]))
    return mask


def _read(function: Callable[..., Tensor]) -> _Mask:
    """From the keys that two neighbouring queries see."""
    zero, keys = torch.tensor(0), torch.arange(_FAR + 3)
    rows = [function(zero, zero, torch.tensor(row), keys).expand(keys.shape) for row in (_FAR, _FAR + 1)]
    first, following = (int(row.int().argmax()) for row in rows)
    causal = not rows[0][_FAR + 1]
    return _Mask(causal, _FAR - first if following == first + 1 else None, 0 < first == following)


def _layer(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, *_: Any, **options: Any
) -> Layer:
    if attention_mask is None:
        causal, window = options.get("is_causal"), options.get("sliding_window")
        mask = _Mask(bool(module.is_causal if causal is None else causal), window and window - 1)
    elif hasattr(attention_mask, "read"):
        mask = attention_mask.read()
    else:
        raise ValueError("its layers make masks of their own")
    return Layer(
        query.shape[1],
        key.shape[1],
        query.shape[3],
        value.shape[3],
        softcap=options.get("softcap"),
        bias=options.get("position_bias") is not None,
        **mask._asdict(),
    )


class _WithoutWeights(TorchDispatchMode):
    """Weights and large results stay on the meta device. Other results are real zeros, which a router can read."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in tree_flatten((args, kwargs))[0] if isinstance(each, Tensor)]

        def on(device: str) -> dict[str, Any]:
            return {**kwargs, "device": torch.device(device)} if "device" in kwargs else kwargs

        if not any(tensor.is_meta or _is_large(tensor) for tensor in tensors):
            return func(*args, **on("cpu"))
        if func.is_view or (all(tensor.is_meta for tensor in tensors) and "device" not in kwargs):
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return args[0]
        args, kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), (args, on("meta")))
        found = func(*args, **kwargs)
        return tree_map_only(Tensor, lambda x: x if _is_large(x) else torch.zeros_like(x, device="cpu"), found)


def _is_large(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.numel() > _LARGE
