"""A step's plan: the ledger, and every job's tables, launches and scratch. It is made once, and filled at each step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..backends.choice import TORCH
from ..backends.ledger import ledger_on
from ..compiler import columns
from ..compiler.decision import decision
from ..params.sharding import Shards, Span, is_distributed
from .jobs import Job, Policy


def plan_key(jobs: Sequence[Job], slots: int, policy: Policy) -> Hashable:
    """Steps with equal keys can follow one plan."""
    spanned = policy.across and (policy.across, policy.split, policy.excluded)
    return *(job.key for job in jobs), slots, policy.measures, policy.decides, policy.clip, policy.nonfinite, spanned


class Plan:
    """It holds no parameter, gradient or state.

    Each GPU that Triton steps has its own copy of the ledger, and all other jobs share the host's. The step decides in
    one of them, `home`. That is the host's if any job uses it, and then the step waits for the GPUs' sums.
    """

    def __init__(self, jobs: Sequence[Job], params: Sequence[Tensor], policy: Policy) -> None:
        slots = len(params)
        width = max((job.width for job in jobs), default=columns.FIRST_OWN)
        self._numbers = np.zeros((slots + 1, width))  # the last row is for the other ranks: see `Shards`
        self._numbers[:, : columns.SEED], self._numbers[:, columns.SIGN] = _asked(policy, np.inf), 1
        places = [job.backend.ledger_device(job.device) for job in jobs]
        is_on_host = None in places or not jobs
        ledgers = {place: ledger_on(place, self._numbers) for place in dict.fromkeys(places or [None])}
        self.home = ledgers.pop(None if is_on_host else places[0])
        self._others = list(ledgers.values())

        self._ledgers = [ledgers.get(place, self.home) for place in places]
        self._prepared = [job.prepare(ledger, policy) for job, ledger in zip(jobs, self._ledgers)]
        self._stack_bytes: dict[torch.device, int] = defaultdict(int)
        for job, prepared in zip(jobs, self._prepared):
            if job.calls_matrices:
                self._stack_bytes[job.device] = max(self._stack_bytes[job.device], job.stack_bytes(prepared))
        if policy.decides:
            backend, tally = TORCH if is_on_host else jobs[0].backend, decision(policy.clip, policy.nonfinite)
            self._decision = backend.prepare_tally(tally, np.arange(slots + 1), self.home)
        self._shards = Shards()
        self.span = None if policy.across is None else Span(policy.across, params, policy.split, policy.excluded)

    def fill(self, jobs: Sequence[Job], params: Sequence[Tensor], policy: Policy, spike_limit: float) -> None:
        """Write what has changed since the last step, and upload it."""
        numbers = self._numbers
        if policy.decides:
            numbers[:, : columns.SEED] = _asked(policy, spike_limit)
            if policy.excluded:
                is_excluded = [id(param) in policy.excluded for param in params]
                numbers[:-1][is_excluded, columns.IS_CLIPPED] = numbers[:-1][is_excluded, columns.IS_COUNTED] = 0
                numbers[:-1][is_excluded, columns.VALUE_LIMIT] = np.inf
            if self.span is not None:  # the last row gets the sum over all ranks, this one included
                numbers[:-1, columns.IS_COUNTED] = 0
        # Kept between steps, this would add to the peak of forward and backward.
        borrowed = {own: torch.empty(size, dtype=torch.uint8, device=own) for own, size in self._stack_bytes.items()}
        for job, prepared, ledger in zip(jobs, self._prepared, self._ledgers):
            job.fill(prepared, ledger, policy, borrowed)
        numbers[:, columns.PROCEED], numbers[:, columns.GRADIENT_SCALE] = 1, numbers[:, columns.SIGN]
        for ledger in (self.home, *self._others):
            ledger.upload()

    def add_up(self, sums: slice, params: Sequence[Tensor]) -> None:
        """Bring two columns of sums home, from all devices and ranks."""
        if self._others or is_distributed():
            whole = self.home.tensor[:, sums]
            for ledger in self._others:
                whole += ledger.tensor[:, sums].to(whole.device)  # waits, if home is the host
            if is_distributed():
                self._shards.add_up(whole, params)

    def decide(self, policy: Policy) -> None:
        """From the sums at home to every ledger's clip factors and decision to skip."""
        for column, given in (columns.LOSS_SCALE, policy.loss_scale), (columns.FOUND_INF, policy.found_inf):
            if given is not None:
                self.home.tensor[:, column] = given.reshape(())  # waits, if home is the host
        self._decision.run({})
        for ledger in self._others:
            ledger.tensor[:, columns.DECIDED] = self.home.tensor[:, columns.DECIDED]


def _asked(policy: Policy, spike_limit: float) -> np.ndarray:
    """A row's first columns, before anything is measured."""
    row = np.zeros(columns.SEED)
    row[columns.IS_CLIPPED] = row[columns.IS_COUNTED] = row[columns.LOSS_SCALE] = 1
    row[columns.THRESHOLD], row[columns.SPIKE_LIMIT] = policy.threshold, spike_limit
    row[columns.VALUE_LIMIT] = policy.threshold if policy.clip == "value" else np.inf
    return row
