import json
import sys
import warnings
from pathlib import Path

import pytest
import torch

from anyattn import _proof
from anyattn._backends.cuda import nvrtc
from anyattn._backends.errors import Refusal
from anyattn._bench.worker import Failure
from anyattn._cli import doctor, main, probes, shape, versions
from anyattn._device import CARDS, Device
from anyattn._plan import select
from anyattn._problem import Problem, Stage

CPU = torch.device("cpu")


def install(folder, name, version, source, requires=""):
    module = name.replace("-", "_")
    (folder / module).mkdir()
    (folder / module / "__init__.py").write_text(source)
    (folder / f"{module}-{version}.dist-info").mkdir()
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}"
    (folder / f"{module}-{version}.dist-info" / "METADATA").write_text(metadata)


class InProcess:
    """A worker without the seconds that a new process takes."""

    def __init__(self, make, timeout):
        self.probes = probes.Probes(CPU)

    def ask(self, method, *arguments):
        try:
            return getattr(self.probes, method)(*arguments)
        except ValueError as error:
            raise Failure(str(error)) from None

    def close(self):
        pass


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(doctor, "Worker", InProcess)
    monkeypatch.setattr(doctor, "_present", lambda subject: False)


def test_broken_packages_are_named_with_their_remedy_and_attention_still_works(tmp_path, monkeypatch, capfd):
    crash = "import os; print('noise'); os._exit(139)"
    install(tmp_path, "xformers", "0.0.20", crash, "Requires-Dist: torch (==1.13.1)\n")
    install(tmp_path, "flash-attn", "2.0.1+cu117torch1.12cxx11abi", "raise ImportError('undefined symbol: _ZN3c10')")
    install(tmp_path, "triton", "3.1.0", "raise ImportError('libtriton.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "triton", raising=False)
    status = main(["doctor", "--device", "cpu", "--json"])
    report = json.loads(capfd.readouterr().out)
    checks = report["checks"]
    assert (status, report["works"]) == (0, True)
    assert {checks[name]["state"] for name in ("xformers", "flash-attn", "triton")} == {"problem"}
    assert "built for torch==1.13.1" in checks["xformers"]["detail"]
    assert "crashed: exit status 139" in checks["xformers"]["detail"]
    assert 'anyattn.patch("xformers")' in checks["xformers"]["remedy"]
    assert "built for torch==1.12" in checks["flash-attn"]["detail"]
    assert "undefined symbol" in checks["flash-attn"]["detail"]
    assert "libtriton.so" in checks["triton"]["detail"]
    assert checks["triton"]["remedy"].startswith("pip install")
    assert [checks[f"{name} backend"]["state"] for name in ("hopper", "mma", "blocked")] == ["unused", "unused", "ok"]
    assert 0 < report["cases"][0]["errors"]["dk"]["found"] < 5e-6


def test_a_case_from_a_config(in_process, tmp_path, capsys):
    pytest.importorskip("transformers")
    config = {"num_attention_heads": 4, "num_key_value_heads": 1, "hidden_size": 64, "sliding_window": 16}
    config.update(model_type="mistral", num_hidden_layers=1)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["doctor", str(tmp_path), *"--device cpu --tokens 50,20 --dtype fp16".split()]) == 0
    text = capsys.readouterr().out
    assert "2 documents, 70 tokens, 4/1 heads x 16, float16, causal, window 15" in text
    for part in ("backward: blocked", "error against float64: out ", "MiB at the peak", "Attention works on cpu."):
        assert part in text


def test_a_bad_setting_fails_with_its_name(in_process, monkeypatch, capsys):
    monkeypatch.setenv("ANYATTN_SCRATCH_MB", "lots")
    assert main("doctor --device cpu --tokens 40 --softcap 5".split()) == 1
    text = capsys.readouterr().out
    assert "PROBLEM  ANYATTN_SCRATCH_MB is 'lots'" in text
    assert "DOES NOT WORK" in text


def test_a_wrong_answer_fails(in_process, monkeypatch, capsys):
    monkeypatch.setattr("anyattn._bench.peers.attention", lambda q, k, v, **options: q + k.sum() + v.sum())
    assert main(["doctor", "--device", "cpu"]) == 1
    assert "(WRONG)" in capsys.readouterr().out


@pytest.mark.parametrize(
    "cuda, warning, visible, detail, remedy",
    [
        (None, None, None, "this torch has no CUDA", "install a CUDA torch"),
        ("13.0", "The NVIDIA driver on your system is too old", None, "470.1: The NVIDIA driver", "for CUDA 13.0"),
        ("13.0", None, "", "CUDA_VISIBLE_DEVICES is ''", "unset"),
    ],
)
def test_a_driver_that_torch_cannot_use(monkeypatch, cuda, warning, visible, detail, remedy):
    monkeypatch.setattr(versions, "driver", lambda: "470.1")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warning and warnings.warn(warning, stacklevel=1))
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    finding = probes.Probes(CPU).examine("driver")
    assert finding.state == "problem"
    assert detail in finding.detail
    assert remedy in finding.remedy


@pytest.mark.parametrize("compiler, detail", [("no-such-cc", "not a program"), ("false", "cannot compile Python.h")])
@pytest.mark.parametrize(
    "card, triton, state",
    [
        (Device("MI300X", "rocm"), "3.6.0", "problem"),
        (CARDS["h100"], "3.5.1", "problem"),
        (CARDS["h100"], "3.6.0", "unused"),
        (CARDS["t4"], "3.5.1", "unused"),
        (CARDS["cpu"], "3.5.1", "unused"),
    ],
)
def test_a_compiler_matters_only_for_tritons_launchers(monkeypatch, compiler, detail, card, triton, state):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(probes, "describe", lambda device: card)
    monkeypatch.setattr(versions, "installed", {"triton": triton}.get)
    monkeypatch.setattr("anyattn._backends.triton._installation", lambda: None)
    finding = probes.Probes(CPU).examine("compiler")
    assert finding.state == state
    assert detail in finding.detail


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_the_report_names_no_user_and_no_home(in_process, tmp_path, monkeypatch, capsys, flags):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "Ada Byron"))
    monkeypatch.setenv("LOGNAME", "ada")
    monkeypatch.setenv("ANYATTN_CACHE_DIR", "/scratch/ada/nevada/kernels_ada")
    monkeypatch.setattr(nvrtc, "version", lambda: (12, 1))
    monkeypatch.setattr(nvrtc, "location", lambda: tmp_path / "Ada Byron/lib/libnvrtc.so.12")
    assert main(["doctor", "--device", "cpu", *flags]) == 0
    text = capsys.readouterr().out
    assert "12.1 from ~/lib/libnvrtc.so.12" in text and "/scratch/<user>/nevada/kernels_<user>" in text
    assert "Byron" not in text and "self-test" in text


def test_the_self_tests_verdicts(monkeypatch):
    problem, examine = Problem(CARDS["t4"], torch.float16, 64, 32), probes.Probes(CPU).examine
    monkeypatch.setattr(_proof, "verdicts", verdicts := {})
    assert examine("self-test").state == "unused"
    verdicts["mma", problem, Stage.FORWARD] = None
    assert examine("self-test")[:2] == ("ok", "passed by mma forward (float16, 64/32)")
    verdicts["mma", problem, Stage.BACKWARD] = Refusal("dq is off")
    assert examine("self-test")[:2] == ("problem", "mma: dq is off")


@pytest.mark.parametrize(("card", "state"), [("a100", "unused"), ("h100", "unused"), ("b200", "problem")])
def test_a_missing_triton_is_a_problem_only_where_it_would_be_the_first_choice(monkeypatch, card, state):
    plan = probes.Pattern.plan
    monkeypatch.setattr(nvrtc, "version", lambda: (12, 8))
    monkeypatch.setattr("anyattn._backends.triton._installation", lambda: Refusal("it is absent", "install it"))
    monkeypatch.setattr(
        probes.Pattern, "plan", lambda self: select.plan(plan(self)._problem._replace(device=CARDS[card]), None)
    )
    finding = probes.Probes(CPU).backend("triton", shape.default(gpu=True)._replace(lengths=(200,), dim=64))
    assert finding[:2] == (state, "it is absent")


def test_without_nvrtc(monkeypatch):
    monkeypatch.setattr(nvrtc, "_library", nvrtc._library.__wrapped__)
    monkeypatch.setattr(nvrtc, "_candidates", lambda: [Path("libnvrtc-absent.so.12")])
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    state, detail, remedy = probes.Probes(torch.device("cuda")).examine("nvrtc")
    assert (state, remedy) == ("problem", "pip install 'nvidia-cuda-nvrtc-cu12==12.*'")
    assert "libnvrtc-absent" in detail


def test_a_triton_that_torch_was_not_made_for(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(probes.metadata, "requires", lambda name: ['triton (~=2.1.0) ; platform_system == "Linux"'])
    finding = probes.Probes(CPU).examine("triton")
    assert finding.state == "problem"
    assert finding.remedy.endswith("'triton~=2.1.0'")


def test_a_cache_that_cannot_be_written_or_that_others_can(tmp_path, monkeypatch):
    def finding(folder):
        monkeypatch.setenv("ANYATTN_CACHE_DIR", str(folder))
        return probes.Probes(torch.device("cuda")).examine("cache")

    (tmp_path / "file").touch()
    assert "ANYATTN_CACHE_DIR" in finding(tmp_path / "file" / "cache").remedy
    assert finding(tmp_path) == ("ok", str(tmp_path), None)
    (tmp_path / "triton").chmod(0o777)
    assert finding(tmp_path).state == "problem"
