"""Hooks into Python's import system: supplied modules, their distribution metadata, and notice of an import."""

from __future__ import annotations

import importlib.abc
import importlib.metadata
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, Callable

Callback = Callable[[ModuleType], None]


class Finder:
    """Goes first on `sys.meta_path`."""

    def __init__(self) -> None:
        self.supplied: dict[str, Callback] = {}  # each fills an empty module
        self.watched: dict[str, list[Callback]] = {}
        self.distributions: list[Distribution] = []

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name not in self.supplied and name not in self.watched:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (finder.find_spec(name, path) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, found), None)
        if name in self.supplied:
            installed = spec and spec.submodule_search_locations
            spec = ModuleSpec(name, _Filler(self.supplied[name]), origin="anyattn", is_package=True)
            # Submodules that nobody supplies still come from the installed package, if there is one.
            spec.submodule_search_locations = list(installed or ())
        if spec is not None and spec.loader is not None and name in self.watched:
            spec.loader = _Watcher(spec.loader, self.watched[name])
        return spec

    def find_distributions(self, context: Any = None) -> Iterator[Distribution]:
        wanted = getattr(context, "name", None)
        return (each for each in self.distributions if wanted is None or _canonical(wanted) == each.answers_to)

    def invalidate_caches(self) -> None:
        """There are none."""


class _Filler(importlib.abc.Loader):
    def __init__(self, fill: Callback) -> None:
        self._fill = fill

    def exec_module(self, module: ModuleType) -> None:
        self._fill(module)


class _Watcher(importlib.abc.Loader):
    """The real loader, followed by the callbacks."""

    def __init__(self, loader: Any, callbacks: list[Callback]) -> None:
        self._loader, self._callbacks = loader, callbacks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for callback in tuple(self._callbacks):
            callback(sys.modules.get(name, module))  # a lazy package swaps itself for another object


class Distribution(importlib.metadata.Distribution):
    """Metadata with no files behind it."""

    def __init__(self, project: str, version: str, packages: Sequence[str], by_name: bool) -> None:
        self.answers_to = _canonical(project) if by_name else None
        self._texts = {
            "METADATA": f"Metadata-Version: 2.1\nName: {project}\nVersion: {version}\nSummary: Supplied by anyattn\n",
            "top_level.txt": "\n".join(packages),
        }

    def read_text(self, filename: Any) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


def _canonical(project: str) -> str:
    return re.sub(r"[-_.]+", "-", project).lower()
