"""Holding back Ctrl-C and its like, so that a step or a load happens whole or not at all."""

from __future__ import annotations

import ctypes
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# The signals whose handlers stop a run, or save it.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]

_sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else lambda *arguments: 0
_Action = ctypes.c_int64 * 64  # room for any system's `struct sigaction`, which is only handed back


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Call the Python handlers of signals that arrive inside only on the way out."""
    if threading.current_thread() is not threading.main_thread():  # handlers run only there
        yield
        return
    handlers: dict[int, Any] = {number: own for number in _SIGNALS if callable(own := signal.getsignal(number))}
    arrived: dict[int, Any] = {}
    try:
        for number in handlers:
            _set_python_handler(number, arrived.__setitem__)
        yield
    finally:
        for number, handler in handlers.items():
            _set_python_handler(number, handler)
        for number, frame in arrived.items():
            handlers[number](number, frame)


def _set_python_handler(number: int, handler: Any) -> None:
    """`signal.signal` alone would also remove what runs before Python's handler, such as `faulthandler`."""
    action = _Action()
    _sigaction(int(number), None, action)
    signal.signal(number, handler)
    _sigaction(int(number), action, None)
