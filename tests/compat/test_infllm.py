import importlib
import sys

import pytest
import torch
from torch.testing import assert_close

import anyattn
from anyattn._bench.timing import peak_memory
from anyattn.compat.infllm import MultiStageDotProductionAttention, get_multi_stage_dot_production_attention

# Each stage: kv_len, sliding_window, complement
PROGRAMS = {
    "local_then_global": [(13, 4, False), (9, (7, 4), True)],
    "one_stage": [(6, None, True)],
    "empty_stages": [(0, 4, False), (8, (-20, 3), False), (7, None, False), (0, None, False)],
    "rows_with_no_key": [(3, 2, False), (4, (0, 3), True)],
    "offset_beyond_the_keys": [(9, (30, 25), False), (9, (30, 25), True)],
}


def visible(q_len, kv_len, window, complement):
    if window is None:
        return torch.ones(q_len, kv_len, dtype=torch.bool)
    offset, size = window if isinstance(window, tuple) else (kv_len - q_len, window)
    distance = torch.arange(q_len)[:, None] - torch.arange(kv_len) + offset
    return distance >= size if complement else (distance >= 0) & (distance < size)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("q_len", [1, 5])
@pytest.mark.parametrize("name", PROGRAMS)
def test_one_softmax_over_all_stages(name, q_len, device):
    torch.manual_seed(0)
    stages, shape = PROGRAMS[name], (2, 6, q_len, 24)
    attention = get_multi_stage_dot_production_attention()[0](shape, torch.float32, device)
    scores, values = [], []
    for n, (kv_len, window, complement) in enumerate(stages):
        q, (k, v) = torch.randn(shape), torch.randn(2, 2, 2, kv_len + 3, 24)[..., 3:, :]
        options = {"sliding_window": window, "complement_sliding_window": complement, "get_score": n != 2}
        attention.append(q.to(device), k.to(device), v.to(device), end=n == len(stages) - 1, **options)
        k, v = (tensor.double().repeat_interleave(3, 1) for tensor in (k, v))
        scores.append(
            (q.double() @ k.mT / 24**0.5).masked_fill(~visible(q_len, kv_len, window, complement), -torch.inf)
        )
        values.append(v)
    weights = torch.cat(scores, -1).softmax(-1).nan_to_num()
    sums = list(weights.sum(2).float().split([stage[0] for stage in stages], -1))
    out, found = attention.get_result()
    assert out.is_contiguous()
    assert_close(out.cpu(), (weights @ torch.cat(values, 2)).float())
    assert_close(found, [None if n == 2 else each.to(device) for n, each in enumerate(sums)])


def test_key_scores_take_linear_memory():
    q = torch.randn(1, 1, 16384, 8)

    def run():
        attention = MultiStageDotProductionAttention(q.shape, q.dtype, q.device)
        attention.append(q, q, q, sliding_window=64, end=True, get_score=True)
        assert_close(attention.get_result()[1][0].sum(), torch.tensor(16384.0))

    assert peak_memory(run, q.device) < 16384**2 / 16


def test_misuse_is_named():
    q = torch.zeros(1, 2, 3, 8)
    attention = MultiStageDotProductionAttention(q.shape, q.dtype, q.device)
    with pytest.raises(ValueError, match="q_shape"):
        attention.append(q[:, :, :2], q, q)
    attention.append(q, q, q)
    with pytest.raises(RuntimeError, match="end=True"):
        attention.get_result()
    attention.append(q, q, q, end=True)
    with pytest.raises(RuntimeError, match="new object"):
        attention.append(q, q, q)
    with pytest.raises(NotImplementedError, match="output_softmax_denom"):
        MultiStageDotProductionAttention(q.shape, q.dtype, q.device, output_softmax_denom=True)


@pytest.mark.parametrize("imported_first", [False, True])
@pytest.mark.parametrize(
    ("package", "module", "name"),
    [
        ("inf_llm", "dot_production_attention", "get_multi_stage_dot_production_attention"),
        ("em_llm", "dot_production_attention", "get_multi_stage_dot_production_attention"),
        ("em_llm", "dot_product_attention", "TorchMultiStageDotProductAttention"),
    ],
)
def test_patch_reaches_modules_that_import_by_name(package, module, name, imported_first, tmp_path, monkeypatch):
    folder = tmp_path / package / "attention"
    (folder / module).mkdir(parents=True)
    (folder / module / "__init__.py").write_text(f"def {name}(): ...")
    (folder / "context_manager.py").write_text(f"from .{module} import {name}")
    monkeypatch.syspath_prepend(tmp_path)
    client = f"{package}.attention.context_manager"
    try:
        before = getattr(importlib.import_module(client), name) if imported_first else None
        with anyattn.patch("infllm"):
            assert getattr(importlib.import_module(client), name).__module__ == "anyattn.compat.infllm"
        assert not imported_first or getattr(sys.modules[client], name) is before
    finally:
        for loaded in [each for each in sys.modules if each.startswith(package)]:
            del sys.modules[loaded]
