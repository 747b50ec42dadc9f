"""Drop-ins for other libraries' attention. Import one in place of the original, or let `anyattn.patch` put it there."""

from __future__ import annotations

import importlib
from types import ModuleType

from ._patching import NAMES


def __getattr__(name: str) -> ModuleType:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
