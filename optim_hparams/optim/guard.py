"""Noticing quickly that a tensor's type, device, dtype, shape, strides or address have changed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends.batch import Columns
from ..backends.cpu.survey import ADDRESS, FINGERPRINT, Surveyor, surveyor
from ..backends.memory import is_backed
from ..backends.program import GRAD, PARAM
from ..backends.table import Located

Guard = Callable[..., bool]
Watch = Callable[[Columns, list[Tensor]], list[Tensor] | None]


def watch(columns: Columns, steps: list[Tensor], for_kernel: bool) -> Watch:
    """A function that gives the gradients if later tensors are laid out as these are, else None. It keeps none alive.

    Step counts must also stay at their addresses, and for a kernel so must everything but the gradients.
    """
    survey = surveyor() if for_kernel else None
    return _by_survey(survey, columns, steps) if survey else _by_guards(columns, steps, for_kernel)


def _by_survey(survey: Surveyor, columns: Columns, steps: list[Tensor]) -> Watch:
    count = len(steps)

    def look(columns: Columns, steps: list[Tensor]) -> np.ndarray | None:
        return survey(chain(columns[GRAD], *columns[PARAM:], steps), count * (1 + len(columns)))

    def lasting(found: np.ndarray) -> bytes:
        return found[FINGERPRINT].tobytes() + found[ADDRESS, count:].tobytes()

    def checked(columns: Columns, steps: list[Tensor]) -> list[Tensor] | None:
        found = look(columns, steps)
        return None if found is None or lasting(found) != expected else Located(columns[GRAD], found[ADDRESS, :count])

    expected = None if (first := look(columns, steps)) is None else lasting(first)
    return checked


def _by_guards(columns: Columns, steps: list[Tensor], for_kernel: bool) -> Watch:
    guards = list(map(_native if _native_works() else _portable, columns))

    def addresses(columns: Columns, steps: list[Tensor]) -> list[int]:
        return list(map(Tensor.data_ptr, chain(steps, *columns[PARAM:]) if for_kernel else steps))

    def is_unchanged(columns: Columns, steps: list[Tensor]) -> bool:
        return (
            all(has_same_layout(*column) for has_same_layout, column in zip(guards, columns))
            and set(map(type, steps)) == {Tensor}
            and addresses(columns, steps) == expected
            and (not for_kernel or all(map(is_backed, columns[GRAD])))
        )

    expected = addresses(columns, steps)
    return lambda columns, steps: list(columns[GRAD]) if is_unchanged(columns, steps) else None


def _native(tensors: Sequence[Tensor]) -> Guard:
    """torch.compile's own check, in C++: several times faster than reading the attributes from Python."""
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def _portable(tensors: Sequence[Tensor]) -> Guard:
    def describe(t: Any) -> Any:
        if not isinstance(t, Tensor):
            return None
        return type(t), t.device, t.dtype, t.shape, t.is_neg(), t.stride() if t.layout == torch.strided else t.layout

    expected = list(map(describe, tensors))
    return lambda *current: list(map(describe, current)) == expected


@functools.cache
def _native_works() -> bool:
    """It is private to torch, so it is tried before it is trusted."""
    sample = torch.zeros(2, 3, dtype=torch.float32, device="cpu")
    others = [sample.double(), sample[:1], sample.t().contiguous().t(), sample.to("meta"), sample.to_sparse(), None]
    try:
        check = _native([sample])
        return check(sample.clone()) and not any(map(check, others))
    except (AttributeError, TypeError):
        return False
