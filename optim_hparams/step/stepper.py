"""The three phases of a step, and what is remembered of the last one.

The host waits for a device only in calls whose names have `wait`, and where a comment says so.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily

from ..backends.ledger import Ledger
from ..compiler.columns import GRAD_NORM
from .apply import apply
from .jobs import Groups, Job, Part, Policy
from .keeping import Keeper
from .measure import measure, wait_for_record
from .plan import Plan, plan_key
from .recent import Recent
from .record import Record
from .replicas import ReplicaCheck
from .signals import uninterrupted
from .skipping import NonFiniteGradientError, Skips, Verdict


class Stepper:
    """It is an object of its own because trainers wrap optimizers in proxies, which would swallow assignments.

    Attributes:
        lock: Held during a step, so that threads take turns.
        backends: For each job of the last step, its back end and its number of tensors.
        record: Where steps are recorded, inside `recording()`.
        measured: The ledger of the last step, if that measured the gradients.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.skips = Skips()
        self.backends: list[tuple[str, int]] = []
        self.record: Record | None = None
        self.measured: Ledger | None = None
        self._plans: Recent[Plan] = Recent()
        self._decided: Ledger | None = None  # that of the last step, if that might have been skipped
        self._replicas = ReplicaCheck()
        self._why_busy: str | None = None
        self._keepers: list[Keeper] = []  # of the last step, until they have stored their numbers

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's global norm before clipping, if that step measured it. The next step overwrites it."""
        return None if self.measured is None else self.measured.tensor[0, GRAD_NORM]

    @property
    def proceeded(self) -> bool | Tensor:
        """Whether the last step went ahead. It does not wait for a device."""
        return self._decided is None or self._decided.proceeds()

    @torch.no_grad()
    def step(self, parts: Sequence[Part], groups: Groups, policy: Policy) -> None:
        """Step `parts`, which are the optimizer itself or its members. `groups` are those of all parts."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "step() cannot be captured in a CUDA graph: it computes its coefficients on the host, so replays "
                "would repeat one step's. Capture forward and backward, and call step() after each replay"
            )
        with self.lock, unset_fake_temporarily():  # the step's own bookkeeping needs real numbers
            self.wait_for_last(groups)

            # 1. Gather gradients and coefficients, and confirm that no tensor has moved. No weight or state changes.
            jobs: list[Job] = []
            params: list[Tensor] = []
            for part in parts:
                jobs += part.gather(policy, first_slot=len(params))
                params += part.params
            plan = self._plan_for(jobs, params, groups, policy)
            self.measured = None
            plan.fill(jobs, params, policy, self.skips.window.limit(policy))

            # 2. Measure norms, and decide to clip or to skip.
            if policy.decides:
                measure(plan, jobs, params, policy)
                self.measured = plan.home if policy.measures else None
            if policy.assumes_replicas and not self._replicas.is_done:
                self._replicas.before_update(plan.home.tensor[0, GRAD_NORM])
            self._decided = plan.home if policy.may_skip else None
            reading = plan.home.start_reading() if policy.may_skip else None
            # Only a count can be taken back afterwards, so for anything more the host must know the decision now.
            must_know = policy.nonfinite == "raise" or policy.records or any(job.creates_state for job in jobs)
            is_known = reading is not None and (must_know or not reading.needs_waiting)
            runs = _goes_ahead(Verdict(reading.wait(), params), groups, policy) if reading and is_known else True

            # 3. Apply the update, and count the step.
            with uninterrupted():
                if runs:
                    apply(jobs, plan.span)
                    self._keepers = [job.keeper for job in jobs if job.keeper is not None]
                if reading is not None:
                    counted = [] if is_known else [own for job in jobs if (own := job.counts())]
                    self.skips.remember(reading, params, policy, counted)
                self.backends = [(job.backend_name, len(job.slots)) for job in jobs]
            if is_known:
                self.skips.wait_for_last(groups)
            if (is_known or reading is None) and not any(keeper.needs_waiting for keeper in self._keepers):
                self.wait_for_last(groups)  # which has nothing to wait for

            if self.record is not None and policy.records:
                slots = [slot for job in jobs for slot in job.slots.tolist()]
                norms, grad_norm = wait_for_record(plan, jobs, params, runs)
                self.record.add([params[slot] for slot in slots], norms[slots], grad_norm, groups)

    def wait_for_last(self, groups: Groups) -> None:
        """Take in what the last step decided and summed, on which the next one's coefficients depend."""
        keepers, self._keepers = self._keepers, []
        if self.skips.wait_for_last(groups):
            for keeper in keepers:
                keeper.wait_and_store()

    def _plan_for(self, jobs: Sequence[Job], params: Sequence[Tensor], groups: Groups, policy: Policy) -> Plan:
        slots, everyone = len(params), sum(len(group["params"]) for group in groups)
        return self._plans.get(plan_key(jobs, slots, policy), lambda: Plan(jobs, params, policy), slots, everyone)

    def memory(self, policy: Policy) -> dict[str, Any]:
        """What a checkpoint must hold for the skipping to go on as it would have."""
        window = {"norm_window": list(self.skips.window.norms)} if policy.spike_sigma is not None else {}
        return window | ({"skips_in_a_row": self.skips.in_a_row} if policy.max_skips is not None else {})

    def recall(self, memory: Mapping[str, Any]) -> None:
        self.skips.window.norms = list(memory.get("norm_window", ()))
        self.skips.in_a_row = memory.get("skips_in_a_row", 0)

    @contextmanager
    def at_rest(self, groups: Groups, action: str | None = None) -> Iterator[None]:
        """Between steps, with every count known to be right. A named `action` is refused while this is busy."""
        with self.lock:
            if action is not None:
                self.refuse_if_busy(action)
            self.wait_for_last(groups)
            yield

    @contextmanager
    def busy(self, action: str, why: str, groups: Groups) -> Iterator[None]:
        """Refuse to step, save or load meanwhile. The lock is not held, since backward may run on other threads."""
        with self.at_rest(groups, action):
            self._why_busy = why
        try:
            yield
        finally:
            self._why_busy = None

    def refuse_if_busy(self, action: str) -> None:
        if self._why_busy is not None:
            raise RuntimeError(f"{action} is refused {self._why_busy}. Do it after the block")


def _goes_ahead(verdict: Verdict, groups: Groups, policy: Policy) -> bool:
    if policy.nonfinite == "raise" and not verdict.is_spike and (problem := verdict.problem(groups)):
        raise NonFiniteGradientError(problem)
    return verdict.proceeds
