"""A call sees what its tensors hold when it runs, and its backward differentiates what its forward computed."""

import contextlib
import functools
import gc
import io
import random
import types
import weakref

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import anyattn
from anyattn import Sequences, _dispatch, masks
from anyattn._call import NAMED, Call, split
from anyattn.compat import flash_attn, xformers
from harness import compare, reference
from harness.cases import BAD_LENGTHS, with_bad_lengths
from harness.drawing import Inputs
from harness.graphs import captured

needs_compile = pytest.mark.skipif(torch.__version__ < "2.4", reason="whole graphs need torch 2.4")


def refill(tensor, values):
    """As a collective, a kernel or NumPy does it: torch's version counter does not move."""
    tensor.data.copy_(torch.as_tensor(values))


def step(attention, x, **options):
    out = attention(x, x, x, **options)
    return [out.detach(), *torch.autograd.grad(out, x, x.detach())]


def assert_same(found, expected):
    assert all(map(torch.equal, found, expected))


def steady(target):
    return functools.partial(target.attention, scale=1 / target.dim, deterministic=True)


# The first values, the later ones, and the options that they make, for 30 tokens.
FOLLOWED = {
    "lengths": ([10, 20], [25, 5], lambda t: {"seqs": Sequences.from_lengths(t)}),
    "offsets": ([0, 10, 30], [0, 25, 30], lambda t: {"seqs": Sequences.from_offsets(t, max_q_len=25)}),
    "used": ([10, 3], [1, 20], lambda t: {"seqs": Sequences.from_offsets([0, 10, 30], q_used=t)}),
    "chunks": ([0, 10, 30], [0, 21, 30], lambda t: {"seqs": Sequences.from_offsets(t), "mask": masks.chunks(8)}),
    "spans": ([0] * 9 + [-1] * 21, [-1] * 9 + [0] * 21, lambda t: {"mask": masks.spans(t)}),
    "prefix": ([3], [20], lambda t: {"mask": masks.prefix(t)}),
    "intervals": ([4] * 30, [0] * 30, lambda t: {"mask": masks.intervals(t, torch.arange(30) + 1)}),
    "predicate": ([0] * 9 + [1] * 21, [0] * 30, lambda t: {"mask": masks.predicate(lambda b, h, i, j: t[i] == t[j])}),
}


def followed(target, name, dtype, device=None):
    first, later, make = FOLLOWED[name]
    tensor = torch.tensor(first, dtype=dtype, device=device or target.device)
    options = make(tensor)
    x = target.normal(30, 2) if "seqs" in options else target.normal(1, 30, 2)
    return x, tensor, later, options, lambda: make(tensor.to(target.device, copy=True))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.int16], ids=str)
@pytest.mark.parametrize("name", FOLLOWED)
def test_a_call_sees_a_write_of_any_sort(target, name, dtype):
    x, tensor, later, options, afresh = followed(target, name, dtype)
    before = [step(steady(target), x, **options) for _ in range(2)][1]
    refill(tensor, later)
    after = step(steady(target), x, **options)
    assert not torch.equal(after[0], before[0])
    assert_same(after, step(steady(target), x, **afresh()))


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_backward_does_not_see_a_later_write(target, name):
    x, tensor, later, options, _ = followed(target, name, torch.int32)
    expected = step(steady(target), x, **options)
    out = steady(target)(x, x, x, **options)
    refill(tensor, later)
    assert torch.equal(torch.autograd.grad(out, x, x.detach())[0], expected[1])


@pytest.mark.parametrize("name", ["mask", "blocks", "bias", "alibi"])
def test_nor_one_to_a_small_mask_or_bias(target, name):
    x, values = target.normal(1, 30, 2), torch.randn((2,) if name == "alibi" else (30,), device=target.device)
    tensor = values > 0 if name in ("mask", "blocks") else values
    options = {"mask": masks.blocks(tensor[:3], 10)} if name == "blocks" else {name: tensor}
    expected = step(steady(target), x, **options)
    out = steady(target)(x, x, x, **options)
    refill(tensor, ~tensor if tensor.dtype is torch.bool else -tensor)
    assert torch.equal(torch.autograd.grad(out, x, x.detach())[0], expected[1])


@needs_compile
@pytest.mark.plain_memory
@pytest.mark.parametrize("name", ["lengths", "offsets", "spans"])
def test_nor_does_a_compiled_one(target, name):
    x, tensor, later, options, afresh = followed(target, name, torch.int32)
    torch._dynamo.reset()
    fast = torch.compile(steady(target), backend="aot_eager_decomp_partition", fullgraph=True)
    expected, out = step(steady(target), x, **options), fast(x, x, x, **options)
    refill(tensor, later)
    assert torch.equal(torch.autograd.grad(out, x, x.detach())[0], expected[1])
    assert_same(step(fast, x, **options), step(steady(target), x, **afresh()))


def test_paged_key_offsets_are_followed(target):
    q, cache = target.normal(2, 2).detach(), target.normal(4, 8, 2).detach()
    offsets, pages = (torch.tensor(x, dtype=torch.int32, device=target.device) for x in ([0, 3, 12], [[0, 1], [2, 3]]))
    seqs = Sequences.from_offsets([0, 1, 2], offsets, pages=pages)
    target.attention(q, cache, cache, seqs=seqs)
    refill(offsets, [0, 16, 17])
    refill(pages, [[3, 0], [1, -1]])
    afresh = Sequences.from_offsets([0, 1, 2], kv_used=[16, 1], pages=pages.clone())
    torch.testing.assert_close(*(target.attention(q, cache, cache, seqs=each) for each in (seqs, afresh)))


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_the_number_of_sequences_may_change_in_place(target):
    x, offsets = target.normal(30, 2).detach(), torch.zeros(0, dtype=torch.int32, device=target.device)
    kept = Sequences.from_offsets(offsets.resize_(1).zero_())
    for lengths in ([10, 20], [10, 20], [10, 20], [5, 5, 20], [30]):
        torch.cumsum(torch.tensor([0, *lengths], device=target.device), 0, out=offsets.resize_(0))
        expected = anyattn.attention(x, x, x, seqs=Sequences.from_lengths(lengths))
        torch.testing.assert_close(flash_attn.flash_attn_varlen_func(x, x, x, offsets, offsets, 30, 30), expected)
        torch.testing.assert_close(anyattn.attention(x, x, x, seqs=kept), expected)


def test_drop_ins_remember_no_lengths(target):
    from anyattn.compat.transformer_engine import DotProductAttention

    x, offsets = target.normal(2, 12, 2).detach(), torch.tensor([0, 5, 17], dtype=torch.int32, device=target.device)
    layer = DotProductAttention(2, target.dim, attn_mask_type="padding", qkv_format="bshd")
    bias = xformers.ops.fmha.attn_bias.BlockDiagonalMask.from_seqlens([5, 19], device=target.device)
    row = x.view(1, 24, 2, -1)
    for first in (5, 5, 11):
        refill(offsets, [0, first, 17])
        refill(bias.q_seqinfo.seqstart, [0, first, 24])
        used = [first, 17 - first]
        padded = anyattn.attention(x, x, x, seqs=Sequences.from_padding(q_used=used, kv_used=used))
        torch.testing.assert_close(layer(x, x, x, cu_seqlens_q=offsets, cu_seqlens_kv=offsets), padded.flatten(2))
        packed = anyattn.attention(row[0], row[0], row[0], seqs=Sequences.from_lengths([first, 24 - first]))
        torch.testing.assert_close(xformers.ops.memory_efficient_attention(row, row, row, bias)[0], packed)


WIDTH = 0


def predicates_that_read(kind, device):
    """A predicate, and a function that sets the width of its window."""
    box, table, holder, cell = [0], torch.zeros((), device=device), types.SimpleNamespace(width=0), 0

    def set_width(width):
        nonlocal cell
        global WIDTH
        cell = WIDTH = box[0] = holder.width = width
        refill(table, width)

    read = {
        "closure": lambda: cell,
        "global": lambda: WIDTH,
        "list": lambda: box[0],
        "attribute": lambda: holder.width,
        "tensor": lambda: table,
    }[kind]
    return read, set_width


@pytest.mark.parametrize("branches", [False, True], ids=["traced", "needs real indices"])
@pytest.mark.parametrize("kind", ["closure", "global", "list", "attribute", "tensor"])
def test_what_a_predicate_reads_is_fixed_at_the_call(target, kind, branches):
    read, set_width = predicates_that_read(kind, target.device)

    def near(read):
        def visible(b, h, i, j):
            return i == j if branches and int(i.min()) > 1000 else (i - j).abs() <= read()

        return masks.predicate(visible)

    def two_layers(mask_of):
        x = leaf
        for width in (2, 20):
            set_width(width)
            x = steady(target._replace(backend="blocked") if branches else target)(x, x, x, mask=mask_of(width))
        return torch.autograd.grad(x, leaf, leaf.detach())[0]

    leaf = target.normal(1, 30, 2)
    expected = two_layers(lambda width: near(lambda: width))
    torch.testing.assert_close(two_layers(lambda _: near(read)), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda b, h, i, j: torch.where(h % 2 == 0, i >= j, abs(i - j) < 3),
        lambda b, h, i, j: ~(torch.div(i, 4, rounding_mode="floor") != j // 4) | (2 - j > 0),
        lambda b, h, i, j: (j == torch.tensor(5)) | (i.float() ** 0.5 > j),
        lambda b, h, i, j: (torch.arange(12).view(2, 6)[b, i] % 3 == j % 3) & torch.ones_like(j, dtype=torch.bool),
        lambda b, h, i, j: (i >= j).logical_or(i + 2 == j) & (7 // (1 + i) != 2.0**h) & (-i % 3 < 2),
    ],
)
def test_a_traced_predicate_gives_the_answers_of_its_function(function):
    x, mask = torch.randn(2, 6, 2, 4, dtype=torch.float64), masks.predicate(function)
    assert isinstance(anyattn._normalise.normalise(x, x, x, mask=mask).terms[0].function, str)
    torch.testing.assert_close(anyattn.attention(x, x, x, mask=mask), reference.attention(x, x, x, mask=mask))


def writes_to_its_own_tensor(b, h, i, j):
    keep = torch.ones(6, 6, dtype=torch.bool)[None, None, : i.shape[2], : j.shape[3]]
    keep &= i >= j
    return keep


@pytest.mark.parametrize(
    "function",
    [
        writes_to_its_own_tensor,
        lambda b, h, i, j: (i > j).logical_or_(i == j),
        lambda b, h, i, j: i.half() + 0.25 > j,
        lambda b, h, i, j: torch.isin(i - j, torch.arange(6)),
        lambda b, h, i, j: torch.zeros(1, 1, 6, 6, dtype=torch.bool).logical_xor_(i >= j),
        lambda b, h, i, j: i >= j if i.dim() == 4 and i.dtype == torch.int64 else i < j,
        lambda b, h, i, j: i >= j if (i >= 0).all() else i < j,
        lambda b, h, i, j: torch.stack(torch.broadcast_tensors(i, j)).diff(dim=0)[0] <= 0,
    ],
)
def test_so_does_one_that_needs_real_indices(function):
    x = torch.randn(1, 6, 1, 4, dtype=torch.float64, requires_grad=True)
    found, right = anyattn.attention(x, x, x, mask=masks.predicate(function)), reference.attention(x, x, x, causal=True)
    torch.testing.assert_close(*[(out, torch.autograd.grad(out, x, x)) for out in (found, right)])


def test_an_expanded_mask_of_any_size_is_kept_for_the_backward_pass(target):
    x, keep = target.normal(1, 2100, 1), torch.arange(2100, device=target.device) % 3 > 0
    outs = [target.attention(x, x, x, mask=each.expand(2100, -1), deterministic=True) for each in (keep, keep.clone())]
    keep.data.logical_not_()
    assert torch.equal(*[torch.autograd.grad(out, x, x)[0] for out in outs])


@pytest.mark.plain_memory
@pytest.mark.parametrize("way", ["eager", "operator"])
@pytest.mark.parametrize("name", ["offsets", "predicate"])
def test_a_step_leaves_no_tensor_to_the_garbage_collector(target, name, way):
    def alive():
        x, tensor, _, options, _ = followed(target, name, torch.int32)
        function = functools.partial(step, target.attention, **options)
        with torch.autograd.set_multithreading_enabled(False):  # its own thread lets go of a gradient a little later
            found = function(x) if way == "eager" else under_a_dispatch_mode(function, x)
        return [weakref.ref(each) for each in (x, tensor, *found)]

    alive()  # compiling makes garbage of its own
    gc.disable()
    try:
        assert not [each() for each in alive() if each() is not None]
    finally:
        gc.enable()


def under_a_dispatch_mode(function, *arguments):
    class Passing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            return operator(*args, **kwargs or {})

    with Passing():
        return function(*arguments)


@needs_compile
def test_lengths_on_the_host_are_traced_to_a_gpu():
    lengths = torch.tensor([1, 2])
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert anyattn._features.snapshots.moved("", lengths, torch.device("cuda", 0)).device.type == "cuda"


@pytest.mark.plain_memory
def test_fake_tensors_leave_nothing_behind(target):
    x, offsets = target.normal(30, 2).detach(), torch.tensor([0, 10, 30], dtype=torch.int32, device=target.device)
    kept = {"seqs": Sequences.from_lengths([10, 20]), "mask": masks.chunks(30)}

    def calls(x):
        return flash_attn.flash_attn_varlen_func(x, x, x, offsets, offsets, 20, 20), anyattn.attention(x, x, x, **kept)

    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert [out.shape for out in calls(mode.from_tensor(x))] == [x.shape] * 2
    for out in calls(x):
        assert type(out) is torch.Tensor
        torch.testing.assert_close(out, anyattn.attention(x, x, x, seqs=Sequences.from_lengths([10, 20])))


@pytest.mark.plain_memory
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_offsets_are_inputs_of_a_traced_graph(target, dtype):
    def call(x, offsets):
        return flash_attn.flash_attn_varlen_func(x, x, x, offsets, offsets, 20, 20, causal=True)

    x = target.normal(30, 2).detach()
    first, later = (torch.tensor(edges, dtype=dtype, device=target.device) for edges in ([0, 10, 30], [0, 25, 30]))
    torch.testing.assert_close(make_fx(call)(x, first)(x, later), call(x, later))


@pytest.mark.plain_memory
def test_nothing_keeps_a_dropped_tensor_alive(target):
    q, cache = target.normal(2, 1, 2).detach(), target.normal(4, 8, 2).detach()
    given = [torch.tensor(x, dtype=torch.int32, device=target.device) for x in ([3, 9], [[0, 1], [2, 3]], [0] * 16)]
    given.append(torch.ones(16, dtype=torch.bool, device=target.device))
    mask = masks.spans(given[2]) & masks.predicate(lambda b, h, i, j, keep=given[3]: keep[j]) & given[3]
    for _ in range(3):
        flash_attn.flash_attn_with_kvcache(q, cache, cache, cache_seqlens=given[0], block_table=given[1])
        target.attention(q, cache, cache, seqs=Sequences.from_padding(kv_used=given[0], pages=given[1]), mask=mask)
    watched = [weakref.ref(x) for x in (q, cache, *given)]
    del q, cache, given, mask
    gc.collect()
    assert [reference() for reference in watched] == [None] * 6


def test_the_cache_has_a_bound():
    for length in range(1, 300):
        x = torch.zeros(1, length, 1, 1)
        anyattn.attention(x, x, x)
    assert _dispatch._cache.prepared.cache_info().currsize == 256


@pytest.mark.parametrize("field", Call._fields[NAMED:])
def test_every_field_of_a_call_is_in_its_key(field):
    x, term = torch.zeros(1, 1, 1, 1), ("tensor", (), (), None)
    changed = Call(x, x, x)._replace(**{field: {"terms": (term,), "score": term}.get(field, object())})
    assert split(changed)[1] != split(Call(x, x, x))[1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("hint", [0, 20])
def test_an_understated_length_is_harmless(target, dtype, hint, monkeypatch):
    """So little scratch makes the sums of the long document go on from one slab to the next."""
    monkeypatch.setenv("ANYATTN_SCRATCH_MB", "16")
    tokens = 6000 if target.device == "cuda" else 300
    dim = 256 if target.dim == 128 else target.dim
    q, k, v, d_out = torch.randn(4, tokens, 1, dim, dtype=dtype, device=target.device)
    offsets = torch.tensor([0, 50, tokens], dtype=torch.int32, device=target.device)
    target.check_inputs(
        Inputs(q, k, v, {"seqs": Sequences.from_offsets(offsets, max_q_len=hint), "causal": True}, d_out)
    )


@pytest.mark.parametrize("name", BAD_LENGTHS)
def test_bad_lengths_raise_and_stay_inside_the_buffers(target, name, monkeypatch):
    q, k, seqs = with_bad_lengths(name, target.device, target.dim)
    good = step(steady(target), q[None])

    def bad_step():
        target.attention(q, k, k, seqs=seqs, causal=True).sum().backward()
        q.grad.cpu()  # hostile memory and the device itself report a stray access
        target.attention(q[None], q[None], q[None])

    with pytest.raises(ValueError, match="seqs"):
        bad_step()
    assert_same(step(steady(target), q[None]), good)
    monkeypatch.setenv("ANYATTN_CHECK", "1")
    with pytest.raises(ValueError, match=r"seqs(:| reaches)"):
        target.attention(q, k, k, seqs=seqs)


@pytest.mark.plain_memory
def test_bad_lengths_are_reported_without_waiting_for_the_gpu(kernels):
    x, offsets = kernels.normal(100, 2).detach(), torch.tensor([0, 20, 90, 100], dtype=torch.int32, device="cuda")
    seqs = Sequences.from_offsets(offsets)
    kernels.attention(x, x, x, seqs=seqs)
    refill(offsets, [0, 90, 20, 100])
    torch.cuda._sleep(1_000_000_000)
    kernels.attention(x, x, x, seqs=seqs)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match="For sequence 1, its offsets in q decrease"):
        kernels.attention(x[None], x[None], x[None])


@pytest.mark.plain_memory
@pytest.mark.parametrize("name", ["lengths", "offsets", "spans"])
def test_pinned_tensors_may_be_refilled_once_the_call_has_returned(kernels, name):
    first, later, make = FOLLOWED[name]
    tensor = torch.tensor(first, dtype=torch.int32).pin_memory()
    x = kernels.normal(*(1,) * (name == "spans"), 30, 2).detach()
    expected = kernels.attention(x, x, x, **make(tensor))
    torch.cuda._sleep(500_000_000)
    out = kernels.attention(x, x, x, **make(tensor))
    assert not torch.cuda.current_stream().query()
    refill(tensor, later)
    assert torch.equal(out, expected)


@pytest.mark.plain_memory
@pytest.mark.parametrize("given", [list, torch.tensor])
def test_lengths_that_a_busy_stream_used_first(kernels, given):
    x = kernels.normal(300, 2).detach()
    expected, seqs = (
        kernels.attention(x, x, x, seqs=Sequences.from_lengths([77, 223])),
        Sequences.from_lengths(given([77, 223])),
    )
    torch.cuda.synchronize()
    found = []
    for cycles in (500_000_000, 0):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(cycles)
            found.append(kernels.attention(x, x, x, seqs=seqs))
    torch.cuda.synchronize()
    assert_same(found, [expected] * 2)


@pytest.mark.plain_memory
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("name", ["lengths", "offsets", "used", "chunks", "spans"])
def test_a_cuda_graph_follows_its_tensors(kernels, name, pinned):
    first, later, make = FOLLOWED[name]
    tensor = torch.tensor(first).pin_memory() if pinned else torch.tensor(first, device="cuda")
    options, data = make(tensor), kernels.normal(*(1,) * (name == "spans"), 30, 2).detach()
    graph, results = captured(lambda: step(steady(kernels), data.detach().requires_grad_(), **options))
    refill(tensor, later)
    graph.replay()
    assert_same(results, step(steady(kernels), data.requires_grad_(), **make(tensor.cuda())))


@pytest.mark.plain_memory
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_cuda_graph_refuses_a_tensor_that_it_could_not_follow(kernels):
    x, seqs = kernels.normal(30, 2).detach(), Sequences.from_lengths(torch.tensor([10, 20]))
    with pytest.raises(ValueError, match="seqs is on the CPU, where a CUDA graph cannot follow it"):
        captured(lambda: kernels.attention(x, x, x, seqs=seqs))


@pytest.mark.parametrize("given", [list, torch.tensor])
def test_only_what_the_user_gave_is_pickled(target, given):
    x, options = target.normal(30, 2), {"seqs": Sequences.from_lengths(given([10, 20])), "mask": masks.chunks(8)}
    torch.save(options, unused := io.BytesIO())
    expected = step(steady(target), x, **options)
    torch.save(options, used := io.BytesIO())
    assert len(used.getvalue()) == len(unused.getvalue())
    loaded = torch.load(io.BytesIO(used.getvalue()), map_location="cpu", weights_only=False)
    assert_same(step(steady(target), x, **loaded), expected)


@needs_compile
@pytest.mark.plain_memory
@pytest.mark.parametrize("trains", [False, True])
def test_reduce_overhead(kernels, trains):
    offsets, listed = torch.tensor([0, 10, 70], dtype=torch.int32, device="cuda"), Sequences.from_lengths([30, 40])

    def layer(x):
        y = steady(kernels)(x, x, x, causal=True, seqs=Sequences.from_offsets(offsets))
        return steady(kernels)(y, y, y, seqs=listed if trains else Sequences.from_lengths(offsets.diff())) * 2

    def run(function, x):
        out = function(x)
        return [tensor.clone() for tensor in (out, *(torch.autograd.grad(out, x, x.detach()) if trains else ()))]

    torch._dynamo.reset()
    fast = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    for edge in (10, 20, 33, 1, 69):
        x = kernels.normal(70, 2).requires_grad_(trains)
        refill(offsets, [0, edge, 70])
        torch.compiler.cudagraph_mark_step_begin()
        (out, *found), (right, *exact) = run(fast, x), run(layer, x)
        assert torch.equal(out, right)
        # The compiler adds x's three gradients with one rounding, and eager mode with two.
        assert all((ours - theirs).norm() < 2**-7 * theirs.norm() for ours, theirs in zip(found, exact))
    torch._dynamo.reset()


class Reused:
    """Objects that a program makes once, with the tensors that they follow, for 24 packed tokens in 3 sequences."""

    def __init__(self, draw, target):
        self.draw, self.width = draw, 3
        sizes = {"lengths": 3, "offsets": 4, "used": 3, "ids": 24, "prefix": 3}
        self.tensors = {
            name: torch.zeros(
                size, dtype=draw.choice((torch.int32, torch.int64)), device=draw.choice(("cpu", target.device))
            )
            for name, size in sizes.items()
        }
        self.tensors["keep"] = torch.ones(24, dtype=torch.bool, device=target.device)
        self.edit()
        self.seqs, self.masks = self.made(self.tensors, self)

    @staticmethod
    def made(tensors, holder):
        near = masks.predicate(lambda b, h, i, j: (i - j).abs() <= holder.width)
        return (
            [
                Sequences.from_lengths([5, 12, 7]),
                Sequences.from_lengths(tensors["lengths"]),
                Sequences.from_offsets(tensors["offsets"], max_q_len=2),
                Sequences.from_offsets([0, 8, 16, 24], q_used=tensors["used"]),
            ],
            [None, masks.spans(tensors["ids"], left=2), masks.prefix(tensors["prefix"]), tensors["keep"], near],
        )

    def afresh(self):
        return self.made({name: x.clone() for name, x in self.tensors.items()}, types.SimpleNamespace(width=self.width))

    def edit(self):
        draw, self.width = self.draw, self.draw.randint(0, 9)
        edges = sorted(draw.randint(0, 24) for _ in range(2))
        new = {
            "lengths": [draw.randint(0, 8) for _ in range(3)],
            "offsets": [0, *edges, 24],
            "used": [draw.randint(0, 8) for _ in range(3)],
            "ids": [n // draw.randint(3, 4) % 3 - 1 for n in range(24)],
            "prefix": [draw.randint(0, 8) for _ in range(3)],
            "keep": [draw.random() < 0.8 for _ in range(24)],
        }
        for name, tensor in self.tensors.items():
            how = draw.choice(("data", "torch", "numpy" if tensor.is_cpu else "data"))
            if how == "numpy":
                tensor.numpy()[:] = new[name]
            else:
                (tensor.data if how == "data" else tensor).copy_(torch.tensor(new[name]))


@contextlib.contextmanager
def switch_for_determinism():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.plain_memory
@pytest.mark.filterwarnings("ignore:.*deterministic")
@pytest.mark.parametrize("seed", range(3))
def test_random_calls_edits_and_modes_on_reused_objects(target, seed):
    draw = random.Random(seed)
    reused, waiting = Reused(draw, target), []
    modes = [torch.enable_grad] * 3 + [torch.no_grad, torch.inference_mode, switch_for_determinism]
    modes += [lambda: torch.autocast(target.device, torch.bfloat16), lambda: torch.device("meta")]

    def is_close(found, exact):
        return (found - exact).norm() <= 0.02 * exact.norm() + 0.02

    for _ in range(60):
        action = draw.choice(("call", "call", "call", "fake", "edit", "edit", "backward"))
        if action == "edit":
            reused.edit()
        elif action == "backward" and waiting:
            out, x, d_out, exact = waiting.pop(draw.randrange(len(waiting)))
            assert is_close(torch.autograd.grad(out, x, d_out)[0], exact)
        elif action != "backward":
            x, d_out, (n, m) = (
                target.normal(24, 2),
                target.normal(24, 2).detach(),
                (draw.randrange(4), draw.randrange(5)),
            )
            options = {"causal": draw.random() < 0.5, "scale": draw.choice((None, 0.01))}
            if action == "fake":
                with FakeTensorMode(allow_non_fake_inputs=True) as mode:
                    target.attention(*[mode.from_tensor(x)] * 3, seqs=reused.seqs[n], mask=reused.masks[m], **options)
                continue
            with draw.choice(modes)():
                out = target.attention(x, x, x, seqs=reused.seqs[n], mask=reused.masks[m], **options)
            seqs, fresh_masks = reused.afresh()
            inputs = Inputs(x, x, x, {"seqs": seqs[n], "mask": fresh_masks[m], **options}, d_out)
            if not any(seqs[n]._sides(x.device)[0].starts.diff().tolist()):
                continue
            exact = compare.run(reference.attention, inputs, torch.float64)
            assert is_close(out.detach(), exact["out"])
            if out.requires_grad:
                waiting.append((out, x, d_out, exact["dq"] + exact["dk"] + exact["dv"]))
