"""What a scheduler saves: how far the run has come."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .._callers import is_for_distributed_load
from .._errors import brief

FORMAT_VERSION = 1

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
        # torch.distributed.checkpoint takes a tuple as one value, so this one carries the details under a key that
        # every release has saved. They also have keys of their own, where 0.2.0 put them for all other callers.
        state = {"format_version": FORMAT_VERSION, "last_epoch": self.step}
        state["sets_lr"] = (sets_lr, details) if details else sets_lr  # type: ignore[assignment]
        return state if is_for_distributed_load() else {**state, **details}

    @classmethod
    def read(cls, state: Mapping[str, Any]) -> Progress:
        """From any release's checkpoint or one of torch's schedulers', or a ValueError."""
        version, step = state.get("format_version", FORMAT_VERSION), state.get("last_epoch")
        if not _is_count(version) or version != FORMAT_VERSION:
            raise ValueError(
                f"the scheduler's `format_version` is version {brief(version)}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade optim_hparams to load it"
            )
        if step is None or not _is_count(step):
            raise ValueError(
                f"a scheduler's state_dict has a step count under `last_epoch`, but this has {brief(step)}"
            )
        sets_lr, details = state.get("sets_lr", False), state
        if isinstance(sets_lr, tuple | list) and len(sets_lr) == 2 and isinstance(sets_lr[1], Mapping):
            sets_lr, details = sets_lr
            for key in _DETAILS:
                if key in state and repr(state[key]) != repr(details.get(key)):
                    warnings.warn(f"the scheduler's `{key}` is not the one in `sets_lr`, which is taken", stacklevel=3)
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


def _list_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list | tuple) and all(map(is_item, value))


_DETAILS = {
    **dict.fromkeys(_UNITS, _is_amount),
    "lr_groups": _list_of(_is_count),
    "plateaus": _list_of(_is_plateaus_progress),
}
