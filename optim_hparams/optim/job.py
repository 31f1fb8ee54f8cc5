"""The unit of work in a step."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor


class Policy(NamedTuple):
    """How this step treats gradients."""

    clip: str | None
    excluded: frozenset[int]  # ids of parameters
    skip_nonfinite: bool


class Job(ABC):
    """Parameters that are measured and updated together, already checked."""

    backend: str
    params: list[Tensor]

    @abstractmethod
    def measure(self) -> Tensor:
        """The local gradients' squares, laid out as `backends.batch` says."""

    @abstractmethod
    def update(self, squares: Tensor | None) -> None:
        """Step, given the squares of the whole model."""


@dataclass
class Work:
    jobs: list[Job] = field(default_factory=list)
    # What takes the bookkeeping back if the update does not happen. These hold no gradient.
    undo: list[Callable[[], None]] = field(default_factory=list)
