"""The forward kernels over long and paged caches, against float64, and which calls get them."""

import functools

import pytest
import torch

import anyattn
from anyattn import Sequences, masks
from anyattn._backends import faults
from harness.cards import with_forward_on
from harness.cases import CROWD, SERVED, random_case
from harness.compare import check, errors, run
from harness.drawing import Inputs

WIDTHS = [(64, 64, "bfloat16"), (128, 128, "float16"), (256, 256, "bfloat16"), (576, 512, "bfloat16")]


def check_served(case):
    q, k, v, options, *_ = case.draw("cuda")
    with with_forward_on("hopper", backward="mma"):
        assert "for a cache" in str(anyattn.explain(q, k, v, **options))
        check(case, None, "cuda")


@pytest.mark.hopper
@pytest.mark.parametrize("name", SERVED)
@pytest.mark.parametrize(("dim", "value_dim", "dtype"), WIDTHS)
def test_served_cases(name, dim, value_dim, dtype):
    check_served(SERVED[name].at(dim=dim, value_dim=value_dim, dtype=getattr(torch, dtype)))


@pytest.mark.hopper
@pytest.mark.parametrize("page_size", [1, 7, 8, 16, 48, 128, 1024])
@pytest.mark.parametrize("name", ["mixed", "window", "ragged"])
@pytest.mark.parametrize("dim", [64, 256])
def test_page_sizes(name, dim, page_size):
    check_served(SERVED[name].at(dim=dim, page_size=page_size))


@pytest.mark.hopper
@pytest.mark.parametrize("page_size", [8, 16, 48, 96])
@pytest.mark.parametrize(("name", "dim"), [("mixed", 512), ("window", 512), ("ragged", 576)])
def test_small_pages_of_wide_heads(name, dim, page_size):
    check_served(SERVED[name].at(dim=dim, value_dim=512, page_size=page_size))


@pytest.mark.hopper
@pytest.mark.parametrize("name", SERVED)
@pytest.mark.parametrize("values", [{"latent": True}, {"strides": "like_keys"}], ids=["in_k", "apart"])
@pytest.mark.parametrize(("dim", "value_dim", "page_size"), [(576, 512, 64), (576, 512, 1), (288, 256, 24)])
def test_latent_caches(name, values, dim, value_dim, page_size):
    check_served(SERVED[name].at(dim=dim, value_dim=value_dim, page_size=page_size, **values))


@pytest.mark.hopper
@pytest.mark.parametrize(
    "shape", [{"kv_heads": 2}, {"dim": 512}, {"dim": 576, "value_dim": 512, "latent": True}], ids=str
)
def test_tasks_sorted_by_size(shape):
    check_served(CROWD.at(**shape))


@pytest.mark.hopper
@pytest.mark.parametrize("dim", [64, 576])
def test_pages_with_a_late_first_key(dim):
    q, k, v, options, *upstream = SERVED["many_heads"].at(dim=dim, value_dim=min(dim, 512), latent=True).draw("cuda")
    seqs, starts = options["seqs"], torch.tensor([133, 5], dtype=torch.int32, device="cuda")
    k[seqs._pages[1, 0], :5] = torch.nan
    late = Sequences.from_padding(kv_starts=starts, kv_used=seqs._kv.used - starts, pages=seqs._pages)
    with with_forward_on("hopper", backward="mma"):
        found = errors(anyattn.attention, Inputs(q, k, v, {**options, "seqs": late}, *upstream))
    assert all(error.passed for error in found.values()), found


@pytest.mark.hopper
@pytest.mark.parametrize("name", ["ragged", "chunk"])
def test_options(name):
    check_served(SERVED[name].at(softcap=4.0, alibi="bh", dropout=0.2, bias="1h1k", bias_grad=False, strides="wider"))


@pytest.mark.hopper
@pytest.mark.parametrize("kind", range(4))
def test_random_cases(kind):
    for seed in range(25 * kind, 25 * kind + 25):
        case = random_case(seed, alike=25, dims=(16, 72, 128, 192), dtypes=(torch.float16, torch.bfloat16))
        pages = {"storage": "packed_paged", "page_size": (1, 8, 16, 24, 64, 256)[seed % 6]}
        check_served(case.at(**pages, masks=(), bool_mask=None))


@pytest.mark.hopper
@pytest.mark.parametrize(
    "shape",
    [*({"dim": dim} for dim in (64, 256, 512)), {"page_size": 1}, {"dim": 576, "value_dim": 512, "latent": True}],
    ids=str,
)
@pytest.mark.parametrize("name", ["window", "empty_shares"])
def test_repeats_give_the_same_bits(name, shape):
    q, k, v, options, *_ = SERVED[name].at(**shape).draw("cuda")
    first, *later = [anyattn.attention(q, k, v, backend="hopper", **options) for _ in range(30)]
    assert all(torch.equal(first, each) for each in later)


@pytest.mark.hopper
def test_queries_whose_heads_are_one_tensor():
    inputs = SERVED["chunk"].draw("cuda")

    def attention(q, k, v, copy, **options):
        return anyattn.attention(copy(q[:, :, :1].expand_as(q)), k, v, **options)

    view, copy = (run(functools.partial(attention, copy=f), inputs) for f in (lambda q: q, torch.Tensor.contiguous))
    torch.testing.assert_close(view["out"], copy["out"], rtol=0.02, atol=2e-3)


@pytest.mark.hopper
@pytest.mark.parametrize("dim", [64, 512])
@pytest.mark.parametrize(("page", "used"), [(1 << 28, 4000), (-5, 4000), (3, 1 << 28), (3, -1)])
def test_bad_pages_and_lengths_are_reported(page, used, dim):
    q, k = (torch.randn(*shape, dim, device="cuda").bfloat16() for shape in ((2, 20, 4), (4, 64, 1)))
    pages, lengths = torch.zeros(2, 64, dtype=torch.int32, device="cuda"), torch.tensor([100, used], device="cuda")
    pages[1, 9] = page
    seqs = Sequences.from_padding(kv_used=lengths.int(), pages=pages)
    out = anyattn.attention(q, k, k, seqs=seqs, backend="hopper")
    assert out.isfinite().all()
    with pytest.raises(ValueError, match=r"seqs of an earlier call was invalid.*sequence 1"):
        faults.raise_any()


@pytest.mark.hopper
@pytest.mark.plain_memory
def test_a_graph_follows_the_lengths_of_a_mixed_batch():
    torch.manual_seed(0)
    q, k, v = (torch.randn(*shape, 64, device="cuda").bfloat16() for shape in ((100, 4), (600, 16, 1), (600, 16, 1)))
    offsets, used = (torch.tensor(x, device="cuda", dtype=torch.int32) for x in ([0, 98, 99, 100], [98, 3000, 1]))
    seqs = Sequences.from_offsets(offsets, kv_used=used, pages=torch.randperm(600, device="cuda").int().view(3, -1))
    attention, graph = functools.partial(anyattn.attention, seqs=seqs, causal=True), torch.cuda.CUDAGraph()
    assert anyattn.explain(q, k, v, seqs=seqs, causal=True).forward == "hopper"
    attention(q, k, v)
    with torch.cuda.graph(graph):
        out = attention(q, k, v)
    for starts, lengths in (([0, 1, 2, 3], [3200, 17, 900]), ([0, 0, 40, 100], [5, 2000, 60])):
        offsets.copy_(torch.tensor(starts)), used.copy_(torch.tensor(lengths))
        graph.replay()
        wanted = attention(q.double(), k.double(), v.double())
        torch.testing.assert_close(out.double(), wanted, rtol=0.01, atol=0.01)


@pytest.mark.parametrize(
    ("queries", "page_size", "dim", "options", "backend"),
    [
        (100, 16, 128, {}, "hopper"),
        (16, 16, 128, {}, "hopper"),
        (1, 16, 128, {}, "mma"),
        (16, 16, 128, {"deterministic": True}, "mma"),
        (100, 64, 512, {}, "hopper"),
        (100, 16, 512, {}, "hopper"),
        (100, 7, 128, {}, "hopper"),
        (100, 7, 512, {}, "a multiple of 8"),
        (100, 16, 128, {"mask": masks.chunks(64)}, "under no mask"),
    ],
)
def test_plans(queries, page_size, dim, options, backend):
    pytest.importorskip("nvidia")
    q, k = (torch.empty(*shape, dim, dtype=torch.bfloat16) for shape in ((1, queries, 4), (20, page_size, 1)))
    seqs = Sequences.from_padding(kv_used=[120], pages=torch.arange(20)[None])
    plan = anyattn.explain(q, k, k, seqs=seqs, device="h100", **options)
    assert plan.forward == backend or (plan.forward != "hopper" and backend in str(plan) and " " in backend)
    assert plan.backward != "hopper"
