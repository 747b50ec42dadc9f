"""A model -> one workload for each kind of attention layer in it. transformers says what its configuration means."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import logging
import re
import tempfile
import warnings
from argparse import ArgumentTypeError
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._bench.workloads import Workload
from .shape import DTYPES, Layer

HELP = "a model's config.json, its folder, or its name on the Hugging Face Hub"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_MAX_LAYERS = 1000  # the model is built, though without weights


def layers(model: str, base: Workload) -> list[Workload]:
    """What the model does not say, such as the length, comes from `base`."""
    file = _file(model)
    try:
        fields = json.loads(file.read_bytes())
    except OSError as error:
        raise ArgumentTypeError(f"{file} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise ArgumentTypeError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ArgumentTypeError(f"{file} is not a model's configuration: it must hold a JSON object")
    try:
        if importlib.util.find_spec("transformers") is None:
            raise ValueError("transformers is not installed")
        with _offline_and_quiet():
            config = _config(fields)
            dtype = _dtype(config) or _dtype(config.get_text_config()) or base.dtype
            return list(dict.fromkeys(_workload(layer, base._replace(dtype=dtype)) for layer in _layers(config)))
    except Exception as error:  # a model's own code may raise anything
        reason = " ".join(str(error).split()) if isinstance(error, ValueError) else f"transformers raised {error!r}"
        raise ArgumentTypeError(
            f"cannot tell the attention of {model}: {reason.rstrip('.')}. Give --heads and --dim in place of the model"
        ) from None


def _file(model: str) -> Path:
    path = Path(model)
    if path.is_dir():
        return path / "config.json"
    if path.exists() or path.suffix == ".json" or not _HUB_NAME.fullmatch(model):
        return path
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # its errors have no common base
        reason = " ".join(str(error).split())
        raise ArgumentTypeError(f"{model} is no file or folder, and the Hub gave no config.json: {reason}") from None


@contextlib.contextmanager
def _offline_and_quiet() -> Iterator[None]:
    """Building some models would download kernels or weights, and most give advice on running them."""
    from huggingface_hub import constants

    before = constants.HF_HUB_OFFLINE, logging.root.manager.disable
    constants.HF_HUB_OFFLINE = True
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        constants.HF_HUB_OFFLINE = before[0]
        logging.disable(before[1])


def _config(fields: dict[str, Any]) -> Any:
    import transformers

    if not isinstance(kind := fields.get("model_type"), str):
        raise ValueError("its configuration names no model_type")
    if kind not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers {transformers.__version__} does not know the model_type {kind!r}")
    with tempfile.TemporaryDirectory() as folder:  # transformers reads only plain UTF-8
        Path(folder, "config.json").write_text(json.dumps(fields))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if (count := getattr(config.get_text_config(), "num_hidden_layers", None) or 0) > _MAX_LAYERS:
        raise ValueError(f"it has {count} layers, above the limit of {_MAX_LAYERS}")
    return config


def _layers(config: Any) -> list[Layer]:
    """The four types named here make their own masks, so that running them would not show these."""
    kind = config.model_type
    if kind not in ("bloom", "falcon", "gpt_neo", "mpt"):
        from .model_calls import attention_calls

        return attention_calls(config)
    heads = config.num_attention_heads
    if heads < 1 or config.hidden_size < 1 or config.hidden_size % heads:
        raise ValueError(f"its hidden size, {config.hidden_size}, does not divide among {heads} heads")
    layer = Layer(heads, heads, config.hidden_size // heads, config.hidden_size // heads, causal=True)
    if kind == "gpt_neo":
        windows = {"global": None, "local": config.window_size - 1}
        return [layer._replace(window=windows[each]) for each in config.attention_layers]
    if kind == "falcon":
        kv_heads = config.num_kv_heads if config.new_decoder_architecture else 1 if config.multi_query else heads
        return [layer._replace(kv_heads=kv_heads, alibi=config.alibi)]
    return [layer._replace(alibi=True)]


def _dtype(config: Any) -> str | None:
    name = str(getattr(config, "dtype" if hasattr(config, "dtype") else "torch_dtype", None)).removeprefix("torch.")
    return name if name in DTYPES else None


def _workload(layer: Layer, base: Workload) -> Workload:
    if min(layer.heads, layer.kv_heads, layer.dim, layer.value_dim) < 1 or (layer.window or 0) < 0:
        raise ValueError(f"its layers have no valid shape: {layer}")
    name = "full attention layers" if layer.window is None else "sliding attention layers"
    return base._replace(
        name="chunked attention layers, taken without their chunks" if layer.chunked else name,
        heads=layer.heads,
        kv_heads=layer.kv_heads,
        dim=layer.dim,
        value_dim=layer.value_dim,
        mask="causal" if layer.causal else "full",
        window=layer.window,
        softcap=float(layer.softcap) if layer.softcap else None,
        alibi=layer.alibi,
        bias=layer.bias,
    )
