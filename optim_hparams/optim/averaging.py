"""Swapping the weights for their averages."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..compiler.averaging import AVERAGE
from ..params.naming import describe_param
from ..params.sharding import is_dtensor
from ..step.jobs import Groups


@contextmanager
def averaged_weights(
    groups: Groups, state: Mapping[Tensor, Mapping[str, Any]], model: nn.Module | None
) -> Iterator[None]:
    """A parameter that has not been stepped yet is its own average."""
    params = [param for group in groups if group.get("ema_decay") is not None for param in group["params"]]
    if not params:
        raise RuntimeError("no group keeps an average of its weights: set ema_decay, to 0.999 say")
    for group in groups:
        if group.get("ema_decay") is None and (trained := [param for param in group["params"] if param in state]):
            warnings.warn(
                f"{describe_param(groups, trained[0])} keeps its live value beside the others' averages: its group has "
                "no ema_decay. Set that for each optimizer, or to 0 where the live weights are wanted",
                stacklevel=5,
            )
            break
    if model is None and any(map(is_dtensor, params)):
        raise ValueError(
            "the weights are sharded, and FSDP2 would keep using its gathered copies: call averaged(model)"
        )
    params = [param for param in params if AVERAGE in state.get(param, ())]
    live = [param.detach().clone() for param in params]
    try:
        _reshard_and_copy(params, [state[param][AVERAGE] for param in params], model)
        yield
    finally:
        _reshard_and_copy(params, live, model)


@torch.no_grad()
def _reshard_and_copy(params: list[Tensor], values: list[Tensor], model: nn.Module | None) -> None:
    for module in model.modules() if model is not None else ():
        if callable(reshard := getattr(module, "reshard", None)):  # FSDP2's root stays gathered after a forward
            reshard()
    for param, value in zip(params, values):
        param.copy_(value)
