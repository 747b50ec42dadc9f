"""Libraries that look for FlashAttention once, or through a registry, and so must be told of it."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Mapping
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

from .._patching import Patcher, patch


def tell_transformers(patcher: Patcher, package: str, *projects: str) -> None:
    def remind(import_utils: ModuleType) -> None:
        def forget() -> None:
            for name, value in vars(import_utils).items():
                if name.startswith(("is_flash_attn", "_package_distribution")) and hasattr(value, "cache_clear"):
                    value.cache_clear()

        forget()
        patcher.on_undo(forget)
        owners = getattr(import_utils, "PACKAGE_DISTRIBUTION_MAPPING", None)
        if isinstance(owners, dict):
            patcher.set_item(owners, package, list(dict.fromkeys((*projects, *owners.get(package, ())))))

    patcher.when_imported("transformers.utils.import_utils", remind)


def tell_diffusers(patcher: Patcher, names: Mapping[str, object]) -> None:
    def edit(dispatch: ModuleType) -> None:
        for name, value in names.items():
            patcher.set(dispatch, name, value)

    patcher.when_imported("diffusers.models.attention_dispatch", edit)


def tell_torch(patcher: Patcher, name: str) -> None:
    """Serve `activate_flash_attention_impl(name)`, which asks for that library behind SDPA and `varlen_attn`."""

    def register(attention: ModuleType) -> None:
        known = getattr(getattr(attention, "_registry", None), "_FLASH_ATTENTION_IMPLS", {})
        if name in known and getattr(known[name], "func", None) is not _activate:
            patcher.set_item(known, name, partial(_activate, known[name] if name == "FA3" else None))

    patcher.when_imported("torch.nn.attention", register)


def _activate(torchs: Any) -> Any:
    if torchs is not None:
        # torch calls the operators of an installed FlashAttention 3 directly, and runs FP8 on nothing else.
        with contextlib.suppress(ImportError, OSError, RuntimeError):
            importlib.import_module("flash_attn_3._C")
            return torchs()
    return SimpleNamespace(remove=patch("sdpa").undo)
