"""Many short sequences, and sequences with few keys, which get kernels and tiles of their own, against float64."""

import pytest
import torch

import anyattn
from anyattn import _dispatch
from anyattn._call import Upstream
from anyattn._normalise import normalise
from harness.cases import CASES, many_short
from harness.compare import check

PLAIN = [
    *("plain", "causal", "window_both", "window_diagonal", "top_left", "off_diagonal", "lse_gradient", "scale"),
    *("sinks_without_keys", "strides_heads_first", "strides_misaligned", "upstream_of_sum", "gemma_scale"),
    *("offset_keys", "very_negative_logits", "large_logits"),
]
WITH_OWN_KERNELS = [
    *("value_dim", "either", "bool_mask_of_keys", "softcap", "alibi_by_sequence", "bias", "bias_over_batch"),
    *("bias_rank_2", "bias_infinite", "score_table", "score_temperature", "score_hiding", "dropout", "everything"),
]
SHAPES = [(16, 16, 64, "bfloat16"), (49, 49, 32, "float16"), (40, 9, 40, "bfloat16"), (7, 23, 128, "float16")]
FEW_KEYS = [(1000, 77, 64, "bfloat16"), (257, 4, 40, "float16"), (300, 64, 80, "float16")]
FEW_KEYS += [(700, 128, 128, "bfloat16"), (500, 100, 56, "float16")]


def check_short(name, rows, columns, dim, dtype, batch=300):
    check(many_short(name, rows, columns, batch, dim=dim, dtype=getattr(torch, dtype)), None, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.parametrize("shape", [*SHAPES, (3, 1, 64, "bfloat16"), (64, 64, 128, "bfloat16")], ids=str)
def test_one_tile(name, shape):
    check_short(name, *shape)


@pytest.mark.gpu
@pytest.mark.parametrize(("number", "name"), list(enumerate(WITH_OWN_KERNELS)))
def test_one_tile_with_options(number, name):
    check_short(name, *SHAPES[number % len(SHAPES)])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES[:2], ids=str)
def test_a_block_takes_many_batch_rows(shape):
    check_short("bias_over_batch", *shape, batch=3001)


@pytest.mark.gpu
@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.parametrize("shape", FEW_KEYS, ids=str)
def test_few_keys(name, shape):
    check_short(name, *shape, batch=3)


@pytest.mark.gpu
@pytest.mark.parametrize(("number", "name"), list(enumerate(WITH_OWN_KERNELS)))
def test_few_keys_with_options(number, name):
    check_short(name, *FEW_KEYS[number % len(FEW_KEYS)], batch=2)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "heads", "kv_heads"), [(1, 1, 1), (2, 6, 2), (200, 4, 4), (200, 4, 1)])
def test_few_keys_in_any_number_of_parts(batch, heads, kv_heads):
    check(many_short("plain", 700, 77, batch, dim=64, heads=heads, kv_heads=kv_heads), None, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("length", [65, 128, 130, 190, 197, 256])
@pytest.mark.parametrize("dim", [64, 128])
def test_several_tiles(length, dim):
    check_short("causal", length, length, dim, "bfloat16", batch=256)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["plain", "causal", "window_both", "bool_mask_of_keys", "dropout", "softcap"])
@pytest.mark.parametrize("length", [150, 300])
def test_a_crowd_of_brief_sequences(name, length):
    check(many_short(name, length, length, 120, dim=64, heads=5, kv_heads=5), None, "cuda")


@pytest.mark.gpu
def test_a_share_of_the_keys_takes_delta_from_the_output():
    q, k, v, _, d_out, _ = many_short("plain", 16, 32, 300).draw("cuda")
    with torch.no_grad():
        result = _dispatch.forward(whole := normalise(q, k, v))
        wanted = _dispatch.backward(whole, result, Upstream(d_out, None, False))
        found = _dispatch.backward(normalise(q, k[:, :16], v[:, :16]), result, Upstream(d_out, None, False, True))
    assert (found.dk - wanted.dk[:, :16]).float().norm() < 0.01 * found.dk.float().norm()


@pytest.mark.parametrize(
    ("changes", "short"),
    [({}, True), ({"deterministic": True}, False), ({"kv_heads": 1}, False), ({"q_lens": (1,) * 256}, False)],
)
def test_plans(changes, short):
    pytest.importorskip("nvidia")
    q, k, v, options, *_ = CASES["plain"].at(**{"q_lens": (4,) * 256, "kv_lens": (4,) * 256, **changes}).draw()
    assert str(anyattn.explain(q, k, v, device="h100", **options)).count("whole sequences") == 2 * short
