"""What an update rule consists of."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from .reductions import read_per
from .value import Per, Value

Group = Mapping[str, Any]
Groups = Sequence[dict[str, Any]]
Coefficients = dict[str, float | bool]
Formula = Callable[[Any, Value, Any, Any], Value]


@dataclass(frozen=True)
class State:
    """A state tensor that need not have one number for each element.

    Attributes:
        start: Its first value, or None for a copy of the weights.
        per: `element`, `row`, `column`, `matrix` or `tensor`. Matrices are a parameter's last two dimensions.
        keepdim: Whether the dimensions that it does not vary along stay in its shape, with size 1.
        shape: In place of `per`, from the group and the parameter's shape to the state's. Only the function of
            `on_matrices` can use such a state.
        exact: Whether it keeps the precision of the arithmetic, whatever `state_dtype` is.
        bf16_with: A switch under which 8 bits are too few for it, so that it takes bf16 in their place.
    """

    start: float | None = 0.0
    per: str = "element"
    keepdim: bool = True
    shape: Callable[[Group, Sequence[int]], Sequence[int]] | None = None
    exact: bool = False
    bf16_with: str | None = None

    def __post_init__(self) -> None:
        if read_per(self.per) != Per.ELEMENT and self.start is None:
            raise TypeError("only a state per element can start as a copy of the weights")


@dataclass(frozen=True, eq=False)
class Rule:
    """An optimizer's arithmetic, written once for every back end. It has either `update` or `direction`.

    Clipping, `maximize`, weight decay, the add-ons, rounding and storage are applied around it.

    Attributes:
        name: Tags checkpoints, so that one rule's state is never loaded into another.
        states: Each state tensor's name, with its starting value or a `State`. Only those in use are allocated.
        coefficients: `(group, step)` to named numbers, computed on the host in float64; the first step is 1.
            A bool is a switch: the rule may branch on it, and each setting compiles to its own kernel.
        update: `(param, grad, state, c)` to the new parameter, where `param` has already decayed. It reads and
            assigns `state.<name>` and reads `c.<name>`.
        direction: `(param, grad, state, c)` to what is subtracted from the parameter, lr included. Here `param` has
            not decayed, and also has the tensor's `ndim` and `dtype`.
        places_decay: Whether `direction` applies the weight decay itself. It does so with `c.with_decay(u, rate)`,
            which is `u + rate * param` as the cautious add-ons alter it.
        once: Numbers that the optimizer has once, each with its first value or the name of the setting that is. They
            are kept in the groups, where `coefficients` can read them. The rule reads them as `state.<name>`, and may
            assign them values that are made of coefficients and of sums `per="optimizer"`.
        per_group: Likewise, for numbers of which each group has its own.
    """

    name: str
    states: Mapping[str, float | State]
    coefficients: Callable[[Group, int], Coefficients]
    update: Formula | None = None
    _: KW_ONLY
    direction: Formula | None = None
    places_decay: bool = False
    once: Mapping[str, float | str] = field(default_factory=dict)
    per_group: Mapping[str, float | str] = field(default_factory=dict)

    @functools.cached_property
    def kept(self) -> dict[str, float | str]:
        """All the numbers that it keeps in the groups."""
        return {**self.once, **self.per_group}

    def __post_init__(self) -> None:
        if (self.update is None) == (self.direction is None):
            raise TypeError(f"rule {self.name!r} needs either `update` or `direction`")
        if self.places_decay and self.direction is None:
            raise TypeError(f"rule {self.name!r} places the decay itself, so it needs `direction` instead of `update`")
