"""`anyattn bench --ranks`, and its model."""

import json

import pytest

from anyattn import _cli
from anyattn._bench.ranks import Measured, Pass, model
from anyattn._bench.workloads import Workload


def test_the_ranks_together_give_one_calls_result_and_their_bytes_are_counted(capsys):
    command = "bench --ranks 3 --tokens 96 --heads 2/1 --dim 8/4 --device cpu --seconds 0.001 --json -"
    assert _cli.main(command.split()) == 0
    (row,) = json.loads(capsys.readouterr().out)["workloads"]
    assert row["error"] < 1e-6
    # A later rank needs the first of a rank's two chunks, an earlier one both. Keys go twice, gradients return once.
    chunk = 16 * (8 + 4) * 4
    assert [times["sent_mib"] * 2**20 / chunk for times in row["ranks"]] == [2 * 2 + 4, 2 * 3 + 3, 2 * 4 + 2]


@pytest.mark.parametrize("flags", ["--tokens 100", "--window 5", "--batch 2", "cpu-causal"])
def test_what_it_cannot_time_is_refused(flags, capsys):
    with pytest.raises(SystemExit):
        _cli.main(f"bench --ranks 4 --device cpu {flags}".split())
    assert "--ranks" in capsys.readouterr().err.splitlines()[-1]


def test_the_model_is_bound_by_arithmetic_or_by_the_wire():
    work, measured = Workload("", (64,), 1, 1, 8), Measured(Pass(2, 6), [Pass(1, 3)] * 2, [], 0)
    assert model(work, measured, 128, 4, 1e30) == pytest.approx(8)
    shard = 32 * 16 * 2
    assert model(work, measured, 128, 4, shard / 1e9) == pytest.approx(3 * 3 * 1e9)
