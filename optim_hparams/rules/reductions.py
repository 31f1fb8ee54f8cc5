"""The operations that look at more than one element. The compiler starts a new stage after each of them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import choose
from .value import Per, UnsupportedOperationError, Value, as_float, sqrt

# Numbers a rule's sums over the optimizer, so that all its programs agree on which is which.
_serials = itertools.count()


class MatrixCall(NamedTuple):
    """A plain torch function that a rule calls on whole matrices."""

    function: Callable[..., Tensor]
    states: tuple[tuple[str, str], ...] = ()  # each keyword argument, with the name of the state that it gets
    dtype: torch.dtype | None = None  # of the stack, if that is to have 16 bits
    # Given the group, a parameter's shape and the device, it raises before the step what the function would during it.
    check: Callable[[Mapping[str, Any], Sequence[int], torch.device], object] | None = None

    def on(self, x: Value) -> Value:
        return Value("call", (as_float(x),), detail=self, per=Per.ELEMENT)


@functools.cache
def of_shape(function: Callable[[Sequence[int]], float]) -> Value:
    """A number that depends only on the parameter's shape, before any sharding."""
    return Value("of_shape", detail=functools.cache(function), per=Per.TENSOR)


@functools.cache
def _count(before: Per, after: Per) -> Value:
    """How many numbers go into each one of a sum."""

    def count(shape: Sequence[int]) -> int:
        dims = [dim for dim in range(len(shape)) if not after.varies_along(dim, len(shape))]
        return max(math.prod(shape[dim] for dim in dims if before.varies_along(dim, len(shape))), 1)

    return of_shape(count)


def read_per(name: str) -> Per:
    return Per[choose("value of `per`", name, (per.name.lower() for per in Per)).upper()]


def total(x: Value, per: str = "tensor") -> Value:
    """The sum of `x`: one for the whole `tensor`, one per `row`, `column` or `matrix`, or one for the `optimizer`.

    The last spans all parameters that have a gradient, on all ranks.
    """
    if per == "optimizer":
        return Value("pooled", (total(x),), detail=next(_serials), per=Per.TENSOR)
    x, kept = as_float(x), read_per(per)
    if kept == x.per or kept & ~x.per:
        raise UnsupportedOperationError(f"a value per {x.per.name.lower()} cannot be reduced to one per {per}")
    if x.per == Per.ELEMENT and kept == Per.MATRIX:
        x = total(x, "row")
    return Value("sum", (x,), per=kept)


def mean(x: Value, per: str = "tensor") -> Value:
    """The mean of `x`: one for the whole `tensor`, or one per `row`, `column` or `matrix`."""
    summed = total(x, read_per(per).name)
    return summed / _count(x.per, summed.per)


def norm(x: Value, per: str = "tensor") -> Value:
    """The Euclidean norm of `x`: one for the whole `tensor`, or one per `row`, `column` or `matrix`."""
    return sqrt(total(x * x, per))


def on_matrices(function: Callable[..., Tensor], x: Value, **states: Value) -> Value:
    """The result of a plain torch function that sees whole tensors, even if they are sharded.

    Args:
        function: Called as `function(stack, group, **states)`. `stack` holds `x` for several parameters of one shape,
            along a new first dimension, and `group` is their settings. It returns a tensor of the same shape, and
            may overwrite `stack`.
        x: A value per element.
        states: States that were declared with a `shape`. The function gets them stacked too, and updates them in place.
    """
    if any(state.op != "own_shape" for state in states.values()):
        raise UnsupportedOperationError("on_matrices can pass on only states that were declared with a `shape`")
    return MatrixCall(function, tuple((keyword, state.detail) for keyword, state in states.items())).on(x)
