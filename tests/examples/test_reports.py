"""The programs of the five failure reports against float64: small on a CPU, and at the reported sizes on a GPU."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import anyattn
from anyattn import _dispatch
from harness import reference
from harness.cards import standing_in_for

pytestmark = pytest.mark.filterwarnings("ignore:.*sdp_kernel:FutureWarning")

FOLDER = Path(__file__).parents[2] / "examples/reports"
SMALL = {"mistral_finetune": 150, "flash_only_sdpa": 10, "xformers_5d": 48, "infllm_stages": 128, "gemma4_rank": 150}


def plain_step(dtype, q, k, v, d_out, **options):
    inputs = [tensor.detach().to(dtype).requires_grad_() for tensor in (q, k, v)]
    out = reference.attention(*inputs, **options)
    return [out.detach(), *torch.autograd.grad(out, inputs, d_out.to(dtype).view(out.shape))]


def mistral_finetune(program, dtype):
    """One head at a time: dense scores for all would not fit a card."""
    options = {"causal": True, "seqs": anyattn.Sequences.from_lengths(program.lengths)}
    heads = zip(*(tensor[0].split(1, 1) for tensor in (program.q, program.k, program.v, program.d_out)))
    return [torch.cat(parts, 1) for parts in zip(*(plain_step(dtype, *head, **options) for head in heads))]


def flash_only_sdpa(program, dtype):
    return plain_step(dtype, *(tensor[:, :, None] for tensor in (program.q, program.k, program.v, program.d_out)))


def xformers_5d(program, dtype):
    return plain_step(dtype, *(tensor.flatten(2, 3) for tensor in (program.q, program.k, program.v, program.d_out)))


def infllm_stages(program, dtype):
    def repeated(tensor):
        return tensor.to(dtype).repeat_interleave(4, 1)

    def scores(q, k, offset):
        rows, columns = (torch.arange(tensor.shape[2], device=q.device) for tensor in (q, k))
        return q.to(dtype) @ repeated(k).mT * 128**-0.5, rows[:, None] - columns + offset

    local, distance = scores(program.local_q, program.local_k, program.window)
    local = local.masked_fill((distance < 0) | (distance >= program.window), -torch.inf)
    older, distance = scores(program.global_q, program.global_k, program.offset)
    weights = torch.cat((local, older.masked_fill(distance < program.window, -torch.inf)), -1).softmax(-1)
    values = repeated(torch.cat((program.local_v, program.global_v), 2))
    return [weights @ values, weights[..., : local.shape[-1]].sum(2)]


def gemma4_rank(program, dtype):
    options = {"causal": True, "scale": 1.0, "seqs": anyattn.Sequences.from_lengths(program.lengths)}
    return [
        result
        for (_, inputs, d_out), window in zip(program.layers, ((1023 * program.longest // 5743, 0), None))
        for result in plain_step(dtype, *inputs, d_out, window=window, **options)
    ]


def has_half_products(device):
    """An old torch has none on a CPU."""
    try:
        half = torch.ones(2, 2, dtype=torch.float16, device=device)
        (half @ half).softmax(-1)
    except RuntimeError:
        return False
    return True


def check(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    torch.manual_seed(0)
    with anyattn.patch():
        program = SimpleNamespace(**runpy.run_path(str(FOLDER / f"{name}.py")))
        found = program.step()
    dtype, plain_program = found[0].dtype, globals()[name]
    exact = plain_program(program, torch.float64)
    comparable = dtype == torch.bfloat16 or (dtype == torch.float16 and has_half_products(program.device))
    plain = plain_program(program, dtype) if comparable else exact
    assert len(found) == len(exact)
    for n, (ours, theirs, right) in enumerate(zip(found, plain, exact)):
        error, yardstick = (
            float((each.detach().reshape(right.shape) - right).norm() / right.norm()) for each in (ours, theirs)
        )
        allowed = 5e-6 if dtype == torch.float32 else 2 * yardstick + torch.finfo(dtype).eps / 2
        print(f"{name}, result {n}: error {error:.1e}, allowed {allowed:.1e}")
        assert ours.dtype == dtype and error <= allowed


@pytest.mark.parametrize("name", SMALL)
def test_small(name, monkeypatch):
    check(name, monkeypatch, SMALL[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", SMALL)
def test_at_the_reported_size(name, monkeypatch):
    check(name, monkeypatch)


@pytest.mark.hopper
def test_infllm_with_the_plan_of_a_v100(monkeypatch):
    before = _dispatch.served.copy()
    with standing_in_for("v100"):
        check("infllm_stages", monkeypatch)
    assert set(_dispatch.served - before) == {"mma"}


def test_the_triton_of_mistral_finetune_is_refused_with_a_remedy(tmp_path):
    """With a bias, for which an A100 would take Triton."""
    (tmp_path / "triton.py").write_text("raise SystemExit('it was imported')")
    (tmp_path / "triton-2.2.0.dist-info").mkdir()
    (tmp_path / "triton-2.2.0.dist-info/METADATA").write_text("Name: triton\nVersion: 2.2.0\n")
    command = [sys.executable, *"-m anyattn explain --device a100 --dtype float16 --bias".split()]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (tmp_path, Path(anyattn.__file__).parents[1])))}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "not 2.2.0. Remedy: use torch" in done.stdout, done.stderr
    assert f"forward:  {'blocked' if 'not mma: NVRTC' in done.stdout else 'mma'}" in done.stdout


def test_the_command_in_the_docs():
    command = [sys.executable, "-m", "anyattn", "run", FOLDER / "mistral_finetune.py", "100"]
    environment = {**os.environ, "PYTHONPATH": str(Path(anyattn.__file__).parents[1]), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout.count("(1, 100, 32, 128)") == 4, done.stderr
