"""The job of a fused optimizer: one bucket's active parameters, with their program and back end."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends.batch import Backend, Batch, Numbers, beside, library_of
from ..backends.choice import TORCH
from ..backends.runner import LocalSum, run_stages
from ..compiler.program import GRAD, GRADIENT_SCALE, PARAM, PROCEED, VALUE_LIMIT, Program
from ..params.operands import conformed, has_values
from ..params.sharding import call_on_whole_matrices
from .adaptive import clip_adaptively
from .binding import Bucket, NewState
from .jobs import Decision, Job, gradient_squares
from .numbers import PendingNumbers
from .roster import Roster

_MOST_STACKED = 2  # of the largest matrices, on one rank at a time


@dataclass(eq=False)
class FusedJob(Job):
    bucket: Bucket
    roster: Roster
    program: Program
    backend: Backend
    batch: Batch
    numbers: PendingNumbers
    settings: Sequence[dict[str, Any]]
    state: dict[Tensor, dict[str, Any]]
    new_state: NewState

    def __post_init__(self) -> None:
        self.params, self.counts = self.roster.param_list, self.roster.counts
        self.backend_name, self.is_held = self.backend.name, self.bucket.is_held
        self.runs_alone = self.program.calls_matrices
        self._computes = not self.is_held and has_values(self.batch.tensors[PARAM][0])

    @property
    def can_skip_on_device(self) -> bool:  # type: ignore[override]
        """Only a count can be taken back afterwards, so a step that creates state waits for the decision."""
        return self.backend.keeps_numbers_on_device and not self.new_state

    def squares(self, of: str = GRAD) -> Numbers:
        if not self._computes:
            return np.zeros((len(self.slots), 2))
        if of == GRAD:
            return gradient_squares(self.backend, self.batch)
        return gradient_squares(TORCH, self.batch.including({GRAD: self.batch.tensors[of]}))

    def clip_adaptively(self, decision: Decision) -> None:
        assert decision.is_clipped is not None
        grads = [
            conformed(clip_adaptively(param, param.grad, decision.policy), param) if is_clipped else grad
            for param, grad, is_clipped in zip(self.params, self.batch.tensors[GRAD], decision.is_clipped[self.slots])
        ]
        self.batch = self.batch.including({GRAD: grads})
        self.batch.addresses.pop(GRAD, None)

    def in_pieces(self) -> Sequence[Job]:
        """A matrix call needs a full-size copy of its input, so it takes a few tensors of one shape at a time."""
        if not (self.runs_alone and self._computes):
            return [self]
        alike = defaultdict(list)
        for index, (param, group) in enumerate(zip(self.params, self.roster.groups.tolist())):
            mesh, placements = getattr(param, "device_mesh", None), getattr(param, "placements", None)
            alike[group, param.shape, mesh, placements].append(index)
        room = _MOST_STACKED * max(param.numel() for param in self.params)
        pieces = []
        for (_, shape, mesh, _), indices in alike.items():
            count = max(room // max(shape.numel(), 1), 1) * (1 if mesh is None else mesh.size())
            pieces += [self._piece(indices[first : first + count]) for first in range(0, len(indices), count)]
        return pieces

    def _piece(self, indices: list[int]) -> FusedJob:
        rows, others, skipped = self.numbers
        numbers = PendingNumbers(rows[indices], None if others is None else others[indices], skipped)
        piece = replace(self, roster=self.roster.only(indices), batch=self.batch.part(indices), numbers=numbers)
        piece.slots = self.slots[indices]
        return piece

    def run(self, decision: Decision) -> Generator[list[LocalSum], None, None]:
        if self._computes:
            # Kernels write through addresses, which autograd cannot see.
            torch.autograd.graph.increment_version(self.params)
            if self.bucket.is_sharded:
                torch.autograd.graph.increment_version(self.batch.tensors[PARAM])
            group = self.settings[self.roster.groups[0]]
            call = functools.partial(call_on_whole_matrices, self.params[0], group)
            whole_shapes = self.roster.whole_shapes
            sums = yield from run_stages(
                self.program, self.backend, self.batch, self._numbers(decision), whole_shapes, call
            )
            self.recorded = library_of(sums[0]).stack(sums, 1) if sums else None
        if self.new_state:
            self._store_new_state()
        if not self.is_held:
            self.roster.step_counts.add_one()

    def _store_new_state(self) -> None:
        for position, param in zip(self.roster.position_list, self.params):
            for key, value in self.new_state.get(position, {}).items():
                if value is None:
                    self.state[param].pop(key, None)
                else:
                    self.state[param][key] = value

    def _numbers(self, decision: Decision) -> Numbers:
        numbers = self.numbers.placed(self.batch.device if self.backend.keeps_numbers_on_device else None)
        if decision.factors is not None:
            numbers[:, GRADIENT_SCALE] *= beside(decision.factors[beside(self.slots, decision.factors)], numbers)
        if decision.policy.clip == "value":
            assert decision.is_clipped is not None
            limits = np.where(decision.is_clipped[self.slots], decision.policy.threshold, np.inf)
            numbers[:, VALUE_LIMIT] = beside(limits, numbers)
        if decision.proceed is not True:
            numbers[:, PROCEED] = beside(decision.proceed, numbers)
        return numbers
