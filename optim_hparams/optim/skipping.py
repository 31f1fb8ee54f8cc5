"""Learning that a step met a non-finite gradient, without making the step wait for the device."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends.batch import FIRST_TENSOR, TOTAL
from .global_norm import Measurement
from .naming import describe_param

Groups = list[dict[str, Any]]


class NonFiniteGradientError(FloatingPointError, RuntimeError):
    """A gradient holds NaN or inf, and the optimizer has `nonfinite="raise"`. Nothing was changed."""


class Readback:
    """A copy to the host that has been started."""

    def __init__(self, tensor: Tensor) -> None:
        self._event = None
        if tensor.is_cuda:
            self._copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
            self._copy.copy_(tensor, non_blocking=True)
            self._event = torch.cuda.Event()
            self._event.record(torch.cuda.current_stream(tensor.device))
        else:
            self._copy = tensor

    def is_ready(self) -> bool:
        return self._copy.is_cpu and (self._event is None or self._event.query())

    def wait(self) -> np.ndarray:
        if self._event is not None:
            self._event.synchronize()
        return self._copy.cpu().numpy()


class Verdict:
    """Whether one step's gradients were finite."""

    def __init__(self, measurement: Measurement, undo: list[Callable[[], None]]) -> None:
        self.readback = Readback(measurement.squares)
        self.undo = undo
        self._params = measurement.params

    def problem(self, groups: Groups) -> str | None:
        """What was not finite, if anything. It waits for the measurement, though not for the update."""
        squares = self.readback.wait()
        if math.isfinite(squares[TOTAL]):
            return None
        culprits = np.flatnonzero(~np.isfinite(squares[FIRST_TENSOR:][: len(self._params)]))
        if len(culprits) == 0:
            return "a gradient on another rank is not finite, or the norm overflows"
        others = f" (and {len(culprits) - 1} more)" if len(culprits) > 1 else ""
        return f"the gradient of {describe_param(groups, self._params[culprits[0]])}{others} is not finite"


class Ledger:
    """The last step's outcome. It is an object of its own because trainers wrap optimizers in proxies."""

    def __init__(self) -> None:
        self.pending: Verdict | None = None
        self.squares: Tensor | None = None
        self.backends: dict[str, int] = {}

    def settle(self, groups: Groups) -> None:
        """If the device skipped the last update, take back what the host had counted."""
        if self.pending is None:
            return
        problem = self.pending.problem(groups)
        verdict, self.pending = self.pending, None
        if problem is not None:
            for undo in reversed(verdict.undo):
                undo()
            count = skipped_steps(groups) + 1
            for group in groups:
                group["skipped_steps"] = count
            warnings.warn(f"skipped a step: {problem}", RuntimeWarning, stacklevel=2)


def skipped_steps(groups: Groups) -> int:
    return max((group.get("skipped_steps", 0) for group in groups), default=0)
