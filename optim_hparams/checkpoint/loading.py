"""Loading a checkpoint: everything is checked and converted first, and only then handed over."""

from __future__ import annotations

import copy
import functools
import glob
import json
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from .._errors import brief
from .._signals import uninterrupted
from ..params.naming import describe_param, listing
from ..params.state import STORAGE_KEYS
from ..schedules.fields import UNSCHEDULED, base_of, set_base, unscheduled, value_of
from ..step.pending import skipped_steps
from .buffers import take_buffer_averages
from .format import CODE_ORDERS, Group, saved_groups_of
from .matching import Match, Saved, match_params
from .restorer import LoadRequest, Restorer, SavedGroup, Staged, StateMismatch

# What describes the optimizer that is loading, not the run that was saved.
_NEVER_RESTORED = (
    "params", "param_names", "format_version", "rule", "skipped_steps", "foreach", "fused", "capturable",
    "differentiable", "clip", "backend", "nonfinite", "max_skips", "name", "norm_window",
    "skips_in_a_row", "state_forms", CODE_ORDERS, *STORAGE_KEYS,
)  # fmt: skip

_MOST_REASONS = 10
_HPARAMS_ADVICE = (
    "Pass {0}='config' to keep the configured values, or {0}='checkpoint' to take the saved ones without this warning"
)
_STRICT_ADVICE = "Where `load_state_dict` is yours to call, strict=False starts such state afresh"


_confirm: ContextVar[Callable[[], None]] = ContextVar("confirm", default=lambda: None)


@contextmanager
def confirming_loads(confirm: Callable[[], None]) -> Iterator[None]:
    """Inside, a load calls `confirm` when it has checked everything and changed nothing. That may raise."""
    token = _confirm.set(confirm)
    try:
        yield
    finally:
        _confirm.reset(token)


def load_into(
    restorers: Sequence[Restorer],
    groups: Sequence[Group],
    state: MutableMapping[Any, Any],
    checkpoint: Mapping[str, Any],
    request: LoadRequest,
    load_extra_state: Callable[[Group, dict[str, Tensor]], None],
) -> None:
    """`groups` and `state` are those of all the restorers' optimizers.

    `load_extra_state` is given the first saved group, and the averages of the buffers.
    """
    saved_groups = saved_groups_of(checkpoint)
    match = match_params(groups, saved_groups, request.rename)
    checkpoint, buffer_averages = take_buffer_averages(checkpoint, saved_groups, request)
    reader = _Reader(checkpoint, saved_groups, groups, match, request)
    commits = [restorer.prepare(reader.stage(restorer), checkpoint) for restorer in restorers]

    for note in dict.fromkeys([*reader.leftovers(), *request.notes]):  # first, since a warning may be set to raise
        warnings.warn(note, stacklevel=5)
    _confirm.get()()
    with uninterrupted():
        state.clear()
        for commit in commits:
            commit()
        load_extra_state(next(iter(saved_groups), {}), buffer_averages)
        _take_names(groups, saved_groups)


class _Reader:
    """Goes through the groups, and stages what each is to get."""

    def __init__(
        self,
        checkpoint: Mapping[str, Any],
        saved_groups: list[Group],
        groups: Sequence[Group],
        match: Match,
        request: LoadRequest,
    ) -> None:
        states = checkpoint["state"]
        self._states, self._saved_groups, self._groups = states, saved_groups, groups
        self._match, self._request = match, request
        self._found = dict(zip((id(param) for group in groups for param in group["params"]), match.found))
        self._mismatches: dict[str, list[Tensor]] = {}  # each reason, with the parameters that start afresh for it
        of_params = {key for group in saved_groups for key in group["params"]}
        self._other_state = copy.deepcopy({key: value for key, value in states.items() if key not in of_params})

    def stage(self, restorer: Restorer) -> Staged:
        staged = Staged([], {}, self._other_state)
        for group in restorer.optimizer.param_groups:
            by_source: dict[int, list[tuple[Tensor, Saved]]] = {}
            for param in group["params"]:
                if (entry := self._found[id(param)]) is not None:
                    by_source.setdefault(entry.group, []).append((param, entry))
            sources = [self._stage_states(restorer, group, entries, staged) for entries in by_source.values()]
            settings = [source.group for source in sources if source is not None]
            new = _merge(group, settings, self._request) if settings else _unsaved_group(group, self._saved_groups)
            progress = next((source.progress for source in sources if source is not None), {})
            staged.groups.append({**new, **progress, "skipped_steps": skipped_steps(self._saved_groups)})
        return staged

    def _stage_states(
        self, restorer: Restorer, group: Group, entries: list[tuple[Tensor, Saved]], staged: Staged
    ) -> SavedGroup | None:
        """Stage the states of parameters that were saved in one group. Give that group, or None if it does not fit."""
        states = [self._state_of(param, entry) for param, entry in entries]
        saved_group, sample = self._saved_groups[entries[0][1].group], next(filter(None, states), {})
        try:
            source = restorer.read_group(saved_group, sample, group, self._request)
        except StateMismatch as mismatch:
            self._start_afresh([param for param, _ in entries], mismatch, "", self._rule_that_keeps(saved_group))
            return None
        for (param, _), saved in zip(entries, states):
            try:
                if saved:
                    staged.state[param] = restorer.read_state(saved, param, source, self._request)
            except StateMismatch as mismatch:
                self._start_afresh([param], mismatch, self._cannot_load(param) if self._request.strict else "")
            except ValueError as error:
                raise ValueError(f"{self._cannot_load(param)}{error}") from None
        return source

    def _state_of(self, param: Tensor, entry: Saved) -> Mapping[str, Any]:
        saved = self._states.get(entry.key, {})
        if not isinstance(saved, Mapping):
            raise ValueError(f"{self._cannot_load(param)}the checkpoint has {brief(saved)} for it")
        return saved

    def _cannot_load(self, param: Tensor) -> str:
        return f"cannot load the state of {describe_param(self._groups, param)}: "

    def _rule_that_keeps(self, saved_group: Group) -> str:
        """Advice for parameters that the recipe now gives to another of its optimizers than when they were saved."""
        tag = saved_group.get("rule", "")
        if self._request.strict and (optimizer := self._request.rule_optimizers.get(tag)):
            moved = [
                glob.escape(name)
                for group in self._groups
                for name, param in zip(group["param_names"], group["params"])
                if (entry := self._found[id(param)])
                and self._saved_groups[entry.group].get("rule") == tag != group["rule"]
            ]
            if moved:
                rule = f'as_saved_by_{tag}: {{"match": {json.dumps(moved)}, "optimizer": {optimizer}}}'
                return f"To keep those parameters where they were, end the recipe's group rules with `{rule}`. "
        return ""

    def _start_afresh(self, params: Sequence[Tensor], mismatch: StateMismatch, context: str, advice: str = "") -> None:
        if self._request.strict:
            raise ValueError(f"{context}{mismatch}. {advice}{_STRICT_ADVICE}") from None
        self._mismatches.setdefault(str(mismatch), []).extend(params)

    def leftovers(self) -> list[str]:
        """The warnings about state that is not loaded. With `strict=False` they are one."""
        notes = []
        if self._match.missing:
            notes.append(f"the checkpoint has no state for {listing(self._match.missing)}, which will start fresh")
        if self._match.unused:
            unused = listing(self._match.unused)
            notes.append(f"the checkpoint's state for {unused} belongs to no parameter and is dropped")
        describe, mismatches = functools.partial(describe_param, self._groups), list(self._mismatches.items())
        for why, params in mismatches[:_MOST_REASONS]:
            notes.append(f"{listing(params, describe)} will start fresh, since {why}")
        if others := sum(len(params) for _, params in mismatches[_MOST_REASONS:]):
            notes.append(f"so will {others} more")
        return notes if self._request.strict or not notes else ["; ".join(notes)]


def _take_names(groups: Sequence[Group], saved_groups: Sequence[Group]) -> None:
    """As in torch, groups without names take the checkpoint's."""
    saved_names = [name for saved in saved_groups for name in saved.get("param_names", ())]
    is_unnamed = not any("param_names" in group for group in groups)
    if is_unnamed and len(saved_names) == sum(len(group["params"]) for group in groups) > 0:
        names = iter(saved_names)
        for group in groups:
            group["param_names"] = [next(names) for _ in group["params"]]


def _unsaved_group(current: Group, saved_groups: Sequence[Group]) -> Group:
    """The values for a group that the checkpoint lacks. A scheduler built after the load needs `initial_lr` in it."""
    if "initial_lr" not in current and any("initial_lr" in saved for saved in saved_groups):
        return {"initial_lr": copy.deepcopy(current["lr"])}
    return _at_the_same_point(current, saved_groups)


def _at_the_same_point(current: Group, saved_groups: Sequence[Group]) -> Group:
    """The lr at the checkpoint's point of the schedule, for a group that keeps its own settings."""
    if current.get("initial_lr") is None:
        return {}
    for saved in saved_groups:
        # torch's ReduceLROnPlateau notes no `initial_lr`.
        if (base := saved.get("initial_lr", saved.get("decay_lr"))) and saved.get("lr") is not None:
            return {"lr": saved["lr"] * (float(current["initial_lr"]) / float(base))}
    return {}


def _base_lr(group: Group) -> float:
    """The lr before any schedule."""
    return float(next((group[key] for key in ("decay_lr", "initial_lr", "lr") if group.get(key) is not None), 0.0))


def _merge(current: Group, sources: list[Group], request: LoadRequest) -> Group:
    """The values to set in `current`, whose parameters were saved in the groups `sources`."""
    hparams, notes = request.hparams, request.notes
    saved, *others = ({k: v for k, v in unscheduled(source).items() if k not in _NEVER_RESTORED} for source in sources)
    if hparams != "config" and any(other.get(key) != saved[key] for other in others for key in saved):
        notes.append("a group joins parameters that were saved with different settings, so it keeps its own")
        hparams = "config"

    if hparams == "config":
        return {key: saved[key] for key in ("rounding_seed",) if key in saved} | _at_the_same_point(current, [saved])

    if hparams is None:
        pairs = {
            "base lr": (_base_lr(saved), _base_lr(current)),
            "weight_decay": (float(saved.get("weight_decay", 0)), float(unscheduled(current).get("weight_decay", 0))),
        }
        notes += [
            f"the checkpoint's {name} {theirs:g} replaces the configured {ours:g}{request.advice(_HPARAMS_ADVICE)}"
            for name, (theirs, ours) in pairs.items()
            if not math.isclose(theirs, ours, rel_tol=1e-6)
        ]
    if "initial_lr" in current and saved.get("initial_lr") is None:
        saved["initial_lr"] = saved["lr"]
        if saved["lr"] is not None and not math.isclose(saved["lr"], saved.get("decay_lr", saved["lr"])):
            notes.append(
                f"the checkpoint has no `initial_lr`, so the schedule takes its lr {saved['lr']:g} as the base"
            )
    for field in current.get(UNSCHEDULED, ()):  # the scheduler goes on from the saved base
        base = value_of({**current, **saved}, field) if _has(saved, field) else base_of(current, field)
        set_base(saved, field, base or 0.0)
    return copy.deepcopy(saved)


def _has(group: Group, field: str) -> bool:
    return group.get(field) is not None or (field not in group and field.startswith("beta") and "betas" in group)
