"""Learning whether a step was skipped.

On a GPU the kernels themselves skip. The host counts the step at once. It waits for the decision when the next step
begins, by which time the device has more work queued, and then takes the count back if it must.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..backends.ledger import Reading
from ..backends.memory import is_backed
from ..compiler import columns
from ..params.naming import describe_param
from .jobs import Counted, Groups, Policy
from .spikes import NormWindow

_MOST_BLAMED = 3


class NonFiniteGradientError(FloatingPointError, RuntimeError):
    """A gradient holds NaN or inf, and the optimizer has `nonfinite="raise"`. Nothing was changed."""


class TooManySkipsError(RuntimeError):
    """`max_skips` steps in a row were skipped. The weights are those of the last step that went ahead."""


class Verdict:
    """What one step decided. It holds no gradient."""

    def __init__(self, numbers: np.ndarray, params: Sequence[Tensor]) -> None:
        self._params, self._norms = params, numbers[:-1, columns.NORM]
        self.proceeds, self.is_scalers = bool(numbers[0, columns.PROCEED]), bool(numbers[0, columns.FOUND_INF])
        self.grad_norm, self._spike_limit = float(numbers[0, columns.GRAD_NORM]), numbers[0, columns.SPIKE_LIMIT]

    @property
    def is_spike(self) -> bool:
        return self._spike_limit < self.grad_norm < np.inf and not self.is_scalers

    def problem(self, groups: Groups) -> str | None:
        """Why the step is skipped, unless it is not, or a GradScaler asked for that."""
        if self.proceeds or self.is_scalers:
            return None
        if self.is_spike:
            largest = np.argsort(-self._norms)[:_MOST_BLAMED]
            named = (f"{describe_param(groups, self._params[n])} ({self._norms[n]:.4g})" for n in largest)
            figures = f"the gradient norm {self.grad_norm:.4g} is a spike above the limit of {self._spike_limit:.4g}"
            return f"{figures}. The largest parts are those of {', '.join(named)}"
        culprits = np.flatnonzero(~np.isfinite(self._norms))
        if len(culprits) == 0:
            return "a gradient on another rank is not finite"
        others = f" (and {len(culprits) - 1} more)" if len(culprits) > 1 else ""
        return f"the gradient of {describe_param(groups, self._params[culprits[0]])}{others} is not finite"


class Skips:
    """What is remembered of the steps that may be skipped."""

    def __init__(self) -> None:
        self.in_a_row = 0
        self.window = NormWindow()
        self._open: tuple[Reading, Sequence[Tensor], Policy, Sequence[Counted]] | None = None

    def remember(self, reading: Reading, params: Sequence[Tensor], policy: Policy, counted: Sequence[Counted]) -> None:
        self._open = reading, params, policy, counted

    def wait_for_last(self, groups: Groups) -> bool:
        """Take in the last step's decision. If it was skipped, take back its counts, warn, and give False."""
        if self._open is None:
            return True
        reading, params, policy, counted = self._open
        verdict = Verdict(reading.wait(), params)
        self._open = None
        if policy.spike_sigma is not None and (verdict.proceeds or verdict.is_spike):
            self.window.add(verdict.grad_norm, policy)
        if verdict.proceeds:
            self.in_a_row = 0
            return True
        for counts in counted:
            _take_back(counts)
        if (problem := verdict.problem(groups)) is not None:
            self.in_a_row += 1
            total = skipped_steps(groups) + 1
            for group in groups:
                group["skipped_steps"] = total
            if policy.max_skips is not None and self.in_a_row >= policy.max_skips:
                raise TooManySkipsError(f"{self.in_a_row} steps in a row were skipped. In the last, {problem}")
            warnings.warn(f"skipped a step: {problem}", RuntimeWarning, stacklevel=2)
        return False


def _take_back(counted: Counted) -> None:
    """A count that the user has set since then stays."""
    for count, before in zip(counted.tensors, counted.before.tolist()):
        if count.numel() == 1 and is_backed(count) and count.item() == before + 1:
            count.fill_(before)


def skipped_steps(groups: Groups) -> int:
    return max((group.get("skipped_steps", 0) for group in groups), default=0)
