"""Which derivative a pass computes, as a chain of steps from attention itself, and which tensors go in and come out.

Step "f" is forward mode: it also takes a tangent for each input, and gives the tangents of the outputs. Step "b" is a
backward pass: it also takes a gradient for each output, and gives the gradients of the inputs. "B" is "b" with the
gradient of the bias, which is large. So "" is attention, "b" its backward pass, and "fb" the gradient of a JVP.
"""

from __future__ import annotations

import torch

from .._call import LEARNED, Call, stats_dtype

RESULT = ("out", "stats")
FIRST_BACKWARD = ("b", "B")  # these also get the result of the forward pass, after their inputs


def roles(chain: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """For each input and each output, the tensor of attention itself whose shape it has."""
    inputs: tuple[str, ...] = LEARNED
    outputs: tuple[str, ...] = RESULT
    for step in chain:
        inputs, outputs = (inputs + inputs, outputs) if step == "f" else (inputs + outputs, inputs)
    return inputs, outputs


def extra_roles(chain: str) -> tuple[str, ...]:
    """Of the tensors that a pass gets after those of its call."""
    return roles(chain)[0][len(LEARNED) :] + (RESULT if chain in FIRST_BACKWARD else ())


def output_roles(call: Call, chain: str) -> list[str | None]:
    """With None for each output that is None."""
    with_bias = call.bias is not None and chain.rstrip("f").endswith("B")
    absent = {"bias": not with_bias, "sinks": call.sinks is None, "captured": call.captured is None}
    return [None if absent.get(role) else role for role in roles(chain)[1]]


def shape_and_dtype(call: Call, role: str) -> tuple[tuple[int, ...], torch.dtype]:
    batch, rows, heads, _ = call.q.shape
    if role == "out":
        return (batch, rows, heads, call.v.shape[3]), call.q.dtype
    if role == "stats":
        return (2, batch, heads, rows), stats_dtype(call.q.dtype)
    return getattr(call, role).shape, getattr(call, role).dtype
