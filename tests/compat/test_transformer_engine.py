import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import anyattn
from anyattn.compat.transformer_engine import DotProductAttention

ORIGINALS = Path(sys.prefix, "originals")  # pip install --no-deps --target there: transformer-engine==2.21.0


def draw(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64).requires_grad_() for shape in shapes]


def plain(q, k, v, left=99, right=99, shift=0):
    """One sequence `[len, heads, dim]`, where query i sees keys `i + shift - left` to `i + shift + right`."""
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None] - shift
    scores = torch.einsum("ihd,jhd->hij", q, k) * q.shape[-1] ** -0.5
    weights = scores.masked_fill((ahead < -left) | (ahead > right), -torch.inf).softmax(-1)
    return torch.einsum("hij,jhd->ihd", weights, v).flatten(1)


def assert_same_step(out, right, inputs):
    assert_close(out, right)
    assert out.is_contiguous()
    upstream = torch.randn_like(right)
    assert_close(*(torch.autograd.grad(each, inputs, upstream, retain_graph=True) for each in (out, right)))


def offsets(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.skipif(not (ORIGINALS / "transformer_engine").is_dir(), reason="needs transformer-engine 2.21.0")
def test_against_the_real_package():
    """In a process of its own, because megatron-core changes its ways when it can import TransformerEngine."""
    path = os.pathsep.join((str(Path(anyattn.__file__).parents[1]), str(ORIGINALS)))
    command = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).with_name("real_transformer_engine.py"))]
    environment = {**os.environ, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("mask_type", "window", "edges"),
    [
        ("padding", None, lambda shift: {}),
        ("padding", (2, 1), lambda shift: {"left": 2, "right": 1, "shift": shift}),
        ("padding_causal", (2, 0), lambda shift: {"left": 2, "right": 0}),
        ("causal,padding", None, lambda shift: {"right": 0}),
        ("padding_causal_bottom_right", (1, 0), lambda shift: {"left": 1, "right": 0, "shift": shift}),
    ],
)
@pytest.mark.parametrize("gaps", [False, True])
def test_thd(mask_type, window, edges, gaps):
    q, k, v = draw((12, 4, 8), (16, 2, 8), (16, 2, 6))
    q_slots, kv_slots = (offsets(0, 6, 12), offsets(0, 8, 16)) if gaps else (offsets(0, 4, 7), offsets(0, 5, 12))
    lengths = {"cu_seqlens_q": offsets(0, 4, 7), "cu_seqlens_kv": offsets(0, 5, 12), "max_seqlen_q": torch.tensor(4)}
    if gaps:
        lengths.update(cu_seqlens_q_padded=q_slots, cu_seqlens_kv_padded=kv_slots)
    right = q.new_zeros(12, 24)
    for row, rows, column, columns in zip(q_slots, (4, 3), kv_slots, (5, 7)):
        keys = slice(column, column + columns)
        right[row : row + rows] = plain(q[row : row + rows], k[keys], v[keys], **edges(columns - rows))
    module = DotProductAttention(4, (8, 6), 2, qkv_format="thd", attn_mask_type=mask_type, window_size=window)
    assert_same_step(module(q, k, v, **lengths), right, (q, k, v))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_lengths_changed_in_place_are_seen(mode):
    (q,) = draw((12, 2, 8))
    module = DotProductAttention(2, 8, qkv_format="thd", attn_mask_type="padding")
    with mode():
        cu, slots = offsets(0, 2, 4), offsets(0, 6, 12)
        for length in (2, 2, 5):
            if length == 5:
                cu[1:] += 3
            out = module(q, q, q, None, None, cu, cu, slots, slots)
            assert_close(out[:length], plain(*[q[:length]] * 3))


def test_a_padding_mask_may_drop_any_tokens():
    (q,) = draw((4, 7, 2, 8))
    kept = torch.tensor([[1, 1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1, 1], [0, 1, 0, 0, 1, 1, 0], [0] * 7]).bool()
    right = q.new_zeros(4, 7, 16)
    for n, row in enumerate(kept):
        right[n, row] = plain(*[q[n, row]] * 3, right=0)
    module = DotProductAttention(2, 8, qkv_format="bshd", attn_mask_type="padding_causal")
    assert_same_step(module(q, q, q, ~kept[:, None, None]), right, (q,))


def test_parts_packed_in_one_tensor():
    (qkv,) = draw((5, 2, 2, 3, 8))
    module, (q, k, v) = DotProductAttention(2, 8), qkv.unbind(-2)
    assert_close(module(qkv_layer=qkv, qkv_interleave_dim=-2), module(q, k, v))
    assert_close(module(q, kv_layer=torch.stack((k, v), -3)), module(q, k, v))


def test_dropout_draws_from_the_tracker_and_only_in_training():
    class Tracker:
        def fork(self):
            return torch.random.fork_rng([])

    (q,) = draw((16, 2, 2, 8))
    module = DotProductAttention(2, 8, attention_dropout=0.5, get_rng_state_tracker=Tracker)
    before = torch.get_rng_state()
    dropped = module(q, q, q)
    assert torch.equal(torch.get_rng_state(), before)
    assert_close(module.eval()(q, q, q), DotProductAttention(2, 8)(q, q, q))
    assert not torch.allclose(dropped, module(q, q, q))


def test_checkpoints_of_the_original_load():
    module = DotProductAttention(4, 8, softmax_type="learnable", tp_size=2)
    module.load_state_dict({"softmax_offset": torch.ones(2), "_extra_state": torch.empty(0, dtype=torch.uint8)})
    assert module.softmax_offset.tolist() == [1, 1]


X = torch.zeros(4, 1, 2, 8)


@pytest.mark.parametrize(
    ("error", "words", "options"),
    [
        (NotImplementedError, "inference_params", {"inference_params": object()}),
        (NotImplementedError, "fp8_output", {"fp8_output": True}),
        (NotImplementedError, "score_mod", {"score_mod": max}),
        (
            NotImplementedError,
            "softcap",
            {"softcap": 5.0, "core_attention_bias_type": "pre_scale_bias", "core_attention_bias": torch.zeros(4, 4)},
        ),
        (ValueError, "core_attention_bias_type is 'no_bias'", {"core_attention_bias": torch.zeros(4, 4)}),
        (ValueError, "attn_mask_type is 'acausal'", {"attn_mask_type": "acausal"}),
        (ValueError, "qkv_format is 'hbsd'", {"qkv_format": "hbsd"}),
        (ValueError, "must name padding", {"qkv_format": "thd"}),
        (ValueError, "cu_seqlens_q", {"qkv_format": "thd", "attn_mask_type": "padding"}),
        (ValueError, "attention_mask is NoneType", {"attn_mask_type": "padding"}),
        (ValueError, "attention_mask is torch.float32", {"attn_mask_type": "arbitrary", "attention_mask": X}),
        (ValueError, "window_size is 1024", {"window_size": 1024}),
        (ValueError, "qkv_layer alone", {"qkv_layer": X}),
    ],
)
def test_bad_input_is_named(error, words, options):
    with pytest.raises(error, match=words):
        DotProductAttention(2, 8)(X, X, X, **options)


@pytest.mark.parametrize("layout", ["sbhd", "bshd"])
@pytest.mark.parametrize("ranks", [(0, 4, 4), (4, 0, 4), (4, 4, 0), (1, 1, 1), (3, 3, 3)])
def test_a_wrong_rank_is_named(ranks, layout):
    with pytest.raises(ValueError, match="a letter for each dim"):
        DotProductAttention(8, 8, qkv_format=layout)(*(torch.ones((8,) * rank) for rank in ranks))
