"""Imports point one way, and importing the package loads nothing heavy."""

import ast
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import anyattn
from anyattn._plan.select import BACKENDS

PACKAGE = Path(anyattn.__file__).parent
# The table of docs/design.md, from the top. A part imports only those after it.
DESIGN = (Path(__file__).parents[1] / "docs" / "design.md").read_text(encoding="utf-8")
LAYERS = re.findall(r"^\| `(\w+)(?:\.py|/)` \|", DESIGN, re.MULTILINE)


def imports():
    """(importer, imported) inside the package, as dotted paths below `anyattn`."""
    for file in PACKAGE.rglob("*.py"):
        importer = file.relative_to(PACKAGE).with_suffix("").parts
        package = ".".join(("anyattn", *importer[:-1]))
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names = [f"{source}.{alias.name}" for alias in node.names]
                yield from ((importer, name.split(".")[1:]) for name in names if name.startswith("anyattn."))


def test_the_design_page_lists_every_part():
    parts = {path.stem for path in PACKAGE.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists()}
    assert parts - {"__init__", "__main__"} == set(LAYERS)


def test_imports_point_down():
    rank = {name: LAYERS.index(name) for name in LAYERS}
    rank.update(dict.fromkeys((set(anyattn.__all__) | {"__version__"}) - set(LAYERS), rank["_api"]))
    upward = [pair for pair in imports() if pair[0][0] in LAYERS and rank[pair[1][0]] < rank[pair[0][0]]]
    assert upward == []


def test_backends_do_not_import_each_other():
    inside = [(a[1], b[1]) for a, b in imports() if a[0] == b[0] == "_backends"]
    assert [(a, b) for a, b in inside if a != b and b in BACKENDS] == []


def test_importing_loads_no_compiler_or_framework_and_starts_no_cuda():
    program = """
import sys, torch
before = set(sys.modules)
import anyattn
added = {name.split(".")[0] for name in set(sys.modules) - before}
assert not added & {"triton", "cuda", "transformers", "xformers", "flash_attn", "megatron"}, added
assert "torch._dynamo" in before or "torch._dynamo" not in sys.modules
assert not torch.cuda.is_initialized()
"""
    subprocess.run([sys.executable, "-c", program], env={**os.environ, "PYTHONPATH": str(PACKAGE.parent)}, check=True)
