"""The only reader of anyattn's environment variables. They are read at each use, so a program may change them.

An empty variable is an unset one.
"""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path

MIB = 1 << 20
LEAST_SCRATCH = 4 * MIB

_SCRATCH, _CHECK = map(os.environ.encodekey, ("ANYATTN_SCRATCH_MB", "ANYATTN_CHECK"))
# Every call asks for these two. `os.environ.get` takes a microsecond for one that is unset, and its dict a twentieth.
_encoded = os.environ._data.get  # type: ignore[attr-defined]
scratch_setting = partial(_encoded, _SCRATCH)


def scratch_cap(device_memory: int) -> int:
    """Bytes of scratch that one call may hold on a device of that size."""
    text = os.environ.get("ANYATTN_SCRATCH_MB")
    if not text:
        return min(1024 * MIB, device_memory // 16)
    if not text.strip().isdecimal() or int(text) * MIB < LEAST_SCRATCH:
        raise ValueError(f"ANYATTN_SCRATCH_MB is {text!r}; it must be a whole number of MiB, 4 or more")
    return int(text) * MIB


def checking() -> bool:
    """Whether lengths that live on a GPU are validated before each pass, at the price of a synchronisation."""
    text = os.environ["ANYATTN_CHECK"] if _encoded(_CHECK) else "0"
    if text not in ("0", "1"):
        raise ValueError(f"ANYATTN_CHECK is {text!r}; it must be 0 or 1")
    return text == "1"


def cache_folder() -> Path:
    """Where compiled kernels are kept."""
    chosen = os.environ.get("ANYATTN_CACHE_DIR")
    # A Dockerfile or a .env file leaves `~` as it is.
    return Path(os.path.expanduser(chosen or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "anyattn")))


def nvrtc_folder() -> Path | None:
    """The only folder in which to look for NVRTC, if the user has chosen one."""
    chosen = os.environ.get("ANYATTN_NVRTC_DIR")
    return Path(os.path.expanduser(chosen)).absolute() if chosen else None
