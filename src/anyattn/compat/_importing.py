"""Hooks into Python's import system: supplied modules, their distribution metadata, and notice of an import."""

from __future__ import annotations

import importlib.abc
import importlib.metadata
import itertools
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, Callable

from ._installed import Installed, first_spec

Callback = Callable[[ModuleType], None]
Modules = Mapping[str, Mapping[str, object]]  # {dotted name: {attribute: value}}


class Finder:
    """Goes first on `sys.meta_path`."""

    def __init__(self) -> None:
        self.supplied: dict[str, Mapping[str, object]] = {}
        self.spare: dict[str, Mapping[str, object]] = {}  # these give way to an installed module that loads
        self.made: list[ModuleType] = []
        self.watched: dict[str, list[Callback]] = {}
        self.distributions: list[Distribution] = []

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name not in self.supplied and name not in self.spare and name not in self.watched:
            return None
        later = list(itertools.dropwhile(lambda finder: finder is not self, sys.meta_path))[1:]
        spec = first_spec(later, name, path)
        if name in self.supplied or (name in self.spare and (spec is None or spec.origin is None)):
            installed, folders = Installed.of(name, spec), spec and spec.submodule_search_locations
            spec = ModuleSpec(name, _Supplier(self, installed), origin="anyattn", is_package=True)
            # Submodules that nobody supplies still come from the installed package, if there is one.
            spec.submodule_search_locations = list(folders or ())
        elif spec is not None and self.spare.get(name):
            spec.loader = _WithSpare(spec.loader, self.spare[name])
        if spec is not None and spec.loader is not None and name in self.watched:
            spec.loader = _Watcher(spec.loader, self.watched[name])
        return spec

    def find_distributions(self, context: Any = None) -> Iterator[Distribution]:
        wanted = getattr(context, "name", None)
        return (each for each in self.distributions if wanted is None or _canonical(wanted) == each.answers_to)

    def invalidate_caches(self) -> None:
        """There are none."""


class _Supplier(importlib.abc.Loader):
    def __init__(self, finder: Finder, installed: Installed | None) -> None:
        self._finder, self._installed = finder, installed

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        """The module is whole before another thread can see it."""
        module = ModuleType(spec.name)
        file = self._installed.file if self._installed else str(Path(__file__).with_name("__init__.py"))
        vars(module).update(self._ours(module), __file__=file, __getattr__=partial(self._find, module))
        self._finder.made.append(module)
        return module

    def exec_module(self, module: ModuleType) -> None:
        """Nothing is left to do."""

    def _ours(self, module: ModuleType) -> Mapping[str, object]:
        spare = {} if self._installed else self._finder.spare.get(module.__name__, {})
        return {**spare, **self._finder.supplied.get(module.__name__, {})}

    def _find(self, module: ModuleType, name: str) -> object:
        """What the module was not made with: a submodule, a name of the installed file, or a spare one."""
        finder, installed, path = self._finder, self._installed, f"{module.__name__}.{name}"
        failure = None
        try:
            if path in finder.supplied or path in finder.spare:
                return importlib.import_module(path)
            if installed and name in installed.names and name in (values := installed.run()):
                # Running it may have put a submodule, such as `unbind`, in place of the function of that name.
                theirs = {each: values[each] for each in installed.names & values.keys()}
                vars(module).update({**theirs, **self._ours(module)})
                return values[name]
        except ImportError as error:
            vars(module).update(self._ours(module))
            failure = error
        if name in finder.spare.get(module.__name__, ()):
            return vars(module).setdefault(name, finder.spare[module.__name__][name])
        message = f"module {module.__name__!r}, as anyattn supplies it, has no attribute {name!r}"
        raise AttributeError(f"{message}, and {failure}" if failure else message) from failure


class _Wrapper(importlib.abc.Loader):
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)


class _WithSpare(_Wrapper):
    """The real loader, or these names if the module fails, as one does whose extension was never built."""

    def __init__(self, loader: Any, names: Mapping[str, object]) -> None:
        super().__init__(loader)
        self._names = names

    def exec_module(self, module: Any) -> None:
        empty = dict(vars(module))
        try:
            super().exec_module(module)
        except Exception:
            vars(module).clear()
            vars(module).update({**empty, **self._names})


class _Watcher(_Wrapper):
    """The real loader, followed by the callbacks."""

    def __init__(self, loader: Any, callbacks: list[Callback]) -> None:
        super().__init__(loader)
        self._callbacks = callbacks

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        super().exec_module(module)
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
