"""The SDPA drop-in against torch's own, and the reach of its patch."""

import contextlib
import importlib
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.nn.functional import scaled_dot_product_attention as imported_earlier
from torch.utils.checkpoint import checkpoint

import anyattn
from anyattn.compat import sdpa

NEW = torch.__version__ >= "2.5"
needs_new_torch = pytest.mark.skipif(not NEW, reason="compares with torch 2.5 or later")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


def only(**backends):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        off = dict(enable_flash=False, enable_math=False, enable_mem_efficient=False)
        return torch.backends.cuda.sdp_kernel(**{**off, **backends})


@contextlib.contextmanager
def patched_alone():
    """With torch's own kernels off, the patch leaves no call to them."""
    with anyattn.patch("sdpa"), only(**{"enable_cudnn": False} if NEW else {}):
        yield


def check(q, k, v, attn_mask=None, **options):
    """The patched operator against torch's math in float64, gradients included."""
    results = []
    for dtype, scope in ((q.dtype, patched_alone), (torch.float64, lambda: only(enable_math=True))):
        tensors = [
            x.detach().to(dtype).requires_grad_() if x is not None and x.is_floating_point() else x
            for x in (q, k, v, attn_mask)
        ]
        with scope():
            out = F.scaled_dot_product_attention(*tensors, **options)
        upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
        leaves = [x for x in tensors if x is not None and x.requires_grad]
        gradients = torch.autograd.grad(out, leaves, upstream, allow_unused=True)
        results.append([out, *(torch.zeros_like(x) if g is None else g for x, g in zip(leaves, gradients))])
    torch.testing.assert_close(*results, atol=3e-5, rtol=3e-5, check_dtype=False)


SHAPES = {
    "rank 2": ((5, 8), (7, 8), (7, 4)),
    "rank 3": ((3, 5, 8), (3, 7, 8), (3, 7, 8)),
    "rank 3, shared keys": ((3, 5, 8), (1, 7, 8), (7, 8)),
    "rank 4": ((2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8)),
    "one KV head": ((2, 3, 5, 8), (2, 1, 7, 8), (2, 1, 7, 8)),
    "one query head": ((1, 1, 5, 8), (2, 3, 7, 8), (2, 1, 7, 8)),
    "mixed ranks": ((5, 8), (2, 3, 7, 8), (3, 7, 8)),
    "rank 6": ((2, 1, 2, 3, 5, 8), (1, 3, 2, 3, 7, 8), (2, 1, 7, 8)),
    "grouped": ((2, 6, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)),
    "grouped, K unlike V": ((2, 6, 5, 8), (2, 2, 7, 8), (2, 3, 7, 8)),
    "grouped, rank 3": ((6, 5, 8), (2, 7, 8), (2, 7, 8)),
    "no keys": ((2, 3, 5, 8), (2, 3, 0, 8), (2, 3, 0, 8)),
    "no batch": ((0, 3, 5, 8), (0, 3, 7, 8), (0, 3, 7, 8)),
    "no value dim": ((2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 0)),
}


@pytest.mark.parametrize("masking", ["none", "causal", "bool", "additive", "bool for each item", "additive keys"])
@pytest.mark.parametrize("name", SHAPES)
def test_any_rank_and_broadcast(name, masking, device, calls):
    if not NEW and ("grouped" in name or "no " in name):
        pytest.skip("compares with torch 2.5 or later")
    q, k, v = (torch.randn(shape, device=device) for shape in SHAPES[name])
    options = {"enable_gqa": True} if "grouped" in name else {}
    lead = q.shape[:-2] if options else torch.broadcast_shapes(q.shape[:-2], k.shape[:-2])
    lead = {"bool for each item": lead, "additive keys": lead[-2:]}.get(masking, ())
    mask = torch.randn(*lead, 1 if "keys" in masking else 5, k.shape[-2], device=device)
    if "bool" in masking:
        mask = (mask > 0) | (torch.arange(k.shape[-2], device=device) == 3)
    check(q, k, v, None if masking in ("none", "causal") else mask, is_causal=masking == "causal", **options)
    assert len(calls) == 1


@needs_new_torch
def test_torchs_own_operator_samples(device, calls):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
    samples = list(info.sample_inputs(device, torch.float32))
    for sample in samples:
        # The two draw different dropout masks, and logits of a few hundred leave float32 too few digits to compare.
        check(*(x / 4 for x in (sample.input, *sample.args)), **{**sample.kwargs, "dropout_p": 0.0})
    assert len(calls) == len(samples) > 10


def test_empty_rows_give_zeros_and_a_huge_negative_row_the_mean(device):
    q, k, v = torch.randn(3, 1, 1, 4, 8, device=device)
    mask = torch.zeros(4, 4, device=device)
    mask[0], mask[1] = -math.inf, torch.finfo(torch.float32).min
    out = sdpa.scaled_dot_product_attention(q, k, v, mask)[0, 0]
    torch.testing.assert_close(out[:2], torch.stack((v[0, 0, 0] * 0, v[0, 0].mean(0))))


def test_causal_is_top_left_and_meets_a_mask():
    q, identity = torch.zeros(2, 5), torch.eye(5)
    assert (sdpa.scaled_dot_product_attention(q, identity, identity, is_causal=True) > 0).sum(1).tolist() == [1, 2]
    out = sdpa.scaled_dot_product_attention(q, identity, identity, torch.arange(5) > 0, is_causal=True)
    assert out.tolist() == [[0] * 5, [0, 1, 0, 0, 0]]


def test_the_result_can_be_viewed_as_torchs_can():
    x = torch.randn(2, 5, 3, 8).transpose(1, 2)
    assert sdpa.scaled_dot_product_attention(x, x, x).transpose(1, 2).is_contiguous()
    assert sdpa.scaled_dot_product_attention(x.contiguous(), x, x).is_contiguous()
    assert sdpa.scaled_dot_product_attention(x[0], x[0], x[0]).is_contiguous()


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        (((2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)), {}, "broadcast"),
        (((2, 4, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8)), {"enable_gqa": True}, "multiple"),
        (((5, 8), (7, 4), (7, 4)), {}, "head dim"),
        (((8,), (7, 8), (7, 8)), {}, "rank"),
        (((5, 8), (7, 8), (7, 8)), {"attn_mask": torch.ones(5, 6)}, "broadcast"),
        (((5, 8), (7, 8), (7, 8)), {"attn_mask": torch.ones(5, 7).long()}, "int64"),
    ],
)
def test_bad_input_is_torchs_kind_of_error(shapes, options, message):
    with pytest.raises(RuntimeError, match=message):
        sdpa.scaled_dot_product_attention(*(torch.ones(shape) for shape in shapes), **options)


@pytest.mark.parametrize("variant", ["causal_lower_right", "causal_upper_left"])
def test_a_causal_bias_stays_structure(variant, device, calls):
    bias = getattr(pytest.importorskip("torch.nn.attention.bias"), variant)(3, 7)
    q, k, v = (torch.randn(2, 2, length, 8, device=device) for length in (3, 7, 7))
    right = F.scaled_dot_product_attention(q, k, v, bias._materialize(device))
    torch.testing.assert_close(sdpa.scaled_dot_product_attention(q, k, v, bias), right)
    with anyattn.patch("sdpa"):
        torch.testing.assert_close(F.scaled_dot_product_attention(q, k, v, attn_mask=bias), right)
    assert [(call.terms, call.bias) for call in calls] == [((), None)] * 2


def test_the_patch_reaches_every_caller_and_is_undone(device, calls):
    x = torch.randn(3, 10, 16, device=device, requires_grad=True)
    layer = torch.nn.MultiheadAttention(16, 2, batch_first=True, device=device)

    def program():
        out = checkpoint(imported_earlier, x, x, x, use_reentrant=False) + layer(x, x, x, need_weights=False)[0]
        with torch.inference_mode():
            inferred = imported_earlier(x, x, x)
        return out, inferred, torch.autograd.grad(out.square().sum(), x)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".*amp.autocast", FutureWarning)  # from torch 2.4's own checkpoint
        with anyattn.patch("sdpa"), only(enable_flash=True):
            found = program()
    assert len(calls) == 4
    torch.testing.assert_close(found, program(), atol=1e-4, rtol=1e-4)
    assert len(calls) == 4


@pytest.mark.parametrize("ranks", [(1, 2, 2), (2, 1, 2), (2, 2, 1), (2, 2, 0)])
def test_the_patch_names_a_rank_that_is_too_low(ranks, device):
    with anyattn.patch("sdpa"), pytest.raises(RuntimeError, match="rank of 2 or more"):
        F.scaled_dot_product_attention(*(torch.ones((8,) * rank, device=device) for rank in ranks))


def test_autocast(device):
    x = torch.randn(1, 2, 5, 8, device=device)
    with patched_alone(), torch.autocast(device, torch.bfloat16):
        assert F.scaled_dot_product_attention(x, x.bfloat16(), x).dtype == torch.bfloat16


@needs_new_torch
def test_what_torchs_math_kernel_can_do_is_served(calls):
    x = torch.randn(2, 3, 4, dtype=torch.float64, requires_grad=True)

    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    def penalty():
        with only(enable_math=True):
            return torch.autograd.grad(torch.autograd.grad(attend(x).square().sum(), x, create_graph=True), x, x)

    def tangent():
        with torch.autograd.forward_ad.dual_level():
            return torch.autograd.forward_ad.unpack_dual(attend(torch.autograd.forward_ad.make_dual(x, x))).tangent

    for n, program in enumerate((penalty, tangent, lambda: func.vmap(func.grad(lambda x: attend(x).sum()))(x))):
        with anyattn.patch("sdpa"):
            found = program()
        torch.testing.assert_close(found, program())
        assert len(calls) == n + 1
    with anyattn.patch("sdpa"):
        torch.testing.assert_close(func.functionalize(attend)(x), attend(x))


@pytest.mark.plain_memory
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("shape", [(1, 2, 64, 16), (2, 4, 256, 64)])
def test_a_row_of_the_least_float_is_the_mean_at_any_size(shape, gradients, device):
    q, k, v = (torch.randn(shape, device=device, requires_grad=gradients) for _ in "qkv")
    mask = torch.zeros(shape[2], shape[2], device=device)
    mask[1] = torch.finfo(torch.float32).min
    with anyattn.patch("sdpa"):
        row = F.scaled_dot_product_attention(q, k, v, mask)[:, :, 1]
    torch.testing.assert_close(row, v.mean(2))
    if gradients:
        torch.testing.assert_close(torch.autograd.grad(row.sum(), v)[0], torch.full_like(v, 1 / shape[2]))


@pytest.mark.skipif(torch.__version__ < "2.6", reason="jagged tensors with holes are newer")
@pytest.mark.plain_memory
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kind", ["self", "cross", "holes", "no heads"])
def test_jagged_tensors(kind, causal, device, calls):
    heads = () if kind == "no heads" else (2,)
    values = [torch.randn(12, *heads, 8, device=device, requires_grad=True) for _ in "qkv"]
    cuts = [[0, 3, 12], *[[0, 7, 12] if kind == "cross" else [0, 3, 12]] * 2]
    offsets = {tuple(each): torch.tensor(each, device=device) for each in cuts}
    used = torch.tensor([2, 6], device=device) if kind == "holes" else None
    given = [torch.nested.nested_tensor_from_jagged(x, offsets[tuple(each)], used) for x, each in zip(values, cuts)]
    given = [x.transpose(1, 2) for x in given] if heads else given
    with anyattn.patch("sdpa"):
        out = F.scaled_dot_product_attention(*given, is_causal=causal)
    assert out.shape == given[0].shape and len(calls) == 1
    found, right = out.values(), []
    for n in range(2):
        spans = [slice(each[n], each[n + 1] if used is None else each[n] + int(used[n])) for each in cuts]
        part = F.scaled_dot_product_attention(*(x[at].movedim(0, -2) for x, at in zip(values, spans)), is_causal=causal)
        torch.testing.assert_close(found[..., spans[0], :], part)
        right.append(part.square().sum())
    torch.testing.assert_close(*(torch.autograd.grad(loss, values) for loss in (found.square().sum(), sum(right))))


@needs_new_torch
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("causal_bias", [False, True])
def test_a_traced_program_follows_its_input(causal_bias):
    def program(x):
        bias = importlib.import_module("torch.nn.attention.bias").causal_lower_right(3, 5) if causal_bias else None
        return F.scaled_dot_product_attention(x[:, :, 2:], x, x, bias)

    example, x = torch.randn(2, 1, 2, 5, 8)
    with anyattn.patch("sdpa"):
        found = torch.jit.trace(program, example)(x)
    torch.testing.assert_close(found, program(x))


@needs_new_torch
@pytest.mark.parametrize(
    ("keys", "options", "stays"),
    [
        (64, {}, True),
        (63, {}, False),
        (64, {"is_causal": True}, False),
        (64, {"attn_mask": torch.zeros(2, 64)}, False),
        (64, {"attn_mask": torch.ones(2, 64, dtype=torch.bool)}, True),
        (64, {"attn_mask": torch.zeros(2, 64, requires_grad=True)}, False),
        (64, {"scale": -1.0}, False),
        (64, {"dropout_p": 0.5}, False),
    ],
)
def test_plain_inference_on_a_cpu_stays_with_torch_and_shows_nan(keys, options, stays, calls):
    q, k = torch.randn(1, 2, 2, 8), torch.randn(1, 2, keys, 8)
    q[0, 0, 1, 0] = math.nan
    with anyattn.patch("sdpa"):
        out = F.scaled_dot_product_attention(q, k, k, **options)
    assert out.isnan().any(-1).tolist() == [[[False, True], [False, False]]]
    assert len(calls) == (0 if stays else 1)


@pytest.mark.parametrize("shape", [(0, 2, 64, 8), (1, 0, 64, 8), (1, 2, 64, 0)])
def test_empty_tensors_are_not_left_to_torch(shape, calls):
    x = torch.empty(shape)
    with anyattn.patch("sdpa"):
        assert F.scaled_dot_product_attention(x, x, x).shape == shape
    assert len(calls) == 1


HALF, SMALL, LARGE = torch.bfloat16, (2, 4, 128, 128), (1, 32, 4096, 128)


@pytest.mark.gpu
@pytest.mark.parametrize("masking", ["none", "causal", "bool"])
@pytest.mark.parametrize("shape", [SMALL, SMALL[1:], (1, 1, 1, 128), (65537, 1, 2, 128)])
def test_on_a_gpu_inference_of_any_size_is_served(shape, masking, calls):
    torch.manual_seed(0)
    operands = torch.randn(3, *shape, dtype=HALF, device="cuda")
    mask = torch.ones(shape[-2], shape[-2], dtype=torch.bool, device="cuda").triu() if masking == "bool" else None
    with anyattn.patch("sdpa"):
        found = F.scaled_dot_product_attention(*operands, mask, is_causal=masking == "causal")
    right = F.scaled_dot_product_attention(*operands.double(), mask, is_causal=masking == "causal")
    assert len(calls) == 1
    assert (found - right).norm() <= torch.finfo(HALF).eps * right.norm()


@pytest.mark.gpu
@pytest.mark.plain_memory
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("q_len", "kv_len", "dim"), [(1, 300, 64), (192, 192, 64), (256, 1024, 128)])
def test_a_small_call_is_right_in_rows_that_a_bool_mask_hides(q_len, kv_len, dim, dtype):
    """Unpatched, cuDNN averages the values there, and can give NaN gradients."""
    torch.manual_seed(0)
    drawn = [torch.randn(2, 4, length, dim, dtype=dtype, device="cuda") for length in (q_len, kv_len, kv_len, q_len)]
    mask = torch.rand(2, 1, q_len, kv_len, device="cuda") < 0.5
    mask[0, :, 0] = False

    def step(*tensors):
        operands = [tensor.requires_grad_() for tensor in tensors[:3]]
        out = F.scaled_dot_product_attention(*operands, mask)
        return out, *torch.autograd.grad(out, operands, tensors[3])

    exact = step(*(tensor.double() for tensor in drawn))
    with anyattn.patch("sdpa"):
        found = step(*drawn)
    assert not found[0][0, :, 0].any()
    for ours, right in zip(found, exact):
        assert (ours - right).norm() <= max(torch.finfo(dtype).eps, 5e-6) * right.norm()


@pytest.mark.hopper
@pytest.mark.plain_memory
@pytest.mark.parametrize("way", ["plain", "flash only", "compiled"])
@pytest.mark.parametrize("shape", [SMALL, LARGE])
def test_small_and_large_calls_train_as_torchs_do(shape, way, calls):
    inputs = [torch.randn(shape, dtype=HALF, device="cuda", requires_grad=True) for _ in "qkv"]

    def step(attend):
        with only(enable_flash=True, enable_cudnn=False) if way == "flash only" else contextlib.nullcontext():
            out = attend(*inputs)
        return out, *torch.autograd.grad(out, inputs, inputs[0])

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    with anyattn.patch("sdpa"):
        found = step(torch.compile(attend, fullgraph=True, backend="aot_eager") if way == "compiled" else attend)
    assert calls
    for ours, torchs in zip(found, step(attend)):
        assert (ours - torchs).float().norm() <= 1e-2 * torchs.float().norm()


def test_varlen_attn(device, calls):
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    q, k, v = (torch.randn(9, heads, 16, device=device) for heads in (4, 2, 2))
    offsets = torch.tensor([0, 2, 9], dtype=torch.int32, device=device)
    pieces = zip(*(x.transpose(0, 1).split([2, 7], 1) for x in (q, k, v)))
    right = torch.cat(
        [F.scaled_dot_product_attention(*p, is_causal=True, scale=0.5, enable_gqa=True) for p in pieces], 1
    )
    arguments, options = (q, k, v, offsets, offsets, 7, 7), dict(window_size=(-1, 0), scale=0.5, enable_gqa=True)
    with anyattn.patch("sdpa"):
        out, lse = varlen.varlen_attn(*arguments, return_aux=varlen.AuxRequest(lse=True), **options)
        if hasattr(varlen, "varlen_attn_out"):
            assert torch.equal(varlen.varlen_attn_out(torch.empty_like(q), *arguments, **options), out)
    torch.testing.assert_close(out, right.transpose(0, 1))
    torch.testing.assert_close(lse[:, 0], (q[0] * k[0].repeat_interleave(2, 0)).sum(-1) * 0.5)
    assert importlib.import_module(varlen.__name__).varlen_attn is not sdpa.varlen_attn
