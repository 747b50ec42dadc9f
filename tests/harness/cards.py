"""Lets the card at hand stand in for another: it runs the kernels and tiles that are planned for that one."""

import contextlib
from unittest import mock

from anyattn import _dispatch, _proof
from anyattn._device import CARDS
from anyattn._plan import select


@contextlib.contextmanager
def standing_in_for(card):
    with contextlib.ExitStack() as stack:
        for change in (
            (_dispatch, "describe", lambda device: CARDS[card]),
            (_dispatch, "_cache", _dispatch.Cache()),
            (_proof, "RUN_ON", {CARDS[card].capability}),
        ):
            stack.enter_context(mock.patch.object(*change))
        yield


def with_forward_on(backend, backward=None):
    """For a backend that takes only that pass. The other goes to `backward`, or by default as planned."""
    planned = select._fastest_first

    def order(problem, stage):
        return (backend,) if stage == "forward" else (backward,) if backward else planned(problem, stage)

    return mock.patch.object(select, "_fastest_first", order)
