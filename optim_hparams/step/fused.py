"""The job of a fused optimizer: one bucket's active parameters, with their program and back end."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends.batch import AddressesOf, Backend, Batch, Launch, Tensors, as_index
from ..backends.ledger import Ledger, to_device
from ..backends.runner import Runner
from ..compiler.columns import SEED, SIGN
from ..compiler.program import GRAD, PARAM, Call, Program
from ..compiler.stages import gradient_norm_pass
from ..params.operands import conformed, has_values
from ..params.pinned import InFlight
from ..params.sharding import ShardedSums
from ..params.state import store
from .adaptive import clip_adaptively
from .binding import Bucket, NewState
from .jobs import Counted, Job, Policy, Run
from .keeping import Keeper
from .numbers import Cohorts, seeds_for
from .pooling import PooledSums
from .roster import PARAM_COLUMN, Roster

EVERY = slice(None)


class Gathered(NamedTuple):
    """A roster with this step's local tensors, which have been checked."""

    bucket: Bucket
    roster: Roster
    tensors: Tensors
    addresses: AddressesOf
    cohorts: Cohorts
    new_state: NewState

    @property
    def fits_its_program(self) -> bool:
        """It does not once a switch has flipped."""
        return self.cohorts.signatures.count(self.bucket.program.variant.signature) == len(self.cohorts.signatures)


@dataclass
class Launches:
    rows: np.ndarray | slice  # of the ledger
    positions: np.ndarray  # for the random bits
    norm: Launch | None = None
    update: Any = None  # what `FusedJob._prepare_update` gives, unless there is nothing to compute
    pooled_rows: Any = None  # `rows` beside the ledger, for sums over the optimizer


class FusedJob(Job):
    def __init__(
        self,
        gathered: Gathered,
        program: Program,
        backend: Backend,
        slots: np.ndarray,
        settings: Sequence[dict[str, Any]],
        state: dict[Tensor, dict[str, Any]],
        given_grads: Mapping[int, Any] | None,
        in_flight: InFlight,
    ) -> None:
        self._in_flight = in_flight
        self._bucket, self._roster, self._tensors, self._addresses, self._cohorts, self._new_state = gathered
        self._program, self._settings, self._state, self._given_grads = program, settings, state, given_grads
        self._computes = not self._bucket.is_held and has_values(self._tensors[PARAM][0])
        self.backend, self.backend_name, self.device = backend, backend.name, self._bucket.device
        self.params, self.width, self.creates_state = self._roster.param_list, program.width, bool(self._new_state)
        self.slots = slots[:0] if self._bucket.is_held else slots  # held ones count in no norm
        self.key = self._roster.serial, program, backend, slots[0]

    @property
    def pooling(self) -> tuple[int, ...] | None:
        """The stage of each of its sums over the optimizer. None if it computes nothing."""
        stages = enumerate(self._program.stages if self._program.pools else ())
        return tuple(number for number, stage in stages for _ in stage.pools) if self._computes else None

    def keep_numbers_in(self, groups: Sequence[Any]) -> None:
        step = int(self._cohorts.counts.max()) + 1
        self.keeper = Keeper(groups, self._settings, self._program, int(self.slots[0]), step)

    def prepare(self, ledger: Ledger, policy: Policy) -> Launches:
        positions = self._roster.positions
        if policy.split:  # ranks may have different numbers of those, which must not renumber the replicated ones
            is_split = np.array([id(param) in policy.split for group in self._settings for param in group["params"]])
            positions = np.where(is_split[positions], positions, positions - is_split.cumsum()[positions])
        launches = Launches(as_index(self.slots), positions)
        if self._computes:
            bucket, roster = self._bucket, self._roster
            addresses = dict(zip((PARAM, *bucket.state_keys), roster.addresses.T[PARAM_COLUMN:]))
            batch = Batch(bucket.device, roster.shapes, self.slots, addresses, bucket.obstacle is not None)
            if policy.measures:
                launches.norm = self.backend.prepare(
                    gradient_norm_pass(self._program.variant.grad_dtype), batch, ledger
                )
            launches.update = self._prepare_update(batch, ledger)
            if self._program.pools:
                place = self.backend.ledger_device(self.device) or torch.device("cpu")
                launches.pooled_rows = to_device(self.slots, place)
        return launches

    def _prepare_update(self, batch: Batch, ledger: Ledger) -> Any:
        return Runner(self._program, self.backend, batch, self._roster.whole_shapes.tolist(), ledger)

    def fill(self, prepared: Launches, ledger: Ledger, policy: Policy, borrowed: Mapping[torch.device, Tensor]) -> None:
        self._launches, self._ledger, self._policy, self._measured = prepared, ledger, policy, self._tensors
        if not self._computes:
            return
        numbers = self._program.numbers(self._cohorts.coefficients)
        per_tensor = numbers if len(numbers) == 1 else numbers[self._cohorts.of_tensor]
        ledger.numbers[prepared.rows, SIGN : SIGN + numbers.shape[1]] = per_tensor
        if self._program.is_stochastic:
            seeds = np.array([group["rounding_seed"] for group in self._settings], np.uint64)[self._roster.groups]
            ledger.numbers[prepared.rows, SEED] = seeds_for(seeds, prepared.positions, self._cohorts.counts)
        if prepared.norm is not None:
            prepared.norm.locate(self._addresses)
        if policy.clip == "adaptive":  # the one kind that is not fused, so the update reads clipped copies
            self._tensors = {**self._tensors, GRAD: self._clipped_adaptively(policy)}
            self._addresses = AddressesOf(self._tensors)
        self._locate_update(borrowed)

    def _locate_update(self, borrowed: Mapping[torch.device, Tensor]) -> None:
        self._launches.update.locate(self._addresses)

    def _clipped_adaptively(self, policy: Policy) -> list[Tensor]:
        grads = list(self._tensors[GRAD])
        for index, (position, param) in enumerate(zip(self._roster.position_list, self.params)):
            if id(param) not in policy.excluded:
                whole = param.grad if self._given_grads is None else self._given_grads[position]
                grads[index] = conformed(clip_adaptively(param, whole, policy), param)
        return grads

    def measure(self) -> None:
        if self._launches.norm is not None:
            self._launches.norm.run(self._measured)

    def runs(self) -> Sequence[Run]:
        return [self._run(self._launches.update, EVERY, self.params, self._tensors)]

    def _run(
        self,
        runner: Runner | None,
        which: list[int] | slice,
        params: Sequence[Tensor],
        tensors: Tensors,
        call: Callable[[Call], None] = lambda call: None,
    ) -> Run:
        """`which` says where the `params` stand among the job's."""
        if runner is not None:
            # Kernels write through addresses, which autograd cannot see.
            torch.autograd.graph.increment_version(params)
            if self._bucket.is_sharded:
                torch.autograd.graph.increment_version(tensors[PARAM])
            try:
                for number in runner.run(tensors, call):
                    stage = self._program.stages[number]
                    is_shared = self._bucket.is_sharded and stage.partials
                    yield ShardedSums(self.slots[which], params, runner.local_sums(number)) if is_shared else None
                    if stage.pools:
                        yield PooledSums(
                            id(self._settings), self._ledger.tensor, self._launches.pooled_rows, stage.pools
                        )
            finally:
                if self._bucket.is_offloaded:
                    self._in_flight.hold([tensors[key] for key in self._bucket.state_keys], self.device)
            if self.keeper is not None:
                self.keeper.start_reading(self._ledger)
        if self._new_state:
            for position, param in zip(self._roster.positions[which].tolist(), params):
                if position in self._new_state:
                    store(self._new_state[position], self._state[param])
        if not self._bucket.is_held:
            self._roster.step_counts.add_one(which)

    def local_weights(self) -> Sequence[Tensor]:
        return self._tensors[PARAM][: len(self.slots)]

    def counts(self) -> Counted | None:
        return None if self._bucket.is_held else Counted(self._roster.counts, self._cohorts.counts)
