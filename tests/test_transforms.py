"""torch.func, forward mode and higher derivatives: what works on the plain formula works on ours, and is the same."""

import functools

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import anyattn
from anyattn import Sequences, masks
from anyattn._bench.timing import peak_memory
from anyattn.compat import flash_attn, sdpa, xformers
from harness import reference
from harness.cases import CASES, Case, random_case, selecting

OPTIONS = [
    *("grouped", "packed_window", "padded_unequal", "paged_prefill", "spans_packed", "predicate", "masks_together"),
    *("sinks_without_keys", "bias_over_batch", "bias_infinite", "everything"),
]


def as_function(case, attention, device, dtype=None):
    """The case as a function of one list of its differentiable tensors, and that list."""
    q, k, v, options, *_ = case.draw(device)
    names = [name for name in ("bias", "sinks") if name in options]
    primals = [x.detach().to(dtype or x.dtype) for x in (q, k, v, *(options[name] for name in names))]
    if dtype is not None and "alibi" in options:
        options["alibi"] = options["alibi"].to(dtype)

    def function(given):
        torch.manual_seed(0)
        out, lse = attention(*given[:3], return_lse=True, **{**options, **dict(zip(names, given[3:]))})
        return out, lse.masked_fill(lse.isinf(), 0)

    return function, primals


def directions(primals, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(x.shape, generator=generator).bfloat16().to(x.device, x.dtype) for x in primals]


def loss_of(function):
    """Linear in the results, so that rounding them moves no derivative."""

    def loss(given):
        found = function(given)
        return sum((x * along).sum() for x, along in zip(found, directions(found, 9)))

    return loss


def along(function, primals):
    return lambda given: func.jvp(function, (given,), (directions(primals, 1),))[1]


def penalty(function, primals):
    leaves = [x.clone().requires_grad_() for x in primals]
    first = torch.autograd.grad(loss_of(function)(leaves), leaves, create_graph=True)
    return torch.autograd.grad(first, leaves, directions(primals, 1))


def duals(function, primals):
    with forward_ad.dual_level():
        found = function(list(map(forward_ad.make_dual, map(torch.clone, primals), directions(primals, 1))))
        return [forward_ad.unpack_dual(x).tangent for x in found]


def batched_gradients(function, primals):
    leaves = [x.clone().requires_grad_() for x in primals]
    found = function(leaves)
    upstream = [torch.stack(pair) for pair in zip(directions(found, 1), directions(found, 2))]
    return torch.autograd.grad(found, leaves, upstream, is_grads_batched=True)


def stacked(primals):
    return [torch.stack((x, x + 0.25 * along)) for x, along in zip(primals, directions(primals, 3))]


DERIVATIVES = {
    "grad": lambda f, x: func.grad(loss_of(f))(x),
    "jvp": lambda f, x: along(f, x)(x),
    "duals": duals,
    "gradient of a jvp": lambda f, x: func.grad(loss_of(along(f, x)))(x),
    "jvp of a gradient": lambda f, x: along(func.grad(loss_of(f)), x)(x),
    "penalty": penalty,
    "batched gradients": batched_gradients,
}
DEEPER = {
    "jvp of a jvp": lambda f, x: along(along(f, x), x)(x),
    "third": lambda f, x: func.grad(loss_of(func.grad(loss_of(func.grad(loss_of(f))))))(x),
}


def assert_close(found, exact, dtype):
    assert len(found) == len(exact)
    for ours, right in zip(found, exact):
        allowed = {torch.float64: 1e-9, torch.bfloat16: 0.02}[dtype]
        assert ours.shape == right.shape and (ours - right).norm() <= allowed * right.norm() + allowed


def check(case, derivative, backend, device):
    ours = as_function(case, functools.partial(anyattn.attention, backend=backend), device)
    exact = as_function(case, reference.attention, device, torch.float64)
    assert_close(derivative(*ours), derivative(*exact), case.dtype)


def for_target(target, name):
    return CASES[name].at(dim=target.dim, dtype=torch.float64 if target.device == "cpu" else torch.bfloat16)


@pytest.mark.plain_memory
@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("name", OPTIONS)
def test_derivatives(target, name, derivative):
    if target.dim == 512 and name not in ("grouped", "packed_window"):
        pytest.skip("wide heads differ only in kernels that other tests hold to every option")
    check(for_target(target, name), DERIVATIVES[derivative], target.backend, target.device)


@pytest.mark.parametrize("derivative", DEEPER)
@pytest.mark.parametrize("name", ["packed_window", "everything"])
def test_deeper_derivatives(name, derivative):
    check(CASES[name].at(dim=4, dtype=torch.float64), DEEPER[derivative], None, "cpu")


@pytest.mark.parametrize("seed", range(30))
def test_second_derivatives_of_random_cases(seed, monkeypatch):
    monkeypatch.setenv("ANYATTN_SCRATCH_MB", "4")
    case = random_case(seed, dims=(3, 8), dtypes=(torch.float64,), longest=140, rarity=0.3)
    check(case.at(strides="contiguous"), DERIVATIVES["gradient of a jvp"], None, "cpu")


@pytest.mark.plain_memory
@pytest.mark.parametrize("derivative", ["gradient of a jvp", "penalty", "batched gradients"])
@pytest.mark.parametrize(("n", "name"), [(0, "paged_prefill"), (1, "everything"), (2, "sinks_without_keys")])
def test_derivatives_with_selected_keys(n, name, derivative):
    check(selecting(CASES[name].at(dim=4, dtype=torch.float64), n), DERIVATIVES[derivative], None, "cpu")


def test_pieces_of_a_narrow_window_share_keys():
    case = Case("", (400, 400), window=(9, 2), dim=4, bias="b11k", alibi="bh", dtype=torch.float64)
    check(case, penalty, None, "cpu")


@pytest.mark.plain_memory
@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize("mapped", ["all", "q", "last"])
@pytest.mark.parametrize("name", [*OPTIONS, "bias", "alibi", "prefix", "bool_mask_of_keys"])
def test_vmap_is_a_loop(target, name, mapped, with_gradients):
    if target.dim == 512 and name != "grouped":
        pytest.skip("wide heads differ only in kernels that other tests hold to every option")
    case = for_target(target, name)
    function, primals = as_function(case, target.attention, target.device)
    function = func.grad(loss_of(function)) if with_gradients else function
    chosen = {"all": range(len(primals)), "q": [0], "last": [len(primals) - 1]}[mapped]
    given = [pair.movedim(0, 1) if n in chosen else pair[0] for n, pair in enumerate(stacked(primals))]
    dims = [1 if n in chosen else None for n in range(len(primals))]
    found = func.vmap(function, (dims,), randomness="same")(given)
    each = [function([x if dim is None else x[:, n] for x, dim in zip(given, dims)]) for n in range(2)]
    assert_close(found, [torch.stack(parts) for parts in zip(*each)], case.dtype)


@pytest.mark.plain_memory
@pytest.mark.parametrize(
    "make",
    [
        lambda t: {"seqs": Sequences.from_padding(kv_used=t[:1] + 1)},
        lambda t: {"mask": t > 2},
        lambda t: {"mask": masks.spans(t // 3)},
        lambda t: {"mask": masks.predicate(lambda b, h, i, j: t[i] >= t[j])},
    ],
)
def test_vmap_over_lengths_and_masks(target, make):
    x, values = target.normal(1, 8, 2).detach(), torch.randint(0, 7, (3, 8), device=target.device)

    def function(t):
        return target.attention(x, x, x, **make(t))

    torch.testing.assert_close(func.vmap(function)(values), torch.stack(list(map(function, values))))


def test_vmap_follows_its_rule_for_randomness():
    x = torch.randn(1, 8, 2, 4).expand(2, -1, -1, -1, -1)

    def dropped(randomness):
        return func.vmap(lambda x: anyattn.attention(x, x, x, dropout=0.5), randomness=randomness)(x)

    assert torch.equal(*dropped("same")) and not torch.equal(*dropped("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        dropped("error")


def test_torchs_own_checks_of_every_derivative():
    q, k, v = (torch.randn(1, 3, heads, 2, dtype=torch.float64, requires_grad=True) for heads in (2, 1, 1))
    given = q, k, v, *(torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 3), (2,)))

    def function(q, k, v, bias, sinks):
        return anyattn.attention(q, k, v, bias=bias, sinks=sinks, causal=True, softcap=2.0, return_lse=True)

    batched = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(function, given, check_forward_ad=True, check_batched_forward_grad=True, **batched)
    assert torch.autograd.gradgradcheck(function, given, check_fwd_over_rev=True, **batched)


@pytest.mark.parametrize(
    "transform",
    [
        func.jacrev,
        func.jacfwd,
        func.hessian,
        lambda f: functools.partial(torch.autograd.functional.jacobian, f, vectorize=True),
        lambda f: functools.partial(torch.autograd.functional.jacobian, f, vectorize=True, strategy="forward-mode"),
        lambda f: functools.partial(torch.autograd.functional.hessian, lambda x: f(x).square().sum(), vectorize=True),
    ],
)
def test_jacobians_and_hessians(transform):
    x = torch.randn(1, 3, 1, 2, dtype=torch.float64)
    ours, plain = (
        transform(lambda x, f=f: f(x, x, x, causal=True))(x) for f in (anyattn.attention, reference.attention)
    )
    torch.testing.assert_close(ours, plain)


@pytest.mark.plain_memory
@pytest.mark.parametrize("around", ["nothing", "checkpoint", "grad"])
@pytest.mark.parametrize("name", ["causal", "packed", "dropout"])
def test_the_result_may_be_edited_in_place(target, name, around):
    q, k, v, options, d_out, _ = CASES[name].at(dim=target.dim, deterministic=True).draw(target.device)

    def loss(q, in_place):
        torch.manual_seed(0)
        out, lse = target.attention(q, k, v, return_lse=True, **options)
        out, lse = (out.add_(q).mul_(2), lse.mul_(3)) if in_place else ((out + q) * 2, lse * 3)
        return (out * d_out).sum() + lse.sum()

    def gradient(in_place):
        if around == "grad":
            return func.grad(loss)(q, in_place)
        leaf = q.detach().requires_grad_()
        found = (
            checkpoint(loss, leaf, in_place, use_reentrant=False) if around == "checkpoint" else loss(leaf, in_place)
        )
        return torch.autograd.grad(found, leaf)[0]

    assert torch.equal(gradient(True), gradient(False))


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_forward_mode_needs_no_recording(mode):
    x = torch.randn(1, 9, 2, 4, dtype=torch.float64)
    exact = func.jvp(lambda x: reference.attention(x, x, x), (x,), (x,))
    with mode():
        found = anyattn._ops.passes.compute(*with_tangents(x))
    torch.testing.assert_close(found[0], exact[1])


def with_tangents(x):
    tensors, spec = anyattn._call.split(anyattn._normalise.normalise(x.clone(), x, x))
    return spec, "f", (*tensors, x.clone(), x, x, None, None, None)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="older compilers do not follow these transforms")
@pytest.mark.plain_memory
@pytest.mark.parametrize("name", ["grad", "vmap", "jvp", "per sample"])
def test_transforms_inside_a_compiled_function(name):
    def attend(x):
        return anyattn.attention(x, x, x, causal=True)

    function = {
        "grad": func.grad(lambda x: attend(x).square().sum()),
        "vmap": func.vmap(lambda x: attend(x[None])),
        "jvp": lambda x: func.jvp(attend, (x,), (x.cos(),))[1],
        "per sample": func.vmap(func.grad(lambda x: attend(x[None]).square().sum())),
    }[name]
    torch._dynamo.reset()
    x = torch.randn(2, 9, 2, 4)
    torch.testing.assert_close(torch.compile(function, backend="aot_eager", fullgraph=True)(x), function(x))


@pytest.mark.plain_memory
@pytest.mark.parametrize("derivative", ["gradient of a jvp", "penalty"])
def test_memory_is_linear(target, derivative, monkeypatch):
    if target.backend != "blocked":
        pytest.skip("these derivatives are the same for all backends")
    length, cap = (1024, 16) if target.device == "cpu" else (8192, 256)
    monkeypatch.setenv("ANYATTN_SCRATCH_MB", str(cap))

    def peak(attention):
        case = Case("", (length,), heads=2, kv_heads=1, dim=8, causal=True, dtype=torch.float32)
        function, primals = as_function(case, attention, target.device)
        return peak_memory(lambda: DERIVATIVES[derivative](function, primals), torch.device(target.device))

    assert peak(anyattn.attention) < 2 * (cap << 20) < peak(reference.attention) / 2


def through_patched_sdpa(q, k, v):
    with anyattn.patch("sdpa"):
        return torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


DROP_INS = {
    "flash_attn": flash_attn.flash_attn_func,
    "xformers": xformers.ops.memory_efficient_attention,
    "sdpa": lambda *x: sdpa.scaled_dot_product_attention(*(t.transpose(1, 2).contiguous() for t in x)).transpose(1, 2),
    "sdpa patch": through_patched_sdpa,
}


@pytest.mark.plain_memory
@pytest.mark.parametrize("derivative", [*DERIVATIVES, "vmap", "in place"])
@pytest.mark.parametrize("name", DROP_INS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_drop_ins(device, name, derivative):
    transform = {
        **DERIVATIVES,
        "vmap": lambda f, x: func.vmap(f)(stacked(x)),
        "in place": lambda f, x: penalty(lambda given: [f(given)[0].add_(given[0])], x),
    }[derivative]
    primals = list(CASES["plain"].at(dtype=torch.float64 if device == "cpu" else torch.bfloat16).draw(device)[:3])
    before = sum(anyattn._dispatch.served.values())
    found = transform(lambda given: [DROP_INS[name](*given)], primals)
    assert sum(anyattn._dispatch.served.values()) > before
    exact = transform(lambda given: [reference.attention(*given)], [x.double() for x in primals])
    assert_close(found, exact, primals[0].dtype)
