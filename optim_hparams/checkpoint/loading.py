"""Loading a checkpoint: everything is checked and converted first, and only then handed over."""

from __future__ import annotations

import copy
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from .._errors import choose, under
from ..params.naming import describe_param, listing
from ..schedules.fields import UNSCHEDULED, base_of, set_base, unscheduled, value_of
from ..step.signals import uninterrupted
from ..step.skipping import skipped_steps
from .matching import Saved, match_params

FORMAT_VERSION = 1
FORMAT_WITH_8_BITS = 2  # written only if there is 8-bit state, which release 0.1.0 would misread
MEMBERS_OWN_KEYS = "members"  # for what another library's optimizer saves beside `state` and `param_groups`

Group = dict[str, Any]

# What describes the optimizer that is loading, not the run that was saved.
_NEVER_RESTORED = (
    "params", "param_names", "format_version", "rule", "skipped_steps", "foreach", "fused", "capturable",
    "differentiable", "clip", "backend", "rounding", "state_dtype", "nonfinite", "max_skips", "name", "norm_window",
    "skips_in_a_row",
)  # fmt: skip


class Staged(NamedTuple):
    """What one optimizer is to get."""

    groups: list[Group]  # the values to set in each of its groups
    state: dict[Tensor, Group]
    other_state: dict[Any, Any]  # under keys that are no parameters


class Restorer(ABC):
    """What differs between optimizers in loading."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer: Optimizer = optimizer

    @abstractmethod
    def read_group(self, saved: Group, current: Group, hparams: str | None) -> Group:
        """The saved group in this optimizer's terms, or a ValueError if it is another optimizer's."""

    @abstractmethod
    def read_state(self, saved: Mapping[str, Any], param: Tensor, group: Group, notes: list[str]) -> Group:
        """A checked copy of one parameter's state. `group` is the one that it was saved in."""

    def prepare(self, staged: Staged, checkpoint: Mapping[str, Any]) -> Callable[[], None]:
        """The last call that may fail. It gives the function that makes the change, which cannot."""

        def commit() -> None:
            for group, new in zip(self.optimizer.param_groups, staged.groups):
                group.update(new)
            self.optimizer.state.update({**staged.other_state, **staged.state})

        return commit

    def check_tag(self, saved: Group, current: Group) -> None:
        if saved.get("rule", current["rule"]) != current["rule"]:
            raise ValueError(
                f"the checkpoint holds the state of {saved['rule']!r}, "
                f"but {type(self.optimizer).__name__} runs {current['rule']!r}"
            )


def load_checkpoint(
    restorers: Sequence[Restorer],
    groups: Sequence[Group],
    state: MutableMapping[Any, Any],
    checkpoint: Mapping[str, Any],
    hparams: str | None,
) -> None:
    """`groups` and `state` are those of all the restorers' optimizers together."""
    if hparams is not None:
        with under("hparams"):
            hparams = choose("source of hyperparameters", hparams, ("checkpoint", "config"))
    saved_groups = _saved_groups(checkpoint)
    match = match_params(groups, saved_groups)
    notes = []
    if match.missing:
        notes.append(f"the checkpoint has no state for {listing(match.missing)}, which will start fresh")
    if match.unused:
        notes.append(f"the checkpoint's state for {listing(match.unused)} belongs to no parameter and is dropped")

    found = dict(zip((id(param) for group in groups for param in group["params"]), match.found))
    of_params = {key for group in saved_groups for key in group["params"]}
    other_state = copy.deepcopy({key: value for key, value in checkpoint["state"].items() if key not in of_params})
    commits = []
    for restorer in restorers:
        staged = Staged([], {}, other_state)
        for group in restorer.optimizer.param_groups:
            entries = [(param, entry) for param in group["params"] if (entry := found[id(param)]) is not None]
            numbers = dict.fromkeys(entry.group for _, entry in entries)
            sources = {number: restorer.read_group(saved_groups[number], group, hparams) for number in numbers}
            new = _merge(group, list(sources.values()), hparams, notes)
            staged.groups.append({**new, "skipped_steps": skipped_steps(saved_groups)})
            staged.state.update(_read_states(restorer, entries, sources, checkpoint["state"], notes))
        commits.append(restorer.prepare(staged, checkpoint))

    for note in dict.fromkeys(notes):  # first, since a warning may be set to raise
        warnings.warn(note, stacklevel=5)
    with uninterrupted():
        state.clear()
        for commit in commits:
            commit()
        if not any("param_names" in group for group in groups):  # as in torch, they take the checkpoint's
            for group, saved in zip(groups, saved_groups):
                if len(saved.get("param_names", ())) == len(group["params"]) and "param_names" in saved:
                    group["param_names"] = list(saved["param_names"])


def _saved_groups(checkpoint: Mapping[str, Any]) -> list[Group]:
    groups = checkpoint.get("param_groups")
    is_whole = isinstance(groups, list | tuple) and all(isinstance(g, Mapping) and "params" in g for g in groups)
    if groups is None or not is_whole or not isinstance(checkpoint.get("state"), Mapping):
        raise ValueError(
            f"an optimizer's state_dict has `state` and `param_groups`, but this has {listing(list(checkpoint))}"
        )
    for group in groups:
        if (version := group.get("format_version", FORMAT_VERSION)) not in (FORMAT_VERSION, FORMAT_WITH_8_BITS):
            raise ValueError(
                f"the checkpoint has format version {version!r}, and this release reads up to {FORMAT_WITH_8_BITS}. "
                "Upgrade optim_hparams to load it"
            )
    return list(groups)


def _read_states(
    restorer: Restorer, entries: list[tuple[Tensor, Saved]], sources: dict[int, Group], saved: Mapping, notes: list[str]
) -> dict[Tensor, Group]:
    states = {}
    for param, entry in entries:
        try:
            if saved.get(entry.key):
                states[param] = restorer.read_state(saved[entry.key], param, sources[entry.group], notes)
        except ValueError as error:
            name = describe_param(restorer.optimizer.param_groups, param)
            raise ValueError(f"cannot load the state of {name}: {error}") from None
    return states


def _base_lr(group: Group) -> float:
    """The lr before any schedule."""
    return float(next((group[key] for key in ("decay_lr", "initial_lr", "lr") if group.get(key) is not None), 0.0))


def _merge(current: Group, sources: list[Group], hparams: str | None, notes: list[str]) -> Group:
    """The values to set in `current`, whose parameters were saved in the groups `sources`."""
    if not sources:
        return {}
    saved, *others = ({k: v for k, v in unscheduled(own).items() if k not in _NEVER_RESTORED} for own in sources)
    if hparams != "config" and any(other.get(key) != saved[key] for other in others for key in saved):
        notes.append("a group joins parameters that were saved with different settings, so it keeps its own")
        hparams = "config"

    if hparams == "config":
        kept = {key: saved[key] for key in ("rounding_seed",) if key in saved}
        if "initial_lr" in current and saved.get("initial_lr"):  # the same point of the schedule, on the new base
            kept["lr"] = saved["lr"] * (float(current["initial_lr"]) / float(saved["initial_lr"]))
        return kept

    if hparams is None:
        pairs = {
            "base lr": (_base_lr(saved), _base_lr(current)),
            "weight_decay": (float(saved.get("weight_decay", 0)), float(unscheduled(current).get("weight_decay", 0))),
        }
        notes += [
            f"the checkpoint's {name} {theirs:g} replaces the configured {ours:g}. Pass hparams='config' to keep the "
            "configured values, or hparams='checkpoint' to take the saved ones without this warning"
            for name, (theirs, ours) in pairs.items()
            if not math.isclose(theirs, ours, rel_tol=1e-6)
        ]
    if "initial_lr" in current:
        saved.setdefault("initial_lr", saved["lr"])
    for field in current.get(UNSCHEDULED, ()):  # the scheduler goes on from the saved base
        set_base(
            saved,
            field,
            value_of({**current, **saved}, field) if _has(saved, field) else base_of(current, field) or 0.0,
        )
    return copy.deepcopy(saved)


def _has(group: Group, field: str) -> bool:
    return group.get(field) is not None or (field not in group and field.startswith("beta") and "betas" in group)
