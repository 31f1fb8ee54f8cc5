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

from .._callers import is_for_distributed_helper, is_for_distributed_load, is_for_distributed_wrapper
from ..params.eight_bit import as_held, eight_bit_keys, eight_bit_names
from ..params.pinned import apart_from_its_slab
from ..params.sharding import is_dtensor
from ..params.state import STORAGE_KEYS, as_floats
from .format import FORMAT_WITH_8_BITS, MEMBERS_OWN_KEYS, Group, is_unsaved, unsaved


def fused_checkpoint(optimizer: Optimizer, add_ons: Mapping[str, Any]) -> dict[str, Any]:
    """`add_ons` has the values that leave them off. They are then not saved, so that a resumed run can turn them on."""
    will_be_resharded = is_for_distributed_helper()
    states = {key: _without_slabs(_to_save(own, key, will_be_resharded), key) for key, own in optimizer.state.items()}
    bare = Optimizer.__new__(Optimizer)  # for torch's packing, without the optimizer's hooks
    bare.__setstate__({"defaults": {}, "state": states, "param_groups": optimizer.param_groups})
    checkpoint = bare.state_dict()
    has_codes = any(isinstance(state, Mapping) and eight_bit_names(state) for state in checkpoint["state"].values())
    for group in checkpoint["param_groups"]:
        group.update({name: unsaved() for name, off in add_ons.items() if name in group and group[name] is off})
        group.update({key: unsaved() for key in STORAGE_KEYS if key in group and key not in optimizer.defaults})
        if has_codes:
            group["format_version"] = FORMAT_WITH_8_BITS
    if isinstance(optimizer, torch.optim.AdamW):
        _hide(checkpoint, "decoupled_weight_decay")
    return checkpoint


def _to_save(state: Any, param: Any, will_be_resharded: bool) -> Any:
    """8-bit blocks follow each rank's shard, so they cannot be cut anew. bf16 holds the same values exactly."""
    if not isinstance(state, Mapping) or not (names := eight_bit_names(state)):
        return state
    held = as_held(state, param)
    for name in names:
        if name in held or will_be_resharded or is_dtensor(param):  # the first, if floats were assigned
            held[name] = as_floats(name, held, torch.bfloat16)
            for key in eight_bit_keys(name):
                del held[key]
    return held


def _without_slabs(state: Any, param: Any) -> Any:
    if not (isinstance(state, Mapping) and isinstance(param, Tensor) and param.is_cuda):
        return state
    offloaded = [key for key, own in state.items() if type(own) is Tensor and own.is_cpu and own.is_pinned()]
    return {**state, **{key: apart_from_its_slab(state[key]) for key in offloaded}} if offloaded else state


def hide_group_names(optimizer: Optimizer, checkpoint: dict[str, Any]) -> None:
    _hide(checkpoint, "name")


def keep_group_names(optimizer: Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Before the load of another library's optimizer, which replaces its groups with the saved ones."""
    groups = list(checkpoint.get("param_groups", ()))
    for number, (own, saved) in enumerate(zip(optimizer.param_groups, groups)):
        if "name" in own and is_unsaved(saved.get("name", unsaved())):
            groups[number] = {**saved, "name": own["name"]}
    return {**checkpoint, "param_groups": groups}


def _hide(checkpoint: dict[str, Any], key: str) -> None:
    """For a key that is never restored, and that would make an earlier release's checkpoint fail to load."""
    if is_for_distributed_helper() or is_for_distributed_load() or is_for_distributed_wrapper():
        for group in checkpoint["param_groups"]:
            if key in group:
                group[key] = unsaved()


def joined_checkpoint(members: Sequence[Optimizer], groups: Sequence[Group]) -> dict[str, Any]:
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
