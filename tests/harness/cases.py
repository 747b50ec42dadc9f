"""The cases that every backend is held to: `CASES` by name, and `random_case` by seed.

A named case works at any head dim and dtype: `case.at(dim=512, dtype=torch.float16)`.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any

import torch

from anyattn import Sequences

from .drawing import MASKS, SCORES, SELECTIONS, STORAGES, STRIDES, Case

_LONG = (150,)  # more than one tile of most kernels
_DOCUMENTS = (70, 1, 0, 131, 17)
_GROUPED: dict[str, Any] = {"heads": 4, "kv_heads": 2}

_LIST = [
    # Shapes and bands
    Case("plain"),
    Case("one_token", (1,)),
    Case("causal", _LONG, causal=True),
    Case("causal_whole_tiles", (256,), causal=True, heads=1, kv_heads=1),
    Case("more_keys", (40, 40), (150, 150)),
    Case("causal_more_keys", (2,), (5,), causal=True),
    Case("causal_chunk_of_prefill", (70,), (200,), causal=True),
    Case("causal_more_queries", _LONG, (40,), causal=True),
    Case("grouped", (70, 70), causal=True, heads=6, kv_heads=2),
    Case("one_kv_head", heads=3, kv_heads=1),
    Case("value_dim", causal=True, value_dim=40),
    Case("window_left", (200,), window=(30, 0)),
    Case("window_both", _LONG, (170,), window=(70, 9), **_GROUPED),
    Case("window_right", (70,), window=(None, 2)),
    Case("window_diagonal", (12,), window=(0, 0)),
    Case("window_and_causal", (70,), causal=True, window=(3, 20)),
    Case("top_left", (70,), _LONG, masks=("top_left",)),
    Case("off_diagonal", (70,), masks=("off_diagonal",)),
    Case("lse_gradient", (70, 70), (50, 50), causal=True, lse_grad=True),
    Case("deterministic", _LONG, causal=True, deterministic=True, **_GROUPED),
    # Storage
    Case("packed", _DOCUMENTS, storage="packed", causal=True, heads=2, kv_heads=1),
    Case("packed_full", _DOCUMENTS, storage="packed", lse_grad=True),
    Case("packed_window", _DOCUMENTS, storage="packed", window=(20, 0), **_GROUPED),
    Case("packed_unequal", (5, 70, 30), (80, 9, 30), storage="packed", causal=True),
    Case("packed_empty_sides", (0, 5, 4), (7, 5, 0), storage="packed", heads=4, kv_heads=1),
    Case("packed_empty_first", (0, 0, 127), (0, 1, 253), storage="packed", heads=1, kv_heads=1),
    Case("packed_many", (2, 3, 2, 2, 3, 1, 3, 2) * 2, storage="packed", causal=True, heads=1, kv_heads=1),
    Case("packed_tail", (4, 6), storage="tail", causal=True),
    Case("gaps", (9, 5, 70), storage="gaps", causal=True, lse_grad=True),
    Case("padded", (30, 70, 0, 9), storage="padded", causal=True),
    Case("padded_unequal", (30, 7, 20), (3, 70, 0), storage="padded", lse_grad=True),
    # Decoding
    Case("decode", (1, 1), (300, 300), causal=True, **_GROUPED),
    Case("decode_unused_cache", (1, 1, 1), (1, 33, 128), storage="padded", **_GROUPED),
    Case("decode_window", (4, 4), (200, 70), storage="padded", window=(50, 0), **_GROUPED),
    Case("decode_large_logits", (1,) * 4, (300, 9, 170, 64), storage="padded", heads=14, data="logits_2500"),
    Case("paged_decode", (1, 1, 1), (1, 33, 150), storage="paged", **_GROUPED),
    Case("paged_odd_size", (3, 3), (70, 20), storage="paged", page_size=7, causal=True),
    Case("paged_prefill", (70, 1, 9), (100, 40, 9), storage="packed_paged", causal=True),
    # Masks
    Case("prefix", (70, 70), masks=("prefix",)),
    Case("chunks", _LONG, causal=True, masks=("chunks",)),
    Case("spans", (70, 70), masks=("spans",)),
    Case("spans_packed", (70, 30, 50), storage="packed", masks=("spans",)),
    Case("intervals", (70, 70), (90, 90), masks=("intervals",)),
    Case("blocks", (200,), masks=("blocks",), block_size=(64, 64)),
    Case("blocks_small", (70,), (50,), causal=True, masks=("blocks",)),
    Case("predicate", masks=("predicate",), **_GROUPED),
    Case("either", _LONG, (170,), masks=("either",)),
    Case("neither", (70, 30), (50, 90), storage="packed", masks=("neither",), **_GROUPED),
    Case("bool_mask", (43, 43), (70, 70), bool_mask="bhqk", **_GROUPED),
    Case("bool_mask_of_keys", causal=True, bool_mask="b11k"),
    Case("bool_mask_packed", (30, 41), storage="packed", bool_mask="qk"),
    Case("masks_together", (70, 70), window=(40, 5), masks=("prefix", "blocks"), bool_mask="1hqk"),
    # Scores
    Case("scale", scale=0.03),
    Case("scale_zero", causal=True, scale=0.0),
    Case("scale_negative", causal=True, scale=-0.1),
    Case("softcap", (70,), causal=True, softcap=5.0, data="logits_50"),
    Case("alibi", (70, 70), (90, 90), causal=True, alibi="h", **_GROUPED),
    Case("alibi_by_sequence", (30, 70), (50, 40), storage="packed", alibi="bh"),
    Case("sinks", (70, 70), window=(9, 0), sinks=True, **_GROUPED),
    Case("sinks_without_keys", (30, 9, 4), (20, 0, 4), storage="gaps", causal=True, sinks=True, lse_grad=True),
    Case("bias", (43, 43), bias="bhqk", **_GROUPED),
    Case("bias_fixed", (70,), causal=True, bias="1hqk", bias_grad=False),
    Case("bias_over_batch", (17,) * 3, bias="1hqk"),
    Case("bias_of_keys", (17,) * 3, bias="b11k"),
    Case("bias_rank_2", (70,) * 2, causal=True, bias="qk"),
    Case("bias_infinite", bias="bhqk", data="infinite_bias"),
    Case("score_table", (70, 70), causal=True, score="table", **_GROUPED),
    Case("score_fixed", (70, 30), storage="packed", score="temperature", score_grad=False),
    Case("score_temperature", (43, 20), storage="padded", score="temperature", bias="1hqk", deterministic=True),
    Case("score_curved", _LONG, causal=True, score="curved", softcap=4.0),
    Case("score_hiding", (70,), score="hiding", lse_grad=True),
    Case("dropout", (65, 65), dropout=0.1, **_GROUPED),
    Case("dropout_causal", (130,), causal=True, dropout=0.1),
    Case("dropout_all", (9,), dropout=1.0),
    Case(
        "everything",
        (40, 70),
        (60, 70),
        storage="gaps",
        window=(50, 3),
        masks=("chunks",),
        bool_mask="qk",
        bias="1hqk",
        softcap=3.0,
        alibi="bh",
        sinks=True,
        dropout=0.2,
        lse_grad=True,
        **_GROUPED,
    ),
    # Memory layouts
    *(Case(f"strides_{strides}", causal=True, strides=strides, upstream=strides) for strides in STRIDES[1:]),
    Case("upstream_transposed", (32, 32), upstream="heads_first", **_GROUPED),
    Case("upstream_of_sum", (32, 32), upstream="sum", **_GROUPED),
    # Values
    Case("gemma_scale", (70, 130), storage="packed", causal=True, scale=1.0, heads=2, kv_heads=1, data="rms"),
    Case("offset_keys", (256,), data="offset"),
    Case("offset_keys_causal", (256,), causal=True, data="offset"),
    Case("very_negative_logits", (192,), causal=True, data="very_negative"),
    Case("very_negative_logits_tail", (70,), bool_mask="qk", data="very_negative"),
    Case("large_logits", (64,), data="logits_2500"),
]
CASES = {case.name: case for case in _LIST}

# Few queries and enough keys that a tile's keys are split.
SPLIT = {
    "one_long": Case("", (1,), (2100,), heads=4, kv_heads=1),
    "ragged": Case("", (2, 1, 0, 3), (1700, 40, 600, 530), "padded", causal=True, sinks=True, heads=3, kv_heads=1),
    "mixed": Case("", (70, 1, 1), (900, 1300, 5), "packed", window=(800, 0), heads=1, kv_heads=1),
    "in_order": Case("", (1, 2), (1100, 700), "padded", deterministic=True, data="logits_2500", **_GROUPED),
}

LATENT = Case("", (1, 2), (1100, 70), "paged", 64, heads=16, kv_heads=1, dim=576, value_dim=512, latent=True)

# A server's calls: heads that share a tile, whole pages and parts of one, split keys and empty shares.
_PAGED = {"storage": "packed_paged", "page_size": 64, "causal": True}
SERVED = {
    "mixed": Case("", (150, 1, 0, 3), (300, 131, 70, 2), heads=4, kv_heads=1, sinks=True, **_PAGED),
    "window": Case("", (45, 2), (333, 200), heads=7, kv_heads=1, window=(100, 0), **_PAGED),
    "ragged": Case("", (1, 20), (2100, 30), heads=6, kv_heads=2, sinks=True, **_PAGED),
    "many_heads": Case("", (2, 2), (1100, 64), "paged", 128, heads=128, kv_heads=1, causal=True),
    "empty_shares": Case("", (1300,), (1300,), heads=1, kv_heads=1, **_PAGED),
    "chunk": Case("", (40,), (1500,), causal=True, heads=4, kv_heads=1, strides="heads_first"),
    "padded_chunk": Case("", (5, 33), (1200, 700), "padded", window=(900, 3), heads=2, kv_heads=2),
}
# More sequences than a warp looks at together, with tasks of every size.
CROWD = Case("", (1,) * 70, tuple(2000 // (1 + 37 * n % 70) for n in range(70)), heads=2, kv_heads=1, **_PAGED)


def cached(case: Case, n: int) -> Case:
    """With k and v in float8, and their scales in each of the forms by turns."""
    cache = torch.float8_e5m2 if n % 4 == 3 else torch.float8_e4m3fn
    return case.at(cache=cache, kv_scale=("bh", "numbers", "h", "", None)[n % 5])


def many_short(name: str, rows: int, columns: int, batch: int, **changes: Any) -> Case:
    """The options of a named case, on whole batch rows in which each head has its own keys."""
    lengths = {"q_lens": (rows,) * batch, "kv_lens": (columns,) * batch, "storage": "dense"}
    return CASES[name].at(**{**lengths, "kv_heads": CASES[name].heads, "deterministic": False, **changes})


def selecting(case: Case, n: int) -> Case:
    """With `masks.selected` too: shared lists, one for each KV head, or both masks at once."""
    return case.at(masks=(*case.masks, *(SELECTIONS[:1], SELECTIONS[1:], SELECTIONS)[n % 3]))


# Pairs of head dim and value dim that libraries have refused or got wrong.
HEAD_DIMS = (*((dim, dim) for dim in (1, 3, 40, 72, 96, 160, 257, 384, 512, 1024)), (192, 128), (576, 512), (64, 200))

# For 100 packed queries. Keys have as many tokens, in 4 pages if there are pages.
BAD_LENGTHS = {
    "decreasing": {"q_offsets": [0, 90, 20, 100]},
    "past_the_end": {"q_offsets": [0, 50, 1 << 28]},
    "one_past_the_keys": {"q_offsets": [0, 50, 100], "kv_offsets": [0, 50, 101]},
    "wraps_round_in_32_bits": {"q_offsets": [0, (1 << 32) + 50, 100]},
    "negative": {"q_offsets": [-(1 << 28), 50, 100]},
    "used_beyond_its_slot": {"q_offsets": [0, 50, 100], "q_used": [1 << 28, 70]},
    "negative_use": {"q_offsets": [0, 50, 100], "kv_used": [50, -1]},
    "cache_beyond_its_pages": {"q_offsets": [0, 1, 2], "kv_used": [1 << 20, 3], "pages": [[0, 1], [2, 3]]},
    "page_out_of_range": {"q_offsets": [0, 1, 2], "kv_used": [40, 40], "pages": [[0, 1 << 28], [-5, 3]]},
}


def with_bad_lengths(name: str, device: str, dim: int) -> tuple[torch.Tensor, torch.Tensor, Sequences]:
    """q, k and `seqs`."""
    given: dict[str, Any] = {key: torch.tensor(values, device=device) for key, values in BAD_LENGTHS[name].items()}
    q = torch.randn(100, 2, dim, dtype=torch.bfloat16, device=device, requires_grad=True)
    return q, q.view(4, 25, 2, dim) if "pages" in given else q, Sequences.from_offsets(**given)


def random_case(
    seed: int,
    *,
    dims: Sequence[int] = (1, 3, 8, 16, 40, 64, 72, 96, 128, 160, 256, 257, 384, 512),
    dtypes: Sequence[torch.dtype] = (torch.float16, torch.bfloat16, torch.float32),
    longest: int = 300,
    rarity: float = 0.15,
    alike: int = 1,
) -> Case:
    """A valid case. `rarity` is the chance of each option beyond bands, packing, grouped heads and strides.

    Each run of `alike` seeds shares its dtype, head dims and choice of options, and so most of its compiled kernels.
    """
    kind, draw = random.Random(f"kind {seed // alike}"), random.Random(seed)

    def maybe(*values: Any, chance: float = rarity) -> Any:
        return kind.choice(values) if kind.random() < chance else None

    def length() -> int:
        edges = [n for n in (1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 256) if n <= longest]
        return draw.choice(edges) if draw.random() < 0.3 else draw.randint(1, longest)

    storage = maybe(*STORAGES[3:], chance=2 * rarity) or kind.choice(STORAGES[:3])
    count = draw.randint(1, 4)

    def lengths() -> tuple[int, ...]:
        if storage == "dense":
            return (length(),) * count
        return (*(length() * (draw.random() > 0.1) for _ in range(count - 1)), length())

    def shape() -> str:
        return "".join(letter if kind.random() < 0.6 else "1" for letter in "bhqk")[kind.choice((0, 0, 1, 2)) :]

    decoding, kv_heads = kind.random() < 0.15, draw.randint(1, 3)
    edges = (None, 0, 1, draw.randint(0, longest), draw.randint(0, longest // 4))
    return Case(
        f"random_{seed}",
        (draw.randint(1, 4),) * count if decoding else lengths(),
        lengths() if decoding or draw.random() < 0.4 else None,
        storage,
        page_size=(1, 7, 16, 64)[seed // alike % 4] if "paged" in storage else Case.page_size,
        heads=kv_heads * draw.choice((1, 1, 2, 3, 4)),
        kv_heads=kv_heads,
        dim=kind.choice(dims),
        value_dim=maybe(*dims),
        dtype=kind.choice(dtypes),
        causal=draw.random() < 0.5,
        window=(draw.choice(edges), draw.choice(edges)) if draw.random() < 0.3 else None,
        masks=tuple(name for name in MASKS if kind.random() < rarity / 3),
        block_size=((5, 8), (16, 24), (64, 64))[seed // alike % 3],
        bool_mask=maybe(shape()),
        bias=maybe(shape()),
        bias_grad=kind.random() < 0.7,
        scale=maybe(0.01, 0.05, -0.05),
        softcap=maybe(1.5, 30.0),
        alibi=maybe("h", "bh"),
        sinks=kind.random() < rarity,
        dropout=maybe(0.1, 0.5) or 0.0,
        deterministic=kind.random() < 0.2,
        lse_grad=kind.random() < 0.2,
        strides=maybe(*STRIDES, chance=0.5) or "contiguous",
        upstream=maybe(*STRIDES, "sum", chance=0.3) or "contiguous",
        score=maybe(*SCORES),
        seed=seed,
    )
