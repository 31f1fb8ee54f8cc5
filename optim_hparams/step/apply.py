"""Phase 3: run the jobs."""

from __future__ import annotations

from collections.abc import Sequence

from ..params.sharding import ShardedSums, Span, complete_sums
from .jobs import Job, Run
from .pooling import PooledSums, pool_sums

_DONE = object()


def apply(jobs: Sequence[Job], span: Span | None) -> None:
    # Jobs that run others' code go first, since only they may still fail: unfused optimizers, then matrix calls.
    for job in sorted((job for job in jobs if job.runs_alone), key=lambda job: job.calls_matrices):
        for run in job.runs():
            _run_together([run], span)
    _run_together([run for job in jobs if not job.runs_alone for run in job.runs()], span)


def _run_together(runs: Sequence[Run], span: Span | None) -> None:
    """Stage by stage, so that the sums of all jobs cross the ranks in one message."""
    while runs:
        stages = [next(run, _DONE) for run in runs]
        if sums := [own for own in stages if isinstance(own, ShardedSums)]:
            complete_sums(sums)
        if shares := [own for own in stages if isinstance(own, PooledSums)]:
            pool_sums(shares, span)
        runs = [run for run, own in zip(runs, stages) if own is not _DONE]
