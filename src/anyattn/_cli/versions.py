"""What is installed, read without importing it."""

from __future__ import annotations

import contextlib
import platform
from importlib import metadata
from pathlib import Path

import torch

from .. import __version__

_PACKAGES = (
    "triton",
    "nvidia-cuda-nvrtc",
    "nvidia-cuda-nvrtc-cu12",
    "xformers",
    "flash-attn",
    "flash-attn-4",
    "ffpa-attn",
    "transformer-engine",
    "transformers",
)


def installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def driver() -> str | None:
    """The NVIDIA driver's version, on Linux."""
    with contextlib.suppress(OSError):
        return Path("/sys/module/nvidia/version").read_text().strip()
    return None


def versions() -> dict[str, str]:
    found = {"anyattn": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    optional = {"cuda": torch.version.cuda, "rocm": torch.version.hip, "driver": driver()}
    optional.update({name: installed(name) for name in _PACKAGES})
    return {**found, **{name: version for name, version in optional.items() if version}}


def line(found: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in found.items())
