"""The drop-in against dense float64 attention under the `materialize` of xformers 0.0.35."""

import copy
import importlib.util
import os
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy
import pytest
import torch
from torch.testing import assert_close

import anyattn
from anyattn._bench.timing import peak_memory
from anyattn.compat.xformers import ops
from anyattn.compat.xformers.ops import fmha
from anyattn.compat.xformers.ops.fmha import attn_bias as ours

ORIGINALS = Path(sys.prefix, "originals")  # pip install --no-deps --target there: xformers==0.0.35
needs_original = pytest.mark.skipif(not (ORIGINALS / "xformers").is_dir(), reason="needs xformers 0.0.35")

TABLES = torch.tensor([[4, 0, 2], [1, 5, 3]], dtype=torch.int32)
TERM = torch.linspace(-2, 2, 4 * 5 * 9, dtype=torch.float64).view(1, 4, 5, 9)


def diagonal(m):
    return m.BlockDiagonalMask.from_seqlens([3, 0, 4], [5, 2, 4])


def paged_from_gappy(m):
    gappy = m.BlockDiagonalGappyKeysMask.from_seqlens([2, 1], [3, 13, 24], [6, 9])
    return gappy.make_paged(TABLES, 4, 12, m.PagedBlockDiagonalCausalWithOffsetGappyKeysMask)


def paged_from_padded(m):
    padded = m.BlockDiagonalPaddedKeysMask.from_seqlens([2, 1], 10, [6, 9])
    return padded.make_paged(TABLES, 4, m.PagedBlockDiagonalPaddedKeysMask)


# name: (queries, keys, a function of the attn_bias module)
BIASES = {
    "causal": (5, 9, lambda m: m.LowerTriangularMask()),
    "causal_tall": (9, 5, lambda m: m.LowerTriangularMask()),
    "causal_plus": (5, 9, lambda m: m.LowerTriangularMask().add_bias(TERM)),
    "bottom_right": (5, 9, lambda m: m.LowerTriangularFromBottomRightMask()),
    "bottom_right_local": (5, 9, lambda m: m.LowerTriangularFromBottomRightMask().make_local_attention(3)),
    "local": (9, 7, lambda m: m.LocalAttentionFromBottomRightMask(2, 1)),
    "blocks": (7, 11, diagonal),
    "blocks_self": (7, 7, lambda m: m.BlockDiagonalCausalMask.from_seqlens([3, 4])),
    "blocks_causal": (7, 11, lambda m: diagonal(m).make_causal()),
    "blocks_local": (7, 11, lambda m: diagonal(m).make_local_attention(2)),
    "blocks_bottom_right": (7, 11, lambda m: diagonal(m).make_causal_from_bottomright()),
    "blocks_bottom_right_local": (7, 11, lambda m: diagonal(m).make_local_attention_from_bottomright(2)),
    "padded": (5, 12, lambda m: m.BlockDiagonalPaddedKeysMask.from_seqlens([2, 3], 6, [4, 5])),
    "padded_causal": (5, 12, lambda m: m.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([2, 3], 6, [4, 6])),
    "padded_causal_local": (
        5,
        12,
        lambda m: m.BlockDiagonalCausalLocalAttentionPaddedKeysMask.from_seqlens_local([2, 3], 6, [4, 5], 2),
    ),
    "padded_local": (
        5,
        12,
        lambda m: m.BlockDiagonalLocalAttentionPaddedKeysMask.from_seqlens_local([2, 3], 6, [4, 5], 0, 1),
    ),
    "gappy": (5, 14, lambda m: m.BlockDiagonalGappyKeysMask.from_seqlens([2, 3], [1, 7, 14], [4, 5])),
    "gappy_shared": (6, 14, lambda m: m.BlockDiagonalGappyKeysMask.from_seqlens([2, 3, 1], [5, 2, 2, 14], [4, 6, 1])),
    "gappy_causal": (
        5,
        14,
        lambda m: m.BlockDiagonalCausalWithOffsetGappyKeysMask.from_seqlens([2, 3], [8, 1, 14], [4, 5]),
    ),
    "paged": (3, 24, lambda m: m.PagedBlockDiagonalPaddedKeysMask.from_seqlens([2, 1], [6, 9], TABLES, 4)),
    "paged_causal": (
        3,
        24,
        lambda m: m.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([2, 1], [6, 9], TABLES, 4),
    ),
    "paged_from_padded": (3, 24, paged_from_padded),
    "paged_from_gappy": (3, 24, paged_from_gappy),
}


@pytest.fixture(scope="module")
def original():
    spec = importlib.util.spec_from_file_location(
        "original.fmha.attn_bias", ORIGINALS / "xformers/ops/fmha/attn_bias.py"
    )
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    yield module
    del sys.modules[spec.name]


def draw(*shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype).requires_grad_() for shape in shapes]


def dense(q, k, v, bias=0.0, scale=None):
    """The output and LSE for any of the three layouts."""
    if q.dim() == 3:
        out, lse = dense(q[:, :, None], k[:, :, None], v[:, :, None], bias, scale)
        return out[:, :, 0], lse
    q, k, v = (tensor.movedim(1, -2) for tensor in (q, k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5) + bias
    empty = scores.isinf().all(-1, keepdim=True)
    weights = scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
    return (weights @ v).movedim(-2, 1), scores.logsumexp(-1)


def assert_same_step(out, right, inputs):
    assert_close(out, right)
    assert out.is_contiguous()
    upstream = torch.randn_like(right)
    assert_close(*(torch.autograd.grad(each, inputs, upstream, retain_graph=True) for each in (out, right)))


@needs_original
@pytest.mark.parametrize("name", BIASES)
def test_bias_means_what_the_original_materialises(name, original):
    rows, columns, make = BIASES[name]
    shape = (1, 4, rows, columns)
    right = make(original).materialize(shape, torch.float64)
    assert_close(make(ours).materialize(shape, torch.float64), right)
    q, k, v = draw((1, rows, 4, 8), (1, columns, 4, 8), (1, columns, 4, 6))
    unused = right.isinf().all(2).mT.unsqueeze(-1) if hasattr(make(ours), "k_seqinfo") else torch.tensor(False)
    unused = unused & name.startswith(("padded", "gappy", "paged")) & ("local" not in name)
    poisoned = [tensor.masked_fill(unused, torch.nan) for tensor in (k, v)]
    for bias in (make(ours), make(ours).to("cpu"), pickle.loads(pickle.dumps(make(ours))), make(original)):
        assert_same_step(ops.memory_efficient_attention(q, *poisoned, bias), dense(q, k, v, right)[0], (q, k, v))


@needs_original
def test_every_bias_class_of_the_original_is_here_with_its_ancestors(original):
    for name, theirs in vars(original).items():
        if isinstance(theirs, type) and issubclass(theirs, original.AttentionBias):
            ancestors = [base.__name__ for base in getattr(ours, name).__mro__ if not base.__name__.startswith("_")]
            assert ancestors == [base.__name__ for base in theirs.__mro__]
            assert name in ours.__all__


@pytest.mark.gpu
@pytest.mark.parametrize("name", BIASES)
def test_bias_on_gpu(name):
    rows, columns, make = BIASES[name]
    bias = make(ours).to("cuda")
    q, k, v = draw((1, rows, 4, 64), (1, columns, 4, 64), (1, columns, 4, 64))
    right = dense(q, k, v, make(ours).materialize((1, 4, rows, columns), torch.float64))[0]
    out = ops.memory_efficient_attention_forward(*(tensor.float().cuda() for tensor in (q, k, v)), bias)
    assert_close(out.cpu(), right.float())


def test_the_bias_classes_of_0_0_36():
    gappy = ours.BlockDiagonalLocalAttentionFromBottomRightGappyKeysMask.from_seqlens_local_gappy(
        [2, 1], [1, 7, 24], [4, 5], 1, 1, "cpu"
    )
    paged = ours.PagedBlockDiagonalCausalLocalPaddedKeysMask.from_seqlens_local([2, 1], [6, 9], TABLES, 4, 2)
    padded = ours.BlockDiagonalCausalLocalAttentionPaddedKeysMask.from_seqlens_local([2, 1], 10, [6, 9], 2)
    in_pages = [[19, 0], [0, 1], [23, 12]]
    q, k, v = draw((1, 3, 2, 8), (1, 24, 2, 8), (1, 24, 2, 8))
    for bias, seen in (
        (gappy, [[2, 3, 4], [3, 4], [10, 11]]),
        (paged, in_pages),
        (padded.make_paged(TABLES, 4, type(paged)), in_pages),
    ):
        right = torch.full((3, 24), -torch.inf)
        for row, keys in zip(right, seen):
            row[keys] = 0
        assert_close(bias.materialize((3, 24)), right)
        assert_same_step(ops.memory_efficient_attention(q, k, v, bias), dense(q, k, v, right)[0], (q, k, v))


def test_paged_gappy_keys_from_lengths():
    direct = ours.PagedBlockDiagonalCausalWithOffsetGappyKeysMask.from_seqlens([2, 1], [3, 1], [6, 9], TABLES, 4)
    assert_close(direct.materialize((3, 24)), paged_from_gappy(ours).materialize((3, 24)))


@pytest.mark.parametrize("heads", [(), (3,), (2, 3)])
def test_layouts_with_a_learned_bias(heads):
    q, k, v, bias = draw((2, 5, *heads, 8), (2, 7, *heads, 8), (2, 7, *heads, 4), (2, *heads, 5, 7))
    right, right_lse = dense(q, k, v, bias if heads else bias[:, None], 0.3)
    assert_same_step(ops.memory_efficient_attention(q, k, v, bias, 0.0, 0.3), right, (q, k, v, bias))
    out, lse = ops.memory_efficient_attention_forward_requires_grad(q, k, v, bias, scale=0.3)
    assert_close((out, lse), (right, right_lse))
    assert not out.requires_grad and not ops.memory_efficient_attention_forward(q, k, v).requires_grad


@pytest.mark.parametrize("bias", [None, ours.BlockDiagonalCausalMask.from_seqlens([2, 4], device="cpu")])
def test_expanded_heads_are_grouped_heads(bias):
    q, k, v = draw((1, 6, 2, 3, 8), (1, 6, 2, 1, 8), (1, 6, 2, 1, 8))
    wide = [tensor.expand(q.shape) for tensor in (k, v)]
    term = 0.0 if bias is None else bias.materialize((6, 6))
    assert_same_step(ops.memory_efficient_attention(q, *wide, bias), dense(q, *wide, term)[0], (q, k, v))
    leaves = [tensor.detach().requires_grad_() for tensor in wide]
    assert_same_step(ops.memory_efficient_attention(q, *leaves, bias), dense(q, *leaves, term)[0], leaves)


def test_grouped_query_with_a_rank_4_bias():
    q, k, v, bias = draw((2, 5, 2, 3, 8), (2, 7, 2, 3, 8), (2, 7, 2, 3, 8), (2, 6, 5, 7))
    assert_close(ops.memory_efficient_attention(q, k, v, bias), dense(q, k, v, bias.unflatten(1, (2, 3)))[0])


@pytest.mark.parametrize("heads", [(), (3,), (2, 3)])
def test_parts_merge_and_each_gives_its_share_of_the_gradients(heads):
    q, k, v = draw((2, 5, *heads, 8), (2, 7, *heads, 8), (2, 7, *heads, 4))
    right, right_lse = dense(q, k, v)
    parts = list(zip(k.split([3, 0, 4], 1), v.split([3, 0, 4], 1)))
    if heads:
        outs, lses = zip(*(fmha.memory_efficient_attention_partial(q, *part) for part in parts))
        for merged in (fmha.merge_attentions(outs, lses), fmha.merge_attentions(torch.stack(outs), torch.stack(lses))):
            assert_close(merged[1], right_lse)
            assert_same_step(merged[0], right, (q, k, v))
        out, lse = fmha.merge_attentions(outs, lses, write_lse=False, output_dtype=torch.float16)
        assert (out.dtype, lse) == (torch.float16, None)
    grad, longer_lse = torch.randn_like(right), torch.nn.functional.pad(right_lse, (0, 27))
    dq, dk, dv = zip(*(ops.memory_efficient_attention_backward(grad, right, longer_lse, q, *part) for part in parts))
    assert_close((sum(dq), torch.cat(dk, 1), torch.cat(dv, 1)), torch.autograd.grad(right, (q, k, v), grad))


@pytest.mark.parametrize(("op", "shape"), [(fmha.flash.FwOp, (1, 4, 7)), (fmha.cutlass.FwOp, (3, 4, 4))])
def test_op_chooses_the_layout_of_a_packed_lse(op, shape):
    q, k, v = draw((1, 7, 4, 8), (1, 11, 4, 8), (1, 11, 4, 8))
    bias = diagonal(ours).to("cpu")
    right, right_lse = dense(q, k, v, bias.materialize((7, 11)))
    out, lse = ops.memory_efficient_attention_forward_requires_grad(q, k, v, bias, op=op)
    assert lse.shape == shape
    assert_close(lse[-1, :, -4:], right_lse[0, :, -4:])
    grad = torch.randn_like(out)
    found = ops.memory_efficient_attention_backward(grad, out, lse, q, k, v, bias, op=fmha.cutlass.BwOp)
    assert_close(found, torch.autograd.grad(right, (q, k, v), grad))


def test_operators_say_what_they_support_and_run_it():
    q, k, v, bias = draw((2, 5, 3, 8), (2, 7, 3, 8), (2, 7, 3, 8), (2, 3, 5, 7))
    inputs, (right, _) = fmha.Inputs(q, k, v, bias, scale=0.3), dense(q, k, v, bias, 0.3)
    assert all(op.supports(inputs) for op in (*fmha.ALL_FW_OPS, *fmha.ALL_BW_OPS))
    assert "same heads" in fmha.flash.FwOp.not_supported_reasons(fmha.Inputs(q, k[:, :, :1], v[:, :, :1]))[0]
    assert not fmha.flash.FwOp.supports(fmha.Inputs(q, k.int(), v.int()))
    out, context = fmha._dispatch_fw(inputs, True).apply(inputs, True)
    grad = torch.randn_like(out)
    found = fmha._dispatch_bw(inputs).apply(context, inputs, grad)
    assert_close(out, right)
    assert_close((found.dq, found.dk, found.dv, found.db), torch.autograd.grad(right, (q, k, v, bias), grad))


def test_merge_training():
    q, k, v = draw((2, 5, 3, 8), (2, 7, 3, 8), (2, 7, 3, 8))
    partial = fmha.merge_training.memory_efficient_attention_partial_autograd
    first = partial(q, k[:, :3], v[:, :3])
    second = partial(q.flip(1), k[:, 3:], v[:, 3:]).apply(lambda x: x.flip(1))
    assert_same_step(fmha.merge_training.merge_attentions_autograd(first, second), dense(q, k, v)[0], (q, k, v))


def test_numbers_may_be_tensors_or_numpys():
    (q,) = draw((1, 5, 2, 8))
    right = dense(q, q, q, ours.LocalAttentionFromBottomRightMask(2, 1).materialize((5, 5)), 0.5)[0]
    bias = ours.LocalAttentionFromBottomRightMask(numpy.int64(2), torch.tensor(1))
    assert_close(ops.memory_efficient_attention(q, q, q, bias, numpy.float32(0), torch.tensor(0.5)), right)


def test_dtypes():
    (q,) = draw((1, 4, 2, 8), dtype=torch.float32)
    half = q.bfloat16()
    assert fmha.memory_efficient_attention_partial(half, half, half)[0].dtype == torch.float32
    assert ops.memory_efficient_attention(half, half, half, output_dtype=torch.float32).dtype == torch.float32
    with torch.autocast("cpu"):
        out = ops.memory_efficient_attention(q, q, q, op=ops.MemoryEfficientAttentionFlashAttentionOp)
    assert_close(out, dense(q, q, q)[0])


def test_dropout_drops_and_rescales():
    torch.manual_seed(0)
    q, v = torch.zeros(1, 64, 64), torch.eye(64)[None]
    weights = ops.memory_efficient_attention(q, q, v, None, 0.5) * 64
    assert weights.round().unique().tolist() == [0, 2] and 0.9 < weights.mean() < 1.1


@pytest.mark.parametrize("shapes", [((0, 3), (0, 4)), ((2, 0), (2, 4)), ((2, 3), (2, 0))])
def test_empty(shapes):
    q, k = draw((*shapes[0], 2, 8), (*shapes[1], 2, 8))
    out = ops.memory_efficient_attention(q, k, k)
    assert_close((out, *torch.autograd.grad(out.sum(), q)), (torch.zeros_like(q),) * 2)


def test_a_bias_follows_its_updates():
    q, k, v = draw((1, 2, 2, 8), (1, 12, 2, 8), (1, 12, 2, 8))
    bias = ours.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([1, 1], 6, [2, 3], device="cpu")

    def agrees(used, lengths):
        right = type(used).from_seqlens([1, 1], 6, lengths).materialize((2, 12))
        assert_close(ops.memory_efficient_attention(q, k, v, used), dense(q, k, v, right)[0])

    agrees(bias, [2, 3])
    bias.k_seqinfo.from_seqlens_padded_inplace([3, 1])
    agrees(bias, [3, 1])
    bias.k_seqinfo.seqlen.add_(3)
    agrees(bias, [6, 4])
    twin = copy.deepcopy(bias)
    twin.k_seqinfo.seqlen = torch.tensor([1, 5], dtype=torch.int32)
    agrees(twin, [1, 5])
    agrees(bias, [6, 4])


def test_a_structured_bias_is_never_dense():
    (q,) = draw((1, 16384, 1, 8), dtype=torch.float32)
    bias = ours.BlockDiagonalCausalMask.from_seqlens([512] * 32, device="cpu")
    held = peak_memory(lambda: ops.memory_efficient_attention(q, q, q, bias).sum().backward(), q.device)
    assert held < 16384**2 / 16


def test_tensor_lists_join_and_split():
    crops = draw((2, 3, 2, 8), (1, 5, 2, 8))
    bias, joined = fmha.BlockDiagonalMask.from_tensor_list(crops)
    outs = bias.split(ops.memory_efficient_attention(joined, joined, joined, bias))
    assert_close(outs, [dense(crop, crop, crop)[0] for crop in crops])
    keys = [crop[:, :2] for crop in crops]
    bias, q, k, v = fmha.BlockDiagonalMask.from_tensor_lists_qkv(crops, keys)
    assert v is None
    assert_close((bias.make_causal().split_queries(q), bias.split_kv(k)), (crops, keys))


def test_the_operators_of_dinov2():
    x, source, scaling = draw((4, 3, 8), (2, 3, 8), (8,))
    index = torch.tensor([3, 1])
    target = x.clone()
    assert ops.scaled_index_add(target, index, source, scaling, 0.5) is target
    assert_same_step(target, x.index_put((index,), x[index] + 0.5 * scaling * source), (x, source, scaling))
    assert_close(ops.index_select_cat([x[0], x[1]], [index[1:], index[1:]]), torch.cat((x[0, 1], x[1, 1])))
    layer = ops.SwiGLU(8, 6, 5).double()
    hidden = layer.w12(x)
    assert_close(layer(x), layer.w3(hidden[..., :6] * hidden[..., :6].sigmoid() * hidden[..., 6:]))
    assert not hasattr(ops, "cross_entropy")


def test_the_norm_and_swiglu_that_stand_in():
    x, y, w1, w2, w3 = draw((3, 8), (3, 8), (6, 8), (6, 8), (5, 6))
    with anyattn.patch("xformers"):
        from xformers.ops import RMSNorm, swiglu
    total = x.clone()
    out = RMSNorm(8, eps=0.5).increment_and_forward_(total, y)
    assert_close((total, out), (x + y, (x + y) / ((x + y).square().mean(-1, keepdim=True) + 0.5).sqrt()))
    assert_close(swiglu(x, w1, None, w2, None, w3, None), (x @ w1.T * (x @ w1.T).sigmoid() * (x @ w2.T)) @ w3.T)


class Checkerboard(ours.LowerTriangularMask):
    def materialize(self, shape, dtype=torch.float32, device="cpu"):
        return torch.zeros(shape)


X = torch.zeros(1, 4, 2, 8)
attend = ops.memory_efficient_attention


@pytest.mark.parametrize(
    ("error", "words", "call"),
    [
        (ValueError, "same heads", lambda: attend(X, X[:, :, :1], X[:, :, :1])),
        (ValueError, "shapes", lambda: attend(X[0, 0], X[0, 0], X[0, 0])),
        (ValueError, "dtypes", lambda: attend(X, X.half(), X)),
        (ValueError, "dropout is 2", lambda: attend(X, X, X, None, 2)),
        (ValueError, "op is 'flash'", lambda: attend(X, X, X, op="flash")),
        (ValueError, r"\[B, H, Mq, Mkv\]", lambda: attend(X, X, X, torch.zeros(2, 4, 4))),
        (ValueError, "dtype torch.bool", lambda: attend(X, X, X, torch.ones(1, 2, 4, 4).bool())),
        (ValueError, "attn_bias is a str", lambda: attend(X, X, X, "causal")),
        (ValueError, "describes 5 queries", lambda: attend(X, X, X, ours.BlockDiagonalMask.from_seqlens([2, 3]))),
        (ValueError, "needs 1", lambda: attend(*[X.expand(2, 4, 2, 8)] * 3, ours.BlockDiagonalMask.from_seqlens([4]))),
        (NotImplementedError, "Checkerboard", lambda: attend(X, X, X, Checkerboard())),
        (NotImplementedError, "quantised", lambda: attend(X, X.int(), X.int())),
        (NotImplementedError, "p is 0.1", lambda: fmha.memory_efficient_attention_partial(X, X, X, None, 0.1)),
        (ValueError, "window_left", lambda: ours.LocalAttentionFromBottomRightMask(-1, 0)),
        (ValueError, "window_size", lambda: diagonal(ours).make_local_attention(0)),
        (RuntimeError, "sees none", lambda: ours.BlockDiagonalMask.from_seqlens([5], [2]).make_local_attention(3)),
        (ValueError, "as many keys", lambda: ours.BlockDiagonalCausalFromBottomRightMask.from_seqlens([5], [2])),
        (ValueError, "kv_padding", lambda: ours.BlockDiagonalPaddedKeysMask.from_seqlens([1], 4, [5])),
        (ValueError, "holds -1", lambda: ours.BlockDiagonalMask.from_seqlens([3, -1])),
    ],
)
def test_bad_input_is_named(error, words, call):
    with pytest.raises(error, match=words):
        call()


def test_patch_supplies_the_package_and_takes_it_back():
    with anyattn.patch("xformers"):
        import xformers.ops
        from xformers.ops.fmha.attn_bias import BlockDiagonalCausalMask
        from xformers.ops.fmha.cutlass import FwOp

        assert xformers.ops.memory_efficient_attention is ops.memory_efficient_attention
        assert BlockDiagonalCausalMask is xformers.ops.fmha.attn_bias.BlockDiagonalCausalMask
        assert pickle.loads(pickle.dumps(FwOp)) is xformers.ops.fmha.cutlass.FwOp
        assert importlib.metadata.version("xformers") == xformers.__version__
        with pytest.raises(ImportError):
            from xformers.ops import cross_entropy  # noqa: F401
    assert "xformers" not in sys.modules


def test_patch_runs_nothing_of_a_crashing_install(tmp_path, monkeypatch):
    (tmp_path / "xformers/ops").mkdir(parents=True)
    for package in ("xformers", "xformers/ops"):
        (tmp_path / package / "__init__.py").write_text("raise SystemError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    with anyattn.patch("xformers"):
        import xformers.ops

        assert xformers.ops.fmha.memory_efficient_attention is ops.memory_efficient_attention
        assert not hasattr(xformers.ops, "cross_entropy")


@needs_original
def test_patch_with_the_real_package():
    """As in a notebook: the import and the mask come before the failure, and the patch after it."""
    program = """
        import sys, torch, anyattn, pytest
        q = torch.randn(1, 6, 2, 8)
        right = anyattn.attention(q, q, q, causal=True)
        with anyattn.patch("xformers"):
            from xformers.ops import RMSNorm, unbind, memory_efficient_attention
            import xformers
            assert RMSNorm.__module__ == "xformers.ops.rmsnorm" and callable(xformers.checkpoint)
            assert xformers.ops.unbind is unbind and callable(xformers.ops.tiled_matmul)
            assert xformers.ops.memory_efficient_attention is memory_efficient_attention

        from xformers.ops.fmha import memory_efficient_attention
        from xformers.ops.fmha.attn_bias import BlockDiagonalCausalMask
        mask = BlockDiagonalCausalMask.from_seqlens([6])
        with pytest.raises(NotImplementedError, match="No operator found"):
            memory_efficient_attention(q, q, q, mask)
        with anyattn.patch("xformers"):
            for bias in (mask, mask.make_causal(), BlockDiagonalCausalMask.from_seqlens([6])):
                torch.testing.assert_close(memory_efficient_attention(q, q, q, bias), right)
        with pytest.raises(NotImplementedError, match="No operator found"):
            memory_efficient_attention(q, q, q, mask)
    """
    path = os.pathsep.join((str(Path(anyattn.__file__).parents[1]), str(ORIGINALS)))
    environment = {**os.environ, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(program)], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
