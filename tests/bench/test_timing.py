from unittest import mock

import pytest
import torch

from anyattn._bench import timing

KERNEL = 2**-10


class Card:
    """A simulated queue of kernels, which take a fifth longer once the card has been busy for 50 ms."""

    def __init__(self):
        self.host = self.device = self.busy = 0.0

    def launch(self, host_seconds):
        self.host += host_seconds
        seconds = KERNEL * (1.2 if self.busy > 0.05 else 1)
        self.device, self.busy = max(self.device, self.host) + seconds, self.busy + seconds

    def synchronize(self):
        self.host = max(self.host, self.device)

    def sleep(self, seconds):
        self.host, self.busy = self.host + seconds, 0.0

    def event(self, enable_timing):
        event = mock.Mock()
        event.record = lambda: setattr(event, "time", max(self.host, self.device))
        event.elapsed_time = lambda later: 1e3 * (later.time - event.time)
        return event


@pytest.mark.parametrize("host_share", [0, 0.4, 0.9])
def test_host_time_that_the_queue_hides_does_not_spare_a_contender_the_power_limit(monkeypatch, host_share):
    card = Card()
    monkeypatch.setattr(timing, "time", mock.Mock(sleep=card.sleep, perf_counter=lambda: card.host))
    monkeypatch.setattr(timing, "torch", mock.Mock(cuda=mock.Mock(Event=card.event, synchronize=card.synchronize)))
    found = timing.device_time(lambda: card.launch(host_share * KERNEL), torch.device("cuda"), 0.1)
    assert found.seconds == pytest.approx(1.2 * KERNEL)
    assert card.busy == pytest.approx(0.133, abs=0.001)
