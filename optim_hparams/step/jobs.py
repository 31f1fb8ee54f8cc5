"""What a plan needs of a job, and the usual one: a bucket of a fused optimizer, with its program and back end."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends.batch import Addresses, AddressesOf, Backend, Batch, Launch, as_index
from ..backends.choice import TORCH, choose_backend
from ..backends.ledger import Ledger, to_device
from ..backends.runner import Runner
from ..compiler.coefficients import all_coefficients
from ..compiler.columns import FIRST_FREE, SEED, SIGN
from ..compiler.program import GRAD, PARAM, Stage
from ..compiler.rounding import seeds_for
from ..compiler.stages import compile_program, gradient_norm_pass
from ..params.operands import conformed, has_values, local
from ..params.sharding import ShardedSums
from ..params.state import store
from .binding import Binding, Bound
from .buckets import COUNT, Bucket, NewState, Tensors
from .policy import Policy, clip_adaptively, seed_positions

EVERY = slice(None)


class Inputs(NamedTuple):
    """What differs from step to step, besides the settings."""

    grads: list[Any]  # for each row of the ledger
    resting: Mapping[Hashable, Any]  # for each `RestingJob`, its shares and tensors
    bound: Mapping[Binding, Bound] | None = None  # if binding has just checked every parameter, what it has made


class Job:
    """Parameters that are measured and updated together. It lasts with its plan, and holds tensors only in a step.

    Attributes:
        rows: Those of the ledger that it measures.
        width: How many of the ledger's columns it needs.
        stages: Those that it runs in time with other jobs. Without any, it runs alone.
        borrowed_bytes: How much of the device's memory it needs during a step only.
    """

    backend: Backend = TORCH
    backend_name = "torch"
    device = torch.device("cpu")
    rows: np.ndarray
    width = FIRST_FREE
    stages: Sequence[Stage] = ()
    borrowed_bytes = 0
    uses_ledger = True

    def take(self, inputs: Inputs) -> bool:
        """Take this step's tensors and coefficients, unless something is not as it was planned for."""
        raise NotImplementedError

    def choose_backend(self, policy: Policy) -> None:
        """Pick the back end. This is called once, when the job has first taken its tensors."""

    def prepare(self, ledger: Ledger, policy: Policy) -> None:
        """Make what stays the same from step to step. This follows `choose_backend`."""
        self.ledger = ledger

    def fill(self, policy: Policy, borrowed: Mapping[torch.device, Tensor]) -> None:
        """Write this step's numbers and addresses, before the upload."""

    def measure(self) -> None:
        """Leave each local gradient's sums of squares in the ledger."""

    def run(self) -> None:
        """Update the parameters alone, and count their step."""
        raise NotImplementedError

    def local_weights(self) -> Sequence[Tensor]:
        """This process's shard of the parameter in each of `rows`."""
        return []

    def release(self) -> None:
        """Let go of the step's tensors."""
        raise NotImplementedError


class FusedJob(Job):
    """Runs one bucket's program."""

    tensors: Tensors
    new_state: NewState
    _addresses: Addresses

    def __init__(self, binding: Binding, bucket: Bucket, rows: np.ndarray) -> None:
        self.binding, self.bucket, self.device = binding, bucket, bucket.key.device
        self.params, self.program, self.uses_ledger = bucket.param_list, bucket.key.program, not bucket.key.is_held
        self.rows, self._grad_rows = rows if self.uses_ledger else rows[:0], rows.tolist()
        self._norm: Launch | None = None
        self._has_started = False
        self.release()

    def take(self, inputs: Inputs) -> bool:
        bucket, binding = self.bucket, self.binding
        grads = self._given_grads = list(map(inputs.grads.__getitem__, self._grad_rows))
        if inputs.bound is None:
            if (found := bucket.tensors_if_unchanged(grads, binding.state)) is None:
                return False
            self.tensors, addresses = found
            self._addresses = {GRAD: addresses}
        else:
            new_state, conformed_grads = inputs.bound[binding]
            positions = bucket.positions.tolist()
            self.new_state = {position: new_state[position] for position in positions if position in new_state}
            grads = list(map(conformed_grads.get, positions, grads))
            self.tensors = bucket.tensors_as_bound(grads, binding.state, new_state)
            self._addresses = AddressesOf(self.tensors)
        return self._take_coefficients()

    def _take_coefficients(self) -> bool:
        """Compute the coefficients once for each group and step count. False if the program no longer fits."""
        program, self._coefficients = self.program, []
        for group, step in self.bucket.counts.read():
            if step is None:
                return False
            coefficients = all_coefficients(program.variant.rule, self.binding.settings[group], step)
            if not program.is_for(coefficients):  # a switch has flipped
                return False
            self._coefficients.append(coefficients)
        return True

    def choose_backend(self, policy: Policy) -> None:
        key = self.bucket.key
        self.computes = not key.is_held and has_values(local(self.params[0]))
        if not key.is_held:
            variant = key.program.variant._replace(clips_values=policy.clip == "value", records=policy.records)
            self.program = compile_program(variant) if variant != key.program.variant else key.program
            kernels = [
                *self.program.kernels,
                *policy.decisions,
                *[gradient_norm_pass(variant.grad_dtype)] * policy.measures,
            ]
            with self.binding.blaming(self.params[0]):
                self.backend = choose_backend(self.binding.method.backend, kernels, self.device, key.obstacle)
        self.backend_name, self.width = self.backend.name, self.program.width

    def prepare(self, ledger: Ledger, policy: Policy) -> None:
        self.ledger, bucket = ledger, self.bucket
        if not self.computes:
            return
        self._ledger_rows = as_index(self.rows)
        self._host_columns = slice(SIGN, SIGN + len(self.program.host_numbers))
        self._seed_positions = seed_positions(self.binding.params, policy)[bucket.positions]
        addresses = dict(zip(bucket.key.written, bucket.addresses.T))
        batch = Batch(self.device, bucket.shapes, self.rows, addresses, bucket.key.obstacle is not None)
        if policy.measures:
            self._norm = self.backend.prepare(gradient_norm_pass(self.program.variant.grad_dtype), batch, ledger)
        if self.program.pools:
            self.rows_beside_ledger = to_device(self.rows, self.backend.ledger_device(self.device) or Job.device)
        self._prepare_update(batch)

    def _prepare_update(self, batch: Batch) -> None:
        self._runner = Runner(self.program, self.backend, batch, self.bucket.whole_shapes.tolist(), self.ledger)
        self.stages = self.program.stages

    def fill(self, policy: Policy, borrowed: Mapping[torch.device, Tensor]) -> None:
        if not self.computes:
            return
        counts, numbers = self.bucket.counts, list(map(self.program.compute_host_numbers, self._coefficients))
        per_param = numbers[0] if len(numbers) == 1 else np.array(numbers)[counts.distinct_index]
        self.ledger.numbers[self._ledger_rows, self._host_columns] = per_param
        if self.program.is_stochastic:
            seeds = np.array([group["rounding_seed"] for group in self.binding.settings], np.uint64)[self.bucket.groups]
            self.ledger.numbers[self._ledger_rows, SEED] = seeds_for(seeds, self._seed_positions, counts.values)
        self._measured = self.tensors
        if self._norm is not None:
            self._norm.locate(self._addresses)
        if policy.clip == "adaptive":  # the one kind that is not fused, so the update reads clipped copies
            self.tensors = {**self.tensors, GRAD: self._clipped_adaptively(policy)}
            self._addresses = AddressesOf(self.tensors)
        self._locate_update(policy, borrowed)

    def _locate_update(self, policy: Policy, borrowed: Mapping[torch.device, Tensor]) -> None:
        self._runner.locate(self._addresses)

    def _clipped_adaptively(self, policy: Policy) -> list[Tensor]:
        return [
            grad if id(param) in policy.excluded else conformed(clip_adaptively(param, whole, policy), param)
            for param, grad, whole in zip(self.params, self.tensors[GRAD], self._given_grads)
        ]

    def measure(self) -> None:
        if self._norm is not None:
            self._norm.run(self._measured)

    def run(self) -> None:
        """Only a job that computes nothing runs alone, and it has just its state to store."""
        self.finish()

    def run_stage(self, number: int) -> None:
        if number == 0:
            self._start(self.params, self.tensors)
        self._runner.run_stage(number, self.tensors)

    def _start(self, params: Sequence[Tensor], tensors: Tensors) -> None:
        self._has_started = True
        # Kernels write through addresses, which autograd cannot see.
        torch.autograd.graph.increment_version([*params, *tensors[PARAM]] if self.bucket.key.is_sharded else params)

    def sharded_sums(self, stage: int) -> ShardedSums:
        return ShardedSums(self.rows, self.params, self._runner.local_sums(stage))

    def finish(self, which: list[int] | slice = EVERY) -> None:
        """Store any new state, and count the step. `which` are places among the job's parameters."""
        if self.new_state:
            for position in self.bucket.positions[which].tolist():
                if position in self.new_state:
                    store(self.new_state[position], self.binding.params[position], self.binding.state)
        if not self.bucket.key.is_held:
            self.bucket.counts.add_one(which)
        if self.bucket.key.has_codes:
            for state in map(self.binding.state.__getitem__, self.bucket.params[which]):
                if state.floats:
                    state.follow_step()

    @property
    def has_new_state(self) -> bool:
        return any(self.new_state.values())

    def counts(self) -> tuple[Sequence[Tensor], np.ndarray]:
        """The tensors that count its parameters' steps, and their values before this one."""
        return self.tensors[COUNT], self.bucket.counts.values

    def local_weights(self) -> Sequence[Tensor]:
        return self.tensors[PARAM][: len(self.rows)]

    def release(self) -> None:
        if self._has_started and self.bucket.key.is_offloaded:
            self.binding.in_flight.hold([self.tensors[name] for name in self.bucket.key.state_keys], self.device)
        self.tensors, self.new_state, self._addresses, self._measured = {}, {}, {}, {}
        self._given_grads, self._has_started = [], False
