"""Guards, which notice that a tensor's type, device, dtype, shape, strides or lazy flags have changed.

A guard keeps none of its tensors alive.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class PortableGuard:
    """The same check as torch's, from Python: several times slower, but it uses nothing private."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._expected = list(map(self._describe, tensors))

    def check(self, *tensors: Any) -> bool:
        return list(map(self._describe, tensors)) == self._expected

    @staticmethod
    def _describe(t: Any) -> Any:
        if not isinstance(t, Tensor) or t.layout != torch.strided:
            return None
        return type(t), t.device, t.dtype, t.shape, t.stride(), t.is_neg(), t.is_conj(), t.is_inference()


def torch_guard(tensors: Sequence[Tensor]) -> Any:
    """The check that torch.compile runs on its inputs, in C++."""
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


@functools.cache
def torch_guards_work() -> bool:
    """They are private to torch, so they are tried before they are trusted."""
    sample = torch.zeros(2, 3, dtype=torch.float32, device="cpu")
    others = [sample.double(), sample[:1], sample.t().contiguous().t(), sample.to("meta"), sample.to_sparse(), None]
    try:
        check = torch_guard([sample]).check
        return check(sample.clone()) and not any(map(check, [*others, torch._neg_view(sample)]))
    except (AttributeError, TypeError):
        return False


def make_guard(tensors: Sequence[Tensor]) -> Any:
    return torch_guard(tensors) if torch_guards_work() else PortableGuard(tensors)
