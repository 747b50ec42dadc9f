"""What is installed, read without importing it."""

from __future__ import annotations

import contextlib
import platform
import subprocess
from importlib import metadata
from pathlib import Path

import torch

from .. import __version__

_PACKAGES = (
    "triton",
    "nvidia-cuda-nvrtc",
    "nvidia-cuda-nvrtc-cu12",
    "nvidia-cuda-nvrtc-cu11",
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
    """The NVIDIA driver's version."""
    with contextlib.suppress(OSError):
        return Path("/sys/module/nvidia/version").read_text().strip()
    with contextlib.suppress(OSError, subprocess.SubprocessError):  # Windows, and Linux inside it
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        return (
            subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout.split("\n")[0] or None
        )
    return None


def versions() -> dict[str, str]:
    found = {"anyattn": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    found["system"] = f"{platform.system()} {platform.machine()}"
    optional = {"cuda": torch.version.cuda, "rocm": torch.version.hip, "driver": driver()}
    optional.update({name: installed(name) for name in _PACKAGES})
    return {**found, **{name: version for name, version in optional.items() if version}}


def line(found: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in found.items())
