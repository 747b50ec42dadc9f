"""Graphs that leave the program: torch.jit.trace, torch.export and ONNX. And what the FLOP counter sees."""

import io

import pytest
import torch
import torch.nn.functional as F

import anyattn
from anyattn import Sequences, masks
from harness import reference
from harness.cases import CASES

pytestmark = [
    pytest.mark.plain_memory,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning"),
]


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, cuts):
        return self.function(x, cuts)


def with_xformers(x, cuts):
    import xformers.ops as ops

    return ops.memory_efficient_attention(x, x, x, ops.LowerTriangularMask())


def with_flash_attn(x, cuts):
    from flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(x[0], x[0], x[0], cuts, cuts, 12, 12, causal=True)


def with_sdpa(x, cuts):
    return F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3, is_causal=True)


def with_options(x, cuts):
    options = {"bias": x[:, None, None, :, 0, 0], "alibi": x[0, 0, :, 0].detach().abs(), "sinks": x[0, 1, :, 0]}
    out, lse = anyattn.attention(x, x[:, :, :1], x[:, :, :1], window=(5, 1), softcap=3.0, return_lse=True, **options)
    return out + lse.transpose(1, 2)[..., None]


def with_masks(x, cuts):
    mask = masks.predicate(lambda b, h, i, j: (i + j + h) % 3 != 0) & masks.chunks(8) & (x[:, None, None, :, 0, 0] > -1)
    return anyattn.attention(x, x, x, mask=mask, seqs=Sequences.from_padding(kv_used=cuts[2:] - 2))


PROGRAMS = [with_xformers, with_flash_attn, with_sdpa, with_options, with_masks]


def example(tokens, device="cpu"):
    return torch.randn(1, tokens, 2, 16, device=device), torch.tensor([0, tokens // 3, tokens], device=device).int()


@pytest.fixture(autouse=True)
def patched():
    torch.manual_seed(0)
    with anyattn.patch("xformers", "flash_attn", "sdpa"):
        yield


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_saved_trace_runs_and_trains_at_another_length(program, device):
    saved = io.BytesIO()
    torch.jit.save(torch.jit.trace(Model(program), example(12, device)), saved)
    traced, (x, cuts) = torch.jit.load(io.BytesIO(saved.getvalue())), example(70, device)
    x.requires_grad_()
    results = [(out := function(x, cuts), torch.autograd.grad(out.square().sum(), x)) for function in (traced, program)]
    torch.testing.assert_close(*results)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="older exporters lack operators that the formula uses")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("program", PROGRAMS)
def test_an_onnx_graph_runs_at_another_length(program, dynamo, tmp_path):
    runtime, path = pytest.importorskip("onnxruntime"), str(tmp_path / "model.onnx")
    if dynamo:
        pytest.importorskip("onnxscript")
    free = {"dynamic_shapes": ({1: torch.export.Dim.DYNAMIC}, None)} if dynamo else {"dynamic_axes": {"x": [1]}}
    torch.onnx.export(Model(program).eval(), example(12), path, input_names=["x", "cuts"], dynamo=dynamo, **free)
    session, (x, cuts) = runtime.InferenceSession(path), example(70)
    given = {entry.name: {"x": x, "cuts": cuts}[entry.name].numpy() for entry in session.get_inputs()}
    torch.testing.assert_close(torch.from_numpy(session.run(None, given)[0]), program(x, cuts), atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.dropout][::3])
def test_the_formula_that_onnx_gets_takes_every_option(name):
    q, k, v, options, *_ = CASES[name].at(dim=4, dtype=torch.float64).draw("cpu")
    tensors, spec = anyattn._call.split(anyattn._normalise.normalise(q, k, v, **options))
    out, stats = anyattn._ops.onnx.attend(spec, tensors)
    exact = reference.attention(q, k, v, return_lse=True, **options)
    torch.testing.assert_close((out.view_as(exact[0]), stats.sum(0).view_as(exact[1])), exact)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="older exporters do not say that they are at work")
@pytest.mark.parametrize("program", PROGRAMS)
def test_an_exported_program_runs_at_another_length(program):
    exported = torch.export.export(Model(program), example(12), dynamic_shapes=({1: torch.export.Dim.DYNAMIC}, None))
    given = example(70)
    for stage in (exported, exported.run_decompositions(), exported.run_decompositions({})):
        torch.testing.assert_close(stage.module()(*given), program(*given))
        assert ("anyattn" in stage.graph_module.code) == (program is not with_sdpa)


@pytest.mark.skipif(torch.__version__ < "2.1", reason="torch has no counter")
@pytest.mark.parametrize("packed", [False, True])
def test_flops_are_counted_as_for_torchs_kernels(target, packed):
    from torch.utils.flop_counter import FlopCounterMode

    q, k, v = (target.normal(*((30, heads) if packed else (2, 30, heads))) for heads in (4, 2, 2))
    seqs, scores = (Sequences.from_lengths([10, 20]), 10 * 10 + 20 * 20) if packed else (None, 2 * 30 * 30)
    with FlopCounterMode(display=False) as counter:
        out = target.attention(q, k, v, seqs=seqs, causal=True)
        assert counter.get_total_flops() == 4 * scores * 4 * target.dim
        out.sum().backward()
    assert counter.get_total_flops() == 14 * scores * 4 * target.dim
