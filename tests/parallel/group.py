"""The checks of `anyattn.parallel` that each rank of a real process group makes. `harness/ranks.py` runs them."""

import contextlib
import datetime
import functools
import itertools
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import anyattn
from anyattn import parallel
from anyattn._features.scales import USUAL_FLOAT8
from harness.compare import errors
from harness.drawing import Case

STRATEGIES, LAYOUTS = ("ring", "all_to_all", "all_gather"), ("contiguous", "zigzag")
BASE = Case("", (48, 48), heads=12, kv_heads=2, dim=8, dtype=torch.float64)
DOCUMENTS = (29, 1, 0, 50, 7)
EVERYWHERE = {
    "full": BASE,
    "causal": BASE.at(causal=True, lse_grad=True, value_dim=5, strides="sequence_first"),
    "odd_length": BASE.at(q_lens=(37,), causal=True, kv_heads=1, sinks=True),
    "fewer_tokens_than_ranks": BASE.at(q_lens=(1,), causal=True),
    "window": BASE.at(window=(5, 0), softcap=2.0, kv_heads=12),
    "window_both": BASE.at(window=(17, 9), sinks=True, lse_grad=True),
    "rows_without_keys": BASE.at(q_lens=(48,), kv_lens=(19,), causal=True, lse_grad=True),
    "more_keys": BASE.at(q_lens=(24,), kv_lens=(70,), causal=True),
    "off_diagonal": BASE.at(masks=("off_diagonal", "top_left"), scale=-0.2),
    "packed": BASE.at(q_lens=DOCUMENTS, storage="packed", causal=True, sinks=True, lse_grad=True),
    "packed_full": BASE.at(q_lens=DOCUMENTS, storage="packed", kv_heads=3),
    "packed_window": BASE.at(q_lens=DOCUMENTS, storage="packed", window=(6, 2), softcap=2.0),
    "packed_unequal": BASE.at(q_lens=DOCUMENTS, kv_lens=(3, 40, 9, 0, 30), storage="packed", window=(11, 0)),
    "padded": BASE.at(q_lens=(45, 9, 0), storage="padded", causal=True, sinks=True),
    "bfloat16": BASE.at(q_lens=(96,), causal=True, dim=64, dtype=torch.bfloat16),
    "float32_large_logits": BASE.at(q_lens=(96,), causal=True, dim=64, dtype=torch.float32, data="logits_2500"),
}
WHOLE_ROW = {
    "bias_and_alibi": BASE.at(causal=True, bias="1hqk", alibi="h"),
    "masks": BASE.at(masks=("prefix", "blocks", "predicate"), bool_mask="bhqk"),
    "functions": BASE.at(masks=("neither",), score="table"),
}
# On a GPU the same cases are long enough to have several tiles a block, in a dtype that the kernels take.
ON_GPU = {"causal": 128, "window_both": 128, "rows_without_keys": 128, "packed": 512}


def on_gpu(name):
    case = EVERYWHERE[name]
    q_lens, kv_lens = (lens and tuple(12 * n for n in lens) for lens in (case.q_lens, case.kv_lens))
    window = case.window and tuple(12 * edge for edge in case.window)
    return case.at(q_lens=q_lens, kv_lens=kv_lens, window=window, dim=ON_GPU[name], value_dim=None, dtype=torch.float16)


class Mapped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, there, back):
        ctx.back = back
        return there(tensor)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.back(gradient), None, None


def summed(gradient):
    total = gradient.to("cpu" if dist.get_backend() == "gloo" else gradient.device).clone()
    dist.all_reduce(total)
    return total.to(gradient.device)


def through_ranks(case, layout, strategy, q, k, v, *, return_lse, seqs=None, **options):
    """`parallel.attention` behind the signature of `anyattn.attention`, with NaN in the padding that sharding adds."""
    packed, lens = case.storage == "packed", (case.q_lens, case.kv_lens or case.q_lens)
    by_q, by_kv = (
        parallel.Sharding(own if packed else tensor.shape[1], group=None, layout=layout)
        for own, tensor in zip(lens, (q, k))
    )
    if case.kv_lens is None and case.storage != "padded":
        seqs = by_q.seqs
    elif packed:
        seqs = anyattn.Sequences.from_offsets(
            by_q._tokens.offsets, by_kv._tokens.offsets, q_used=lens[0], kv_used=lens[1]
        )
    elif case.storage == "dense":
        seqs = anyattn.Sequences.from_padding(q_used=lens[0], kv_used=lens[1])

    def maps(sharding, dim):
        return functools.partial(sharding.shard, dim=dim, fill=torch.nan), functools.partial(sharding.unshard, dim=dim)

    q, k, v = Mapped.apply(q, *maps(by_q, -3)), Mapped.apply(k, *maps(by_kv, -3)), Mapped.apply(v, *maps(by_kv, -3))
    for name in {"bias", "sinks"} & set(options):
        options[name] = Mapped.apply(options[name], torch.clone, summed)
    if score := options.get("score"):
        options["score"] = score._replace(tensors=[Mapped.apply(x, torch.clone, summed) for x in score.tensors])
    out, lse = parallel.attention(
        q, k, v, group=None, layout=layout, strategy=strategy, seqs=seqs, return_lse=True, **options
    )
    return Mapped.apply(out, *maps(by_q, -3)[::-1]), Mapped.apply(lse, *maps(by_q, -1)[::-1])


def matches_float64(case, layout, strategy, device):
    found = errors(functools.partial(through_ranks, case, layout, strategy), case.draw(device))
    assert all(error.passed for error in found.values()), found


def local(tokens=12, heads=12, kv_heads=12, requires_grad=False):
    shapes = [(1, tokens, count, 8) for count in (heads, kv_heads, kv_heads)]
    return [torch.randn(shape, dtype=torch.float64, requires_grad=requires_grad) for shape in shapes]


@contextlib.contextmanager
def transfers():
    """The (peer, elements) of each tensor that this rank sends."""
    sent, start = [], dist.batch_isend_irecv

    def spy(operations):
        sent.extend((op.peer, op.tensor.numel()) for op in operations if op.op is dist.isend)
        return start(operations)

    with mock.patch.object(dist, "batch_isend_irecv", spy):
        yield sent


def short_window_talks_to_neighbours():
    rank, ranks, operands = dist.get_rank(), dist.get_world_size(), local(requires_grad=True)
    with transfers() as forward:
        out = parallel.attention(*operands, group=None, window=(3, 0))
    with transfers() as backward:
        out.sum().backward()
    onward = [(rank + 1, 3 * 12 * 8)] * 2 if rank + 1 < ranks else []
    assert forward == onward
    assert backward == onward + [(rank - 1, 3 * 12 * 8)] * 2 * (rank > 0)


def dropout_is_the_same_in_both_passes():
    for strategy in STRATEGIES:
        torch.manual_seed(0)
        q, k, v = local(requires_grad=True)
        out = parallel.attention(q, k, v, group=None, strategy=strategy, dropout=0.5)
        assert not torch.allclose(out, parallel.attention(q, k, v, group=None, strategy=strategy))
        first, second, *_ = parallel.Sharding(12 * dist.get_world_size(), group=None).unshard(out, 1).split(12, 1)
        assert not torch.allclose(first, second), "ranks with one seed and the same tokens dropped the same weights"
        d_out = torch.randn_like(out)
        (dv,) = torch.autograd.grad(out, v, d_out)
        torch.testing.assert_close(summed((out.detach() * d_out).sum()), summed((v.detach() * dv).sum()))


def strategy_has_a_reason():
    def chosen(kv_heads=12, **options):
        return parallel.explain(*local(kv_heads=kv_heads), group=None, **options)

    assert chosen(window=(3, 0)) == "ring: the window reaches only neighbouring ranks"
    assert chosen(causal=True).startswith("all_to_all: the contiguous layout gives the ranks unequal work")
    assert chosen(causal=True, layout="zigzag").startswith("ring: its transfers overlap")
    assert chosen(kv_heads=1, causal=True, layout="zigzag").startswith("all_gather: the keys of all ranks")
    assert chosen(alibi=torch.ones(12)) == "all_to_all: only it takes alibi"


def quantize_gives_full_precision():
    for strategy in STRATEGIES:
        attend = functools.partial(parallel.attention, *local(), group=None, strategy=strategy, causal=True)
        assert torch.equal(attend(quantize=True), attend())


def bad_arguments_are_named():
    q, k, v = local()
    pages = anyattn.Sequences.from_padding(kv_used=[3], pages=torch.zeros(1, 1, dtype=torch.int32))
    for operands, options, message in (
        (local(), {"layout": "striped"}, "layout is 'striped'"),
        (local(), {"strategy": "tree"}, "strategy is 'tree'"),
        (local(), {"strategy": "ring", "bias": torch.zeros(1)}, "'ring' does not take bias"),
        (local(), {"strategy": "all_gather", "mask": anyattn.masks.prefix(2)}, "'all_gather' does not take mask"),
        (local(heads=5, kv_heads=5), {"strategy": "all_to_all"}, "q's heads, 5, to be a multiple"),
        (local(tokens=5), {"layout": "zigzag"}, "Sharding pads them"),
        (local(), {"seqs": pages}, "pages"),
        (local(), {"mask": anyattn.masks.selected(torch.zeros(1, 1, 12, 1).long())}, "does not take masks.selected"),
        (local(), {"kv_scale": (2.0, 1.0)}, "neither float8 nor kv_scale"),
        *[([q, k.to(dtype), v.to(dtype)], {}, "neither float8 nor kv_scale") for dtype in USUAL_FLOAT8],
    ):
        with pytest.raises(ValueError, match=message):
            parallel.attention(*operands, group=None, **options)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda x: parallel.attention(x, x, x, group=None).sum())(local()[0])
    sharding = parallel.Sharding(4, group=None)
    for call, message in (
        (lambda: parallel.explain(*local(), group=None, seeded=True), "unexpected keyword argument 'seeded'"),
        (lambda: parallel.Sharding(None, group=None), "lengths is None"),
        (lambda: parallel.Sharding(1 << 40, group=None), "the limit is"),
        (lambda: sharding.shard([1, 2, 3, 4], 0), "tensor is a list"),
        (lambda: sharding.shard(torch.ones(4), 1), "dim is 1"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def disagreement_raises_on_every_rank():
    odd = dist.get_rank() == 1
    with mock.patch.dict(os.environ, ANYATTN_CHECK="1"):
        for operands, options, message in (
            (local(tokens=12 + odd), {}, "disagree on the shape of q"),
            (local(), {"causal": odd}, "disagree on causal"),
            (local(), {"softcap": 3.0 + odd}, "disagree on softcap"),
            (local(requires_grad=odd), {}, "disagree on requires_grad"),
            (local(), {"seqs": anyattn.Sequences.from_padding(kv_used=[5 + odd])}, "disagree on seqs"),
            (local(), {"dropout": 2.0 * odd}, "dropout is 2.0"),
        ):
            with pytest.raises(ValueError, match=message):
                parallel.attention(*operands, group=None, **options)
    with pytest.raises(ValueError, match="disagree on scale"):  # a group's first call is always checked
        parallel.attention(*local(), group=dist.new_group(), scale=1.0 + odd)


def sharding_follows_the_layouts():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    last = 2 * ranks - 1 - rank
    assert parallel.Sharding(2 * ranks, group=None).positions().tolist() == [2 * rank, 2 * rank + 1]
    sharding = parallel.Sharding([4 * ranks, 2 * ranks - 1], group=None, layout="zigzag")
    assert sharding.positions().tolist() == [2 * rank, 2 * rank + 1, 2 * last, 2 * last + 1, rank, last * (rank > 0)]
    whole = torch.arange(6 * ranks - 1).expand(2, -1)
    assert sharding.shard(whole, 1, fill=-100)[0, -1] == (4 * ranks + last if rank else -100)
    assert torch.equal(sharding.unshard(sharding.shard(whole, 1), 1), whole)
    with pytest.raises(ValueError, match="has 2 tokens on dim 0"):
        sharding.shard(whole, 0)


def subgroups_use_their_own_ranks():
    members = list(range(dist.get_world_size()))[-2:]
    group = dist.new_group(members)
    if dist.get_rank() in members:
        torch.manual_seed(0)
        whole, sharding = local(), parallel.Sharding(12, group=group, layout="zigzag")
        for strategy in STRATEGIES:
            parts = (sharding.shard(tensor, 1) for tensor in whole)
            out = parallel.attention(*parts, group=group, layout="zigzag", strategy=strategy, causal=True)
            torch.testing.assert_close(sharding.unshard(out, 1), anyattn.attention(*whole, causal=True))


def dead_rank_raises_on_the_others():
    """The last check: its last rank leaves."""
    groups = {strategy: dist.new_group(timeout=datetime.timedelta(seconds=10)) for strategy in STRATEGIES}
    for group in groups.values():
        parallel.attention(*local(), group=group)
    dist.barrier()
    for strategy, group in groups.items() if dist.get_rank() + 1 < dist.get_world_size() else ():
        start = time.monotonic()
        with pytest.raises(RuntimeError):
            parallel.attention(*local(), group=group, strategy=strategy)
        assert time.monotonic() - start < 40


def checks(device):
    if device == "cpu":
        cases = [(name, case, STRATEGIES) for name, case in EVERYWHERE.items()]
        cases += [(name, case, [None]) for name, case in WHOLE_ROW.items()]
    else:
        cases = [(name, on_gpu(name), STRATEGIES) for name in ON_GPU]
    found = {
        f"{name}-{layout}-{strategy}": functools.partial(matches_float64, case, layout, strategy, device)
        for name, case, strategies in cases
        for layout, strategy in itertools.product(LAYOUTS, strategies)
    }
    others = (
        short_window_talks_to_neighbours,
        dropout_is_the_same_in_both_passes,
        strategy_has_a_reason,
        quantize_gives_full_precision,
        bad_arguments_are_named,
        disagreement_raises_on_every_rank,
        sharding_follows_the_layouts,
        subgroups_use_their_own_ranks,
        dead_rank_raises_on_the_others,
    )
    return {**found, **{check.__name__: check for check in others if device == "cpu"}}
