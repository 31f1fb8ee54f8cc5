"""Computing the values that depend on no tensor, in float64 on the host."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..rules.value import Value

NUMPY_OPS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative, "abs": np.abs,
    "sqrt": np.sqrt, "maximum": np.maximum, "minimum": np.minimum, "where": np.where,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal,
    "truth": lambda x: x != 0, "sign": lambda x: np.where(x == x, np.sign(x), 0),
}  # fmt: skip

# Python's own are far quicker on single numbers, but some raise where a kernel would give inf or NaN.
_NEVER_RAISE = ("add", "sub", "mul", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne", "truth")


def _on_floats(op: str) -> Callable[..., Any]:
    def quietly(*args: float) -> float:
        with np.errstate(all="ignore"):
            return float(NUMPY_OPS[op](*args))

    return getattr(operator, op) if op in _NEVER_RAISE else quietly


class HostCode:
    """A function from the coefficients, and any sums over the optimizer, to some values.

    Args:
        outputs: The values.
        coefficient_count: How many coefficients it will be given.
        pooled: The sums that it will be given after them.
    """

    def __init__(self, outputs: Sequence[Value], coefficient_count: int, pooled: Sequence[Value] = ()) -> None:
        inputs = coefficient_count + len(pooled)
        places = {value: place for place, value in enumerate(pooled, coefficient_count)}
        self._made: list[float] = []  # the constants, and room for each result
        self._steps: list[tuple[int, Callable[..., Any], list[int]]] = []

        def place_of(value: Value) -> int:
            if value.op == "coefficient":
                return value.detail
            if value not in places:
                args, places[value] = list(map(place_of, value.args)), inputs + len(self._made)
                self._made.append(value.detail)
                if value.op != "constant":
                    self._steps.append((places[value], _on_floats(value.op), args))
            return places[value]

        self._outputs = list(map(place_of, outputs))

    def __call__(self, coefficients: Mapping[str, float], sums: Sequence[float] = ()) -> list[float]:
        values = [*map(float, coefficients.values()), *sums, *self._made]
        fetch = values.__getitem__
        for place, function, args in self._steps:
            values[place] = function(*map(fetch, args))
        return list(map(fetch, self._outputs))
