"""What a step is asked to do with its gradients, and the two pieces of that which no kernel does."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..backends.batch import as_one_row
from ..backends.choice import TORCH
from ..backends.devices import widest_float
from ..compiler import columns
from ..compiler.decision import decision
from ..compiler.program import GRAD, LedgerPass
from ..compiler.stages import gradient_norm_pass
from ..params.operands import has_values
from ..params.sharding import placed_like

# From the paper on adaptive clipping (Brock et al., 2021). The first lets a unit that starts at zero move at all.
_LEAST_WEIGHT_NORM, _LEAST_GRAD_NORM = 1e-3, 1e-6


class Policy(NamedTuple):
    """What one step is to do about clipping, skipping and recording."""

    nonfinite: str = "propagate"
    max_skips: int | None = None
    records: bool = False
    reports_norm: bool = False
    clip: str | None = None  # norm, per_param, value or adaptive
    excluded: frozenset[int] = frozenset()  # the ids of parameters that are not clipped
    spike_sigma: float | None = None
    spike_window: int = 0
    across: Any = None  # the process group whose ranks hold different parameters, or "rank". None if nobody has said
    split: frozenset[int] | None = None  # the ids of the parameters that differ by rank, if not all do
    # The rest may change at every step.
    threshold: float = math.inf
    loss_scale: Tensor | None = None  # from a GradScaler: what the gradients are still multiplied by
    found_inf: Tensor | None = None  # likewise: not 0 if it wants the step left out

    @property
    def key(self) -> Hashable:
        """Equal for policies that one plan can serve."""
        return self[:-3], self.loss_scale is None, self.found_inf is None

    @property
    def watches(self) -> bool:
        """Whether some gradients make it skip the step, or raise."""
        return self.nonfinite != "propagate" or self.spike_sigma is not None

    @property
    def may_skip(self) -> bool:
        return self.watches or self.found_inf is not None

    @property
    def measures(self) -> bool:
        """Whether it needs the gradients' norms."""
        return self.clip is not None or self.watches or self.records or self.reports_norm

    @property
    def needs_whole_gradients(self) -> bool:
        """Whether it would go wrong if each rank saw only some elements."""
        return self.clip not in (None, "value") or self.watches or self.records

    @property
    def assumes_replicas(self) -> bool:
        return self.across is None and (self.clip == "norm" or self.watches)

    @property
    def decisions(self) -> list[LedgerPass]:
        """The one that decides to clip or to skip, if there is anything to decide."""
        decides = self.measures or self.loss_scale is not None or self.found_inf is not None
        return [decision(self.clip, self.nonfinite)] if decides else []


def seed_positions(params: Sequence[Tensor], policy: Policy) -> np.ndarray:
    """Ranks may have different numbers of split parameters, which must not change the replicated ones' random bits."""
    positions = np.arange(len(params))
    if not policy.split:
        return positions
    is_split = np.array([id(param) in policy.split for param in params])
    return np.where(is_split, positions, positions - is_split.cumsum())


def clip_adaptively(param: Tensor, grad: Any, policy: Policy) -> Tensor:
    """A clipped copy of `grad`. A unit is a slice along the first dimension, or the whole of a vector."""
    if grad.is_sparse:
        return clip_adaptively(param, grad.to_dense(), policy).to_sparse(grad.sparse_dim())
    wide = widest_float(param.device)  # large squares overflow fp32

    def unit_norms(tensor: Tensor) -> Tensor:
        dims = tuple(range(1 if tensor.ndim > 1 else 0, tensor.ndim))
        return tensor.abs().to(wide).square().sum(dims, keepdim=True).sqrt()

    grad = placed_like(grad, param)
    norms = unit_norms(grad) if policy.loss_scale is None else unit_norms(grad) / policy.loss_scale.reshape(())
    allowed = policy.threshold * unit_norms(param).clamp(min=_LEAST_WEIGHT_NORM)
    return (grad * (allowed / norms.clamp(min=_LEAST_GRAD_NORM)).clamp(max=1.0)).to(grad.dtype)


def squares_of(tensors: Sequence[Tensor]) -> np.ndarray:
    """The ledger's `MEASURED` columns for any tensors, outside a plan. It waits for their devices."""
    alike: dict[object, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if has_values(tensor):
            alike[tensor.device, tensor.dtype, tensor.layout].append(index)
    squares = np.zeros((len(tensors), 2))
    for indices in alike.values():
        batch, numbers = [tensors[index] for index in indices], np.zeros((len(indices), columns.FIRST_FREE))
        TORCH.run_once(gradient_norm_pass(batch[0].dtype), {GRAD: batch}, as_one_row(batch), numbers)
        squares[indices] = numbers[:, columns.MEASURED]
    return squares
