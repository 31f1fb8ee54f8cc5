"""Phase 1 for a fused optimizer: collect this step's tensors and coefficients into jobs."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any

import numpy as np
from torch import Tensor

from ..backends.batch import Batch
from ..backends.choice import choose_backend
from ..compiler.program import GRAD, PARAM
from ..compiler.stages import compile_program, gradient_norm_pass
from ..params.operands import local
from .binding import Binding, Bucket, NewState
from .fused import FusedJob
from .jobs import Doubt, Policy
from .numbers import numbers_for
from .roster import PARAM_COLUMN, Roster

_NO_STATE: dict[str, Any] = {}


@dataclass
class FusedPart:
    binding: Binding
    settings: list[dict[str, Any]]  # each group's, checked
    state: dict[Tensor, dict[str, Any]]
    only: int | None = None  # the position of the one parameter to step, inside backward

    @property
    def params(self) -> list[Tensor]:
        return self.binding.everyone.param_list

    def gather(self, policy: Policy, doubt: Doubt | None, first_slot: int) -> list[FusedJob]:
        if self.only is None:
            grads = list(map(attrgetter("grad"), self.params))
        else:
            grads = [None] * len(self.params)
            grads[self.only] = self.params[self.only].grad
        is_active = bytes(map(is_not, grads, repeat(None)))

        jobs = []
        for bucket, roster in self.binding.rosters(is_active):
            if bucket.is_guarded and (unchanged := self._unchanged(bucket, roster, grads)):
                jobs += self._job(bucket, *unchanged, {}, policy, doubt)
        if sum(len(job.params) for job in jobs) < is_active.count(True):
            jobs = self._after_binding(jobs, is_active, grads, policy, doubt)
        for job in jobs:
            measured = job.roster.positions[:0] if job.is_held else job.roster.positions  # held ones count in no norm
            job.slots = measured + first_slot
        return [job for job in jobs if job.new_state or not job.is_held]

    def _unchanged(self, bucket: Bucket, roster: Roster, grads: list[Any]) -> tuple[Roster, Batch] | None:
        """Those of the roster, if any, whose tensors have the layouts and addresses that they were bound with."""
        tensors, counts = self._columns(bucket, roster, grads, {})
        is_same: Any = True
        if bucket.is_sharded:
            is_same = roster.are_placed_alike(tensors[GRAD])
            tensors = {name: list(map(getattr, own, repeat("_local_tensor"), own)) for name, own in tensors.items()}
        own_grads, *written = columns = list(tensors.values())
        is_same &= roster.have_same_layouts(counts, columns)
        if is_same.all():  # only now are they known to be tensors
            grad_addresses, is_same = roster.locate(own_grads)
            is_same &= roster.have_same_addresses([counts, *written])
            if is_same.all():
                return roster, _batch(bucket, roster, tensors, {GRAD: grad_addresses})
        return self._unchanged(bucket, roster.only(is_same), grads) if is_same.any() else None

    def _after_binding(
        self, ready: list[FusedJob], is_active: bytes, grads: list[Any], policy: Policy, doubt: Doubt | None
    ) -> list[FusedJob]:
        """Bind the parameters that have no job in `ready`, and make all jobs anew, since buckets may have changed."""
        active = np.flatnonzero(np.frombuffer(is_active, bool))
        stale = np.setdiff1d(active, [position for job in ready for position in job.roster.position_list])
        new_state = self.binding.bind(stale, active, grads, self.settings, self.state)
        jobs = []
        for bucket, roster in self.binding.rosters(is_active):
            tensors, _ = self._columns(bucket, roster, grads, new_state)
            batch = _batch(bucket, roster, {name: list(map(local, own)) for name, own in tensors.items()}, {})
            jobs += self._job(bucket, roster, batch, new_state, policy, doubt)
        if sum(len(job.params) for job in jobs) < len(active):
            raise RuntimeError(f"rule {self.binding.method.rule.name!r} gave different switches for one group and step")
        return jobs

    def _columns(
        self, bucket: Bucket, roster: Roster, grads: list[Any], new_state: NewState
    ) -> tuple[dict[str, list[Any]], list[Any]]:
        """Under each operand's name, what every parameter now has there. And their step counts."""
        states: list[Any] = list(map(self.state.get, roster.param_list, repeat(_NO_STATE)))
        if new_state:
            states = [own | new_state.get(position, _NO_STATE) for position, own in zip(roster.position_list, states)]
        tensors = {GRAD: list(map(grads.__getitem__, roster.position_list)), PARAM: roster.param_list}
        tensors |= {name: list(map(dict.get, states, repeat(name))) for name in bucket.state_keys}
        return tensors, list(map(dict.get, states, repeat("step")))

    def _job(
        self, bucket: Bucket, roster: Roster, batch: Batch, new_state: NewState, policy: Policy, doubt: Doubt | None
    ) -> list[FusedJob]:
        """No job if a switch has flipped or a step count is no longer valid, so that the roster must be bound again."""
        program = bucket.program
        if policy.clip == "value" or policy.records:
            variant = program.variant._replace(clips_values=policy.clip == "value", records=policy.records)
            program = compile_program(variant)
        if (numbers := numbers_for(program, roster, self.settings, doubt)) is None:
            return []
        passes = [*program.passes, *([gradient_norm_pass(program.variant.grad_dtype)] if policy.measures else [])]
        requested = "torch" if bucket.is_held else self.binding.method.backend
        with self.binding.blaming(roster.params[0]):
            backend = choose_backend(requested, passes, bucket.device, bucket.obstacle)
        return [FusedJob(bucket, roster, program, backend, batch, numbers, self.settings, self.state, new_state)]


def _batch(bucket: Bucket, roster: Roster, tensors: dict[str, Any], addresses: dict[str, np.ndarray]) -> Batch:
    addresses.update(zip((PARAM, *bucket.state_keys), roster.addresses.T[PARAM_COLUMN:]))
    return Batch(bucket.device, tensors, roster.shapes, addresses, bucket.obstacle is not None)
