"""Other libraries' state as ours."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._torch import shard_of
from .entry import Group, State

# bitsandbytes has 256 values to a block, and had 2,048 before its version 0.44.
_BNB_BLOCKS = (256, 2048)
_BNB_HELPERS = ("qmap1", "qmap2", "absmax1", "absmax2")


def without(*keys: str) -> Callable[[State, Group], State]:
    """A converter that drops these keys, which no step reads."""
    return lambda state, group: {key: value for key, value in state.items() if key not in keys}


def with_the_groups_count(state: State, group: Group) -> State:
    return {**state, "step": group.get("step")}


def from_prodigyopt(state: State, group: Group) -> State:
    """prodigyopt flattens two of its states, and keeps first weights that are all 0 as one number."""
    shape = getattr(state.get("exp_avg_sq"), "shape", torch.Size())
    flat = {key: tensor for key in ("s", "p0") if isinstance(tensor := state.get(key), Tensor)}
    whole = {
        key: tensor.reshape(shape) if tensor.ndim else tensor.expand(shape)
        for key, tensor in flat.items()
        if not tensor.ndim or tensor.numel() == shape.numel()
    }
    return {**state, **whole}


def from_schedulefree(state: State, group: Group) -> State:
    return {**state, "step": group.get("k")}


def dequantized(state: State, group: Group) -> State:
    """torchao holds its moments in subclasses of tensors, which may be a DTensor's shards."""
    return {key: _dequantized(value) for key, value in state.items()}


def _dequantized(value: Any) -> Any:
    if not is_torchaos(value):
        return value
    if not hasattr(value, "to_local"):
        return value.dequantize(torch.float32)
    shard, layout = value.to_local().dequantize(torch.float32), {"shape": value.shape, "stride": value.stride()}
    return type(value).from_local(shard, value.device_mesh, value.placements, run_check=False, **layout)


def is_torchaos(value: Any) -> bool:
    return type(shard_of(value)).__module__.startswith("torchao.")


def unwrapped_bnb(state: State) -> dict[str, Any]:
    """bitsandbytes saves the moments in a mapping of their own, to hide them from FSDP. This takes them out."""
    inner = [value for key, value in state.items() if str(key).startswith("__bnb") and isinstance(value, Mapping)]
    return {
        key: value for entries in (state, *inner) for key, value in entries.items() if not str(key).startswith("__bnb")
    }


def from_bnb(first: str | tuple[str, str], second: str | None = None) -> Callable[[State, Group], State]:
    """Our names for its `state1` and `state2`. AdEMAMix keeps two moments in the first."""

    def read(state: State, group: Group) -> State:
        state = unwrapped_bnb(state)
        ours = {key: value for key, value in state.items() if key not in ("state1", "state2", *_BNB_HELPERS)}
        moments = _bnb_moments(state, "1", stacked=not isinstance(first, str))
        ours |= zip([first] if isinstance(first, str) else first, moments)
        return ours if second is None else {**ours, second: _bnb_moments(state, "2", stacked=False)[0]}

    return read


def _bnb_moments(state: State, number: str, stacked: bool) -> list[Tensor]:
    held, values, peaks = (state.get(name + number) for name in ("state", "qmap", "absmax"))
    if not isinstance(held, Tensor) or (stacked and held.shape[:1] != (2,)):
        raise ValueError(f"bitsandbytes' 'state{number}' is missing or damaged")
    moments = list(held) if stacked else [held]
    if held.dtype != torch.uint8:
        return moments
    if isinstance(values, Tensor) and isinstance(peaks, Tensor) and values.shape == (256,):
        for block in _BNB_BLOCKS:
            if peaks.numel() == len(moments) * -(-moments[0].numel() // block):
                pairs = zip(moments, peaks.view(len(moments), -1))
                return [_bnb_decoded(codes, values, scales, block) for codes, scales in pairs]
    raise ValueError(f"bitsandbytes' 'state{number}' lacks a 'qmap{number}' and an 'absmax{number}' that fit it")


def _bnb_decoded(codes: Tensor, values: Tensor, peaks: Tensor, block: int) -> Tensor:
    """A code picks one of 256 values, as a share of its block's peak."""
    shares = values.to(codes.device).index_select(0, codes.flatten().int())
    return shares.mul_(peaks.to(codes.device).repeat_interleave(block)[: len(shares)]).view(codes.shape)
