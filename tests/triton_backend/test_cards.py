"""The kernels compile for cards that are absent, and their tiles fit those cards' shared memory.

A few of the largest kernels stand for the rest. ANYATTN_TEST_ALL_CARDS=1 compiles every case for every card.
"""

import functools
import os
import re

import pytest
import torch

import anyattn
from anyattn import _dispatch
from anyattn._device import CARDS
from anyattn._plan import select
from harness import compare
from harness.cases import CASES, Case

pytest.importorskip("triton")

NAMES = ("a100", "a10", "l4", "h100", "b200", "rtx5090")
_PLAIN, _DECODE, _EVERYTHING = CASES["causal"], CASES["paged_decode"], CASES["everything"]
# The widest head dim of each row of the tile tables, and the options that take shared memory.
_ALL = {
    **{f"bfloat16-{dim}": _PLAIN.at(dim=dim) for dim in (80, 128, 192, 256, 1024)},
    **{f"float32-{dim}": _PLAIN.at(dim=dim, dtype=torch.float32) for dim in (64, 128, 1024)},
    **{f"decode-{dim}": _DECODE.at(dim=dim) for dim in (128, 256, 512, 1024)},
    "decode-576-512": _DECODE.at(dim=576, value_dim=512),
    "decode-float32-512": _DECODE.at(dim=512, dtype=torch.float32),
    "decode-float8-128": _DECODE.at(dim=128, cache=torch.float8_e4m3fn, kv_scale="bh"),
    "bfloat16-192-64": _PLAIN.at(dim=192, value_dim=64),
    "bias-128": Case("", (64,), dim=128, bias="bhqk", bool_mask="qk"),
    "bias-float32-128": Case("", (64,), dim=128, dtype=torch.float32, bias="qk"),
    "functions-64": CASES["score_temperature"].at(masks=("neither",)),
    "everything-128": _EVERYTHING.at(dim=128),
    "everything-512": _EVERYTHING.at(dim=512, dtype=torch.float16),
}
_FEW = (
    ("a100", "bfloat16-256"),
    ("a100", "functions-64"),
    ("a100", "decode-float8-128"),
    ("a10", "bfloat16-128"),
    ("l4", "decode-576-512"),
    ("h100", "bfloat16-128"),
    ("b200", "decode-512"),
    ("rtx5090", "decode-1024"),
)
EVERY_CARD = os.environ.get("ANYATTN_TEST_ALL_CARDS") == "1"
PAIRS = [(card, name) for card in NAMES for name in _ALL] if EVERY_CARD else _FEW


def parameter_sizes(ptx):
    entry = ptx.partition(".entry")[2].partition(")")[0]
    declared = re.findall(r"\.param [^,]*?\.[ubf](\d+) [^,[]*(?:\[(\d+)\])?", entry)
    return [int(bits) // 8 * int(count or 1) for bits, count in declared]


@pytest.mark.parametrize(("card", "name"), PAIRS)
def test_kernels_fit_and_take_the_parameters_as_they_are_packed(card, name, monkeypatch):
    from anyattn._backends.triton import launch
    from anyattn._backends.triton.packing import Packing

    device, case, used = CARDS[card], _ALL[name], {}

    def load(kernel, _, facts, arguments):
        if hasattr(facts[0], "block_kv"):  # the others hold next to nothing
            compiled = launch.build(kernel, facts, arguments, launch.target_of(device), device.shared_memory)
            used[kernel.__name__] = compiled.metadata.shared
            if launch._packs(device):
                Packing(compiled).check(parameter_sizes(compiled.asm["ptx"]))
        return lambda *_: None

    monkeypatch.setattr(_dispatch, "describe", lambda _: device)
    monkeypatch.setattr(launch, "load", load)
    monkeypatch.setattr(launch, "_loaded", {})
    inputs, attention = case.draw(), functools.partial(anyattn.attention, backend="triton")
    if name.startswith("decode"):
        attention(*inputs[:3], **inputs.options)
    else:
        compare.run(attention, inputs)
    assert 0 < max(used.values()) <= device.shared_memory


@pytest.mark.parametrize("card", NAMES)
def test_no_call_on_these_cards_needs_blocked(card):
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        for case in (_EVERYTHING, _DECODE, CASES["predicate"]):
            for dim, value_dim in ((1, 1024), (1024, 1), (72, 72), (300, 200)):
                q, k, v, options, *_ = case.at(dim=dim, value_dim=value_dim, dtype=dtype).draw()
                plan = anyattn.explain(q, k, v, device=card, **options)
                assert {plan.forward, plan.backward} <= set(select.BACKENDS) - {"blocked"}
