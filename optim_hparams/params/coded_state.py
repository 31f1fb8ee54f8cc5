"""A parameter's state in 8 bits or in host memory, which users read, edit and move as ordinary tensors."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .._torch import is_held_by_torch, shares_storage
from ..backends.memory import is_dense
from ..compiler.rounding import seeds_for
from .eight_bit import are_sound, decode, eight_bit_keys, eight_bit_names, encode
from .operands import has_values, local

if TYPE_CHECKING:
    _Dict = dict[str, Any]
else:

    class _Dict(MutableMapping, dict):
        """A dict whose `get`, `items` and the rest go through a subclass's `__getitem__` and its like."""


@dataclass
class _Floats:
    """A state that has been read or assigned. The user may edit it at any time."""

    tensor: Any
    decoded_from: tuple[Tensor, Tensor] | None  # copies of the codes and scales, to tell whether it has been edited

    def is_edited(self) -> bool:
        if self.decoded_from is None:
            return True
        now, before = local(self.tensor), local(decode(*self.decoded_from))
        if (now.shape, now.dtype, now.device) != (before.shape, before.dtype, before.device):
            return True
        return has_values(now) and not torch.equal(now.view(torch.int32), before.view(torch.int32))

    def is_in_use(self) -> bool:
        """Whether anything else holds the tensor, or a view of its memory."""
        if not isinstance(self.tensor, Tensor):
            return False
        if is_held_by_torch(self.tensor):
            return True
        reference, self.tensor = weakref.ref(self.tensor), self.tensor.data  # the same memory, in a new object
        if (held := reference()) is not None:
            self.tensor = held
        return held is not None or shares_storage(local(self.tensor))


class CodedState(_Dict):
    """A parameter's state that stores 8-bit codes or host tensors, and shows them as ordinary tensors.

    Reading `exp_avg` decodes it into a real tensor. Edits of that are encoded at the next step or save, or once it has
    been dropped and other parameters' states are read. While it is in use, each step brings it up to date.
    A GPU's tensor that is assigned in place of an offloaded one is copied to the host, since trainers move all state.

    Attributes:
        floats: Those that are decoded now, by name.
    """

    def __init__(self, entries: Mapping[str, Any] = {}) -> None:
        self.floats: dict[str, _Floats] = {}
        self._encodings = 0.0, 0  # the step at which an edit was last encoded, and how many were at that step
        names = eight_bit_names(entries)
        dict.update(self, {key: value for key, value in entries.items() if key not in names})
        self.update({name: entries[name] for name in names if entries.get(name) is not None})

    def stored(self) -> dict[str, Any]:
        """The entries that kernels use, with every edit encoded."""
        self.encode_edits()
        return dict(dict.items(self))

    def _coded(self, name: object) -> tuple[Tensor, Tensor] | None:
        if not isinstance(name, str) or dict.__contains__(self, name):
            return None
        codes, scales = (dict.get(self, key) for key in eight_bit_keys(name))
        return None if codes is None or scales is None else (codes, scales)

    def __getitem__(self, key: str) -> Any:
        if key not in self.floats:
            if (coded := self._coded(key)) is None:
                return dict.__getitem__(self, key)
            _decoded_states.add(self)
            with torch.inference_mode(False):
                self.floats[key] = _Floats(decode(*coded), (coded[0].clone(), coded[1].clone()))
        return self.floats[key].tensor

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self.floats and self._coded(key) is None:
            for name in [name for name in self.floats if key in eight_bit_keys(name)]:
                if dict.get(self, key) is not value and not self.floats[name].is_edited():
                    del self.floats[name]  # the new codes outdate them
            old = dict.get(self, key)
            dict.__setitem__(self, key, old.detach().copy_(value) if _goes_back_to_host(old, value) else value)  # type: ignore[union-attr]
        elif key not in self.floats or self.floats[key].tensor is not value:
            _decoded_states.add(self)
            self.floats[key] = _Floats(value, None)

    def __delitem__(self, key: str) -> None:
        stored_keys = [key] if self._coded(key) is None else eight_bit_keys(key)
        if self.floats.pop(key, None) is None or len(stored_keys) > 1:
            for stored_key in stored_keys:
                dict.__delitem__(self, stored_key)

    def __contains__(self, key: object) -> bool:
        return dict.__contains__(self, key) or key in self.floats or self._coded(key) is not None

    def __iter__(self) -> Iterator[str]:
        stored = dict(dict.items(self))
        return iter({**dict.fromkeys([*eight_bit_names(stored), *self.floats]), **stored})

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> Any:
        return CodedState, (self.stored(),)

    def clear(self) -> None:
        self.floats.clear()
        dict.clear(self)

    def encode_edits(self, only_dropped: bool = False) -> None:
        """Store the user's edits in the codes, and let go of the floats that nobody uses."""
        for name, floats in list(self.floats.items()):
            if (is_in_use := floats.is_in_use()) and only_dropped:
                continue
            if is_edited := floats.is_edited():
                self._encode(name, floats)
            if not is_in_use:
                self.floats.pop(name, None)
            elif is_edited and name in self.floats:
                self._follow_codes(name)

    def _encode(self, name: str, floats: _Floats) -> None:
        tensor, coded = floats.tensor, self._coded(name)
        if coded is None or not are_sound(*coded) or not _fits(tensor, coded[0]):
            # It has been resized, say. The next step checks it against its parameter, and encodes it anew.
            del self.floats[name]
            for key in eight_bit_keys(name):
                dict.pop(self, key, None)
            dict.__setitem__(self, name, tensor)
            return
        step = float(dict.get(self, "step", 0))
        self._encodings = step, self._encodings[1] + 1 if self._encodings[0] == step else 0
        seed = seeds_for(np.zeros(1, np.uint64), np.array([self._encodings[1]]), np.array([step]))
        with torch.inference_mode(False), torch.no_grad():
            encode(torch.empty_like(coded[0], dtype=torch.float32).copy_(tensor), *coded, seed=int(seed[0]))

    def follow_step(self) -> None:
        """Give the floats that are in use the values that a step has just left in the codes."""
        for name in list(self.floats):
            self._follow_codes(name)

    def _follow_codes(self, name: str) -> None:
        floats, coded = self.floats[name], self._coded(name)
        if coded is None or floats.tensor.is_inference() or not is_dense(local(floats.tensor)):
            del self.floats[name]
            return
        floats.tensor.data.copy_(decode(*coded))
        floats.decoded_from = coded[0].clone(), coded[1].clone()


def _goes_back_to_host(old: Any, new: Any) -> bool:
    is_alike = type(old) is type(new) is Tensor and (old.shape, old.dtype) == (new.shape, new.dtype)
    return is_alike and new.is_cuda and old.is_cpu and old.is_pinned()


def _fits(floats: Any, codes: Tensor) -> bool:
    is_alike = isinstance(floats, Tensor) and type(floats.data) is type(codes) and floats.layout == torch.strided
    return is_alike and floats.shape == codes.shape and floats.is_floating_point()


class _DecodedStates:
    """The states that are decoded now. A walk over all states leaves only its last two decoded."""

    def __init__(self) -> None:
        self._states: dict[int, weakref.ref[CodedState]] = {}  # the latest is last
        self._look_again_at = 0
        self._lock = threading.RLock()

    def add(self, state: CodedState) -> None:
        with self._lock:
            self._states.pop(id(state), None)
            if len(self._states) >= self._look_again_at:
                for key, reference in list(self._states.items())[:-1]:
                    if (earlier := reference()) is not None:
                        earlier.encode_edits(only_dropped=True)
                    if earlier is None or not earlier.floats:
                        del self._states[key]
                # Someone who keeps many tensors must not pay for a look at all of them each time.
                self._look_again_at = len(self._states) * 9 // 8
            self._look_again_at -= 1
            self._states[id(state)] = weakref.ref(state)


_decoded_states = _DecodedStates()


def as_stored(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Any state, as kernels and checkpoints see it."""
    return state.stored() if isinstance(state, CodedState) else state


def for_users(stored: dict[str, Any], param: Any) -> dict[str, Any]:
    """The reverse of `as_stored`."""
    if type(stored) is not dict:
        return stored
    on_host = (value for value in stored.values() if type(value) is Tensor and value.is_cpu and value.ndim)
    is_offloaded = isinstance(param, Tensor) and param.is_cuda and any(value.is_pinned() for value in on_host)
    return CodedState(stored) if is_offloaded or eight_bit_names(stored) else stored
