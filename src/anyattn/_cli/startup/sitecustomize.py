"""Python imports this as it starts, in every process under `anyattn run`, which puts this folder on PYTHONPATH.

Patching imports torch, which reads its environment variables as it loads, and a program may set those in its first
lines. So the patch waits until the program reaches for torch or for a package that is patched.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys

TYPE_CHECKING = False  # typing would double the time that Python takes to start
if TYPE_CHECKING:
    from typing import Any


class _Tripwire:
    """Stands first on `sys.meta_path` until it has patched."""

    def __init__(self, patches: list[str], packages: list[str]) -> None:
        self._patches, self._packages = patches, packages

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name in ("torch", "anyattn"):
            return self._patching_afterwards(name)
        if name in self._packages and self._disarm():
            self._patch()
            return importlib.util.find_spec(name)
        return None

    def find_distributions(self, context: Any = None) -> Any:
        name = getattr(context, "name", None) or ""
        if name.lower().replace("-", "_") in self._packages and self._disarm():
            self._patch()
            return importlib.import_module("importlib.metadata").distributions(context=context)
        return ()

    def invalidate_caches(self) -> None:
        """There are none."""

    def _patching_afterwards(self, name: str) -> Any:
        """The patch needs these two packages whole."""
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)

        def exec_module(module: object) -> None:
            del spec.loader.exec_module
            armed = self._disarm()
            spec.loader.exec_module(module)
            if armed:
                self._patch()

        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = exec_module
        return spec

    def _disarm(self) -> bool:
        armed = self in sys.meta_path
        if armed:
            sys.meta_path.remove(self)
        return armed

    def _patch(self) -> None:
        if importlib.util.find_spec("anyattn") is None:
            print(f"anyattn run: {sys.executable} has no anyattn, so it runs unpatched", file=sys.stderr)
        else:
            importlib.import_module("anyattn").patch(*self._patches)


def _run_the_hidden_sitecustomize() -> None:
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _arm() -> None:
    patches, _, packages = os.environ.get("_ANYATTN_RUN_PATCHES", "").partition(":")
    if patches:
        tripwire = _Tripwire(patches.split(","), packages.split(","))
        if any(name in sys.modules for name in ("torch", *packages.split(","))):  # a .pth file got there first
            tripwire._patch()
        else:
            sys.meta_path.insert(0, tripwire)


_arm()
_run_the_hidden_sitecustomize()
