"""Score functions, predicates and combined masks: what they mean, their gradients, and what is compiled for them."""

import functools
import os
import re
import subprocess
import sys

import pytest
import torch
from torch import func
from torch.nn import functional

import anyattn
from anyattn import masks
from anyattn._backends.cuda import expression
from anyattn._normalise import normalise
from anyattn._score.lowering import lower
from harness import compare, emulator, reference
from harness.cases import CASES
from harness.drawing import Score
from harness.expressions import random_inputs

OLD = torch.__version__ < "2.11"
needs_watching = pytest.mark.skipif(OLD, reason="an old torch hides indexing and vmap from a TorchFunctionMode")


def check(inputs, backend):
    found = compare.errors(functools.partial(anyattn.attention, backend=backend), inputs)
    assert not (failed := {name: error for name, error in found.items() if not error.passed}), failed


def with_score(function, *tensors, name="plain", **changes):
    inputs = (
        CASES[name].at(**{"dtype": torch.float64, "dim": 8, **changes}).draw(tensors[0].device if tensors else "cpu")
    )
    inputs.options["score"] = Score(function, [x.requires_grad_(x.is_floating_point()) for x in tensors])
    return inputs


def table(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def why_slow(inputs):
    return anyattn.explain(*inputs[:3], **inputs.options)._problem.untraced


@pytest.mark.parametrize("seed", range(40))
def test_random_expressions(seed):
    inputs = random_inputs(seed, longest=60, dim=8, dtype=torch.float64 if seed % 2 else torch.float16)
    assert why_slow(inputs) is None
    check(inputs, "blocked")


@pytest.mark.skipif(not emulator.RUNS, reason="needs g++ on Linux")
@pytest.mark.parametrize(("seed", "dim"), [(0, 64), (1, 128), (2, 192)])
def test_random_expressions_on_emulated_hopper(seed, dim):
    with emulator.emulated():
        check(random_inputs(seed, dim=dim), "hopper")


def test_random_expressions_in_tritons_interpreter():
    """Triton reads its switch when it is imported, so these get a process of their own."""
    pytest.importorskip("triton")
    if os.environ.get("TRITON_INTERPRET") == "1":
        for seed, dtype in enumerate((torch.float16, torch.float32, torch.float16)):
            check(random_inputs(seed, longest=70, dim=16, dtype=dtype), "triton")
        return
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "tritons_interpreter"]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "seed"),
    [
        *((backend, seed) for backend in ("blocked", "mma", "triton") for seed in range(4)),
        *(pytest.param("hopper", seed, marks=pytest.mark.hopper) for seed in range(8)),
    ],
)
def test_random_expressions_on_a_gpu(backend, seed):
    dtype = (torch.bfloat16, torch.float16, torch.float32)[seed % (2 if backend == "hopper" else 3)]
    check(random_inputs(seed, "cuda", 700, dim=(64, 128, 128, 256, 64, 512, 96, 192)[seed], dtype=dtype), backend)


@pytest.mark.parametrize(
    "function",
    [
        lambda t, s, b, h, i, j: s.clamp(-0.5, 0.5) + t[h].clamp(min=0) * s.relu() - torch.clip(s, max=t[0]),
        lambda t, s, b, h, i, j: torch.maximum(s, t[h]) + s.minimum(s * t[-1]) + torch.max(s, s),
        lambda t, s, b, h, i, j: functional.softplus(s) * t[j % 2].exp2() + s.abs().log1p() + s.expm1().tanh(),
        lambda t, s, b, h, i, j: (1 + s.square()).rsqrt() + (2 + s.sin()).log2() * (3 + t[i % 2]).log10(),
        lambda t, s, b, h, i, j: (2 + s.cos()) ** t[h] + (s**3).tanh() + (4 + s.sigmoid()).reciprocal() * s.sign(),
        lambda t, s, b, h, i, j: s + t[((i - j) / 2).round().long() % 2] + (i / 4).ceil() - ((j - 9) / 4).trunc(),
        lambda t, s, b, h, i, j: s * t[0] + torch.fmod(i - j, 3) + torch.div(j - i, 5, rounding_mode="trunc") % 2,
        lambda t, s, b, h, i, j: s * t[1] + ((i << 2 | j >> 1) & 3) * (i > j) + (i / 4) % 1.5 + (j / 2) // 3 / 8,
        lambda t, s, b, h, i, j: s.where(i >= j, torch.full_like(s, -2.0)) + t[h].masked_fill(h == 1, 0) * s,
        lambda t, s, b, h, i, j: t[(i + j) % 2] * 2,
        lambda t, s, b, h, i, j: s * t[0].new_ones(()) * t.sum().exp() + torch.ones_like(s) * (j == 3).to(s.dtype),
    ],
)
def test_operations_mean_what_they_mean_in_torch(function):
    inputs = with_score(function, table(2))
    assert why_slow(inputs) is None
    check(inputs, None)


UNTRACED = {
    "row of a tensor": lambda t, s, b, h, i, j: s + (2 * t[h, j % 5]).sum(-1),
    "uses all": lambda t, s, b, h, i, j: s * t[h, 1, j % 3] if (i >= 0).all() else -s,
    "uses atan": lambda t, s, b, h, i, j: s.atan() * t[0, 0, 0] + t[h, j % 5, 1],
    "vmap": lambda t, s, b, h, i, j: torch.vmap(torch.atan)(s) * t[h, j % 5, 1],
    "uses mul_": lambda t, s, b, h, i, j: s.mul_(2) + t[h, j % 5, 1],
}


@pytest.mark.parametrize("reason", UNTRACED)
def test_a_function_that_is_not_traced_runs_and_the_plan_says_why(reason):
    inputs = with_score(UNTRACED[reason], table(2, 5, 3), name="bias_over_batch", causal=True, softcap=3.0)
    assert reason in str(anyattn.explain(*inputs[:3], **inputs.options, device="h100"))
    try:
        check(inputs, None)
    except RuntimeError as error:
        if not OLD or not re.search("gradient would be lost|saved tensor hooks", str(error)):
            raise


def test_float64_tensors_keep_their_precision():
    times, x = 1.7e9 + torch.arange(9, dtype=torch.float64), torch.randn(1, 9, 1, 4)
    found = anyattn.attention(x, x, x, mask=masks.predicate(lambda b, h, i, j: (times[i] - times[j]).abs() < 2.5))
    torch.testing.assert_close(found, anyattn.attention(x, x, x, window=(2, 2)))


@pytest.mark.parametrize(
    "function",
    [
        lambda t, s, b, h, i, j: s * t if i.max() > 3 else s,
        pytest.param(lambda t, s, *_: torch.vmap(torch.mul)(s, t), marks=needs_watching),
    ],
)
def test_a_gradient_that_would_be_lost_raises(function):
    late, x = torch.ones(1, requires_grad=True), torch.randn(1, 9, 1, 4, requires_grad=True)
    with pytest.raises(RuntimeError, match="gradient would be lost"):
        anyattn.attention(x, x, x, score=functools.partial(function, late)).sum().backward()


@pytest.mark.parametrize("traced", [True, pytest.param(False, marks=needs_watching)])
def test_every_derivative_reaches_the_tensors_that_a_function_reads(traced):
    x, tables = table(1, 9, 2, 4), table(3, 2, 5)

    def loss(attention, t):
        def score(s, b, h, i, j):
            return (s if traced else s.clone().mul_(1)) * t[h, 0].sigmoid() + t[h, (i - j) % 5] ** 2

        return attention(x, x, x, causal=True, score=score).square().sum()

    def derivatives(attention, each):
        f, t = functools.partial(loss, attention), tables[0]
        return each(func.grad(f))(tables), func.jvp(f, (t,), (tables[1],)), func.jvp(func.grad(f), (t,), (t,))

    right = derivatives(reference.attention, lambda f: lambda given: torch.stack(list(map(f, given))))
    torch.testing.assert_close(derivatives(anyattn.attention, func.vmap), right)


def test_a_tensor_that_is_refilled_after_the_call_keeps_its_gradient(target):
    x, slopes, width = target.normal(1, 30, 2), torch.tensor([0.1, 0.2], device=target.device), [5]

    def gradient(after):
        score = lambda s, b, h, i, j: s - slopes[h] * abs(i - j).clamp(max=width[0])  # noqa: E731
        out = target.attention(x, x, x, score=score, deterministic=True)
        after()
        return torch.autograd.grad(out, x, x)[0]

    assert torch.equal(gradient(lambda: None), gradient(lambda: (slopes.data.zero_(), width.insert(0, 1))))


def test_a_read_outside_a_tensor_gets_its_last_element(target):
    x, values = target.normal(1, 70, 1), torch.randn(5, device=target.device, requires_grad=True)
    index = torch.arange(70, device=target.device) * 3_000_000 - 6_000_004
    inside = torch.where((index >= -5) & (index < 5), index, 4)
    scores = (lambda s, b, h, i, j: s + values[j * 3_000_000 - 6_000_004]), lambda s, b, h, i, j: s + values[inside[j]]
    outs = [target.attention(x, x, x, score=score, deterministic=True) for score in scores]
    torch.testing.assert_close(*[(out, torch.autograd.grad(out, values, x)) for out in outs])


def test_a_hidden_score_may_be_undefined(target):
    x = target.normal(1, 70, 2)
    unguarded = lambda s, b, h, i, j: s * (i - j + 1).sqrt() / 8 + 3 // (i - j + 1)  # noqa: E731
    guarded = lambda s, b, h, i, j: unguarded(s, b, h, i, torch.minimum(i, j))  # noqa: E731
    outs = [target.attention(x, x, x, causal=True, score=each, deterministic=True) for each in (unguarded, guarded)]
    torch.testing.assert_close(*[(out, torch.autograd.grad(out, x, x)) for out in outs])


def test_deterministic_gradients_of_a_table_repeat_to_the_bit(kernels):
    inputs = CASES["score_table"].at(q_lens=(900, 900), dim=kernels.dim, deterministic=True).draw("cuda")
    first, *others = (compare.run(kernels.attention, inputs) for _ in range(4))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def lowered(length=40, heads=2, batch=2, **options):
    q = torch.zeros(batch, length, heads, 8, dtype=torch.bfloat16)
    call = normalise(q, q, q, **options)
    return lower(call, call.terms, True, ["captured"])


def test_numbers_and_sizes_are_no_part_of_a_kernel():
    def code(width, gain, length, heads, batch):
        learned = torch.zeros(heads, 2 * width + 1, requires_grad=True)
        near = masks.predicate(lambda b, h, i, j: abs(i // width - j // width) <= width - 3)
        mask = near | masks.prefix(width) | torch.ones(batch, 1, 1, length, dtype=torch.bool)

        def score(s, b, h, i, j):
            return s * gain + learned[h, (i - j).clamp(-width, width) + width]

        return lowered(length, heads, batch, mask=mask, score=score, scale=gain / 8, softcap=gain).code

    assert len({code(*each) for each in ((2, 0.5, 40, 2, 2), (1, 1.0, 9, 1, 1), (128, 30.0, 5000, 7, 3))}) == 1


def test_a_soft_cap_as_a_function_is_the_keyword():
    built_in, written = lowered(softcap=30.0), lowered(score=lambda s, *_: 30 * torch.tanh(s / 30))
    assert built_in.code == written.code and built_in.code.gentle and built_in.unit == written.unit == 30


def test_no_name_of_a_users_reaches_the_source():
    class Telltale(int):
        __repr__ = __str__ = __format__ = lambda *_: "telltale"

    def telltale(s, b, h, i, j, telltale=torch.zeros(4)):  # noqa: B008
        return s * Telltale(3) + telltale[j % Telltale(4)]

    assert "telltale" not in expression.header(lowered(score=telltale).code).lower()


@pytest.mark.parametrize(
    ("score", "error", "words"),
    [
        (3, TypeError, "score is a int; it must be a function"),
        (lambda s, b, h, i, j: i - j, TypeError, "score returned torch.int64"),
        (lambda s, b, h, i, j: None, TypeError, "score returned NoneType"),
        (lambda s: s, TypeError, "takes 1 positional argument"),
        (lambda s, b, h, i, j: s + i * (1 << 70), ValueError, "does not fit 64 bits"),
        (lambda s, b, h, i, j: s + torch.zeros(9, device="meta")[j], ValueError, "must be on q's device"),
        (lambda s, b, h, i, j: s.new_zeros(3), ValueError, "must broadcast"),
    ],
)
def test_a_bad_function_is_named(score, error, words):
    x = torch.zeros(1, 9, 1, 4)
    with pytest.raises(error, match=words):
        anyattn.attention(x, x, x, score=score)


def test_combined_masks_count_inside_documents_that_are_given_by_positions():
    x, lengths = torch.randn(12, 1, 4), [5, 7]
    positions, keep = torch.cat([torch.arange(n) for n in lengths]), (torch.arange(12) != 8)[None]
    mask = ~masks.band(1, 1) | masks.prefix(1) & masks.chunks(2)
    found = anyattn.attention(x, x, x, mask=mask, seqs=anyattn.Sequences.from_positions(positions, keep=keep))
    right = anyattn.attention(x, x, x, mask=mask & keep, seqs=anyattn.Sequences.from_lengths(lengths))
    torch.testing.assert_close(found, right)
