"""What the benchmarks run: a `Workload` is a call described without tensors, and `GROUPS` holds the named ones."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

import torch

from .._device import CARDS

PATTERNS = ("spans", "blocks", "prefix", "nearby")  # the masks that are more than a band
MASKS = ("causal", "full", *PATTERNS)


class Kind(str, enum.Enum):
    STEP = "step"  # forward, and forward plus backward
    FORWARD = "forward"  # forward only, against the peers
    DECODE = "decode"  # forward only, against the rate of a device copy
    HOST = "host"  # the host's time for one warm call
    FIRST = "first"  # the first step of a new process, with an empty cache and with a full one


class Workload(NamedTuple):
    name: str
    lengths: tuple[int, ...]  # of each sequence's keys. Equal lengths make a batch; unequal ones are packed
    heads: int
    kv_heads: int
    dim: int
    dtype: str = "bfloat16"
    mask: str = "causal"  # one of MASKS
    window: int | None = None  # keys to the left of the diagonal
    value_dim: int | None = None
    softcap: float | None = None
    alibi: bool = False
    bias: bool = False  # one for all sequences, with its gradient
    deterministic: bool = False
    scale: float | None = None
    normalised: bool = False  # q and k have an RMS of 1 along the head dim
    queries: int | tuple[int, ...] | None = None  # of each sequence, if not one a key. A tuple is packed, over pages
    page_size: int | None = None
    kind: Kind = Kind.STEP
    padded: bool = False  # a bool mask hides up to half of each sequence's keys, at its end
    dropout: float = 0.0
    card: str | None = None  # of CARDS: anyattn plans for it, and the card at hand stands in
    sinks: bool = False  # with their gradient
    latent: bool = False  # v is a view of k's first columns, and k's gradient includes v's
    chosen: int | None = None  # keys that each query lists for each KV head. It takes one length and a full mask
    quantize: bool = False  # forward only
    float8: bool = False  # k and v are stored in e4m3, with a scale for each KV head. Forward only

    @property
    def packed(self) -> bool:
        return isinstance(self.queries, tuple) or len(set(self.lengths)) > 1

    @property
    def q_lengths(self) -> tuple[int, ...]:
        return (self.queries,) * len(self.lengths) if isinstance(self.queries, int) else self.queries or self.lengths

    @property
    def learned(self) -> list[str]:
        """The keywords of the tensors that follow q, k and v among the inputs."""
        return [name for name in ("bias", "sinks") if getattr(self, name)]

    @property
    def gradients(self) -> list[str]:
        """The names of a step's results after the output."""
        return [f"d{name}" for name in ("q", "k", *(() if self.latent else ("v",)), *self.learned)]

    @property
    def trains(self) -> bool:
        return self.kind in (Kind.STEP, Kind.FIRST)

    @property
    def out_dim(self) -> int:
        return self.value_dim or self.dim

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def batch(self) -> int:
        return 1 if self.packed else len(self.lengths)

    @property
    def columns(self) -> int:
        """Keys in one batch row. Those in pages are numbered as if they were not."""
        return sum(self.lengths) if self.packed else self.lengths[0]

    @property
    def rows(self) -> int:
        """Queries stored in one batch row."""
        return sum(self.q_lengths) if self.packed else self.q_lengths[0]

    @property
    def listed(self) -> int:
        """The length of each query's list of keys, which has no repeats."""
        return min(self.chosen or 0, self.columns)

    @property
    def cache_bytes(self) -> int:
        width = self.dim if self.latent else self.dim + self.out_dim
        size = 1 if self.float8 else torch.finfo(self.torch_dtype).bits // 8
        return sum(self.lengths) * self.kv_heads * width * size

    @property
    def read_bytes(self) -> int:
        """What a call needs of the cache. Each query reads its own choice of keys."""
        return self.cache_bytes // self.columns * self.rows * self.listed if self.chosen else self.cache_bytes

    def __str__(self) -> str:
        count = len(self.lengths)
        size = f"{count} documents, {self.columns} tokens" if self.packed else f"{count} x {self.columns} tokens"
        dims = str(self.dim) if self.out_dim == self.dim else f"{self.dim}/{self.out_dim}"
        facts = [size, f"{self.heads}/{self.kv_heads} heads x {dims}", self.dtype, self.mask]
        for name in ("window", "softcap", "scale", "queries", "page_size", "chosen"):
            if (value := getattr(self, name)) is not None:
                amount = f"{sum(value)} in all" if isinstance(value, tuple) else value
                facts.append(f"{name.replace('_', ' ')} {amount}")
        switches = "alibi", "bias", "sinks", "latent", "deterministic", "normalised", "padded", "quantize"
        facts += [name for name in switches if getattr(self, name)]
        if self.float8:
            facts.append("float8 cache")
        if self.dropout:
            facts.append(f"dropout {self.dropout}")
        if self.card:
            facts.append(f"stand-in for the {CARDS[self.card]}")
        return ", ".join(facts)


DOCUMENTS = (8192, 5021, 4096, 3333, 2900, 2048, 1777, 1500, 1200, 1024, 700, 512, 300, 129, 35, 1)

_WIDE = (
    Workload("gemma-32k-512", (32768,), 16, 2, 512),
    Workload("gemma-packed-512", DOCUMENTS, 16, 2, 512),
    Workload("gemma-rank-512", (5743, 5120, 4801, 4333), 2, 1, 512),
    Workload("full-512", (8192,), 32, 32, 512, mask="full"),
)
_NARROW = (
    Workload("gemma-window-256", DOCUMENTS, 16, 8, 256, window=1023),
    Workload("causal-256", (8192,) * 2, 8, 8, 256),
    Workload("mistral-packed", DOCUMENTS, 32, 32, 128, "float16"),
    Workload("causal-128", (8192,) * 2, 32, 8, 128),
    Workload("full-128", (8192,) * 2, 16, 16, 128, mask="full"),
    Workload("short-128", (1024,) * 16, 16, 16, 128),
    Workload("causal-64", (8192,) * 2, 32, 32, 64),
)
_FLOAT32 = (
    Workload("gqa-fp32", (1024,), 32, 8, 128, "float32", "full"),
    Workload("long-fp32", (8192,), 32, 8, 128, "float32"),
    Workload("vae-fp32-512", (16384,), 1, 1, 512, "float32", "full"),
)
# The neighbours of the shapes above, which show whether speed belongs to those shapes alone.
_ODD = (
    Workload("odd-length-512", (16001,), 16, 2, 512),
    Workload("float16-512", DOCUMENTS, 16, 2, 512, "float16"),
    Workload("dim-384", DOCUMENTS, 16, 2, 384),
    Workload("dim-576-512", DOCUMENTS, 16, 2, 576, value_dim=512),
    Workload("odd-length-128", (8001,) * 2, 32, 8, 128),
    Workload("odd-heads-128", (8192,) * 2, 28, 4, 128),
    Workload("dim-72", (8192,) * 2, 32, 32, 72),
    Workload("dim-96", (8192,) * 2, 32, 32, 96),
    Workload("dim-192-128", (8192,) * 2, 16, 16, 192, value_dim=128),
    Workload("deterministic-128", (8192,) * 2, 32, 8, 128, deterministic=True),
)
_OPTIONS = (
    Workload("softcap", (4096,) * 4, 16, 16, 128, softcap=30.0),
    Workload("alibi", (4096,) * 4, 16, 16, 128, alibi=True),
    Workload("bias", (2048,) * 4, 16, 16, 128, mask="full", bias=True),
    Workload("spans", (4096,) * 4, 16, 16, 128, mask="spans", window=1023),
    Workload("blocks", (4096,) * 4, 16, 16, 128, mask="blocks"),
    Workload("prefix", (8192,) * 2, 16, 16, 128, mask="prefix"),
    Workload("nearby", (8192,) * 2, 16, 16, 128, mask="nearby"),
    Workload("spans-256", (8192,) * 2, 16, 8, 256, mask="spans", window=1023),
    Workload("t5-bias", (1024,) * 16, 12, 12, 64, mask="full", bias=True),
    Workload("bert-padded", (512,) * 64, 12, 12, 64, mask="full", padded=True),
    Workload("bert-dropout", (512,) * 64, 12, 12, 64, mask="full", padded=True, dropout=0.1),
)
_EVERYDAY = (
    Workload("vit-197", (197,) * 256, 12, 12, 64, mask="full"),
    Workload("beit-197", (197,) * 128, 12, 12, 64, mask="full", bias=True),
    Workload("dino-1370", (1370,) * 32, 16, 16, 64, mask="full"),
    Workload("cross-77", (77,) * 16, 10, 10, 64, mask="full", queries=4096),
    Workload("unet-40", (4096,) * 4, 8, 8, 40, mask="full"),
    Workload("video-32k", (32760,), 12, 12, 128, mask="full", kind=Kind.FORWARD),
    Workload("mla-192-128", (8192,), 32, 32, 192, value_dim=128),
    Workload("sinks-window-128", (8192,) * 2, 64, 8, 64, window=127, sinks=True),
    Workload("frames-16", (16,) * 8192, 8, 8, 64, mask="full"),
    Workload("swin-49", (49,) * 4096, 4, 4, 32, mask="full", bias=True),
    Workload("pair-bias-32", (384,) * 384, 4, 4, 32, mask="full", bias=True, padded=True),
    Workload("tokens-128", (128,) * 256, 16, 16, 128, mask="full"),
    Workload("tokens-256", (256,) * 128, 16, 16, 128, mask="full"),
    Workload("cross-128", (128,) * 16, 24, 24, 128, mask="full", queries=4096),
    Workload("cross-256", (256,) * 16, 24, 24, 128, mask="full", queries=4096),
    Workload("cross-300-72", (300,) * 16, 16, 16, 72, mask="full", queries=4096),
    Workload("cross-77-160", (77,) * 64, 8, 8, 160, mask="full", queries=1024),
    Workload("queries-64", (4096,) * 32, 16, 16, 64, mask="full", queries=64),
    Workload("dim-16", (4096,) * 8, 16, 16, 16, mask="full"),
)
_served = partial(Workload, heads=32, kv_heads=8, dim=128, kind=Kind.FORWARD)
_latent = partial(_served, kv_heads=1, dim=576, value_dim=512, latent=True, page_size=64)
_SERVING = (
    _served("chunk-128-of-64k", (65536,), queries=128),
    _served("draft-32-of-32k", (32768,) * 2, queries=32),
    _served("paged-prefill", (8192,) * 4, queries=(2048,) * 4, page_size=128),
    _served("paged-prefill-16", (8192,) * 4, queries=(2048,) * 4, page_size=16),
    _served("paged-prefill-1", (8192,) * 4, queries=(2048,) * 4, page_size=1),
    _served("paged-prefill-dim-64", (8192,) * 4, dim=64, queries=(2048,) * 4, page_size=128),
    _served("mixed-batch", (4096,) * 128, queries=(1024, *(1,) * 127), page_size=128),
    _served("ragged-decode", (65536, *(512,) * 31), queries=(1,) * 32, page_size=128),
    _latent("latent-decode-16", (8192,) * 128, heads=16, queries=1),
    _latent("latent-decode-64", (8192,) * 128, heads=64, queries=1),
    _latent("latent-decode-128", (8192,) * 128, heads=128, queries=2),
    _latent("ragged-latent", tuple(100 + 6311 * n % 16000 for n in range(128)), heads=128, queries=(1,) * 128),
)
# Each cache holds 1 GiB.
_DECODE = tuple(
    Workload(
        f"decode-{dim}-b{batch}-q{queries}" + ("-paged" if page_size else ""),
        (262144 // batch,) * batch,
        heads,
        kv_heads,
        dim,
        queries=queries,
        page_size=page_size,
        kind=Kind.DECODE,
    )
    for heads, kv_heads, dim in ((32, 8, 128), (16, 2, 512))
    for batch, queries, page_size in ((1, 1, None), (1, 4, 256), (64, 1, 16), (64, 4, None))
)
_LATENT = Workload("decode-576-512", (8192,) * 64, 16, 1, 576, value_dim=512, queries=1, page_size=64, kind=Kind.DECODE)
_sparse = partial(Workload, kv_heads=1, dim=576, value_dim=512, mask="full", queries=4096, latent=True, chosen=2048)
_SPARSE = (
    _sparse("top-2048-of-32k", (32768,), heads=64),
    _sparse("top-2048-grouped", (32768,), heads=64, kv_heads=4, dim=128, value_dim=None, latent=False),
    _sparse("top-2048-512", (32768,), heads=128, dim=512),
    _sparse("top-2048-decode", (16384,) * 128, heads=64, queries=1, page_size=64, kind=Kind.FORWARD),
)
_quantized = partial(Workload, kind=Kind.FORWARD, quantize=True)
_EIGHT = (
    _quantized("eight-video-32k", (32760,), 12, 12, 128, mask="full"),
    _quantized("eight-causal-16k", (16384,), 32, 32, 128),
    _quantized("eight-full-64", (16384,), 32, 32, 64, mask="full"),
    *(
        work._replace(name=f"{work.name}-float8", float8=True)
        for work in (*_DECODE, *(work for work in _SERVING if work.name == "paged-prefill"))
    ),
)
_OVERHEAD = (
    Workload("small-call", (128,), 8, 8, 64, kind=Kind.HOST),
    Workload("first-step-128", (2048,), 8, 2, 128, kind=Kind.FIRST),
    Workload("first-step-512", (1500, 548), 8, 2, 512, kind=Kind.FIRST),
)
_CPU = (
    Workload("cpu-causal", (4096,), 8, 8, 64, "float32"),
    Workload("cpu-packed", (1024, 768, 640, 512, 448, 384, 256, 64), 8, 8, 64, "float32"),
)
_ON_EACH_CARD = (
    Workload("packed-128", DOCUMENTS, 32, 32, 128, "float16"),
    Workload("causal-128", (4096,) * 2, 32, 32, 128, "float16"),
    Workload("causal-64", (2048,) * 8, 16, 16, 64, "float16"),
    Workload("window-256", DOCUMENTS, 8, 8, 256, "float16", window=1023),
    Workload("causal-512", (8192,), 8, 8, 512, "float16"),
)
_ON_ONE_CARD = {
    "a100": (Workload("fp32", (4096,), 32, 8, 128, "float32"),),
    "l4": (),
    "t4": (
        Workload("bfloat16", (4096,) * 2, 32, 32, 128),
        Workload("short-documents", tuple(40 + 37 * n % 300 for n in range(128)), 16, 16, 64, "float16"),
    ),
}
_CARDS = tuple(
    work._replace(name=f"{card}-{work.name}", card=card)
    for card, more in _ON_ONE_CARD.items()
    for work in (*_ON_EACH_CARD, *more)
)

GROUPS = {
    "wide": _WIDE,
    "narrow": _NARROW,
    "float32": _FLOAT32,
    "odd": _ODD,
    "options": _OPTIONS,
    "everyday": _EVERYDAY,
    "serving": _SERVING,
    "decode": (*_DECODE, _LATENT),
    "sparse": _SPARSE,
    "eight": _EIGHT,
    "overhead": _OVERHEAD,
    "cards": _CARDS,
    "cpu": _CPU,
}
WORKLOADS = {workload.name: workload for group in GROUPS.values() for workload in group}


def select(patterns: Iterable[str]) -> list[Workload]:
    """The workloads that these names, groups and shell patterns stand for, each once."""
    chosen: list[Workload] = []
    for pattern in patterns:
        found = GROUPS.get(pattern) or [w for name, w in WORKLOADS.items() if fnmatchcase(name, pattern)]
        if not found:
            raise ValueError(f"no workload matches {pattern!r}; `anyattn bench --list` shows them")
        chosen += found
    return list(dict.fromkeys(chosen))
