"""What a checkpoint holds besides torch's keys, and checking that one is whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from .._errors import brief
from ..params.naming import listing
from ..schedules.fields import UNSCHEDULED

FORMAT_VERSION = 1
FORMAT_WITH_8_BITS = 2  # written only if there is 8-bit state, which release 0.1.0 would misread
MEMBERS_OWN_KEYS = "members"  # for what another library's optimizer saves beside `state` and `param_groups`

Group = dict[str, Any]


def unsaved() -> dict[Any, Any]:
    """What stands for a value that is not saved.

    Loaders that look up every key of the live groups find it. torch.distributed.checkpoint takes it for no entry at
    all, so it does not ask for it in the checkpoint of a release that lacked the key.
    """
    return {}


def is_unsaved(value: Any) -> bool:
    return isinstance(value, Mapping) and not value


def _is_number(value: Any) -> bool:
    value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _is_size(value: Any) -> bool:
    return _is_number(value) and bool(value >= 0)


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and _is_size(value)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _list_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list | tuple) and all(map(is_item, value))


# A group's own settings are checked by its optimizer.
_BOOKKEEPING: dict[str, tuple[Callable[[Any], bool], str]] = {
    "params": (_list_of(lambda key: _is_count(key) or _is_text(key)), "a list of numbers or names"),
    "param_names": (_list_of(_is_text), "a list of names"),
    "rule": (_is_text, "a name"),
    "decay_style": (_is_text, "a name"),
    "lr": (lambda value: value is None or _is_size(value), "a number"),  # some optimizers have none
    "initial_lr": (lambda value: value is None or _is_size(value), "a number"),
    "decay_lr": (_is_size, "a number"),
    "skipped_steps": (_is_count, "a count"),
    "skips_in_a_row": (_is_count, "a count"),
    "norm_window": (_list_of(_is_size), "a list of norms"),
    UNSCHEDULED: (lambda value: isinstance(value, Mapping) and all(map(_is_number, value.values())), "named numbers"),
}


def saved_groups_of(checkpoint: Mapping[str, Any]) -> list[Group]:
    """Checked copies, without what was not saved."""
    groups = checkpoint.get("param_groups")
    is_whole = _list_of(lambda group: isinstance(group, Mapping) and "params" in group)(groups)
    if groups is None or not is_whole or not isinstance(checkpoint.get("state"), Mapping):
        raise ValueError(
            "an optimizer's state_dict has `state` and `param_groups`, each of which has `params`, but this has "
            f"{listing(list(checkpoint))}"
        )
    groups = [{key: value for key, value in group.items() if not is_unsaved(value)} for group in groups]
    for number, group in enumerate(groups):
        version = group.get("format_version", FORMAT_VERSION)
        if not _is_count(version) or version not in (FORMAT_VERSION, FORMAT_WITH_8_BITS):
            raise ValueError(
                f"the checkpoint's `format_version` is version {brief(version)}, and this release reads up to "
                f"{FORMAT_WITH_8_BITS}. Upgrade optim_hparams to load it"
            )
        for key, (is_right, wanted) in _BOOKKEEPING.items():
            if key in group and not is_right(group[key]):
                raise ValueError(f"`{key}` in the checkpoint's group {number} must be {wanted}: {brief(group[key])}")
    keys = [key for group in groups for key in group["params"]]
    if len(set(map(_is_text, keys))) > 1:
        raise ValueError("the checkpoint's groups mix numbers and names in their `params`")
    if len(set(keys)) < len(keys) and all(map(_is_count, keys)):
        raise ValueError("the checkpoint's groups list one of their `params` twice")
    return groups
