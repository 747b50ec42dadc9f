"""Kinds of fault that attention libraries have shipped, on every backend.

Those that one small call shows are named cases, in test_backends.py. Those about torch are in test_framework.py.
"""

import itertools
import math

import pytest
import torch

import anyattn
from anyattn import Sequences, _dispatch
from anyattn._bench.timing import peak_memory
from anyattn._device import CARDS
from harness import reference
from harness.cases import CASES, Case
from harness.compare import check, errors, run
from harness.drawing import Inputs
from harness.hostile import hostile_memory

dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def draw(target, **fields):
    return Case("", **{"dim": target.dim, **fields}).draw(target.device)


def far_apart(tensor, axis, stride, buffer=None, offset=0):
    """The same values with that stride on one axis. On a CPU the pages between them are never touched."""
    strides = list(tensor.movedim(axis, 0).contiguous().movedim(0, axis).stride())
    strides[axis] = stride
    buffer = tensor.new_empty((tensor.shape[axis] - 1) * stride + (1 << 20)) if buffer is None else buffer
    return buffer.as_strided(tensor.shape, strides, offset).copy_(tensor.detach())


def last_item_is_right(target, inputs, part, alone):
    """`part` of the tensors, in a call too large for the reference, against the same part under the options `alone`."""
    found = run(target.attention, inputs)
    small = Inputs(*(tensor[part] for tensor in inputs[:3]), alone, inputs.d_out[part])
    exact, plain = run(reference.attention, small, torch.float64), run(reference.attention, small)
    for name in ("out", "dq", "dk", "dv"):
        allowed = 2 * (plain[name] - exact[name]).norm() + 2**-8 * exact[name].norm()
        assert (found[name][part] - exact[name]).norm() <= allowed, name


@pytest.mark.plain_memory
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "token", "head"])
@pytest.mark.parametrize("length", [3, 20], ids=["decoding", "training"])
def test_offsets_past_32_bits(target, axis, length):
    inputs = draw(target, q_lens=(length,) * 3, heads=3, kv_heads=3)
    buffer = inputs.q.new_empty((1 << 31) + (1 << 21))
    stride = -(-(1 << 25) // (inputs.q.shape[axis] - 1)) * 64
    names = ("q", "k", "v", "d_out")
    moved = {name: far_apart(getattr(inputs, name), axis, stride, buffer, n << 18) for n, name in enumerate(names)}
    target.check_inputs(inputs._replace(**moved))


@pytest.mark.plain_memory
@pytest.mark.parametrize("name", ["mask", "bias"])
def test_mask_and_bias_offsets_past_32_bits(target, name):
    inputs = draw(target, q_lens=(66,), kv_lens=(64,), **{"bool_mask" if name == "mask" else "bias": "qk"})
    moved = far_apart(inputs.options[name], 0, 1 << (26 if name == "mask" else 25))
    target.check_inputs(inputs._replace(options={name: moved.requires_grad_(name == "bias")}))


@pytest.mark.plain_memory
def test_mask_of_more_than_32_bits(kernels):
    size = 73728
    q, k, v = (kernels.normal(1, size, 1).detach() for _ in range(3))
    mask = torch.zeros(size, size, dtype=torch.bool, device="cuda")
    mask[-64:, -64:] = torch.rand(64, 64, device="cuda") > 0.3
    inputs = Inputs(q, k, v, {"mask": mask}, torch.randn_like(q))
    last_item_is_right(kernels, inputs, (slice(None), slice(-64, None)), {"mask": mask[-64:, -64:]})


@pytest.mark.plain_memory
@pytest.mark.parametrize(("batch", "heads"), [(65537, 1), (1, 65537), (32768, 16)])
def test_more_items_than_a_grid_axis(target, batch, heads):
    dim = 4 if target.device == "cpu" else 16 if batch * heads > 65537 and target.dim == 64 else target.dim
    q, k, v, d_out = torch.randn(4, batch, 2, heads, dim, dtype=torch.bfloat16, device=target.device)
    last = (slice(-32, None), slice(None), slice(-32, None))
    last_item_is_right(target, Inputs(q, k, v, {"causal": True}, d_out), last, {"causal": True})


def test_80000_packed_sequences(target):
    dim = 4 if target.device == "cpu" else target.dim
    q, k, v, d_out = torch.randn(4, 160000, 1, dim, dtype=torch.bfloat16, device=target.device)
    inputs = Inputs(q, k, v, {"seqs": Sequences.from_lengths([2] * 80000)}, d_out)
    last_item_is_right(target, inputs, slice(-64, None), {"seqs": Sequences.from_lengths([2] * 32)})


@pytest.mark.parametrize("empty", ["batch", "heads", "q_len", "kv_len"])
@pytest.mark.parametrize("with_options", [False, True])
def test_empty_tensors(target, empty, with_options):
    batch, heads, q_len, kv_len = {"batch": 2, "heads": 2, "q_len": 3, "kv_len": 4, empty: 0}.values()
    q, k, v = (target.normal(batch, length, heads) for length in (q_len, kv_len, kv_len))
    bias = torch.zeros(batch, heads, q_len, kv_len, device=target.device, requires_grad=True)
    options = {"bias": bias, "mask": anyattn.masks.chunks(2), "dropout": 0.5, "causal": True} if with_options else {}
    out, lse = target.attention(q, k, v, return_lse=True, **options)
    assert torch.equal(out, torch.zeros_like(q)) and torch.equal(lse, lse.new_full((batch, heads, q_len), -math.inf))
    leaves = [q, k, v, bias][: 3 + with_options]
    for leaf, gradient in zip(leaves, torch.autograd.grad(out.sum(), leaves)):
        assert torch.equal(gradient, torch.zeros_like(leaf))


@pytest.mark.parametrize("lengths", [[], [0], [0, 0, 0]], ids=str)
def test_no_token_in_any_sequence(target, lengths):
    q = target.normal(5, 2)
    out = target.attention(q, q, q, seqs=Sequences.from_lengths(lengths), causal=True)
    assert not out.any() and not torch.autograd.grad(out.sum(), q)[0].any()


def test_long_sequence_after_empty_ones(target):
    target.check(Case("", (0, 0, 1023), (0, 1, 2045), "packed", heads=1, kv_heads=1, causal=True))


@dtypes
@pytest.mark.parametrize("low", ["finfo.min", -1e9])
def test_row_of_hugely_negative_bias(target, dtype, low):
    """The bias swallows the scores, so the row is the mean of V, and its gradient must fit that."""
    inputs = draw(target, q_lens=(24,), dtype=dtype)
    bias = torch.zeros(24, 24, dtype=dtype, device=target.device)
    bias[0] = torch.finfo(dtype).min if low == "finfo.min" else low
    inputs.q[:, 0] = 0  # so that float64 has equal scores too
    found = errors(target.attention, inputs._replace(options={"bias": bias}))
    assert all(error.passed for error in found.values()), found
    out = target.attention(*inputs[:3], bias=bias)
    torch.testing.assert_close(out[0, 0], inputs.v[0].mean(0), atol=4 * torch.finfo(dtype).eps, rtol=0)


def test_hugely_negative_row_beside_a_sink(target):
    """The sink keeps the LSE moderate, so only the bias itself shows that the row is unusual."""
    inputs = draw(target, q_lens=(24,), sinks=True, bias="qk", bias_grad=False)
    inputs.options["bias"][0] = torch.finfo(torch.bfloat16).min
    target.check_inputs(inputs)


@dtypes
@pytest.mark.parametrize("length", [1, 40])
def test_huge_equal_logits(target, dtype, length):
    q = torch.full((1, length, 2, target.dim), 133120.0, dtype=dtype, device=target.device)
    found = run(target.attention, Inputs(q, q, q, {}, torch.ones_like(q)))
    torch.testing.assert_close(found["out"], q)
    torch.testing.assert_close(found["dv"], torch.ones_like(q))
    assert found["dq"].isfinite().all() and found["dk"].isfinite().all()


@pytest.mark.parametrize("length", [64, 704])
def test_all_logits_very_negative(target, length):
    inputs = draw(target, q_lens=(length,), data="very_negative")
    causal = torch.ones(length, length, dtype=torch.bool, device=target.device).tril()
    target.check_inputs(inputs._replace(options={"mask": causal}))


@dtypes
def test_logits_of_a_billion(target, dtype):
    """Each row is one key's value, so dV sums to what dO does if the backward rebuilds the same weights."""
    q, k, v, options, d_out, _ = draw(target, q_lens=(64,), dtype=dtype)
    found = run(target.attention, Inputs(q * 2**14, k * 2**14, v, options, d_out))
    assert all(tensor.isfinite().all() for tensor in found.values())
    torch.testing.assert_close(found["dv"].float().sum(1), d_out.float().sum(1), atol=0.25, rtol=0)


@pytest.mark.parametrize("size", [1e-20, 1e20, "by_row"])
def test_float32_at_any_size(target, size):
    q, k, v, options, d_out, _ = draw(target, q_lens=(70,), dtype=torch.float32, causal=True)
    if size == "by_row":
        sizes = torch.logspace(-15, 15, 70, device=target.device)[:, None, None]
        inputs = Inputs(q, k, v * sizes, options, d_out)
        found, exact = run(target.attention, inputs)["out"], run(reference.attention, inputs, torch.float64)["out"]
        assert ((found - exact).norm(dim=-1) <= 2e-5 * exact.norm(dim=-1)).all()
    else:
        target.check_inputs(Inputs(q * size, k / size, v * size, options, d_out / size))


@pytest.mark.parametrize(("scale", "softcap"), [(1e-30, None), (1e-300, None), (None, 1e30), (None, 1e-6), (1e30, 5.0)])
def test_scale_and_soft_cap_at_their_limits(target, scale, softcap):
    inputs = draw(target, q_lens=(70,), causal=True, scale=scale, softcap=softcap)
    found, exact = run(target.attention, inputs), run(reference.attention, inputs, torch.float64)
    for name in ("out", "lse", "dq", "dk", "dv"):
        torch.testing.assert_close(found[name].double(), exact[name], atol=0.03, rtol=0.02, msg=name)


def test_decoding_agrees_with_prefill(target):
    case = Case("", (300, 9, 170, 64), storage="padded", heads=14, causal=True, data="logits_2500", dim=target.dim)
    q, k, v, options, *_ = case.draw(target.device)
    starts, used = options["seqs"]._kv.starts, options["seqs"]._kv.used
    last = (torch.arange(4, device=target.device), (starts + used - 1).long())
    decoded = target.attention(q[last][:, None], k, v, seqs=Sequences.from_padding(kv_starts=starts, kv_used=used))
    torch.testing.assert_close(decoded[:, 0], target.attention(q, k, v, **options)[last], atol=0.03, rtol=0.02)


@dtypes
@pytest.mark.parametrize("length", [3, 8, 64])
@pytest.mark.parametrize("name", ["q", "k", "v", "bias"])
def test_nan_in_real_input_shows(target, dtype, length, name):
    q, k, v, options, d_out, _ = draw(target, q_lens=(length,), dtype=dtype, bias="1hqk" if name == "bias" else None)
    if name == "bias":
        options["bias"].detach()[0, 0, 1, 2] = math.nan
    else:
        {"q": q, "k": k, "v": v}[name][0, 1, 0] = math.nan
    found = run(target.attention, Inputs(q, k, v, options, d_out))
    expected = torch.zeros_like(q, dtype=torch.bool)
    expected[0, 1 if name in ("q", "bias") else slice(None), 0] = True
    assert torch.equal(found["out"].isnan(), expected)
    assert found["dq"][0, 1, 0].isnan().all() and found["dq"][0, :, 1].isfinite().all()


def test_one_sequence_cannot_poison_another(target):
    lengths = (70, 9, 131)
    inputs = draw(target, q_lens=lengths, storage="packed", causal=True)
    clean = run(target.attention, inputs)
    for tensor in (*inputs[:3], inputs.d_out):
        tensor[70:79] = math.nan
    found, others = run(target.attention, inputs), [*range(70), *range(79, 210)]
    for name in ("out", "dq", "dk", "dv"):
        torch.testing.assert_close(found[name][others], clean[name][others], atol=0.02, rtol=0.02)


@pytest.mark.parametrize("length", [65, 130])
def test_backward_drops_what_forward_dropped(target, length):
    """An identity V shows the mask, with no help from the hash that the reference shares."""
    q, k, _, _, d_out, _ = draw(target, q_lens=(length,), value_dim=length, dtype=torch.float32)
    v = torch.eye(length, device=target.device)[None, :, None].expand(-1, -1, 2, -1)
    found = run(target.attention, Inputs(q, k, v, {"causal": True, "dropout": 0.1}, d_out))
    q, k = q.double().requires_grad_(), k.double().requires_grad_()
    weights, kept = reference.attention(q, k, v.double(), causal=True), found["out"] != 0
    assert 0.88 < kept.sum() / (weights != 0).sum() < 0.92
    out = weights * kept / 0.9
    for name, exact in zip(("out", "dq", "dk"), (out, *torch.autograd.grad(out, (q, k), d_out.double()))):
        assert (found[name] - exact).norm() <= 5e-6 * exact.norm(), name


@pytest.mark.parametrize("options", [{}, {"bias": "1h1k", "sinks": True}], ids=["plain", "learned"])
def test_deterministic_gives_identical_bits(target, options):
    length, repeats = (2048, 30) if target.device == "cuda" else (200, 2)
    inputs = draw(target, q_lens=(length,), heads=8, causal=True, deterministic=True, **options)
    first = run(target.attention, inputs)
    for _ in range(repeats):
        assert all(torch.equal(tensor, first[name]) for name, tensor in run(target.attention, inputs).items())


@pytest.mark.parametrize("storage", ["packed_paged", "gaps"])
def test_deterministic_requests_ignore_batch_mates_at_any_query_length(target, storage):
    case = CASES["plain"].at(q_lens=(1, 150, 4, 9), kv_lens=(1500, 900, 700, 1100), storage=storage, page_size=64)
    q, k, v, options, *_ = case.at(dim=target.dim, heads=4, kv_heads=1).draw(target.device)
    (queries, keys), pages = options["seqs"]._sides(q.device), options["seqs"]._pages
    together = target.attention(q, k, v, **options, causal=True, deterministic=True)
    for n, length in enumerate(case.q_lens):
        own = slice(int(queries.starts[n]), int(queries.starts[n]) + length)
        cache = {"kv_offsets": keys.starts[n : n + 2]} if pages is None else {"pages": pages[n : n + 1]}
        seqs = Sequences.from_offsets(torch.tensor([0, length]), kv_used=keys.used[n : n + 1], **cache)
        assert torch.equal(target.attention(q[own], k, v, seqs=seqs, causal=True, deterministic=True), together[own])


def test_deterministic_decoding_ignores_batch_mates(target):
    batch = 64 if target.device == "cuda" else 4
    q, k, v = (target.normal(batch, length, heads).detach() for length, heads in ((1, 4), (4096, 1), (4096, 1)))
    together = target.attention(q, k, v, deterministic=True)
    assert torch.equal(target.attention(q[-1:], k[-1:], v[-1:], deterministic=True), together[-1:])
    used = torch.randint(1, 4096, (batch,), dtype=torch.int32, device=target.device)
    together = target.attention(q, k, v, deterministic=True, seqs=Sequences.from_padding(kv_used=used))
    alone = target.attention(q[-1:], k[-1:], v[-1:], deterministic=True, seqs=Sequences.from_padding(kv_used=used[-1:]))
    assert torch.equal(alone, together[-1:])


@pytest.mark.parametrize(("left", "right"), [(3, 0), (2, 2), (0, 0), (None, 1), (1, None), (10**12, 0)])
@pytest.mark.parametrize(("q_len", "kv_len"), [(12, 12), (2, 5), (40, 30)])
def test_window_keeps_exactly_its_keys(target, left, right, q_len, kv_len):
    v = torch.eye(kv_len, target.dim, device=target.device).bfloat16()[None, :, None]
    out = target.attention(v.new_zeros(1, q_len, 1, target.dim), v, v, window=(left, right))[0, :, 0, :kv_len].cpu()
    for i in range(q_len):
        position = i + kv_len - q_len
        low, high = -math.inf if left is None else position - left, math.inf if right is None else position + right
        seen = torch.tensor([low <= j <= high for j in range(kv_len)])
        torch.testing.assert_close(out[i], (seen / seen.sum().clamp(min=1)).bfloat16(), atol=0, rtol=2**-7)


@pytest.mark.plain_memory
@pytest.mark.parametrize("kind", ["grouped", "float32_mask", "broadcast_bias", "tiny_sequences"])
def test_memory_is_linear(target, kind, monkeypatch):
    monkeypatch.setenv("ANYATTN_SCRATCH_MB", "4" if target.device == "cpu" else "64")

    def peak(length):
        dtype = torch.float32 if kind == "float32_mask" else torch.bfloat16
        batch, length = (length // 2, 2) if kind == "tiny_sequences" else (1, length)
        q, k, v = (target.normal(batch, length, heads, dtype=dtype) for heads in (4, 1, 1))
        by_key = torch.randn(length, device=target.device, requires_grad=True)
        options = {"float32_mask": {"mask": by_key > -1}, "broadcast_bias": {"bias": by_key}}.get(kind, {})

        def step():
            torch.autograd.grad(target.attention(q, k, v, causal=True, **options), (q, k, v), q.detach())

        return peak_memory(step, torch.device(target.device)), q.numel() * q.element_size()

    length = 1024 if target.device == "cpu" else 8192
    (short, _), (long, size) = peak(length), peak(2 * length)
    cap = (4 if target.device == "cpu" else 64) << 20
    assert long <= 2.1 * short + cap and long <= 16 * size + cap


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device(kernels):
    check(CASES["packed"].at(dim=kernels.dim), kernels.backend, "cuda:1")
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("card", "dtype"), [*itertools.product(["v100", "t4"], [torch.float16, torch.bfloat16])], ids=str
)
@pytest.mark.parametrize("name", ["causal", "packed_window", "softcap", "bias", "offset_keys", "large_logits"])
def test_blocked_on_old_cards(device, card, dtype, name, monkeypatch):
    """Its plan for such a card, run on the device at hand. Neither card multiplies bfloat16."""
    case = CASES[name].at(dtype=dtype, dim=128)
    q, k, v, options, *_ = case.draw(device)
    plan = anyattn.explain(q, k, v, device=card, backend="blocked", **options)
    assert plan._forward.config.operands == (torch.float16 if dtype == torch.float16 else torch.float32)
    assert plan._forward.config.fused != torch.bfloat16
    if device == "cpu" and dtype == torch.float16 and torch.__version__ < "2.2":
        pytest.skip("this torch multiplies no float16 on a CPU")
    monkeypatch.setattr(_dispatch, "describe", lambda _: CARDS[card])
    check(case, "blocked", device)


def test_hostile_memory_notices():
    with pytest.raises(AssertionError, match="after a buffer of 16 bytes"), hostile_memory("cpu"):
        fresh = torch.empty(4)
        assert fresh.isnan().all()
        fresh.as_strided((5,), (1,)).zero_()
