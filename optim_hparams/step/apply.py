"""Phase 3: run the jobs, with Ctrl-C held back so that a step is applied and counted whole or not at all."""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at 0.1 ms a step
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..params.sharding import complete_sums
from .jobs import Decision, Job

# The signals whose handlers stop a run, or save it.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


def apply(jobs: Sequence[Job], decision: Decision) -> list[Job]:
    """Run the jobs, and return them as they were run: one that calls on matrices is cut into pieces."""
    # Jobs that run others' code go first, since only they may still fail: unfused optimizers, then matrix calls.
    alone = sorted((job for job in jobs if job.runs_alone), key=lambda job: job.backend_name != "unfused")
    pieces = [piece for job in alone for piece in job.in_pieces()]
    together = [job for job in jobs if not job.runs_alone]
    for piece in pieces:
        _run_together([piece], decision)
    _run_together(together, decision)
    return pieces + together


def _run_together(jobs: Sequence[Job], decision: Decision) -> None:
    """Stage by stage, so that the sums of all jobs cross the ranks in one message."""
    running = [(job, job.run(decision)) for job in jobs]
    while running:
        stages = [(job, run, next(run, None)) for job, run in running]
        complete_sums([(job.slots, job.params, sums) for job, _, sums in stages if sums])
        running = [(job, run) for job, run, sums in stages if sums is not None]


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Call the handlers of signals that arrive inside only on the way out."""
    if threading.current_thread() is not threading.main_thread():  # handlers run only there
        yield
        return
    handlers: dict[int, Any] = {number: own for number in _SIGNALS if callable(own := signal.getsignal(number))}
    arrived: dict[int, Any] = {}
    try:
        for number in handlers:
            signal.signal(number, arrived.__setitem__)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in arrived.items():
            handlers[number](number, frame)
