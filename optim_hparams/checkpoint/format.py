"""What a checkpoint holds besides torch's keys, and checking that one is whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from .._errors import brief
from .._nested import list_of
from ..migrate.state_dicts import FORMAT_VERSION, upgraded_group
from ..params.eight_bit import LEAST_FOR_8_BITS, eight_bit_keys, eight_bit_names
from ..params.naming import listing
from ..schedules.fields import UNSCHEDULED

MEMBER_EXTRAS = "members"  # for what another library's optimizer saves beside `state` and `param_groups`
# For each shape of 8-bit codes that are not contiguous, their dimensions in memory. Blocks follow that order, and
# distributed checkpoints keep no strides.
CODE_ORDERS = "code_orders"

Group = dict[str, Any]


def tags_for(rule: str) -> Group:
    """What every group of ours has from the start."""
    return {"rule": rule, "format_version": FORMAT_VERSION, "skipped_steps": 0, "state_forms": (), CODE_ORDERS: ()}


def forms_in(states: Iterable[Any]) -> tuple[str, ...]:
    """The ways in which large states are held: `exp_avg` as floats, say, or as codes.

    Distributed checkpoints fill whatever tensors they are given. This shows if they were the right ones.
    """
    forms = set()
    for state in (state for state in states if isinstance(state, Mapping)):
        for key, value in state.items():
            if isinstance(value, Tensor) and value.numel() >= LEAST_FOR_8_BITS and value.is_floating_point():
                forms.add(str(key))
        for name in eight_bit_names(state):
            if isinstance(state[eight_bit_keys(name)[0]], Tensor):  # torch's helpers put `{}` for what they do not find
                forms.add(f"{name} as 8-bit codes")
    return tuple(sorted(forms))


def _check_forms(group: Group, states: Mapping[Any, Any]) -> None:
    if not (saved := group.get("state_forms")):
        return
    for form in set(forms_in(map(states.get, group["params"]))) - set(saved):
        if others := [other for other in saved if other.split()[0] == form.split()[0]]:
            raise ValueError(
                f"the checkpoint's `state_forms` says that it holds {others[0]}, so {form} was not filled from it. "
                "`optim_hparams.load_checkpoint` converts it"
            )


def _is_number(value: Any) -> bool:
    value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _is_size(value: Any) -> bool:
    return _is_number(value) and bool(value >= 0)


def _is_size_or_none(value: Any) -> bool:
    return value is None or _is_size(value)


def _is_count(value: Any) -> bool:
    return value >= 0 if type(value) is int else isinstance(value, Integral) and _is_size(value)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_shape_with_order(pair: Any) -> bool:
    is_pair = list_of(list_of(_is_count))(pair) and len(pair) == 2
    return is_pair and sorted(pair[1]) == list(range(len(pair[0])))


# A group's own settings are checked by its optimizer.
_BOOKKEEPING: dict[str, tuple[Callable[[Any], bool], str]] = {
    "params": (list_of(lambda key: _is_count(key) or _is_text(key)), "a list of numbers or names"),
    "param_names": (list_of(_is_text), "a list of names"),
    "rule": (_is_text, "a name"),
    "state_forms": (list_of(lambda form: _is_text(form) and bool(form.strip())), "a list of texts"),
    CODE_ORDERS: (list_of(_is_shape_with_order), "a list of shapes, each with an order of its dimensions"),
    "decay_style": (_is_text, "a name"),
    "lr": (_is_size_or_none, "a number"),  # some optimizers have none
    "initial_lr": (_is_size_or_none, "a number"),
    "ema_decay": (_is_size_or_none, "a number"),
    "decay_lr": (_is_size, "a number"),
    "skipped_steps": (_is_count, "a count"),
    "skips_in_a_row": (_is_count, "a count"),
    "norm_window": (list_of(_is_size), "a list of norms"),
    UNSCHEDULED: (lambda value: isinstance(value, Mapping) and all(map(_is_number, value.values())), "named numbers"),
}


def saved_groups_of(checkpoint: Mapping[str, Any]) -> list[Group]:
    """Checked copies, without what was not saved."""
    groups = checkpoint.get("param_groups")
    is_whole = list_of(lambda group: isinstance(group, Mapping) and "params" in group)(groups)
    if groups is None or not is_whole or not isinstance(checkpoint.get("state"), Mapping):
        raise ValueError(
            "an optimizer's state_dict has `state` and `param_groups`, each of which has `params`, but this has "
            f"{listing(list(checkpoint))}"
        )
    groups = list(map(upgraded_group, groups))
    for number, group in enumerate(groups):
        for key, (is_right, wanted) in _BOOKKEEPING.items():
            if key in group and not is_right(group[key]):
                raise ValueError(f"`{key}` in the checkpoint's group {number} must be {wanted}: {brief(group[key])}")
        _check_forms(group, checkpoint["state"])
    keys = [key for group in groups for key in group["params"]]
    if len(set(map(_is_text, keys))) > 1:
        raise ValueError("the checkpoint's groups mix numbers and names in their `params`")
    if len(set(keys)) < len(keys) and all(map(_is_count, keys)):
        raise ValueError("the checkpoint's groups list one of their `params` twice")
    return groups


def distinct_groups(of_each_param: Mapping[str, Group]) -> list[Group]:
    """A flattened checkpoint has a copy of its group for each parameter's name."""
    distinct: dict[str, Group] = {}
    for name, group in of_each_param.items():
        distinct.setdefault(repr(sorted(group.items())), {**group, "params": []})["params"].append(name)
    return list(distinct.values())
