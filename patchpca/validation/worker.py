"""Calling functions in another process, which a kernel may crash, hang or leave unusable."""

import math
import multiprocessing
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

Answer = TypeVar("Answer")


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends this one
    with suppress(EOFError):
        while True:
            function, arguments = pipe.recv()
            try:
                answer = function(*arguments)
            except Exception as error:
                answer = error
            sys.stdout.flush()  # what a kernel has printed would be lost when this is killed
            pipe.send(answer)


class Worker:
    """The process starts with the first call, and again with the first after it has ended."""

    _process: BaseProcess | None = None

    def call(
        self, function: Callable[..., Answer], *arguments: Any, seconds: float = math.inf
    ) -> Answer:
        """Raises `ChildProcessError` if the process dies, and `TimeoutError` after `seconds`."""
        if seconds <= 0:
            raise TimeoutError
        if self._process is None:
            context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
            self._pipe, theirs = context.Pipe()
            with theirs:
                process = context.Process(target=_serve, args=(theirs,))
                process.start()
            self._process = process
        try:
            self._pipe.send((function, arguments))
            if not self._pipe.poll(min(seconds, 10**6)):  # the longest that every system can wait
                self.close()
                raise TimeoutError
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)
            code = self._process.exitcode or 0
            self.close()
            how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise ChildProcessError(f"the process died: {how}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None
