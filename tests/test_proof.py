"""On an architecture that the project has not run on, a CUDA backend proves itself before it is used."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import anyattn
from anyattn import _dispatch, _proof
from anyattn._backends import blocked
from anyattn._backends.errors import Unavailable
from anyattn._device import CARDS
from anyattn._plan import select
from anyattn._problem import Problem, Stage

ROWS = 20  # of the tests' own calls


class Fake:
    """`blocked` under another name. `spoil(stage, found)` may change what a pass returns."""

    refusals = staticmethod(blocked.refusals)

    def __init__(self):
        self.proofs, self.passes, self.spoil = [], [], lambda stage, found: None

    def configure(self, problem, stage):
        return blocked.configure(problem._replace(device=CARDS["cpu"]), stage)

    def forward(self, call, *more):
        return self._note("forward", call, blocked.forward(call, *more))

    def backward(self, call, *more):
        return self._note("backward", call, blocked.backward(call, *more))

    def _note(self, stage, call, found):
        (self.passes if call.q.shape[1] == ROWS else self.proofs).append((stage, call.q.dtype, call.v.shape[3]))
        self.spoil(stage, found)
        return found


@pytest.fixture(autouse=True)
def nothing_proved(monkeypatch):
    monkeypatch.setattr(_proof, "verdicts", {})
    monkeypatch.setattr(select, "_failures", {})
    monkeypatch.setattr(select, "_warned", set())


@pytest.fixture
def fake(monkeypatch):
    backend = Fake()
    monkeypatch.setitem(select.BACKENDS, "fake", backend)
    monkeypatch.setattr(select, "_fastest_first", lambda *_: ["fake", "blocked"])
    monkeypatch.setattr(
        blocked, "configure", lambda p, s, real=blocked.configure: real(p._replace(device=CARDS["cpu"]), s)
    )
    monkeypatch.setattr(_dispatch, "describe", lambda device: CARDS["a100"])
    return backend


def step(dim=16, dtype=torch.float32, rows=ROWS, **options):
    q = torch.linspace(-1, 1, rows * 2 * dim).view(1, rows, 2, dim).to(dtype).requires_grad_()
    out = anyattn.attention(q, q, q, **options)
    return out, torch.autograd.grad(out.sum(), q)[0]


def test_each_pass_is_proved_once_for_a_dtype_and_head_dim(fake):
    served, state = _dispatch.served.copy(), torch.get_rng_state()
    step(), step(causal=True), step(softcap=5.0), step(24, torch.bfloat16)
    kinds = [(torch.float32, 16), (torch.bfloat16, 24)]
    assert fake.proofs == [(stage, *kind) for kind in kinds for stage in ("forward", "backward")]
    assert _dispatch.served - served == {"fake": 8} and len(fake.passes) == 8
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("dim", "rows"), [(1, ROWS), (64, 1)])
def test_rounding_is_no_failure(fake, dtype, dim, rows):
    step(dim, dtype, rows, backend="fake")
    assert list(_proof.verdicts.values()) == [None, None]


def test_nothing_is_proved_on_hopper_or_by_explain(fake, monkeypatch):
    q = torch.zeros(1, ROWS, 2, 16)
    assert anyattn.explain(q, q, q, device="a100").forward == "fake"
    monkeypatch.setattr(_dispatch, "describe", lambda device: CARDS["h100"])
    step()
    assert fake.proofs == [] and len(fake.passes) == 2


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("stage", "spoil", "reason"),
    [
        ("forward", lambda found: found.out[0, -1, -1, -1].add_(0.01), "self-test on A100 .*: out is off by"),
        ("forward", lambda found: found.stats[1].add_(0.01), "the LSE is off by 1.0e-02"),
        ("backward", lambda found: found.dk[0, 0, 0, 0].fill_(torch.nan), "dk is off by nan"),
        ("backward", lambda found: fail(RuntimeError("too many resources")), "self-test .*: too many resources"),
        ("forward", lambda found: fail(Unavailable("no compiler", "install one")), "no compiler. Remedy: install one"),
    ],
)
def test_a_failure_is_a_refusal(fake, stage, spoil, reason):
    fake.spoil = lambda at, found: at == stage and spoil(found)
    with pytest.warns(UserWarning, match=f"uses blocked, not fake: .*{reason}"):
        found = step()
    torch.testing.assert_close(found, step(backend="blocked"))
    with pytest.raises(ValueError, match=f"backend='fake' cannot run the {stage} .*{reason}"):
        step(causal=True, backend="fake")
    assert stage not in [at for at, *_ in fake.passes] and len(fake.proofs) == 2


def test_a_full_card_is_no_verdict(fake):
    fake.spoil = lambda *_: fail(torch.cuda.OutOfMemoryError("out of memory"))
    with pytest.raises(torch.cuda.OutOfMemoryError):
        step()
    fake.spoil = lambda *_: None
    step()
    assert [stage for stage, *_ in fake.proofs] == ["forward", "forward", "backward"] and len(fake.passes) == 2


def test_the_callers_modes_do_not_reach_it(fake):
    q = torch.randn(3, 1, ROWS, 2, 16)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "anyattn")
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16), torch.device("meta"):
            assert anyattn.attention(q[0], q[0], q[0]).is_inference()
        torch.func.vmap(torch.func.grad(lambda x: anyattn.attention(x, x, x).sum()))(q)
    assert list(_proof.verdicts.values()) == [None] * 3


def test_threads_share_one_proof(fake):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(step, [16] * 4))
    assert len(fake.proofs) == 2 and len(fake.passes) == 8


@pytest.mark.gpu
@pytest.mark.plain_memory
@pytest.mark.parametrize("capturing", [False, True])
@pytest.mark.parametrize("name", [name for name in select.BACKENDS if _proof.is_needed(name, CARDS["a100"])])
def test_real_kernels_pass_and_leave_a_graph_alone(monkeypatch, name, capturing):
    q, k, v, d_out = (torch.randn(2, 200, 2, 64, dtype=torch.float16, device="cuda") for _ in range(4))
    operands = [x.requires_grad_() for x in (q, k, v)]
    try:
        anyattn.explain(q, k, v, backend=name)
    except ValueError as reason:
        pytest.skip(str(reason))

    def run():
        out = anyattn.attention(q, k, v, causal=True, backend=name, deterministic=True)
        return out.detach(), *torch.autograd.grad(out, operands, d_out)

    monkeypatch.setattr(_proof, "RUN_ON", set())
    state = torch.cuda.get_rng_state()
    if capturing:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = run()
        graph.replay()
    else:
        found = run()
    assert list(_proof.verdicts.values()) == [None, None]
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert all(map(torch.equal, found, run()))


@pytest.mark.gpu
@pytest.mark.plain_memory
@pytest.mark.parametrize("short", [16, 64])
@pytest.mark.parametrize("stage", Stage)
def test_the_kernels_for_short_sequences_pass(short, stage, monkeypatch):
    monkeypatch.setattr(_proof, "RUN_ON", set())
    problem = Problem(CARDS["a100"], torch.bfloat16, 64, 64, short=short)
    assert _proof.refusal("mma", problem, stage, torch.device("cuda", 0)) is None
    assert [key[1].short for key in _proof.verdicts] == [short]
