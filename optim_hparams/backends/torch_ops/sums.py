"""Collecting a pass's sums from its pieces, without overflow and without fp32's drift."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...compiler.program import Pass
from ..batch import Tensors, reduced_shape
from ..devices import abilities_of


class Accumulator:
    def __init__(self, kernel_pass: Pass, tensors: Tensors, models: Sequence[Tensor]) -> None:
        self._pass, self._models = kernel_pass, models
        self._owners: list[int] = []
        self._parts: list[list[Tensor]] = [
            [] for _ in kernel_pass.sums
        ]  # of sums per tensor, in the order of `_owners`
        self._views = [tensors[summed.into] for summed in kernel_pass.sums if kernel_pass.is_tiled]
        for views in self._views:
            torch._foreach_zero_(list(views))

    def targets(self, members: list[int]) -> list[list[Tensor]]:
        """Where rows or columns add up, as views of the parameters' shapes, which can be cut along with them."""
        return [
            [
                views[n].view(reduced_shape(self._models[n].shape, summed.per)).expand_as(self._models[n])
                for n in members
            ]
            for summed, views in zip(self._pass.sums, self._views)
        ]

    def add(self, members: list[int], targets: list[list[Tensor]], values: list[list[Tensor]]) -> None:
        if self._pass.is_tiled:
            for of_one_sum, terms in zip(targets, values):
                for target, term in zip(of_one_sum, terms):
                    _add_into(target, term)
        elif values:
            self._owners += members
            for parts, summed, terms in zip(self._parts, self._pass.sums, values):
                parts.append(_totals(terms, summed.squared))

    def wait_for_totals(self) -> dict[int, np.ndarray]:
        """The sums per tensor, under their columns of the ledger."""
        if self._pass.is_tiled or not self._owners:
            return {}
        return {
            summed.into: np.bincount(self._owners, torch.cat(parts).cpu().double().numpy(), len(self._models))
            for summed, parts in zip(self._pass.sums, self._parts)
        }


def _add_into(target: Tensor, term: Tensor) -> None:
    if term.numel():
        dims = tuple(dim for dim, stride in enumerate(target.stride()) if stride == 0)
        first = target[tuple(slice(1) if dim in dims else slice(None) for dim in range(target.ndim))]
        first += _ordered_sum(term, dims)


def _ordered_sum(tensor: Tensor, dims: tuple[int, ...]) -> Tensor:
    """A sum that keeps its dimensions. On the CPU, torch's own would add in an order that depends on the threads."""
    if not dims:
        return tensor
    if not tensor.is_cpu or type(tensor) is not Tensor:
        return tensor.sum(dims, keepdim=True)
    with np.errstate(all="ignore"):
        return torch.from_numpy(tensor.numpy().sum(dims, dtype=np.float64, keepdims=True))


def _totals(terms: list[Tensor], squared: bool) -> Tensor:
    if terms[0].is_cpu and all(type(term) is Tensor for term in terms):  # NumPy adds in one order, whatever the threads
        arrays = (term.numpy(force=True).astype(np.float64).ravel("K") for term in terms)
        with np.errstate(all="ignore"):
            return torch.from_numpy(np.array([np.einsum("i,i", x, x) if squared else x.sum() for x in arrays]))
    if not abilities_of(terms[0].device).has_float64:
        return scaled_squares(terms) if squared else torch.stack([term.sum() for term in terms])
    if squared:
        return torch.stack(torch._foreach_norm(terms, 2, dtype=torch.float64)).square()
    return torch.stack([term.sum(dtype=torch.float64) for term in terms])


def scaled_squares(tensors: Sequence[Tensor]) -> Tensor:
    """Each tensor is scaled into fp32's range first. The result is on the host, so this waits for the device."""
    pairs = []
    for tensor in tensors:
        peak = tensor.abs().max().clamp(min=1e-30) if tensor.numel() else tensor.new_ones(())
        pairs.append(torch.stack([peak, (tensor / peak).square().sum()]))
    peaks, sums = torch.stack(pairs).cpu().double().unbind(1)
    return peaks.square() * sums
