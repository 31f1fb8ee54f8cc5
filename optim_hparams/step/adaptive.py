"""Adaptive gradient clipping (Brock et al., 2021), the one kind of clipping that is not fused."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..backends.torch_ops.sums import WITHOUT_FLOAT64
from ..params.sharding import placed_like
from .jobs import Policy

# From the paper. The first lets a unit that starts at zero move at all.
_LEAST_WEIGHT_NORM, _LEAST_GRAD_NORM = 1e-3, 1e-6


def clip_adaptively(param: Tensor, grad: Any, policy: Policy) -> Tensor:
    """A clipped copy of `grad`. A unit is a slice along the first dimension, or the whole of a vector."""
    if grad.is_sparse:
        return clip_adaptively(param, grad.to_dense(), policy).to_sparse(grad.sparse_dim())
    wide = torch.float32 if param.device.type in WITHOUT_FLOAT64 else torch.float64  # large squares overflow fp32

    def unit_norms(tensor: Tensor) -> Tensor:
        dims = tuple(range(1 if tensor.ndim > 1 else 0, tensor.ndim))
        return tensor.abs().to(wide).square().sum(dims, keepdim=True).sqrt()

    grad = placed_like(grad, param)
    norms = unit_norms(grad) if policy.loss_scale is None else unit_norms(grad) / policy.loss_scale.reshape(())
    allowed = policy.threshold * unit_norms(param).clamp(min=_LEAST_WEIGHT_NORM)
    return (grad * (allowed / norms.clamp(min=_LEAST_GRAD_NORM)).clamp(max=1.0)).to(grad.dtype)
