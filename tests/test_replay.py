"""A pass that is played from its tape gives the bits of one that is planned."""

import functools
import threading
import weakref

import pytest
import torch

import anyattn
from anyattn import _dispatch
from anyattn._backends import hopper, tape
from anyattn._problem import Stage
from anyattn.compat import flash_attn, sdpa
from harness import compare, reference
from harness.cases import CASES, Case

pytestmark = pytest.mark.gpu
HOPPER = pytest.mark.hopper
ONE_HEAD = {"heads": 1, "kv_heads": 1, "dim": 32}
TAPED = {
    "triton": [
        Case("fused", (20,), causal=True, sinks=True, alibi="h", dropout=0.2, lse_grad=True, **ONE_HEAD),
        Case("float32", (9, 20), storage="gaps", dtype=torch.float32, **ONE_HEAD),
        Case("masks", (24,), masks=("spans", "blocks"), bias="qk", bias_grad=False, **ONE_HEAD),
        Case("bias gradient", (24, 24), bias="qk", **ONE_HEAD),
        Case("gradient of a row of bias", (24, 24), bias="k", **ONE_HEAD),
        Case("decoding", (1,), (300,), storage="padded", **ONE_HEAD),
    ],
    "mma": [
        Case("pair", (90, 200), causal=True, sinks=True, lse_grad=True, storage="gaps", heads=1, kv_heads=1, dim=64),
        Case("split group", (200,), causal=True, heads=4, kv_heads=1, dim=64),
        Case("wide", (200,), causal=True, heads=2, kv_heads=1, dim=512),
        Case("split keys", (1,), (3000,), storage="padded", heads=2, kv_heads=1, dim=64),
        Case("pages", (2, 2), (5, 300), storage="paged", heads=2, kv_heads=1, dim=64),
    ],
    "hopper": [
        Case("narrow", (90, 200), causal=True, sinks=True, lse_grad=True, storage="gaps", heads=1, kv_heads=1, dim=128),
        Case("split group", (200,), causal=True, heads=4, kv_heads=1, dim=128),
        Case("wide", (200,), causal=True, heads=2, kv_heads=1, dim=512),
    ],
}


@pytest.fixture(params=["mma", "triton", pytest.param("hopper", marks=HOPPER)])
def attention(request):
    return functools.partial(anyattn.attention, backend=request.param, deterministic=True)


@pytest.fixture
def played(monkeypatch):
    tapes, play = [], tape.Tape.play
    monkeypatch.setattr(tape.Tape, "play", lambda one, *given: (tapes.append(one), play(one, *given))[1])
    return tapes


def forget():
    _dispatch._cache = _dispatch.Cache()


def normal(seed):
    return torch.randn(1, 20, 1, 32, generator=torch.Generator().manual_seed(seed)).to("cuda", torch.bfloat16)


def check_replay(case, backend, played):
    """The tapes are made from other tensors, which are still alive and hold other values."""
    in_order = backend != "triton" or case.score is not None
    attention = functools.partial(anyattn.attention, backend=backend, deterministic=in_order)
    inputs, others = case.draw("cuda"), case.draw("cuda")
    for tensor in (others.q, others.k, others.v):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        tensor.detach().as_strided([last + 1 if tensor.numel() else 0], [1]).mul_(0.5)  # it may be an expanded view
    planned = compare.run(attention, inputs)
    forget()
    compare.run(attention, others)
    assert not played
    torch.testing.assert_close(compare.run(attention, inputs), planned, rtol=0, atol=0)
    assert len(played) == taped_passes(case, backend)


def taped_passes(case, backend):
    """A pass has no tape if torch has to copy one of its tensors."""
    if case.strides in ("misaligned", "spaced"):
        return 0
    return 1 if case.upstream in ("misaligned", "spaced", "sum") or "paged" in case.storage else 2


@pytest.mark.parametrize(
    ("backend", "case"),
    [
        pytest.param(backend, case, id=case.name, marks=[HOPPER] * (backend == "hopper"))
        for backend, cases in TAPED.items()
        for case in cases
    ],
)
def test_both_passes_are_played(backend, case, played):
    check_replay(case, backend, played)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "dim"), [(torch.bfloat16, 64), (torch.float32, 128)], ids=["fused", "slab"])
def test_named_cases(name, dtype, dim, played):
    check_replay(CASES[name].at(dtype=dtype, dim=dim), "triton", played)


@HOPPER
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dim", [128, 512])
def test_named_cases_on_hopper(name, dim, played):
    case = CASES[name].at(dim=dim)
    q, k, v, options, *_ = case.draw("cuda")
    if hopper.refusals(anyattn.explain(q, k, v, **options)._problem, Stage.BACKWARD):
        pytest.skip("hopper refuses it")
    check_replay(case, "hopper", played)


def test_a_tape_serves_no_call_that_differs_in_more_than_addresses(attention, played):
    q, k, v = map(normal, range(3))
    unaligned = torch.cat((q.new_zeros(1), q.flatten()))[1:].view_as(q)
    calls = [
        lambda: attention(q, q, q),
        lambda: attention(q, k, v),
        lambda: attention(q, k, k),
        lambda: attention(q, k, v, scale=0.5),
        lambda: attention(q, k, v, causal=True),
        lambda: attention(q[:, :19], k, v),
        lambda: attention(unaligned, k, v),  # it is copied, which no tape would repeat
    ]
    planned = []
    for call in calls:
        forget()
        planned.append(call())
    forget()
    for call, right in zip(calls, planned):
        assert all(torch.equal(call(), right) for _ in range(2))
    assert len(set(played)) == len(calls) - 3  # the first three differ only in addresses


def check_growing_cache(backend, dtype, shortest, played, **options):
    """The lengths are from `shortest` to just under its double, and each cache has strides of its own."""
    torch.manual_seed(0)
    attention = functools.partial(anyattn.attention, backend=backend, causal=True, return_lse=True, **options)
    q = torch.randn(2, 2, 4, 64, device="cuda", dtype=dtype)
    caches = [
        [torch.randn(2, 2, n + spare, 64, device="cuda", dtype=dtype)[:, :, :n].transpose(1, 2) for spare in (0, n % 3)]
        for n in (shortest + more for more in (88, 89, shortest - 1, 0, 265))
    ]
    found = [attention(q, k, v) for k, v in caches]
    assert len(played) == len(caches) - 1 and len(set(played)) == 1
    for (k, v), each in zip(caches, found):
        forget()
        torch.testing.assert_close(each, attention(q, k, v), rtol=0, atol=0)
        exact = reference.attention(q.double(), k.double(), v.double(), causal=True, return_lse=True, **options)
        for ours, right in zip(each, exact):
            assert (ours - right).norm() <= (4e-3 if dtype == torch.bfloat16 else 5e-6) * right.norm()


@pytest.mark.parametrize("backend", ["mma", "triton"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("window", [None, (300, 0)])
@pytest.mark.parametrize("shortest", [512, 2048], ids=["short", "split keys"])
def test_one_tape_serves_a_growing_cache(backend, dtype, window, shortest, played):
    check_growing_cache(backend, dtype, shortest, played, window=window)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("shortest", [512, 2048], ids=["short", "split keys"])
def test_one_tape_of_mma_serves_a_growing_cache_with_left_padding(shortest, deterministic, played):
    seqs = anyattn.Sequences.from_padding(kv_starts=torch.tensor([0, 301], dtype=torch.int32, device="cuda"))
    check_growing_cache("mma", torch.bfloat16, shortest, played, seqs=seqs, deterministic=deterministic)


@pytest.mark.parametrize("mask", [None, anyattn.masks.chunks(16)], ids=["padded", "masked"])
def test_a_tape_with_fixed_lengths_serves_no_others(attention, mask):
    q, cache = normal(0)[:, :2], normal(1)
    seqs = anyattn.Sequences.from_padding(kv_starts=torch.tensor([3], dtype=torch.int32, device="cuda"))
    found = {n: attention(q, cache[:, :n], cache[:, :n], seqs=seqs, mask=mask) for n in (17, 20)}
    for n, each in found.items():
        forget()
        assert torch.equal(each, attention(q, cache[:, :n], cache[:, :n], seqs=seqs, mask=mask))


@pytest.mark.plain_memory
def test_a_tape_keeps_no_tensor_alive(attention, played):
    q = normal(0)
    outs = [attention(q, q, q) for _ in range(3)]
    watched = [weakref.ref(x) for x in (q, *outs)]
    del q, outs
    assert played and not any(each() is not None for each in watched)


def test_a_tape_without_room_leaves_the_call_to_the_backend(attention, played):
    def full(*_, **__):
        raise torch.cuda.OutOfMemoryError

    q = normal(0)
    planned, _ = attention(q, q, q), attention(q, q, q)
    played[0]._buffers = [full]
    assert torch.equal(attention(q, q, q), planned) and len(played) == 2


PACKED = anyattn.Sequences.from_lengths([13, 7])
REPEATS = {
    "lse": lambda q, k, v: anyattn.attention(q, k, v, causal=True, return_lse=True),
    "packed": lambda q, k, v: (anyattn.attention(q[0], k[0], v[0], seqs=PACKED),),
    "heads first": lambda *x: (sdpa.scaled_dot_product_attention(*(each.transpose(1, 2) for each in x)),),
    "copied": lambda q, k, v: (
        sdpa.scaled_dot_product_attention(
            q.expand(6, 20, 1, 32).transpose(1, 2).view(2, 3, 1, 20, 32),
            k.view(2, 1, 1, 10, 32),
            v.view(2, 1, 1, 10, 32),
        ),
    ),
    "flash_attn": lambda *x: (flash_attn.flash_attn_func(*x, window_size=(3, 1)),),
}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", REPEATS)
def test_a_repeated_call_gives_what_a_first_one_does(name, trains, played):
    def step(seed):
        inputs = [normal(3 * seed + n).requires_grad_(trains) for n in range(3)]
        outs = REPEATS[name](*inputs)
        return inputs, outs, torch.autograd.grad(outs, inputs, [out.detach() for out in outs]) if trains else ()

    first = []
    for seed in range(5):
        first.append(step(seed))
        forget()
    torch.testing.assert_close([step(seed) for seed in range(5)], first, rtol=0, atol=0)
    assert len(played) == 4 * (1 + trains)


def test_streams_and_threads_have_their_own_tapes(attention, played):
    q, found = normal(0), []

    def thrice():
        found.extend(attention(q, q, q) for _ in range(3))

    thrice()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        thrice()
    for _ in range(2):  # the second may get the first one's number
        (thread := threading.Thread(target=thrice)).start()
        thread.join()
    torch.cuda.synchronize()
    assert len(set(played)) == 4 and len(found) == 12 and all(torch.equal(out, found[0]) for out in found)


@pytest.mark.plain_memory
def test_a_tape_plays_into_a_graph(attention, played):
    q, graph = normal(0), torch.cuda.CUDAGraph()
    attention(q, q, q)
    with torch.cuda.graph(graph):
        outs = [attention(q, q, q) for _ in range(4)]
    q.copy_(normal(1))
    graph.replay()
    assert len(played) == 3 and all(torch.equal(out, attention(q, q, q)) for out in outs)


def test_a_tape_follows_the_switch_for_tf32(played):
    q, before = normal(0).float(), torch.get_float32_matmul_precision()
    exact = [anyattn.attention(q / 3, q, q) for _ in range(3)]
    assert len(played) == 2
    torch.set_float32_matmul_precision("high")
    try:
        assert not torch.equal(anyattn.attention(q / 3, q, q), exact[-1])
    finally:
        torch.set_float32_matmul_precision(before)
