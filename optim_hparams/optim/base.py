"""What fused and combined optimizers share: their public face towards the step and the checkpoint."""

from __future__ import annotations

import functools
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._callers import is_built_inside_zero
from .._errors import ConfigError, under
from .._numbers import number, whole_number
from .._torch import disable_dynamo, holds_hooks, hooks_of, is_step_watched
from ..checkpoint.loading import load_into
from ..checkpoint.restorer import LoadRequest, Restorer, read_resume_policy
from ..compiler.averaging import AVERAGE, OF_BUFFER
from ..migrate import pickles
from ..params.coded_state import for_users
from ..params.flattening import BY_REPLACING, FlatShardDetector
from ..params.record import Record
from ..params.wrappers import Wrappers
from ..step.binding import Binding
from ..step.pending import SkipState, skipped_steps
from ..step.plan import Member
from ..step.policy import Policy
from ..step.stepper import Stepper
from .averaging import Buffers, check_averages, swapped_in
from .clip import Clip, ClipLike, Clipping, as_clip
from .in_backward import stepping_in_backward
from .options import read_option

_NO_CLIP, _NO_PARAMS = Clip(threshold=0), frozenset[int]()
_NORMS_WOULD_BE_LOCAL = (
    "each rank would take its own norms, since {}. Leave clipping and skipping to that tool, or use FSDP2 (fully_shard)"
)


def _for_partial_view(members: Sequence[Member], policy: Policy, flattening: str | None) -> Policy:
    """Refuse what needs more than this rank sees: flat shards, or else ZeroRedundancyOptimizer's few tensors."""
    for binding in (member for member in members if isinstance(member, Binding)):
        for program in binding.sample_programs():
            name = program.variant.rule.name
            if flattening and program.needs_whole_tensors:
                raise ConfigError(f"{name} needs whole tensors here, but {flattening}. Use FSDP2 (fully_shard)")
            if program.pools:
                raise ConfigError(f"{name} sums over all parameters, but ZeroRedundancyOptimizer gives each rank a few")
    if flattening and policy.needs_whole_gradients:
        raise ConfigError(_NORMS_WOULD_BE_LOCAL.format(flattening))
    return policy._replace(reports_norm=False)


def copyable_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """The attributes without hooks and a scheduler's patches, as in torch, and without what holds addresses."""
    left_out = (
        "step",
        "add_param_group",
        "_stepper",
        "_binding",
        "_clipping",
        "recording",
        "_in_flight",
        "_flat_shards",
        "_wrappers",
    )
    return {key: value for key, value in vars(optimizer).items() if key not in left_out and not holds_hooks(key)}


class ClippingOptimizer(Optimizer):
    """The base of every optimizer in `optim_hparams.optim`, and of what a recipe builds around other libraries'.

    Attributes:
        clip_factor: Multiplies the clip threshold. A recipe's scheduler sets it.
    """

    _max_skips: int | None = None
    _trainers_clip: Clip | None = None  # what a trainer last gave it, so that the next one can tell
    _reports_norm = False  # whether to measure `grad_norm` even where nothing else needs it
    _resume_policy: str | None = None  # what `load_state_dict` takes for `hparams` if it is not told
    _hparams_keyword: str | None = "hparams"  # the argument by which the user can choose that, if there is one
    _shows_averages = False
    _buffers = Buffers()
    _wrappers: Wrappers | None = None  # known only with the model
    _averaging: list[bool] | None = None  # for each group, whether it kept an average at the last step
    _rule_optimizers: Mapping[str, str] = {}  # see `LoadRequest`

    def _start(self, clip: ClipLike, nonfinite: str, max_skips: int | None) -> None:
        """Set up clipping and stepping. A subclass calls this once its groups exist."""
        self._stepper, self._clipping, self._flat_shards = Stepper(), Clipping(), FlatShardDetector()
        self._flat_shards.note(self.param_groups)
        self._in_zero_shard = is_built_inside_zero()
        self._nonfinite = read_option("nonfinite", nonfinite)
        self.clip_factor = 1.0
        self.clip = clip
        if max_skips is not None:
            self._max_skips = whole_number("max_skips", max_skips, least=1)
            if self.nonfinite != "skip" and (self.clip is None or self.clip.spike_sigma is None):
                warnings.warn(
                    "max_skips has no effect: nothing skips a step. Clip, or set nonfinite='skip'", stacklevel=3
                )

    def _step_members(self) -> list[Member]:
        """This optimizer, or each of its members, as the step sees it now."""
        raise NotImplementedError

    def _restorers(self) -> list[Restorer]:
        raise NotImplementedError

    def _checkpoint(self) -> dict[str, Any]:
        raise NotImplementedError

    def _fused_members(self) -> Sequence[Any]:
        raise NotImplementedError

    @property
    def clip(self) -> Clip | None:
        """The clipping. Assign a `Clip`, a number (a global norm) or None."""
        return self._clipping.clip

    @clip.setter
    def clip(self, clip: ClipLike) -> None:
        clip = as_clip(clip, self.clip)
        self._check_sees_whole_model(clip)
        self._clipping.assign(clip, self.param_groups)

    @property
    def nonfinite(self) -> str:
        """What a step does about NaN or inf in a gradient: `skip`, `raise` or `propagate`."""
        return self._nonfinite_with(self.clip)

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's global gradient norm before clipping, or None if that step had no need of it."""
        norm = self._stepper.grad_norm
        if norm is None:
            return None
        is_double = any(param.dtype == torch.float64 for group in self.param_groups for param in group["params"][:1])
        return norm.to(torch.float64 if is_double else torch.float32, copy=True)

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped."""
        with self._stepper.between_steps(self.param_groups):
            return skipped_steps(self.param_groups)

    @property
    def backends(self) -> dict[str, int]:
        """Each back end that the last step used, with its number of tensors."""
        totals: Counter[str] = Counter()
        for name, tensors in self._stepper.backends:
            totals[name] += tensors
        return dict(+totals)  # without the back ends that took no tensor

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch's wrapper for hooks and the profiler takes a sixth of a small step, so it runs only for them."""
        watched = Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return (watched if is_step_watched(self) else func)(self, *args, **kwargs)

        return step

    @disable_dynamo  # compiled code calls the step as it is: it is fused already
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. `closure`, if given, is called first to compute the loss and gradients."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        stepper, groups = self._stepper, self.param_groups
        with stepper.lock:
            stepper.refuse_if_busy("step()")
            stepper.finish_previous_step(groups)
            members, policy = self._step_members(), self._policy()
            if (flattening := self._flat_shards.flattening(groups)) or self._in_zero_shard:
                policy = _for_partial_view(members, policy, flattening)
            if stepper.record is not None:
                stepper.record.begin_step(groups)
            stepper.step(members, groups, policy)
            self._note_skip_state()
            self._update_averages(members)
        return loss

    def average_buffers(self, model: torch.nn.Module) -> None:
        """Have `ema_decay` cover the model's floating-point buffers too, such as BatchNorm's statistics.

        A recipe does this itself. Otherwise call it before the first step, and before loading a checkpoint.
        """
        self._buffers = Buffers(model)

    def _attach_model(self, model: torch.nn.Module) -> None:
        """What only the model can tell."""
        if not self._buffers.floats():
            self.average_buffers(model)
        self._flat_shards.note_model(model)
        self._wrappers = Wrappers(model)
        for member in self._fused_members():
            member._wrappers = self._wrappers

    def _require_averages(self) -> None:
        if not any(member._averages() for member in self._fused_members()):
            raise ConfigError("no average of the weights is kept: give the optimizer an ema_decay", ["averaged"])

    def _state_with_buffers(self) -> dict[str, Any]:
        """The state that holds the buffers' averages: that of the first fused parameter."""
        groups = (group for member in self._fused_members() for group in member.param_groups)
        return next((self.state[param] for group in groups for param in group["params"]), {})

    def _update_averages(self, members: Sequence[Member]) -> None:
        """After a step, drop the averages that have been paused, and advance those of the buffers."""
        groups = [settings for member in members if isinstance(member, Binding) for settings in member.settings]
        averaging = [group.get("ema_decay") is not None for group in groups]
        if averaging != self._averaging:
            self._averaging = averaging
            paused = (group for group, keeps_one in zip(groups, averaging) if not keeps_one)
            for state in (self.state.get(param, {}) for group in paused for param in group["params"]):
                state.pop(AVERAGE, None)
                for key in [key for key in state if str(key).startswith(OF_BUFFER) and not any(averaging)]:
                    del state[key]
        if any(averaging) and self._buffers.floats():
            self._buffers.advance(self._state_with_buffers(), groups, self._stepper.proceeded)

    @contextmanager
    def recording(self) -> Iterator[Record]:
        """Measure the gradients, weights and updates of the step inside the block. Other steps pay nothing."""
        outer = self._stepper.record
        self._stepper.record = outer if outer is not None else Record()
        try:
            yield self._stepper.record
        finally:
            self._stepper.record = outer

    @contextmanager
    def averaged(self, model: torch.nn.Module | None = None) -> Iterator[None]:
        """Put the averages in place of the weights, and restore the weights afterwards.

        The averages are those that `ema_decay` keeps, or else a schedule-free optimizer's.

        Inside, evaluate or save the model. The optimizer refuses to step, save or load there. Under FSDP2, pass the
        `model`, so that its gathered copies of the weights are dropped on the way in and out.
        """
        why = "inside `averaged()`, where the model holds the averages and not the weights that are being trained"
        if self._flat_shards.flattening(self.param_groups) == BY_REPLACING:
            raise RuntimeError(f"the averages cannot reach the model, since {BY_REPLACING}")
        members = self._fused_members()
        averages = [average for member in members for average in member._averages()]
        check_averages(averages, self.param_groups, self.state, self._buffers, model)
        of_buffers = self._buffers.averages_in(self._state_with_buffers()) if self.state else []
        with self._stepper.busy("averaged()", why, self.param_groups), swapped_in(averages, of_buffers, model):
            try:
                for member in members:
                    member._shows_averages = True
                yield
            finally:
                for member in members:
                    member._shows_averages = False

    @contextmanager
    def stepping_in_backward(self) -> Iterator[None]:
        """Update the parameters a few at a time, as backward completes their gradients, and free those.

        The block takes the place of `step()` and `zero_grad()`, and holds one call of `backward()`.
        """
        why = "inside `stepping_in_backward()`, which takes the place of step() and ends when all have stepped"
        with (
            self._stepper.busy("stepping_in_backward()", why, self.param_groups),
            stepping_in_backward(self, self._stepper, self._step_members, self._policy) as members,
        ):
            yield
        self._update_averages(members)

    def _skip_state(self) -> dict[str, Any]:
        """What a checkpoint must hold for this optimizer's skipping to go on as it would have."""
        clip, skips = self._clipping.clip, self._stepper.skips
        window = {"norm_window": list(skips.norm_window)} if clip is not None and clip.spike_sigma is not None else {}
        return window if self._max_skips is None else {**window, "skips_in_a_row": skips.skips_in_a_row}

    def _note_skip_state(self) -> None:
        """Copy that into the first group, since some loaders read only the keys that the groups have."""
        if (skip_state := self._skip_state()) and self.param_groups:
            self.param_groups[0].update(skip_state)

    def _policy(self) -> Policy:
        self._clipping.follow(self.param_groups)
        clip = self._clipping.clip or _NO_CLIP
        threshold = clip.threshold * number("clip_factor", self.clip_factor) if clip.threshold else math.inf
        if threshold == 0:
            raise ConfigError("the schedule has taken the threshold to 0, which would erase every gradient", ["clip"])
        found_inf = getattr(self, "found_inf", None)
        return Policy(
            nonfinite=self._nonfinite_with(clip),
            max_skips=self._max_skips,
            records=self._stepper.record is not None,
            reports_norm=self._reports_norm,
            clip=clip.type if clip.threshold else None,
            excluded=self._clipping.excluded if clip.is_on else _NO_PARAMS,
            spike_sigma=clip.spike_sigma,
            spike_window=clip.spike_window,
            across=clip.across and (clip.process_group or "rank"),
            split=self._clipping.split if clip.across or self._wrappers is None else self._wrappers.beside_ddp,
            threshold=threshold,
            # A GradScaler sets these two around the step of an optimizer that was made with fused=True.
            loss_scale=getattr(self, "grad_scale", None),
            found_inf=found_inf if isinstance(found_inf, Tensor) else None,  # it is 0 if there is no gradient
        )

    def _nonfinite_with(self, clip: Clip | None) -> str:
        if self._nonfinite != "auto":
            return self._nonfinite
        return "skip" if clip is not None and clip.is_on else "propagate"

    def _check_sees_whole_model(self, clip: Clip | None) -> None:
        kind = clip.type if clip is not None and clip.threshold else None
        skips_spikes = clip is not None and clip.spike_sigma is not None
        decides_for_all = self._nonfinite_with(clip) != "propagate" or skips_spikes
        with under("clip" if kind else "nonfinite"):
            if self._in_zero_shard and (kind == "norm" or decides_for_all):
                raise ConfigError(
                    "inside ZeroRedundancyOptimizer each rank sees only its own parameters, so it can neither find "
                    "the global norm nor skip together with the others. Call torch.nn.utils.clip_grad_norm_ before "
                    "the step, or use per_param, value or adaptive clipping with nonfinite='propagate'"
                )
            needs_norms = kind not in (None, "value") or decides_for_all
            if needs_norms and (how := self._flat_shards.flattening(self.param_groups)):
                raise ConfigError(_NORMS_WOULD_BE_LOCAL.format(how))

    @disable_dynamo
    def state_dict(self) -> dict[str, Any]:
        """torch's `state` and `param_groups`."""
        with self._stepper.between_steps(self.param_groups, "state_dict()"):
            for pre_hook in hooks_of(self, "state_dict_pre"):
                pre_hook(self)
            self._note_skip_state()
            checkpoint = self._checkpoint()
        for post_hook in hooks_of(self, "state_dict_post"):
            checkpoint = post_hook(self, checkpoint) or checkpoint
        return checkpoint

    @disable_dynamo
    def load_state_dict(
        self,
        state_dict: dict[str, Any],
        hparams: str | None = None,
        *,
        strict: bool = True,
        rename: Callable[[str], str] | None = None,
    ) -> None:
        """Load a checkpoint, matching state by name where both sides have names. A refused one changes nothing.

        Args:
            state_dict: From this class or the one that it stands in for.
            hparams: `"checkpoint"` takes the saved lr, decay and the rest; `"config"` keeps this optimizer's.
                The default is the first, with a warning where the base lr or the decay differs.
            strict: If false, state that does not fit starts afresh, with a warning: that of a parameter which has
                another shape now, or another optimizer.
            rename: From a saved parameter's name to today's.
        """
        state_dict = dict(state_dict)
        for pre_hook in hooks_of(self, "load_state_dict_pre"):
            state_dict = pre_hook(self, state_dict) or state_dict
        with self._stepper.between_steps(self.param_groups, "load_state_dict()"), torch.no_grad():
            clip = self.clip.threshold if self.clip is not None and self.clip.type == "norm" else None
            hparams, buffers = read_resume_policy("hparams", hparams or self._resume_policy), self._buffers.floats()
            request = LoadRequest(hparams, strict, rename, clip, self._hparams_keyword, buffers, self._rule_optimizers)
            load_into(self._restorers(), self.param_groups, self.state, state_dict, request, self._load_extra_state)
            self._note_skip_state()
        for post_hook in hooks_of(self, "load_state_dict_post"):
            post_hook(self)

    def _load_extra_state(self, first_group: Mapping[str, Any], buffer_averages: dict[str, Tensor]) -> None:
        self._stepper.skips = SkipState.read(first_group)
        self._averaging = None
        if buffer_averages:
            self._state_with_buffers().update(buffer_averages)

    def __getstate__(self) -> dict[str, Any]:
        with self._stepper.between_steps(self.param_groups, "copying or pickling the optimizer"):
            self._clipping.follow(self.param_groups)
            for member in self._fused_members():
                member._in_flight.wait()
            return {**copyable_attributes(self), "_clip": self.clip, "_saved_skip_state": self._skip_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = pickles.of_optimizer(state) if "_clip" in state else state
        attributes = {key: value for key, value in state.items() if key not in ("_clip", "_saved_skip_state")}
        # Skip the version of torch.optim.AdamW and its like, which would rewrite the groups and the counts.
        Optimizer.__setstate__(self, attributes)
        if "_clip" in state:
            self._stepper, self._clipping, self._flat_shards = Stepper(), Clipping(), FlatShardDetector()
            self._clipping.assign(state["_clip"], self.param_groups)
            self._stepper.skips = SkipState.read(state.get("_saved_skip_state", {}))
            states = state.get("state", {})
            states.update({param: for_users(entries, param) for param, entries in states.items()})
