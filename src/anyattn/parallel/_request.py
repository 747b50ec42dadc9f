"""Checks the caller's arguments, chooses a strategy, and makes sure that all ranks agree. The result is a `Request`."""

from __future__ import annotations

import hashlib
import weakref
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from .. import _settings
from .._call import Call, Side
from .._features import lengths
from .._features.dropout import draw_seed, salted
from .._features.sequences import Sequences
from .._features.visibility import Mask, as_mask
from .._normalise import flag, normalise
from ._all_to_all import own_options
from ._link import Link
from ._tokens import LAYOUTS, Span, Tokens

STRATEGIES = ("ring", "all_to_all", "all_gather")

_agreed: weakref.WeakSet[Any] = weakref.WeakSet()


class Request(NamedTuple):
    call: Call  # this rank's operands as 4-D tensors, with the options that do not depend on where a token is stored
    q_tokens: Tokens
    kv_tokens: Tokens
    strategy: str
    reason: str
    whole_row: dict[str, Any]  # the other options, for all_to_all

    def seeded(self, rank: int) -> Request:
        """Adds a dropout seed that differs between ranks, even if their torch generators have the same state."""
        if self.call.dropout == 0:
            return self
        return self._replace(call=self.call._replace(seed=salted(draw_seed(self.call.q.device), rank)))


def request(link: Link, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Request:
    layout, strategy, seqs = (
        options.pop("layout", "contiguous"),
        options.pop("strategy", None),
        options.pop("seqs", None),
    )
    mask, bias, alibi, score = (options.pop(name, None) for name in ("mask", "bias", "alibi", "score"))
    check_layout(layout)
    if strategy is not None and strategy not in STRATEGIES:
        raise ValueError(f"strategy is {strategy!r}; it must be None or one of {', '.join(STRATEGIES)}")
    if seqs is not None and not isinstance(seqs, Sequences):
        raise TypeError(f"seqs is a {type(seqs).__name__}; it must be an anyattn.Sequences")
    if seqs is not None and (seqs._pages is not None or seqs._q.packed != seqs._kv.packed):
        raise ValueError("seqs has pages or a cache, which cannot be split over ranks")
    if seqs is not None and seqs._q.packed:
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            if not isinstance(tensor, Tensor) or tensor.dim() != 3:
                raise ValueError(f"{name} must be a tensor [tokens, heads, dim] with packed seqs")
        q, k, v = q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0)
    mask = None if mask is None else as_mask(mask)
    if mask is not None and any(term.kind == "selected" for term in mask._terms):
        raise ValueError("context parallelism does not take masks.selected")
    flag("quantize", options.pop("quantize", False))
    call = normalise(q, k, v, mask=None if mask is None else Mask(mask._band), **options)
    if options.get("kv_scale") is not None or call.k.dtype != call.q.dtype:
        raise ValueError("context parallelism takes neither float8 nor kv_scale; pass k and v scaled, in q's dtype")
    q_tokens, kv_tokens = tokens_of(call, seqs, layout, link.ranks)

    beyond_bands = mask is not None and bool(mask._terms)
    given = {"mask": mask if beyond_bands else None, "bias": bias, "alibi": alibi, "score": score}
    needs_row = " and ".join(name for name, option in given.items() if option is not None)
    reason = "it was asked for"
    if strategy is None:
        strategy, reason = ("all_to_all", f"only it takes {needs_row}") if needs_row else _choose(call, q_tokens)
    if strategy != "all_to_all":
        if needs_row:
            raise ValueError(f"strategy {strategy!r} does not take {needs_row} (bands aside); 'all_to_all' does")
        return Request(call, q_tokens, kv_tokens, strategy, reason, {})
    if call.q.shape[2] % link.ranks:
        raise ValueError(
            f"strategy 'all_to_all' ({reason}) needs q's heads, {call.q.shape[2]}, to be a multiple of the "
            f"{link.ranks} ranks"
        )
    return Request(call, q_tokens, kv_tokens, strategy, reason, own_options(call, link, mask, bias, alibi, score))


def agreed(link: Link, make: Callable[[], Request], return_lse: bool, q: object) -> Request:
    """Makes the request. On a group's first call, or with ANYATTN_CHECK=1, all ranks raise if any differs."""
    if link.group in _agreed and not _settings.checking():
        return make()
    try:
        made = make()
    except (TypeError, ValueError) as error:
        link.poll(str(error), q)
        raise
    views = link.poll({**_facts(made), "return_lse": return_lse}, q)
    for rank, view in enumerate(views):
        if isinstance(view, str):
            raise ValueError(f"rank {rank} of the group has invalid arguments: {view}")
    for rank, view in enumerate(views):
        for name, value in view.items():
            if value != views[0][name]:
                raise ValueError(f"the ranks disagree on {name}: rank 0 has {views[0][name]}, rank {rank} has {value}")
    _agreed.add(link.group)
    return made


def check_layout(layout: str) -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"layout is {layout!r}; it must be one of {', '.join(LAYOUTS)}")


def _choose(call: Call, tokens: Tokens) -> tuple[str, str]:
    heads, kv_heads, ranks = call.q.shape[2], call.k.shape[2], tokens.ranks
    several = len(tokens.sequences) > 1
    scattered = several and tokens.layout == "zigzag" and tokens.offsets is not None
    if ranks == 1:
        return "ring", "one rank sends nothing"
    if call.band.width() <= tokens.local and not scattered:
        return "ring", "the window reaches only neighbouring ranks"
    uneven = tokens.layout == "contiguous" and (several or call.band.limits(0, 0)[1] < tokens.local)
    if heads % ranks == 0 and (scattered or uneven):
        cause = "cuts each packed sequence small" if scattered else "gives the ranks unequal work"
        return "all_to_all", f"the {tokens.layout} layout {cause}, and the heads divide among the ranks"
    if ranks * kv_heads <= heads:
        return "all_gather", "the keys of all ranks are no larger than one rank's queries"
    return "ring", "its transfers overlap the work, and its memory is that of the local tokens"


def tokens_of(call: Call, seqs: Sequences | None, layout: str, ranks: int) -> tuple[Tokens, Tokens]:
    """How the queries and the keys are spread over the ranks. It reads the lengths, and so waits for any on a GPU."""
    batch, rows, columns = *call.q.shape[:2], call.k.shape[1]
    seqs = Sequences.from_padding() if seqs is None else seqs
    count = 1 if (stated := seqs._count()) is None else stated
    if not seqs._q.packed and count not in (1, batch):
        raise ValueError(f"seqs describes {count} sequences, but q has a batch of {batch}")
    q_side, kv_side = seqs._sides(torch.device("cpu"))
    q, kv = _side("q", q_side, count, rows, layout, ranks), _side("k", kv_side, count, columns, layout, ranks)
    if q.offsets is None and len(set(zip(q.sequences, kv.sequences))) == 1:
        return q._replace(sequences=q.sequences[:1]), kv._replace(sequences=kv.sequences[:1])
    return q, kv


def _side(name: str, side: Side, count: int, local: int, layout: str, ranks: int) -> Tokens:
    starts, used = lengths.read(f"{name} over all ranks", side, count, local * ranks)
    offsets = tuple(side.starts.tolist()) if side.packed else None
    if layout == "zigzag":
        for edge in offsets or (local * ranks,):
            if edge % (2 * ranks):
                raise ValueError(
                    f"zigzag over {ranks} ranks needs lengths that are multiples of {2 * ranks}, but a sequence of "
                    f"{name} ends at token {edge}; anyattn.parallel.Sharding pads them"
                )
    return Tokens(layout, ranks, local, tuple(Span(start, start + n) for start, n in zip(starts, used)), offsets)


def _facts(made: Request) -> dict[str, Any]:
    call, learned = made.call, (made.call.q, made.call.k, made.call.v, made.call.sinks, made.whole_row.get("bias"))
    digest = hashlib.sha256(repr((made.q_tokens[3:], made.kv_tokens[3:])).encode()).hexdigest()[:8]
    return {
        **{f"the shape of {name}": tuple(getattr(call, name).shape) for name in "qkv"},
        "dtype": str(call.q.dtype),
        "layout": made.q_tokens.layout,
        "seqs": f"lengths with the digest {digest}",
        "causal or window": str(call.band),
        **{name: getattr(call, name) for name in ("scale", "softcap", "dropout")},
        "sinks": call.sinks is not None,
        **{name: name in made.whole_row for name in ("bias", "alibi", "score")},
        "strategy": made.strategy,
        "requires_grad": [t is not None and t.requires_grad and torch.is_grad_enabled() for t in learned],
    }
