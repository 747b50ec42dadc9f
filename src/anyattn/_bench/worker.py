"""An object that lives in a process of its own, so that a crash or a hang fails only one request."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import sys
from typing import Any, Callable


class Failure(Exception):
    """A request raised, killed its process or took too long."""


class Fatal(Exception):
    """Raised in a worker whose process is of no more use."""


class Worker:
    """Calls the methods of `make()` in another process, which is started at need, and again after it has died."""

    def __init__(self, make: Callable[[], object], timeout: float, environment: dict[str, str] | None = None) -> None:
        self._make, self._timeout, self._environment = make, timeout, environment or {}
        self._process: Any = None

    def ask(self, method: str, *arguments: object) -> Any:
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, self._make, self._environment), daemon=True)
            self._process.start()
            theirs.close()
        process = self._process
        try:
            self._pipe.send((method, arguments))
            if not self._pipe.poll(self._timeout):
                self.close()
                raise Failure(f"no answer within the timeout of {self._timeout:g} s")
            result, error = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, OSError):
            process.join(5)
            self.close()
            code = process.exitcode or 0
            raise Failure(f"crashed: {signal.strsignal(-code) if code < 0 else f'exit status {code}'}") from None
        if error is None:
            return result
        if isinstance(error, Fatal):
            self.close()
        raise Failure(str(error))

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.join()


def describe_error(error: BaseException) -> str:
    """One line."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:400]}"


def _serve(pipe: Any, make: Callable[[], object], environment: dict[str, str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints must not reach the parent's JSON
    os.environ.update(environment)
    multiprocessing.current_process().daemon = False  # compilers start processes of their own
    served = make()
    reply: tuple[object, Exception | None]
    while True:
        try:
            method, arguments = pipe.recv()
        except EOFError:
            return
        try:
            reply = (getattr(served, method)(*arguments), None)
        except (Failure, Fatal) as error:
            reply = (None, error)
        except Exception as error:
            reply = (None, Failure(describe_error(error)))
        # Plain pickle copies tensors; the pipe's own would share memory that dies with this process.
        pipe.send_bytes(pickle.dumps(reply))
