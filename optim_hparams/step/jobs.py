"""What the three phases hand to each other."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from ..backends.batch import Backend, Batch, Numbers, library_of
from ..backends.runner import LocalSum
from ..compiler.program import GRAD
from ..compiler.stages import OVERFLOW_SCALE, gradient_norm_pass

Groups = Sequence[dict[str, Any]]


class Policy(NamedTuple):
    """What a step is asked to do with its gradients."""

    nonfinite: str = "propagate"
    loss_scale: Tensor | None = None  # from a GradScaler: what the gradients are still multiplied by
    found_inf: Tensor | None = None  # likewise: not 0 if it wants the step left out
    max_skips: int | None = None
    records: bool = False
    reports_norm: bool = False
    clip: str | None = None  # norm, per_param, value or adaptive
    threshold: float = np.inf
    excluded: frozenset[int] = frozenset()  # the ids of parameters that are not clipped
    spike_sigma: float | None = None
    spike_window: int = 0

    @property
    def measures(self) -> bool:
        decides = self.clip is not None or self.nonfinite != "propagate" or self.spike_sigma is not None
        return decides or self.records or self.reports_norm


class Decision(NamedTuple):
    """The outcome of measuring. Arrays have one slot for each of the optimizer's parameters."""

    policy: Policy
    proceed: bool | Tensor = True  # a tensor while only the device knows
    factors: Numbers | None = None  # what each gradient is multiplied by
    is_clipped: np.ndarray | None = None
    grad_norm: Numbers | None = None
    findings: Numbers | None = None  # for the host: see `measure.Findings`
    norms: Numbers | None = None  # of each gradient
    spike_limit: float = np.inf


class Doubt(NamedTuple):
    """The previous step was counted, but the device may yet turn out to have skipped it."""

    skipped: Tensor
    counted: set[int]  # the ids of the step counts that were raised
    resolve: Callable[[], None]  # waits for the device, and corrects the counts


class Job(ABC):
    """Parameters that are measured and updated together. They have been checked."""

    backend_name: str
    params: Sequence[Tensor]
    slots: np.ndarray  # their places among all of the optimizer's parameters
    counts: Iterable[Tensor] = ()  # the step counts that `run` raises
    can_skip_on_device = False
    runs_alone = False  # whether it must finish before another job begins
    recorded: Numbers = None  # after a recorded `run`: each parameter's local sums of squared weights and changes

    @abstractmethod
    def squares(self, of: str = GRAD) -> Numbers:
        """Two sums for each local gradient, or parameter: of its squares, and of the same at `OVERFLOW_SCALE`."""

    @abstractmethod
    def clip_adaptively(self, decision: Decision) -> None:
        """Swap the gradients for clipped copies, since this kind of clipping is not fused."""

    @abstractmethod
    def run(self, decision: Decision) -> Generator[list[LocalSum], None, None]:
        """Update the parameters and count the step. It yields after each stage whose sums span the ranks."""

    def in_pieces(self) -> Sequence[Job]:
        """The same work, in as many jobs as it takes to bound the temporary memory."""
        return [self]


class Part(Protocol):
    """An optimizer, as the step sees it."""

    @property
    def params(self) -> list[Tensor]: ...

    def gather(self, policy: Policy, doubt: Doubt | None, first_slot: int) -> Sequence[Job]: ...


def gradient_squares(backend: Backend, batch: Batch) -> Numbers:
    """`Job.squares` for a batch whose gradients have one dtype."""
    plain, *scaled = backend.run(gradient_norm_pass(batch.tensors[GRAD][0].dtype), batch, None)
    return library_of(plain).stack([plain, scaled[0] if scaled else plain * OVERFLOW_SCALE * OVERFLOW_SCALE], 1)
