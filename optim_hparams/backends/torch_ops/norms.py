"""Gradients' sums of squares in torch operations, without overflow and without fp32's drift."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .pieces import bundle_indices, piece_limit, split

WITHOUT_FLOAT64 = ("mps",)


def tensor_squares(grads: Sequence[Tensor]) -> Tensor:
    """The float64 sum of squares of each gradient. They share a device."""
    device = grads[0].device
    limit = piece_limit(device)
    squares = _scaled_squares if device.type in WITHOUT_FLOAT64 else _wide_squares
    grads = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
    sums = []
    for indices in bundle_indices(grads, limit, [0] * len(grads)):
        if grads[indices[0]].numel() > limit:
            sums.append(torch.cat([squares(piece) for piece in split([grads[indices[0]]], limit)]).sum(0, keepdim=True))
        else:
            sums.append(squares([grads[index] for index in indices]))
    return torch.cat(sums)


def _wide_squares(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(list(tensors), 2, dtype=torch.float64)).square()


def _scaled_squares(tensors: Sequence[Tensor]) -> Tensor:
    """Each tensor is scaled into fp32's range first. The result is on the host, so this waits for the device."""
    pairs = []
    for tensor in tensors:
        tensor = tensor.float()
        peak = tensor.abs().max().clamp(min=1e-30) if tensor.numel() else tensor.new_ones(())
        pairs.append(torch.stack([peak, (tensor / peak).square().sum()]))
    peaks, sums = torch.stack(pairs).cpu().double().unbind(1)
    return peaks.square() * sums
