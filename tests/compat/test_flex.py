"""The FlexAttention drop-in against a dense float64 computation, and the reach of its patch."""

import functools
import inspect
import math
import subprocess
import sys
import types

import pytest
import torch

import anyattn
from anyattn._call import split
from anyattn._score.programs import untraced
from anyattn.compat import _tally, flex

if torch.__version__ < "2.11":
    pytest.skip("uses the FlexAttention of torch 2.11 or later", allow_module_level=True)

import torch.nn.attention.flex_attention as theirs
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, and_masks, create_block_mask, noop_mask, or_masks
from torch.nn.attention.flex_attention import flex_attention as imported_earlier

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")
EVERYTHING = AuxRequest(lse=True, max_scores=True)


@pytest.fixture(autouse=True)
def afresh():
    torch.manual_seed(0)
    torch._dynamo.reset()
    _tally.left.clear()
    yield
    _tally.left.clear()


def operands(q_len=70, kv_len=90, batch=2, kv_batch=None, kv_heads=4, device="cpu", dtype=torch.float32, grad=True):
    shapes = [(batch, 4, q_len, 16), *[(kv_batch or batch, kv_heads, kv_len, 16)] * 2]
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=grad) for shape in shapes]


def indices(q, k):
    sizes = *q.shape[:3], k.shape[2]
    return torch.meshgrid(*[torch.arange(size, device=q.device) for size in sizes], indexing="ij")


def dense(q, k, v, score=None, keep=None, scale=None):
    """The output, LSE and maximum. `score` and `keep` get whole tensors."""
    at = indices(q, k)
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * (scale or q.shape[3] ** -0.5)
    scores = scores if score is None else score(scores, *at)
    scores = scores if keep is None else scores.masked_fill(~keep(*at), -math.inf)
    top = scores.detach().amax(3)
    empty = top == -math.inf
    scores = scores.masked_fill(empty[..., None], 0)
    return (
        (scores.softmax(3) @ v).masked_fill(empty[..., None], 0),
        scores.logsumexp(3).masked_fill(empty, -math.inf),
        top,
    )


def check(qkv, score_mod=None, block_mask=None, *, score=None, keep=None, learned=(), call=None, most=True, **options):
    """The outputs, and the gradients through the output and the LSE."""
    request = AuxRequest(lse=True, max_scores=most)
    out, aux = (call or flex.flex_attention)(*qkv, score_mod, block_mask, return_aux=request, **options)
    keep = keep or (block_mask and block_mask.mask_mod)
    expected = dense(*qkv, score or score_mod, keep, options.get("scale"))
    upstream, results = [torch.randn_like(out), torch.randn_like(aux.lse)], []
    for found in ((out, *aux), expected):
        gradients = torch.autograd.grad(found[:2], [*qkv, *learned], [g.to(x) for g, x in zip(upstream, found)])
        results.append([*found[: 2 + most], *gradients])
    tolerance = 1e-11 if out.dtype == torch.float64 else 3e-5
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance, check_dtype=False)
    assert aux.lse.dtype == out.dtype
    assert not aux.max_scores.requires_grad if most else aux.max_scores is None


def made(mask_mod, q_len=70, kv_len=90, batch=None, heads=None, size=16, device="cpu"):
    return create_block_mask(mask_mod, batch, heads, q_len, kv_len, device, BLOCK_SIZE=size)


def causal(b, h, i, j):
    return i >= j


def relative(score, b, h, i, j):
    return score + (j - i) * 0.01 * (h + 1)


def needs_vmap(score, b, h, i, j):
    return score + torch.stack([i, j]).float().mean().cos()


def needs_no_vmap(score, b, h, i, j):
    return score + ((i + j) / 2).cos()


def all_traced(calls):
    return len(calls) > 0 and all(untraced(split(call)[1]) is None for call in calls)


def lists(layout, width=None):
    """Counts and indices, shuffled, and with blocks that are not listed in the unused entries."""
    order = (layout + torch.rand(layout.shape, device=layout.device) / 2).argsort(-1, descending=True)
    return layout.sum(-1).int(), order[..., :width].int()


def test_a_learned_table_and_documents_with_grouped_heads(device, calls):
    table = torch.randn(4, 160, device=device, requires_grad=True)
    ids = torch.randint(3, (2, 90), device=device).sort().values
    mask = made(and_masks(causal, lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (i != 5)), batch=2, device=device)
    assert mask.full_kv_num_blocks.sum() > 0
    qkv = operands(kv_heads=2, device=device)
    check(qkv, lambda s, b, h, i, j: s + table[h, i - j + 89], mask, learned=[table], enable_gqa=True, scale=0.3)
    assert all_traced(calls)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("mask_mod", "options"),
    [
        (None, {}),
        (noop_mask, {}),
        (causal, {"size": 128}),
        (causal, {"size": (32, 8)}),
        (or_masks(causal, lambda b, h, i, j: j < 20 * h), {"heads": 4}),
        (and_masks(noop_mask, lambda b, h, i, j: (i - j).abs() < 20 + 9 * b + h), {"batch": 2, "heads": 4}),
        (lambda b, h, i, j: i > j + 40, {}),
    ],
)
def test_masks(mask_mod, options, dtype, calls):
    keep = (lambda b, h, i, j: i >= 0) if mask_mod is noop_mask else None
    check(operands(dtype=dtype), None, mask_mod and made(mask_mod, **options), keep=keep)
    assert all_traced(calls)


@pytest.mark.parametrize("mask_mod", [None, causal])
@pytest.mark.parametrize("full", ["none", "alike", "narrow"])
def test_mask_mod_applies_only_in_listed_partial_blocks(mask_mod, full):
    kinds = torch.randint(2 if full == "none" else 3, (2, 1, 5, 6))
    kinds[0, 0, 1], kinds[..., :2] = 0, kinds[..., :2] % 2
    given = () if full == "none" else lists(kinds == 2, 4 if full == "narrow" else None)
    options = {"BLOCK_SIZE": 16, "mask_mod": mask_mod, "seq_lengths": (70, 90), "compute_q_blocks": False}

    def keep(b, h, i, j):
        kind = kinds[b, 0, i // 16, j // 16]
        return (kind == 2) | ((kind == 1) & ((i >= j) | (mask_mod is None)))

    check(operands(), relative, BlockMask.from_kv_blocks(*lists(kinds == 1), *given, **options), keep=keep)


def test_lists_are_read_at_each_call_and_blocks_out_of_range_hide(device):
    counts = torch.tensor([[[1, 3]]], dtype=torch.int32, device=device)
    blocks = torch.tensor([[[[0, 9, 9], [-7, 2, 2**31 - 1]]]], dtype=torch.int32, device=device)
    mask = BlockMask.from_kv_blocks(counts, blocks, BLOCK_SIZE=32, compute_q_blocks=False)
    qkv = operands(64, 96, device=device)
    check(qkv, None, mask, keep=lambda b, h, i, j: j // 32 == i // 32 * 2, most=False)
    blocks.data[0, 0, 0, 0] = 2
    check(qkv, None, mask, keep=lambda b, h, i, j: j // 32 == 2, most=False)


@pytest.mark.gpu
@pytest.mark.plain_memory
def test_a_call_does_not_wait_for_the_gpu():
    qkv, mask = operands(device="cuda", dtype=torch.bfloat16), made(causal, device="cuda")
    first = flex.flex_attention(*qkv, block_mask=mask)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = flex.flex_attention(*qkv, block_mask=mask)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(first, second)


def test_a_sliced_mask_decodes_and_an_adjusted_one_is_cropped():
    base, position = made(causal, 90, 90), torch.tensor(37)
    mask = base[:, :, 37 // 16]
    with pytest.raises(RuntimeError, match="slice"):
        flex.flex_attention(*operands(1), block_mask=mask)
    mask.mask_mod, mask.seq_lengths = lambda b, h, i, j: causal(b, h, i + position, j), (1, 90)
    check(operands(1), None, mask)
    check(operands(40, 40), None, base._adjust(40, 40))
    base.seq_lengths = (20, 50)
    check(operands(20, 50), None, base)


def test_one_row_of_keys_serves_the_batch():
    check(operands(kv_batch=1), relative, made(lambda b, h, i, j: j // 45 == b, batch=2))


def test_functions_that_cannot_be_traced_see_scalars(device, calls):
    points = torch.randn(90, 3, device=device, requires_grad=True)
    where = points.detach()

    def score_mod(score, b, h, i, j):
        score += points[i] @ points[j] * (h + 1) / 4
        return score / 2

    mask = made(lambda b, h, i, j: (where[i] - where[j]).abs().sum() < 3 + b, batch=2, device=device)
    check(
        operands(device=device),
        score_mod,
        mask,
        score=lambda s, b, h, i, j: s / 2 + (points.double()[i] * points.double()[j]).sum(-1) * (h + 1) / 8,
        keep=lambda b, h, i, j: (where[i] - where[j]).abs().sum(-1) < 3 + b,
        learned=[points],
    )
    assert not all_traced(calls)


@pytest.mark.parametrize(("q_len", "kv_len", "batch"), [(1, 1, 1), (1, 90, 2), (700, 700, 1)])
def test_untraced_functions_at_other_sizes(q_len, kv_len, batch):
    mask = made(lambda b, h, i, j: torch.stack([i, j]).argmax() == 0, q_len, kv_len)
    check(operands(q_len, kv_len, batch), needs_vmap, mask, score=needs_no_vmap, keep=causal)


@pytest.mark.parametrize("size", [1e-6, 1.0, 1e6])
def test_the_maximum_is_exact_among_ties_and_at_any_size(size):
    values = (torch.randn(70, 9) * size).repeat(1, 10)
    _, aux = flex.flex_attention(
        *operands(), lambda s, b, h, i, j: values[i, j], return_aux=AuxRequest(max_scores=True)
    )
    assert aux.lse is None
    torch.testing.assert_close(aux.max_scores, values.amax(1).expand(2, 4, 70), atol=3e-9, rtol=2e-7)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)])
def test_results_are_torchs_in_layout_dtype_and_empty_rows(order):
    q, k, v = operands(grad=False)
    q = q.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])
    options = {"block_mask": made(lambda b, h, i, j: i > j + 9), "return_lse": True, "kernel_options": {"BLOCK_M": 32}}
    ours, torchs = (call(q, k, v[..., :8], **options) for call in (flex.flex_attention, imported_earlier))
    assert ours[1][..., :10].isneginf().all()
    torch.testing.assert_close(ours, torchs)
    assert ours[0].stride() == torchs[0].stride()


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        (lambda: {"key": torch.zeros(2, 2, 90, 16)}, ValueError, "enable_gqa"),
        (lambda: {"key": torch.zeros(3, 4, 90, 16)}, ValueError, "batch of 2 and key of 3"),
        (lambda: {"key": torch.zeros(4, 90, 16)}, NotImplementedError, "key is nested or has another rank"),
        (lambda: {"value": torch.zeros(2, 4, 90, 16).to(torch.float8_e5m2)}, NotImplementedError, "value has dtype"),
        (lambda: {"block_mask": made(causal, 64, 90)}, ValueError, "block_mask is for the lengths"),
        (lambda: {"block_mask": made(causal, heads=3)}, ValueError, "must broadcast"),
        (lambda: {"block_mask": made(causal).to("meta")}, RuntimeError, "block_mask is on meta"),
        (lambda: {"block_mask": torch.ones(70, 90).bool()}, TypeError, "must be a BlockMask"),
        (lambda: {"score_mod": 1}, TypeError, "score_mod is a int"),
        (lambda: {"score_mod": lambda s, b, h, i, j: None}, TypeError, "score_mod returned a NoneType"),
        (lambda: {"score_mod": lambda s, b, h, i, j: s + torch.ones(3)}, ValueError, "score_mod returned shape"),
        (lambda: {"kernel_options": 3}, TypeError, "kernel_options"),
        (lambda: {"return_aux": True}, TypeError, "AuxRequest"),
        (lambda: {"return_aux": EVERYTHING, "return_lse": True}, ValueError, "both given"),
    ],
)
def test_bad_arguments_are_named(change, error, text):
    with pytest.raises(error, match=text):
        flex.flex_attention(**{**dict(zip(("query", "key", "value"), operands())), **change()})


def served(call, *arguments, **options):
    """The result, and whether anyattn ran a pass for it."""
    before = sum(anyattn._dispatch.served.values())
    return call(*arguments, **options), sum(anyattn._dispatch.served.values()) > before


def test_the_patch_reaches_earlier_names_and_is_undone():
    parameters = list(inspect.signature(imported_earlier).parameters)
    with anyattn.patch():
        assert list(inspect.signature(theirs.flex_attention).parameters) == parameters
        check(operands(), relative, made(causal), call=imported_earlier)
    assert not _tally.left
    with pytest.raises(NotImplementedError, match="backward on CPU"):
        imported_earlier(*operands())


def test_the_patch_waits_for_the_import():
    program = """
import sys, torch, anyattn
anyattn.patch("flex")
assert not {"torch._dynamo", "torch.nn.attention.flex_attention"} & set(sys.modules)
from torch.nn.attention.flex_attention import flex_attention
q = torch.randn(1, 1, 4, 8, requires_grad=True)
flex_attention(q, q, q).sum().backward()
assert q.grad.any()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.plain_memory
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_function_compiled_before_the_patch_is_one_graph(dynamic, device):
    compiled = torch.compile(imported_earlier, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    table = torch.randn(4, 160, device=device, requires_grad=True)

    def score_mod(score, b, h, i, j):
        return score + table[h, i - j + 89]

    with anyattn.patch("flex"):
        for q_len, kv_len in ((70, 90), (50, 60)):
            mask = made(or_masks(causal, lambda b, h, i, j: j < 9), q_len, kv_len, device=device)
            qkv = operands(q_len, kv_len, kv_heads=2, device=device)
            options = {"enable_gqa": True, "kernel_options": {"BLOCK_M": 32}, "most": device == "cpu"}
            check(qkv, score_mod, mask, learned=[table], call=compiled, **options)
    assert not _tally.left


@pytest.mark.plain_memory
def test_inductor_compiles_a_call(device):
    with anyattn.patch("flex"):
        call = torch.compile(imported_earlier, fullgraph=True)
        check(operands(device=device), None, made(causal, device=device), call=call, most=False)


@pytest.mark.parametrize("wrapped", [imported_earlier, lambda *qkv, **options: imported_earlier(*qkv, **options) * 1])
def test_a_compiled_function_that_has_run_follows_the_patch_and_its_undoing(wrapped):
    compiled, qkv, mask = torch.compile(wrapped, fullgraph=True, backend="eager"), operands(grad=False), made(causal)
    run = functools.partial(served, compiled, *qkv, score_mod=relative, block_mask=mask)
    before = run()
    with anyattn.patch("flex"):
        during = run()
    assert [before[1], during[1], run()[1]] == [False, True, False]
    torch.testing.assert_close(during[0], before[0])


def test_a_compiled_function_that_cannot_be_traced_stays_with_torch_if_torch_can_run_it():
    qkv = operands(grad=False)
    with anyattn.patch("flex"):
        compiled = torch.compile(imported_earlier, fullgraph=True, backend="eager")
        outs = [compiled(*qkv, needs_vmap) for _ in range(3)]
        assert _tally.left == {
            "FlexAttention calls left to torch for a function that would break the compiled graph": 1
        }
        torch.testing.assert_close(outs[2], dense(*qkv, needs_no_vmap)[0].float())
        check(operands(), needs_vmap, score=needs_no_vmap, call=torch.compile(imported_earlier, backend="aot_eager"))


@pytest.mark.parametrize("compiled", [False, True])
def test_what_cannot_be_served_goes_to_torch(compiled):
    q, k, v = operands(grad=False)
    expected = imported_earlier(q, k.bfloat16(), v.bfloat16())
    with anyattn.patch("flex"):
        call = torch.compile(imported_earlier, fullgraph=True, backend="eager") if compiled else imported_earlier
        assert torch.equal(call(q, k.bfloat16(), v.bfloat16()), expected)
        assert _tally.left == {"FlexAttention calls left to torch for their dtypes, shapes or options": 1}
        with pytest.raises(ValueError, match="block_mask was created for"):
            imported_earlier(q, k, v, block_mask=made(causal, 64, 64))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_keeps_torchs_operator(strict):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return imported_earlier(q, k, v, relative)

    with anyattn.patch("flex"):
        graph = str(torch.export.export(Layer(), tuple(operands(grad=False)), strict=strict).graph)
    assert "higher_order.flex_attention" in graph and "anyattn" not in graph


def test_older_signatures_are_served_and_unknown_ones_left_alone(monkeypatch):
    def older(
        query, key, value, score_mod=None, block_mask=None, scale=None, enable_gqa=False, return_lse=False,
        kernel_options=None,
    ):  # fmt: skip
        return "torch's"

    qkv, module = operands(), types.ModuleType(theirs.__name__)
    monkeypatch.setitem(sys.modules, theirs.__name__, module)
    module.flex_attention = older
    with anyattn.patch("flex"):
        torch.testing.assert_close(older(*qkv), dense(*qkv)[0].float())
    assert older(*qkv) == "torch's"
    module.flex_attention = lambda query, key, value, novelty=None: "torch's"
    with anyattn.patch("flex"):
        assert module.flex_attention(*qkv) == "torch's"
    assert list(_tally.left) == ["FlexAttention left to torch, since its function has an unknown signature"]


def test_a_transformers_model_trains_on_padded_input(monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    monkeypatch.setattr("transformers.integrations.flex_attention.WrappedFlexAttention._instance", None)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "vocab_size": 50, "num_hidden_layers": 2}
    sizes.update(num_attention_heads=2, num_key_value_heads=1, sliding_window=9, attn_logit_softcapping=0.01)
    ids, keep, results = torch.randint(50, (2, 40)), torch.arange(40) < torch.tensor([[40], [25]]), []
    with anyattn.patch("flex"):
        for name in ("flex_attention", "eager"):
            torch.manual_seed(0)
            config = transformers.Gemma2Config(**sizes)
            model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=name)
            output, ours = served(model, ids, attention_mask=keep.long(), labels=ids.masked_fill(~keep, -100))
            assert ours == (name != "eager")
            results.append([output.logits[keep], *torch.autograd.grad(output.loss, list(model.parameters()))])
    assert not _tally.left
    torch.testing.assert_close(*results)
