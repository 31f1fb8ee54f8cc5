"""Memory that checks every access for alignment, bounds and races."""

from __future__ import annotations

import ctypes

import numpy as np

from .ptx import Array, Fault, Spans


class Memory:
    """Spans of host memory, with a stamp for each byte's last writer and last readers.

    A stamp holds a block, the number of barriers that it has passed, and a warp.
    Several warps or blocks have marks of their own.
    """

    WARPS, BLOCKS = 0xFF, -1

    def __init__(self, name: str, spans: Spans) -> None:
        self.name = name
        self.starts, self.stops = np.array(
            sorted(span for span in spans if span[1] > span[0]) or [(16, 16)], np.int64
        ).T
        self.origin = int(self.starts[0]) & -16
        self.bytes = np.frombuffer(
            (ctypes.c_uint8 * (int(self.stops.max()) + 15 - self.origin & -16)).from_address(self.origin), np.uint8
        )
        places = np.concatenate([[0], np.cumsum((self.stops - self.starts + 31) & -16)])
        self.to_stamps = places[:-1] - (self.starts & -16)
        self.writers, self.readers = np.zeros((2, places[-1]), np.int64)

    def _rows(self, addresses: Array, width: int) -> tuple[Array, Array]:
        span = np.searchsorted(self.starts, addresses, "right") - 1
        if (addresses % width).any():
            raise Fault(f"a misaligned {self.name} access of {width} bytes")
        if ((span < 0) | (addresses + width > self.stops[span])).any():
            raise Fault(f"a {self.name} access out of bounds")
        return (addresses - self.origin) // width, (addresses + self.to_stamps[span]) // width

    @staticmethod
    def _unordered(old: Array, new: Array) -> Array:
        difference = old ^ new
        return (old != 0) & (difference != 0) & ((difference >> 8 == 0) | (difference >> 32 != 0))

    def _stamp(self, table: Array, rows: Array, stamps: Array) -> None:
        old = table[rows]
        table[rows] = stamps
        for other in old, table[rows]:  # earlier accesses, then those of this same instruction
            if (clashes := self._unordered(other, stamps)).any():
                lanes, within = np.nonzero(clashes)
                table[rows[lanes], within] = np.where(
                    table[rows[lanes], within] == self.BLOCKS, self.BLOCKS, stamps[lanes, 0] | self.WARPS
                )
                lanes, within = np.nonzero(clashes & ((other ^ stamps) >> 32 != 0))
                table[rows[lanes], within] = self.BLOCKS

    def read(self, addresses: Array, width: int, stamps: Array) -> Array:
        rows, marks = self._rows(addresses, width)
        if self._unordered(self.writers.reshape(-1, width)[marks], stamps[:, None]).any():
            raise Fault(f"a race in {self.name} memory: a read after another warp's write")
        self._stamp(self.readers.reshape(-1, width), marks, stamps[:, None])
        return self.bytes.reshape(-1, width)[rows]

    def write(self, addresses: Array, data: Array, stamps: Array) -> None:
        width = data.shape[1]
        (rows, marks), memory = self._rows(addresses, width), self.bytes.reshape(-1, width)
        if self._unordered(self.readers.reshape(-1, width)[marks], stamps[:, None]).any():
            raise Fault(f"a race in {self.name} memory: a write after another warp's read")
        overwrites = self._unordered(self.writers.reshape(-1, width)[marks], stamps[:, None]) & (memory[rows] != data)
        memory[rows] = data
        if overwrites.any() or (memory[rows] != data).any():
            raise Fault(f"a race in {self.name} memory: two writes of different values")
        self._stamp(self.writers.reshape(-1, width), marks, stamps[:, None])
