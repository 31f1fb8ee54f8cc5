"""Swapping the weights for their averages."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..params.naming import describe_param
from ..params.sharding import is_dtensor
from ..step.jobs import Groups


class Average(NamedTuple):
    group: dict[str, Any]
    of: Callable[[Tensor], Tensor | None]  # None if the parameter is its own average, as before its first step


@contextmanager
def averaged_weights(
    averages: Sequence[Average], groups: Groups, trained: Container[Tensor], model: nn.Module | None
) -> Iterator[None]:
    if not averages:
        raise RuntimeError("no group keeps an average of its weights: set ema_decay, to 0.999 say")
    have_none = (group for group in groups if not any(group is own.group for own in averages))
    if left_out := [param for group in have_none for param in group["params"] if param in trained]:
        warnings.warn(
            f"{describe_param(groups, left_out[0])} keeps its live value beside the others' averages: its group has "
            "no ema_decay. Set that for each optimizer, or to 0 where the live weights are wanted",
            stacklevel=5,
        )
    if model is None and any(is_dtensor(param) for own in averages for param in own.group["params"]):
        raise ValueError(
            "the weights are sharded, and FSDP2 would keep using its gathered copies: call averaged(model)"
        )
    live: list[tuple[Tensor, Tensor]] = []
    try:
        with torch.no_grad():
            reshard(model)
            for group, average_of in averages:
                for param in group["params"]:
                    if (average := average_of(param)) is not None:
                        live.append((param, param.clone()))
                        param.copy_(average)
        yield
    finally:
        with torch.no_grad():
            reshard(model)
            for param, weight in reversed(live):  # of two that share memory, the first saved the live values
                param.copy_(weight)


def reshard(model: nn.Module | None) -> None:
    """FSDP2's root stays gathered after a forward, and would not see a change of its shards."""
    for module in model.modules() if model is not None else ():
        if callable(own := getattr(module, "reshard", None)):
            own()
