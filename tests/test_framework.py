"""Every backend inside torch's machinery: compilation, autocast, checkpointing, graphs, streams and threads."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import anyattn
from anyattn import Sequences, masks
from anyattn._call import split
from anyattn._features.tracing import COMPILES_FUNCTIONS
from anyattn._normalise import normalise
from anyattn._ops import operator
from harness.cases import CASES
from harness.compare import run
from harness.drawing import Inputs, Score
from harness.graphs import captured

needs_operators = pytest.mark.skipif(torch.__version__ < "2.4", reason="custom operators came with torch 2.4")


@pytest.fixture
def compiled():
    """torch.compile, with the graphs that it traced in `.graphs`."""
    from torch._dynamo.backends.debugging import aot_eager

    def backend(graph, inputs):
        compile_function.graphs.append(graph)
        return aot_eager(graph, inputs)

    def compile_function(function, fullgraph=True, dynamic=True):
        return torch.compile(function, backend=backend, fullgraph=fullgraph, dynamic=dynamic)

    compile_function.graphs = []
    torch._dynamo.reset()
    return compile_function


def draw(target, name, **changes):
    return CASES[name].at(dim=target.dim, deterministic=True, **changes).draw(target.device)


def assert_same(found, expected):
    for name, tensor in expected.items():
        torch.testing.assert_close(found[name], tensor, atol=0, rtol=0, check_stride=name != "lse", msg=name)


def gradients(out, leaves):
    return [out, *torch.autograd.grad(out, leaves, out.detach())]


@needs_operators
@pytest.mark.plain_memory
@pytest.mark.parametrize("name", ["strides_heads_first", "everything", "paged_decode", "spans_packed", "blocks_small"])
def test_compiled_equals_eager(target, compiled, name):
    inputs = draw(target, name, lse_grad=True)
    assert_same(run(compiled(target.attention), inputs), run(target.attention, inputs))


@needs_operators
@pytest.mark.plain_memory
@pytest.mark.parametrize("packed", [False, True])
def test_lengths_do_not_recompile(target, compiled, packed):
    def layer(q, k, offsets, longest):
        if not packed:
            return target.attention(q, k, k, window=(9, 0), mask=masks.chunks(50), deterministic=True)
        seqs = Sequences.from_offsets(offsets, max_q_len=longest)
        return target.attention(q, k, k, causal=True, seqs=seqs, deterministic=True)

    fast, traces = compiled(layer), set()
    for lengths in ([5, 12, 20], [130, 1, 0, 7], [3, 3], [300, 17, 17, 17, 2]):
        shape = (sum(lengths),) if packed else (len(lengths), sum(lengths))
        leaves = target.normal(*shape, 6), target.normal(*shape, 2)
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=target.device)
        arguments = (*leaves, offsets, offsets.diff().max())
        assert all(map(torch.equal, gradients(fast(*arguments), leaves), gradients(layer(*arguments), leaves)))
        traces.add(len(compiled.graphs))
    assert len(traces) == 1


@needs_operators
@pytest.mark.plain_memory
def test_compiled_call_checks_its_lengths(compiled):
    q = torch.randn(10, 2, 8)
    fast = compiled(lambda offsets: anyattn.attention(q, q, q, seqs=Sequences.from_offsets(offsets)))
    with pytest.raises(ValueError, match="seqs reaches token 11"):
        fast(torch.tensor([0, 4, 11]))


@pytest.mark.plain_memory
def test_a_compiled_model_works_on_every_torch(compiled):
    def layer(q, offsets):
        mask = masks.chunks(4) & masks.band(2, 0)
        return 2 * anyattn.attention(2 * q, q, q, seqs=Sequences.from_offsets(offsets), mask=mask, dropout=1e-9)

    q, offsets = torch.randn(10, 2, 8, requires_grad=True), torch.tensor([0, 4, 10])
    fast = compiled(layer, fullgraph=False, dynamic=False)
    torch.testing.assert_close(gradients(fast(q, offsets), q), gradients(layer(q, offsets), q))


@needs_operators
@pytest.mark.plain_memory
@pytest.mark.parametrize("name", ["predicate", "either", "neither", "score_temperature", "score_curved"])
def test_functions_are_traced_into_the_graph(compiled, name):
    inputs, attention = CASES[name].draw(), compiled(anyattn.attention, fullgraph=COMPILES_FUNCTIONS)
    assert_same(run(attention, inputs), run(anyattn.attention, inputs))


@needs_operators
@pytest.mark.plain_memory
@pytest.mark.parametrize("dynamic", [False, True])
def test_any_traced_function_survives_compiling(dynamic):
    """Also where the compiler cannot follow it, as with ~."""
    table = torch.randn(2, 9)

    def layer(x, width):
        mask = anyattn.masks.predicate(lambda b, h, i, j: ~(abs(2 - i + j) // width % 3 == 1))
        return anyattn.attention(x, x, x, mask=mask, score=lambda s, b, h, i, j: -s / width + table[h][j % 9])

    torch._dynamo.reset()
    fast = torch.compile(layer, backend="aot_eager", dynamic=dynamic)
    for length, width in ((20, 3), (31, 2), (12, 5)):
        x = torch.randn(1, length, 2, 8)
        torch.testing.assert_close(fast(x, width), layer(x, width))


@needs_operators
@pytest.mark.plain_memory
def test_a_function_that_is_not_traced_runs_outside_the_graph(compiled):
    inputs, table = CASES["plain"].draw(), torch.randn(37, 3)
    inputs.options["score"] = Score(lambda t, s, b, h, i, j: s + t[j].sum(-1), [table.requires_grad_()])
    inputs.options["mask"] = anyattn.masks.predicate(lambda b, h, i, j: i >= j if (i >= 0).all() else i < j)
    assert_same(run(compiled(anyattn.attention, fullgraph=False), inputs), run(anyattn.attention, inputs))


@needs_operators
@pytest.mark.plain_memory
def test_inductor(kernels):
    def layer(x):
        q, k, v = (2 * x).transpose(1, 2).chunk(3, 2)
        return kernels.attention(q, k, v, causal=True, deterministic=True).transpose(1, 2) * 2

    torch._dynamo.reset()
    x = kernels.normal(2, 6, 70)
    assert all(map(torch.equal, gradients(torch.compile(layer, fullgraph=True)(x), x), gradients(layer(x), x)))


@needs_operators
@pytest.mark.plain_memory
@pytest.mark.parametrize("name", ["strides_heads_first", "everything"])
def test_opcheck(target, name):
    q, k, v, options, *_ = draw(target, name)
    call = normalise(*(tensor.nan_to_num().requires_grad_() for tensor in (q, k, v)), seeded=True, **options)
    tensors, spec = split(call._replace(backend=target.backend))
    tensors = tuple(x.detach().requires_grad_() if x is not None and x.requires_grad else x for x in tensors)
    report = torch.library.opcheck(torch.ops.anyattn.attend.default, operator.encoded(spec, "", tensors))
    assert set(report.values()) == {"SUCCESS"}


def test_meta_tensors():
    q = torch.empty(2, 1 << 20, 4, 512, device="meta", requires_grad=True)
    out, lse = anyattn.attention(q, q, q[..., :64], causal=True, return_lse=True)
    assert (out.shape, lse.shape) == ((2, 1 << 20, 4, 64), (2, 4, 1 << 20))
    assert torch.autograd.grad(out.sum(), q)[0].shape == q.shape


def test_autocast(target):
    q, k = target.normal(2, 40, 2, dtype=torch.float32), target.normal(2, 40, 2)
    expected = gradients(target.attention(q.bfloat16(), k, k, deterministic=True), (q, k))
    with torch.autocast(target.device, torch.bfloat16):
        found = gradients(target.attention(q, k, k, deterministic=True), (q, k))
        assert anyattn.attention(q.double(), k.double(), k.double()).dtype == torch.float64
    assert [tensor.dtype for tensor in found] == [torch.bfloat16, torch.float32, torch.bfloat16]
    assert all(map(torch.equal, found, expected))


def test_inference_mode_leaves_nothing_behind(target):
    """Whatever the first call caches must serve a later call that records gradients."""
    inputs = draw(target, "spans_packed")
    with torch.inference_mode():
        out = target.attention(*inputs[:3], **inputs.options)
    assert torch.equal(out, run(target.attention, inputs)["out"])


def test_default_device_and_dtype_do_not_matter(target):
    inputs = draw(target, "everything")
    expected = run(target.attention, inputs)

    def elsewhere(*operands, **options):
        with torch.device("meta"):
            return target.attention(*operands, **options)

    torch.set_default_dtype(torch.float64)
    try:
        assert_same(run(elsewhere, inputs), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.plain_memory
@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize("mode", ["reentrant", "not_reentrant", pytest.param("compiled", marks=needs_operators)])
def test_checkpointing(target, compiled, mode, dropout):
    """The output is linear in v, so `out . d_out == v . dv` only if the backward dropped what the forward did."""

    def twice(q, v, w):
        return torch.stack([target.attention(q, q, values, dropout=dropout, causal=True) for values in (v, w)])

    def layer(*leaves):
        return checkpoint(twice, *leaves, use_reentrant=mode == "reentrant")

    q, v = target.normal(1, 70, 2).detach() / 4, target.normal(1, 70, 2)
    w = v.detach().clone().requires_grad_()
    out = (compiled(layer) if mode == "compiled" else layer)(q, v, w)
    assert torch.equal(out[0], out[1]) == (dropout == 0)
    out.backward(out.detach())
    for part, leaf in zip(out.detach().float(), (v, w)):
        torch.testing.assert_close(part.square().sum(), (leaf.detach().float() * leaf.grad).sum(), atol=0, rtol=3e-3)


def test_no_dropout_leaves_the_generator_alone(target):
    q, state = target.normal(1, 20, 2), torch.get_rng_state if target.device == "cpu" else torch.cuda.get_rng_state
    before = state()
    target.attention(q, q, q, dropout=0.0).sum().backward()
    assert torch.equal(state(), before)


@pytest.mark.parametrize("name", ["bias", "strides_heads_first", "gaps"])
def test_saved_tensors_may_come_back_with_other_strides(target, name):
    def restrided(*operands, **options):
        def pack(tensor):
            return tensor.cpu().mT.contiguous().mT if tensor.dim() > 1 else tensor.cpu()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor.to(target.device)):
            return target.attention(*operands, **options)

    target.check_inputs(draw(target, name), restrided)


def test_edit_in_place_before_backward_raises(target):
    q = target.normal(1, 20, 2)
    k = q * 1
    out = target.attention(q, k, k)
    k.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("leaf", range(5), ids=["q", "k", "v", "bias", "sinks"])
def test_one_operand_alone_needs_a_gradient(target, leaf):
    inputs = draw(target, "bias", sinks=True)
    q, k, v, bias, sinks = operands = [
        t.detach() for t in (*inputs[:3], inputs.options["bias"], inputs.options["sinks"])
    ]
    operands[leaf].requires_grad_()
    target.attention(q, k, v, bias=bias, sinks=sinks, deterministic=True).backward(inputs.d_out)
    expected = run(target.attention, inputs)[("dq", "dk", "dv", "d_bias", "d_sinks")[leaf]]
    torch.testing.assert_close(operands[leaf].grad, expected, atol=0.03, rtol=0.03)


def test_gradcheck():
    q, k, v = (torch.randn(1, 4, heads, 3, dtype=torch.float64, requires_grad=True) for heads in (2, 1, 1))
    bias, sinks = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((4, 4), (2,)))

    def function(q, k, v, bias, sinks):
        return anyattn.attention(q, k, v, bias=bias, sinks=sinks, causal=True, softcap=2.0, return_lse=True)

    assert torch.autograd.gradcheck(function, (q, k, v, bias, sinks))


@needs_operators
def test_results_of_asynchronous_collectives(target):
    """They wrap the real tensor, and their own address is null."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    q, k, v, options, d_out, _ = draw(target, "causal")
    expected = run(target.attention, Inputs(q, k, v, options, d_out))
    with torch.no_grad():
        assert torch.equal(target.attention(*map(AsyncCollectiveTensor, (q, k, v)), **options), expected["out"])
    out = target.attention(q.requires_grad_(), k, v, **options)
    assert torch.equal(torch.autograd.grad(out, q, AsyncCollectiveTensor(d_out))[0], expected["dq"])


@needs_operators
def test_other_wrappers_are_named(target):
    from torch.testing._internal.two_tensor import TwoTensor

    q = target.normal(1, 20, 2).detach()
    with pytest.raises(TypeError, match="k is a TwoTensor; it must be a plain tensor"):
        target.attention(q, TwoTensor(q, q.clone()), q)


@needs_operators
@pytest.mark.plain_memory
def test_export(target):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return target.attention(x, x, x, causal=True, deterministic=True)

    short, long = (target.normal(2, length, 2).detach() for length in (20, 70))
    program = torch.export.export(Layer(), (short,), dynamic_shapes=({1: torch.export.Dim("tokens", max=4096)},))
    assert torch.equal(program.module()(long), Layer()(long))


@pytest.mark.plain_memory
def test_threads(target):
    def step(inputs):
        leaves = [tensor.detach().requires_grad_() for tensor in inputs[:3]]
        return gradients(target.attention(*leaves, **inputs.options), leaves)

    work = [draw(target, name, seed=seed) for name in ("causal", "packed") for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(step, work))
    assert all(all(map(torch.equal, found, step(inputs))) for found, inputs in zip(together, work))


@pytest.mark.plain_memory
@pytest.mark.parametrize("name", ["causal", "gaps", "paged_decode", "everything", "spans"])
def test_no_host_synchronisation(kernels, name):
    q, k, v, options, d_out, _ = draw(kernels, name)
    kernels.attention(q.requires_grad_(), k, v, **options).backward(d_out)
    torch.cuda.set_sync_debug_mode("error")
    try:
        kernels.attention(q, k, v, **options).backward(d_out)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert q.grad.isfinite().all()


@pytest.mark.plain_memory
def test_cuda_graph_sees_new_inputs_and_lengths(kernels):
    data = [kernels.normal(300, heads).detach() for heads in (4, 2, 2)]
    offsets = torch.tensor([0, 100, 200, 300], dtype=torch.int32, device="cuda")

    def step():
        leaves, seqs = [tensor.detach().requires_grad_() for tensor in data], Sequences.from_offsets(offsets)
        return gradients(kernels.attention(*leaves, seqs=seqs, causal=True, deterministic=True), leaves)

    graph, results = captured(step)
    for edges in ([0, 1, 290, 300], [0, 0, 40, 170]):
        offsets.copy_(torch.tensor(edges))
        for tensor in data:
            tensor.normal_()
        graph.replay()
        assert all(map(torch.equal, results, step()))


@pytest.mark.plain_memory
def test_cuda_graph_drops_anew_at_each_replay(kernels):
    q, values = kernels.normal(1, 64, 2).detach() / 4, kernels.normal(1, 64, 2).detach()

    def step():
        v = values.detach().requires_grad_()
        return gradients(kernels.attention(q, q, v, dropout=0.2, causal=True), v)

    (graph, (out, dv)), seen = captured(step), []
    for _ in range(3):
        graph.replay()
        assert not any(torch.equal(out, earlier) for earlier in seen)
        torch.testing.assert_close(out.float().square().sum(), (values.float() * dv).sum(), atol=0, rtol=3e-3)
        seen.append(out.clone())


@pytest.mark.plain_memory
def test_side_streams(kernels):
    """Each stream fills its q late, and both attend at once."""
    sources = [kernels.normal(2, 300, 2) for _ in range(2)]
    expected = [gradients(kernels.attention(q, q, q, causal=True, deterministic=True), q) for q in sources]
    found = []
    torch.cuda.synchronize()
    for source in sources:
        with torch.cuda.stream(torch.cuda.Stream()):
            q = torch.full_like(source, torch.nan)
            torch.cuda._sleep(50_000_000)
            q.copy_(source.detach()).requires_grad_()
            found.append(gradients(kernels.attention(q, q, q, causal=True, deterministic=True), q))
    torch.cuda.synchronize()
    assert all(map(torch.equal, itertools.chain(*found), itertools.chain(*expected)))
