"""The doctor's examinations. Any of them may crash, so they run in a worker."""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import re
import shutil
import subprocess
import sysconfig
import warnings
from importlib import metadata
from typing import Any, NamedTuple

import torch

from .. import _proof, _settings
from .._backends.base import dtype_name
from .._backends.cache import private_folder
from .._backends.cuda import nvrtc
from .._backends.errors import Unavailable
from .._backends.triton import packing
from .._bench import peers, sampled
from .._bench.operands import Pattern
from .._bench.trial import Trial
from .._bench.worker import describe_error
from .._bench.workloads import Workload
from .._device import describe
from .._plan.select import BACKENDS
from .._problem import Problem, Stage
from . import versions

REPORT_IT = "mend any problem above, or report this with the output of `anyattn doctor`"


class Finding(NamedTuple):
    """`state` is "ok"; "unused" for what is absent or of no use here; or "problem", which has a remedy."""

    state: str
    detail: str
    remedy: str | None = None


def remedy(subject: str) -> str:
    """For a package that is installed and does not work."""
    if subject == "triton":
        return f"pip install --force-reinstall --no-deps '{_requirement('torch', 'triton') or 'triton'}'"
    if subject in ("xformers", "flash-attn"):
        name = subject.replace("-", "_")
        return (
            f'start the program with `anyattn run`, or call anyattn.patch("{name}"); or install a build for this torch'
        )
    return "reinstall torch"


class Probes:
    def __init__(self, device: torch.device) -> None:
        self._device, self._gpu = device, device.type == "cuda"

    @classmethod
    def quiet(cls, device: torch.device) -> Probes:
        """Silences this process: the report says what the libraries would."""
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        return cls(device)

    def examine(self, subject: str) -> Finding:
        return getattr(self, "_" + subject.replace("-", "_"))()

    def backend(self, name: str, work: Workload) -> Finding:
        """One that the user could mend is a problem only if the plan would prefer it."""
        plan = Pattern(work, self._device).plan()
        refusals = dict.fromkeys(found for stage in Stage for found in BACKENDS[name].refusals(plan._problem, stage))
        if not refusals:
            case = self.case(work, name)
            worst = max(error["found"] for error in case["errors"].values())
            if case["status"] == "ok":
                return Finding("ok", f"forward and backward are {worst:.0e} from float64")
            return Finding("problem", f"is {worst:.0e} from float64 on {work}", REPORT_IT)
        reasons, remedies = "; ".join(refusal.reason for refusal in refusals), [refusal.remedy for refusal in refusals]
        if all(remedies) and name in dict(plan._forward.refusals + plan._backward.refusals):
            return Finding("problem", reasons, "; ".join(map(str, remedies)))
        return Finding("unused", reasons)

    def case(self, work: Workload, backend: str | None = None) -> dict[str, Any]:
        trial = Trial(peers.ours(backend), work, self._device)
        found = trial.answer()
        found.update(sampled.report(sampled.Referee(work, self._device).judge(found.pop("samples"))))
        return found if backend else {**found, **trial.memory()}

    def _driver(self) -> Finding:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            usable = torch.cuda.is_available()
        driver = versions.driver()
        if usable:
            return self._card(driver)
        if not (driver or caught or shutil.which("nvidia-smi")):
            return Finding("unused", "no GPU driver found")
        if torch.version.cuda is None:
            return Finding("problem", "an NVIDIA driver is present, but this torch has no CUDA", "install a CUDA torch")
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None and not caught:
            return Finding("problem", f"no GPU is visible; CUDA_VISIBLE_DEVICES is {visible!r}", "unset that variable")
        reason = " ".join(str(caught[0].message).partition(" (Triggered")[0].split()) if caught else "it finds no GPU"
        fix = f"install a driver for CUDA {torch.version.cuda}, or a torch built for the CUDA that nvidia-smi shows"
        return Finding("problem", f"torch cannot use driver {driver or 'of unknown version'}: {reason}", fix)

    def _card(self, driver: str | None) -> Finding:
        device = self._device if self._gpu else torch.device("cuda")
        try:
            (torch.ones(1, device=device) + 1).item()
        except RuntimeError as error:
            built = f"this torch, built for {' '.join(torch.cuda.get_arch_list())}, cannot run on the card"
            return Finding("problem", f"{built}: {describe_error(error)}", "install a torch built for this card")
        return Finding("ok", f"{driver or 'it'} runs torch on {describe(device)}")

    def _triton(self) -> Finding:
        version = importlib.import_module("triton").__version__
        importlib.import_module("triton.language")
        wanted = _requirement("torch", "triton")
        if wanted and not _fits(version, wanted):
            return Finding("problem", f"is {version}, but this torch was made for {wanted}", remedy("triton"))
        return Finding("ok", version)

    def _compiler(self) -> Finding:
        """Triton builds its launchers with the C compiler."""
        compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
        state = "problem" if self._uses_tritons_launchers() else "unused"
        if compiler is None or shutil.which(compiler) is None:
            reason = "no gcc or clang on PATH" if compiler is None else f"CC is {compiler!r}, which is not a program"
            return Finding(state, f"{reason}; only Triton's launchers need one", "install gcc, or set CC")
        command = [compiler, "-fsyntax-only", "-I", sysconfig.get_paths()["include"], "-x", "c", "-"]
        run = subprocess.run(command, input="#include <Python.h>\n", capture_output=True, text=True, errors="replace")
        if run.returncode:
            reason = f"{compiler} cannot compile Python.h: {run.stderr.strip().partition(chr(10))[0]}"
            return Finding(state, reason, "install the Python and C headers (python3-dev and libc6-dev on Debian)")
        return Finding("ok", compiler)

    def _uses_tritons_launchers(self) -> bool:
        card = describe(self._device)
        if BACKENDS["triton"].refusals(Problem(card, torch.float16, 64, 64), Stage.FORWARD):
            return False
        return not packing.knows(card, versions.installed("triton") or "")

    def _nvrtc(self) -> Finding:
        nvidia = self._gpu and not torch.version.hip
        try:
            path = nvrtc.location()
            place = path if path.is_absolute() else f"{path} on the system's library path"
            found = "{}.{} from {}".format(*nvrtc.version(), place)
            if nvidia:
                found += f"; compiles for {nvrtc.target(describe(self._device).capability)}"
        except Unavailable as failure:
            return Finding("problem" if nvidia else "unused", *failure.refusal)
        return Finding("ok", found)

    def _self_test(self) -> Finding:
        """The verdicts that this process has reached so far."""
        passed, failed = [], []
        for (name, problem, stage), refusal in _proof.verdicts.items():
            if refusal is None:
                passed.append(f"{name} {stage.value} ({dtype_name(problem.dtype)}, {problem.dim}/{problem.value_dim})")
            else:
                failed.append(f"{name}: {refusal.reason}")
        if failed:
            return Finding("problem", "; ".join(failed), REPORT_IT)
        if passed:
            return Finding("ok", f"passed by {', '.join(passed)}")
        return Finding("unused", "no kernel that needs one has run")

    def _cache(self) -> Finding:
        folder = _settings.cache_folder()
        if not self._gpu:
            return Finding("unused", f"{folder}; only GPU kernels are compiled")
        if not all(private_folder(backend) for backend in ("cuda", "triton")):
            reason = f"{folder} cannot be written, or others can write it, so each process compiles its kernels anew"
            return Finding("problem", reason, "set ANYATTN_CACHE_DIR to a folder of your own")
        return Finding("ok", str(folder))

    def _settings(self) -> Finding:
        try:
            cap, checking = _settings.scratch_cap(describe(self._device).memory), _settings.checking()
        except ValueError as error:
            return Finding("problem", str(error), "correct or unset that variable")
        return Finding("ok", f"scratch cap {cap >> 20} MiB{'; checking mode, which synchronises' * checking}")

    def _xformers(self) -> Finding:
        operators = importlib.import_module("xformers.ops")
        library = importlib.import_module("xformers")
        failure = getattr(getattr(library, "_cpp_lib", None), "_cpp_library_load_exception", None)
        if failure is not None:
            return Finding("problem", f"cannot load its operators: {describe_error(failure)}", remedy("xformers"))
        return self._called("xformers", operators.memory_efficient_attention)

    def _flash_attn(self) -> Finding:
        return self._called("flash-attn", importlib.import_module("flash_attn").flash_attn_func)

    def _called(self, subject: str, attention: Any) -> Finding:
        version = versions.installed(subject) or "a source tree"
        if not self._gpu:
            return Finding("problem", f"{version} imports, but has no kernel for this device", remedy(subject))
        q = torch.randn(1, 64, 2, 64, device=self._device, dtype=torch.float16, requires_grad=True)
        attention(q, q, q).sum().backward()
        torch.cuda.synchronize(self._device)
        return Finding("ok", f"{version} runs a small call")


def mismatch(subject: str) -> str | None:
    """What a package's metadata says against this torch. It explains a failure to load."""
    version = versions.installed(subject) or ""
    built = re.search(r"torch(\d+\.\d+)", version)  # as in 2.6.3+cu123torch2.4cxx11abiFALSE
    wanted = f"torch=={built[1]}" if built else _requirement(subject, "torch")
    if wanted and not _fits(torch.__version__, wanted):
        return f"{version} was built for {wanted}, but torch is {torch.__version__}"
    return None


def _requirement(distribution: str, name: str) -> str | None:
    """What a distribution always asks of another, such as "triton==3.6.0"."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        for entry in metadata.requires(distribution) or ():
            text, _, marker = re.sub(r"[\s()]", "", entry).partition(";")
            if re.match(rf"{name}[<>=~]", text) and "extra" not in marker:
                return text
    return None


def _fits(version: str, requirement: str) -> bool:
    """Whether the major and minor numbers are those of a pin. Ranges always fit."""
    pin = re.search(r"[=~]=(\d+\.\d+)", requirement)
    return pin is None or version.split(".")[:2] == pin[1].split(".")
