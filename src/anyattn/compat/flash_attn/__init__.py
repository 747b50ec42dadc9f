"""FlashAttention 2's `flash_attn` package. `bert_padding` is as there, and `fa3` is FlashAttention 3's module."""

from __future__ import annotations

from types import ModuleType

from .._patching import Patcher
from . import _fa2, _stages, bert_padding, fa3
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
    patcher.supply(
        {
            "flash_attn": {**calls, "__version__": __version__},
            "flash_attn.flash_attn_interface": {**calls, **_stages.FA2},
            "flash_attn.bert_padding": {name: getattr(bert_padding, name) for name in bert_padding.__all__},
            "flash_attn_2_cuda": _stages.FA2_EXTENSION,
            "flash_attn_interface": {**{name: getattr(fa3, name) for name in fa3.__all__}, **_stages.FA3},
        }
    )
    patcher.distribution("flash-attn", __version__, ["flash_attn"])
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
    if isinstance(owners, dict) and "flash_attn" not in owners:
        owners["flash_attn"] = ["flash-attn"]
        patcher.on_undo(lambda: owners.pop("flash_attn", None))
