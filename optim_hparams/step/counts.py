"""Reading and raising many step counts at once.

Each count is an ordinary fp32 tensor on the CPU, so that users can share, free or edit it as they can torch's. A torch
call for each would take longer than the update of a small tensor, so NumPy reaches them through their addresses.
"""

from __future__ import annotations

import numpy as np

from ..params.state import FP32_COUNTS_BELOW


class Counts:
    """The addresses must have been checked in this step."""

    def __init__(self, addresses: np.ndarray, itemsize: int) -> None:
        first = int(addresses.min())
        self._indices = (addresses - first) // itemsize
        self.limit = FP32_COUNTS_BELOW if itemsize == 4 else np.inf
        # An array that spans all the counts. Only they are touched.
        shape = (int(self._indices.max()) + 1,)
        self.__array_interface__ = {"data": (first, False), "shape": shape, "typestr": f"=f{itemsize}", "version": 3}

    def read(self) -> np.ndarray:
        return np.asarray(self)[self._indices].astype(np.float64)

    def add_one(self, which: list[int] | slice) -> None:
        np.asarray(self)[self._indices[which]] += 1
