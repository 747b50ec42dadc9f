"""xformers' attention. The modules mirror the original's: put `anyattn.compat.` before `xformers` in an import."""

from __future__ import annotations

from . import ops
from ._supply import VERSION as __version__
from ._supply import supply as _patch

__all__ = ["__version__", "_patch", "ops"]
