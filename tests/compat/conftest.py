import sys

import pytest

from anyattn import _ops


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def calls(monkeypatch):
    """Each `Call` that reaches anyattn."""
    seen, attend = [], _ops.attend

    def spy(call, *rest):
        seen.append(call)
        return attend(call, *rest)

    monkeypatch.setattr(_ops, "attend", spy)
    return seen


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Writes importable source files."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    written = {path.stem for path in tmp_path.iterdir()}
    for name in [name for name in sys.modules if name.partition(".")[0] in written]:
        del sys.modules[name]
