"""Turns the signals that end a job into a request that the training loop can act on."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any

SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, n)]
_ECHO_SECONDS = 0.02  # `timeout` signals its child and then the whole group: that is one request


class StopRequest:
    def __init__(self) -> None:
        self._since: float | None = None
        self._previous: dict[int, Any] = {}

    def __bool__(self) -> bool:
        return self._since is not None

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread() and not self._previous:
            self._previous = {number: signal.signal(number, self._receive) for number in SIGNALS}

    def stop_listening(self) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._since is None:
            self._since = time.monotonic()
            os.write(2, b"\nFinishing this step and saving. A second signal exits at once.\n")
        elif time.monotonic() - self._since > _ECHO_SECONDS:
            os._exit(128 + number)
