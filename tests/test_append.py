"""The kernel that appends to a cache against the same in PyTorch operations: on a GPU, and in Triton's interpreter."""

import math
import os
import random
import subprocess
import sys

import pytest
import torch

from anyattn._features import cache

pytest.importorskip("triton")
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETING else "cuda"
runs_the_kernel = (lambda test: test) if INTERPRETING else pytest.mark.gpu


def fused(step):
    from anyattn._backends.triton.kernels.append import run

    return run(step)


def int32(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def drawn(rng):
    batch, q_len, new, kv_heads = (rng.randint(1, 3) for _ in range(4))
    dim, value_dim = rng.choice([(2, 1), (7, 7), (64, 64), (200, 136)])
    dtype = rng.choice([torch.float32, torch.float16 if INTERPRETING else torch.bfloat16])
    size, rows, pages = 9, batch, None
    if rng.random() < 0.5:
        size, rows = 3, 3 * batch + 1
        pages = int32(rng.sample(range(rows), 3 * batch)).view(batch, 3)

    def strided(*shape):
        order = rng.sample(range(4), 4)
        stored = torch.randn([shape[axis] for axis in order], device=DEVICE).to(dtype)
        return stored.permute([order.index(axis) for axis in range(4)])

    angles = torch.randn(9, rng.randint(1, dim // 2), device=DEVICE)
    rotary = cache.Rotary(angles.cos().to(dtype), angles.sin().to(dtype), rng.random() < 0.5, rng.random() < 0.5)
    moved = rotary._replace(starts=int32([rng.randint(0, 6) for _ in range(batch)]))
    return cache.Append(
        strided(batch, q_len, kv_heads * rng.randint(1, 2), dim),
        *(strided(batch, new, kv_heads, width) for width in (dim, value_dim)),
        *(strided(rows, size, kv_heads, width) for width in (dim, value_dim)),
        int32([rng.randint(-1, 6) for _ in range(batch)]),
        None if pages is not None else int32([rng.randint(0, 1) for _ in range(batch)]),
        pages,
        rng.choice([None, rotary, moved]),
    )


@runs_the_kernel
def test_any_shape_and_strides():
    for seed in range(16 if INTERPRETING else 200):
        torch.manual_seed(seed)
        step = drawn(random.Random(seed))
        cache.check(step)
        plain = step._replace(k_cache=step.k_cache.clone(), v_cache=step.v_cache.clone())
        found, right = fused(step), cache.append_plainly(plain)
        torch.testing.assert_close((*found, step.k_cache), (*right, plain.k_cache))
        assert torch.equal(step.v_cache, plain.v_cache)


@runs_the_kernel
@pytest.mark.parametrize(
    ("length", "pages", "written"),
    [(3, None, [3]), (-1, None, [0]), (2**31 - 1, None, []), (3, [1, -1], [7]), (3, [2, 0], [0]), (7, [1, 0], [3])],
)
def test_bad_lengths_and_pages_write_nothing_outside_the_cache(length, pages, written):
    memory = torch.zeros(2, 4, 4, 1, 8, device=DEVICE)
    caches, new = memory[:, 1 : 2 if pages is None else 3], torch.ones(1, 2, 1, 8, device=DEVICE)
    pages, lengths = None if pages is None else int32([pages]), int32([length])
    fused(cache.Append(new, new, new, *caches, lengths, lengths if pages is None else None, pages, None))
    for slots in memory.flatten(1, 2).sum((2, 3)):
        assert (slots.nonzero().flatten() - 4).tolist() == written


@runs_the_kernel
def test_a_position_beyond_the_rotary_tables_is_nan():
    x, tables, caches = (torch.ones(shape, device=DEVICE) for shape in ((1, 2, 1, 4), (3, 2), (2, 1, 4, 1, 4)))
    rotary = cache.Rotary(tables, tables * 0, True, True)
    q, _ = fused(cache.Append(x, x, x, *caches, int32([2]), int32([0]), None, rotary))
    assert q[0, 0].sum() == 4 and math.isnan(q[0, 1, 0, 0]) and caches[0, 0, 3].isnan().all()


if not INTERPRETING:

    def test_in_the_interpreter():
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
        done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
        assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
