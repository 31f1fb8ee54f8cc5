"""What binding has noted of some parameters, and confirming that it still holds.

Kernels write through addresses, so these checks are all that stands between a user's edit and a write out of bounds.
They run for every parameter at every step, which is why they work on whole columns with `map`, and not in Python loops.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import chain, repeat
from operator import eq, is_
from typing import Any

import numpy as np
from torch import Tensor, UntypedStorage

from .counts import Counts
from .guards import make_guard

COUNT_COLUMN, PARAM_COLUMN = 0, 1  # of `Roster.addresses`. The states follow.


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
    whole_shapes: np.ndarray  # the same, before any sharding
    sizes: np.ndarray
    addresses: np.ndarray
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
        return Counts(self.addresses[:, COUNT_COLUMN])

    @cached_property
    def _address_list(self) -> list[int]:
        return self.addresses.T.ravel().tolist()

    def are_placed_alike(self, grads: Sequence[Any]) -> np.ndarray:
        return _flags(map(eq, map(getattr, grads, repeat("placements"), repeat(None)), self.placements))

    def have_same_layouts(self, counts: Sequence[Any], columns: Sequence[Sequence[Any]]) -> np.ndarray:
        """`columns` are the gradients, the parameters and each state. They may hold anything."""
        is_same = _flags(map(is_, counts, self.counts))
        if self._column_guards and all(guard.check(*column) for guard, column in zip(self._column_guards, columns)):
            return is_same
        is_same &= _flags(map(type(self.guards[0]).check, self.guards, *columns))
        # A guard of a whole column is quicker, but worth making only for a roster that is used again.
        is_used_again = self._column_guards is not None
        self._column_guards = list(map(make_guard, columns)) if is_used_again and is_same.all() else []
        return is_same

    def have_same_addresses(self, columns: Sequence[Sequence[Tensor]]) -> np.ndarray | bool:
        """`columns` are the counts, the parameters and each state."""
        found = list(map(Tensor.data_ptr, chain(*columns)))
        if found == self._address_list:
            return True
        return (self.addresses == np.reshape(found, (len(columns), -1)).T).all(axis=1)

    def locate(self, grads: Sequence[Tensor]) -> tuple[np.ndarray, np.ndarray]:
        """The gradients' addresses, which are new at every step, and whether each has all its elements in memory."""
        room = map(UntypedStorage.nbytes, map(Tensor.untyped_storage, grads))
        found = chain(map(Tensor.data_ptr, grads), map(Tensor.storage_offset, grads), room)
        addresses, offsets, nbytes = np.fromiter(found, np.int64, 3 * len(grads)).reshape(3, -1)
        is_backed = (addresses != 0) & ((offsets + self.sizes) * grads[0].element_size() <= nbytes)
        return addresses, is_backed | (self.sizes == 0)


def _flags(values: Iterable[Any]) -> np.ndarray:
    return np.frombuffer(bytearray(values), bool)
