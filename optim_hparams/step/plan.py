"""A step's plan: its jobs, the ledger, and every kernel's table and scratch. Each step only fills it in."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import repeat
from operator import is_not, methodcaller
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends.choice import TORCH
from ..backends.ledger import ledger_on
from ..compiler import columns
from ..params.sharding import Shards, Span, complete_sums, is_distributed
from .binding import Binding
from .jobs import FusedJob, Inputs, Job
from .matrices import MatrixJob
from .policy import Policy, squares_of
from .resting import RestingJob, find_resting
from .unfused import Unfused, UnfusedJob

Member = Binding | Unfused  # an optimizer, or one of those that a combined one is made of


class Gradients:
    """One step's gradient, or None, for each row of the ledger.

    Args:
        members: The optimizers.
        only: Inside backward, the gradients to step, by each parameter's place among all members' and in that order.
    """

    def __init__(self, members: Sequence[Member], only: dict[int, Any] | None) -> None:
        self.members, self._places = members, None if only is None else tuple(only)
        grads = [param.grad for member in members for param in member.params] if only is None else list(only.values())
        self._is_there = bytes(map(is_not, grads, repeat(None)))
        self.inputs = Inputs(grads, self._resting() if 0 in self._is_there else {})

    def plan_key(self, policy: Policy) -> Hashable:
        members = [member.key for member in self.members]
        return policy.key, self._places, self._is_there, *members, *self.inputs.resting

    def by_member(self, has_grad: bool | None = None) -> Iterator[tuple[Member, np.ndarray, np.ndarray]]:
        """Each member, with the positions and rows of its parameters: all, or those with or without a gradient."""
        is_there, first = np.frombuffer(self._is_there, bool), 0
        places = np.arange(len(is_there)) if self._places is None else np.array(self._places, np.int64)
        for member in self.members:
            is_its = (first <= places) & (places < first + len(member.params))
            rows = np.flatnonzero(is_its if has_grad is None else is_its & (is_there == has_grad))
            yield member, places[rows] - first, rows
            first += len(member.params)

    def _resting(self) -> dict[Any, Any]:
        found: dict[Any, Any] = {}
        if any(isinstance(member, Binding) and member.keeps_averages for member in self.members):
            for member, positions, rows in self.by_member(has_grad=False):
                if isinstance(member, Binding):
                    found |= find_resting(member, zip(positions.tolist(), rows.tolist()))
        return found

    def bind(self) -> Inputs:
        """Bring every binding up to date."""
        bound = {
            member: member.update({position: self.inputs.grads[row] for position, row in zip(positions.tolist(), rows)})
            for member, positions, rows in self.by_member(has_grad=True)
            if isinstance(member, Binding)
        }
        return self.inputs._replace(bound=bound)


class _Stage(NamedTuple):
    """One stage of all the jobs that run in time with each other, so that their sums cross the ranks in one message."""

    jobs: list[FusedJob]
    sharded: list[FusedJob]
    pooling: list[list[FusedJob]]  # for each optimizer


class LaunchPlan:
    """All that a step launches, made once and reused. Between steps it holds no gradient or state.

    Each GPU that Triton steps has its own copy of the ledger, and all other jobs share the host's. The step decides in
    one of them, `ledger`. That is the host's if any job uses it, and then the step waits for the GPUs' sums.

    Attributes:
        params: One for each row of the ledger, but for a last row that stands for the other ranks.
    """

    def __init__(self, gradients: Gradients, policy: Policy) -> None:
        self.params = [member.params[n] for member, positions, _ in gradients.by_member() for n in positions.tolist()]
        self.measures, self.may_skip, self.assumes_replicas = policy.measures, policy.may_skip, policy.assumes_replicas
        self.jobs: list[Job] = []
        self._is_bound, self._is_prepared = True, False
        for member, positions, rows in gradients.by_member(has_grad=True):
            if isinstance(member, Unfused):
                self.jobs.append(UnfusedJob(member, positions, rows))
                continue
            self._is_bound &= member.are_bound(positions)
            for bucket in member.buckets(positions):
                kind = MatrixJob if bucket.key.program.calls else FusedJob
                self.jobs.append(kind(member, bucket, rows[positions.searchsorted(bucket.positions)]))
        self.fused = [job for job in self.jobs if isinstance(job, FusedJob)]
        self.jobs += map(RestingJob, gradients.inputs.resting)  # type: ignore[arg-type]

    def take(self, inputs: Inputs) -> bool:
        """Give each job its tensors and coefficients. The result is whether the plan still holds for all of them."""
        return self._is_bound and all(map(methodcaller("take", inputs), self.jobs))

    def release(self) -> None:
        for job in self.jobs:
            job.release()

    def _prepare(self, policy: Policy) -> None:
        for job in self.jobs:
            job.choose_backend(policy)
        self.backends = [(job.backend_name, len(job.rows)) for job in self.jobs]
        width = max((job.width for job in self.jobs), default=columns.FIRST_FREE)
        self._numbers = np.zeros((len(self.params) + 1, width))
        self._numbers[:, columns.SIGN] = 1
        self._first_numbers = self._numbers[:, : columns.SEED]
        self._sign, self._scale = self._numbers[:, columns.SIGN], self._numbers[:, columns.GRADIENT_SCALE]

        places = {job: job.backend.ledger_device(job.device) for job in self.jobs if job.uses_ledger}
        ledgers = {place: ledger_on(place, self._numbers) for place in places.values() or [None]}
        decider = None if None in ledgers else next(iter(ledgers))
        self.ledger = ledgers.pop(decider)
        self._other_ledgers = list(ledgers.values())
        for job in self.jobs:
            job.prepare(ledgers.get(places.get(job), self.ledger), policy)
        deciding_backends = (
            job.backend for job, place in places.items() if place == decider and job.backend is not TORCH
        )
        backend, every_row = next(deciding_backends, TORCH), np.arange(len(self._numbers))
        self._decisions = [backend.prepare_ledger_pass(code, every_row, self.ledger) for code in policy.decisions]

        self._shards = Shards(self.params) if is_distributed() and self.measures else None
        self._span = (
            None if policy.across in (None, "rank") else Span(policy.across, self.params, policy.split, policy.excluded)
        )
        self._is_clipped = (
            np.array([id(param) not in policy.excluded for param in self.params] + [True]) if policy.excluded else True
        )
        self._limits: tuple[float, float] | None = None
        self._prepare_order()
        self._is_prepared = True

    def _prepare_order(self) -> None:
        # Jobs that run others' code go first, since only they may still fail: unfused optimizers, then matrix calls.
        alone = (job for job in self.jobs if not job.stages)
        self._alone = sorted(alone, key=lambda job: (not isinstance(job, UnfusedJob), not isinstance(job, MatrixJob)))
        self._staged, self._stages = [job for job in self.fused if job.stages], []
        for number in range(max((len(job.stages) for job in self._staged), default=0)):
            jobs, pooling = [job for job in self._staged if number < len(job.stages)], defaultdict(list)
            for job in jobs:
                if job.stages[number].pools:
                    pooling[job.binding].append(job)
            sharded = [job for job in jobs if job.bucket.key.is_sharded and job.stages[number].partials]
            self._stages.append(_Stage(jobs, sharded, list(pooling.values())))

        firsts: dict[Binding, FusedJob] = {}
        for job in (job for job in self.fused if job.computes):
            if job.program.pooling_stages != firsts.setdefault(job.binding, job).program.pooling_stages:
                name = job.binding.method.rule.name
                raise RuntimeError(f'rule {name!r} must take the same sums per="optimizer" for every parameter')
        self.keeping = [job for binding, job in firsts.items() if binding.method.rule.kept]  # one for each such rule
        self._borrowed_bytes: dict[torch.device, int] = {}
        for job in (job for job in self.jobs if isinstance(job, MatrixJob)):
            self._borrowed_bytes[job.device] = max(self._borrowed_bytes.get(job.device, 0), job.borrowed_bytes)

    def fill(self, policy: Policy, spike_limit: float) -> None:
        """Write this step's numbers and the gradients' addresses, and upload them."""
        if not self._is_prepared:
            self._prepare(policy)
        if self._limits != (limits := (policy.threshold, spike_limit)):
            self._limits, self._before_measuring = limits, self._first_columns(policy, spike_limit)
        self._first_numbers[...] = self._before_measuring
        # Kept between steps, this would add to the peak of forward and backward.
        borrowed = {
            place: torch.empty(size, dtype=torch.uint8, device=place) for place, size in self._borrowed_bytes.items()
        }
        for job in self.jobs:
            job.fill(policy, borrowed)
        self._scale[:] = self._sign
        for ledger in (self.ledger, *self._other_ledgers):
            ledger.upload()

    def _first_columns(self, policy: Policy, spike_limit: float) -> np.ndarray:
        asked = np.zeros((len(self._numbers), columns.SEED))
        asked[:, columns.PROCEED] = asked[:, columns.LOSS_SCALE] = 1
        asked[:, columns.THRESHOLD], asked[:, columns.SPIKE_LIMIT] = policy.threshold, spike_limit
        asked[:, columns.IS_CLIPPED] = asked[:, columns.IS_COUNTED] = self._is_clipped
        asked[:, columns.VALUE_LIMIT] = np.where(
            self._is_clipped & (policy.clip == "value"), policy.threshold, math.inf
        )
        if self._span is not None:  # the last row gets the sum over all ranks, this one included
            asked[:-1, columns.IS_COUNTED] = 0
        return asked

    def decide(self, policy: Policy) -> None:
        """Measure the gradients if need be, and leave the clip factors and the decision to skip in every ledger."""
        if self.measures:
            for job in self.jobs:
                job.measure()
            self._add_up(columns.MEASURED)
            if self._span is not None:
                self._span.add_up_squares(self.ledger.tensor[:, columns.MEASURED])
        for decision in self._decisions:
            for column, given in (columns.LOSS_SCALE, policy.loss_scale), (columns.FOUND_INF, policy.found_inf):
                if given is not None:
                    self.ledger.tensor[:, column] = given.reshape(())  # waits, if the ledger is the host's
            decision.run({})
            for ledger in self._other_ledgers:
                ledger.tensor[:, columns.DECIDED] = self.ledger.tensor[:, columns.DECIDED]

    def _add_up(self, sums: slice) -> None:
        """Add up two columns of squared norms across devices and shards."""
        for ledger in self._other_ledgers:
            total = self.ledger.tensor[:, sums]
            total += ledger.tensor[:, sums].to(total.device)  # waits, if the ledger is the host's
        if self._shards:
            self._shards.add_up(self.ledger.tensor[:, sums])

    def run(self) -> None:
        """Update the parameters, store any new state, and count the step."""
        for job in self._alone:
            job.run()
        self._run_stages()
        for job in self._staged:
            job.finish()

    def skip(self) -> None:
        """Make the update's collectives, as a rank does that has not waited for the decision. Nothing is written."""
        for job in self._alone:
            if isinstance(job, MatrixJob) and job.computes and job.bucket.key.is_sharded:
                job.run()
        if any(stage.sharded or (stage.pooling and self._span is not None) for stage in self._stages):
            self._run_stages()

    def _run_stages(self) -> None:
        for number, (jobs, sharded, pooling) in enumerate(self._stages):
            for job in jobs:
                job.run_stage(number)
            if sharded:
                complete_sums([job.sharded_sums(number) for job in sharded])
            for of_one_optimizer in pooling:
                self._pool(of_one_optimizer, number)

    def _pool(self, jobs: Sequence[FusedJob], stage: int) -> None:
        """Take a rule's sums over all of its optimizer's parameters. They stay on the ledger's device."""
        tables = [job.ledger.tensor if self._span is None else self._span.weighted(job.ledger.tensor) for job in jobs]
        totals = [table.index_select(0, job.rows_beside_ledger).sum(0) for table, job in zip(tables, jobs)]
        for pools in zip(*(job.stages[stage].pools for job in jobs)):
            # Between the host and a GPU, this waits.
            whole = functools.reduce(
                Tensor.add, (total[pool.terms].to(totals[0].device) for pool, total in zip(pools, totals))
            )
            whole = whole if self._span is None else self._span.all_reduce(whole)
            for job, pool in zip(jobs, pools):
                column = job.ledger.tensor[:, pool.into]
                column.index_copy_(0, job.rows_beside_ledger, whole.to(column.device).expand(len(job.rows)))

    def wait_for_norms(self, has_run: bool) -> tuple[list[Tensor], np.ndarray, float]:
        """The measured parameters, the norms of their gradients, weights and updates, and the global norm."""
        if not has_run:  # the update would have measured the weights
            weights = self.ledger.tensor[:, columns.WEIGHT_SQUARES]
            for job in self.jobs:
                weights[job.rows] = torch.from_numpy(squares_of(job.local_weights())[:, 0]).to(weights.device)
        self._add_up(columns.RECORDED)
        numbers, rows = self.ledger.start_readback().wait(), [row for job in self.jobs for row in job.rows.tolist()]
        norms = np.column_stack([numbers[rows, columns.NORM], np.sqrt(numbers[rows, columns.RECORDED])])
        return [self.params[row] for row in rows], norms, float(numbers[0, columns.GRAD_NORM])
