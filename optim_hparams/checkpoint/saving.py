"""Making a checkpoint: torch's `state` and `param_groups`, in a form that later runs can load."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._callers import is_for_distributed_checkpoint
from ..params.sharding import is_dtensor
from ..params.state import as_floats, eight_bit_keys
from ..step.jobs import Groups
from .loading import FORMAT_WITH_8_BITS, MEMBERS_OWN_KEYS

_CODES = eight_bit_keys("")[0]


def fused_checkpoint(optimizer: Optimizer, add_ons: Mapping[str, Any]) -> dict[str, Any]:
    """`add_ons` has the values that leave them off. They are then not saved, so that a resumed run can turn them on."""
    bare = Optimizer.__new__(Optimizer)  # for torch's packing, without the optimizer's hooks
    bare.__setstate__({"defaults": {}, "state": optimizer.state, "param_groups": optimizer.param_groups})
    checkpoint = bare.state_dict()
    will_be_resharded = is_for_distributed_checkpoint()
    for key, state in checkpoint["state"].items():
        if isinstance(state, Mapping) and (will_be_resharded or any(map(is_dtensor, state.values()))):
            checkpoint["state"][key] = _without_blocks(state)
    has_codes = any(isinstance(state, Mapping) and _eight_bit_names(state) for state in checkpoint["state"].values())
    for group in checkpoint["param_groups"]:
        for name in (name for name, off in add_ons.items() if group.get(name, off) is off):
            group.pop(name, None)
        if will_be_resharded and isinstance(optimizer, torch.optim.AdamW):
            group.pop("decoupled_weight_decay", None)
        if has_codes:
            group["format_version"] = FORMAT_WITH_8_BITS
    return checkpoint


def hide_new_keys(optimizer: Optimizer, checkpoint: dict[str, Any]) -> None:
    """Leave out the groups' names where they would make an earlier release's checkpoint fail to load."""
    for group in checkpoint["param_groups"] if is_for_distributed_checkpoint() else ():
        group.pop("name", None)


def _eight_bit_names(state: Mapping[str, Any]) -> list[str]:
    names = (key.removesuffix(_CODES) for key in state if isinstance(key, str) and key.endswith(_CODES))
    return [name for name in names if eight_bit_keys(name)[1] in state]


def _without_blocks(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """8-bit blocks follow each rank's shard, so they cannot be cut anew. bf16 holds the same values exactly."""
    names = _eight_bit_names(state)
    encoded = {key for name in names for key in eight_bit_keys(name)}
    decoded = {name: as_floats(name, state, torch.bfloat16) for name in names}
    return {key: value for key, value in state.items() if key not in encoded} | decoded if names else state


def joined_checkpoint(members: Sequence[Optimizer], groups: Groups) -> dict[str, Any]:
    """Each member saves itself, and the parameters are numbered anew in the order of `groups`."""
    number_of = {id(param): number for number, param in enumerate(p for group in groups for p in group["params"])}
    joined: dict[str, Any] = {"state": {}}
    packed_groups = {}
    for member_number, member in enumerate(members):
        with alone(member):
            saved = dict(member.state_dict())
        renumbered: dict[int, int] = {}
        for group, packed in zip(member.param_groups, saved.pop("param_groups")):
            numbers = [number_of[id(param)] for param in group["params"]]
            renumbered.update(zip(packed["params"], numbers))
            packed_groups[id(group)] = {**packed, "params": numbers}
        joined["state"].update({renumbered.get(key, key): state for key, state in saved.pop("state").items()})
        if saved:
            joined.setdefault(MEMBERS_OWN_KEYS, {})[member_number] = saved
    return {**joined, "param_groups": [packed_groups[id(group)] for group in groups]}


@contextmanager
def alone(member: Optimizer) -> Iterator[None]:
    """Show a member only its own part of the state that it shares with others."""
    shared, own = member.state, {id(param) for group in member.param_groups for param in group["params"]}
    mine = {key: value for key, value in shared.items() if not isinstance(key, Tensor) or id(key) in own}
    member.state = defaultdict(dict, {key: copy.copy(value) for key, value in mine.items()})
    try:
        yield
    finally:
        member.state = shared
