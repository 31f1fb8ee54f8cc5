"""A cache that is bounded by the number of tensors that its entries describe."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Entry = TypeVar("Entry")

# Enough for both settings of a switch, each with and without recording, or inside backward and outside it.
_TIMES_OVER = 4


class Recent(Generic[Entry]):
    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Entry, int]] = {}  # the latest used is last
        self._held = 0

    def get(self, key: Hashable, make: Callable[[], Entry], tensors: int, of_all: int) -> Entry:
        """The entry for `key`, which describes so many `tensors` `of_all` that the optimizer has."""
        known = self._entries.pop(key, None)
        if known is None:
            known = make(), max(tensors, 1)
            self._held += known[1]
            while self._entries and self._held > _TIMES_OVER * of_all:
                self._held -= self._entries.pop(next(iter(self._entries)))[1]
        self._entries[key] = known
        return known[0]
