"""Parameters that one kernel can take together, and checking that their tensors are still as they were bound.

Kernels write through addresses, so these checks are all that stands between a user's edit and a write out of bounds.
They run for every parameter at every step, so they go through whole lists with `map`, and not in Python loops.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import chain, compress, repeat
from operator import add, eq, itemgetter, le, mul
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from .._torch import shards_of
from ..backends.devices import abilities_of, place_without_address
from ..compiler.program import GRAD, PARAM, Program
from ..params.coded_state import CodedState, as_stored
from ..params.operands import local
from ..params.state import FP32_COUNTS_BELOW, state_keys

COUNT = "step"  # the state that counts a parameter's steps

Tensors = dict[str, Sequence[Any]]  # under the name of each operand and of the count, one for every parameter
State = Mapping[Tensor, dict[str, Any]]
NewState = dict[int, dict[str, Any]]  # by position: the entries that a step is to store. None removes an entry

_NO_STATE: dict[str, Any] = {}


@dataclass(frozen=True)
class BucketKey:
    """What a bucket's parameters have in common."""

    program: Program
    checked_for: Program  # the one that they were bound with, before any switch flipped
    device: torch.device
    count_dtype: torch.dtype
    obstacle: str | None  # why no kernel can take them
    is_guarded: bool  # if not, they are bound anew at every step
    is_sharded: bool
    is_offloaded: bool
    is_held: bool  # at lr_mult 0, a parameter gets its state and no update

    @cached_property
    def state_keys(self) -> list[str]:
        return state_keys(self.checked_for.states)

    @cached_property
    def written(self) -> list[str]:
        """The names of what a step writes, in the order of `Bucket.addresses`."""
        return [PARAM, COUNT, *self.state_keys]

    @cached_property
    def has_codes(self) -> bool:
        return any(layout.dtype == torch.uint8 for layout in self.checked_for.states.values())

    @cached_property
    def locate(self) -> Callable[[Tensor], int]:
        """Gives a tensor's address, or what stands for one."""
        return Tensor.data_ptr if abilities_of(self.device).has_addresses else place_without_address

    def can_switch_to(self, program: Program) -> bool:
        """Whether what was checked at binding is enough for `program` too."""
        known = self.checked_for
        return (
            set(state_keys(program.states)) <= set(self.state_keys)
            and (program.variant.ndim is None or known.variant.ndim is not None)
            and (known.needs_matrix_order or not program.needs_matrix_order)
        )


@dataclass(eq=False)
class Bucket:
    """Each array has a row for each parameter, with what binding noted of it. No gradient or state is kept alive."""

    key: BucketKey
    positions: np.ndarray  # in the optimizer
    params: np.ndarray
    groups: np.ndarray  # the number of each one's group
    guards: np.ndarray  # of the gradient and of what is written
    placements: np.ndarray
    shapes: np.ndarray  # as stacks of matrices
    whole_shapes: np.ndarray  # as tuples, before any sharding
    sizes: np.ndarray
    key_counts: np.ndarray  # of each one's state
    addresses: np.ndarray

    def part(self, rows: Any, key: BucketKey | None = None) -> Bucket:
        return Bucket(key or self.key, *(getattr(self, array.name)[rows] for array in fields(self)[1:]))

    @cached_property
    def param_list(self) -> list[Tensor]:
        return self.params.tolist()

    @cached_property
    def _expected(self) -> tuple[Any, ...]:
        """What binding noted, as lists, which are quicker to compare and to go through."""
        addresses = self.addresses[:, : len(self.key.written)].T.ravel()
        getters = list(map(itemgetter, self.key.written[1:]))
        return getters, self.key_counts.tolist(), self.guards.tolist(), addresses.tolist(), self.sizes.tolist()

    def tensors_if_unchanged(self, grads: Sequence[Any], state: State) -> tuple[Tensors, list[int]] | None:
        """The local tensors and the gradients' addresses, if all have the layouts and addresses that were bound."""
        if not self.key.is_guarded:
            return None
        getters, key_counts, guards, addresses, sizes = self._expected
        states = list(map(state.get, self.param_list, repeat(_NO_STATE)))
        if self.key.has_codes and not all(map(isinstance, states, repeat(CodedState))):
            return None
        if self.key.has_codes or self.key.is_offloaded:
            states = list(map(as_stored, states))  # type: ignore[arg-type]
        if list(map(len, states)) != key_counts:
            return None
        try:
            written = [self.param_list, *[list(map(getter, states)) for getter in getters]]
        except KeyError:
            return None
        if self.key.is_sharded:
            if not all(map(eq, map(getattr, grads, repeat("placements"), repeat(None)), self.placements)):
                return None
            grads, *written = map(shards_of, [grads, *written])
        # Only after the guards are they known to be tensors.
        if not all(map(type(guards[0]).check, guards, grads, *written)):
            return None
        locate, (weights, counts, *moments) = self.key.locate, written
        if [*map(locate, weights), *map(Tensor.data_ptr, counts), *map(locate, chain(*moments))] != addresses:
            return None
        grad_addresses = list(map(locate, grads))  # which are new at every step
        if locate is not place_without_address and not _are_in_memory(grads, grad_addresses, sizes):
            return None
        return dict(zip(self.key.written, written), **{GRAD: grads}), grad_addresses

    def tensors_as_bound(self, grads: Sequence[Any], state: State, new_state: NewState) -> Tensors:
        """The local tensors, when each parameter has just been checked or bound."""
        pairs = zip(self.param_list, self.positions.tolist())
        states = [{**as_stored(state.get(param, _NO_STATE)), **new_state.get(n, _NO_STATE)} for param, n in pairs]
        found = {GRAD: grads, PARAM: self.param_list} | {
            key: map(itemgetter(key), states) for key in self.key.written[1:]
        }
        return {name: list(map(local, tensors)) for name, tensors in found.items()}

    def changed(self, grads: Sequence[Any], state: State) -> list[int]:
        """The positions of the parameters that are not as they were bound. They are found by halving."""
        if self.tensors_if_unchanged(grads, state) is not None:
            return []
        if len(grads) == 1 or not self.key.is_guarded:
            return self.positions.tolist()
        halves = slice(len(grads) // 2), slice(len(grads) // 2, None)
        return [position for half in halves for position in self.part(half).changed(grads[half], state)]

    @cached_property
    def counts(self) -> Counts:
        return Counts(self.addresses[:, self.key.written.index(COUNT)], self.groups, self.key.count_dtype)


def _are_in_memory(grads: Sequence[Tensor], addresses: list[int], sizes: list[int]) -> bool:
    """Whether each storage still holds all of its gradient's elements. An empty gradient needs none."""
    needed = map(mul, map(add, map(Tensor.storage_offset, grads), sizes), repeat(grads[0].itemsize))
    fits = map(le, needed, map(UntypedStorage.nbytes, map(Tensor.untyped_storage, grads)))
    return all(compress(addresses, sizes)) and all(compress(fits, sizes))


class Counts:
    """Reading and raising many step counts at once. Their addresses must have been checked in this step.

    Each count is an ordinary tensor on the CPU, so that users can share, free or edit it as they can torch's. A torch
    call for each would take longer than the update of a small tensor, so NumPy reaches them through their addresses.

    Attributes:
        values: As `read` last found them.
        distinct_index: For each parameter, its place in what `read` last gave.
    """

    def __init__(self, addresses: np.ndarray, groups: np.ndarray, dtype: torch.dtype) -> None:
        first = int(addresses.min())
        self._indices, self._groups = (addresses - first) // dtype.itemsize, groups
        self._limit = FP32_COUNTS_BELOW if dtype == torch.float32 else np.inf
        # An array that spans all the counts. Only they are touched.
        span = {"data": (first, False), "shape": (int(self._indices.max()) + 1,), "typestr": f"=f{dtype.itemsize}"}
        self._memory = np.asarray(SimpleNamespace(__array_interface__={**span, "version": 3}))
        self._leaders: np.ndarray | None = None  # for each parameter, the first that had its group and count

    def read(self) -> list[tuple[int, int | None]]:
        """The distinct pairs of a group's number and the coming step's. That is None if the count is not valid."""
        values = self.values = self._memory[self._indices]
        if self._leaders is None or values.take(self._leaders).tobytes() != values.tobytes():
            pairs = self._groups + 1j * np.nan_to_num(values, nan=-1, posinf=-1, neginf=-1)
            _, self._firsts, self.distinct_index = np.unique(pairs, return_index=True, return_inverse=True)
            self._leaders, self._first_groups = self._firsts[self.distinct_index], self._groups[self._firsts].tolist()
        found = zip(self._first_groups, values.take(self._firsts).tolist())
        return [(group, int(count) + 1 if 0 <= count < self._limit else None) for group, count in found]

    def add_one(self, which: list[int] | slice) -> None:
        # Never `put`, which may copy all the memory between the counts.
        self._memory[self._indices[which]] = self.values[which] + 1
