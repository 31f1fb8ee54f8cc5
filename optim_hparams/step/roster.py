"""What binding has noted of some parameters, and confirming that it still holds.

Kernels write through addresses, so these checks are all that stands between a user's edit and a write out of bounds.
They run for every parameter at every step, which is why they work on whole columns with `map`, and not in Python loops.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import chain, count, repeat
from operator import eq, is_
from typing import Any

import numpy as np
from torch import Tensor, UntypedStorage

from .counts import Counts
from .guards import make_guard

COUNT_COLUMN, PARAM_COLUMN = 0, 1  # of `Roster.addresses`. The states follow.
_AT_ONCE = 256  # parameters whose tensors the processor can keep at hand from one check to the next


@dataclass(eq=False)
class Roster:
    """Each array has a row for each parameter. It keeps no gradient or moment alive."""

    positions: np.ndarray
    params: np.ndarray
    groups: np.ndarray  # the number of each one's group
    guards: np.ndarray  # of the gradient, the parameter and its states
    counts: np.ndarray  # the tensors that count their steps
    placements: np.ndarray
    shapes: np.ndarray  # as stacks of matrices
    whole_shapes: np.ndarray  # as tuples, before any sharding
    sizes: np.ndarray
    key_counts: np.ndarray  # of each one's state
    addresses: np.ndarray
    serial: int = field(default_factory=count().__next__, init=False)  # names it, without keeping it alive
    _column_guards: list[Any] | None = field(default=None, init=False)  # None until the first check

    def only(self, rows: Any) -> Roster:
        return Roster(*(getattr(self, own.name)[rows] for own in fields(self) if own.init))

    @cached_property
    def position_list(self) -> list[int]:
        return self.positions.tolist()

    @cached_property
    def param_list(self) -> list[Tensor]:
        return self.params.tolist()

    @cached_property
    def step_counts(self) -> Counts:
        return Counts(self.addresses[:, COUNT_COLUMN], self.counts[0].itemsize)

    @cached_property
    def _address_lists(self) -> list[list[int]]:
        return self.addresses.T.tolist()

    def are_placed_alike(self, grads: Sequence[Any]) -> np.ndarray:
        return _flags(map(eq, map(getattr, grads, repeat("placements"), repeat(None)), self.placements))

    def have_no_new_state(self, states: Sequence[dict[str, Any]], eight_bit_names: Sequence[str]) -> np.ndarray:
        """Whether no key has been added, and no 8-bit state's `Decoded` has been replaced."""
        is_same = np.fromiter(map(len, states), np.int64, len(states)) == self.key_counts
        for name in eight_bit_names:
            owners = map(getattr, map(dict.get, states, repeat(name)), repeat("owner"), repeat(None))
            is_same &= _flags(map(eq, owners, map(id, self.param_list)))
        return is_same

    def confirm(self, counts: list[Any], grads: list[Any], written: list[list[Any]]) -> tuple[np.ndarray, np.ndarray]:
        """A flag for each parameter, and their gradients' addresses. Nothing has changed if all flags are set.

        Otherwise those that are set must be confirmed again, without the others. `written` are the parameters and each
        state. Any of the lists may hold anything.
        """
        is_same = _flags(map(is_, counts, self.counts))
        if self._column_guards and is_same.all() and (found := self._by_column(counts, grads, written)):
            return found
        addresses = np.zeros(len(grads), np.int64)
        for start in range(0, len(grads), _AT_ONCE):
            rows = slice(start, start + _AT_ONCE)
            columns = [column[rows] for column in written]
            is_same[rows] &= _flags(map(type(self.guards[0]).check, self.guards[rows], grads[rows], *columns))
            if is_same[rows].all():  # only now are they known to be tensors
                is_same[rows], addresses[rows] = _locate(grads[rows], self.sizes[rows])
                now = np.fromiter(map(Tensor.data_ptr, chain(counts[rows], *columns)), np.int64)
                is_same[rows] &= (self.addresses[rows] == now.reshape(len(columns) + 1, -1).T).all(axis=1)
        # A guard of a whole column is quicker, but worth making only for a roster that is used again.
        is_used_again = self._column_guards is not None
        self._column_guards = list(map(make_guard, [grads, *written])) if is_used_again and is_same.all() else []
        return is_same, addresses

    def _by_column(
        self, counts: list[Tensor], grads: list[Any], written: list[list[Any]]
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Each column gets all its checks in a row, while the processor still has its tensors at hand."""
        (of_grads, *guards), (of_counts, *addresses) = self._column_guards or [], self._address_lists
        for guard, column, expected in zip(guards, written, addresses):
            if not guard.check(*column) or list(map(Tensor.data_ptr, column)) != expected:
                return None
        if list(map(Tensor.data_ptr, counts)) != of_counts or not of_grads.check(*grads):
            return None
        return _locate(grads, self.sizes)


def _locate(grads: Sequence[Tensor], sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whether each gradient has all its elements in memory, and their addresses, which are new at every step."""
    room = map(UntypedStorage.nbytes, map(Tensor.untyped_storage, grads))
    found = chain(map(Tensor.data_ptr, grads), map(Tensor.storage_offset, grads), room)
    addresses, offsets, nbytes = np.fromiter(found, np.int64, 3 * len(grads)).reshape(3, -1)
    is_backed = (addresses != 0) & ((offsets + sizes) * grads[0].element_size() <= nbytes)
    return is_backed | (sizes == 0), addresses


def _flags(values: Iterable[Any]) -> np.ndarray:
    return np.frombuffer(bytearray(values), bool)
