"""The disk cache of the CUDA kernels, with the real compiler. It needs no GPU."""

import multiprocessing
import os
from unittest import mock

import pytest
import torch

from anyattn._backends.cuda import compiler, nvrtc
from anyattn._backends.errors import Unavailable
from anyattn._backends.hopper import builds, config
from anyattn._device import CARDS
from anyattn._problem import Problem

BUILD = builds.finish(config.backward(Problem(CARDS["h100"], torch.bfloat16, 64, 64)))


@pytest.fixture(scope="module")
def code():
    try:
        nvrtc.version()
    except Unavailable as reason:
        pytest.skip(str(reason))
    return compiler.compile_kernel(BUILD)[0]


@pytest.fixture
def cache(code, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYATTN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def cached():
    with mock.patch.object(compiler, "compile_kernel", side_effect=AssertionError("it compiled")):
        return compiler.machine_code(BUILD)


def plant():
    """A whole entry with other code in it."""
    with mock.patch.object(compiler, "compile_kernel", return_value=(b"planted", "")):
        compiler.machine_code(BUILD)
    assert cached() == b"planted"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_eight_processes_on_an_empty_cache(code, cache):
    context = multiprocessing.get_context("fork")
    together = context.Barrier(8)

    def rank():
        together.wait(60)
        os._exit(compiler.machine_code(BUILD) != code)

    ranks = [context.Process(target=rank, daemon=True) for _ in range(8)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
    assert [process.exitcode for process in ranks] == [0] * 8
    assert len(entries(cache)) == 1 and cached() == code


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:]],
    ids=["empty", "cut_short", "one_bit"],
)
def test_a_damaged_entry_is_replaced(code, cache, damage):
    compiler.machine_code(BUILD)
    (entry,) = entries(cache)
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiler.machine_code(BUILD) == code
    assert cached() == code


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777], ids=oct)
def test_nothing_is_loaded_from_a_folder_that_others_can_write(code, cache, mode):
    plant()
    entries(cache)[0].parent.chmod(mode)
    assert compiler.machine_code(BUILD) == code


def test_nothing_is_loaded_from_another_user_s_folder(code, cache, monkeypatch):
    plant()
    monkeypatch.setattr(os, "getuid", lambda: cache.stat().st_uid + 1)
    assert compiler.machine_code(BUILD) == code


def test_windows_has_a_cache_though_it_has_no_owners_or_modes(code, cache, monkeypatch):
    compiler.machine_code(BUILD)
    entries(cache)[0].parent.chmod(0o777)
    monkeypatch.delattr(os, "getuid")
    assert cached() == code


def test_a_cache_that_cannot_be_made(code, cache):
    cache.touch()
    assert compiler.machine_code(BUILD) == code


@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_write_that_fails_leaves_nothing_behind(code, cache, fault):
    def half_written(path, data):
        with path.open("wb") as file:
            file.write(data[:100])
        raise fault

    with mock.patch("pathlib.Path.write_bytes", half_written):
        if isinstance(fault, OSError):
            assert compiler.machine_code(BUILD) == code
        else:
            with pytest.raises(KeyboardInterrupt):
                compiler.machine_code(BUILD)
    assert entries(cache) == []
    assert compiler.machine_code(BUILD) == code
