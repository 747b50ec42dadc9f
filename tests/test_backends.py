"""Every backend against the float64 reference, on the named cases."""

import functools
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

import anyattn
from anyattn._backends import hopper
from anyattn._backends.blocked import pieces, places
from anyattn._problem import Stage
from harness.cases import CASES, HEAD_DIMS, Case
from harness.compare import check, run

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32, "float64": torch.float64}
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
named = pytest.mark.parametrize("name", CASES)
head_dims = pytest.mark.parametrize(("dim", "value_dim"), HEAD_DIMS)

# Where terms cancel against delta, and the rounding that is left has no others to average out with.
CANCELLING = {
    "one_key": Case("one_key", (2000, 256), (1, 256), "packed", heads=4, kv_heads=1, dim=96, dtype=torch.float32),
    "one_feature": Case(
        "one_feature", (1,) * 4, (98, 64, 135, 187), "gaps", heads=4, dim=1, dtype=torch.float16, seed=1597
    ),
}
cancelling = pytest.mark.parametrize("name", CANCELLING)


def with_dims(dim, value_dim, dtype):
    return CASES["strides_wider"].at(dim=dim, value_dim=value_dim, dtype=DTYPES[dtype])


def check_hopper(case):
    q, k, v, options, *_ = case.draw("cuda")
    plan = anyattn.explain(q, k, v, **options)
    if reasons := hopper.refusals(plan._problem, Stage.BACKWARD):
        pytest.skip(reasons[0].reason)
    check(case, "hopper", "cuda")
    if plan.forward != plan.backward:  # the plan pairs two backends
        check(case, None, "cuda")


@named
@pytest.mark.parametrize("dtype", DTYPES)
def test_blocked(name, dtype):
    check(CASES[name].at(dtype=DTYPES[dtype]), "blocked")


@head_dims
def test_blocked_head_dims(dim, value_dim):
    check(with_dims(dim, value_dim, "bfloat16"), "blocked")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("worth_a_copy", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"kv_heads": 1, "window": (40, 7), "sinks": True},
        {"storage": "packed", "q_lens": (700, 30, 450), "bool_mask": "b11k", "alibi": "h"},
        {"storage": "padded", "kv_lens": (900, 520), "masks": ("chunks", "predicate"), "bias": "b11k"},
        {"storage": "paged", "softcap": 5.0, "dropout": 0.2},
    ],
)
def test_blocked_along_a_narrow_window(changes, worth_a_copy, device, monkeypatch):
    """The pieces of a sequence are views that overlap, or else are gathered with those of others."""
    case = Case("", (700, 700), heads=2, kv_heads=2, window=(20, 0), dim=16, dtype=torch.float32).at(**changes)
    costs = pieces._Costs(batch=1 << (30 if worth_a_copy else 14), copy=1, least_rows=32, most_elements=1 << 18)
    monkeypatch.setattr(pieces, "_CPU" if device == "cpu" else "_GPU", costs)
    with mock.patch.object(places.Windows, "add", autospec=True, side_effect=places.Windows.add) as overlapping:
        check(case, "blocked", device)
    assert overlapping.called or worth_a_copy or case.storage == "paged"


@pytest.mark.gpu
@named
@pytest.mark.parametrize("dtype", DTYPES)
def test_blocked_on_gpu(name, dtype):
    check(CASES[name].at(dtype=DTYPES[dtype]), "blocked", "cuda")


@pytest.mark.gpu
@head_dims
def test_blocked_head_dims_on_gpu(dim, value_dim):
    check(with_dims(dim, value_dim, "float16"), "blocked", "cuda")


@pytest.mark.gpu
@named
@pytest.mark.parametrize(("dtype", "dim"), [("bfloat16", 64), ("float16", 512), ("float32", 128)])
def test_triton_on_gpu(name, dtype, dim):
    check(CASES[name].at(dtype=DTYPES[dtype], dim=dim), "triton", "cuda")


@pytest.mark.gpu
@head_dims
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_triton_head_dims_on_gpu(dim, value_dim, dtype):
    check(with_dims(dim, value_dim, dtype), "triton", "cuda")


@cancelling
def test_cancelling_terms(name):
    check(CANCELLING[name])


@pytest.mark.gpu
@cancelling
@pytest.mark.parametrize("backend", ["blocked", "triton", None])
def test_cancelling_terms_on_gpu(name, backend):
    check(CANCELLING[name], backend, "cuda")


@pytest.mark.gpu
def test_cancelling_terms_on_mma():
    check(CANCELLING["one_key"], "mma", "cuda")


@pytest.mark.hopper
@named
@pytest.mark.parametrize(("dtype", "dim"), [("bfloat16", 64), ("float16", 128), ("float16", 256), ("bfloat16", 512)])
def test_hopper(name, dtype, dim):
    check_hopper(CASES[name].at(dtype=DTYPES[dtype], dim=dim))


@pytest.mark.hopper
@head_dims
def test_hopper_head_dims(dim, value_dim):
    check_hopper(with_dims(dim, value_dim, "bfloat16"))


@pytest.mark.hopper
@pytest.mark.parametrize("width", [2, 8, 64])
@pytest.mark.parametrize("mask", ["spans", "chunks"])
def test_hopper_whatever_width_it_expects_of_a_mask(mask, width, monkeypatch):
    monkeypatch.setattr(hopper.slabs, "_likely_width", lambda term: width)
    check(Case("", (2100, 2100), masks=(mask,), heads=4, dim=256, dtype=torch.float16), "hopper", "cuda")


if INTERPRETING:

    @named
    def test_triton_interpreted(name):
        check(CASES[name].at(dtype=torch.float16, dim=32), "triton")

    def test_triton_interpreted_where_terms_cancel():
        check(CANCELLING["one_feature"], "triton")
        inputs = Case("one_key", (40,), (1,), dim=32, dtype=torch.float32).draw("cpu")
        found = run(functools.partial(anyattn.attention, backend="triton"), inputs)
        assert found["dv"].all() and not found["dq"].any() and not found["dk"].any()

else:

    def test_triton_interpreted():
        """Triton reads its switch when it is imported, so these cases get a process of their own."""
        pytest.importorskip("triton")
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "triton_interpreted"]
        done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-6000:]
