"""The patches: our modules under the names of FlashAttention 2 and 4, and of 3."""

from __future__ import annotations

import contextlib
import importlib.metadata
import re
from types import ModuleType, SimpleNamespace
from typing import Any

from .._following import following
from .._installed import Installed
from .._patching import Patcher, patch
from . import _clients, _distributed, _fa2, _losses, _mha, _mlp, _norms, _rotary, _stages, bert_padding, cute, fa3

VERSION = "2.8.3"  # the release whose interface this is
FA3_MODULES = ("flash_attn_interface", "flash_attn_3.flash_attn_interface", "flashattn_hopper.flash_attn_interface")
_OLDEST = [2, 3, 3]  # that transformers takes


def _names(module: ModuleType, names: str) -> dict[str, object]:
    return {name: getattr(module, name) for name in names.split()}


# What is not the attention call itself. An installed flash-attn's files come first.
_SPARE: dict[str, dict[str, object]] = {
    **{f"flash_attn.{name}": {} for name in ("layers", "losses", "modules", "ops", "ops.triton", "utils")},
    "flash_attn.bert_padding": _names(bert_padding, " ".join(bert_padding.__all__)),
    "flash_attn.layers.rotary": {
        **_names(_rotary, "RotaryEmbedding apply_rotary apply_rotary_emb apply_rotary_emb_kv_ apply_rotary_emb_qkv_"),
        **_names(_rotary, "apply_rotary_emb_torch rotate_half"),
        "apply_rotary_emb_func": _rotary.apply_rotary_emb,
    },
    "flash_attn.losses.cross_entropy": _names(_losses, "CrossEntropyLoss cross_entropy_loss"),
    "flash_attn.modules.mha": _names(
        _mha, "CrossAttention FlashCrossAttention FlashSelfAttention MHA RotaryEmbedding SelfAttention get_alibi_slopes"
    ),
    "flash_attn.modules.mlp": _names(_mlp, "FusedMLP GatedMlp Mlp"),
    "flash_attn.ops.activations": _names(_mlp, "sqrelu_fwd swiglu"),
    "flash_attn.ops.fused_dense": _names(_mlp, "FusedDense FusedMLP"),
    "flash_attn.ops.layer_norm": _names(_norms, "DropoutAddLayerNorm dropout_add_layer_norm layer_norm"),
    "flash_attn.ops.rms_norm": _names(_norms, "DropoutAddRMSNorm RMSNorm dropout_add_rms_norm rms_norm"),
    "flash_attn.ops.triton.cross_entropy": _names(_losses, "cross_entropy_loss"),
    "flash_attn.ops.triton.layer_norm": _names(_norms, "RMSNorm layer_norm_fn layer_norm_linear_fn rms_norm_fn"),
    "flash_attn.ops.triton.rotary": _names(_rotary, "apply_rotary"),
    "flash_attn.utils.distributed": {
        **_names(_distributed, "all_gather all_gather_raw all_reduce all_reduce_raw reduce_scatter reduce_scatter_raw"),
        **_names(_distributed, "allreduce_sequence_parallel_grad get_dim_for_local_rank sync_shared_params"),
    },
    "flash_attn.utils.generation": _names(_mha, "InferenceParams"),
}


def supply(patcher: Patcher) -> None:
    public = {name: call for name, call in vars(_fa2).items() if name.startswith("flash_attn_")}
    version = _version()
    extension = following(Installed.find("flash_attn_2_cuda"), _stages.EXTENSION)
    interface = following(Installed.find("flash_attn.flash_attn_interface"), {**public, **_stages.STAGES})
    bindings = dict.fromkeys(("flash_attn_gpu", "flash_attn_cuda"), SimpleNamespace(**extension))
    private = "_flash_attn_fwd _flash_attn_bwd _validate_head_dims"
    fa4 = following(Installed.find("flash_attn.cute.interface"), _names(cute, " ".join((*cute.__all__, private))))
    modules: dict[str, dict[str, object]] = {
        "flash_attn": {**{name: interface[name] for name in public}, "__version__": version},
        "flash_attn.flash_attn_interface": {**interface, **bindings},
        "flash_attn_2_cuda": extension,
        "flash_attn.cute": {**{name: fa4[name] for name in cute.__all__}, "__version__": "4.0.0"},
        "flash_attn.cute.interface": fa4,
    }
    patcher.supply(modules, _SPARE)
    patcher.distribution("flash-attn", version, ["flash_attn"])
    # TransformerEngine asks for versions 3 and 4 by name, and would then send them calls that only it can run.
    patcher.distribution("flash-attn-4", "4.0.0", ["flash_attn"], by_name=False)
    _clients.tell_transformers(patcher, "flash_attn", "flash-attn", "flash-attn-4")
    taken = "flash_attn_func flash_attn_varlen_func _wrapped_flash_attn_forward _wrapped_flash_attn_backward"
    _clients.tell_diffusers(patcher, {"_CAN_USE_FLASH_ATTN": True, **{name: interface[name] for name in taken.split()}})
    _clients.tell_torch(patcher, "FA3")
    _clients.tell_torch(patcher, "FA4")
    if _installed_fa3():
        patcher.on_undo(patch("flash_attn_3").undo)


def supply_fa3(patcher: Patcher) -> None:
    installed = _installed_fa3()
    defining = next((each for each in installed if "def flash_attn_func" in each.source), next(iter(installed), None))
    ours = _names(fa3, " ".join((*fa3.__all__, "_flash_attn_forward", "_flash_attn_backward")))
    names = following(defining, ours)
    modules: dict[str, Any] = {}
    for name in (*FA3_MODULES[:2], *(each.name for each in installed)):
        modules.update({name.partition(".")[0]: {}, name: names})
    patcher.supply(modules)
    patcher.distribution("flash-attn-3", "3.0.0", ["flash_attn_3", "flash_attn_interface"], by_name=False)
    _clients.tell_transformers(patcher, "flash_attn_interface", "flash-attn-3")
    calls = {f"flash_attn_3_{name}": names[f"flash_attn_{name}"] for name in ("func", "varlen_func")}
    _clients.tell_diffusers(patcher, {"_CAN_USE_FLASH_ATTN_3": True, **calls})
    _clients.tell_torch(patcher, "FA3")


def _installed_fa3() -> list[Installed]:
    return [found for found in map(Installed.find, FA3_MODULES) if found]


def _version() -> str:
    """An installed release keeps its number, since its own files load and programs choose their paths by it."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        if Installed.find("flash_attn") and _numbers(version := importlib.metadata.version("flash-attn")) >= _OLDEST:
            return version
    return VERSION


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version or "")]
