"""A model's `config.json` -> one workload for each kind of attention layer in it."""

from __future__ import annotations

import json
from argparse import ArgumentTypeError
from pathlib import Path
from typing import Any

from .._bench.workloads import Workload
from .shape import DTYPES

Config = dict[str, Any]

_HEADS = ("num_attention_heads", "n_heads", "n_head", "num_heads", "decoder_attention_heads")
_KV_HEADS = ("num_key_value_heads", "n_kv_heads", "num_kv_heads", "kv_n_heads")
_WIDTH = ("hidden_size", "n_embd", "d_model", "dim")
_DECODERS = ("CausalLM", "LMHeadModel", "ConditionalGeneration")


def layers(path: str, base: Workload) -> list[Workload]:
    """`path` is the file or its folder. What the file does not say, such as the length, comes from `base`."""
    file = Path(path, "config.json") if Path(path).is_dir() else Path(path)
    try:
        config = json.loads(file.read_bytes())
        if not isinstance(config, dict):
            raise ValueError("it must hold a JSON object")
        text: Config = next(
            (config[key] for key in ("text_config", "llm_config") if isinstance(config.get(key), dict)), {}
        )
        inner = {**text, **(config.get("attn_config") or {})}
        config = {**config, **{key: value for key, value in inner.items() if value is not None}}
        found = [_layer(layer, kind, base) for kind, layer in _kinds(config)]
    except OSError as error:
        raise ArgumentTypeError(f"{file} cannot be read: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise ArgumentTypeError(f"{file} is not valid JSON: {error}") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise ArgumentTypeError(f"{file} is not a model's configuration: {error}") from None
    return list(dict.fromkeys(found))


def _kinds(config: Config) -> list[tuple[str, Config]]:
    """Each layer's type, and the configuration as that layer sees it."""
    types = config.get("layer_types")
    if not types:
        sliding = config.get("sliding_window") and config.get("use_sliding_window", True)
        mixed = config.get("sliding_window_pattern") or config.get("model_type") in ("gemma2", "gemma3_text")
        types = ["sliding_attention", "full_attention"][not sliding : 1 if sliding and not mixed else 2]
    overrides = {int(index): values for index, values in (config.get("per_layer_config") or {}).items()}
    wide = {"head_dim": config.get("global_head_dim")}
    if config.get("attention_k_eq_v", True):
        wide["num_key_value_heads"] = config.get("num_global_key_value_heads")
    kinds = []
    for index, kind in enumerate(types):
        if kind in ("attention", "full_attention", "sliding_attention", "chunked_attention"):
            own = {key: value for key, value in wide.items() if value and kind == "full_attention"}
            kinds.append((kind, {**config, **own, **overrides.get(index, {})}))
    if not kinds:
        raise ValueError("layer_types names no softmax attention layer")
    return kinds


def _layer(config: Config, kind: str, base: Workload) -> Workload:
    heads = _size(config, *_HEADS)
    multi_query = config.get("multi_query") and not config.get("new_decoder_architecture")
    kv_heads = 1 if multi_query else _size(config, *_KV_HEADS, default=heads)
    if config.get("qk_nope_head_dim"):
        dim = _size(config, "qk_nope_head_dim") + _size(config, "qk_rope_head_dim")
    else:
        dim = _size(config, "head_dim", "d_kv", default=0) or max(1, _size(config, *_WIDTH) // heads)
    causal = any(name.endswith(_DECODERS) for name in config.get("architectures") or _DECODERS)
    dtype = config.get("dtype") or config.get("torch_dtype")
    softcap = config.get("attn_logit_softcapping")
    if type(softcap) not in (int, float, type(None)):
        raise ValueError(f"attn_logit_softcapping is {softcap!r}; it must be a number or null")
    return base._replace(
        name=f"{kind.replace('_', ' ')} layers",
        heads=heads,
        kv_heads=kv_heads,
        dim=dim,
        value_dim=_size(config, "v_head_dim", default=dim),
        dtype=dtype if dtype in DTYPES else base.dtype,
        mask="causal" if causal else "full",
        window=_window(config) if kind == "sliding_attention" else None,
        softcap=float(softcap) if softcap else None,
        alibi=bool(config.get("alibi")) or config.get("model_type") == "bloom",
    )


def _window(config: Config) -> int:
    """Keys to the left of the query's own. ModernBERT's `local_attention` counts both sides."""
    both_sides = _size(config, "local_attention", default=0)
    return both_sides // 2 if both_sides else _size(config, "sliding_window") - 1


def _size(config: Config, *keys: str, default: int | None = None) -> int:
    key = next((key for key in keys if config.get(key) is not None), None)
    if key is None:
        if default is None:
            raise ValueError(f"it has no {' or '.join(keys)}; give the shape with --heads and --dim instead")
        return default
    if type(config[key]) is not int or config[key] < 1:
        raise ValueError(f"{key} is {config[key]!r}; it must be a positive whole number")
    return config[key]
