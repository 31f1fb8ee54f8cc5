"""One step, from top to bottom, and what is remembered between steps.

The host waits for a device only in `finish_previous_step`, in calls named `wait…`, and where a comment says so.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._signals import uninterrupted
from .._torch import untraced
from ..compiler.columns import GRAD_NORM
from ..params.record import Record
from ..params.replicas import ReplicaCheck
from ..rules.rule import Groups
from .pending import PendingStep, SkipState, skipped_steps
from .plan import Gradients, LaunchPlan, Member
from .policy import Policy

# Plans are kept for this many times the optimizer's parameters: enough for both settings of a switch, each with and
# without recording, or inside backward and outside it.
_PLANS_PER_PARAMETER = 4


class Stepper:
    """Takes an optimizer's steps. It is an object of its own since trainers' proxies would swallow assignments.

    Attributes:
        lock: Held during a step, so that threads take turns.
        record: Where steps are recorded, inside `recording()`.
        backends: For each job of the last step, its back end and its number of tensors.
        last_plan: That of the last step, if it was a whole one.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.skips = SkipState()
        self.record: Record | None = None
        self.backends: Sequence[tuple[str, int]] = ()
        self.last_plan: LaunchPlan | None = None
        self._plans: dict[Hashable, LaunchPlan] = {}  # the latest used is last
        self._pending: PendingStep | None = None
        self._replicas = ReplicaCheck()
        self._why_busy: str | None = None

    def step(
        self, members: Sequence[Member], groups: Groups, policy: Policy, only: dict[int, Any] | None = None
    ) -> None:
        """Step `members`, whose groups are `groups`. `only` is as for `Gradients`. The caller holds the lock."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "step() cannot be captured in a CUDA graph: it computes its coefficients on the host, so replays "
                "would repeat one step's. Capture forward and backward, and call step() after each replay"
            )
        with untraced():
            gradients = Gradients(members, only)
            plan = self._plan_for(gradients, policy)
            try:
                # 1. Check that every tensor and switch is as the plan has it. If not, bind again and take another plan.
                if not plan.take(gradients.inputs):
                    plan.release()
                    plan = self._plan_after_binding(gradients, policy)

                # 2. Write the coefficients and the gradients' addresses into it.
                self.last_plan = None
                plan.fill(policy, self.skips.spike_limit(policy))

                # 3. Measure the gradients, and decide to clip or to skip. So far no weight or state has changed.
                plan.decide(policy)
                self.last_plan, pending = plan, PendingStep(plan, policy)
                if plan.assumes_replicas and not self._replicas.is_done:
                    self._replicas.before_update(plan.ledger.tensor[0, GRAD_NORM])
                # Kernels skip by themselves, and a count can be taken back. For anything more, the host must know now.
                can_wait = pending.needs_waiting and policy.nonfinite != "raise" and not policy.records
                decides_on_device = can_wait and not any(job.has_new_state for job in plan.fused)
                runs = decides_on_device or pending.wait_for_decision(groups)

                # 4. Update the parameters, and count the step.
                with uninterrupted():
                    if runs:
                        plan.run()
                        pending.note_update(plan)
                    else:
                        plan.skip()
                    self._pending, self.backends = pending, plan.backends
                if not pending.needs_waiting:
                    self.finish_previous_step(groups)
                if self.record is not None and policy.records:
                    self.record.add(*plan.wait_for_norms(runs), skipped_steps(groups))
            finally:
                plan.release()

    def finish_previous_step(self, groups: Groups) -> None:
        """Take in what the last step decided and summed, on which the next one's coefficients depend."""
        if (pending := self._pending) is not None:
            pending.wait()
            self._pending = None
            pending.finish(self.skips, groups)

    def _plan_for(self, gradients: Gradients, policy: Policy) -> LaunchPlan:
        key = gradients.plan_key(policy)
        if (plan := self._plans.pop(key, None)) is None:
            plan = LaunchPlan(gradients, policy)
            room = _PLANS_PER_PARAMETER * sum(len(member.params) for member in gradients.members) - len(plan.params)
            room -= sum(len(kept.params) for kept in self._plans.values())
            while room < 0 and self._plans:
                room += len(self._plans.pop(next(iter(self._plans))).params)
        self._plans[key] = plan
        return plan

    def _plan_after_binding(self, gradients: Gradients, policy: Policy) -> LaunchPlan:
        plans, self._plans = self._plans, {}
        inputs = gradients.bind()
        if not any(bound.grads for bound in (inputs.bound or {}).values()):  # only switches have flipped
            self._plans = plans
        plan = self._plan_for(gradients, policy)
        if not plan.take(inputs):
            plan.release()
            raise RuntimeError("a rule's `coefficients` gave different switches for one group and step")
        return plan

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's global norm before clipping, if that step measured it. The next step overwrites it."""
        return self.last_plan.ledger.tensor[0, GRAD_NORM] if self.last_plan and self.last_plan.measures else None

    @property
    def proceeded(self) -> bool | Tensor:
        """Whether the last step went ahead. It does not wait for a device."""
        return self.last_plan.ledger.proceeds() if self.last_plan and self.last_plan.may_skip else True

    @contextmanager
    def between_steps(self, groups: Groups, action: str | None = None) -> Iterator[None]:
        """Between steps, with every count known to be right. A named `action` is refused while this is busy."""
        with self.lock:
            if action is not None:
                self.refuse_if_busy(action)
            self.finish_previous_step(groups)
            yield

    @contextmanager
    def busy(self, action: str, why: str, groups: Groups) -> Iterator[None]:
        """Refuse to step, save or load meanwhile. The lock is not held, since backward may run on other threads."""
        with self.between_steps(groups, action):
            self._why_busy = why
        try:
            yield
        finally:
            self._why_busy = None

    def refuse_if_busy(self, action: str) -> None:
        if self._why_busy is not None:
            raise RuntimeError(f"{action} is refused {self._why_busy}. Do it after the block")
