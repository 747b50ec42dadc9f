"""Where a backend keeps its compiled kernels."""

from __future__ import annotations

import os
from pathlib import Path

from .. import _settings


def private_folder(name: str) -> Path | None:
    """A folder of the cache, unless it cannot be written or another user could put code in it."""
    folder = _settings.cache_folder() / name
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        facts = folder.stat()
    except OSError:
        return None
    # Windows has no such owner or mode. There a folder under the user's profile, as the default is, is private.
    shared = hasattr(os, "getuid") and (facts.st_uid != os.getuid() or facts.st_mode & 0o022)
    return folder if not shared and os.access(folder, os.W_OK) else None
