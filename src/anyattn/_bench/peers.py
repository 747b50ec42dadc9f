"""How to call each library on a workload, and which workloads it takes.

A peer is another library's attention. A contender is a peer or anyattn.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import inspect
from functools import partial
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .._api import attention
from .._device import CARDS
from . import efficient, stand_in
from .operands import BLOCK, Attend, Pattern
from .workloads import PATTERNS, Kind, Workload

OURS = "anyattn"


class Peer(NamedTuple):
    build: Callable[[Pattern], Attend]
    takes: str  # what it supports, in the words that `_needs` returns
    module: str = "torch"
    compile_s: float = 0.0  # roughly, for one workload; it decides who gets the spare processes
    only: str = ""  # one of those words, without which it takes no call
    forward_only: bool = False  # of a step it runs the forward
    float8: bool = False  # it gets q, k and v in e4m3, and their rounding is not timed

    @property
    def installed(self) -> bool:
        package, _, rest = self.module.partition(".")
        spec = importlib.util.find_spec(package)
        if spec is None or not rest:
            return spec is not None
        # Looking for a submodule by name would import its package, which may be broken.
        *folders, name = rest.split(".")
        paths = ["/".join((path, *folders)) for path in spec.submodule_search_locations or ()]
        return importlib.machinery.PathFinder.find_spec(name, paths) is not None


def ours(backend: str | None) -> str:
    """anyattn's name as a contender, with the backend if one is forced."""
    return f"{OURS}:{backend}" if backend else OURS


def is_ours(contender: str) -> bool:
    return contender.partition(":")[0] == OURS


def compile_seconds(contender: str) -> float:
    return 8.0 if is_ours(contender) else PEERS[contender].compile_s


def build(contender: str, pattern: Pattern) -> Attend:
    if not is_ours(contender):
        return PEERS[contender].build(pattern)
    stand_in.require(pattern.work.card)
    call: Any = partial(attention, **pattern.options(), backend=contender.partition(":")[2] or None)
    names = pattern.work.learned
    return (lambda q, k, v, *learned: call(q, k, v, **dict(zip(names, learned)))) if names else call


def refusal(contender: str, work: Workload) -> str | None:
    """Why a contender is not tried on a workload. It may still refuse when it is called."""
    if is_ours(contender):
        return None
    peer, needs = PEERS[contender], _needs(work)
    if peer.only and peer.only not in needs:
        return f"takes only: {peer.only}"
    missing = [need for need in needs if need not in peer.takes.split()]
    return "does not take: " + ", ".join(missing) if missing else None


def of_generation(work: Workload) -> list[str]:
    """The peers of a workload with a card: those that use no newer instructions than the A100's."""
    names = "flash", "efficient-varlen" if work.packed or work.window is not None else "efficient"
    return [name for name in names if PEERS[name].installed and refusal(name, work) is None]


def _needs(work: Workload) -> list[str]:
    decodes = work.kind is Kind.DECODE
    unequal = work.queries is not None and not decodes
    used = {
        work.kind.value: True,
        "16-bit" if work.dtype in ("float16", "bfloat16") else work.dtype: True,
        "dim>256" if work.dim > 256 else "dim<=256": True,
        "packed": work.packed,
        "window": work.window is not None,
        work.mask: work.mask in PATTERNS,
        "softcap": work.softcap is not None,
        "alibi": work.alibi,
        "bias": work.bias,
        "packed-bias": work.bias and work.packed,
        "sinks": work.sinks,
        "latent": work.latent,
        "selected": work.chosen is not None,
        "quantize": work.quantize,
        "float8": work.float8,
        "deterministic": work.deterministic,
        "pages": work.page_size is not None,
        "queries>1": decodes and work.rows > 1,
        "cross" if work.mask == "full" and work.window is None else "bottom-right": unequal,
        "padding": work.padded,
        "dropout": work.dropout > 0,
        "stand-ins": work.card is not None,
        "cards<sm80": work.card is not None and CARDS[work.card].capability < (8, 0),
    }
    return [need for need, present in used.items() if present]


def _heads_first(work: Workload, attend: Attend) -> Attend:
    """Adapts a function of `[batch, heads, len, dim]` tensors, by views alone."""
    if work.packed:
        return lambda q, k, v, *bias: attend(*(t.transpose(0, 1)[None] for t in (q, k, v)), *bias)[0].transpose(0, 1)
    return lambda q, k, v, *bias: attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), *bias).transpose(1, 2)


def _dense_mask(pattern: Pattern, rows: int, columns: int) -> Tensor:
    index = torch.arange(max(rows, columns), dtype=torch.int32, device=pattern.lengths.device)
    return pattern.visibility()(index[:rows, None], index[:columns])


def _torch(pattern: Pattern, kernel: str | None = None, one_call: bool = False) -> Attend:
    """torch's SDPA, with one `kernel` or its own choice. Documents get a call each, or one call and a dense mask."""
    work = pattern.work
    group = work.heads // work.kv_heads
    prescaled = work.scale is not None and torch.__version__ < "2.1"  # which has no such argument
    options: dict[str, Any] = {} if work.scale is None or prescaled else {"scale": work.scale}
    if group > 1 and kernel in ("CUDNN_ATTENTION", "FLASH_ATTENTION"):  # the others are quadratic on grouped heads
        options["enable_gqa"], group = True, 1
    options["dropout_p"] = work.dropout
    looped = work.packed and not one_call
    causal = work.mask == "causal" and work.queries != 1  # a sequence's last query sees every key
    mask, keep = None, pattern.unpadded
    if causal and work.queries and kernel == "FLASH_ATTENTION":
        from torch.nn.attention.bias import causal_lower_right

        keep, causal = causal_lower_right(work.rows, work.columns), False
    elif one_call or work.window is not None or work.mask in PATTERNS or (causal and (work.queries or work.bias)):
        longest, causal = max(work.lengths), False
        alone = Pattern(work._replace(lengths=(longest,)), pattern.lengths.device)
        mask = _dense_mask(alone, longest, longest) if looped else _dense_mask(pattern, work.rows, work.columns)

    def call(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        if group > 1:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        if prescaled:
            q = q * (work.scale * work.dim**0.5)
        given = keep if mask is None else mask[: q.shape[2], : k.shape[2]]
        if bias is not None:  # SDPA has one argument for both
            given = bias if given is None else bias.masked_fill(~given, -torch.inf)
        return scaled_dot_product_attention(q, k, v, given, is_causal=causal, **options)

    attend = adapted = _heads_first(work, call)
    if looped:

        def attend(*inputs: Tensor) -> Tensor:
            return torch.cat([adapted(*parts) for parts in zip(*(t.split(list(work.lengths)) for t in inputs))])

    if kernel is None:
        return attend
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def held(*inputs: Tensor) -> Tensor:
        with sdpa_kernel(getattr(SDPBackend, kernel)):
            return attend(*inputs)

    return held


def _torch_flash(pattern: Pattern) -> Attend:
    work = pattern.work
    if not work.packed and work.window is None:
        return _torch(pattern, "FLASH_ATTENTION")
    from torch.nn.attention.varlen import varlen_attn

    sequences = pattern.q_offsets, pattern.offsets, max(work.q_lengths), max(work.lengths)
    window = (-1 if work.window is None else work.window, 0 if work.mask == "causal" else -1)
    options: dict[str, Any] = {"window_size": window, "scale": work.scale}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # older torch takes grouped heads without it
        options["enable_gqa"] = True

    def attend(*inputs: Tensor) -> Tensor:
        q, k, v = (tensor.flatten(0, -3) for tensor in inputs)
        out: Any = varlen_attn(q, k, v, *sequences, **options)
        return out.view(*inputs[0].shape[:-1], -1)

    return attend


def _flex(pattern: Pattern) -> Attend:
    from torch.nn.attention.flex_attention import flex_attention

    torch._dynamo.config.cache_size_limit = 256  # past the limit it would run uncompiled
    work, steps = pattern.work, pattern.score_steps()
    masked = work.packed or work.mask != "full" or work.window is not None
    options = {"block_mask": _block_mask(pattern) if masked else None, "scale": work.scale, "enable_gqa": True}
    compiled: Any = torch.compile(flex_attention, dynamic=False)

    def call(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        def score_mod(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
            score = steps(score, head, row, column)
            return score if table is None else score + table[head, row, column]

        table = None if bias is None else bias.squeeze(0)
        return compiled(q, k, v, score_mod if work.softcap or work.alibi or work.bias else None, **options)

    return _heads_first(work, call)


def _block_mask(pattern: Pattern) -> Any:
    """What `create_block_mask` gives, without its dense intermediates."""
    from torch.nn.attention.flex_attention import BlockMask

    size, visible = pattern.work.columns, pattern.visibility()
    index = torch.arange(size, device=pattern.lengths.device)
    counts = torch.stack(
        [
            torch.nn.functional.pad(visible(rows[:, None], index).sum(0), (0, -size % BLOCK)).view(-1, BLOCK).sum(1)
            for rows in index.split(BLOCK)
        ]
    )[None, None]
    tables = []
    for blocks in ((counts > 0) & (counts < BLOCK * BLOCK), counts == BLOCK * BLOCK):
        tables += [blocks.sum(-1).int(), blocks.int().argsort(dim=-1, descending=True, stable=True).int()]
    options: Any = {"mask_mod": lambda batch, head, row, column: visible(row, column), "seq_lengths": (size, size)}
    return BlockMask.from_kv_blocks(tables[0], tables[1], tables[2], tables[3], BLOCK, **options)


def _fa4(pattern: Pattern) -> Attend:
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    work, causal = pattern.work, pattern.work.mask == "causal"
    options: dict[str, Any] = {
        "causal": causal,
        "window_size": (work.window, 0 if causal and work.window is not None else None),
        "softmax_scale": work.scale,
        "softcap": work.softcap or 0.0,
        "deterministic": work.deterministic,
    }
    if work.packed:
        options.update(cu_seqlens_q=pattern.q_offsets, cu_seqlens_k=None if work.page_size else pattern.offsets)
        options.update(max_seqlen_q=max(work.q_lengths), max_seqlen_k=max(work.lengths))
    if work.page_size:
        options.update(page_table=pattern.pages, seqused_k=pattern.lengths)
    function = flash_attn_varlen_func if work.packed or work.page_size else flash_attn_func

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        result = function(q, k, v, learnable_sink=sinks, **options)
        return result[0] if isinstance(result, tuple) else result

    return attend


def _fa3_fp8(pattern: Pattern) -> Attend:
    from fa3_fwd_interface import flash_attn_func

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        result = flash_attn_func(q, k, v, softmax_scale=pattern.work.scale, causal=pattern.work.mask == "causal")
        return result[0] if isinstance(result, tuple) else result

    return attend


def _flash_mla(pattern: Pattern) -> Attend:
    import flash_mla

    work = pattern.work
    function = flash_mla.flash_mla_sparse_fwd if work.chosen else flash_mla.flash_mla_with_kvcache
    if inspect.unwrap(function).__module__.startswith("anyattn."):
        raise ValueError("anyattn's patch has replaced FlashMLA in this process")
    if "use_legacy" in inspect.signature(function).parameters:  # where SGLang's build has the kernels for Hopper
        function = partial(function, use_legacy=True)
    if work.chosen:
        sparse = _slots(pattern), work.scale or work.dim**-0.5, work.out_dim
        return lambda q, k, v: function(q.flatten(0, 1), k.flatten(0, 1), *sparse)[0].unflatten(0, q.shape[:2])
    if len(set(work.q_lengths)) > 1:
        raise ValueError("FlashMLA takes the same number of queries for each sequence")
    rows = work.q_lengths[0] * work.heads // work.kv_heads
    schedule = flash_mla.get_mla_metadata(pattern.lengths, rows, work.kv_heads)
    dense = pattern.pages, pattern.lengths, work.out_dim, *schedule
    attend = partial(function, softmax_scale=work.scale, causal=work.mask == "causal")
    if work.packed:
        return lambda q, k, v: attend(q.unflatten(0, (len(work.lengths), -1)), k, *dense)[0].flatten(0, 1)
    return lambda q, k, v: attend(q, k, *dense)[0]


def _slots(pattern: Pattern) -> Tensor:
    """`[all queries, kv_heads, listed]`: where the chosen keys lie among all that are stored."""
    size, indices = pattern.work.page_size, pattern.indices.flatten(1)
    if size:
        slots = pattern.pages.gather(1, indices.long() // size) * size + indices % size
    else:
        slots = indices + pattern.offsets[:-1, None]
    return slots.view_as(pattern.indices).transpose(1, 2).flatten(0, 1).contiguous()


def _ffpa(pattern: Pattern) -> Attend:
    from ffpa_attn import ffpa_attn_func, ffpa_attn_varlen_func

    work, causal = pattern.work, pattern.work.mask == "causal"
    if not work.packed:
        options = {"is_causal": causal, "scale": work.scale, "enable_gqa": True}
        hopper = torch.cuda.get_device_capability() == (9, 0)  # where this backend is its fastest
        return _heads_first(work, partial(ffpa_attn_func, **options, **({"backend": "cutedsl"} if hopper else {})))
    sequences = (pattern.offsets, pattern.offsets, max(work.lengths), max(work.lengths))
    options = {"causal": causal, "softmax_scale": work.scale, "enable_gqa": True}
    return lambda q, k, v: ffpa_attn_varlen_func(q, k, v, *sequences, **options)


def _copy(pattern: Pattern) -> Attend:
    """Not attention: it reads and writes the cache once, which shows how fast the memory is."""

    def attend(q: Tensor, k: Tensor, v: Tensor, *learned: Tensor) -> Tensor:
        k.clone()
        return v.clone()

    return attend


_ANY = "16-bit float32 float64 dim<=256 dim>256"
_ANY_CARD = "stand-ins cards<sm80"
_ANY_MASK = " ".join(PATTERNS)
_ANY_QUERIES = "queries>1 cross bottom-right"
PEERS = {
    "cudnn": Peer(
        partial(_torch, kernel="CUDNN_ATTENTION"),
        "step forward decode 16-bit dim<=256 cross bias padding dropout",
        "torch.nn.attention",
    ),
    "flash": Peer(
        _torch_flash,
        "step forward decode 16-bit dim<=256 packed window cross bottom-right stand-ins",
        "torch.nn.attention",
    ),
    "efficient": Peer(
        partial(_torch, kernel="EFFICIENT_ATTENTION"),
        f"step forward 16-bit float32 dim<=256 dim>256 packed cross bias padding dropout {_ANY_CARD}",
        "torch.nn.attention",
    ),
    "efficient-varlen": Peer(
        efficient.varlen,
        f"step forward 16-bit float32 dim<=256 dim>256 packed window {_ANY_CARD}",
        "torch.nn.attention",
    ),
    "flex": Peer(
        _flex,
        f"step forward 16-bit float32 dim<=256 dim>256 packed window cross {_ANY_MASK} softcap alibi bias packed-bias",
        "torch.nn.attention.flex_attention",
        compile_s=20,
    ),
    "fa4": Peer(
        _fa4,
        f"step forward decode host 16-bit dim<=256 packed window softcap sinks deterministic pages {_ANY_QUERIES}",
        "flash_attn.cute",
        compile_s=25,
    ),
    "ffpa": Peer(_ffpa, "step forward 16-bit dim>256 packed", "ffpa_attn", compile_s=45),
    "flashmla": Peer(
        _flash_mla,
        f"step forward decode 16-bit dim>256 latent selected packed pages {_ANY_QUERIES}",
        "flash_mla",
        only="latent",
        forward_only=True,
    ),
    "fa3-fp8": Peer(_fa3_fp8, "forward 16-bit dim<=256 quantize", "fa3_fwd_interface", only="quantize", float8=True),
    "sdpa": Peer(_torch, f"step forward decode host {_ANY} packed window bias padding dropout {_ANY_QUERIES}"),
    "sdpa-mask": Peer(partial(_torch, one_call=True), f"step forward {_ANY} packed window {_ANY_MASK}"),
    "copy": Peer(
        _copy,
        f"decode {_ANY} window softcap alibi bias sinks deterministic pages selected float8 queries>1 {_ANY_CARD}",
    ),
}
GPU_PEERS = ("cudnn", "flash", "efficient", "flex", "fa4", "ffpa", "flashmla", "fa3-fp8")
CPU_PEERS = ("sdpa", "sdpa-mask")
