"""The `cpu` back end: a Numba kernel, vectorised and threaded, called once for all tensors."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable

import numpy as np
import torch

from ...compiler.program import Pass
from ...rules.value import Per
from ..addresses import FIRST_CHUNK, KernelBackend
from ..batch import Batch, as_index
from ..ledger import Ledger
from . import cache, codegen, threads

_ELEMENTS_PER_THREAD = 16_384  # below this, waking another thread costs more than it saves


@functools.cache
def _c_library() -> tuple[ctypes.CDLL, int, int]:
    """The library, and the addresses of its functions that get and set a thread's floating-point modes."""
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    getter, setter = (ctypes.cast(f, ctypes.c_void_p).value or 0 for f in (library.fegetenv, library.fesetenv))
    return library, getter, setter


class CpuBackend(KernelBackend):
    name = "cpu"
    tile_columns = codegen.TILE_COLUMNS

    def chunk_size(self, walk: Pass) -> int:
        return 32_768

    def starter(self, walk: Pass, table: np.ndarray, batch: Batch, ledger: Ledger) -> Callable[[], None]:
        kernel, chunks = cache.kernel(codegen.source(walk)), int(table[-1, FIRST_CHUNK])
        useful_threads = max(1, min(chunks, int(batch.sizes(Per.ELEMENT).sum()) // _ELEMENTS_PER_THREAD))
        columns = [] if walk.is_tiled else [summed.into for summed in walk.sums]
        per_chunk, rows = np.empty((len(columns), chunks)), as_index(batch.slots)
        library, get_modes, set_modes = _c_library()
        modes = (ctypes.c_int64 * 16)()
        request = codegen.Request(
            0, chunks, table.ctypes.data, ledger.numbers.ctypes.data, per_chunk.ctypes.data,
            get_modes, set_modes, ctypes.addressof(modes),
        )  # fmt: skip

        def start() -> None:
            # torch.set_flush_denormal reaches only its own thread, so the others take this one's modes while they work.
            library.fegetenv(modes)
            words = (ctypes.c_int64 * len(request))(*request)
            threads.run(kernel, ctypes.addressof(words), min(torch.get_num_threads(), useful_threads))
            for column, sums in zip(columns, per_chunk):
                with np.errstate(all="ignore"):
                    ledger.numbers[rows, column] = np.add.reduceat(sums, table[:-1, FIRST_CHUNK])

        return start
