"""`masks.picture` against the keys that `attention` really gives weight to."""

import pytest
import torch

import anyattn
from anyattn import Sequences, masks

INDEX = torch.arange(24)
RANDOM = torch.rand(2, 3, 24, 24, generator=torch.Generator().manual_seed(0)) < 0.5
RESTARTING = torch.stack((INDEX % 10, INDEX % 7))


def drawn(*arguments, **options):
    lines = masks.picture(*arguments, **options).splitlines()
    return torch.tensor([[".+#".index(cell) for cell in line.split()] for line in lines[:-3]]), lines[-3:]


@pytest.mark.parametrize(
    ("mask", "options"),
    [
        (None, {}),
        (None, {"causal": True, "window": (5, 0)}),
        (RANDOM, {}),
        (masks.blocks(RANDOM[0, :, :3, :6], (8, 4)) | ~masks.band(3, 3), {}),
        (masks.prefix(torch.tensor([3, 9])) & masks.chunks(12), {}),
        (masks.spans(RESTARTING // 3, left=4) | masks.intervals(INDEX // 2, INDEX // 2 + 2), {}),
        (masks.predicate(lambda b, h, i, j: (i + j + b) % (h + 2) == 0), {}),
        (masks.predicate(lambda b, h, i, j: torch.isin(i + j + h, INDEX[::3])), {}),
        (masks.prefix(4), {"seqs": Sequences.from_padding(q_used=[20, 11], kv_starts=[2, 0], kv_used=[20, 15])}),
        (None, {"causal": True, "seqs": Sequences.from_positions(RESTARTING)}),
        (masks.prefix(2), {"seqs": Sequences.from_positions(RESTARTING)}),
        (None, {"causal": True, "seqs": Sequences.from_mask(RANDOM[:, 0, 0])}),
    ],
)
def test_each_score_is_as_in_attention(mask, options):
    q, v = torch.zeros(2, 24, 3, 1), torch.eye(24)[None, :, None].expand(2, 24, 3, 24)
    seen = anyattn.attention(q, q, v, mask=mask, **options) > 0
    for batch, head in ((0, 0), (1, 2)):
        assert torch.equal(drawn(mask, 24, batch=batch, head=head, **options)[0], seen[batch, :, head] * 2)


def test_packed_sequences_with_more_keys_than_queries():
    seqs = Sequences.from_lengths([3, 0, 6], [8, 2, 12])
    seen = anyattn.attention(
        torch.zeros(10, 1, 1), torch.zeros(24, 1, 1), torch.eye(24)[:, None], seqs=seqs, causal=True
    )
    assert torch.equal(drawn(None, 10, 24, seqs=seqs, causal=True)[0], (seen[:, 0] > 0) * 2)


def test_paged_keys():
    seqs = Sequences.from_padding(kv_used=[5, 7], pages=torch.tensor([[4, 0], [2, 9]], dtype=torch.int32))
    assert drawn(None, 2, 8, seqs=seqs, causal=True, batch=1)[0].tolist() == [[2] * 6 + [0] * 2, [2] * 7 + [0]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_cells_and_tiles_with_ragged_edges_over_several_blocks(device):
    reach = torch.arange(1300, device=device) // 3
    shades, lines = drawn(masks.predicate(lambda b, h, i, j: (i - j).abs() < reach[i]), 1300, 2111, cells=9, tile=100)
    keep = (torch.arange(1300)[:, None] - torch.arange(2111)).abs() < reach.cpu()[:, None]
    assert shades.tolist() == [[int(x.any()) + int(x.all()) for x in row.split(235, 1)] for row in keep.split(145)]
    skipped = torch.tensor([not x.any() for row in keep.split(100) for x in row.split(100, 1)])
    assert lines == [
        "A cell is 145 x 235 of 1300 x 2111 scores: # all visible, + some, . none",
        f"{keep.float().mean():.0%} of scores are visible",
        f"{skipped.float().mean():.0%} of 100 x 100 tiles are skipped",
    ]


def test_a_share_is_never_rounded_to_none_or_all():
    lines = drawn(masks.band(0, 0), 300, tile=1)[1]
    assert lines[1:] == ["<1% of scores are visible", ">99% of 1 x 1 tiles are skipped"]


def test_no_step_holds_every_score():
    sizes = []

    def keep(b, h, i, j):
        sizes.append(torch.broadcast_shapes(i.shape, j.shape).numel())
        return i >= j

    assert drawn(masks.predicate(keep), 3072)[1][2] == "48% of 128 x 128 tiles are skipped"
    assert max(sizes) == 1 << 20


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"q_len": 0}, ValueError, "q_len is 0"),
        ({"kv_len": 2.5}, TypeError, "kv_len is 2.5"),
        ({"kv_len": 25}, ValueError, "mask has shape"),
        ({"batch": 2}, ValueError, "batch is 2; it must be below 2"),
        ({"head": 3}, ValueError, "head is 3; it must be below 3"),
        ({"tile": 2000}, ValueError, "tile is 2000"),
        ({"seqs": [24]}, TypeError, "seqs is a list"),
        ({"mask": lambda b, h, i, j: i > j}, TypeError, "mask is a function"),
    ],
)
def test_bad_arguments_are_named(options, error, text):
    with pytest.raises(error, match=text):
        masks.picture(**{"mask": RANDOM, "q_len": 24, **options})
