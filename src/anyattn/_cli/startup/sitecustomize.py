"""Python imports this as it starts, in every process under `anyattn run`, which puts this folder on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys


def _run_the_hidden_sitecustomize() -> None:
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _patch() -> None:
    names = os.environ.get("_ANYATTN_RUN_PATCHES")
    if names and importlib.util.find_spec("anyattn") is None:
        print(f"anyattn run: {sys.executable} has no anyattn, so it runs unpatched", file=sys.stderr)
    elif names:
        importlib.import_module("anyattn").patch(*names.split(","))


try:
    _run_the_hidden_sitecustomize()
finally:
    _patch()
