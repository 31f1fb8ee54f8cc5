"""What the host learns only after a step: whether it was skipped, and what a rule keeps, such as Prodigy's `d`.

On a GPU the kernels themselves skip. The host counts the step at once. It waits for the outcome when the next step
begins, by which time the device has more work queued, and then takes the count back if it must.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from ..backends.ledger import Readback
from ..backends.memory import is_backed
from ..compiler import columns
from ..compiler.coefficients import all_coefficients, signature_of
from ..compiler.stages import compile_program
from ..params.naming import describe_param
from ..rules.rule import Group, Groups
from .jobs import FusedJob
from .plan import LaunchPlan
from .policy import Policy

_MOST_BLAMED = 3


class NonFiniteGradientError(FloatingPointError, RuntimeError):
    """A gradient holds NaN or inf, and the optimizer has `nonfinite="raise"`. Nothing was changed."""


class TooManySkipsError(RuntimeError):
    """`max_skips` steps in a row were skipped. The weights are those of the last step that went ahead."""


def skipped_steps(groups: Groups) -> int:
    return max((group.get("skipped_steps", 0) for group in groups), default=0)


@dataclass
class SkipState:
    """What checkpoints must hold for the skipping to go on as it would have."""

    skips_in_a_row: int = 0
    # The latest finite norms. Those of skipped steps count too, so that a lasting rise is accepted in time.
    norm_window: list[float] = field(default_factory=list)

    @classmethod
    def read(cls, saved: Mapping[str, Any]) -> SkipState:
        return cls(saved.get("skips_in_a_row", 0), list(saved.get("norm_window", ())))

    def spike_limit(self, policy: Policy) -> float:
        """The largest norm that is no spike, as in OLMo-core. There is none until half a window is known."""
        if policy.spike_sigma is None or len(self.norm_window) < max(2, policy.spike_window // 2):
            return math.inf
        recent = np.array(self.norm_window[-policy.spike_window :])
        return float(recent.mean() + policy.spike_sigma * recent.std(ddof=1))


class PendingStep:
    """A step from its decision until the host has learnt the outcome. It holds no gradient."""

    def __init__(self, plan: LaunchPlan, policy: Policy) -> None:
        self._params, self._policy = plan.params, policy
        self._decision = plan.ledger.start_readback() if plan.may_skip else None
        self._readbacks = [] if self._decision is None else [self._decision]
        self._counts: list[tuple[Sequence[Tensor], np.ndarray]] = []  # to take back, with their values before the step
        self._kept: list[_KeptNumbers] = []

    @property
    def needs_waiting(self) -> bool:
        return True in [readback.needs_waiting for readback in self._readbacks]

    def wait_for_decision(self, groups: Groups) -> bool:
        """Whether the step goes ahead."""
        if self._decision is None or self._decision.wait()[0, columns.PROCEED]:
            return True
        if self._policy.nonfinite == "raise" and not self._is_spike() and (problem := self._problem(groups)):
            raise NonFiniteGradientError(problem)
        return False

    def note_update(self, plan: LaunchPlan) -> None:
        """Note what to store or take back later. Call it once the update has been queued."""
        if self._decision is not None and self._decision.needs_waiting:
            self._counts = [job.counts() for job in plan.fused if job.uses_ledger]
        self._kept = list(map(_KeptNumbers, plan.keeping))
        self._readbacks += [kept.sums for kept in self._kept if kept.sums is not None]

    def wait(self) -> None:
        for readback in self._readbacks:
            readback.wait()

    def finish(self, skips: SkipState, groups: Groups) -> None:
        """Store what the step kept. If it was skipped, take back its counts instead, and warn."""
        proceeded = self.wait_for_decision(groups)
        if self._decision is not None and self._policy.spike_sigma is not None and (proceeded or self._is_spike()):
            norm = float(self._decision.wait()[0, columns.GRAD_NORM])
            if math.isfinite(norm):
                skips.norm_window = [*skips.norm_window, norm][-self._policy.spike_window :]
        if proceeded:
            skips.skips_in_a_row = 0
            for kept in self._kept:
                kept.store()
            return
        for tensors, values in self._counts:
            for count, before in zip(tensors, values.tolist()):
                if count.numel() == 1 and is_backed(count) and count.item() == before + 1:  # or the user has set it
                    count.fill_(before)
        if (problem := self._problem(groups)) is not None:
            skips.skips_in_a_row += 1
            total = skipped_steps(groups) + 1
            for group in groups:
                group["skipped_steps"] = total
            if self._policy.max_skips is not None and skips.skips_in_a_row >= self._policy.max_skips:
                raise TooManySkipsError(f"{skips.skips_in_a_row} steps in a row were skipped. In the last, {problem}")
            warnings.warn(f"skipped a step: {problem}", RuntimeWarning, stacklevel=2)

    def _numbers(self) -> np.ndarray:
        assert self._decision is not None
        return self._decision.wait()

    def _is_spike(self) -> bool:
        first = self._numbers()[0]
        return bool(first[columns.SPIKE_LIMIT] < first[columns.GRAD_NORM] < math.inf and not first[columns.FOUND_INF])

    def _problem(self, groups: Groups) -> str | None:
        """Why the step is skipped, unless a GradScaler asked for that."""
        first, norms = self._numbers()[0], self._numbers()[:-1, columns.NORM]
        if first[columns.FOUND_INF]:
            return None
        if self._is_spike():
            largest = np.argsort(-norms)[:_MOST_BLAMED]
            named = ", ".join(f"{describe_param(groups, self._params[row])} ({norms[row]:.4g})" for row in largest)
            norm, limit = first[columns.GRAD_NORM], first[columns.SPIKE_LIMIT]
            figures = f"the gradient norm {norm:.4g} is a spike above the limit of {limit:.4g}"
            return f"{figures}. The largest parts are those of {named}"
        culprits = np.flatnonzero(~np.isfinite(norms))
        if len(culprits) == 0:
            return "a gradient on another rank is not finite"
        others = f" (and {len(culprits) - 1} more)" if len(culprits) > 1 else ""
        return f"the gradient of {describe_param(groups, self._params[culprits[0]])}{others} is not finite"


class _KeptNumbers:
    """The new values of those that one optimizer's rule keeps in its groups. `job` is any of its jobs."""

    def __init__(self, job: FusedJob) -> None:
        self._groups, self._settings, self._program = job.binding.groups, job.binding.settings, job.program
        self._row, self._step = int(job.rows[0]), int(job.bucket.counts.values.max()) + 1
        self.sums: Readback | None = job.ledger.start_readback() if job.program.pools else None

    def store(self) -> None:
        rule = self._program.variant.rule
        sums = [float(self.sums.wait()[self._row, pool.into]) for pool in self._program.pools] if self.sums else []
        first = self._new_values(self._settings[0], sums)
        for group, settings in zip(self._groups, self._settings):
            values = self._new_values(settings, sums) if rule.per_group and settings is not self._settings[0] else first
            group.update({name: (first if name in rule.once else values)[name] for name in values})

    def _new_values(self, settings: Group, sums: Sequence[float]) -> dict[str, float]:
        variant = self._program.variant
        coefficients = all_coefficients(variant.rule, settings, self._step)
        program = compile_program(variant._replace(signature=signature_of(coefficients)))
        new = zip(program.kept, map(float, program.compute_kept(coefficients, sums)))
        starts = variant.rule.kept  # one that starts as an int is a count
        return {name: int(value) if type(starts[name]) is int and value.is_integer() else value for name, value in new}
