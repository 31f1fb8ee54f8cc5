"""Phase 2: measure the gradients' norms, and decide to clip or to skip.

The arithmetic runs in NumPy on the host, or in torch on the device if every job can leave the decision there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._errors import ConfigError
from ..backends.batch import Numbers, beside, library_of, on_host
from ..compiler.program import PARAM
from ..compiler.stages import OVERFLOW_SCALE
from ..params.sharding import FSDP1_HIDES_THE_WHOLE, Shards, any_fsdp1_shard
from .jobs import Decision, Job, Policy
from .spikes import NormWindow

_NORM_EPS = 1e-6  # as in torch's clip_grad_norm_


class Findings(NamedTuple):
    """What the host reads back of a step. `Decision.findings` has the same numbers, end to end."""

    proceed: bool
    scaler_skips: bool
    norms: np.ndarray  # of each parameter's gradient

    @classmethod
    def read(cls, numbers: np.ndarray) -> Findings:
        return cls(bool(numbers[0]), bool(numbers[1]), numbers[2:])


class Meter:
    def __init__(self) -> None:
        self._shards = Shards()
        self.window = NormWindow()

    @np.errstate(all="ignore")
    def decide(self, jobs: Sequence[Job], params: Sequence[Tensor], policy: Policy) -> Decision:
        measures = policy.measures
        if not measures and policy.loss_scale is None and policy.found_inf is None:
            return Decision(policy)
        host_reads_norms = policy.spike_sigma is not None or policy.records
        needs_whole_norms = policy.clip not in (None, "value") or policy.nonfinite != "propagate" or host_reads_norms
        if needs_whole_norms and any_fsdp1_shard(params):
            raise ConfigError(f"norms would be local, since {FSDP1_HIDES_THE_WHOLE}, or the model's clip_grad_norm_")

        host_must_wait = policy.nonfinite == "raise" or host_reads_norms
        on_device = not host_must_wait and all(job.can_skip_on_device for job in jobs)
        squares = self.whole_sums([(job.slots, job.squares()) for job in jobs if measures], params, on_device)
        xp = library_of(squares)
        is_clipped = np.ones(len(squares), bool)
        if policy.excluded:
            is_clipped[:-1] = [id(param) not in policy.excluded for param in params]
        counted = xp.where(beside(is_clipped, squares)[:, None], squares, 0.0) if policy.excluded else squares

        unscale = 1.0 if policy.loss_scale is None else 1 / beside(policy.loss_scale.double().reshape(()), squares)
        norms, grad_norm = _norms(squares) * unscale, _norms(counted.sum(0)) * unscale
        factors = None if policy.loss_scale is None else xp.ones_like(norms) * unscale
        if policy.clip in ("norm", "per_param"):
            limited = (policy.threshold / ((grad_norm if policy.clip == "norm" else norms) + _NORM_EPS)).clip(max=1.0)
            factors = xp.where(beside(is_clipped, squares), limited, 1.0) * unscale

        scaler_skips = xp.zeros_like(grad_norm) != 0
        if policy.found_inf is not None:
            scaler_skips = beside(policy.found_inf.reshape(()) != 0, squares)
        proceed = ~scaler_skips
        if policy.nonfinite != "propagate":
            proceed = proceed & xp.isfinite(squares[:, 1].sum())
        limit = self.window.limit(policy)
        if policy.spike_sigma is not None and proceed:
            self.window.add(float(grad_norm), policy)
            proceed = ~(grad_norm > limit)

        decision = Decision(policy, True, factors, is_clipped, grad_norm if measures else None, None, norms, limit)
        if policy.nonfinite != "propagate" or policy.found_inf is not None or policy.spike_sigma is not None:
            findings = xp.hstack([proceed, scaler_skips, norms[:-1]])
            decision = decision._replace(proceed=proceed if xp is torch else bool(proceed), findings=findings)
        if policy.clip == "adaptive" and decision.proceed is not False:
            for job in jobs:
                job.clip_adaptively(decision)
        return decision

    @np.errstate(all="ignore")
    def recorded_norms(self, jobs: Sequence[Job], params: Sequence[Tensor], decision: Decision) -> np.ndarray:
        """For each slot, the norms of the gradient, the weights and the update. `jobs` have run, unless skipped."""
        if decision.proceed is False:
            sums = [(job.slots, on_host(job.squares(PARAM)) * [1, 0]) for job in jobs]
        else:
            sums = [(job.slots, job.recorded) for job in jobs if job.recorded is not None]
        return np.column_stack([on_host(decision.norms), np.sqrt(self.whole_sums(sums, params, on_device=False))])

    def whole_sums(
        self, local_sums: Sequence[tuple[np.ndarray, Numbers]], params: Sequence[Tensor], on_device: bool
    ) -> Numbers:
        """Two sums for each parameter, over all its shards, from each job's slots and sums.

        Every parameter has a slot, with or without a gradient, so that all ranks agree on the slots. One more slot at
        the end is NaN if any rank has a sum that is not finite.
        """
        sums: Numbers = np.zeros((len(params) + 1, 2))
        if on_device and local_sums and isinstance(first := local_sums[0][1], Tensor):
            sums = first.new_zeros(sums.shape)
        for slots, own in local_sums:
            sums[beside(slots, sums)] = beside(own, sums) if on_device else on_host(own)
        return self._shards.add_up(sums, params)


def _norms(squares: Numbers) -> Numbers:
    xp, plain, scaled = library_of(squares), squares[..., 0], squares[..., 1]
    return xp.where(xp.isinf(plain), xp.sqrt(scaled) / OVERFLOW_SCALE, xp.sqrt(plain))
