import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import anyattn
from anyattn._cli import main, run

NOTHING = "anyattn run: served no attention call\n"
PROGRAM = """
import json, multiprocessing, os, sys

def served_by():
    from flash_attn import flash_attn_func
    return flash_attn_func.__module__.split(".")[0]

def work():
    sys.exit(served_by() != "anyattn")

if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start()
    worker.join()
    print(json.dumps([sys.argv, served_by(), worker.exitcode, os.environ.get("SITE_RAN"), sys.stdin.read()]))
    sys.exit(7)
"""


def python(folder, *words):
    path = os.pathsep.join((str(Path(anyattn.__file__).parents[1]), str(folder)))
    options = {"cwd": folder, "env": {**os.environ, "PYTHONPATH": path}, "timeout": 300}
    return subprocess.run([sys.executable, *words], input="typed", capture_output=True, text=True, **options)


def under_run(monkeypatch, folder, *words):
    """As `anyattn run`, less the time that it takes to start."""
    started = []
    monkeypatch.setattr(os, "execve", lambda path, command, environment: started.append((command, environment)))
    monkeypatch.setenv("PYTHONPATH", str(Path(anyattn.__file__).parents[1]))
    monkeypatch.setenv("TMPDIR", str(folder))
    main(["run", *map(str, words)])
    return subprocess.run(started[0][0], env=started[0][1], capture_output=True, text=True, timeout=300)


def test_a_script_keeps_its_arguments_input_status_and_site_and_its_workers_are_patched(tmp_path):
    (tmp_path / "my train.py").write_text(PROGRAM)
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['SITE_RAN'] = __file__")
    words = ["my train.py", "--patch", "x", "--", "-m", "--help", "a b", "$HOME", ""]
    result = python(tmp_path, "-m", "anyattn", "run", *words)
    assert (result.returncode, result.stderr) == (7, NOTHING)
    assert json.loads(result.stdout) == [words, "anyattn", 0, str(tmp_path / "sitecustomize.py"), "typed"]


@pytest.mark.parametrize(
    "first",
    [
        "import torch.nn",
        "import anyattn.masks",
        "assert importlib.util.find_spec('torch').origin and 'torch' not in sys.modules; import xformers.ops",
        "assert importlib.metadata.version('flash-attn').startswith('2.')",
    ],
)
def test_torch_loads_only_when_the_program_reaches_for_it_or_for_a_patched_package(tmp_path, monkeypatch, first):
    (tmp_path / "train.py").write_text(
        "import importlib.metadata, importlib.util, sys\n"
        "assert 'torch' not in sys.modules\n"
        f"{first}\n"
        "print(*sys.modules['anyattn.compat._patching']._active)"
    )
    result = under_run(monkeypatch, tmp_path, tmp_path / "train.py")
    assert (tuple(result.stdout.split()), result.stderr) == (run.defaults(), NOTHING)


def test_threads_that_import_at_once_all_get_the_patch(tmp_path, monkeypatch):
    for name in ("flash_attn", "flash_attn_2_cuda", "xformers"):
        (tmp_path / f"{name}.py").write_text("raise OSError('undefined symbol')")
    (tmp_path / "train.py").write_text(
        "import time\n"
        "from concurrent.futures import ThreadPoolExecutor\n"
        "names = 'flash_attn xformers torch flash_attn anyattn flash_attn_2_cuda'.split()\n"
        "with ThreadPoolExecutor(6) as threads:\n"
        "    found = threads.map(lambda n: time.sleep(n / 50) or __import__(names[n]), range(6))\n"
        "print(*(module.__spec__.origin == 'anyattn' for module in found))"
    )
    result = under_run(monkeypatch, tmp_path, tmp_path / "train.py")
    assert result.stdout == "True True False True False True\n", result.stderr


@pytest.mark.skipif(os.name == "nt", reason="needs fork")
def test_one_summary_counts_the_calls_of_every_process(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(
        """
import multiprocessing, subprocess, sys, torch
from anyattn.compat._tally import left
from flash_attn import flash_attn_func

def step():
    q = torch.ones(1, 4, 1, 8)
    flash_attn_func(q, q, q)
    left["calls left to a peer"] += 1

if __name__ == "__main__":
    step()
    for method in ("fork", "spawn"):
        worker = multiprocessing.get_context(method).Process(target=step)
        worker.start()
        worker.join()
    subprocess.run([sys.executable, "-c", "pass"])
    sys.exit(3)
"""
    )
    result = under_run(monkeypatch, tmp_path, tmp_path / "train.py")
    assert result.returncode == 3 and not list(tmp_path.glob("anyattn-run-*"))
    assert result.stderr.splitlines()[-2:] == [
        "anyattn run: served attention passes (forward or backward): 3 on blocked",
        "anyattn run: calls left to a peer: 3",
    ]
    assert result.stderr.count("anyattn run") == 2


@pytest.mark.skipif(os.name == "nt", reason="needs signals")
def test_a_pipeline_gets_the_usual_signals_and_its_small_python_programs_say_nothing(tmp_path):
    pipeline = '(while :; do echo y; done) | head -n 1; (ulimit -f 0; echo y > big) 2>&-; kill -l $?; "$0" -c pass'
    result = python(tmp_path, "-m", "anyattn", "run", "sh", "-c", pipeline, sys.executable)
    assert result.stdout.split() == ["y", "XFSZ"] and "anyattn" not in result.stderr


def test_a_program_that_never_imports_torch_is_told_that_nothing_was_served(tmp_path):
    assert python(tmp_path, "-m", "anyattn", "run", "-m", "platform").stderr == NOTHING


def test_a_module_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, sys, flash_attn\n"
        "print(os.environ['RANK'], sys.argv[1:], flash_attn.flash_attn_func.__module__, sys.stdout.write_through)"
    )
    torchrun = "-m torch.distributed.run --nproc_per_node 1 --master_addr 127.0.0.1 --master_port 0".split()
    result = python(tmp_path, *torchrun, *"-m anyattn run --patch flash_attn -m train --lr 3".split())
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("0 ['--lr', '3'] anyattn.")
    assert result.stdout.endswith(" True\n")


@pytest.mark.parametrize(
    "words, ours",
    [("a.py --patch x", 0), ("--patch sdpa a.py -h", 2), ("--patch=sdpa -m mod --patch", 1), ("-mmod", 0), ("-h", 1)],
)
def test_our_flags_end_where_the_program_begins(words, ours):
    assert run.split(words.split()) == (words.split()[:ours], words.split()[ours:])


def test_a_command_on_the_path_is_run_as_it_is():
    assert run._command([sys.executable, "-c", "pass"]) == [sys.executable, "-c", "pass"]


@pytest.mark.parametrize(
    "words, message",
    [
        ("", "name a script"),
        ("-m", "name a script"),
        ("absent.py", "absent.py is neither a file nor a command"),
        ("--patch flash -m json", "each name must be one of sdpa, "),
    ],
)
def test_mistakes_are_named_before_anything_runs(words, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["run", *words.split()])
    assert stop.value.code == 2
    assert message in capsys.readouterr().err
