"""The CUDA kernels compile without a GPU, with no spill and with their products left asynchronous."""

import itertools
import math
import re
from unittest import mock

import pytest
import torch

from anyattn._backends.cuda import nvrtc
from anyattn._backends.cuda.compiler import compile_kernel
from anyattn._backends.errors import Unavailable
from anyattn._backends.hopper import builds, config
from anyattn._device import CARDS
from anyattn._normalise import normalise
from anyattn._problem import Feature, Problem, problem_of
from anyattn._score.lowering import lower
from harness.cases import CASES, SERVED
from harness.drawing import SCORES

VARIANTS = {
    "bfloat16": {},
    "float16": {"dtype": torch.float16},
    "float16 softcap": {"dtype": torch.float16, "softcap": 9.0},
}


@pytest.fixture(autouse=True)
def needs_nvrtc():
    try:
        nvrtc.version()
    except Unavailable as reason:
        pytest.skip(str(reason))


def assert_clean(case, kernel, spills=0):
    """For the kernel of a training step whose name starts so."""
    q, k, v, options, *_ = case.draw()
    call = normalise(q, k, v, **options)
    chosen, lowered = config.forward(problem_of(call, CARDS["h100"], False)), lower(call, call.terms)
    step = builds.of_step(call, chosen, lowered) if chosen.backward else [builds.main(chosen, lowered.code)]
    assert_compiles(next(build for build in step if build.name.startswith(kernel)), spills)


def assert_compiles(build, spills=0):
    """With at most that many bytes spilled."""
    code, report = compile_kernel(build)
    assert code.startswith(b"\x7fELF")
    assert max(map(int, re.findall(r"(\d+) bytes spill", report))) <= spills, report
    assert not re.search(r"Performance Loss|warning", report), report


def plain(dim, value_dim, variant):
    return CASES["plain"].at(dim=dim, value_dim=value_dim, **VARIANTS[variant])


def in_turns(*pairs):
    """Pairs of head dim and value dim, which take turns at two variants."""
    return [(*pair, variant) for pair, variant in zip(pairs, itertools.cycle(["bfloat16", "float16 softcap"]))]


@pytest.mark.parametrize(
    ("dim", "value_dim", "variant"),
    in_turns((64, 64), (8, 8), (128, 128), (128, 128), (96, 96), (192, 128), (512, 512), (256, 256), (576, 512)),
)
def test_forward(dim, value_dim, variant):
    assert_clean(plain(dim, value_dim, variant), "forward")


@pytest.mark.parametrize(("dim", "value_dim"), [(128, 128), (576, 512)])
def test_forward_over_pages(dim, value_dim):
    assert_clean(SERVED["mixed"].at(dim=dim, value_dim=value_dim), "forward")


@pytest.mark.parametrize(("dim", "value_dim", "kernel"), [(128, 128, "forward"), (576, 512, "forward_latent")])
def test_forward_over_pages_of_one_key(dim, value_dim, kernel):
    assert_clean(SERVED["mixed"].at(dim=dim, value_dim=value_dim, latent=True, page_size=1), kernel)


@pytest.mark.parametrize(
    ("dim", "value_dim", "variant"), in_turns((64, 64), (72, 40), (128, 128), (128, 128), (512, 512), (256, 256))
)
def test_backward(dim, value_dim, variant):
    assert_clean(plain(dim, value_dim, variant), "backward")


@pytest.mark.parametrize("variant", ["bfloat16", "float16"])
def test_backward_with_three_panels(variant):
    assert_clean(plain(192, 128, variant), "backward_wide", spills=16)  # in the warp that schedules


@pytest.mark.parametrize(
    ("dim", "value_dim", "variant"), [(256, 256, "float16"), (256, 64, "bfloat16"), (192, 128, "float16 softcap")]
)
def test_slab_scores_where_registers_are_shortest(dim, value_dim, variant):
    assert_clean(plain(dim, value_dim, variant), "backward")


def main_build(choose, dim, value_dim, **more):
    q = torch.empty(1, 1, 1, 8)
    chosen = choose(Problem(CARDS["h100"], torch.bfloat16, dim, value_dim, **more))
    return chosen, builds.main(chosen, lower(normalise(q, q, q), ()).code)


@pytest.mark.parametrize(
    ("dim", "shape"),
    [
        *((64, {"brief": True}), (128, {"narrow": True})),
        *((dim, {"few_keys": keys}) for dim, keys in ((64, 80), (64, 128), (128, 96), (128, 128))),
    ],
)
def test_forward_with_few_blocks_of_keys(dim, shape):
    assert_compiles(main_build(config.forward, dim, dim, **shape)[1])


@pytest.mark.parametrize("dim", [64, 72, 128])
def test_backward_with_one_tile_of_keys(dim):
    assert_compiles(main_build(config.backward, dim, dim, one_key_tile=True)[1])


@pytest.mark.parametrize("choose", [config.forward, config.backward])
@pytest.mark.parametrize(("dim", "value_dim"), [(576, 512), (128, 128)])
def test_selected_keys(choose, dim, value_dim):
    _, build = main_build(choose, dim, value_dim, features=frozenset({Feature.SELECTED}), latent=dim > value_dim)
    assert build.name.startswith("selected")
    assert_compiles(build, spills=32 * (choose is config.backward))  # a few addresses of the gathering warpgroup


@pytest.mark.parametrize("dim", [64, 128])
def test_eight_bits(dim):
    chosen, build = main_build(config.forward, dim, dim, quantize=True, large=True)
    assert build.name == "forward_eight"
    assert_compiles(build)
    assert_compiles(builds.rounding(chosen))


@pytest.mark.parametrize("dim", [128, 256])
def test_float8_cache(dim):
    _, build = main_build(config.forward, dim, dim, features=frozenset({Feature.PAGED}), kv_dtype=torch.float8_e4m3fn)
    assert_compiles(build)


@pytest.mark.parametrize(("name", "dim"), [("prepare", 512), ("finish", 128), ("survey", 64)])
def test_small_kernels(name, dim):
    assert_clean(CASES["neither"].at(dim=dim, dtype=torch.float16), name)


@pytest.mark.parametrize(("name", "dim"), [("score_table", 128), ("dropout", 64), ("predicate", 128)])
@pytest.mark.parametrize("kernel", ["forward", "backward"])
def test_options(name, dim, kernel):
    assert_clean(CASES[name].at(dim=dim), kernel)


def test_no_operation_calls_a_subroutine():
    def score(s, b, h, i, j):
        exact = ((i / (h + 3)).sqrt().log() + (i / 7).exp().tanh() + 2.0 ** (b / 3)).floor()
        return s.sin() * exact + (i * 3_000_000_019 // (h + 1) % 5 + i // (b + 1)) * s.erf()

    with mock.patch.dict(SCORES, slow=(score, [])):
        assert_clean(CASES["plain"].at(score="slow"), "forward", spills=math.inf)
