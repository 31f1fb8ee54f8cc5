"""Clipping and loading for optimizers that are not ours."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from ..backends.batch import TOTAL, clip_factors, with_totals
from ..backends.torch_ops.norms import tensor_squares
from .checkpoint import Group, Restorer
from .clip import clip_adaptively
from .job import Job, Policy
from .operands import local, local_gradient
from .settings import plain
from .sharding import placed_like


def foreign_jobs(optimizers: Sequence[Optimizer], policy: Policy, threshold: float) -> list[Job]:
    jobs = [ForeignJob(optimizer, policy, threshold) for optimizer in optimizers]
    return [job for job in jobs if job.params]


class ForeignJob(Job):
    """One call of an optimizer's own `step`, with clipped copies standing in for the gradients meanwhile."""

    backend = "unfused"

    def __init__(self, optimizer: Optimizer, policy: Policy, threshold: float) -> None:
        self._optimizer, self._policy, self._threshold = optimizer, policy, threshold
        self.params = []
        self._hidden: list[Tensor] = []
        for group in optimizer.param_groups:
            with_grads = [param for param in group["params"] if param.grad is not None]
            (self._hidden if group.get("lr_mult") == 0 else self.params).extend(with_grads)
        self._clipped = np.array([id(param) not in policy.excluded for param in self.params])

    def measure(self) -> Tensor:
        by_device: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
        for index, param in enumerate(self.params):
            grad = local_gradient(param.grad, param)
            by_device[grad.device][index] = grad
        sums = torch.empty(len(self.params), dtype=torch.float64, device="cpu")
        for grads in by_device.values():  # only the host can hold back another class's step, so this waits
            sums[list(grads)] = tensor_squares(list(grads.values())).cpu()
        return with_totals(sums, self._clipped)

    def update(self, squares: Tensor | None) -> None:
        if squares is not None and self._policy.skip_nonfinite and not math.isfinite(squares[TOTAL]):
            return
        stand_ins: list[tuple[Tensor, Tensor | None]] = [(param, None) for param in self._hidden]
        if squares is not None and self._policy.clip:
            thresholds = torch.full((len(self.params),), self._threshold, dtype=torch.float64, device="cpu")
            factors = clip_factors(self._policy.clip, thresholds, squares).tolist()
            stand_ins += [
                (p, self._clip(p, factor)) for p, factor, on in zip(self.params, factors, self._clipped) if on
            ]
        originals = [(param, param.grad) for param, _ in stand_ins]
        try:
            for param, grad in stand_ins:
                param.grad = grad
            self._optimizer.step()
        finally:
            for param, grad in originals:
                param.grad = grad

    def _clip(self, param: Tensor, factor: float) -> Tensor:
        grad = placed_like(param.grad, param)
        if self._policy.clip == "adaptive":
            return clip_adaptively(param, grad, self._threshold)
        if self._policy.clip != "value":
            return grad * factor
        grad = grad.coalesce().clone() if grad.is_sparse else grad.clone()
        local(grad.values() if grad.is_sparse else grad).clamp_(-self._threshold, self._threshold)
        return grad


class ForeignRestorer(Restorer):
    def read_group(self, saved: Group, current: Group, hparams: str | None) -> Group:
        self.check_tag(saved, current)
        if "rule" not in saved:
            # Switches that are off may be newer than the checkpoint.
            lacking = [key for key, default in self.optimizer.defaults.items() if default and key not in saved]
            if lacking:
                name = type(self.optimizer).__name__
                raise ValueError(f"the checkpoint is not from {name}: its groups lack {', '.join(lacking)}")
        return plain(saved)

    def read_state(self, saved: Mapping[str, Any], param: Tensor, saved_group: Group, notes: list[str]) -> Group:
        # The class's state may be factored or per dimension, but its main tensors span the parameter or a side of it.
        shapes = {name: value.shape for name, value in saved.items() if isinstance(value, Tensor) and value.ndim}
        sides = {1, param.numel(), *param.shape}
        for name, shape in shapes.items():
            if not set(shape) <= sides or (shape.numel() == param.numel() and _is_permuted(shape, param.shape)):
                raise ValueError(f"its shape is {tuple(param.shape)}, but the saved {name!r} has shape {tuple(shape)}")
        return copy.deepcopy(dict(saved))

    def commit(self, groups: list[Group], state: dict[Tensor, Group]) -> None:
        """Through the class's own load, which places and converts state as that class needs."""
        packed: dict[str, Any] = {"state": {}, "param_groups": []}
        position = 0
        for group, new in zip(self.optimizer.param_groups, groups):
            numbered = dict(enumerate(group["params"], position))
            packed["state"].update({number: state[param] for number, param in numbered.items() if param in state})
            packed["param_groups"].append({**group, **new, "params": list(numbered)})
            position += len(numbered)
            for param in group["params"]:  # from the dict that it shares with the other members
                self.optimizer.state.pop(param, None)
        self.optimizer.load_state_dict(packed)


def _is_permuted(shape: torch.Size, other: torch.Size) -> bool:
    return shape != other and sorted(shape) == sorted(other)
