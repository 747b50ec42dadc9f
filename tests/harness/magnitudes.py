"""Operands far outside float16's range, for kernels that compute through it."""

import functools

import torch

import anyattn

from .cases import CASES
from .compare import errors

# Powers of two for q, k, v and dO. A pair is a range from which each token draws its own.
MAGNITUDES = {
    "huge_values": (0, 0, 100, 0),
    "tiny_values": (0, 0, -100, 0),
    "huge_queries": (90, -90, 0, 0),
    "huge_keys": (-90, 90, 0, 0),
    "tiny_gradients": (0, 0, 0, -90),
    "huge_gradients": (0, 0, -20, 110),
    "uneven_values": (0, 0, (-40, 40), 0),
    "uneven_gradients": (0, 0, 0, (-40, 40)),
    "uneven_keys": (0, (-60, 0), 0, 0),
}


def check_magnitudes(name, dtype, dim, device):
    """The accuracy rule must hold, and an outlier must not touch the rows that do not see it."""
    inputs, generator = CASES["causal"].at(dtype=dtype, dim=dim).draw(device), torch.Generator().manual_seed(0)
    for field, power in zip(("q", "k", "v", "d_out"), MAGNITUDES[name]):
        x = getattr(inputs, field).detach()
        low, high = power if isinstance(power, tuple) else (power, power)
        powers = torch.randint(low, high + 1, (*x.shape[:3], 1), generator=generator)
        inputs = inputs._replace(**{field: x * (2.0**powers).to(x)})
    attention = functools.partial(anyattn.attention, backend="mma")
    found = errors(attention, inputs)
    assert all(error.passed for error in found.values()), found

    q, k, v = inputs[:3]
    loud_k, loud_v = k.clone(), v.clone()
    loud_k[:, -1] = loud_v[:, -1] = 1e38
    quiet, loud = attention(q, k, v, causal=True), attention(q, loud_k, loud_v, causal=True)
    assert torch.equal(quiet[:, :128], loud[:, :128])
    assert torch.allclose(
        quiet[:, :-1], loud[:, :-1], rtol=0, atol=float(quiet.abs().max()) * 4 * torch.finfo(dtype).eps
    )
