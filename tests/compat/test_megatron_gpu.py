"""megatron-core's GPTModel on a GPU in bfloat16, with nothing of it mocked."""

import importlib.util

import pytest
import torch
import torch.distributed as dist

from anyattn.compat.megatron import CoreAttention

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.plain_memory,
    pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core"),
    pytest.mark.filterwarnings("ignore"),  # that Apex and TransformerEngine are absent
]

LENGTH = 384


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    from megatron.core import parallel_state, tensor_parallel

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(1, 1, create_gloo_process_groups=False)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    yield
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


def configure(**options):
    from megatron.core.transformer import TransformerConfig

    sizes = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "num_query_groups": 1, "kv_channels": 512}
    fixed = {"use_cpu_initialization": True, "hidden_dropout": 0.0, "attention_dropout": 0.0, "init_method_std": 0.1}
    return TransformerConfig(**{**sizes, **fixed, **options})


def gradients(dtype, losses, ours=False):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    torch.manual_seed(0)
    spec = get_gpt_layer_local_spec()
    if ours:
        spec.submodules.self_attention.submodules.core_attention = CoreAttention
    config = configure(window_size=(99, 0), window_attn_skip_freq=2, bf16=dtype == torch.bfloat16)
    model = GPTModel(config, spec, 64, LENGTH, position_embedding_type="rope").to("cuda", dtype)
    losses(model).mean().backward()
    return torch.cat([parameter.grad.float().flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("packed", [False, True])
def test_a_step_at_head_dim_512_is_as_accurate_as_the_original(packed):
    from megatron.core.packed_seq_params import PackedSeqParams

    ids = torch.randint(64, (1 if packed else 2, LENGTH), generator=torch.Generator().manual_seed(0)).cuda()
    cu = torch.tensor([0, 131, LENGTH], dtype=torch.int32, device="cuda")
    lengths = PackedSeqParams("thd", cu, cu, max_seqlen_q=253, max_seqlen_kv=253) if packed else None

    def apart(model):
        parts = ids.split([131, 253] if packed else LENGTH, 1)
        return torch.cat([model(part, None, None, labels=part) for part in parts], 1)

    found = gradients(torch.bfloat16, lambda model: model(ids, None, None, labels=ids, packed_seq_params=lengths), True)
    right, plain = gradients(torch.float32, apart), gradients(torch.bfloat16, apart)
    assert (found - right).norm() <= 2 * (plain - right).norm() < 0.1 * right.norm()


def test_dropout_draws_from_the_tensor_parallel_stream():
    from megatron.core.transformer.enums import AttnMaskType

    module = CoreAttention(configure(attention_dropout=0.5), 1, AttnMaskType.causal)
    q = torch.randn(64, 1, 2, 64, dtype=torch.bfloat16, device="cuda")
    before = torch.cuda.get_rng_state()
    assert not torch.equal(module(q, q, q, None), module(q, q, q, None))
    assert torch.equal(torch.cuda.get_rng_state(), before)
