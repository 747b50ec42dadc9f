"""The paths that the named cases do not reach, on a GPU and in Triton's interpreter."""

import contextlib
import itertools
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import anyattn
from anyattn import Sequences, masks
from anyattn._backends import faults, scratch
from anyattn._features import sequences
from anyattn._features.scales import FLOAT8
from harness import compare, reference
from harness.cases import BAD_LENGTHS, CASES, Case, with_bad_lengths
from harness.drawing import Inputs
from harness.hostile import hostile_memory

pytest.importorskip("triton")

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETING else "cuda"
BLOCK = 64 if INTERPRETING else 128  # of a slab's tiles
runs_kernels = (lambda test: test) if INTERPRETING else pytest.mark.gpu
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that have run."""
    from anyattn._backends.triton import launch

    names, load = [], launch.load

    def counting(kernel, *arguments):
        run = load(kernel, *arguments)
        return lambda *values: (names.append(kernel.__name__), run(*values))

    monkeypatch.setattr(launch, "_loaded", {})
    monkeypatch.setattr(launch, "load", counting)
    return names


def attention(*operands, **options):
    return anyattn.attention(*operands, backend="triton", **options)


def check(case):
    with hostile_memory(DEVICE) if INTERPRETING else contextlib.nullcontext():  # conftest.py guards a GPU's
        compare.check(case, "triton", DEVICE)


def check_inputs(inputs):
    found = compare.errors(attention, inputs)
    assert all(error.passed for error in found.values()), found


def normal(*shape, dtype=BF16):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def plain_inputs(length, heads=2, kv_heads=1, dim=64, **options):
    q, d_out = normal(2, 1, length, heads, dim)
    return Inputs(q, *normal(2, 1, length, kv_heads, dim), options, d_out)


def tiles(*counts):
    return tuple(int(count * BLOCK) for count in counts)


SLABS = {
    "causal": (2, Case("", tiles(2.3), heads=2, kv_heads=1, causal=True)),
    "whole_groups": (5, Case("", tiles(1.2), heads=2, kv_heads=2, dtype=F16)),
    "unseen_keys": (2, Case("", tiles(1.1, 1.1), tiles(3.2, 3.2), heads=1, kv_heads=1, window=(BLOCK // 2, 3))),
    "gaps": (3, Case("", tiles(1.5, 0, 0.4), tiles(2.1, 0.3, 0), "gaps", heads=1, kv_heads=1, sinks=True)),
    "lists": (4, Case("", tiles(2.2), heads=2, kv_heads=1, masks=("spans",), bool_mask="1hqk", dropout=0.2)),
    "float32": (1, Case("", tiles(1.4), heads=1, kv_heads=1, dtype=F32, bias="qk", softcap=4.0, lse_grad=True)),
}


@runs_kernels
def test_mask_blocks_between_the_score_tiles_and_the_slab_s():
    check(CASES["blocks"].at(dtype=F32, dim=128, block_size=(BLOCK // 2, BLOCK // 2)))


@runs_kernels
@pytest.mark.parametrize("name", SLABS)
def test_sums_that_span_slabs(name, launched, monkeypatch):
    room, case = SLABS[name]
    monkeypatch.setattr(scratch, "cap", lambda device: room * BLOCK * BLOCK * 4)
    check(case.at(dim=264))
    assert launched.count("slab_softmax") > 1 and launched.count("slab_products") > 1


@runs_kernels
def test_slabs_that_hold_some_rows_of_several_kv_heads(monkeypatch):
    """With five heads, the last slabs hold fewer. The score pass keeps Q and dO whole at this width."""
    from anyattn._backends.triton import slabs
    from anyattn._backends.triton.kernels import slab_backward

    cuts = []
    monkeypatch.setattr(slab_backward, "cut", lambda *given: cuts.append(slabs.cut(*given)) or cuts[-1])
    monkeypatch.setattr(slabs, "_KEY_WAVES", 100)
    monkeypatch.setattr(scratch, "cap", lambda device: 3 * BLOCK * BLOCK * 4)
    check(Case("", tiles(3.3), tiles(0.6), heads=5, kv_heads=5, dim=160))
    assert {slab.heads for slab in cuts[0].slabs} == {3, 2} and cuts[0].keys_span_slabs


@runs_kernels
@pytest.mark.parametrize("dim", [160, 576])
def test_descriptors_start_inside_their_tensors(dim, monkeypatch):
    """At these widths some boxes lie wholly out of bounds, and an H100 faults if the start is not mapped."""
    from anyattn._backends.triton import descriptors

    bases = []
    monkeypatch.setattr(descriptors._Descriptor, "__post_init__", lambda self: bases.append(self.base))
    check(Case("", (BLOCK // 4, 0, 2), storage="packed", heads=1, kv_heads=1, dim=dim))
    assert all(isinstance(base, torch.Tensor) for base in bases)


@contextlib.contextmanager
def unread_lengths():
    """In the interpreter the lengths are on the CPU, where the host would check them."""
    with mock.patch.object(sequences, "_is_readable", lambda values, device: values is None):
        yield


@runs_kernels
@pytest.mark.parametrize(
    "case",
    [
        Case("plain", tiles(0.3, 1.2), storage="packed", heads=2, kv_heads=1, causal=True, dim=264, dtype=F16),
        Case("options", (9, 20), tiles(1.1, 0.2), "gaps", heads=1, kv_heads=1, dim=136, value_dim=40, dtype=F32).at(
            softcap=4.0, sinks=True, dropout=0.2, bias="qk", masks=("prefix",), lse_grad=True
        ),
    ][INTERPRETING:],  # the first would take the interpreter minutes
    ids=lambda case: case.name,
)
def test_sequences_longer_than_the_slabs_were_cut_for(case, launched):
    inputs = case.draw(DEVICE)
    q, kv = inputs.options["seqs"]._sides(inputs.q.device)
    hinted = Sequences.from_offsets(q.starts, kv.starts, q_used=q.used, kv_used=kv.used, max_kv_len=20)
    with unread_lengths():
        check_inputs(inputs._replace(options={**inputs.options, "seqs": hinted}))
    assert "overlong_keys" in launched


@runs_kernels
@pytest.mark.parametrize("name", [name for name in BAD_LENGTHS if "wraps" not in name])
def test_bad_lengths_are_reported(name):
    q, k, seqs = with_bad_lengths(name, DEVICE, 32)
    with unread_lengths():
        attention(q, k, k, seqs=seqs).cpu()
    with pytest.raises(ValueError, match="seqs of an earlier call"):
        faults.raise_any()


@runs_kernels
def test_spans_and_chunks_that_cross_the_programs_which_find_them():
    ids = torch.tensor([-1] * 3 + [4] * 140 + [2] * 50 + [-1] * 7, dtype=torch.int16, device=DEVICE)
    mask = masks.spans(ids, left=2) & masks.chunks(150, offset=torch.tensor([-7], device=DEVICE))
    q, d_out = normal(2, 1, 130, 1, 32)
    check_inputs(Inputs(q, *normal(2, 1, 200, 1, 32), {"mask": mask}, d_out))


@runs_kernels
@pytest.mark.parametrize("storage", ["dense", "packed"])
def test_stripes_of_a_predicate(storage, launched, monkeypatch):
    monkeypatch.setattr(scratch, "cap", lambda device: 40)
    check(Case("", (45, 45), storage=storage, causal=True, masks=("predicate", "blocks"), bias="1hqk", dropout=0.1))
    assert launched.count("attention_forward") > 1


@runs_kernels
@pytest.mark.parametrize(
    "case",
    [
        Case("vectors", (70,), (88,), heads=2, kv_heads=1, bias="bhqk", bool_mask="1hqk", softcap=9.0),
        Case("vectors_in_a_slab", (70,), (88,), heads=1, kv_heads=1, dim=160, bias="qk", bool_mask="qk"),
        Case("one_row", (70, 70), heads=1, kv_heads=1, bias="b11k", bool_mask="b11k"),
        Case("one_column", (70,), bias="1hq1", bool_mask="11q1", sinks=True),
        Case("decoding", (3, 3), (88, 88), heads=4, kv_heads=1, bias="bhqk", bool_mask="b1qk"),
    ],
    ids=lambda case: case.name,
)
def test_layouts_of_bias_and_mask(case):
    check(case)


@runs_kernels
@pytest.mark.parametrize(
    ("shape", "layout"), [((1, 2, 21, 131), "whole"), ((2, 1, 131, 21), "transposed"), ((21, 131), "expanded")]
)
def test_a_bias_with_odd_rows_is_copied(shape, layout, launched, monkeypatch):
    monkeypatch.setattr("anyattn._backends.triton.kernels.aligned_bias._LEAST_SCORES", 0)
    bias = normal(*shape)
    bias = bias.mT if layout == "transposed" else bias.expand(2, 2, -1, -1) if layout == "expanded" else bias
    q, d_out = normal(2, 2, 21, 2, 64)
    check_inputs(Inputs(q, *normal(2, 2, 131, 2, 64), {"bias": bias.requires_grad_()}, d_out))
    assert launched.count("copy_bias") == 2


@runs_kernels
def test_vectors_that_reach_past_the_keys():
    bias, mask = normal(1, 2, 43, 48), normal(43, 48) > -1
    bias[..., 43:] = torch.nan
    check_inputs(plain_inputs(43, bias=bias[..., :43].requires_grad_(), mask=mask[:, :43]))


@runs_kernels
@pytest.mark.parametrize(("cap", "rebuilt"), [(1 << 20, False), (1 << 10, True)])
def test_a_shared_bias_gets_its_gradient_under_any_cap(cap, rebuilt, launched, monkeypatch):
    monkeypatch.setattr(scratch, "cap", lambda device: cap)
    check(Case("", (72, 72), causal=True, bias="qk"))
    assert ("bias_gradient" in launched) == rebuilt


@runs_kernels
def test_the_gradient_of_a_small_shared_bias_is_rebuilt_in_parts(launched, monkeypatch):
    """Parts are float32, and a whole gradient has the bias's dtype. One process meets both."""
    monkeypatch.setattr(scratch, "cap", lambda device: 1 << 10)
    small = SimpleNamespace(processors=1)
    monkeypatch.setattr("anyattn._backends.triton.kernels.bias_gradient.describe", lambda device: small)
    for batch in (5, 1):
        check(Case("", (70,) * batch, heads=2, kv_heads=1, bias="qk", bool_mask="b11k"))
    assert launched.count("bias_gradient") == 2


@runs_kernels
@pytest.mark.parametrize("hiding", [{"window": (9, 3)}, {"masks": ("blocks",), "block_size": (64, 64)}], ids=str)
def test_hidden_tiles_of_a_bias_get_zero_gradients(hiding):
    check(Case("", (270,), (200,), heads=1, kv_heads=1, bias="bhqk", **hiding))


@runs_kernels
@pytest.mark.parametrize("kind", ["blocks", "dense"])
@pytest.mark.parametrize("dim", [64, 264])
def test_hidden_tiles_are_never_read(kind, dim):
    """A tile that was visited and masked would spread its NaN through 0 x NaN."""
    layout = torch.tensor([[1, 0, 1], [1, 0, 0], [0, 0, 1]], dtype=torch.bool, device=DEVICE)
    dense = layout.repeat_interleave(128, 0).repeat_interleave(128, 1)[:264, :264]
    clean = plain_inputs(264, 1, 1, dim, mask=masks.blocks(layout, 128) if kind == "blocks" else dense.contiguous())
    k, v = (x.index_fill(1, torch.arange(128, 256, device=DEVICE), torch.nan) for x in (clean.k, clean.v))
    found = compare.errors(lambda q, a, b, **options: attention(q, a + k * 0, b + v * 0, **options), clean)
    assert all(error.passed for error in found.values()), found


@runs_kernels
@pytest.mark.parametrize("page_size", [1, 8, 24, 32, 256])
def test_page_sizes(page_size):
    case = CASES["paged_decode"].at(q_lens=(2, 2), kv_lens=(5, 300), page_size=page_size, heads=2, kv_heads=1)
    q, k, v, options, *_ = case.draw(DEVICE)
    exact = reference.attention(q.double(), k.double(), v.double(), **options)
    assert (attention(q, k, v, **options) - exact).norm() < 4e-3 * exact.norm()


@runs_kernels
def test_more_shares_than_one_step_of_the_merge(launched, monkeypatch):
    from anyattn._backends.triton.kernels import decode

    monkeypatch.setattr(decode, "_shares", lambda *_: 19)
    check(Case("", (1,), (700,), heads=2, kv_heads=1, sinks=True))
    assert "merge_shares" in launched


@runs_kernels
@pytest.mark.parametrize("dim", [128, 264])
def test_float32_is_accurate_in_each_row_whatever_its_size(dim):
    """Queries shrink, so that scores stay moderate. Values and upstream gradients grow, from 1e-12 to 1e12."""
    q, k, v, d_out = normal(4, 1, 70, 1, dim, dtype=F32)
    sizes = torch.logspace(-12, 12, 70, device=DEVICE)[:, None, None]
    inputs = Inputs(q * sizes.clamp(max=1) * 1e-9, k * 1e9, v * sizes, {"window": (9, 0)}, d_out * sizes)
    found, exact = compare.run(attention, inputs), compare.run(reference.attention, inputs, torch.float64)
    for name in ("out", "dq", "dk", "dv"):
        errors = (found[name] - exact[name]).norm(dim=-1) / exact[name].norm(dim=-1)
        assert errors[:, 1:].median() < 2e-6 and errors[:, 1:].max() < 1e-4, (name, errors)


@runs_kernels
def test_float8_caches_and_their_scales_in_each_method(launched, monkeypatch):
    from anyattn._backends.triton.kernels import decode

    case = Case("", (17, 5), (40, 9), "packed", heads=4, kv_heads=2, dim=24, cache=torch.float8_e4m3fn, kv_scale="bh")
    paged = case.at(q_lens=(2, 2), storage="paged")
    check(case.at(cache=torch.float8_e5m2, dtype=F16))
    check(case.at(q_lens=(17,), kv_lens=(20,), heads=2, value_dim=264, kv_scale="h"))
    check(case.at(q_lens=(17,), kv_lens=(20,), heads=2, dtype=F32, kv_scale="numbers"))
    for shares in (1, 2):
        monkeypatch.setattr(decode, "_shares", lambda *_, shares=shares: shares)
        check(paged.at(page_size=8 * shares))  # another layout, or the first call's tape would play
    assert {"attention_forward", "slab_softmax", "split_rows", "attention_decode", "merge_shares"} <= set(launched)


@runs_kernels
def test_every_float8_is_widened_exactly():
    for cache, dtype in itertools.product(FLOAT8, (F16, BF16)):
        v = torch.arange(256, dtype=torch.uint8).view(1, 1, 1, -1).view(cache)
        k = torch.zeros(1, 1, 1, 8, dtype=torch.uint8).view(cache)
        out = attention(normal(1, 1, 1, 8, dtype=dtype), k.to(DEVICE), v.to(DEVICE))
        torch.testing.assert_close(out.cpu(), v.to(dtype), atol=0, rtol=0, equal_nan=True)


@runs_kernels
def test_gradients_through_the_scale_of_k():
    for dim in (16, 136):
        check(Case("", (20, 20), heads=2, kv_heads=2, dim=dim, dtype=F16, kv_scale="bh", bias="qk"))


@pytest.mark.gpu
def test_tf32_is_used_only_when_allowed():
    inputs = CASES["causal"].at(dtype=F32, dim=128).draw("cuda")
    exact, before = compare.run(reference.attention, inputs, torch.float64), torch.get_float32_matmul_precision()
    try:
        for precision, least, most in (("highest", 0, 5e-6), ("high", 5e-6, 2e-3)):
            torch.set_float32_matmul_precision(precision)
            found = compare.run(attention, inputs)
            for name in ("out", "dq", "dk", "dv"):
                assert least < (found[name] - exact[name]).norm() / exact[name].norm() < most
    finally:
        torch.set_float32_matmul_precision(before)


if not INTERPRETING:

    def test_in_the_interpreter():
        """Triton reads its switch when it is imported, so these tests get a process of their own."""
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-m", "not gpu"]
        done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-6000:]
