"""Recognising a caller that leaves no other trace."""

from __future__ import annotations

import inspect
import sys


def is_called_from(module: str) -> bool:
    frame = inspect.currentframe() if module in sys.modules else None
    while frame is not None and frame.f_globals.get("__name__") != module:
        frame = frame.f_back
    return frame is not None


def is_built_inside_zero() -> bool:
    """Whether a ZeroRedundancyOptimizer is building its shard, whose norm would not be the model's."""
    return is_called_from("torch.distributed.optim.zero_redundancy_optimizer")
