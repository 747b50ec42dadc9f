"""What the patch changes in transformers: its registries, its default, its mask functions and its batching."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import warnings
import weakref
from types import ModuleType
from typing import Any, Callable

import torch

from .. import _tally
from .._patching import Patcher
from ._carrying import carry_positions
from ._choice import FLASH_NAME, NAME, NAMES, PAGED_NAME, REPLACED, name_for, obstacle, replaced_attention
from ._mask import ModelMask, attention_mask
from ._pattern import FACTORIES, Made
from ._sparse import spare_dense_masks


def supply(patcher: Patcher, forward: Callable[..., Any]) -> None:
    def register(interface: Any, name: str, function: Any) -> None:
        interface.register(name, function)
        patcher.on_undo(lambda: interface._global_mapping.pop(name, None))

    def in_models(module: Any) -> None:
        # Releases before 4.53 have no mask registry, and would leave padding unmasked.
        if hasattr(module, "ALL_ATTENTION_FUNCTIONS") and importlib.util.find_spec("transformers.masking_utils"):
            for name in NAMES:
                register(module.AttentionInterface, name, _paged(forward) if name == PAGED_NAME else forward)
            _Default(patcher, module)

    def in_masks(module: Any) -> None:
        for name in (NAME, FLASH_NAME):
            register(module.AttentionMaskInterface, name, attention_mask)
        _edit_masks(patcher, module)

    patcher.when_imported("transformers.modeling_utils", in_models)
    patcher.when_imported("transformers.masking_utils", in_masks)
    for model in ("gemma4", "gemma4_unified"):
        patcher.when_imported(f"transformers.models.{model}.modeling_{model}", lambda m: _allow_any_mask(patcher, m))
    patcher.when_imported(
        "transformers.generation.continuous_batching.continuous_api", lambda module: _edit_batching(patcher, module)
    )


class _Default:
    """Takes part in each model's choice of attention. Undoing gives a model that named none its usual one back."""

    def __init__(self, patcher: Patcher, module: Any) -> None:
        self._configs: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        patcher.on_undo(self._undo)
        model = module.PreTrainedModel
        if hasattr(model, "_check_and_adjust_attn_implementation"):
            check, post_init = model._check_and_adjust_attn_implementation, model.post_init

            def checked(instance: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> Any:
                def usual(name: Any) -> Any:
                    return check(instance, name, *args, **kwargs)

                name = self._choose(type(instance), instance.config, attn_implementation, usual)
                if name in NAMES:
                    carry_positions(instance)
                    spare_dense_masks(patcher, type(instance))
                return name

            def with_its_layers(instance: Any) -> None:
                post_init(instance)
                if instance.config._attn_implementation in NAMES:
                    carry_positions(instance)

            patcher.set(model, "_check_and_adjust_attn_implementation", checked)
            patcher.set(model, "post_init", with_its_layers)
        else:  # transformers 4.53
            autoset = model._autoset_attn_implementation.__func__

            def set_in(cls: type, config: Any, *args: Any, **kwargs: Any) -> Any:
                def usual(name: Any) -> Any:
                    config._attn_implementation = name
                    return autoset(cls, config, *args, **kwargs)._attn_implementation

                requested = config._attn_implementation_internal
                name = self._choose(cls, config, requested, usual)
                if requested in NAMES and name in NAMES:
                    usual(requested)  # which hands the name to the configs inside
                config._attn_implementation = name
                return config

            patcher.set(model, "_autoset_attn_implementation", classmethod(set_in))
        config = module.PreTrainedConfig if hasattr(module, "PreTrainedConfig") else module.PretrainedConfig
        remove = config._remove_keys_not_serialized

        def remove_ours_too(instance: Any, d: dict[str, Any]) -> None:
            d.pop(REPLACED, None)
            remove(instance, d)

        patcher.set(config, "_remove_keys_not_serialized", remove_ours_too)

    def _choose(self, cls: type, config: Any, requested: Any, usual: Callable[[Any], Any]) -> Any:
        if requested is not None and requested not in NAMES:
            return usual(requested)
        named = requested is not None and replaced_attention(config) is None
        found = obstacle(cls, config, requested is not None)
        if found is not None:
            leaves = found.fatal or requested is None
            name = usual(None) if leaves else NAME
            if found.reason:
                _tally.left[f"{config.model_type} models left to transformers ({found.reason})"] += 1
            if named:
                warnings.warn(f"anyattn does not serve {cls.__name__}: {found.reason}", stacklevel=2)
            return name
        if requested is None:
            if (before := usual(None)) not in ("sdpa", "eager"):
                return before
            vars(config)[REPLACED], self._configs[id(config)] = before, config
        return name_for(cls, config, requested)

    def _undo(self) -> None:
        for config in list(self._configs.values()):
            before = vars(config).pop(REPLACED, None)
            if config._attn_implementation in NAMES:
                config._attn_implementation_internal = before


def _edit_masks(patcher: Patcher, module: ModuleType) -> None:
    edits = {name: _recording(getattr(module, name)) for name in FACTORIES if hasattr(module, name)}
    for name, function in vars(module).items():
        if name.startswith("create_") and name.endswith("_mask") and ("causal" in name or "bidirectional" in name):
            edits[name] = _telling(function)
    patcher.replace(module, edits)
    _allow_any_mask(patcher, module)


def _allow_any_mask(patcher: Patcher, module: ModuleType) -> None:
    """In a module that looks for "flash" in the name only to refuse the masks that a flash kernel would drop."""
    if (is_flash := getattr(module, "is_flash_attention_requested", None)) is None:
        return

    def drops_masks(config: Any = None, requested_attention_implementation: Any = None, **kwargs: Any) -> bool:
        name = requested_attention_implementation if config is None else config._attn_implementation
        return name != FLASH_NAME and is_flash(config, requested_attention_implementation, **kwargs)

    patcher.set(module, "is_flash_attention_requested", drops_masks)


def _recording(factory: Any) -> Any:
    name, parameters = factory.__name__, tuple(inspect.signature(factory).parameters)

    @functools.wraps(factory)
    def record(*args: Any, **kwargs: Any) -> Made:
        return Made(factory(*args, **kwargs), name, (*args, *[kwargs[x] for x in parameters if x in kwargs]))

    return record


def _telling(create: Any) -> Any:
    """transformers looks for documents only with no cache and no padding, and most models make a cache in training."""
    parameters = tuple(inspect.signature(create).parameters)

    @functools.wraps(create)
    def tell(*args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(parameters, args)), **kwargs}
        # `generate` makes the masks of a static cache ahead of the model, which then asks again.
        mask = (
            given["attention_mask"] if isinstance(given.get("attention_mask"), ModelMask) else create(*args, **kwargs)
        )
        if not isinstance(mask, ModelMask):
            return mask
        return mask.told(given.get("position_ids"), given.get("encoder_hidden_states") is not None)

    return tell


def _edit_batching(patcher: Patcher, module: Any) -> None:
    """Continuous batching gives offsets, in place of a dense mask, only to an attention with "flash" in its name."""
    manager = module.ContinuousBatchingManager
    if (switch := getattr(manager, "switch_to_cb_friendly_attn", None)) is None:
        return

    def switch_from_ours(instance: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != NAME:
            return switch(instance, model, *args, **kwargs)
        with contextlib.suppress(ValueError):  # of a model that refuses any such name
            model.set_attn_implementation(FLASH_NAME)
        if model.config._attn_implementation != FLASH_NAME:
            _tally.left[f"{model.config.model_type} models left to transformers (in continuous batching)"] += 1
            model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
        switch(instance, model, *args, **kwargs)
        instance._original_attn_impl = NAME

    patcher.set(manager, "switch_to_cb_friendly_attn", switch_from_ours)
    processor = module.ContinuousBatchProcessor
    for name in ("__init__", "reset"):
        if name in vars(processor):
            patcher.set(processor, name, _awaited(vars(processor)[name]))


def _awaited(clear: Callable[..., None]) -> Callable[..., None]:
    """transformers 5.17 clears its inputs on one stream, and uploads the first batch on another without waiting.

    It does so for an attention with "flash" in its name. On a busy card the clearing comes last, and wipes the prompts.
    """

    @functools.wraps(clear)
    def clear_and_wait(processor: Any, *args: Any, **kwargs: Any) -> None:
        clear(processor, *args, **kwargs)
        if processor.model_device.type == "cuda":
            torch.cuda.synchronize(processor.model_device)

    return clear_and_wait


def _paged(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Under this name the attention function, and not the layer, reads and writes the cache."""

    def paged(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *, cache: Any, **options: Any) -> Any:
        window = cache.sliding_windows[module.layer_idx]  # 1 stands for none
        kind = "full_attention" if window == 1 else "sliding_attention"
        offsets, longest = [
            x[kind] if isinstance(x, dict) else x for x in (options["cu_seq_lens_k"], options["max_seqlen_k"])
        ]
        options.update(cu_seq_lens_k=offsets, max_length_q=options["max_seqlen_q"], max_length_k=longest)
        options.update(is_causal=True, sliding_window=None if window == 1 else window)
        stored = cache.update(key, value, module.layer_idx, options["read_index"], options["write_index"])
        return forward(module, query, *[x.transpose(0, 1)[None] for x in stored], None, **options)

    return paged
