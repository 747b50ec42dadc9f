"""The forward and backward as sequences of launches. Importing this module imports Triton."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._call import Call, Gradients, Result, Upstream
from ..._score.lowering import Code, lower
from .. import pages, scratch, sums
from ..tape import Recorder
from .arguments import Job, Whole, operand, output, planes, prepare
from .config import Config, Method
from .kernels import (
    aligned_bias,
    backward_kv,
    backward_q,
    bias_gradient,
    centres,
    check,
    decode,
    forward,
    intervals,
    learning,
    padding,
    row_terms,
    slab_backward,
    slab_forward,
    split,
)
from .records import Inputs, RowFacts
from .stripes import stripes


def run_forward(call: Call, config: Config, recorder: Recorder) -> Result:
    call = aligned_bias.run(call, recorder)
    rows, shared, whole = call.q.shape[1], _whole(call, config, recorder), None
    for cut, stripe in stripes(call):
        part = _forward(_job(call, stripe, cut.start, shared, recorder), config)
        if cut.stop - cut.start == rows:
            return part
        whole = whole or _empty_result(call, Recorder(call.q.device))
        whole.out[:, cut], whole.stats[..., cut] = part
    assert whole is not None
    return whole


def run_backward(call: Call, result: Result, upstream: Upstream, config: Config, recorder: Recorder) -> Gradients:
    if call.pages is not None:
        return pages.backward(run_backward, call, call.pages, result, upstream, config)
    call = aligned_bias.run(call, recorder)
    # Behind a score function, the bias gets its gradient in the same way as the tensors that the function reads.
    learned = ["bias"] * (upstream.bias_needs_grad and call.score is not None) + ["captured"] * (
        call.captured is not None
    )
    upstream = upstream._replace(bias_needs_grad=upstream.bias_needs_grad and call.score is None)
    shared = _whole(call, config, recorder, learned)
    totals = sums.start(call, shared.lowered.code, learned, recorder)
    found = _stripe_by_stripe(call, result, upstream, config, shared, totals, recorder)
    d_bias, d_captured = sums.finish(call, totals, recorder)
    return found._replace(d_bias=found.d_bias if d_bias is None else d_bias, d_captured=d_captured)


def _whole(call: Call, config: Config, recorder: Recorder, learned: list[str] | None = None) -> Whole:
    """`learned` is None in the forward pass. Split float32 keeps whole scores, since a unit would cost a rounding."""
    lowered = lower(call, call.predicates, learned is not None, learned or (), config.parts == 0, reads_bias=False)
    return Whole(call.q.shape[1], lowered, intervals.run(call, recorder), config.parts)


def _stripe_by_stripe(
    call: Call, result: Result, upstream: Upstream, config: Config, shared: Whole, totals: Any, recorder: Recorder
) -> Gradients:
    rows, code = shared.rows, shared.lowered.code
    dq = dk = dv = d_bias = None
    d_sinks = []
    for cut, stripe in stripes(call):
        job = _job(call, stripe, cut.start, shared, recorder)
        if cut.stop - cut.start == rows:
            return _backward(job, result, upstream, config, code, totals)
        d_lse = None if upstream.d_lse is None else upstream.d_lse[..., cut]
        part = _backward(
            job,
            Result(result.out[:, cut].contiguous(), result.stats[..., cut].contiguous()),
            upstream._replace(d_out=upstream.d_out[:, cut], d_lse=d_lse),
            config,
            code,
            totals,
        )
        if dq is None or dk is None or dv is None:
            dq = call.q.new_empty(call.q.shape)
            dk, dv = (torch.zeros_like(x, dtype=torch.float32) for x in (part.dk, part.dv))
        dq[:, cut] = part.dq
        dk += part.dk
        dv += part.dv
        if part.d_sinks is not None:
            d_sinks.append(part.d_sinks)
        if part.d_bias is not None and call.bias is not None:
            if call.bias.shape[2] == 1:
                d_bias = part.d_bias.float() + (0 if d_bias is None else d_bias)
            else:
                d_bias = call.bias.new_empty(call.bias.shape) if d_bias is None else d_bias
                d_bias[:, :, cut] = part.d_bias
    assert dq is not None and dk is not None and dv is not None
    d_bias = None if d_bias is None or call.bias is None else d_bias.to(call.bias.dtype)
    return Gradients(dq, dk.to(dq.dtype), dv.to(dq.dtype), d_bias, torch.cat(d_sinks, 2) if d_sinks else None)


def _job(call: Call, stripe: Call, origin: int, whole: Whole, recorder: Recorder) -> Job:
    """A stripe that is not the whole call gets its own recorder, so its buffers are freed before the next stripe."""
    recorder = recorder if stripe is call else Recorder(recorder.device)
    return prepare(stripe, origin, whole, recorder)


def _empty_result(call: Call, recorder: Recorder) -> Result:
    batch, rows, heads, _ = call.q.shape
    return Result(
        recorder.buffer((batch, rows, heads, call.v.shape[3]), call.q.dtype), recorder.buffer((2, batch, heads, rows))
    )


def _forward(job: Job, config: Config) -> Result:
    call, method = job.call, config.method
    result = _empty_result(call, job.recorder)
    q, k, v = operand(call.q), operand(call.k, call.pages), operand(call.v, call.pages)
    out, stats = output(result.out), planes(result.stats)
    if not call.checked:
        check.run(job, k)
    if method is Method.DECODE:
        decode.run(job, config.tiles[0], q, k, v, out, stats)
    else:
        if config.parts:
            k, v = split.run(job, k, v, True)
        if method is Method.FUSED:
            forward.run(job, config.tiles[0], q, k, v, out, stats)
        else:
            q = split.run(job, q, None, False)[0] if config.parts else q
            slab_forward.run(job, config.tiles[0], config.tiles[1], Inputs(q, k, v, q), out, stats)
    padding.run(job, result.out, False, result.stats)
    return result


def _backward(job: Job, result: Result, upstream: Upstream, config: Config, code: Code, totals: Any) -> Gradients:
    call = job.call
    tensors = (call.q, call.k, call.v, upstream.d_out)
    x = Inputs(*map(operand, tensors))
    terms, delta, d_sinks = row_terms.run(job, result.out, result.stats, x.d_out, upstream.d_lse)
    fused, whole = config.method is Method.FUSED, not upstream.partial
    # Centring the keys needs to know what each row of dS should sum to. With a curved score that is unknown.
    centred = whole and code.slope is None and not (fused and backward_q.finds_own_centres(config.tiles[0]))
    common = centres.run(job, x.k, call.k.shape[3]) if centred else None
    rows = RowFacts(terms, common, delta, whole, whole and call.sinks is None and upstream.d_lse is None, code.gentle)
    if config.parts:
        q, d_out = split.run(job, x.q, x.d_out, False)
        x = Inputs(q, *split.run(job, x.k, x.v, True), d_out)
    dq, dk, dv = (job.recorder.buffer(tensor.shape, tensor.dtype) for tensor in tensors[:3])
    d_scores = None
    if fused:
        d_scores = _room_for_d_scores(job) if upstream.bias_needs_grad else None
        backward_q.run(
            job, config.tiles[0], x, rows, output(dq), None if d_scores is None else d_scores[..., : call.columns]
        )
        backward_kv.run(job, config.tiles[1], x, terms, output(dk), output(dv))
    else:
        slab_backward.run(job, config.tiles[0], config.tiles[1], x, rows, (output(dq), output(dk), output(dv)))
    for gradient, of_keys in ((dq, False), (dk, True), (dv, True)):
        padding.run(job, gradient, of_keys)
    if code.gradients:
        learning.run(job, config.tiles[2], x, terms, code.gradients, totals)
    d_bias = None
    if upstream.bias_needs_grad and call.bias is not None:
        if d_scores is None and call.bias.shape[3] == call.columns:
            d_scores = bias_gradient.run(job, config.tiles[2], x, terms, call.bias)
        elif d_scores is None:
            d_scores = _row_bias_gradient(result.stats[1], upstream.d_lse, d_sinks)
        d_bias = d_scores
        if (d_scores.shape, d_scores.dtype) != (call.bias.shape, call.bias.dtype):
            d_bias = job.recorder.buffer(call.bias.shape, call.bias.dtype)
            job.recorder.afterwards(_sum_into, d_scores, d_bias)
    return Gradients(dq, dk, dv, d_bias, d_sinks)


def _sum_into(parts: Tensor, total: Tensor) -> None:
    parts = parts[..., : total.shape[3]]
    if parts.dtype != total.dtype:
        total.copy_(parts.sum_to_size(total.shape))
    else:
        torch.sum(parts, [n for n in range(4) if parts.shape[n] != total.shape[n]], keepdim=True, out=total)


def _room_for_d_scores(job: Job) -> Tensor | None:
    """A buffer for dS, if dS is the bias's gradient or fits the scratch cap. Storing it beats recomputing it."""
    call, bias = job.call, job.call.bias
    shape = torch.Size((call.q.shape[0], job.params.heads, call.q.shape[1], call.columns))
    if bias is None or bias.shape[2:] != shape[2:]:
        return None
    if bias.shape != shape:  # it is yet to be summed, so its rows may be padded to whole vectors
        shape = torch.Size((*shape[:3], call.columns + -call.columns % 8))
        if shape.numel() * bias.element_size() > scratch.cap(job.recorder.device):
            return None
    return job.recorder.buffer(shape, bias.dtype, zeroed=not (call.q_side.plain and call.kv_side.plain))


def _row_bias_gradient(log_sum: Tensor, d_lse: Tensor | None, d_sinks: Tensor | None) -> Tensor:
    """The gradient of a bias that is the same for all keys. It changes only the LSE and the weight of the sink."""
    found = torch.zeros_like(log_sum) if d_lse is None else d_lse.masked_fill(log_sum == -torch.inf, 0)
    return (found if d_sinks is None else found - d_sinks)[..., None]
