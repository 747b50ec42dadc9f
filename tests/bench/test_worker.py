import threading

import pytest

from anyattn._bench.worker import Failure, Worker


def test_an_error_or_a_hang_costs_one_request():
    worker = Worker(threading.Event, timeout=120)
    try:
        with pytest.raises(Failure, match=r"AttributeError.*no_such_method"):
            worker.ask("no_such_method")
        assert worker.ask("is_set") is False
        process, worker._timeout = worker._process, 0.1
        with pytest.raises(Failure, match=r"the timeout of 0\.1 s"):
            worker.ask("wait")
        assert not process.is_alive()
    finally:
        worker.close()
