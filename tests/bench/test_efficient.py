"""torch's memory-efficient kernel needs a GPU. On a CPU, plain attention is registered under its operators."""

import pytest
import torch

from anyattn._bench import sampled
from anyattn._bench.trial import Trial
from anyattn._bench.workloads import Workload

pytestmark = pytest.mark.skipif(torch.__version__ < "2.5", reason="the operators take no window")

CPU = torch.device("cpu")


def weights(q, k, offsets, causal, window):
    index = torch.arange(q.shape[1])
    document, behind = torch.bucketize(index, offsets, right=True), index[:, None] - index
    keep = (document[:, None] == document) & (behind >= (0 if causal else -len(index))) & (behind < (window or 1e9))
    return (torch.einsum("brhd,bchd->bhrc", q, k) * q.shape[3] ** -0.5).masked_fill(~keep, -torch.inf).softmax(-1)


def forward(q, k, v, bias, offsets, _, most_q, most_k, dropout, causal, lse, window_size=None):
    out = torch.einsum("bhrc,bchd->brhd", weights(q, k, offsets, causal, window_size), v).contiguous()
    return out, *torch.zeros(3), most_q, most_k


def backward(d_out, q, k, v, bias, out, offsets, *rest, window_size=None):
    p = weights(q, k, offsets, rest[-2], window_size)
    d_p = torch.einsum("brhd,bchd->bhrc", d_out, v)
    d_scores = p * (d_p - (p * d_p).sum(-1, keepdim=True)) * q.shape[3] ** -0.5
    dk, dv = (torch.einsum("bhrc,brhd->bchd", *pair) for pair in ((d_scores, q), (p, d_out)))
    return torch.einsum("bhrc,bchd->brhd", d_scores, k), dk, dv, torch.zeros(())


@pytest.mark.parametrize(
    "work",
    [
        Workload("packed-window", (30, 1, 20), 2, 2, 8, "float32", window=5),
        Workload("batch-window", (20, 20), 4, 2, 8, "float32", window=0),
        Workload("full", (30, 9), 2, 2, 8, "float32", "full", value_dim=16),
    ],
    ids=lambda work: work.name,
)
def test_both_passes_get_the_documents_and_the_window(work):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_efficient_attention_forward", forward, "CPU")
        library.impl("_efficient_attention_backward", backward, "CPU")
        samples = Trial("efficient-varlen", work, CPU).answer()["samples"]
    assert sampled.verdict(sampled.Referee(work, CPU).judge(samples)) == "ok"
