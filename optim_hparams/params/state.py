"""Creating a parameter's state, and converting state that is held in another way than its program needs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch import is_lazy_zero
from ..backends.batch import reduced_shape
from ..backends.memory import is_dense, repeats_elements, same_order
from ..compiler import storage
from ..compiler.averaging import OF_BUFFER
from ..compiler.program import HALF_DTYPES, StateLayout
from ..rules.rule import Group, Rule
from ..rules.value import Per
from .coded_state import CodedState, for_users
from .eight_bit import LEAST_FOR_8_BITS, check_eight_bit, decode, eight_bit_keys, encode, new_scales
from .operands import describe, has_values, local, require_memory
from .pinned import Pinned, Size
from .sharding import is_dtensor, placed_like, sharded_like

Layouts = Mapping[str, StateLayout]

IN_FP32 = "fp32_state"  # the key of a group that lists the positions of parameters which are exempt from 8-bit state
STORAGE_KEYS = ("rounding", "state_dtype", "offload", IN_FP32)  # a group's, which no checkpoint restores
STATE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "8bit": torch.uint8}
FP32_COUNTS_BELOW = 2**24


class Storage(NamedTuple):
    """How a group's weights are rounded, and how and where its state is held."""

    rounding: str
    state_dtype: str
    offload: bool
    in_fp32: frozenset[int] = frozenset()  # the ids of parameters that are exempt from 8-bit state

    def rounding_for(self, dtype: torch.dtype) -> str:
        """How a weight of this dtype is rounded. Only a 16-bit one has fewer bits than the arithmetic."""
        if dtype not in HALF_DTYPES:
            return "nearest"
        return "stochastic" if self.rounding == "auto" else self.rounding

    def dtype_for(self, param: Tensor) -> torch.dtype:
        """The real dtype of the parameter's state per element. uint8 stands for 8-bit state."""
        weight, option = local(param), self.state_dtype
        if param.is_complex() and option != "auto":
            raise ValueError(f"state_dtype={option} cannot hold the state of a complex parameter")
        if option == "8bit" and (param.numel() < LEAST_FOR_8_BITS or not is_dense(weight) or id(param) in self.in_fp32):
            return torch.float32
        if option != "auto":
            return STATE_DTYPES[option]
        return torch.float32 if weight.dtype in HALF_DTYPES else weight.dtype

    def offloads(self, param: Tensor) -> bool:
        if not self.offload or local(param).is_cpu or not has_values(local(param)):
            return False
        if is_dtensor(param):
            raise ValueError(
                "offload cannot take a sharded parameter, since a DTensor's shards lie on its mesh's devices. "
                "Use FSDP2's CPUOffloadPolicy, or 8-bit state"
            )
        if not param.is_cuda:
            raise ValueError(f"offload needs a CUDA or ROCm device, and it is on {param.device}")
        return True


def is_on_host(layout: StateLayout, param: Tensor, group: Group) -> bool:
    """Whether the state is offloaded. Its scales, if it has any, are not."""
    return layout.per == Per.ELEMENT and group["storage"].offloads(param)


def pinned_size(layout: StateLayout, param: Tensor) -> Size:
    return param.dtype if param.is_complex() else layout.dtype, param.numel()


def state_keys(layouts: Mapping[str, StateLayout]) -> list[str]:
    return [operand.name for name, layout in layouts.items() for operand in storage.operands(name, layout.dtype)]


def holds(state: Mapping[str, Any], name: str) -> bool:
    return state.get(name) is not None or eight_bit_keys(name)[0] in state


def steps_in(state: Mapping[str, Any], rule: Rule) -> float:
    """How many steps a parameter has taken. torch's SGD keeps no count, and needs only to know if it began."""
    if state.get("step") is None:
        return float(any(holds(state, name) for name in rule.states))
    if isinstance(state["step"], Tensor):
        require_memory(state["step"], "its step count")
    steps = float(state["step"])
    if not 0 <= steps < math.inf:
        raise ValueError(f"its step count is {steps}")
    return steps


def count_dtype(steps: float) -> torch.dtype:
    """fp32, as in torch, for as long as that can count."""
    return torch.float32 if steps < FP32_COUNTS_BELOW else torch.float64


def new_count(steps: float) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(steps, dtype=count_dtype(steps), device="cpu")


def state_shape(layout: StateLayout, shape: torch.Size, group: Group) -> tuple[int, ...]:
    if layout.shape is not None or layout.per is None:
        return tuple(layout.shape(group, shape))  # type: ignore[misc]
    if layout.per == Per.ELEMENT:
        return tuple(shape)
    sizes = enumerate(reduced_shape(shape, layout.per))
    return tuple(size for dim, size in sizes if layout.keepdim or layout.per.varies_along(dim, len(shape)))


def missing_count(rule: Rule, state: Mapping[str, Any]) -> dict[str, Tensor]:
    count, steps = state.get("step"), steps_in(state, rule)
    is_usable = (
        type(count) is Tensor and count.is_cpu and count.dtype == count_dtype(steps) and not count.is_inference()
    )
    return {} if is_usable else {"step": new_count(steps)}


def _sources(layouts: Layouts, param: Tensor, held: Group, group: Group) -> dict[str, Group]:
    """The states that must be made anew, each with the entries to make it from."""
    sources: dict[str, Group] = {}
    for name, layout in layouts.items():
        _check(name, layout, param, held, group)
        # Where it is there in both forms, the one that the step does not use has been assigned since.
        unused_keys = [name] if layout.dtype == torch.uint8 else eight_bit_keys(name)
        other_form = {key: held[key] for key in unused_keys if held.get(key) is not None}
        if other_form or not _fits(name, layout, param, held, group):
            sources[name] = other_form or held
    return sources


def wanted_on_host(layouts: Layouts, param: Tensor, state: Mapping[str, Any], group: Group) -> list[Size]:
    """What `missing_state` will take of its `pinned`."""
    on_host = {name: layout for name, layout in layouts.items() if is_on_host(layout, param, group)}
    return [pinned_size(on_host[name], param) for name in _sources(on_host, param, state, group)]


def missing_state(
    layouts: Layouts, param: Tensor, state: Mapping[str, Any], group: Group, pinned: Pinned
) -> dict[str, Any]:
    """The entries that `state` needs before a pass can run on it. None marks an entry to remove."""
    new: dict[str, Any] = {}
    for name, source in _sources(layouts, param, state, group).items():
        new |= dict.fromkeys(key for key in (name, *eight_bit_keys(name)) if key in state)
        new |= converted(name, layouts[name], param, source, group, pinned)
    return new


def store(new: Mapping[str, Any], param: Tensor, states: dict[Tensor, dict[str, Any]]) -> None:
    """Take in what `missing_state` gave."""
    state = states[param]
    for key, value in new.items():
        if isinstance(state, CodedState) and key in state.floats:
            del state.floats[key]
        if value is None:
            dict.pop(state, key, None)
        else:
            dict.__setitem__(state, key, value)
    states[param] = for_users(state, param)


def unread_keys(state: Mapping[Any, Any], layouts: Mapping[str, StateLayout]) -> list[Any]:
    """The keys that are no state of the optimizer's, under any setting."""
    known = {"step", *layouts, *(key for name in layouts for key in eight_bit_keys(name))}
    return [key for key in state if key not in known and not str(key).startswith(OF_BUFFER)]


def _check(name: str, layout: StateLayout, param: Tensor, state: Mapping[str, Any], group: Group) -> None:
    """Refuse state that cannot be converted."""
    codes, scales = eight_bit_keys(name)
    for key in (key for key in (name, codes) if state.get(key) is not None):
        value, shape = state[key], state_shape(layout, param.shape, group)
        if not isinstance(value, Tensor) or value.shape != shape:
            raise ValueError(
                f"it is {describe(param)}, but its state {key!r} is {describe(value)}. "
                "After resizing a parameter, resize its state too or delete it with `del optimizer.state[param]`"
            )
        if not is_lazy_zero(local(value)):
            require_memory(local(value), f"its state {key!r}")
    if codes in state:
        check_eight_bit(name, state)
        require_memory(state[scales], f"its state {scales!r}")


def _fits(name: str, layout: StateLayout, param: Tensor, state: Mapping[str, Any], group: Group) -> bool:
    """Whether the state can be used as it is."""
    weight = local(param)
    for operand in storage.operands(name, layout.dtype):
        held = local(state.get(operand.name))
        if held is None or (held.dtype, held.layout) != (operand.dtype, torch.strided):
            return False
        is_offloaded = is_on_host(layout, param, group) and not operand.per_block
        if not (held.is_cpu and held.is_pinned() if is_offloaded else held.device == weight.device):
            return False
        if held.is_neg() or held.is_inference() or is_lazy_zero(held):
            return False
        if operand.per_block or layout.per != Per.ELEMENT:
            is_in_order = held.is_contiguous()
        else:
            is_in_order = same_order(held, weight) if is_dense(weight) else not repeats_elements(held)
            is_in_order = is_in_order and held.shape == weight.shape
        if not is_in_order:
            return False
    return True


def converted(
    name: str, layout: StateLayout, param: Tensor, state: Mapping[str, Any], group: Group, pinned: Pinned
) -> dict[str, Tensor]:
    """New tensors for one state, with what `state` holds of it, or else its starting value."""
    keys = eight_bit_keys(name)

    def content() -> Any:
        return as_floats(name, state) if holds(state, name) else param if layout.start is None else layout.start

    with torch.inference_mode(False), torch.no_grad():  # so that the state can be changed in any mode
        if layout.dtype != torch.uint8:
            return {name: _filled(_empty(layout, param, group, pinned), content())}
        codes = _filled(_empty(layout, param, group, pinned), 0)
        scales = new_scales(local(param))
        held = state.get(keys[0]) if state.get(name) is None else None
        if type(held) is type(codes) is Tensor and same_order(held, codes):  # the blocks are the same
            codes.copy_(held), scales.copy_(state[keys[1]])
        elif holds(state, name) or layout.start != 0:
            encode(_filled(torch.empty_like(codes, dtype=torch.float32), content()), codes, scales)
        return dict(zip(keys, (codes, scales)))


def as_floats(name: str, state: Mapping[str, Any], dtype: torch.dtype = torch.float32) -> Tensor:
    """A state's values. 8-bit ones are decoded, which is exact in bf16 too."""
    value = state.get(name)
    return decode(*(state[key] for key in eight_bit_keys(name)), dtype) if value is None else value  # type: ignore[call-arg]


def _empty(layout: StateLayout, param: Tensor, group: Group, pinned: Pinned) -> Tensor:
    if is_on_host(layout, param, group):
        return pinned.like(param, pinned_size(layout, param)[0])
    if layout.per == Per.ELEMENT:
        return torch.empty_like(param, dtype=param.dtype if param.is_complex() else layout.dtype, requires_grad=False)
    whole, weight = state_shape(layout, param.shape, group), local(param)
    if layout.per is None or not is_dtensor(param):  # a state of its own shape is whole on every rank
        return weight.new_empty(whole, dtype=layout.dtype)
    shard = weight.new_empty(state_shape(layout, weight.shape, group), dtype=layout.dtype)
    return sharded_like(param, shard, whole, layout.per, layout.keepdim)


def _filled(state: Any, content: Any) -> Tensor:
    if not isinstance(content, Tensor):
        local(state).fill_(content)
        return state
    content = content.detach()
    if is_dtensor(state) and not is_dtensor(content):
        from torch.distributed.tensor import distribute_tensor

        content = distribute_tensor(content, state.device_mesh, state.placements)
    elif is_dtensor(content) and not is_dtensor(state):
        content = content.full_tensor()
    return state.copy_(content.to_dense() if content.is_sparse else placed_like(content, state))
