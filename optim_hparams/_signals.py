"""Holding back Ctrl-C and its like, so that a step or a load happens whole or not at all."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps each result in an enum, which takes most of the time
import ctypes
import os
import threading
from typing import Any

# The signals whose handlers stop a run, or save it.
_SIGNALS = [getattr(_signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(_signal, name)]

_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *arguments: 0
_Action = ctypes.c_int64 * 64  # room for any system's `struct sigaction`, which is only handed back


class uninterrupted:
    """A block that signals cannot interrupt: their Python handlers are called when it ends."""

    def __enter__(self) -> None:
        self._held: list[tuple[int, Any, Any]] = []
        self._arrived: dict[int, Any] = {}
        if threading.get_ident() != threading.main_thread().ident:  # handlers run only there
            return
        try:
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    _sigaction(number, None, action := _Action())
                    self._held.append((number, handler, action))
                    _set_python_handler(number, self._arrived.__setitem__, action)
        except BaseException:  # another signal has come before it was held
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        for held in self._held:
            _set_python_handler(*held)
        for number, handler, _ in self._held:
            if number in self._arrived:
                handler(number, self._arrived[number])


def _set_python_handler(number: int, handler: Any, action: Any) -> None:
    """`signal` alone would also remove the `action` that runs before Python's handler, such as `faulthandler`'s."""
    _signal.signal(number, handler)
    _sigaction(number, action, None)
