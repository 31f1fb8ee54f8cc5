"""The one step loop: closure, checks, gradient norm, update."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._errors import ConfigError, under
from ..backends.batch import CLIPPED_TOTAL
from . import global_norm
from .checkpoint import Restorer, load_checkpoint
from .clip import Clip, as_clip, excluded_ids
from .job import Policy, Work
from .options import read_option
from .settings import number
from .sharding import built_inside_zero, has_fsdp1_shards
from .skipping import Ledger, NonFiniteGradientError, Verdict, skipped_steps


def copyable_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """As in torch, hooks and a scheduler's patch of `step` stay behind. So does anything that holds addresses."""
    left_out = ("step", "_ledger", "_layout", "_excluded")
    return {key: value for key, value in vars(optimizer).items() if key not in left_out and not key.endswith("_hooks")}


class ClippingOptimizer(Optimizer):
    """What fused and wrapped optimizers share.

    Attributes:
        clip_factor: Multiplies the clip threshold. A recipe's scheduler sets it.
    """

    def _start(self, clip: Clip | float | None, nonfinite: str) -> None:
        """Call once the groups exist."""
        self._ledger = Ledger()
        self._in_zero_shard = built_inside_zero()
        self._nonfinite = read_option("nonfinite", nonfinite)
        self.clip_factor = 1.0
        self.clip = clip

    def _prepare(self, work: Work, policy: Policy, threshold: float) -> None:
        """Check everything and add this step's jobs to `work`, changing no weight."""
        raise NotImplementedError

    def _restorers(self) -> list[Restorer]:
        raise NotImplementedError

    @property
    def clip(self) -> Clip | None:
        """The clipping. Assign a `Clip`, a number (a global norm) or None."""
        return self._clip

    @clip.setter
    def clip(self, clip: Clip | float | None) -> None:
        clip = as_clip(clip)
        self._check_sees_whole_model(clip)
        if clip is not None:
            excluded_ids(clip, self.param_groups)
        self._clip = clip
        self._excluded: tuple[int, frozenset[int]] | None = None

    @property
    def nonfinite(self) -> str:
        """What a step does about NaN or inf in a gradient: `skip`, `raise` or `propagate`."""
        return self._nonfinite_with(self._clip)

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's global gradient norm before clipping, or None if that step had no need of it."""
        squares = self._ledger.squares
        if squares is None:
            return None
        is_double = any(param.dtype == torch.float64 for group in self.param_groups for param in group["params"][:1])
        return squares[CLIPPED_TOTAL].sqrt().to(torch.float64 if is_double else torch.float32)

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped for a non-finite gradient."""
        self._ledger.settle(self.param_groups)
        return skipped_steps(self.param_groups)

    @property
    def backends(self) -> dict[str, int]:
        """Each back end that the last step used, with its number of tensors."""
        return dict(self._ledger.backends)

    @torch._disable_dynamo  # compiled code calls the step as it is: it is fused already
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. `closure`, if given, is called first to compute the loss and gradients."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "step() cannot be captured in a CUDA graph: it computes its coefficients on the host, so replays "
                "would repeat one step's. Capture forward and backward, and call step() after each replay"
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._ledger.settle(self.param_groups)
        with torch.no_grad():
            self._update()
        return loss

    def _update(self) -> None:
        ledger, groups, nonfinite = self._ledger, self.param_groups, self.nonfinite
        policy, threshold = self._policy()
        work = Work()
        measurement = verdict = None
        try:
            self._prepare(work, policy, threshold)
            if policy.clip or nonfinite != "propagate":
                measurement = global_norm.measure(work.jobs, groups, policy.excluded)
                verdict = Verdict(measurement, work.undo) if nonfinite != "propagate" else None
            ledger.squares = measurement.squares if measurement else None
            if verdict and nonfinite == "raise" and (problem := verdict.problem(groups)):
                raise NonFiniteGradientError(problem)
        except BaseException:
            for undo in reversed(work.undo):
                undo()
            raise

        used: Counter[str] = Counter()
        for index, job in enumerate(work.jobs):
            job.update(measurement.per_job[index] if measurement else None)
            used[job.backend] += len(job.params)
        ledger.backends = used
        if verdict and nonfinite == "skip":
            ledger.pending = verdict
            if verdict.readback.is_ready():
                ledger.settle(groups)

    def _policy(self) -> tuple[Policy, float]:
        """The policy and the clip threshold for this step."""
        clip, skip = self._clip, self.nonfinite == "skip"
        if clip is None or clip.threshold == 0:
            return Policy(None, frozenset(), skip), math.inf
        threshold = clip.threshold * number("clip_factor", self.clip_factor)
        if threshold == 0:
            raise ConfigError("the schedule has taken the threshold to 0, which would erase every gradient", ["clip"])
        if self._excluded is None or self._excluded[0] != len(self.param_groups):  # globs reach added groups too
            self._excluded = len(self.param_groups), excluded_ids(clip, self.param_groups)
        return Policy(clip.type, self._excluded[1], skip), threshold

    def _nonfinite_with(self, clip: Clip | None) -> str:
        if self._nonfinite != "auto":
            return self._nonfinite
        return "skip" if clip is not None and clip.threshold else "propagate"

    def _check_sees_whole_model(self, clip: Clip | None) -> None:
        kind = clip.type if clip is not None and clip.threshold else None
        decides_for_all = self._nonfinite_with(clip) != "propagate"
        with under("clip" if kind else "nonfinite"):
            if self._in_zero_shard and (kind == "norm" or decides_for_all):
                raise ConfigError(
                    "inside ZeroRedundancyOptimizer each rank sees only its own parameters, so it can neither find "
                    "the global norm nor skip together with the others. Call torch.nn.utils.clip_grad_norm_ before "
                    "the step, or use per_param, value or adaptive clipping with nonfinite='propagate'"
                )
            params = (param for group in self.param_groups for param in group["params"])
            if (kind not in (None, "value") or decides_for_all) and has_fsdp1_shards(params):
                raise ConfigError(
                    "FSDP1's flattened shards do not tell how they fit together, so norms would be local. "
                    "Use the model's clip_grad_norm_, or FSDP2 (fully_shard)"
                )

    def state_dict(self) -> dict[str, Any]:
        self._ledger.settle(self.param_groups)
        return super().state_dict()

    @torch._disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any], hparams: str | None = None) -> None:
        """Load a checkpoint, matching state by name where both sides have names. A refused one changes nothing.

        Args:
            state_dict: From this class or the one that it stands in for.
            hparams: `"checkpoint"` takes the saved lr, decay and the rest; `"config"` keeps this optimizer's.
                The default is the first, with a warning where the base lr or the decay differs.
        """
        self._ledger.settle(self.param_groups)
        state_dict = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = pre_hook(self, state_dict) or state_dict
        with torch.no_grad():
            load_checkpoint(self._restorers(), state_dict, hparams)
        self._after_load()
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _after_load(self) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        self._ledger.settle(self.param_groups)
        return copyable_attributes(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Optimizer.__setstate__(self, state)  # not the namesake's, which would rewrite groups and counts
        self._ledger, self._excluded = Ledger(), None
