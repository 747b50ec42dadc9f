"""Parameters are packed only for the tested Triton versions. All others launch through Triton's public interface."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from anyattn._backends.driver import Measure
from anyattn._backends.errors import Unavailable
from anyattn._backends.tape import Recorder, Tape
from anyattn._backends.triton.records import Grid, VectorGrid
from anyattn._device import CARDS, Device
from harness import compare
from harness.cases import CASES

triton = pytest.importorskip("triton")

from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

from anyattn._backends.triton import launch, packing  # noqa: E402


@pytest.mark.parametrize(
    ("version", "card", "packs"),
    [
        ("3.6.0", CARDS["h100"], True),
        ("3.5.1", CARDS["h100"], False),
        ("3.60.0", CARDS["a100"], False),
        ("3.6.0", Device("MI300X", "rocm", (9, 4)), False),
    ],
)
def test_a_c_compiler_is_needed_only_without_packing(monkeypatch, tmp_path, version, card, packs):
    compiled, packed = mock.MagicMock(), object()
    compiled.__getitem__.side_effect = RuntimeError("Failed to find C compiler")
    monkeypatch.setenv("ANYATTN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton, "__version__", version)
    changes = {"describe": card, "target_of": None, "build": compiled, "_by_driver": packed}
    with mock.patch.multiple(launch, **{name: mock.Mock(return_value=value) for name, value in changes.items()}):
        if packs:
            assert launch.load(print, None, (), ()) is packed
        else:
            with pytest.raises(Unavailable, match="Failed to find C compiler") as caught:
                launch.load(print, None, (), ())
            assert caught.value.refusal.remedy.startswith("install a C compiler")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dim", "dtype"),
    [
        ("causal", 64, torch.bfloat16),
        ("causal", 64, torch.float32),
        ("causal", 512, torch.bfloat16),
        ("everything", 64, torch.float16),
        ("paged_decode", 128, torch.bfloat16),
    ],
)
def test_the_public_launch(monkeypatch, name, dim, dtype):
    monkeypatch.setattr(packing, "TESTED", ())
    monkeypatch.setattr(launch, "_loaded", {})
    case = CASES[name].at(dim=dim, dtype=dtype)
    with mock.patch.object(launch, "_by_driver") as by_driver, mock.patch.object(Tape, "play") as play:
        compare.check(case, "triton", "cuda")
        compare.check(case, "triton", "cuda")
        with ThreadPoolExecutor(1) as thread:
            thread.submit(compare.check, case, "triton", "cuda").result()
    assert launch._loaded and not by_driver.called and not play.called


def test_arguments_of_other_types_get_a_kernel_of_their_own(monkeypatch):
    x, loaded = torch.zeros(16, 16), []
    tiles = [TensorDescriptor(x, x.shape, x.stride(), block) for block in ([8, 8], [8, 16])]
    kinds = [x, x.half(), None, 1, 1.0, (x,), (x, x), Grid(x, 0, 0, 0, 0), VectorGrid(x, 0, 0, 0), *tiles]
    kinds += [Grid(x.half(), 0, 0, 0, 0), TensorDescriptor(x.half(), x.shape, x.stride(), [8, 8])]
    alike = [x[:3], 7, Measure(5), 0.5, Grid(x.T, 1, 2, 3, 4), TensorDescriptor(x[:8], (8, 16), x.stride(), [8, 8])]
    monkeypatch.setattr(launch, "_loaded", {})
    monkeypatch.setattr(launch, "load", lambda *given: loaded.append(given[3][0]) or mock.Mock())
    for argument in (*kinds, *alike):
        launch.launch(print, Recorder(x.device), 1, (), argument)
    assert list(map(id, loaded)) == list(map(id, kinds))
