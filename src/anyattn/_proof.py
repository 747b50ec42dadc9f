"""On an architecture that anyattn has never run on, a CUDA backend must match `blocked` before it is used.

Each pass is tried once a process, on a small causal call with the dtype and head dims of the call at hand.
"""

from __future__ import annotations

import threading
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from ._backends import driver, scratch
from ._backends.base import dtype_name
from ._backends.errors import Refusal, Unavailable
from ._backends.tape import Recorder
from ._call import Band, Call, Result, Upstream, split
from ._device import Device, describe
from ._plan.select import BACKENDS
from ._problem import Problem, Stage, problem_of

RUN_ON = {(9, 0)}

_NOT_CUDA = ("triton", "blocked")
_REPORT = "report this with the output of `anyattn doctor`"
# Queries and keys. They end inside a tile, and decoding has enough keys to split them.
_TRAINING, _DECODING = (150, 333), (3, 1100)
_HEADS, _KV_HEADS = 4, 2
# As a share of a tensor's largest element. These tell wrong kernels from right ones, and measure no accuracy.
_LIMITS = {torch.bfloat16: 4e-2, torch.float16: 5e-3, torch.float32: 1e-4}
_TF32_LIMIT = 1e-2

verdicts: dict[tuple[str, Problem, Stage], Refusal | None] = {}
_lock = threading.Lock()


def is_needed(name: str, card: Device) -> bool:
    return name not in _NOT_CUDA and card.kind == "cuda" and card.capability not in RUN_ON


def refusal(name: str, problem: Problem, stage: Stage, device: torch.device) -> Refusal | None:
    """Why the backend must not run this pass, or None. It raises if memory runs out, and then tries again next time."""
    if not is_needed(name, problem.device):
        return None
    key = name, _plain(problem), stage
    with _lock:
        if key not in verdicts:
            verdicts[key] = _on_own_thread(*key, device)
        return verdicts[key]


def _plain(problem: Problem) -> Problem:
    """Without what the test leaves out."""
    kept = {name: getattr(problem, name) for name in ("kv_dtype", "few_queries", "deterministic", "tf32", "few_keys")}
    return Problem(*problem[:4], **kept, short=problem.short if problem.fits_one_tile else 0)


def _on_own_thread(name: str, problem: Problem, stage: Stage, device: torch.device) -> Refusal | None:
    """A new thread has none of the caller's modes: autograd, inference, autocast, torch.func or a tracer."""
    verdict: Future[Refusal | None] = Future()

    def run() -> None:
        try:
            if device.type == "cuda":
                _leave_callers_stream(device)
            with torch.no_grad():
                verdict.set_result(_verdict(name, problem, stage, device))
        except BaseException as error:
            verdict.set_exception(error)

    watching = device.type == "cuda" and torch.cuda.get_sync_debug_mode()  # this one is the whole process's
    try:
        if watching:
            torch.cuda.set_sync_debug_mode(0)
        threading.Thread(target=run, name="anyattn-proof").start()
        return verdict.result()
    finally:
        if watching:
            torch.cuda.set_sync_debug_mode(watching)


def _leave_callers_stream(device: torch.device) -> None:
    """So that nothing of the proof waits for the caller's work, or ends up in a CUDA graph that is being captured."""
    torch.cuda.set_device(device)
    driver.ignore_captures()
    torch.cuda.set_stream(torch.cuda.Stream(device))
    if torch.cuda.is_current_stream_capturing():  # torch hands out a few streams in turn
        torch.cuda.set_stream(torch.cuda.Stream(device, priority=-1))


def _verdict(name: str, problem: Problem, stage: Stage, device: torch.device) -> Refusal | None:
    try:
        errors = _errors(name, problem, stage, device)
    except Unavailable as failure:
        return failure.refusal
    except RuntimeError as error:
        if scratch.is_exhausted(error):
            raise
        fault = str(error).strip().partition("\n")[0]
    else:
        limit = _TF32_LIMIT if problem.tf32 else _LIMITS[problem.dtype]
        wrong = [f"{part} is off by {error:.1e}" for part, error in errors.items() if not error <= limit]
        if not wrong:
            return None
        fault = f"{', '.join(wrong)}, where {limit:.0e} is allowed"
    what = f"{stage.value}, {dtype_name(problem.dtype)}, head dims {problem.dim}/{problem.value_dim}"
    return Refusal(f"failed its self-test on {problem.device} ({what}): {fault}", _REPORT)


def _errors(name: str, problem: Problem, stage: Stage, device: torch.device) -> dict[str, float]:
    """Against `blocked` in float64 on the CPU, which owes nothing to the card."""
    call, d_out = _draw(problem)
    exact = call._replace(q=call.q.double(), k=call.k.double(), v=call.v.double())
    call = call._replace(q=call.q.to(device), k=call.k.to(device), v=call.v.to(device))
    host = problem_of(exact, describe(exact.q.device), False)
    result = _run("blocked", host, Stage.FORWARD, exact)
    if stage is Stage.FORWARD:
        out, stats = _run(name, problem, stage, call)
        lse_error = (stats.cpu().sum(0) - result.stats.sum(0)).abs().max()
        return {"out": _error(out, result.out), "the LSE": float(lse_error)}
    wanted = _run("blocked", host, stage, exact, result, Upstream(d_out.double(), None, False))
    given = Result(result.out.to(problem.dtype).to(device), result.stats.float().to(device))
    found = _run(name, problem, stage, call, given, Upstream(d_out.to(device), None, False))
    return {part: _error(getattr(found, part), getattr(wanted, part)) for part in ("dq", "dk", "dv")}


def _draw(problem: Problem) -> tuple[Call, Tensor]:
    """A call on the CPU, and the gradient of its output."""
    generator = torch.Generator().manual_seed(0)

    def normal(tokens: int, heads: int, dim: int, dtype: torch.dtype | None = None) -> Tensor:
        drawn = torch.randn(1, tokens, heads, dim, generator=generator, dtype=torch.float32, device="cpu")
        return drawn.to(dtype or problem.dtype)

    rows, columns = _DECODING if problem.few_queries else _TRAINING
    if problem.short:
        rows, columns = problem.short - 3, problem.short - 1
    elif problem.few_keys:
        columns = problem.few_keys - 1
    q, kv_heads = normal(rows, _HEADS, problem.dim), _HEADS if problem.short else _KV_HEADS
    k, v = (normal(columns, kv_heads, dim, problem.kv_dtype) for dim in (problem.dim, problem.value_dim))
    call = Call(q, k, v, band=Band(bottom_high=0), scale=problem.dim**-0.5, deterministic=problem.deterministic)
    return call, normal(rows, _HEADS, problem.value_dim)


def _run(name: str, problem: Problem, stage: Stage, call: Call, *more: Any) -> Any:
    backend = BACKENDS[name]
    config = backend.configure(problem, stage)
    return getattr(backend, stage.value)(call, *more, config, Recorder(call.q.device, split(call)[0]))


def _error(found: Tensor, wanted: Tensor) -> float:
    return float((found.cpu().double() - wanted).abs().max() / wanted.abs().max())
