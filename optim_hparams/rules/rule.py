"""What an update rule consists of."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .value import Value

Group = Mapping[str, Any]
Coefficients = dict[str, float | bool]


@dataclass(frozen=True, eq=False)
class Rule:
    """An elementwise update, written once for every back end.

    Weight decay, clipping, `maximize` and rounding are applied around it.

    Attributes:
        name: Tags checkpoints, so that one rule's state is never loaded into another.
        states: Each state tensor's name and starting value. Only those that `update` touches are allocated.
        coefficients: `(group, step)` to named numbers, computed on the host in float64; the first step is 1.
            A bool is a switch: `update` may branch on it, and each setting compiles to its own kernel.
        update: `(param, grad, state, c)` to the new parameter, for one element. It reads and assigns
            `state.<name>` and reads `c.<name>`.
    """

    name: str
    states: Mapping[str, float]
    coefficients: Callable[[Group, int], Coefficients]
    update: Callable[[Value, Value, Any, Any], Value]
