"""The public calls' errors, limits and plans, and the meaning of masks and `merge`."""

import pickle
import re
import sys
import warnings

import pytest
import torch

import anyattn
from anyattn import Sequences, masks
from anyattn._backends import triton
from anyattn._backends.cuda import nvrtc
from anyattn._backends.errors import Unavailable
from anyattn._call import MAX_TOKENS
from anyattn._plan import select

X = torch.zeros(2, 5, 4, 8)
PACKED = dict.fromkeys("qkv", X[0])
INVALID = {
    "q is a list": {"q": [1.0]},
    "k has dtype torch.int64": {"k": X.long()},
    "torch.float32, torch.float32 and torch.float16": {"v": X.half()},
    "k is on meta": {"k": X.to("meta")},
    "q has shape (5, 4, 8); it must be [batch, len, heads, dim]": PACKED,
    "it must be [tokens, heads, dim]": {"seqs": Sequences.from_lengths([5])},
    "only their last dims may differ": {"v": X[:, :4]},
    "q has head dim 7 and k 8": {"q": X[..., :7]},
    "both must be 1 or more": {"v": X[..., :0]},
    "q has 3 heads and k 4": {"q": X[:, :, :3]},
    "q has a batch of 1 and k of 2": {"q": X[:1]},
    "causal is 'yes'": {"causal": "yes"},
    "window is 3": {"window": 3},
    "window (None is no limit) is -1": {"window": (-1, 0)},
    "scale is nan": {"scale": float("nan")},
    "scale is tensor": {"scale": torch.tensor(1.0)},
    "scale is 1e+300; it must be finite, and at most 1e+30": {"scale": 1e300},
    "scale is 10000": {"scale": 10**400},
    "softcap is 1e+300": {"softcap": 1e300},
    "softcap is 1e-40": {"softcap": 1e-40},
    "sinks is nested or sparse": {"sinks": torch.ones(4).to_sparse()},
    "softcap is 0.0": {"softcap": 0},
    "dropout is 1.5": {"dropout": 1.5},
    "deterministic is 'no'": {"deterministic": "no"},
    "return_lse is 'no'": {"return_lse": "no"},
    "backend is 'flash'": {"backend": "flash"},
    "backend='hopper' cannot run the forward of this call: needs an sm90": {"backend": "hopper"},
    "Pass additive masks as bias": {"mask": torch.zeros(5, 5)},
    "mask has shape (5, 4)": {"mask": torch.ones(5, 4, dtype=torch.bool)},
    "mask is nested or sparse": {"mask": torch.ones(5, 5, dtype=torch.bool).to_sparse()},
    "the block layout of mask has shape (2, 2)": {"mask": masks.blocks(torch.ones(2, 2, dtype=torch.bool), 2)},
    "the prefix length has 3 entries": {"mask": masks.prefix(torch.tensor([1, 2, 3]))},
    "spans: ids has shape (4,)": {"mask": masks.spans(torch.arange(4))},
    "the predicate of mask returned torch.int64": {"mask": masks.predicate(lambda b, h, row, column: row)},
    "the predicate of mask returned shape (3,)": {"mask": masks.predicate(lambda *_: torch.ones(3, dtype=torch.bool))},
    "bias has dtype torch.bool": {"bias": torch.ones(5, 5, dtype=torch.bool)},
    "bias has shape (3, 5, 5)": {"bias": torch.zeros(3, 5, 5)},
    "bias is nested or sparse": {"bias": torch.ones(5, 5).to_sparse()},
    "alibi has shape (3,)": {"alibi": torch.ones(3)},
    "alibi requires a gradient": {"alibi": torch.ones(4, requires_grad=True)},
    "sinks has shape (1, 4)": {"sinks": torch.ones(1, 4)},
    "seqs is a list": {"seqs": [5, 5]},
    "seqs reaches token 6 of q, which has 5": {**PACKED, "seqs": Sequences.from_lengths([3, 3])},
    "must not decrease, but 2 follows 3": {**PACKED, "seqs": Sequences.from_offsets([0, 3, 2])},
    "seqs describes 3 sequences, but q has a batch of 2": {"seqs": Sequences.from_padding(kv_used=[1, 1, 1])},
    "sequence 1 uses 6 tokens of k, but has room for 5": {"seqs": Sequences.from_padding(kv_used=[1, 6])},
}


@pytest.mark.parametrize("message", INVALID)
def test_invalid_input_is_named(message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        anyattn.attention(**{"q": X, "k": X, "v": X, **INVALID[message]})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Sequences.from_lengths([1, -2]), "q_lengths holds -2"),
        (lambda: Sequences.from_lengths([1.5]), "q_lengths must be an integer tensor or a list of integers"),
        (lambda: Sequences.from_lengths([1 << 70]), "q_lengths holds 1180591620717411303424"),
        (lambda: Sequences.from_lengths([MAX_TOKENS, 1]), "must be from 0 to 536870912"),
        (lambda: Sequences.from_lengths([1], [1, 2]), "different numbers of sequences"),
        (lambda: Sequences.from_offsets([]), "q_offsets is empty"),
        (lambda: Sequences.from_offsets([0, 1], pages=torch.zeros(1, 1).int()), "pages needs the key lengths"),
        (lambda: masks.band(align="left"), "align is 'left'"),
        (lambda: masks.chunks(0), "size is 0"),
        (lambda: masks.chunks(5, offset=sys.maxsize), "offset is 9223372036854775807"),
        (lambda: masks.band() & 3, "mask is a int"),
        (lambda: masks.band(1, 0) and masks.prefix(2), "combine masks with &"),
        (lambda: anyattn.explain(X, X, X, device="h1000"), "device is 'h1000'"),
        (lambda: anyattn.explain(X, X, X, casual=True), "casual"),
        (lambda: anyattn.merge([], []), "at least one"),
        (lambda: anyattn.merge([X], [X[..., 0]]), "lses[0] has shape (2, 5, 4)"),
    ],
)
def test_invalid_values_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        make()


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, MAX_TOKENS + 1, 1, 8), "tokens a row"),
        ((MAX_TOKENS + 1, 1, 1, 8), "sequences"),
        ((1 << 10, 1 << 11, 1 << 10, 8), "tokens times heads"),
    ],
)
def test_past_a_limit_it_refuses_before_allocating(shape, message):
    x = torch.zeros(()).expand(shape)
    with pytest.raises(ValueError, match=f"{message}.*the limit is"):
        anyattn.attention(x, x, x)


@pytest.fixture
def installed(monkeypatch):
    """Plans as on a machine that has both compilers."""
    monkeypatch.setattr(triton, "_installation", lambda: None)
    monkeypatch.setattr(nvrtc, "version", lambda: (12, 1))


@pytest.fixture
def only_nvrtc(monkeypatch):
    """Triton and cuda-bindings do not import."""
    for name in ("triton", "cuda", "cuda.bindings"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(triton, "_installation", triton._installation.__wrapped__)
    monkeypatch.setattr(nvrtc, "version", lambda: (12, 1))
    monkeypatch.setattr(select, "_warned", set())


def planned(device="h100", rows=4096, dim=128, dtype=torch.bfloat16, **options):
    q, k = (torch.empty(1, length, 2, dim, dtype=dtype, device="meta") for length in (rows, 4096))
    return anyattn.explain(q, k, k, device=device, **options)


@pytest.mark.parametrize(
    ("call", "forward", "backward", "text"),
    [
        ({"dim": 512}, "hopper", "hopper", "H100 (sm90): bfloat16; head dim 512"),
        ({"rows": 1}, "mma", "hopper", "decoding"),
        ({"rows": 1, "dtype": torch.float32}, "triton", "triton", "decoding"),
        ({"rows": 1, "dim": 1024}, "triton", "triton", "not mma forward: takes head dims 8 to 512"),
        ({"rows": 1, "backend": "hopper"}, "hopper", "hopper", "decoding"),
        ({"rows": 17}, "hopper", "hopper", ""),
        ({"dtype": torch.float32}, "triton", "triton", "not hopper: takes float16, bfloat16, not float32"),
        ({"dropout": 0.1}, "hopper", "hopper", "dropout"),
        ({"bias": torch.empty(4096, device="meta")}, "triton", "triton", "bias"),
        ({"mask": masks.prefix(9), "dim": 256}, "hopper", "hopper", "prefix"),
        ({"mask": masks.prefix(9), "dim": 512}, "hopper", "hopper", "prefix"),
        ({"score": lambda s, *_: s.cumsum(-1)}, "blocked", "blocked", "not triton: cannot trace the score function"),
        ({"dim": 1025}, "blocked", "blocked", "not triton: takes head dims 1 to 1024, not 1025"),
        ({"device": "a100"}, "mma", "mma", "not hopper: needs an sm90 card"),
        ({"device": "a100", "bias": torch.empty(4096, device="meta")}, "triton", "triton", "bias"),
        ({"device": "rtx5090"}, "mma", "mma", "sm80 instructions"),
        ({"device": "b200"}, "triton", "triton", "not hopper: needs an sm90 card"),
        ({"device": "t4", "rows": 1}, "mma", "mma", "bfloat16 as scaled float16"),
        ({"device": "v100", "bias": torch.empty(4096, device="meta")}, "mma", "mma", "not triton: needs sm80 or later"),
        ({"device": "t4", "dim": 1024}, "blocked", "blocked", "not mma: takes head dims 8 to 512"),
    ],
)
def test_plans(installed, call, forward, backward, text):
    plan = planned(**call)
    assert (plan.forward, plan.backward) == (forward, backward) and text in str(plan)


def warnings_of(plan):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        select.warn_once(plan._forward)
        select.warn_once(plan._backward)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("card", "dtype", "dim", "backend"),
    [
        ("a100", torch.float16, 128, "mma"),
        ("a100", torch.float32, 128, "mma"),
        ("a100", torch.bfloat16, 512, "mma"),
        *((card, dtype, 128, "mma") for card in ("l4", "t4", "v100") for dtype in (torch.float16, torch.bfloat16)),
        ("h100", torch.bfloat16, 128, "hopper"),
    ],
    ids=str,
)
def test_every_card_gets_cuda_kernels_and_no_warning_without_triton(only_nvrtc, card, dtype, dim, backend):
    plan = planned(card, dtype=dtype, dim=dim, causal=True)
    assert (plan.forward, plan.backward) == (backend, backend)
    assert not warnings_of(plan) and "Remedy" not in str(plan)


@pytest.mark.parametrize("card", ["v100", "t4", "a100", "l4", "h100"])
def test_so_does_decoding(only_nvrtc, card):
    plan = planned(card, rows=1)
    assert plan.forward == "mma" and not warnings_of(plan)


@pytest.mark.parametrize(("card", "warns"), [("a100", True), ("t4", False)])
def test_a_bias_asks_for_triton_only_on_a_card_that_could_run_it(only_nvrtc, card, warns):
    plan = planned(card, bias=torch.empty(4096, device="meta"))
    assert (plan.forward, plan.backward) == ("mma", "mma")
    causes = [text.partition(". Remedy: ")[0] for text in warnings_of(plan)]
    assert causes == ["anyattn uses mma, not triton: Triton is not installed"] * warns


def test_decoding_without_nvrtc_runs_on_triton(installed, monkeypatch):
    def absent():
        raise Unavailable("NVRTC does not load", "install it")

    monkeypatch.setattr(nvrtc, "version", absent)
    plan = planned(rows=1)
    assert plan.forward == "triton" and "not mma forward: NVRTC does not load. Remedy: install it" in str(plan)


@pytest.mark.parametrize(
    ("mask", "picture"),
    [
        (masks.band(1, 0), ".##.. ..##. ...##"),
        (masks.band(None, 0, align="top_left"), "#.... ##... ###.."),
        (masks.band(None, -3), "..... #.... ##..."),
        (masks.prefix(10**30), "##### ##### #####"),
        (masks.chunks(10**30, offset=-3), "###.. ...## ...##"),
        (masks.chunks(3, offset=3 * 10**17 + 1), "..### ..### ..###"),
        (masks.spans(torch.full((5,), -1), left=10**30), "###.. ####. #####"),
        (masks.blocks(torch.tensor([True, False]), (10**30, 3)), "###.. ###.. ###.."),
        (masks.prefix(4), "####. ####. #####"),
        (masks.chunks(3), "###.. ...## ...##"),
        (masks.chunks(3, offset=1), "..### ..### ..###"),
        (masks.spans(torch.tensor([-1, 7, 7, 7, -1]), left=1), ".###. .###. ...##"),
        (masks.intervals(torch.tensor([0, 4, 3]), torch.tensor([2, 9, 3])), "##... ....# ....."),
        (masks.blocks(torch.eye(2, dtype=torch.bool), (2, 3)), "###.. ###.. ...##"),
        (masks.predicate(lambda b, h, row, column: column % 2 == row), "#.#.# .#.#. ....."),
        (torch.tensor([True, False, True, True, True]) & masks.chunks(3) & masks.band(None, 0), "#.#.. ...#. ...##"),
    ],
)
def test_masks_keep_what_they_say(mask, picture):
    v = torch.eye(5)[None, :, None]
    weights = anyattn.attention(torch.zeros(1, 3, 1, 5), v, v, mask=mask)[0, :, 0]
    assert " ".join("".join(".#"[weight > 0] for weight in row) for row in weights.tolist()) == picture


def test_masks_and_sequences_can_come_from_a_data_loader_s_worker():
    x, steps = torch.randn(2, 5, 1, 4), torch.arange(5)
    mask = masks.prefix(2) & masks.chunks(4) & masks.spans(steps // 2) & masks.intervals(steps // 3, steps + 2)
    options = {"mask": mask, "seqs": Sequences.from_padding(kv_used=[5, 4])}
    expected = anyattn.attention(x, x, x, **options)
    assert torch.equal(anyattn.attention(x, x, x, **pickle.loads(pickle.dumps(options))), expected)


def test_merged_parts_equal_the_whole_with_its_gradients():
    """Rows 0 and 1 see no key at all, and rows up to 5 none of the second part."""
    torch.manual_seed(0)
    leaves = q, k, v = [torch.randn(2, n, 2, 4, dtype=torch.float64, requires_grad=True) for n in (9, 7, 7)]
    seen = torch.ones(9, 7, dtype=torch.bool).tril(-2)
    parts = [
        anyattn.attention(q, k[:, keys], v[:, keys], mask=seen[:, keys], return_lse=True)
        for keys in (slice(4), slice(4, 7))
    ]
    merged, whole = anyattn.merge(*zip(*parts)), anyattn.attention(q, k, v, causal=True, return_lse=True)
    upstream = [torch.randn_like(tensor) for tensor in whole]
    torch.testing.assert_close(merged, whole)
    torch.testing.assert_close(*(torch.autograd.grad(results, leaves, upstream) for results in (merged, whole)))
