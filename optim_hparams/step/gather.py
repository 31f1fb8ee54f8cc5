"""Phase 1 for a fused optimizer: collect this step's tensors and coefficients into jobs."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends.batch import AddressesOf
from ..backends.choice import choose_backend
from ..compiler.decision import decision
from ..compiler.program import GRAD, PARAM, Pass, Program, Tally
from ..compiler.stages import compile_program, gradient_norm_pass
from ..params.operands import local
from ..params.pinned import InFlight
from .binding import Binding, Bucket, Gradients, NewState
from .fused import FusedJob, Gathered
from .jobs import Job, Policy
from .numbers import cohorts_of
from .resting import resting_jobs
from .roster import Roster
from .stacks import MatrixJob

_NO_STATE: dict[str, Any] = {}


@dataclass
class FusedPart:
    binding: Binding
    settings: list[dict[str, Any]]  # each group's, checked
    state: dict[Tensor, dict[str, Any]]
    in_flight: InFlight
    only: dict[int, Any] | None = None  # inside backward: the gradients to step, or None, by position and in that order

    @property
    def params(self) -> list[Tensor]:
        everyone = self.binding.everyone.param_list
        return everyone if self.only is None else [everyone[position] for position in self.only]

    def sample_programs(self) -> list[Program]:
        """One for each group, to tell beforehand what the rule needs."""
        firsts = [(own["params"][0], own) for own in self.settings if own["params"]]
        return [self.binding.method.program(param, torch.float32, own, 0) for param, own in firsts]

    @property
    def keeps_averages(self) -> bool:
        return any(own["add_ons"].get("ema_decay") is not None for own in self.settings)

    def gather(self, policy: Policy, first_slot: int) -> list[Job]:
        grads: Gradients
        if self.only is None:
            grads = list(map(attrgetter("grad"), self.params))
            active = np.frombuffer(bytes(map(is_not, grads, repeat(None))), bool).nonzero()[0]
        else:
            grads, active = (
                dict(self.only),
                np.array([n for n, grad in self.only.items() if grad is not None], np.int64),
            )

        found = [self._unchanged(*pair, grads) for pair in self.binding.rosters(active) if pair[0].is_guarded]
        unchanged = [own for own in found if own is not None]
        if sum(len(own.roster.positions) for own in unchanged if own.fits_its_program) < len(active):
            unchanged = self._after_binding(unchanged, active, grads)

        jobs = []
        for own in unchanged:
            slots = own.roster.positions if self.only is None else active.searchsorted(own.roster.positions)
            if own.new_state or not own.bucket.is_held:
                jobs.append(self._job(own, slots + first_slot, policy))
        self._join(jobs)
        if len(active) == len(grads) or not self.keeps_averages:
            return [*jobs]
        listed = enumerate(range(len(grads)) if self.only is None else self.only, first_slot)
        resting = [(position, slot) for slot, position in listed if grads[position] is None]
        return [
            *jobs,
            *resting_jobs(self.binding, resting, self.settings, self.state, _tallies(policy), self.in_flight),
        ]

    def _join(self, jobs: list[FusedJob]) -> None:
        """Provide for what the rule has once for all its parameters."""
        rule, computing = self.binding.method.rule, [job for job in jobs if job.pooling is not None]
        if len({job.pooling for job in computing}) > 1:
            raise RuntimeError(f'rule {rule.name!r} must take the same sums per="optimizer" for every parameter')
        if rule.kept and computing:
            computing[0].keep_numbers_in(self.binding.groups)

    def _unchanged(self, bucket: Bucket, roster: Roster, grads: Gradients) -> Gathered | None:
        """Those of the roster, if any, whose tensors have the layouts and addresses that they were bound with."""
        tensors, states = self._columns(bucket, roster, grads, {})
        is_as_noted = roster.have_no_new_state(states, bucket.eight_bit_names)
        if bucket.is_sharded:
            is_as_noted &= roster.are_placed_alike(tensors[GRAD])
            tensors = {name: list(map(getattr, own, repeat("_local_tensor"), own)) for name, own in tensors.items()}
        own_grads, *written = tensors.values()
        addresses = AddressesOf(tensors)
        is_same, addresses[GRAD] = roster.confirm(list(map(dict.get, states, repeat("step"))), own_grads, written)
        is_same &= is_as_noted
        if is_same.all():
            return self._gathered(bucket, roster, tensors, addresses, {})
        return self._unchanged(bucket, roster.only(is_same), grads) if is_same.any() else None

    def _after_binding(self, unchanged: list[Gathered], active: np.ndarray, grads: Gradients) -> list[Gathered]:
        """Follow flipped switches and bind what else has changed. Then gather anew, since buckets may differ."""
        served = [
            position for own in unchanged for position in self.binding.switch(own.bucket, own.roster, own.cohorts)
        ]
        stale = np.setdiff1d(active, served)
        new_state = self.binding.bind(stale, active, grads, self.settings, self.state) if len(stale) else {}
        gathered = []
        for bucket, roster in self.binding.rosters(active):
            columns, _ = self._columns(bucket, roster, grads, new_state)
            tensors = {name: list(map(local, own)) for name, own in columns.items()}
            own = self._gathered(bucket, roster, tensors, AddressesOf(tensors), new_state)
            if own is None or not own.fits_its_program:
                name = self.binding.method.rule.name
                raise RuntimeError(f"rule {name!r} gave different switches for one group and step")
            gathered.append(own)
        return gathered

    def _columns(
        self, bucket: Bucket, roster: Roster, grads: Gradients, new_state: NewState
    ) -> tuple[dict[str, list[Any]], list[Any]]:
        """Under each operand's name, what every parameter now has there. And their whole states."""
        states: list[Any] = list(map(self.state.get, roster.param_list, repeat(_NO_STATE)))
        if new_state:
            states = [own | new_state.get(position, _NO_STATE) for position, own in zip(roster.position_list, states)]
        tensors = {GRAD: list(map(grads.__getitem__, roster.position_list)), PARAM: roster.param_list}
        tensors |= {name: list(map(dict.get, states, repeat(name))) for name in bucket.state_keys}
        return tensors, states

    def _gathered(
        self, bucket: Bucket, roster: Roster, tensors: dict[str, Any], addresses: AddressesOf, new_state: NewState
    ) -> Gathered | None:
        cohorts = cohorts_of(self.binding.method.rule, roster, self.settings)
        return None if cohorts is None else Gathered(bucket, roster, tensors, addresses, cohorts, new_state)

    def _job(self, gathered: Gathered, slots: np.ndarray, policy: Policy) -> FusedJob:
        bucket, program = gathered.bucket, gathered.bucket.program
        if policy.clip == "value" or policy.records:
            variant = program.variant._replace(clips_values=policy.clip == "value", records=policy.records)
            program = compile_program(variant)
        kernels: list[Pass | Tally] = [*program.kernels, *_tallies(policy)]
        if policy.measures:
            kernels.append(gradient_norm_pass(program.variant.grad_dtype))
        requested = "torch" if bucket.is_held else self.binding.method.backend
        with self.binding.blaming(gathered.roster.params[0]):
            backend = choose_backend(requested, kernels, bucket.device, bucket.obstacle)
        kind = MatrixJob if program.calls else FusedJob
        return kind(gathered, program, backend, slots, self.settings, self.state, self.only, self.in_flight)


def _tallies(policy: Policy) -> list[Tally]:
    return [decision(policy.clip, policy.nonfinite)] if policy.decides else []
