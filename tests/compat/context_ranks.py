"""The checks of the drop-ins that each of four ranks makes. `harness/ranks.py` runs them.

Tokens are split here by the recipe in the clients' own documentation, not by `anyattn.parallel.Sharding`.
"""

import contextlib
import functools
import importlib.util
import itertools
import warnings
from unittest import mock

import pytest
import torch
import torch._dynamo
import torch.distributed as dist
from torch.testing import assert_close

import anyattn
from anyattn.compat.megatron import CoreAttention
from anyattn.compat.transformer_engine import DotProductAttention

warnings.simplefilter("ignore")  # that Apex and TransformerEngine are absent
HAS_MEGATRON = importlib.util.find_spec("megatron") is not None
if HAS_MEGATRON:
    torch._dynamo.config.disable = True  # Megatron would compile its small functions on every rank
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.transformer import TransformerConfig

RANKS, LENGTH = 4, 32
COLLECTIVES = {"p2p": "batch_isend_irecv", "all_gather": "all_gather", "a2a": "all_to_all_single"}


def offsets():
    """Of the slots of two packed sequences, and of the tokens that they use."""
    return torch.tensor([0, 8, 32], dtype=torch.int32), torch.tensor([0, 5, 26], dtype=torch.int32)


def zigzag(packed, rank, ranks):
    sequences = torch.arange(LENGTH).split(offsets()[0].diff().tolist() if packed else LENGTH)
    return torch.cat([tokens.view(2 * ranks, -1)[[rank, 2 * ranks - 1 - rank]].flatten() for tokens in sequences])


def summed(tensor, group=None):
    total = tensor.detach().clone()
    dist.all_reduce(total, group=group)
    return total


@contextlib.contextmanager
def communicating_by(comm_type):
    dist.barrier()
    names = [COLLECTIVES[each] for each in comm_type.split("+")] if comm_type else []
    with contextlib.ExitStack() as stack:
        spies = [stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name))) for name in names]
        yield
    assert all(spy.called for spy in spies)


@functools.cache
def two_levels():
    inner, outer = ([dist.new_group(ranks) for ranks in level] for level in ([[0, 1], [2, 3]], [[0, 2], [1, 3]]))
    return [inner[dist.get_rank() // 2], outer[dist.get_rank() % 2]]


def transformer_engine(comm_type, layout, balancing=None):
    torch.manual_seed(0)
    packed, rank = layout == "thd", dist.get_rank()
    lead = {"sbhd": (LENGTH, 2), "bshd": (2, LENGTH), "thd": (LENGTH,)}[layout]
    *inputs, d_out = (torch.randn(*lead, *shape).double() for shape in ((8, 8), (2, 8), (2, 6), (48,)))
    slots, used = offsets()
    lengths = {} if layout == "sbhd" else {"cu_seqlens_q": used, "cu_seqlens_kv": used}
    if packed:
        lengths.update(cu_seqlens_q_padded=slots, cu_seqlens_kv_padded=slots)
    options = {"attn_mask_type": "padding_causal" if lengths else "causal", "window_size": (13, 0), "softcap": 2.0}
    options.update(qkv_format=layout, softmax_type="learnable" if lengths else "vanilla", return_max_logit=True)
    module = DotProductAttention(8, (8, 6), 2, **options).double()
    own = torch.arange(LENGTH).view(RANKS, -1)[rank] if balancing else zigzag(packed, rank, RANKS)

    def local(tensors):
        return [tensor.index_select(int(layout == "bshd"), own) for tensor in tensors]

    def step(*tensors):
        leaves = [tensor.clone().requires_grad_() for tensor in tensors[:3]]
        out, largest = module(*leaves, **lengths)
        gradients = torch.autograd.grad(out, [*leaves, *module.parameters()], tensors[3])
        return [out, *gradients[:3]], largest, gradients[3:]

    by_token, largest, d_sinks = step(*inputs, d_out)
    group = two_levels() if comm_type == "a2a+p2p" else dist.group.WORLD
    module.set_context_parallel_group(group, list(range(RANKS)), None, comm_type, balancing)
    with communicating_by(comm_type):
        found = step(*local((*inputs, d_out)))
    assert_close((*found[:2], [summed(share) for share in found[2]]), (local(by_token), largest, d_sinks))


def transformer_engine_dropout(comm_type):
    """Ranks share their seed, yet no two rows or heads drop the same weights. An identity V shows which they drop."""
    torch.manual_seed(0)
    q = torch.zeros(LENGTH // RANKS, 1, 4, LENGTH)
    v = torch.eye(LENGTH)[zigzag(False, dist.get_rank(), RANKS), None, None].expand_as(q)
    group = two_levels() if comm_type == "a2a+p2p" else dist.group.WORLD
    module = DotProductAttention(4, LENGTH, None, 0.5, attn_mask_type="no_mask", cp_group=group, cp_comm_type=comm_type)
    own = (module(q, q, v).view(-1, LENGTH) * LENGTH).round()
    dist.all_gather(parts := [torch.empty_like(own) for _ in range(RANKS)], own)
    weights = torch.cat(parts)
    assert weights.unique().tolist() == [0, 2] and len(weights.unique(dim=0)) == len(weights)


def refusals_are_named():
    q = torch.zeros(8, 1, 4, 8)
    for error, words, settings, options in (
        (ValueError, "cp_comm_type is 'ring'", {"cp_comm_type": "ring"}, {}),
        (ValueError, "two groups", {"cp_group": two_levels()}, {}),
        (NotImplementedError, "attention_mask", {"attn_mask_type": "arbitrary"}, {"attention_mask": q > 0}),
        (
            NotImplementedError,
            "core_attention_bias",
            {},
            {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": torch.zeros(1, 4, 8, 32)},
        ),
    ):
        with pytest.raises(error, match=words):
            DotProductAttention(4, 8, **{"cp_group": dist.group.WORLD, **settings})(q, q, q, **options)
    module = DotProductAttention(4, 8, cp_group=two_levels(), cp_comm_type="a2a+p2p")
    for words, part in (("multiples of 8", q[:7]), ("3 heads", q[:, :, :3])):
        with pytest.raises(ValueError, match=words):
            module(part, part, part)


def gpt_step(way, size, comm_type, packed, group=None):
    """The loss and gradients of a model with a windowed and a full layer at head dim 512, over `size` ranks."""
    torch.manual_seed(0)
    sizes = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "num_query_groups": 1, "kv_channels": 512}
    config = TransformerConfig(
        **sizes,
        use_cpu_initialization=True,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method_std=0.2,
        window_size=(9, 0),
        window_attn_skip_freq=2,
        context_parallel_size=1 if group else size,
        cp_comm_type=comm_type,
    )
    spec = get_gpt_layer_local_spec()
    if way == "slot":
        spec.submodules.self_attention.submodules.core_attention = CoreAttention
    ids, positions = torch.randint(64, (1 if packed else 2, LENGTH)), torch.arange(LENGTH)
    real = (positions < 5) | ((positions >= 8) & (positions < 29)) if packed else positions >= 0
    slots, used = offsets()
    lengths = PackedSeqParams("thd", used, used, slots, slots, 24, 24, group and size, group) if packed else None
    group = parallel_state.get_context_parallel_group()
    own = zigzag(packed, group.rank(), size) if size > 1 else positions
    with anyattn.patch("megatron") if way == "patch" else contextlib.nullcontext():
        model = GPTModel(config, spec, 64, LENGTH).to(ids.device)
        losses = model(ids[:, own], own[None], None, labels=ids.roll(-1, 1)[:, own], packed_seq_params=lengths)
        loss = losses[:, real[own]].sum() / real.sum()
        loss.backward()
    found = {"loss": loss, **{name: parameter.grad for name, parameter in model.named_parameters()}}
    return {name: summed(tensor, group) if size > 1 else tensor for name, tensor in found.items()}


@functools.cache
def unsplit():
    parallel_state.initialize_model_parallel()
    right = {packed: gpt_step("slot", 1, None, packed) for packed in (False, True)}
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(context_parallel_size=2)
    return right


def megatron(way, comm_type, packed, per_call=False):
    right = unsplit()[packed]
    with communicating_by(comm_type):
        found = gpt_step(way, 2, comm_type, packed, parallel_state.get_context_parallel_group() if per_call else None)
    assert_close(found, right)


def megatron_in_two_levels():
    """It comes last, since it regroups the ranks."""
    right = unsplit()
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(context_parallel_size=RANKS)
    with mock.patch.object(parallel_state, "_HIERARCHICAL_CONTEXT_PARALLEL_GROUPS", two_levels()):
        for way, packed in (("slot", True), ("patch", False)):
            with communicating_by("a2a+p2p"):
                assert_close(gpt_step(way, RANKS, "a2a+p2p", packed), right[packed])


def on(device, check, *arguments):
    def run():
        with torch.device(device):
            check(*arguments)

    return run


def checks(device):
    found = [
        (transformer_engine, *each) for each in itertools.product((*COLLECTIVES, "a2a+p2p"), ("sbhd", "bshd", "thd"))
    ]
    found += [(transformer_engine, comm_type, "thd", "no_load_balance") for comm_type in ("all_gather", "a2a+p2p")]
    found += [(transformer_engine_dropout, comm_type) for comm_type in (*COLLECTIVES, "a2a+p2p")]
    found += [(refusals_are_named,)]
    if HAS_MEGATRON:
        found += [(megatron, "slot", *each) for each in itertools.product(COLLECTIVES, (False, True))]
        found += [
            (megatron, "patch", None, False),
            (megatron, "patch", "a2a", True),
            (megatron, "slot", None, True, True),
            (megatron_in_two_levels,),
        ]
    return {"-".join((check.__name__, *map(str, rest))): on(device, check, *rest) for check, *rest in found}
