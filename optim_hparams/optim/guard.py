"""Noticing quickly that a tensor's type, device, dtype, shape or strides have changed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Guard = Callable[..., bool]


def guard(tensors: Sequence[Tensor]) -> Guard:
    """A function that tells whether its arguments are laid out as `tensors` are now. It keeps none alive."""
    return _native(tensors) if _native_works() else _portable(tensors)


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
