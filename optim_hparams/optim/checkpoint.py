"""Loading a checkpoint: everything is checked and converted first, and only then handed over."""

from __future__ import annotations

import copy
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._errors import choose, under
from .matching import Saved, match_params
from .naming import describe_param, listing
from .options import HINTS, OPTIMIZER_WIDE
from .skipping import skipped_steps

FORMAT_VERSION = 1

Group = dict[str, Any]

# What describes the optimizer that is loading, not the run that was saved.
_NEVER_RESTORED = ("params", "param_names", "format_version", "rule", "skipped_steps", *HINTS, *OPTIMIZER_WIDE)


class Restorer(ABC):
    """What differs between optimizers in loading."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer: Optimizer = optimizer

    @abstractmethod
    def read_group(self, saved: Group, current: Group, hparams: str | None) -> Group:
        """The saved group in this optimizer's terms, or a ValueError if it is another optimizer's."""

    @abstractmethod
    def read_state(self, saved: Mapping[str, Any], param: Tensor, saved_group: Group, notes: list[str]) -> Group:
        """A checked copy of one parameter's state."""

    def commit(self, groups: list[Group], state: dict[Tensor, Group]) -> None:
        for group, new in zip(self.optimizer.param_groups, groups):
            group.update(new)
        for group in self.optimizer.param_groups:
            for param in group["params"]:
                self.optimizer.state.pop(param, None)
        self.optimizer.state.update(state)

    def check_tag(self, saved: Group, current: Group) -> None:
        if saved.get("rule", current["rule"]) != current["rule"]:
            raise ValueError(
                f"the checkpoint holds the state of {saved['rule']!r}, "
                f"but {type(self.optimizer).__name__} runs {current['rule']!r}"
            )


def load_checkpoint(restorers: Sequence[Restorer], checkpoint: Mapping[str, Any], hparams: str | None) -> None:
    if hparams is not None:
        with under("hparams"):
            hparams = choose("source of hyperparameters", hparams, ("checkpoint", "config"))
    saved_groups = _saved_groups(checkpoint)
    groups = [group for restorer in restorers for group in restorer.optimizer.param_groups]
    match = match_params(groups, saved_groups)
    notes = []
    if match.missing:
        notes.append(f"the checkpoint has no state for {listing(match.missing)}, which will start fresh")
    if match.unused:
        notes.append(f"the checkpoint's state for {listing(match.unused)} belongs to no parameter and is dropped")

    found = iter(match.found)
    staged = []
    for restorer in restorers:
        new_groups, new_state = [], {}
        for group in restorer.optimizer.param_groups:
            entries = [(param, entry) for param, entry in zip(group["params"], found) if entry is not None]
            numbers = dict.fromkeys(entry.group for _, entry in entries)
            sources = {number: restorer.read_group(saved_groups[number], group, hparams) for number in numbers}
            new_groups.append(_merge(group, list(sources.values()), hparams, notes))
            new_groups[-1]["skipped_steps"] = skipped_steps(saved_groups)
            new_state.update(_read_states(restorer, entries, sources, checkpoint["state"], notes))
        staged.append((restorer, new_groups, new_state))

    for note in dict.fromkeys(notes):  # first, since a warning may be set to raise
        warnings.warn(note, stacklevel=5)
    for restorer, new_groups, new_state in staged:
        restorer.commit(new_groups, new_state)


def _saved_groups(checkpoint: Mapping[str, Any]) -> list[Group]:
    groups = checkpoint.get("param_groups")
    is_whole = isinstance(groups, list | tuple) and all(isinstance(g, Mapping) and "params" in g for g in groups)
    if groups is None or not is_whole or not isinstance(checkpoint.get("state"), Mapping):
        raise ValueError(
            f"an optimizer's state_dict has `state` and `param_groups`, but this has {listing(list(checkpoint))}"
        )
    for group in groups:
        if (version := group.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise ValueError(
                f"the checkpoint has format version {version!r}, and this release reads up to {FORMAT_VERSION}. "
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
    saved, *others = ({k: v for k, v in source.items() if k not in _NEVER_RESTORED} for source in sources)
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
            "weight_decay": (float(saved.get("weight_decay", 0)), float(current.get("weight_decay", 0))),
        }
        notes += [
            f"the checkpoint's {name} {theirs:g} replaces the configured {ours:g}. Pass hparams='config' to keep the "
            "configured values, or hparams='checkpoint' to take the saved ones without this warning"
            for name, (theirs, ours) in pairs.items()
            if not math.isclose(theirs, ours, rel_tol=1e-6)
        ]
    if "initial_lr" in current:
        saved.setdefault("initial_lr", saved["lr"])
    return copy.deepcopy(saved)
