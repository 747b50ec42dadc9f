"""Why a backend does not run a call."""

from __future__ import annotations

from typing import NamedTuple


class Refusal(NamedTuple):
    reason: str
    remedy: str | None = None  # set only where the user can fix it, which makes a GPU call warn


class Unavailable(RuntimeError):
    """A backend could not load or compile, and has launched nothing that matters. The plan moves on."""

    def __init__(self, reason: str, remedy: str | None = None) -> None:
        super().__init__(reason)
        self.refusal = Refusal(reason, remedy)
