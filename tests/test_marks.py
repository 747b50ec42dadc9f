"""`Sequences.from_mask` and `Sequences.from_positions`, against the dense mask that they stand for."""

import pickle
import random

import pytest
import torch

import anyattn
from anyattn import Sequences, _ops, masks
from anyattn._device import CARDS
from anyattn._features import marks
from anyattn._features.tracing import COMPILES
from anyattn._problem import Feature, problem_of

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(params=["read by the host", "left on the device"])
def reading(request, monkeypatch):
    """The second is what marks on a GPU and in a graph get. It is given little room, so that some rows overflow."""
    if request.param == "left on the device":
        monkeypatch.setattr(marks, "is_plainly_eager", lambda: False)
        monkeypatch.setattr(marks, "_SPARE_DOCUMENTS", 3)


def drawn_keep(rng, batch, length):
    def row():
        first, end = rng.choice([0, rng.randint(0, length)]), rng.choice([length, rng.randint(0, length)])
        holes = rng.choice([0, 0, 0, 0.3])
        return [int(first <= n < end and rng.random() >= holes) for n in range(length)]

    return torch.tensor([row() for _ in range(batch)])


def documents(positions):
    """Each token's index in its document, and whether two tokens share one."""
    index = torch.zeros_like(positions)
    for n in range(1, positions.shape[1]):
        index[:, n] = (index[:, n - 1] + 1) * (positions[:, n] == positions[:, n - 1] + 1)
    start = torch.arange(positions.shape[1]) - index
    return index, start[:, :, None] == start[:, None, :]


def drawn(rng, device):
    """Arguments of `attention`, and which keys each query sees under them."""
    batch, columns = rng.randint(1, 3), rng.randint(1, 20)
    kind = rng.choice(["tokens", "keys", "positions", "both"])
    rows = (
        rng.choice([columns, rng.randint(1, columns + 3 * (kind == "keys"))]) if kind in ("tokens", "keys") else columns
    )
    keep, seen = drawn_keep(rng, batch, columns), torch.ones(batch, rows, columns, dtype=torch.bool)
    options = dict(causal=rng.random() < 0.5, window=rng.choice([None, None, (3, None), (2, 1)]))
    if kind != "positions":
        seen &= keep.bool()[:, None]
    if kind == "tokens":
        seen &= keep.bool()[:, columns - rows :, None]
    if kind in ("tokens", "keys"):
        options["seqs"] = Sequences.from_mask(keep.to(device), keys_only=kind == "keys")
    else:
        steps = [[rng.choice([1] * 6 + [0, -3, 2]) for _ in range(columns)] for _ in range(rng.choice([1, batch]))]
        positions = torch.tensor(steps).cumsum(1)
        options["seqs"] = Sequences.from_positions(
            positions.to(device), keep=keep.to(device) if kind == "both" else None
        )
        index, together = documents(positions)
        seen &= together
        if rng.random() < 0.2:
            options["mask"] = masks.chunks(3)
            seen &= index[:, :, None] // 3 == index[:, None, :] // 3
    if "mask" not in options and rng.random() < 0.2:
        dense = torch.rand(seen.shape) < 0.8
        options["mask"], seen = dense[:, None].to(device), seen & dense
    distance = torch.arange(columns) - torch.arange(columns - rows, columns)[:, None]
    left, right = options["window"] or (columns, None)
    seen &= (distance >= -left) & (distance <= (0 if options["causal"] else 99 if right is None else right))
    return options, seen.to(device)


def operands(batch, rows, columns, device="cpu", dtype=torch.float32):
    shapes = (batch, rows, 2, 16), (batch, columns, 1, 16), (batch, columns, 1, 16)
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


def assert_sees(seen, attend, inputs, tolerance=1e-4):
    q, k, v = (x.double().transpose(1, 2) for x in inputs)
    scores = (q @ k.mT / 4).masked_fill(~seen[:, None], -1e30)
    right = ((scores.softmax(-1) * seen[:, None]) @ v).transpose(1, 2)
    found, lse = attend(*inputs)
    assert found.is_contiguous()
    used = seen.any(-1)[:, None].expand_as(lse)
    assert (lse[~used] == -torch.inf).all()
    weights = torch.randn_like(found)
    pairs = [(found, right), (lse[used], scores.logsumexp(-1)[used])]
    pairs += zip(*(torch.autograd.grad((x * weights).sum(), inputs) for x in (found, right)))
    for mine, theirs in pairs:
        assert (mine - theirs).norm() <= tolerance * (theirs.norm() + 1)


def test_any_marks_show_the_keys_of_their_dense_mask(reading):
    for seed in range(150):
        torch.manual_seed(seed)
        options, seen = drawn(random.Random(seed), "cpu")
        assert_sees(seen, lambda *qkv: anyattn.attention(*qkv, return_lse=True, **options), operands(*seen.shape))  # noqa: B023


@pytest.mark.gpu
@pytest.mark.plain_memory
@pytest.mark.parametrize("kind", ["tokens", "keys", "positions", "both"])
def test_marks_on_a_gpu_need_no_synchronisation_and_a_graph_follows_them(kind):
    rng, length = random.Random(0), 300
    keep, positions = torch.ones(3, length, dtype=torch.long).cuda(), torch.arange(length).repeat(3, 1).cuda()
    seqs = Sequences.from_mask(keep, keys_only=kind == "keys")
    if kind in ("positions", "both"):
        seqs = Sequences.from_positions(positions, keep=keep if kind == "both" else None)
    inputs = operands(3, length, length, "cuda", torch.bfloat16)

    def attend(*qkv):
        return anyattn.attention(*qkv, seqs=seqs, causal=True, return_lse=True)

    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        attend(*inputs)
        with torch.cuda.graph(graph):  # a synchronisation would raise
            replayed = attend(*inputs)[0]
    for period in (300, 70, 2):
        keep.copy_(drawn_keep(rng, 3, length))
        positions.copy_(torch.arange(length) % torch.tensor([[110], [period], [200]]))
        seen = torch.ones(3, length, length, dtype=torch.bool, device="cuda").tril()
        seen &= True if kind == "positions" else keep.bool()[:, None]
        seen &= keep.bool()[:, :, None] if kind == "tokens" else True
        seen &= documents(positions.cpu())[1].cuda() if kind in ("positions", "both") else True
        assert_sees(seen, attend, inputs, 1e-2)
        graph.replay()
        torch.testing.assert_close(replayed, attend(*inputs)[0].detach())


@pytest.mark.parametrize("keys_only", [False, True])
def test_padding_and_packing_reach_the_kernels_as_lengths(keys_only, reading, monkeypatch):
    calls, attend = [], _ops.attend
    monkeypatch.setattr(_ops, "attend", lambda call, lse: calls.append(call) or attend(call, lse))
    keep, positions = torch.tensor([[0, 0, 1, 1, 1, 0], [1, 1, 1, 1, 0, 0]]), torch.tensor([0, 1, 2, 3, 0, 1])
    for seqs in (
        Sequences.from_mask(keep, keys_only=keys_only),
        Sequences.from_positions(positions, keep=keep if keys_only else None),
    ):
        calls.clear()
        anyattn.attention(*operands(2, 6, 6), seqs=seqs, causal=True, window=(2, 0))
        assert problem_of(calls[0], CARDS["h100"], False).features <= {Feature.BAND, Feature.PACKED, Feature.PADDED}
        assert not any(call.q_used.any() for call in calls[1:])


@pytest.mark.skipif(torch.__version__ < "2.4", reason="searchsorted takes no meta tensors")
def test_explain_plans_the_part_that_takes_lengths():
    q, positions = torch.empty(4, 4096, 8, 128, dtype=torch.bfloat16, device="meta"), torch.empty(4, 4096).long()
    plan = str(anyattn.explain(q, q, q, seqs=Sequences.from_positions(positions.to("meta")), device="h100"))
    assert "packed sequences" in plan
    assert "span mask" not in plan


@on_each_device
def test_nan_in_padding_stays_there(device, reading):
    keep = torch.tensor([[0, 1, 1, 1, 0, 0], [0, 0, 0, 0, 0, 0]], device=device).bool()
    inputs = [
        x.detach().masked_fill(~keep[..., None, None], torch.nan).requires_grad_() for x in operands(2, 6, 6, device)
    ]
    out = anyattn.attention(*inputs, seqs=Sequences.from_mask(keep))
    for x in (out, *torch.autograd.grad(out.sum(), inputs)):
        assert x.isfinite().all()
        assert not x[~keep].any()


@on_each_device
def test_each_call_follows_the_tensor_and_its_backward_does_not(device, reading):
    positions, keep = (torch.tensor([x], device=device) for x in ([0, 1, 0, 1, 2, 3], [1, 1, 0, 1, 1, 0]))
    keep, inputs = keep.bool(), operands(1, 6, 6, device)
    seqs = pickle.loads(pickle.dumps(Sequences.from_positions(positions, keep=keep)))
    positions, keep = seqs._marks.positions, seqs._marks.keep

    def attend_and_refill(*qkv):
        found = anyattn.attention(*qkv, seqs=seqs, return_lse=True)
        positions.data.copy_(positions.roll(2))
        keep.data.copy_(keep.roll(1))
        return found

    for _ in range(3):
        assert_sees(documents(positions.cpu())[1].to(device) & keep[:, None], attend_and_refill, inputs)


def test_one_row_of_documents_may_have_no_batch(reading):
    q, k, v = (x[0] for x in operands(1, 7, 7))
    found = anyattn.attention(q, k, v, seqs=Sequences.from_positions(torch.arange(7) % 4), return_lse=True)
    torch.testing.assert_close(found, anyattn.attention(q, k, v, seqs=Sequences.from_lengths([4, 3]), return_lse=True))


class Layer(torch.nn.Module):
    def forward(self, q, k, v, keep, positions):
        both = Sequences.from_mask(keep), Sequences.from_positions(positions, keep=keep)
        return [anyattn.attention(q, k, v, seqs=seqs, causal=True, return_lse=True) for seqs in both]


@pytest.mark.skipif(not COMPILES, reason="needs torch 2.4")
@pytest.mark.parametrize("tool", ["compile", "export"])
def test_one_graph_serves_any_marks(tool):
    def arguments(seed, length):
        positions = torch.arange(length) % torch.tensor([[7], [1 + seed]])
        return *operands(2, length, length), drawn_keep(random.Random(seed), 2, length), positions

    if tool == "compile":
        layer = torch.compile(Layer(), backend="aot_eager", fullgraph=True)
    else:
        lengths = [{1: torch.export.Dim("length", min=2, max=4096)}] * 5
        layer = torch.export.export(Layer(), arguments(0, 20), dynamic_shapes=lengths).module()
    for seed, length in enumerate([40, 40, 9, 33] if tool == "export" else [40] * 4):
        given = arguments(seed, length)
        torch.testing.assert_close(layer(*given), Layer()(*given))


@pytest.mark.parametrize(
    ("make", "shape", "words"),
    [
        (lambda: Sequences.from_mask(torch.ones(2, 6)), (2, 6, 6), "bool or integer tensor"),
        (lambda: Sequences.from_mask([[1, 1]]), (1, 2, 2), "keep is list"),
        (lambda: Sequences.from_mask(torch.ones(2, 1, 6, 6).bool()), (2, 6, 6), r"must be \[batch, length\]"),
        (lambda: Sequences.from_mask(torch.ones(2, 5).bool()), (2, 6, 6), "one entry a key"),
        (lambda: Sequences.from_mask(torch.ones(3, 6).bool()), (2, 6, 6), "one entry a key"),
        (lambda: Sequences.from_mask(torch.ones(2, 6).bool()), (2, 7, 6), "keys_only=True"),
        (lambda: Sequences.from_positions(torch.ones(6)), (1, 6, 6), "integer tensor"),
        (lambda: Sequences.from_positions(torch.ones(3, 1, 6).long()), (1, 6, 6), "rank"),
        (lambda: Sequences.from_positions(torch.arange(6)), (1, 2, 6), "as many queries as keys"),
    ],
)
def test_bad_marks_are_named(make, shape, words):
    with pytest.raises((TypeError, ValueError), match=words):
        anyattn.attention(*operands(*shape), seqs=make())


@pytest.mark.parametrize("shape", [(0, 4, 4), (2, 0, 0)])
def test_empty_batches(shape, reading):
    marked = torch.ones(shape[:2], dtype=torch.long)
    for seqs in (Sequences.from_mask(marked), Sequences.from_positions(marked)):
        assert anyattn.attention(*operands(*shape), seqs=seqs).shape == (*shape[:2], 2, 16)
