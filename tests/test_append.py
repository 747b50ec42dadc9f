"""The kernel that appends to a cache against the same in PyTorch operations: on a GPU, and on the CPU emulator."""

import functools
import itertools
import math
import random
import re

import pytest
import torch

from anyattn import _append
from anyattn._backends.cuda import append, nvrtc
from anyattn._backends.cuda.compiler import compile_kernel
from anyattn._backends.errors import Unavailable
from anyattn._device import CARDS
from anyattn._features import cache
from harness import emulator
from harness.hostile import hostile_memory

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
DTYPES = ((F32, F32), (F16, F16), (BF16, BF16), (BF16, F32), (F32, F16))  # of q and of the tables
same = functools.partial(torch.testing.assert_close, atol=0, rtol=0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(append, "_cache", append.Cache())
    if request.param == "cuda":
        yield "cuda"
        return
    if not emulator.RUNS:
        pytest.skip("the emulator needs Linux and g++")
    with emulator.emulated(), hostile_memory("cpu"):
        yield "cpu"


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def drawn(seed, device, variant=0):
    """The variants of a seed have the same layouts, and other values."""
    rng, values = random.Random(seed), random.Random(1000 * seed + variant)
    batch, q_len, new, kv_heads = (rng.randint(1, 3) for _ in range(4))
    (dim, value_dim), (dtype, tables) = rng.choice([(2, 1), (7, 7), (64, 64), (200, 136)]), rng.choice(DTYPES)
    size, rows, pages = 9, batch, None
    if rng.random() < 0.5:
        size, rows = 3, 3 * batch + 1
        pages = int32(values.sample(range(rows), 3 * batch), device).view(batch, 3)

    def strided(*shape, dtype=dtype):
        order = rng.sample(range(len(shape)), len(shape))
        stored = torch.randn([shape[axis] for axis in order], device=device).to(dtype)
        return stored.permute([order.index(axis) for axis in range(len(shape))])

    def each_row(low, high):
        return int32([values.randint(low, high) for _ in range(batch)], device)

    def tokens(most):
        """Packed, some sequences are empty, and there may be tokens before the first and after the last."""
        if rng.random() < 0.6:
            return (batch, most), None
        counts = [values.randint(0, 1), *(values.randint(0, most) for _ in range(batch))]
        return (batch * most + 1,), int32(list(itertools.accumulate(counts)), device)

    (queries, q_offsets), (news, new_offsets), pairs = tokens(q_len), tokens(new), rng.randint(1, dim // 2)
    rotary = cache.Rotary(*(strided(12, pairs, dtype=tables) for _ in "cs"), rng.random() < 0.5, rng.random() < 0.5)
    return cache.Append(
        strided(*queries, kv_heads * rng.randint(1, 2), dim),
        *(strided(*news, kv_heads, width) for width in (dim, value_dim)),
        *(strided(rows, size, kv_heads, width) for width in (dim, value_dim)),
        each_row(-1, 8),
        None if pages is not None else each_row(0, 1),
        pages,
        rng.choice([None, rotary, rotary._replace(starts=each_row(0, 6))]),
        q_offsets,
        new_offsets,
    )


def check(step, run=append.run):
    cache.check(step)
    plain = step._replace(k_cache=step.k_cache.clone(), v_cache=step.v_cache.clone())
    found, right = run(step), cache.append_plainly(plain)
    same((*found, step.k_cache, step.v_cache), (*right, plain.k_cache, plain.v_cache))


def test_any_shape_and_strides(device):
    torch.manual_seed(0)
    for seed in range(200):
        check(drawn(seed, device))


def test_a_step_with_the_same_layouts_plays_a_tape(device, monkeypatch):
    for seed in range(20):
        first = drawn(seed, device)
        append.run(first._replace(left_padding=first.lengths) if first.pages is None else first)  # one tensor, twice
    monkeypatch.setattr(append, "_launch", None)
    for seed in range(20):
        check(drawn(seed, device, 1))


def test_more_sequences_than_tokens(device):
    new, caches = torch.randn(1, 1, 4, device=device), torch.zeros(2, 300, 2, 1, 4, device=device)
    offsets, lengths = int32([0] * 200 + [1] * 101, device), int32([1] * 300, device)
    check(cache.Append(new, new, new, *caches, lengths, None, None, None, offsets, offsets))


@pytest.mark.parametrize(
    ("length", "pages", "written"),
    [(3, None, [3]), (-1, None, [0]), (2**31 - 1, None, []), (3, [1, -1], [7]), (3, [2, 0], [0]), (7, [1, 0], [3])],
)
def test_bad_lengths_and_pages_write_nothing_outside_the_cache(device, length, pages, written):
    memory = torch.zeros(2, 4, 4, 1, 8, device=device)
    caches, new = memory[:, 1 : 2 if pages is None else 3], torch.ones(1, 2, 1, 8, device=device)
    pages, lengths = None if pages is None else int32([pages], device), int32([length], device)
    append.run(cache.Append(new, new, new, *caches, lengths, lengths if pages is None else None, pages, None))
    for slots in memory.flatten(1, 2).sum((2, 3)):
        assert (slots.nonzero().flatten() - 4).tolist() == written


@pytest.mark.parametrize(
    ("offsets", "written"), [([-(2**31), 1, 2**31 - 1], [4, 5]), ([0, 2**31 - 1, 2], [0, 1]), ([2, 1, 0], [])]
)
def test_bad_offsets_write_nothing_outside_the_cache(device, offsets, written):
    memory, new = torch.zeros(2, 4, 4, 1, 8, device=device), torch.ones(3, 1, 8, device=device)
    offsets, lengths = int32(offsets, device), int32([0, 0], device)
    append.run(cache.Append(new, new, new, *memory[:, 1:3], lengths, None, None, None, offsets, offsets))
    for slots in memory.flatten(1, 2).sum((2, 3)):
        assert (slots.nonzero().flatten() - 4).tolist() == written


def test_a_position_beyond_the_rotary_tables_is_nan(device):
    x, tables, caches = (torch.ones(shape, device=device) for shape in ((1, 2, 1, 4), (3, 2), (2, 1, 4, 1, 4)))
    rotary = cache.Rotary(tables, tables * 0, True, True)
    q, _ = append.run(cache.Append(x, x, x, *caches, int32([2], device), int32([0], device), None, rotary))
    assert q[0, 0].sum() == 4 and math.isnan(q[0, 1, 0, 0]) and caches[0, 0, 3].isnan().all()


@pytest.mark.gpu
@pytest.mark.plain_memory
@pytest.mark.skipif(bool(torch.version.hip), reason="the kernel is for NVIDIA's cards")
def test_a_graph_of_the_kernel_follows_the_lengths(monkeypatch):
    monkeypatch.setattr(_append, "append_plainly", None)
    for seed in range(8):
        step, graph = drawn(seed, "cuda"), torch.cuda.CUDAGraph()
        _append.append(step)
        with torch.cuda.graph(graph):
            found = _append.append(step)
        for length in (0, 4):
            step.lengths.fill_(length)
            check(step, lambda _, graph=graph, found=found: graph.replay() or found)


def test_without_a_compiler_torch_does_the_work(monkeypatch):
    tries = []

    def refuse(capability):
        tries.append(capability)
        raise Unavailable("NVRTC does not load", "install it")

    monkeypatch.setattr(nvrtc, "target", refuse)
    monkeypatch.setattr(_append, "_unavailable", set())
    monkeypatch.setattr(_append, "describe", lambda _: CARDS["t4"])
    monkeypatch.setattr(append, "_cache", append.Cache())
    monkeypatch.setattr(append.driver, "current_stream", lambda: 0)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: None)
    for seed in range(2):
        check(drawn(seed, "cpu"), _append.append)
    assert len(tries) == 1


@pytest.mark.parametrize(
    ("card", "dtype", "tables"),
    [("v100", F16, F16), ("t4", BF16, F32), ("a100", F32, torch.float64), ("h100", BF16, BF16), ("b200", F16, F32)],
)
def test_it_compiles_for_real_cards_with_no_spill(card, dtype, tables):
    try:
        build = append.build(CARDS[card], dtype, tables)
    except Unavailable as failure:
        pytest.skip(str(failure))
    if build.family.architecture.startswith("compute"):
        pytest.skip("this NVRTC makes no machine code for the card")
    report = compile_kernel(build)[1]
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", report)) == {"0"} and "warning" not in report, report
