"""Bringing an optimizer's or a scheduler's `state_dict()` up to today's format.

Format 1 is that of 0.1.0. Format 2 is the same with 8-bit state. 0.2.0 and 0.3.0 wrote both, with `{}` in place of
some values.
"""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from .._errors import brief

FORMAT_VERSION = 3
NOT_SAVED = "<not saved>"  # what `optim-hparams migrate` writes under a key that the earlier release lacked

_DETAILS_OF_PROGRESS = ("samples", "tokens", "lr_groups", "plateaus")
_HALF_FILLED = (
    "this is a distributed checkpoint of an earlier release, loaded with `allow_partial_load`, so some entries were "
    "not filled from it. Load it with `optim_hparams.load_checkpoint`, or first run `optim-hparams migrate OLD NEW`"
)


def version_of(saved: Mapping[str, Any], whose: str) -> int:
    """The format version of a group or a scheduler. Other libraries' have none, and count as today's."""
    version = saved.get("format_version", FORMAT_VERSION)
    if not isinstance(version, Integral) or isinstance(version, bool) or not 1 <= int(version) <= FORMAT_VERSION:
        raise ValueError(
            f"the {whose}'s `format_version` is version {brief(version)}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade optim_hparams to load it"
        )
    return int(version)


def is_not_saved(value: Any) -> bool:
    """torch's own helpers also put `{}` for a key that they do not find."""
    return value == NOT_SAVED if isinstance(value, str) else isinstance(value, Mapping) and not value


def upgraded_group(group: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, without the keys that were not saved."""
    if version_of(group, "checkpoint") < FORMAT_VERSION and "state_forms" in group:
        raise ValueError(_HALF_FILLED)
    return {key: value for key, value in group.items() if not is_not_saved(value)}


def upgraded_scheduler(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The progress used to lie in keys of its own, in a pair under `sets_lr`, or in both."""
    if version_of(saved, "scheduler") == FORMAT_VERSION:
        return dict(saved)
    if "progress" in saved:
        raise ValueError(_HALF_FILLED)
    sets_lr, details = saved.get("sets_lr", False), saved
    if isinstance(sets_lr, tuple | list) and len(sets_lr) == 2 and isinstance(sets_lr[1], Mapping):
        sets_lr, details = sets_lr
    progress = tuple((key, details[key]) for key in _DETAILS_OF_PROGRESS if key in details)
    return {**saved, "format_version": FORMAT_VERSION, "sets_lr": sets_lr, "progress": progress}


def is_our_scheduler(saved: Mapping[str, Any]) -> bool:
    """Whether we saved it, in any format. A Trainer without a recipe has ours only if 0.2.0 began the run."""
    return "sets_lr" in saved
