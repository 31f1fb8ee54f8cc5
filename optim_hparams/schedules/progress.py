"""What a scheduler saves: how far the run has come."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._errors import brief
from .._nested import list_of
from ..migrate.state_dicts import FORMAT_VERSION, upgraded_scheduler

_UNITS = ("samples", "tokens")


class Progress(NamedTuple):
    step: int
    seen: Mapping[str, float]  # samples and tokens, where they are known
    lr_groups: Sequence[int] | None  # the groups whose lr was scheduled; None for all
    plateaus: Sequence[tuple[float, float, int, int]]

    def saved(self) -> dict[str, Any]:
        details: dict[str, Any] = dict(self.seen)
        if self.lr_groups:
            details["lr_groups"] = list(self.lr_groups)
        if self.plateaus:
            details["plateaus"] = list(self.plateaus)
        sets_lr = self.lr_groups is None or len(self.lr_groups) > 0
        progress = tuple(details.items())  # torch.distributed.checkpoint takes a tuple as one value
        return {"format_version": FORMAT_VERSION, "last_epoch": self.step, "sets_lr": sets_lr, "progress": progress}

    @classmethod
    def read(cls, saved: Mapping[str, Any]) -> Progress:
        """Read our checkpoint or that of one of torch's schedulers. A damaged one raises a ValueError."""
        state = upgraded_scheduler(saved)
        step = state.get("last_epoch")
        if step is None or not _is_count(step):
            raise ValueError(
                f"a scheduler's state_dict has a step count under `last_epoch`, but this has {brief(step)}"
            )
        is_ours = "format_version" in state
        sets_lr = state.get("sets_lr", None if is_ours else False)
        progress = state.get("progress", None if is_ours else ())
        if not list_of(lambda pair: isinstance(pair, list | tuple) and len(pair) == 2)(progress):
            raise ValueError(f"the scheduler's `progress` is damaged: {brief(progress)}")
        details = dict(progress or ())
        if not isinstance(sets_lr, bool):
            raise ValueError(f"the scheduler's `sets_lr` must be true or false, but is {brief(sets_lr)}")
        for key, is_right in _DETAILS.items():
            if key in details and not is_right(details[key]):
                raise ValueError(f"the scheduler's `{key}` is damaged: {brief(details[key])}")
        seen = {unit: details[unit] for unit in _UNITS if unit in details}
        return cls(step, seen, details.get("lr_groups") if sets_lr else (), details.get("plateaus", ()))


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def _is_plateaus_progress(value: Any) -> bool:
    if not isinstance(value, list | tuple) or len(value) != 4:
        return False
    factor, best, *counts = value
    return _is_amount(factor) and isinstance(best, int | float) and not math.isnan(best) and all(map(_is_count, counts))


_DETAILS = {
    **dict.fromkeys(_UNITS, _is_amount),
    "lr_groups": list_of(_is_count),
    "plateaus": list_of(_is_plateaus_progress),
}
