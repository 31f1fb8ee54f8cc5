"""What the three phases hand to each other."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..backends.batch import Backend
from ..backends.ledger import Ledger
from ..compiler.columns import FIRST_OWN
from ..params.sharding import ShardedSums
from .keeping import Keeper
from .pooling import PooledSums

Groups = Sequence[dict[str, Any]]
Run = Iterator[ShardedSums | PooledSums | None]  # it yields after every stage, with any sums that others must add to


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
    across: Any = None  # the process group whose ranks hold different parameters
    split: frozenset[int] | None = None  # the ids of those parameters, if not all differ
    assumes_replicas: bool = False  # whether nobody has said what the other ranks hold

    @property
    def may_skip(self) -> bool:
        return self.nonfinite != "propagate" or self.spike_sigma is not None or self.found_inf is not None

    @property
    def measures(self) -> bool:
        """Whether it needs the gradients' norms."""
        watches = self.nonfinite != "propagate" or self.spike_sigma is not None
        return self.clip is not None or watches or self.records or self.reports_norm

    @property
    def needs_whole_gradients(self) -> bool:
        """Whether it would go wrong if each rank saw only some elements."""
        watches = self.spike_sigma is not None or self.records
        return self.clip not in (None, "value") or self.nonfinite != "propagate" or watches

    @property
    def decides(self) -> bool:
        return self.measures or self.loss_scale is not None or self.found_inf is not None


class Job(ABC):
    """Parameters that are measured and updated together in one step. They have been checked.

    Attributes:
        key: Equal for jobs that can use what the other has prepared.
        slots: Their places among all of the step's parameters, which are their rows in the ledger.
        width: How many of the ledger's columns it needs.
        runs_alone: Whether each of its runs must finish before another begins.
        keeper: One job of each optimizer has it, if the rule keeps numbers in the groups.
    """

    backend: Backend
    backend_name: str
    device: torch.device
    key: Hashable
    params: Sequence[Tensor]
    slots: np.ndarray
    width = FIRST_OWN
    creates_state = False
    calls_matrices = False
    runs_alone = False
    keeper: Keeper | None = None

    @abstractmethod
    def prepare(self, ledger: Ledger, policy: Policy) -> Any:
        """Make what stays the same from step to step. It must hold no parameter, gradient or state."""

    @abstractmethod
    def fill(self, prepared: Any, ledger: Ledger, policy: Policy, borrowed: Mapping[torch.device, Tensor]) -> None:
        """Write this step's numbers and addresses, before the upload."""

    @abstractmethod
    def measure(self) -> None:
        """Leave each local gradient's sums of squares in the ledger."""

    @abstractmethod
    def runs(self) -> Sequence[Run]:
        """Each updates some of the parameters and counts their step."""

    @abstractmethod
    def local_weights(self) -> Sequence[Tensor]:
        """One for each slot."""

    def stack_bytes(self, prepared: Any) -> int:
        """How much memory it borrows during each step, if it `calls_matrices`."""
        return 0

    def counts(self) -> Counted | None:
        """The step counts that its runs raise, if they may have to be taken back."""
        return None


class Counted(NamedTuple):
    tensors: Sequence[Tensor] | np.ndarray
    before: np.ndarray  # their values


class Part(Protocol):
    """An optimizer, as the step sees it."""

    @property
    def params(self) -> list[Tensor]: ...

    def gather(self, policy: Policy, first_slot: int) -> Sequence[Job]: ...
