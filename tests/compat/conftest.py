import pytest

from anyattn import _ops


@pytest.fixture
def calls(monkeypatch):
    """Each `Call` that reaches anyattn."""
    seen, attend = [], _ops.attend

    def spy(call, *rest):
        seen.append(call)
        return attend(call, *rest)

    monkeypatch.setattr(_ops, "attend", spy)
    return seen
