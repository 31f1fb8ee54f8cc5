"""Learning that a step was skipped, without making the host wait for the device.

On a GPU the kernel itself skips. The host counts the step at once, and takes the count back when it finds out.
"""

from __future__ import annotations

import functools
import warnings
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..backends.batch import Numbers, on_host
from ..params.naming import describe_param
from .jobs import Decision, Doubt, Groups, Job, Policy
from .measure import Findings

_MOST_BLAMED = 3


class NonFiniteGradientError(FloatingPointError, RuntimeError):
    """A gradient holds NaN or inf, and the optimizer has `nonfinite="raise"`. Nothing was changed."""


class TooManySkipsError(RuntimeError):
    """`max_skips` steps in a row were skipped. The weights are those of the last step that went ahead."""


class Readback:
    """A copy to the host that has been started."""

    def __init__(self, numbers: Numbers) -> None:
        self._copy, self._event = numbers, None
        if isinstance(numbers, Tensor) and numbers.is_cuda:
            self._copy = torch.empty(numbers.shape, dtype=numbers.dtype, device="cpu", pin_memory=True)
            self._copy.copy_(numbers, non_blocking=True)
            self._event = torch.cuda.Event()
            self._event.record(torch.cuda.current_stream(numbers.device))

    def is_ready(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> np.ndarray:
        if self._event is not None:
            self._event.synchronize()
        return on_host(self._copy)


class Verdict:
    """Whether one step went ahead. It holds no gradient."""

    def __init__(self, decision: Decision, params: Sequence[Tensor]) -> None:
        self.readback, self.proceed, self._params = Readback(decision.findings), decision.proceed, params
        self.max_skips = decision.policy.max_skips
        self._grad_norm, self._spike_limit = decision.grad_norm, decision.spike_limit
        self.counts: list[Tensor] = []  # that were raised meanwhile

    @functools.cached_property
    def findings(self) -> Findings:
        """It waits for the measurement, though not for the update."""
        return Findings.read(self.readback.wait())

    @property
    def is_spike(self) -> bool:
        if self._grad_norm is None or self._spike_limit == np.inf:  # first, so as not to wait for the device
            return False
        return self._spike_limit < float(self._grad_norm) < np.inf

    def is_known(self) -> bool:
        return isinstance(self.proceed, bool) or self.readback.is_ready()

    def problem(self, groups: Groups) -> str | None:
        """Why the step is skipped, unless it is not, or a GradScaler asked for that."""
        if self.findings.proceed or self.findings.scaler_skips:
            return None
        culprits = np.flatnonzero(~np.isfinite(self.findings.norms))
        if self.is_spike:
            largest = np.argsort(-self.findings.norms)[:_MOST_BLAMED]
            named = (f"{describe_param(groups, self._params[n])} ({self.findings.norms[n]:.4g})" for n in largest)
            figures = f"the gradient norm {self._grad_norm:.4g} is a spike above the limit of {self._spike_limit:.4g}"
            return f"{figures}. The largest parts are those of {', '.join(named)}"
        if len(culprits) == 0:
            return "a gradient on another rank is not finite"
        others = f" (and {len(culprits) - 1} more)" if len(culprits) > 1 else ""
        return f"the gradient of {describe_param(groups, self._params[culprits[0]])}{others} is not finite"


class Skips:
    """The steps whose outcome the host has not yet taken in."""

    def __init__(self) -> None:
        self._open: deque[Verdict] = deque()
        self.in_a_row = 0

    def catch_up(self, groups: Groups) -> Doubt | None:
        """Before a step. It waits at most for the step before the previous one."""
        self.settle(groups, leaving=1)
        self.report_known(groups)
        if not self._open:
            return None
        (last,) = self._open
        assert isinstance(last.proceed, Tensor)
        counted = set(map(id, last.counts))

        def resolve() -> None:
            counted.clear()
            self.settle(groups)

        return Doubt(~last.proceed, counted, resolve)

    def verdict_on(
        self, decision: Decision, params: Sequence[Tensor], groups: Groups, policy: Policy
    ) -> Verdict | None:
        if decision.findings is None:
            return None
        verdict = Verdict(decision, params)
        if policy.nonfinite == "raise" and not verdict.is_spike and (problem := verdict.problem(groups)):
            raise NonFiniteGradientError(problem)
        return verdict

    def remember(self, verdict: Verdict | None, applied: Sequence[Job]) -> None:
        if verdict is not None:
            if verdict.proceed is not True:
                verdict.counts = [count for job in applied if len(job.slots) for count in job.counts]
            self._open.append(verdict)

    def report_known(self, groups: Groups) -> None:
        if self._open and self._open[-1].is_known():
            self.settle(groups)

    def settle(self, groups: Groups, leaving: int = 0) -> None:
        """Wait for all outcomes but the last `leaving`. Take back the counts of skipped steps, and warn of them."""
        while len(self._open) > leaving:
            problem = self._open[0].problem(groups)
            verdict = self._open.popleft()
            if not verdict.findings.proceed and verdict.counts:
                torch._foreach_sub_(verdict.counts, 1)
            self.in_a_row = 0 if verdict.findings.proceed else self.in_a_row + (problem is not None)
            if problem is not None:
                total = skipped_steps(groups) + 1
                for group in groups:
                    group["skipped_steps"] = total
                if verdict.max_skips is not None and self.in_a_row >= verdict.max_skips:
                    raise TooManySkipsError(f"{self.in_a_row} steps in a row were skipped. In the last, {problem}")
                warnings.warn(f"skipped a step: {problem}", RuntimeWarning, stacklevel=2)


def skipped_steps(groups: Groups) -> int:
    return max((group.get("skipped_steps", 0) for group in groups), default=0)
