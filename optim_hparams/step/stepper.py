"""The three phases of a step, and what is remembered of the last one."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from ..backends.batch import Numbers
from .apply import apply, uninterrupted
from .jobs import Groups, Job, Part, Policy
from .measure import Meter
from .record import Record
from .skipping import Skips


class Stepper:
    """It is an object of its own because trainers wrap optimizers in proxies, which would swallow assignments.

    Attributes:
        lock: Held during a step, so that threads take turns.
        grad_norm: The last step's global norm before clipping, if that step measured it.
        backends: For each job of the last step, its back end and its number of tensors.
        record: Where steps are recorded, inside `recording()`.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.skips = Skips()
        self.grad_norm: Numbers | None = None
        self.backends: list[tuple[str, int]] = []
        self.meter = Meter()
        self.record: Record | None = None
        self._why_busy: str | None = None

    @torch.no_grad()
    def step(self, parts: Sequence[Part], groups: Groups, policy: Policy) -> None:
        """Step `parts`, which are the optimizer itself or its members. `groups` are those of all parts."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "step() cannot be captured in a CUDA graph: it computes its coefficients on the host, so replays "
                "would repeat one step's. Capture forward and backward, and call step() after each replay"
            )
        with self.lock, unset_fake_temporarily():  # the step's own bookkeeping needs real numbers
            doubt = self.skips.catch_up(groups)

            # 1. Gather gradients and coefficients, and confirm that no tensor has moved. No weight or state changes.
            jobs: list[Job] = []
            params: list[torch.Tensor] = []
            for part in parts:
                jobs += part.gather(policy, doubt, first_slot=len(params))
                params += part.params

            # 2. Measure norms, and decide to clip or to skip.
            decision = self.meter.decide(jobs, params, policy)
            self.grad_norm = decision.grad_norm
            verdict = self.skips.verdict_on(decision, params, groups, policy)

            # 3. Apply the update, and count the step.
            with uninterrupted():
                ran = [] if decision.proceed is False else apply(jobs, decision)
                self.skips.remember(verdict, ran)
                self.backends = [(job.backend_name, len(job.slots)) for job in jobs]
            self.skips.report_known(groups)

            if self.record is not None and policy.records:
                slots = [slot for job in jobs for slot in job.slots.tolist()]
                norms = self.meter.recorded_norms(ran or jobs, params, decision)[slots]
                is_in_backward = self._why_busy is not None  # there, the measured norm is only one parameter's
                grad_norm = None if is_in_backward or decision.grad_norm is None else float(decision.grad_norm)
                self.record.add([params[slot] for slot in slots], norms, grad_norm, groups)

    def memory(self, policy: Policy) -> dict[str, Any]:
        """What a checkpoint must hold for the skipping to go on as it would have."""
        window = {"norm_window": list(self.meter.window.norms)} if policy.spike_sigma is not None else {}
        return window | ({"skips_in_a_row": self.skips.in_a_row} if policy.max_skips is not None else {})

    def recall(self, memory: Mapping[str, Any]) -> None:
        self.meter.window.norms = list(memory.get("norm_window", ()))
        self.skips.in_a_row = memory.get("skips_in_a_row", 0)

    @contextmanager
    def at_rest(self, groups: Groups, action: str | None = None) -> Iterator[None]:
        """Between steps, with every count known to be right. A named `action` is refused while this is busy."""
        with self.lock:
            if action is not None:
                self.refuse_if_busy(action)
            self.skips.settle(groups)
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
