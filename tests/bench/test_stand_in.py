import os
from unittest import mock

import pytest
import torch

from anyattn import _dispatch, _proof
from anyattn._bench import peers, race, stand_in
from anyattn._bench.trial import Trial
from anyattn._bench.worker import Failure
from anyattn._bench.workloads import WORKLOADS, Workload
from anyattn._device import CARDS

CPU = torch.device("cpu")
TINY = Workload("tiny", (8,), 1, 1, 8, "float16")


@pytest.mark.parametrize(
    "card, present, reason",
    [
        ("a100", "h200", None),
        ("t4", "t4", None),
        ("t4", "cpu", "cpu cannot stand in for the T4 (sm75): it is not an NVIDIA GPU"),
        ("t4", "v100", "its instructions are older"),
        ("a100", "rtx5090", "it has 99 KiB of shared memory a block, not 163"),
    ],
)
def test_which_cards_can_stand_in(card, present, reason):
    found = stand_in.refusal(card, CARDS[present])
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize(
    "name, expected",
    [
        ("a100-causal-64", "flash efficient"),
        ("l4-window-256", "flash efficient-varlen"),
        ("a100-fp32", "efficient"),
        ("t4-causal-64", "efficient"),
        ("t4-short-documents", "efficient-varlen"),
    ],
)
def test_the_peers_are_of_the_cards_generation(name, expected):
    pytest.importorskip("torch.nn.attention")
    assert peers.of_generation(WORKLOADS[name]) == expected.split()
    assert "stand-ins" in peers.refusal("cudnn", WORKLOADS[name])


def test_a_lane_plans_for_its_card_and_takes_no_other_workload(monkeypatch):
    for module, name in ((_dispatch, "describe"), (_proof, "RUN_ON"), (stand_in, "_card")):
        monkeypatch.setattr(module, name, getattr(module, name))
    monkeypatch.setattr(_dispatch, "_cache", _dispatch.Cache())
    with pytest.raises(ValueError, match="needs a process of its own"):
        Trial("anyattn", TINY._replace(card="t4"), CPU)
    with mock.patch.dict(os.environ):
        lane = race.Lane("anyattn:hopper", "t4", CPU)
        assert os.environ["DISABLE_MMA_V3"] == "1"
    with pytest.raises(Failure, match=r"cannot run the forward.*T4 \(sm75\)"):
        lane.answer(TINY._replace(card="t4"))
    with pytest.raises(Failure, match="needs a process of its own"):
        lane.answer(TINY)


def test_no_process_of_anyattn_serves_two_cards(monkeypatch):
    asked = {}

    class Worker:
        def __init__(self, make, *_):
            self.team = make.args[:2]

        def ask(self, method, work):
            asked.setdefault(self.team, []).append(work.card)
            raise Failure("not run")

        def close(self):
            pass

    monkeypatch.setattr(race, "Worker", Worker)
    entries = {TINY._replace(card=card): ["anyattn", "efficient"] for card in ("t4", None, "l4")}
    list(race.race(entries, race.Rules.usual(CPU), print))
    ours = {("anyattn", card): [card] for card in ("t4", None, "l4")}
    assert asked == {**ours, ("efficient", None): ["t4", None, "l4"]}
