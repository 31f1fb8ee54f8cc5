"""Phase 1 for a fused optimizer: collect this step's tensors and coefficients into jobs.

Kernels write through addresses, so every tensor is first compared with what it was when it was bound. This is all that
stands between a user's edit and a write out of bounds. It runs for every parameter at every step, which is why it
works on whole columns with `map` and NumPy, and not in Python loops.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, compress, repeat
from operator import attrgetter, eq, is_, is_not
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, UntypedStorage

from ..backends.batch import Batch
from ..backends.choice import choose_backend
from ..compiler.program import GRAD, PARAM
from ..compiler.stages import compile_program, gradient_norm_pass
from .binding import Binding, Bucket, NewState
from .fused import FusedJob
from .jobs import Doubt, Policy
from .numbers import numbers_for
from .operands import local

_NO_STATE: dict[str, Any] = {}


class _Columns(NamedTuple):
    """The active members of one bucket."""

    positions: np.ndarray
    tensors: dict[str, list[Any]]
    counts: list[Any]
    addresses: dict[str, np.ndarray]

    def only(self, wanted: np.ndarray) -> _Columns:
        if wanted.all():
            return self
        tensors = {name: list(compress(column, wanted)) for name, column in self.tensors.items()}
        addresses = {name: column[wanted] for name, column in self.addresses.items()}
        return _Columns(self.positions[wanted], tensors, list(compress(self.counts, wanted)), addresses)


@dataclass
class FusedPart:
    binding: Binding
    settings: list[dict[str, Any]]  # each group's, checked
    state: dict[Tensor, dict[str, Any]]
    only: int | None = None  # the position of the one parameter to step, inside backward

    @property
    def params(self) -> list[Tensor]:
        return self.binding.param_list

    def gather(self, policy: Policy, doubt: Doubt | None, first_slot: int) -> list[FusedJob]:
        binding = self.binding
        positions = np.arange(len(binding.params)) if self.only is None else np.array([self.only])
        grads = np.empty(len(binding.params), object)
        grads[positions] = _objects(map(attrgetter("grad"), binding.params[positions]))
        active = positions[_flags(map(is_not, grads[positions], repeat(None)))]

        jobs = self._jobs(active, grads, None, policy, doubt)
        if sum(len(job.positions) for job in jobs) < len(active):
            stale = np.setdiff1d(active, np.concatenate([active[:0], *(job.positions for job in jobs)]))
            new_state = binding.bind(stale, active, grads, self.settings, self.state)
            jobs = self._jobs(active, grads, new_state, policy, doubt)
            if sum(len(job.positions) for job in jobs) < len(active):
                raise RuntimeError(f"rule {binding.method.rule.name!r} gave different switches for one group and step")
        for job in jobs:
            measured = job.positions[:0] if job.is_held else job.positions  # a held parameter counts in no norm
            job.slots = measured + first_slot
        return [job for job in jobs if job.new_state or not job.is_held]

    def _jobs(
        self, active: np.ndarray, grads: np.ndarray, new_state: NewState | None, policy: Policy, doubt: Doubt | None
    ) -> list[FusedJob]:
        """Jobs for the parameters that are as they were bound. With `new_state`, they have just been bound."""
        binding, jobs = self.binding, []
        bucket_of = binding.bucket_of[active]
        for number, bucket in enumerate(binding.buckets):
            positions = active[bucket_of == number]
            if len(positions) == 0 or (new_state is None and not bucket.is_guarded):
                continue
            columns = self._columns(bucket, positions, grads, new_state)
            if bucket.is_guarded:
                columns = self._unchanged(bucket, columns, just_bound=new_state is not None)
            if len(columns.positions) and (job := self._job(bucket, columns, policy, doubt)):
                job.new_state = new_state or {}
                jobs.append(job)
        return sorted(jobs, key=lambda job: job.positions[0])  # one order on all ranks

    def _columns(self, bucket: Bucket, positions: np.ndarray, grads: np.ndarray, new: NewState | None) -> _Columns:
        params = self.binding.params[positions].tolist()
        states: list[Any] = list(map(self.state.get, params, repeat(_NO_STATE)))
        if new:
            states = [state | new.get(position, _NO_STATE) for position, state in zip(positions.tolist(), states)]
        tensors = {GRAD: grads[positions].tolist(), PARAM: params}
        tensors |= {name: list(map(dict.get, states, repeat(name))) for name in bucket.state_keys}
        if new is not None:
            tensors = {name: list(map(local, column)) for name, column in tensors.items()}
        return _Columns(positions, tensors, list(map(dict.get, states, repeat("step"))), {})

    def _unchanged(self, bucket: Bucket, columns: _Columns, just_bound: bool) -> _Columns:
        """The members whose tensors have the layouts and addresses that they were bound with. Gradients may move."""
        binding, (positions, tensors, counts, _) = self.binding, columns
        is_same = _flags(map(is_, counts, binding.counts[positions]))
        if bucket.is_sharded and not just_bound:
            placements = map(getattr, tensors[GRAD], repeat("placements"), repeat(None))
            is_same &= _flags(map(eq, placements, binding.placements[positions]))
            tensors = {name: list(map(getattr, own, repeat("_local_tensor"), own)) for name, own in tensors.items()}
        if not just_bound:
            is_same &= bucket.guards.check(positions, list(tensors.values()))
        positions, tensors, counts, _ = _Columns(positions, tensors, counts, {}).only(is_same)

        grads = tensors[GRAD]
        addresses = _integers(map(Tensor.data_ptr, chain(*tensors.values(), counts))).reshape(len(tensors) + 1, -1)
        if just_bound:
            bucket.addresses[:, positions] = addresses[1:]
        sizes = binding.sizes[positions]
        room = _integers(map(UntypedStorage.nbytes, map(Tensor.untyped_storage, grads)))
        needed = (_integers(map(Tensor.storage_offset, grads)) + sizes) * bucket.grad_itemsize
        is_same = (sizes == 0) | ((addresses[0] != 0) & (needed <= room))
        is_same &= (addresses[1:] == bucket.addresses[:, positions]).all(axis=0)
        return _Columns(positions, tensors, counts, dict(zip(tensors, addresses))).only(is_same)

    def _job(self, bucket: Bucket, columns: _Columns, policy: Policy, doubt: Doubt | None) -> FusedJob | None:
        """None if a switch has flipped or a step count is no longer valid, so that the members must be bound again."""
        binding, positions = self.binding, columns.positions
        program = bucket.program
        if policy.clip == "value" or policy.records:
            program = compile_program(
                program.variant._replace(clips_values=policy.clip == "value", records=policy.records)
            )
        numbers = numbers_for(program, binding, positions, self.settings, doubt)
        if numbers is None:
            return None
        passes = [*program.passes, *([gradient_norm_pass(program.variant.grad_dtype)] if policy.measures else [])]
        requested = "torch" if bucket.is_held else binding.method.backend
        with binding.blaming(positions[0]):
            backend = choose_backend(requested, passes, bucket.device, bucket.obstacle)
        tensors: dict[str, Sequence[Tensor]] = dict(columns.tensors)
        batch = Batch(bucket.device, tensors, binding.shapes[positions], columns.addresses, bucket.obstacle is not None)
        return FusedJob(binding, bucket, positions, program, backend, batch, numbers, self.settings, self.state)


def _flags(values: Iterable[Any]) -> np.ndarray:
    return np.frombuffer(bytearray(values), bool)


def _integers(values: Iterable[Any]) -> np.ndarray:
    numbers = tuple(values)
    return np.frombuffer(struct.pack(f"{len(numbers)}q", *numbers), np.int64)  # twice as fast as np.fromiter


def _objects(values: Iterable[Any]) -> np.ndarray:
    return np.fromiter(values, object)
