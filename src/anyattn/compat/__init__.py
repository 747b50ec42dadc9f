"""Drop-ins for other libraries' attention. Import one in place of the original, or let `anyattn.patch` put it there."""

import importlib as _importlib

from . import _patching


def __getattr__(name: str) -> object:
    if name not in _patching.NAMES + _patching.OPTIONAL:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _importlib.import_module(f"{__name__}.{name}")
