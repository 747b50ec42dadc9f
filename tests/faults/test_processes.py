"""Faults of the machine, each in a new process whose steps are held to float64."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import anyattn
from anyattn._bench.race import cache_variables

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the faults are made with POSIX calls")
each_compiler = pytest.mark.parametrize(
    "backend", [pytest.param("triton", marks=pytest.mark.gpu), pytest.param("hopper", marks=pytest.mark.hopper)]
)


def afflicted(backend, *faults, **variables):
    """The backends that served a call meant for `backend`, and anyattn's warnings. None unsets a variable."""
    paths = [str(Path(anyattn.__file__).parents[1]), str(Path(__file__).parents[1])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **variables}
    environment = {name: value for name, value in environment.items() if value is not None}
    device = "cpu" if backend == "blocked" else "cuda"
    command = [sys.executable, "-B", Path(__file__).with_name("afflicted.py"), device, backend, *faults]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout)
    return found["backends"], found["warnings"]


def unwritable_home(folder):
    """Under a file, since permissions do not bind root."""
    (folder / "file").touch()
    return {**dict.fromkeys(cache_variables("")), "XDG_CACHE_HOME": None, "HOME": str(folder / "file" / "home")}


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_a_cpu_needs_no_compiler_and_no_disk(tmp_path):
    found = afflicted("blocked", "no_triton", "full_disk", "threads", PATH="", **unwritable_home(tmp_path))
    assert found == (["blocked"], [])


@each_compiler
def test_a_read_only_home_costs_only_the_cache(backend, tmp_path):
    assert afflicted(backend, **unwritable_home(tmp_path)) == ([backend], [])


@pytest.mark.hopper
def test_hopper_needs_no_triton_no_c_compiler_and_no_disk(tmp_path):
    assert afflicted("hopper", "no_triton", "full_disk", PATH="", **cache_variables(tmp_path)) == (["hopper"], [])


@pytest.mark.gpu
@pytest.mark.skipif(bool(torch.version.hip), reason="on ROCm, Triton's own launchers run")
def test_triton_needs_no_c_compiler(tmp_path):
    assert afflicted("triton", PATH="", CC=None, **cache_variables(tmp_path)) == (["triton"], [])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "faults, cause",
    [
        (["no_triton"], "Triton is not installed"),
        (["full_disk"], "could not build"),
    ],
    ids=["no_triton", "full_disk"],
)
def test_without_what_triton_needs_mma_serves_and_warns_once(faults, cause, tmp_path):
    backends, warnings = afflicted("triton", *faults, **cache_variables(tmp_path))
    assert backends == ["mma"]
    assert len(warnings) == 1 and cause in warnings[0] and "Remedy: " in warnings[0]


@pytest.mark.gpu
def test_without_either_compiler_blocked_serves_and_names_both():
    backends, warnings = afflicted("triton", "no_triton", "no_nvrtc")
    assert backends == ["blocked"] and len(warnings) == 2
    assert "not triton: Triton is not installed" in warnings[0] and "not mma: NVRTC" in warnings[1]


@pytest.mark.hopper
def test_without_nvrtc_triton_serves_and_warns_once():
    backends, warnings = afflicted("hopper", "no_nvrtc")
    assert backends == ["triton"]
    assert len(warnings) == 1 and "libnvrtc" in warnings[0] and "Remedy: " in warnings[0]


@each_compiler
def test_after_an_interrupted_compile_four_threads_compile_at_once(backend, tmp_path):
    assert afflicted(backend, "interrupt", "threads", **cache_variables(tmp_path)) == ([backend], [])


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A cache that eight processes filled at once, and what served each."""
    folder = tmp_path_factory.mktemp("cache")
    with ThreadPoolExecutor(8) as threads:
        return folder, list(threads.map(lambda _: afflicted("triton", **cache_variables(folder)), range(8)))


@pytest.mark.gpu
def test_eight_processes_on_an_empty_triton_cache(filled):
    assert filled[1] == [(["triton"], [])] * 8


@pytest.mark.gpu
def test_a_damaged_triton_cache(filled):
    for path in files(filled[0]):
        path.write_bytes(path.read_bytes()[:40])
    backends, warnings = afflicted("triton", **cache_variables(filled[0]))
    assert backends == ["triton"] or "cache" in warnings[0].lower()


@pytest.mark.gpu
def test_triton_stays_out_of_a_cache_that_others_can_write(tmp_path):
    variables = cache_variables(tmp_path)
    del variables["CUDA_CACHE_PATH"]
    for folder in (*variables.values(), Path(variables["ANYATTN_CACHE_DIR"], "triton")):
        os.mkdir(folder)
        os.chmod(folder, 0o777)
    assert afflicted("triton", **variables)[0] == ["triton"]
    assert not files(tmp_path)
