"""What every back end provides: a program bound to tensors that share a device and dtypes."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from .program import PARAM, THRESHOLD, Program

# One list per tensor of the program: gradients, parameters, then each state.
Columns = Sequence[Sequence[Tensor]]
Numbers = TypeVar("Numbers", Tensor, np.ndarray)  # on a few numbers, NumPy is several times quicker

# A "squares" tensor is float64 and holds sums of squared gradients: of the clipped tensors, of all, then of each.
CLIPPED_TOTAL, TOTAL, FIRST_TENSOR = 0, 1, 2

NORM_EPS = 1e-6  # as in torch's clip_grad_norm_


class Batch(ABC):
    """A program and the arrangement of its tensors. It keeps no tensor alive and checks none.

    Args:
        program: What to run.
        columns: The tensors. Later calls may pass other gradients of the same layout, and nothing else may move.
        rows: For each parameter, its row in the table of scalars.
        clipped: For each parameter, whether clipping counts and scales it.
    """

    name: ClassVar[str]

    def __init__(self, program: Program, columns: Columns, rows: Sequence[int], clipped: Sequence[bool]) -> None:
        self.program = program
        self.device = columns[PARAM][0].device
        self.rows = np.array(rows, dtype=np.int64)
        self.clipped = np.array(clipped, dtype=bool)

    @abstractmethod
    def measure(self, grads: Sequence[Tensor]) -> Tensor:
        """The gradients' squares."""

    @abstractmethod
    def update(self, columns: Columns, scalars: np.ndarray, seeds: np.ndarray | None, squares: Tensor | None) -> None:
        """Run the program in place, or do nothing if it skips non-finite gradients and `squares` shows one."""

    def _clip_factors(self, scalars: np.ndarray, squares: Numbers) -> Numbers:
        thresholds: Any = scalars[self.rows, THRESHOLD]
        if isinstance(squares, Tensor):
            thresholds = upload(thresholds, squares.device)
        return clip_factors(self.program.variant.clip, thresholds, squares)


def clip_factors(kind: str | None, thresholds: Numbers, squares: Numbers) -> Numbers:
    """What each gradient is multiplied by under `norm` or `per_param` clipping."""
    where: Any = torch.where if isinstance(squares, Tensor) else np.where
    norms = (squares[CLIPPED_TOTAL] if kind == "norm" else squares[FIRST_TENSOR:]) ** 0.5
    with np.errstate(all="ignore"):
        return where(thresholds == math.inf, 1.0, (thresholds / (norms + NORM_EPS)).clip(max=1.0))


def with_totals(per_tensor: Tensor, clipped: np.ndarray) -> Tensor:
    """The squares, from each tensor's own sum."""
    counted = torch.where(upload(clipped, per_tensor.device), per_tensor, 0.0)
    # A running sum adds in one order, whatever the number of threads.
    totals = torch.stack([counted, per_tensor])
    return torch.cat([totals.cumsum(1)[:, -1] if totals.is_cpu else totals.sum(1), per_tensor])


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to `device` without waiting for the work queued there."""
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor.to(device)
    # Fresh pinned memory each time: the last step's copy may still be in flight.
    return tensor.pin_memory().to(device, non_blocking=True)
