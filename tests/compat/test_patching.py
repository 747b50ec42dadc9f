import importlib
import importlib.metadata
import importlib.util
import subprocess
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

import anyattn
from anyattn.compat import _patching


def ours():
    return "ours"


@pytest.fixture
def adapter(monkeypatch):
    """Registers a function as an adapter's `_patch`."""

    def register(name, declare):
        module = types.ModuleType(f"anyattn.compat.{name}")
        module._patch = declare
        monkeypatch.setitem(sys.modules, module.__name__, module)
        monkeypatch.setattr(_patching, "NAMES", (*_patching.NAMES, name))

    return register


def supply_toy(patcher):
    patcher.supply({"toy": {"__version__": "9"}, "toy.ops": {"attend": ours}, "toy.ops.inner": {"attend": ours}})
    patcher.distribution("toy-attn", "9", ["toy"])


def test_an_absent_package_is_supplied_with_its_metadata_and_taken_away(adapter):
    adapter("toy", supply_toy)
    finders = list(sys.meta_path)
    with anyattn.patch("toy"):
        assert "toy" not in sys.modules
        assert importlib.util.find_spec("toy") is not None
        assert importlib.import_module("toy").ops.inner.attend is ours
        assert importlib.util.find_spec("toy.ops") is not None
        assert importlib.metadata.version("Toy_Attn") == "9"
        if sys.version_info >= (3, 10):
            assert importlib.metadata.packages_distributions()["toy"] == ["toy-attn"]
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module("toy.other")
    assert sys.meta_path == finders
    assert not [name for name in sys.modules if name.startswith("toy")]
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("toy-attn")


def test_a_package_that_crashes_on_import_never_runs_but_keeps_its_other_modules(adapter, install):
    install({"toy/__init__.py": "raise OSError('undefined symbol')", "toy/rotary.py": "base = 10000"})
    adapter("toy", supply_toy)
    with anyattn.patch("toy"):
        assert importlib.import_module("toy.ops").attend is ours
        assert importlib.import_module("toy.rotary").base == 10000
    with pytest.raises(OSError, match="undefined symbol"):
        importlib.import_module("toy")


def test_an_installed_file_runs_only_for_a_name_that_is_not_supplied(adapter, install):
    install({"toy/__init__.py": "", "toy/ops/__init__.py": "import toy_ran\nattend = extra = 3", "toy_ran.py": ""})
    adapter("toy", supply_toy)
    with anyattn.patch("toy"):
        ops = importlib.import_module("toy.ops")
        assert ops.attend is ours and not hasattr(ops, "absent") and "toy_ran" not in sys.modules
        assert ops.extra == 3 and ops.attend is ours


def test_threads_that_import_a_watched_module_at_once_all_get_it_edited(adapter, install):
    def edit(module):
        time.sleep(0.05)
        module.run = ours

    install({"toy.py": "import time\ntime.sleep(0.05)\nrun = None"})
    adapter("toy", lambda patcher: patcher.when_imported("toy", edit))
    with anyattn.patch("toy"), ThreadPoolExecutor(4) as threads:
        found = threads.map(lambda n: time.sleep(n * 0.025) or __import__("toy").run, range(4))
        assert list(found) == [ours] * 4


def test_a_module_that_another_thread_is_loading_is_edited_once_it_is_whole(adapter, install):
    install({"toy.py": "import time\ntime.sleep(0.1)\nrun = None"})
    adapter("toy", lambda patcher: patcher.when_imported("toy", lambda toy: patcher.set(toy, "run", ours)))
    with ThreadPoolExecutor(1) as threads:
        loading = threads.submit(__import__, "toy")
        while "toy" not in sys.modules and not loading.done():
            time.sleep(0.001)
        with anyattn.patch("toy"):
            assert loading.result().run is ours


def test_names_imported_earlier_are_reached_and_restored(adapter, install):
    install(
        {
            "toy/__init__.py": "__version__ = '1'",
            "toy/ops/__init__.py": "from math import sqrt\ndef attend(): return 'broken'",
            "toy_client.py": "from math import sqrt\nfrom toy.ops import attend as run\nimport toy.ops as ops",
        }
    )
    client = importlib.import_module("toy_client")
    adapter("toy", supply_toy)
    adapter("roots", lambda patcher: patcher.replace(client.ops, {"sqrt": ours}))
    with anyattn.patch("toy", "roots"):
        assert client.run() == client.ops.attend() == client.ops.inner.attend() == client.ops.sqrt() == "ours"
        assert client.sqrt(4) == 2
    assert client.run() == client.ops.attend() == "broken"
    assert sys.modules["toy"].__version__ == "1"
    assert not hasattr(client.ops, "inner")


@pytest.mark.parametrize("early", [False, True])
def test_a_real_module_is_edited_whenever_it_is_imported(adapter, install, early):
    install({"toy.py": "class Base:\n  def run(self): return 'theirs'\nclass Layer(Base): pass"})
    adapter("toy", lambda p: p.when_imported("toy", lambda toy: p.set(toy.Layer, "run", lambda self: "ours")))
    if early:
        importlib.import_module("toy")
    with anyattn.patch("toy"):
        assert ("toy" in sys.modules) == early
        toy = importlib.import_module("toy")
        assert toy.Layer().run() == "ours"
        assert type(toy.__loader__).__name__ == "SourceFileLoader"
    assert toy.Layer().run() == "theirs"


def test_a_patch_lasts_until_its_last_handle_is_undone(adapter):
    events = []
    adapter("toy", lambda patcher: (events.append("on"), patcher.on_undo(lambda: events.append("off"))))
    first, second = anyattn.patch("toy"), anyattn.patch("toy", "toy")
    first.undo()
    first.undo()
    assert events == ["on"]
    second.undo()
    with anyattn.patch("toy"):
        assert events == ["on", "off", "on"]


def test_a_failure_leaves_nothing_patched(adapter):
    def fail(patcher):
        patcher.distribution("toy-half", "1", [])
        raise RuntimeError("half way")

    adapter("toy", supply_toy)
    adapter("failing", fail)
    finders = list(sys.meta_path)
    with pytest.raises(RuntimeError, match="half way"):
        anyattn.patch("toy", "failing")
    with pytest.raises(ValueError, match=r"'flash-attn'.*flash_attn, xformers"):
        anyattn.patch("toy", "flash-attn")
    assert sys.meta_path == finders


def test_patching_everything_imports_no_framework():
    program = """
import sys, anyattn
before = set(sys.modules)
with anyattn.patch():
    print(*sorted({name.partition(".")[0] for name in set(sys.modules) - before}))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    frameworks = {"transformers", "diffusers", "megatron", "transformer_engine", "xformers", "flash_attn", "triton"}
    assert "anyattn" in done.stdout.split()
    assert not frameworks & set(done.stdout.split())
