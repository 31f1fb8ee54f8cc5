"""The job of another library's optimizer: one call of its own `step`, on clipped copies of the gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from ..compiler import columns
from ..compiler.rounding import seeds_for
from ..params.operands import conformed, local
from ..params.sharding import placed_like
from ..params.widening import round_into, to_widen, widened
from .jobs import Inputs, Job
from .policy import Policy, clip_adaptively, seed_positions, squares_of


class Unfused:
    """Another library's optimizer as the step sees it. `params` and `key` are as a `Binding`'s."""

    def __init__(self, optimizer: Optimizer, rounding: str) -> None:
        self.optimizer, self.rounding = optimizer, rounding
        self.params: list[Tensor] = [param for group in optimizer.param_groups for param in group["params"]]
        self.is_held = tuple(group.get("lr_mult") == 0 for group in optimizer.param_groups for _ in group["params"])
        self.key = optimizer, rounding, tuple(map(id, self.params)), self.is_held


class UnfusedJob(Job):
    """The host clips its gradients, so its numbers are the host's. `positions` are those that have a gradient."""

    backend_name = "unfused"

    def __init__(self, member: Unfused, positions: np.ndarray, rows: np.ndarray) -> None:
        self._member, is_held = member, np.array(member.is_held, bool)[positions]
        self._held, self._params = ([member.params[n] for n in positions[which]] for which in (is_held, ~is_held))
        self.rows = rows[~is_held]
        self.uses_ledger = bool(self._params)

    def take(self, inputs: Inputs) -> bool:
        self._grads: list[Any] = [inputs.grads[row] for row in self.rows.tolist()]
        return True

    def fill(self, policy: Policy, borrowed: Mapping[torch.device, Tensor]) -> None:
        self._policy = policy

    def measure(self) -> None:
        self.ledger.numbers[self.rows, columns.MEASURED] = squares_of(list(map(conformed, self._grads, self._params)))

    def local_weights(self) -> list[Tensor]:
        return list(map(local, self._params))

    def run(self) -> None:
        if not self._params:
            return
        numbers = self.ledger.numbers
        to_round = to_widen(self._member.optimizer, self._member.rounding)
        # Widened first, since clipping in fp16 would turn small gradients into 0.
        is_wide = set(to_round).__contains__
        grads = (grad.float() if is_wide(param) else grad for grad, param in zip(self._grads, self._params))
        clipped = dict(zip(self._params, map(self._clipped, grads, self._params, numbers[self.rows].tolist())))
        originals = {param: param.grad for param in (*self._params, *self._held)}
        # Another library's step does not tell what it changed, so recording takes a copy of the weights.
        before = [weight.clone() for weight in self.local_weights()] if self._policy.records else []
        try:
            for param in originals:
                param.grad = None if is_wide(param) else clipped.get(param)
            self._step(to_round, clipped)
        finally:
            for param, grad in originals.items():
                param.grad = grad
        if before:
            numbers[self.rows, columns.WEIGHT_SQUARES] = squares_of(before)[:, 0]
            changes = [old.sub_(new) for old, new in zip(before, self.local_weights())]
            numbers[self.rows, columns.CHANGE_SQUARES] = squares_of(changes)[:, 0]

    def _step(self, params: Sequence[Tensor], grads: Mapping[Tensor, Tensor]) -> None:
        """`params` are those that the optimizer gets fp32 copies of."""
        optimizer = self._member.optimizer
        with widened(optimizer, params) as copies:
            for param, copy in zip(params, copies):
                copy.grad = grads.get(param)
            optimizer.step()
        if params:
            # Not every class counts its steps, so the seed itself moves on.
            seed = max(group.get("rounding_seed", 0) for group in optimizer.param_groups)
            positions = seed_positions(params, self._policy)
            round_into(params, copies, seeds_for(np.full(len(params), seed, np.uint64), positions, positions))
            for group in optimizer.param_groups:
                group["rounding_seed"] = seed + 1

    def _clipped(self, grad: Tensor, param: Tensor, numbers: list[float]) -> Tensor:
        if self._policy.clip == "adaptive" and numbers[columns.IS_CLIPPED]:
            grad = clip_adaptively(param, grad, self._policy)
        if numbers[columns.GRADIENT_SCALE] != 1:
            grad = placed_like(grad, param) * numbers[columns.GRADIENT_SCALE]
        if (limit := numbers[columns.VALUE_LIMIT]) != np.inf:
            grad = placed_like(grad, param)
            grad = grad.coalesce().clone() if grad.is_sparse else grad.clone()
            local(grad.values() if grad.is_sparse else grad).clamp_(-limit, limit)
        return grad

    def release(self) -> None:
        self._grads = []
