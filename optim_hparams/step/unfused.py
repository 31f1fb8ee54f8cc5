"""The job of another library's optimizer: one call of its own `step`, on clipped copies of the gradients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from ..backends.batch import Batch
from ..backends.choice import TORCH
from ..backends.runner import LocalSum
from ..compiler.program import GRAD
from ..params.operands import conformed, has_values, local
from ..params.sharding import placed_like
from .adaptive import clip_adaptively
from .jobs import Decision, Doubt, Job, Policy, gradient_squares


class UnfusedPart(Job):
    """It is its own only job."""

    backend_name = "unfused"
    runs_alone = True

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self.params: list[Tensor] = [param for group in optimizer.param_groups for param in group["params"]]
        self._grads: dict[int, Tensor | None] = {}  # by position, what the optimizer is to see

    def gather(self, policy: Policy, doubt: Doubt | None, first_slot: int) -> list[Job]:
        is_held = (group.get("lr_mult") == 0 for group in self._optimizer.param_groups for _ in group["params"])
        for position, (param, hidden) in enumerate(zip(self.params, is_held)):
            if param.grad is not None:
                self._grads[position] = None if hidden else param.grad
        self._stepped = [position for position, grad in self._grads.items() if grad is not None]
        self.slots = np.array(self._stepped, int) + first_slot
        return [self] if self._stepped else []

    def squares(self, of: str = GRAD) -> np.ndarray:
        params = [self.params[position] for position in self._stepped]
        grads = (self._grads[position] for position in self._stepped)
        return _squares(list(map(conformed, grads, params)) if of == GRAD else list(map(local, params)))

    def clip_adaptively(self, decision: Decision) -> None:
        assert decision.is_clipped is not None
        for position in np.array(self._stepped)[decision.is_clipped[self.slots]].tolist():
            self._grads[position] = clip_adaptively(self.params[position], self._grads[position], decision.policy)

    def run(self, decision: Decision) -> Generator[list[LocalSum], None, None]:
        for position, slot in zip(self._stepped, self.slots.tolist()):
            self._grads[position] = _clipped(self._grads[position], self.params[position], decision, slot)
        originals = {position: self.params[position].grad for position in self._grads}
        # Another library's step does not tell what it changed, so recording takes a copy of the weights.
        before = [local(self.params[position]).clone() for position in self._stepped if decision.policy.records]
        try:
            for position, grad in self._grads.items():
                self.params[position].grad = grad
            self._optimizer.step()
        finally:
            for position, grad in originals.items():
                self.params[position].grad = grad
        if before:
            weights = _squares(before)[:, 0]
            changes = [old.sub_(local(self.params[position])) for old, position in zip(before, self._stepped)]
            self.recorded = np.stack([weights, _squares(changes)[:, 0]], 1)
        yield from ()


def _squares(tensors: list[Tensor]) -> np.ndarray:
    alike: dict[object, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if has_values(tensor):
            alike[tensor.device, tensor.dtype, tensor.layout].append(index)
    squares = np.zeros((len(tensors), 2))
    for indices in alike.values():
        own = [tensors[index] for index in indices]
        shapes = np.array([(1, 1, tensor.numel()) for tensor in own])
        squares[indices] = gradient_squares(TORCH, Batch(own[0].device, {GRAD: own}, shapes, {}, own[0].is_sparse))
    return squares


def _clipped(grad: Tensor | None, param: Tensor, decision: Decision, slot: int) -> Tensor | None:
    if decision.factors is not None and decision.factors[slot] != 1:
        grad = placed_like(grad, param) * float(decision.factors[slot])
    if decision.policy.clip == "value" and decision.is_clipped is not None and decision.is_clipped[slot]:
        grad = placed_like(grad, param)
        grad = grad.coalesce().clone() if grad.is_sparse else grad.clone()
        local(grad.values() if grad.is_sparse else grad).clamp_(-decision.policy.threshold, decision.policy.threshold)
    return grad
