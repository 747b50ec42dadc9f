"""The checks on DTensors that each of four ranks makes. `harness/ranks.py` runs them."""

import functools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import anyattn
from anyattn import Sequences, masks
from anyattn.compat import flash_attn, xformers

PLACEMENTS = {
    "heads": [Shard(2), Shard(2)],
    "batch": [Shard(0), Replicate()],
    "both": [Shard(0), Shard(2)],
    "tokens": [Shard(1), Shard(2)],
}


@functools.cache
def mesh(device):
    return init_device_mesh(device, (2, 2))


def normal(device, *shape):
    return torch.randn(shape, dtype=torch.float64, device=device)


def options(name, device):
    """Keywords that have gradients, and the others."""
    numbers = functools.partial(torch.tensor, device=device)
    learned = {"bias": normal(device, 1, 4, 6, 6), "sinks": normal(device, 4)} if name == "scores" else {}
    learned = {"table": normal(device, 3, 4, 6)} if name == "functions" else learned
    return learned, {
        "functions": {"mask": masks.prefix(numbers([1, 5, 3])) | (normal(device, 3, 4, 6, 6) < -1)},
        "causal": {"causal": True},
        "scores": {"alibi": normal(device, 3, 4).abs(), "softcap": 2.0},
        "lengths": {"seqs": Sequences.from_padding(kv_used=[6, 0, 2]), "mask": masks.prefix(numbers([1, 5, 3]))},
        "masks": {
            "mask": masks.predicate(lambda b, h, i, j: (b + h + i) % 3 != j % 3) & (normal(device, 3, 1, 1, 6) < 1)
        },
    }[name]


def attention(q, k, v, table=None, **options):
    score = None if table is None else lambda s, b, h, i, j: s * table[b, h, j].tanh()
    return anyattn.attention(q, k, v, score=score, return_lse=True, **options)


def step(function, operands, learned, spread):
    leaves = [spread(x.clone()).requires_grad_() for x in operands] + [
        x.clone().requires_grad_() for x in learned.values()
    ]
    found = function(*leaves[:3], **dict(zip(learned, leaves[3:])))
    found = [whole(x).nan_to_num(neginf=0) for x in (found if isinstance(found, tuple) else [found])]
    return found, list(map(whole, torch.autograd.grad(sum(x.sin().sum() for x in found), leaves)))


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def equals_one_rank(device, placed, name, kv_heads):
    torch.manual_seed(0)
    operands = [normal(device, 3, 6, heads, 8) for heads in (4, kv_heads, kv_heads)]
    learned, others = options(name, device)
    function = functools.partial(attention, **others)
    found = step(function, operands, learned, lambda x: distribute_tensor(x, mesh(device), PLACEMENTS[placed]))
    assert_close(found, step(function, operands, learned, lambda x: x))


def selected_by_head(device, kv_heads):
    torch.manual_seed(0)
    operands = [normal(device, 3, 6, heads, 8) for heads in (4, kv_heads, kv_heads)]
    function = functools.partial(attention, mask=masks.selected(torch.randint(-1, 6, (3, kv_heads, 6, 3))))
    for placed in ("heads", "both"):
        found = step(function, operands, {}, lambda x, on=PLACEMENTS[placed]: distribute_tensor(x, mesh(device), on))
        assert_close(found, step(function, operands, {}, lambda x: x))


def packed_by_head(device):
    torch.manual_seed(0)
    function = functools.partial(anyattn.attention, seqs=Sequences.from_lengths([2, 7]), causal=True)
    operands = normal(device, 3, 9, 4, 8).unbind()
    found = step(function, operands, {}, lambda x: distribute_tensor(x, mesh(device), [Shard(1), Shard(1)]))
    assert_close(found, step(function, operands, {}, lambda x: x))


def sends_nothing_and_keeps_its_placements(device):
    x = distribute_tensor(normal(device, 2, 6, 4, 8), mesh(device), PLACEMENTS["both"]).requires_grad_()
    with CommDebugMode() as counter:
        out = anyattn.attention(x, x, x, causal=True)
        (gradient,) = torch.autograd.grad(out, x, out)
    assert counter.get_total_counts() == 0 and out.placements == gradient.placements == x.placements


def dropout_differs_by_shard_and_not_by_replica(device):
    torch.manual_seed(dist.get_rank())
    x = DTensor.from_local(normal(device, 1, 32, 1, 8) * 0 + 1, mesh(device), [Shard(0), Replicate()])
    own = anyattn.attention(x, x, x, dropout=0.5).to_local()
    dist.all_gather(parts := [torch.empty_like(own) for _ in range(4)], own)
    assert torch.equal(parts[0], parts[1]) and not torch.equal(parts[0], parts[2])


def patched_sdpa(q, k, v):
    with anyattn.patch("sdpa"):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True).transpose(1, 2)


def compiled(q, k, v):
    return torch.compile(anyattn.attention, backend="aot_eager", fullgraph=True)(q, k, v, causal=True)


WAYS = {
    "flash_attn": functools.partial(flash_attn.flash_attn_func, causal=True),
    "xformers": functools.partial(
        xformers.ops.memory_efficient_attention, attn_bias=xformers.ops.LowerTriangularMask()
    ),
    "sdpa": patched_sdpa,
    "compiled": compiled,
}


def through(device, way):
    torch.manual_seed(0)
    operands, before = normal(device, 3, 2, 6, 4, 8).unbind(), sum(anyattn._dispatch.served.values())
    found = step(WAYS[way], operands, {}, lambda x: distribute_tensor(x, mesh(device), PLACEMENTS["both"]))
    assert sum(anyattn._dispatch.served.values()) == before + 2
    assert_close(found, step(functools.partial(anyattn.attention, causal=True), operands, {}, lambda x: x))


def checks(device):
    found = [
        (equals_one_rank, placed, name, kv_heads)
        for placed in PLACEMENTS
        for name, kv_heads in (("causal", 4), ("scores", 2), ("lengths", 1), ("masks", 2), ("functions", 2))
    ]
    found += [
        (packed_by_head,),
        (selected_by_head, 2),
        (sends_nothing_and_keeps_its_placements,),
        (dropout_differs_by_shard_and_not_by_replica,),
    ]
    found += [(through, way) for way in WAYS]
    return {
        "-".join((check.__name__, *map(str, rest))): functools.partial(check, device, *rest) for check, *rest in found
    }
