"""Finding NVRTC in the layouts that pip and conda leave, and choosing what it compiles for."""

import sys
from types import SimpleNamespace

import pytest
import torch

from anyattn._backends import driver
from anyattn._backends.cuda import nvrtc
from anyattn._backends.errors import Unavailable

ARCHITECTURES = {
    (11, 7): (35, 37, 50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87),
    (12, 8): (50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120),
    (13, 0): (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121),
}
BYSTANDERS = ("libcaffe2_nvrtc.so", "libnvrtc.alt.so.13", "nvrtc64_120_0.alt.dll", "libnvrtc-builtins.so.12.1")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes empty files in an environment of its own, and returns those that are found, best first."""
    monkeypatch.delenv("ANYATTN_NVRTC_DIR", raising=False)
    wheels = SimpleNamespace(submodule_search_locations=[str(tmp_path / "site/nvidia")])
    monkeypatch.setattr(nvrtc, "importlib", SimpleNamespace(util=SimpleNamespace(find_spec={"nvidia": wheels}.get)))
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "site/torch/__init__.py"))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path / "base"))

    def run(*files, cuda="12.1", newest=13000):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(driver, "_version", lambda: newest)
        for file in map(tmp_path.joinpath, files):
            file.parent.mkdir(parents=True, exist_ok=True)
            for name in (file.name, *BYSTANDERS):
                file.with_name(name).touch()
        return [path.relative_to(tmp_path).as_posix() for path in nvrtc._candidates() if path.is_absolute()]

    return run


@pytest.mark.parametrize(
    "file",
    [
        "site/nvidia/cuda_nvrtc/lib/libnvrtc.so.11.2",
        "site/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
        "site/nvidia/cu13/lib/libnvrtc.so.13",
        "site/nvidia/cuda_nvrtc/bin/nvrtc64_120_0.dll",
        "site/nvidia/cu13/bin/x86_64/nvrtc64_130_0.dll",
        "site/torch/lib/libnvrtc-d833c4f3.so.11.2",
        "site/torch/lib/libnvrtc-b51b459d.so.12",
        "site/torch/lib/nvrtc64_112_0.dll",
        "lib/libnvrtc.so.11.7.99",
        "targets/x86_64-linux/lib/libnvrtc.so.12",
        "bin/nvrtc64_112_0.dll",
        "Library/bin/nvrtc64_120_0.dll",
        "base/lib/libnvrtc.so.12",
    ],
)
def test_layouts(install, file):
    assert install(file) == [file]


@pytest.mark.parametrize(
    ("cuda", "newest", "first", "package"),
    [
        ("11.7", 11080, "11.2", "nvrtc-cu11==11."),
        ("11.7", 13000, "12", "nvrtc-cu12==12."),
        ("12.4", 13000, "12", "nvrtc-cu12==12."),
        ("13.0", 13000, "13", "nvrtc==13."),
    ],
)
def test_the_first_is_one_that_the_driver_takes(install, cuda, newest, first, package):
    found = install(*(f"lib/libnvrtc.so.{number}" for number in ("11.2", "12", "13")), cuda=cuda, newest=newest)
    assert found[0] == f"lib/libnvrtc.so.{first}" and package in nvrtc.remedy()


def test_a_chosen_folder_is_the_only_one(install, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYATTN_NVRTC_DIR", str(tmp_path / "mine"))
    assert install("lib/libnvrtc.so.12") == []
    with pytest.raises(Unavailable, match=r"ANYATTN_NVRTC_DIR is .*mine, which holds none"):
        nvrtc._library.__wrapped__()
    assert install("mine/libnvrtc.so.11.2") == ["mine/libnvrtc.so.11.2"]


def test_one_that_is_too_old_is_passed_over(install, tmp_path, monkeypatch):
    install("site/torch/lib/libnvrtc.so.11.2", "lib/libnvrtc.so.11.2")
    versions = {str(tmp_path / "lib/libnvrtc.so.11.2"): (11, 8)}
    monkeypatch.setattr(nvrtc, "ctypes", SimpleNamespace(CDLL=str))
    monkeypatch.setattr(nvrtc, "_version_of", lambda name: versions.get(name, (11, 3)))
    assert nvrtc._library.__wrapped__() in versions
    versions.clear()
    with pytest.raises(Unavailable, match=r"11\.7 or later does not load .* is 11\.3"):
        nvrtc._library.__wrapped__()


def pretend(monkeypatch, version):
    monkeypatch.setattr(nvrtc, "version", lambda: version)
    monkeypatch.setattr(nvrtc, "_architectures", lambda: [divmod(number, 10) for number in ARCHITECTURES[version]])


@pytest.mark.parametrize(
    ("version", "card", "target"),
    [
        ((11, 7), (7, 0), "sm_70"),
        ((11, 7), (8, 7), "sm_87"),
        ((11, 7), (8, 9), "sm_86"),
        ((11, 7), (9, 0), "compute_86"),
        ((12, 8), (10, 3), "sm_100"),
        ((12, 8), (11, 0), "compute_100"),
        ((12, 8), (12, 1), "sm_120"),
        ((13, 0), (13, 0), "compute_121"),
    ],
)
def test_targets(monkeypatch, version, card, target):
    pretend(monkeypatch, version)
    assert nvrtc.target(card) == target


def test_too_new_for_the_card(monkeypatch):
    pretend(monkeypatch, (13, 0))
    with pytest.raises(Unavailable, match=r"13\.0 no longer compiles for sm70") as caught:
        nvrtc.target((7, 0))
    assert "nvidia-cuda-nvrtc-cu12" in caught.value.refusal.remedy


def test_machine_code_for_a_known_card_and_ptx_for_a_later_one():
    try:
        nvrtc.version()
    except Unavailable as failure:
        pytest.skip(str(failure))
    files = {"one.cu": b'extern "C" __global__ void one(int* x) { *x = 1; }'}
    code, ptx = (
        nvrtc.compile_program("one.cu", files, [f"-arch={nvrtc.target(card)}", "--ptxas-options=-v"])[0]
        for card in ((8, 0), (99, 0))
    )
    assert code.startswith(b"\x7fELF")
    assert b".entry one" in ptx and ptx.endswith(b"\0")
