"""Recognising parameters that are spread over processes."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable
from typing import Any

from torch import Tensor


def is_dtensor(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded wherever one exists
    return module is not None and isinstance(tensor, module.DTensor)


def placed_like(tensor: Any, param: Any) -> Any:
    """`tensor`, sharded as `param` is. Under sequence parallelism, say, a gradient arrives as partial sums."""
    if is_dtensor(tensor) and is_dtensor(param) and tensor.placements != param.placements:
        return tensor.redistribute(param.device_mesh, param.placements)
    return tensor


def built_inside_zero() -> bool:
    """Whether a ZeroRedundancyOptimizer is building the caller. It leaves no other trace on its shard."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    frame = inspect.currentframe() if module else None
    while frame is not None:
        if frame.f_globals is vars(module):
            return True
        frame = frame.f_back
    return False


def has_fsdp1_shards(params: Iterable[Tensor]) -> bool:
    """FSDP1's shards are plain tensors, which say nothing of where the rest is."""
    return any(getattr(p, "_is_flat_param", False) or getattr(p, "_fsdp_flattened", False) for p in params)
