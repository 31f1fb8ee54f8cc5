"""Recognising a caller that leaves no other trace."""

from __future__ import annotations

import inspect
import sys


def is_called_from(package: str) -> bool:
    frame = inspect.currentframe() if package in sys.modules else None
    while frame is not None and not frame.f_globals.get("__name__", "").startswith(package):
        frame = frame.f_back
    return frame is not None


def is_built_inside_zero() -> bool:
    """Whether a ZeroRedundancyOptimizer is building its shard."""
    return is_called_from("torch.distributed.optim.zero_redundancy_optimizer")


def is_for_distributed_checkpoint() -> bool:
    """torch.distributed.checkpoint loads into a fresh `state_dict()`, and fails on any key that the saved one lacks.

    So it must not be shown keys that an earlier release did not write.
    """
    return is_called_from("torch.distributed.checkpoint")
