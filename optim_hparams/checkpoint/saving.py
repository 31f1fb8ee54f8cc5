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

from .._torch import is_flattened_by_fsdp1
from ..migrate.state_dicts import upgraded_group
from ..params.coded_state import as_stored
from ..params.eight_bit import eight_bit_keys, eight_bit_names
from ..params.pinned import apart_from_its_slab
from ..params.sharding import is_dtensor
from ..params.state import as_floats
from .format import CODE_ORDERS, MEMBER_EXTRAS, Group, forms_in

Order = tuple[int, ...] | None  # of a tensor's dimensions in memory, or None if it is contiguous


def fused_checkpoint(optimizer: Optimizer) -> dict[str, Any]:
    states = {key: as_stored(state) for key, state in optimizer.state.items()}
    for group in optimizer.param_groups:
        orders: dict[torch.Size, Order] = {}
        params = [param for param in group["params"] if isinstance(states.get(param), Mapping)]
        states.update({param: _without_slabs(_to_save(states[param], param, orders), param) for param in params})
        group["state_forms"] = forms_in(map(states.get, params))
        group[CODE_ORDERS] = tuple((tuple(shape), order) for shape, order in orders.items() if order is not None)
    bare = Optimizer.__new__(Optimizer)  # for torch's packing, without the optimizer's hooks
    bare.__setstate__({"defaults": {}, "state": states, "param_groups": optimizer.param_groups})
    return bare.state_dict()


def _to_save(state: Mapping[str, Any], param: Tensor, orders: dict[torch.Size, Order]) -> Mapping[str, Any]:
    """Codes whose blocks could not be found again become bf16, which holds the same values exactly.

    Those are the codes of shards, and any whose order is not the one that `orders` has noted for their shape.
    """
    if not (names := eight_bit_names(state)):
        return state
    saved = dict(state)
    for name in names:
        codes = saved[eight_bit_keys(name)[0]]
        order = None if codes.is_contiguous() else codes.dim_order()
        has_floats, is_shard = name in saved, is_dtensor(param) or is_flattened_by_fsdp1(param)
        if has_floats or is_shard or orders.setdefault(codes.shape, order) != order:
            saved[name] = as_floats(name, saved, torch.bfloat16)
            for key in eight_bit_keys(name):
                del saved[key]
    return saved


def _without_slabs(state: Mapping[str, Any], param: Tensor) -> Mapping[str, Any]:
    if not param.is_cuda:
        return state
    offloaded = [key for key, value in state.items() if type(value) is Tensor and value.is_cpu and value.is_pinned()]
    return {**state, **{key: apart_from_its_slab(state[key]) for key in offloaded}} if offloaded else state


def keep_group_names(optimizer: Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A hook that keeps the groups' names, since another library's load replaces its groups with the saved ones."""
    groups = list(checkpoint.get("param_groups", ()))
    for number, (live, saved) in enumerate(zip(optimizer.param_groups, groups)):
        groups[number] = upgraded_group(saved) | {key: live[key] for key in ("name",) if key in live}
    return {**checkpoint, "param_groups": groups}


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
            joined.setdefault(MEMBER_EXTRAS, {})[member_number] = saved
    return {**joined, "param_groups": [packed_groups[id(group)] for group in groups]}


@contextmanager
def alone(member: Optimizer) -> Iterator[None]:
    """Show a member only its own part of the state that it shares with others."""
    shared, param_ids = member.state, {id(param) for group in member.param_groups for param in group["params"]}
    mine = {key: value for key, value in shared.items() if not isinstance(key, Tensor) or id(key) in param_ids}
    member.state = defaultdict(dict, {key: copy.copy(value) for key, value in mine.items()})
    try:
        yield
    finally:
        member.state = shared
