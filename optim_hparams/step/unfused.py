"""The job of another library's optimizer: one call of its own `step`, on clipped copies of the gradients."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from ..backends.choice import TORCH
from ..backends.ledger import Ledger
from ..compiler import columns
from ..params.operands import conformed, local
from ..params.sharding import placed_like
from ..params.widening import round_into, to_widen, widened
from .adaptive import clip_adaptively
from .jobs import Job, Policy
from .measure import squares_of
from .numbers import seeds_for


class UnfusedPart(Job):
    """It is its own only job. The host clips its gradients, so its numbers are the host's."""

    backend, backend_name, key = TORCH, "unfused", "unfused"
    device = torch.device("cpu")
    runs_alone = True

    def __init__(self, optimizer: Optimizer, rounding: str) -> None:
        self._optimizer, self._rounding = optimizer, rounding
        self.params: list[Tensor] = [param for group in optimizer.param_groups for param in group["params"]]
        self._grads: dict[int, Any] = {}  # by position, what the optimizer is to see

    def gather(self, policy: Policy, first_slot: int) -> list[Job]:
        is_held = (group.get("lr_mult") == 0 for group in self._optimizer.param_groups for _ in group["params"])
        for position, (param, hidden) in enumerate(zip(self.params, is_held)):
            if param.grad is not None:
                self._grads[position] = None if hidden else param.grad
        self._stepped = [position for position, grad in self._grads.items() if grad is not None]
        self.slots = np.array(self._stepped, int) + first_slot
        return [self] if self._stepped else []

    def prepare(self, ledger: Ledger, policy: Policy) -> None:
        return None

    def fill(self, prepared: Any, ledger: Ledger, policy: Policy, borrowed: Mapping[torch.device, Tensor]) -> None:
        self._numbers, self._policy = ledger.numbers, policy

    def measure(self) -> None:
        grads = [conformed(self._grads[position], self.params[position]) for position in self._stepped]
        self._numbers[self.slots, columns.MEASURED] = squares_of(grads)

    def local_weights(self) -> list[Tensor]:
        return [local(self.params[position]) for position in self._stepped]

    def runs(self) -> Sequence[Iterator[None]]:
        return [self._run()]

    def _run(self) -> Iterator[None]:
        for position, numbers in zip(self._stepped, self._numbers[self.slots].tolist()):
            self._grads[position] = self._clipped(self._grads[position], self.params[position], numbers)
        originals = {position: self.params[position].grad for position in self._grads}
        # Another library's step does not tell what it changed, so recording takes a copy of the weights.
        before = [weight.clone() for weight in self.local_weights()] if self._policy.records else []
        try:
            for position, grad in self._grads.items():
                self.params[position].grad = grad
            self._step()
        finally:
            for position, grad in originals.items():
                self.params[position].grad = grad
        if before:
            self._numbers[self.slots, columns.WEIGHT_SQUARES] = squares_of(before)[:, 0]
            changes = [old.sub_(new) for old, new in zip(before, self.local_weights())]
            self._numbers[self.slots, columns.CHANGE_SQUARES] = squares_of(changes)[:, 0]
        yield None

    def _step(self) -> None:
        params = to_widen(self._optimizer, self._rounding)
        with widened(self._optimizer, params) as copies:
            for param, copy in zip(params, copies):
                copy.grad = None if param.grad is None else param.grad.float()
            self._optimizer.step()
        if params:
            # Not every class counts its steps, so the seed itself moves on.
            groups, positions = self._optimizer.param_groups, np.arange(len(params))
            seed = max(group.get("rounding_seed", 0) for group in groups)
            round_into(params, copies, seeds_for(np.full(len(params), seed, np.uint64), positions, positions))
            for group in groups:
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
