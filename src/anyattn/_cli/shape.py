"""The flags that describe a call, which `bench`, `doctor` and `explain` share."""

from __future__ import annotations

import argparse
import math
from argparse import ArgumentTypeError
from typing import NamedTuple

import torch

from .._bench.workloads import MASKS, PATTERNS, Kind, Workload
from .._call import MAX_ROWS, MAX_TOKENS
from .._normalise import normalise

DTYPES = ("float16", "bfloat16", "float32", "float64")
_DTYPE_NICKNAMES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_OPTIONS = ("dtype", "mask", "window", "softcap", "scale", "alibi", "bias", "deterministic", "queries", "page_size")
_FLAGS = ("lengths", "batch", "heads", "dim", *_OPTIONS)


class Layer(NamedTuple):
    """What a model says of a call."""

    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    causal: bool
    window: int | None = None  # keys to the left of the query's own
    softcap: float | None = None
    alibi: bool = False
    bias: bool = False
    chunked: bool = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("shape").add_argument
    add("--tokens", dest="lengths", type=_lengths, metavar="N[,N...]", help="the length, or those of packed documents")
    add("--batch", type=count, metavar="N", help="sequences of that length (1)")
    add("--heads", type=_pair, metavar="N[/KV]", help="query heads and KV heads (8)")
    add("--dim", type=_pair, metavar="N[/V]", help="head dim and value dim (128)")
    add("--dtype", type=_dtype, choices=DTYPES, help="bfloat16 on a GPU, float32 otherwise")
    add("--mask", choices=MASKS, help="which keys a query sees (causal)")
    add("--window", type=_distance, metavar="N", help="keys seen to the left of the query's own")
    add("--softcap", type=positive, metavar="C", help="cap the scores at C")
    add("--scale", type=positive, metavar="S", help="of the scores (dim ** -0.5)")
    add("--alibi", action="store_true", default=None, help="add ALiBi")
    add("--bias", action="store_true", default=None, help="add a dense bias that needs a gradient")
    add("--deterministic", action="store_true", default=None, help="ask for identical bits on every run")
    add("--queries", type=count, metavar="N", help="decode N queries a sequence, forward only")
    add("--page-size", type=count, metavar="N", help="decode from a paged cache")


def given(arguments: argparse.Namespace) -> bool:
    return any(getattr(arguments, flag) is not None for flag in _FLAGS)


def default(gpu: bool) -> Workload:
    return Workload("shape", (4096 if gpu else 1024,), 8, 8, 128, "bfloat16" if gpu else "float32")


def apply(arguments: argparse.Namespace, work: Workload) -> Workload:
    """The workload with what the flags say in place of its own."""
    work = work._replace(**{name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None})
    work = work._replace(lengths=arguments.lengths or work.lengths)
    if arguments.queries or arguments.page_size:
        work = work._replace(queries=work.queries or 1, kind=Kind.DECODE)
    if arguments.batch:
        if len(set(work.lengths)) > 1 or len(arguments.lengths or ()) > 1:
            raise ArgumentTypeError("--batch repeats one length, and --tokens gives several; use one of them")
        work = work._replace(lengths=work.lengths[:1] * arguments.batch)
    if arguments.heads:
        work = work._replace(heads=arguments.heads[0], kv_heads=arguments.heads[1])
    if arguments.dim:
        work = work._replace(dim=arguments.dim[0], value_dim=arguments.dim[1])
    if work.queries:
        _check_queries(work)
    if work.heads % work.kv_heads:
        raise ArgumentTypeError(f"{work.heads} query heads are not a multiple of {work.kv_heads} KV heads")
    if work.columns > MAX_TOKENS:
        raise ArgumentTypeError(f"{work.columns} tokens are above the limit of {MAX_TOKENS}")
    if (rows := work.batch * max(work.rows * work.heads, work.columns * work.kv_heads)) > MAX_ROWS:
        raise ArgumentTypeError(f"tokens times heads is {rows}, above the limit of {MAX_ROWS}")
    x = torch.empty(1, 1, 1, 1, device="meta")
    try:
        normalise(x, x, x, scale=work.scale, softcap=work.softcap)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
    return work


def _check_queries(work: Workload) -> None:
    if work.kind is Kind.DECODE and (work.packed or work.mask in PATTERNS or work.rows > work.columns):
        raise ArgumentTypeError("decoding needs one length, at least that of --queries, and a causal or full mask")
    if len(work.q_lengths) != len(work.lengths):
        raise ArgumentTypeError(f"{work.name} has {len(work.q_lengths)} sequences; --tokens and --batch must keep that")
    if work.packed and not work.page_size:
        raise ArgumentTypeError(f"{work.name} takes one length in --tokens")
    if work.mask in PATTERNS or (work.packed and work.bias):
        raise ArgumentTypeError(f"{work.name} takes a causal or full --mask" + ", and no --bias" * work.packed)
    crosses = work.mask == "full" and work.window is None and not work.packed
    if not crosses and any(queries > keys for queries, keys in zip(work.q_lengths, work.lengths)):
        raise ArgumentTypeError(f"{work.name} has more queries than keys with this --tokens, --mask or --window")


def present_device(name: str | None = None) -> torch.device:
    """The named device, or by default the GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ArgumentTypeError(f"--device {name} cannot be used: {str(error).splitlines()[0]}") from None
    return device


def count(text: str) -> int:
    return _whole(text, 1)


def positive(text: str) -> float:
    if not 0 < (number := float(text)) < math.inf:
        raise ArgumentTypeError(f"{text!r} is not a positive number")
    return number


def _distance(text: str) -> int:
    return _whole(text, 0)


def _whole(text: str, least: int) -> int:
    """32K is 32768."""
    digits, unit = (text.strip()[:-1], 1024) if text.strip()[-1:] in ("k", "K") else (text.strip(), 1)
    if not digits.isdecimal() or not least <= int(digits) * unit <= MAX_TOKENS:
        raise ArgumentTypeError(f"{text!r} is not a whole number from {least} to {MAX_TOKENS}, such as 8 or 32K")
    return int(digits) * unit


def _lengths(text: str) -> tuple[int, ...]:
    return tuple(count(part) for part in text.split(","))


def _pair(text: str) -> tuple[int, int]:
    first, slash, second = text.partition("/")
    return count(first), count(second if slash else first)


def _dtype(text: str) -> str:
    name = text.lower().removeprefix("torch.")
    return _DTYPE_NICKNAMES.get(name, name)
