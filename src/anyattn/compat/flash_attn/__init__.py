"""FlashAttention 2's `flash_attn` package. `bert_padding` is as there, and `fa3` is FlashAttention 3's module."""

from __future__ import annotations

from functools import partial
from importlib.machinery import PathFinder
from types import ModuleType

from .._patching import Patcher
from . import _fa2, _rotary, _stages, bert_padding, fa3
from ._fa2 import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__version__ = "2.8.3"  # the release whose interface this is
__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _patch(patcher: Patcher) -> None:
    calls = {name: getattr(_fa2, name) for name in __all__}
    installed = PathFinder.find_spec("flash_attn")
    has_layers = installed and PathFinder.find_spec("flash_attn.layers", installed.submodule_search_locations or [])
    patcher.supply(
        {
            "flash_attn": {**calls, "__version__": __version__},
            "flash_attn.flash_attn_interface": {**calls, **_stages.FA2},
            "flash_attn.bert_padding": {name: getattr(bert_padding, name) for name in bert_padding.__all__},
            "flash_attn_2_cuda": _stages.FA2_EXTENSION,
            "flash_attn_interface": {**{name: getattr(fa3, name) for name in fa3.__all__}, **_stages.FA3},
            **({} if has_layers else _rotary.MODULES),
        }
    )
    patcher.distribution("flash-attn", __version__, ["flash_attn"])
    # TransformerEngine asks for this one by name, and would then send its FP8 calls to FlashAttention 3's private ones.
    patcher.distribution("flash-attn-3", "3.0.0", ["flash_attn_interface"], by_name=False)
    patcher.when_imported("diffusers.models.attention_dispatch", lambda module: _tell_diffusers(patcher, module))
    patcher.when_imported("transformers.utils.import_utils", lambda module: _remind_transformers(patcher, module))


def _remind_transformers(patcher: Patcher, import_utils: ModuleType) -> None:
    """transformers asks once which packages are installed."""

    def forget() -> None:
        for name, value in vars(import_utils).items():
            if name.startswith(("is_flash_attn", "_package_distribution")) and hasattr(value, "cache_clear"):
                value.cache_clear()

    forget()
    patcher.on_undo(forget)
    owners = getattr(import_utils, "PACKAGE_DISTRIBUTION_MAPPING", None)
    for package, project in (("flash_attn", "flash-attn"), ("flash_attn_interface", "flash-attn-3")):
        if isinstance(owners, dict) and package not in owners:
            owners[package] = [project]
            patcher.on_undo(partial(owners.pop, package, None))


def _tell_diffusers(patcher: Patcher, dispatch: ModuleType) -> None:
    """diffusers looks once, as it is imported."""
    names = {
        "_CAN_USE_FLASH_ATTN": True,
        "_CAN_USE_FLASH_ATTN_3": True,
        "flash_attn_func": flash_attn_func,
        "flash_attn_varlen_func": flash_attn_varlen_func,
        "_wrapped_flash_attn_forward": _stages.forward,
        "_wrapped_flash_attn_backward": _stages.backward,
        "flash_attn_3_func": fa3.flash_attn_func,
        "flash_attn_3_varlen_func": fa3.flash_attn_varlen_func,
    }
    for name, value in names.items():
        patcher.set(dispatch, name, value)
