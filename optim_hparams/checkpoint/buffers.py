"""The averages of a model's buffers, which a checkpoint holds in one of the parameters' states."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._errors import brief
from ..compiler.averaging import OF_BUFFER
from ..migrate.state_dicts import is_not_saved
from ..params.naming import listing
from .format import Group
from .matching import match_buffers
from .restorer import LoadRequest


def take_buffer_averages(
    checkpoint: Mapping[str, Any], saved_groups: list[Group], request: LoadRequest
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The checkpoint without them, and copies of those that fit today's buffers, under today's keys."""
    states = dict(checkpoint["state"])
    saved: dict[str, Any] = {}
    for param, state in states.items():
        if isinstance(state, Mapping) and (keys := {key for key in state if str(key).startswith(OF_BUFFER)}):
            saved |= {key.removeprefix(OF_BUFFER): value for key in keys if not is_not_saved(value := state[key])}
            states[param] = {key: value for key, value in state.items() if key not in keys}
    for name, value in saved.items():
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            raise ValueError(f"the checkpoint's average of the buffer {name!r} is {brief(value)}, and holds no floats")

    averages = {}
    has_stepped = saved or any(states.values())
    if has_stepped and any(group.get("ema_decay") for group in saved_groups):  # otherwise they have fallen behind
        buffers = request.buffers
        matched = match_buffers(list(buffers), list(saved), request.rename).items()
        fitting = {name: old for name, old in matched if saved[old].shape == buffers[name].shape}
        averages = {OF_BUFFER + name: saved[old].to(buffers[name].device, copy=True) for name, old in fitting.items()}
        if lacking := [name for name in buffers if name not in fitting]:
            request.notes.append(f"the checkpoint has no average of the buffers {listing(lacking)}, which start afresh")
        elif dropped := sorted(saved.keys() - fitting.values()):
            request.notes.append(f"the checkpoint's averages of {listing(dropped)} belong to no buffer and are dropped")
    return {**checkpoint, "state": states}, averages
