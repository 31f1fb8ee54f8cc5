"""The `cpu` back end: kernels in LLVM vector code, each called once for all tensors, on torch's threads."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable

import numpy as np
import torch

from ...compiler.program import LedgerPass, Pass
from ...rules.value import Per
from ..addresses import FIRST_CHUNK, KernelBackend
from ..batch import Batch, Launch, Tensors
from ..ledger import Ledger
from . import jit, ledger_passes, passes, threads
from .request import TILE_COLUMNS, LedgerPassRequest, PassRequest

_ELEMENTS_PER_THREAD = 16_384  # below this, waking another thread costs more than it saves
_C_LIBRARY = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)


class CpuBackend(KernelBackend):
    name = "cpu"
    tile_columns = TILE_COLUMNS

    def __init__(self) -> None:
        self._compiled = functools.cache(_compile)

    def chunk_size(self, kernel_pass: Pass) -> int:
        return 32_768

    def starter(self, kernel_pass: Pass, table: np.ndarray, batch: Batch, ledger: Ledger) -> Callable[[], None]:
        kernel, chunks = self._compiled(kernel_pass), int(table[-1, FIRST_CHUNK])
        useful_threads = max(1, min(chunks, int(batch.sizes(Per.ELEMENT).sum()) // _ELEMENTS_PER_THREAD))
        arrays = table, ledger.numbers, np.empty((len(kernel_pass.sums), chunks))
        modes, get_modes = (ctypes.c_int64 * 16)(), _C_LIBRARY.fegetenv
        functions = (ctypes.cast(each, ctypes.c_void_p).value or 0 for each in (get_modes, _C_LIBRARY.fesetenv))
        addresses = *(array.ctypes.data for array in arrays), *functions, ctypes.addressof(modes)
        request = _as_words(PassRequest(0, 0, chunks, len(table) - 1, *addresses), arrays)

        def start() -> None:
            get_modes(modes)
            request[0] = request[1] = 0
            threads.run(kernel, request, min(torch.get_num_threads(), useful_threads))

        return start

    def prepare_ledger_pass(self, ledger_pass: LedgerPass, rows: np.ndarray, ledger: Ledger) -> Launch:
        arrays = numbers, rows = ledger.numbers, rows.astype(np.int64)
        request = LedgerPassRequest(numbers.ctypes.data, len(numbers), numbers.shape[1], rows.ctypes.data, len(rows))
        return _LedgerPassLaunch(self._compiled(ledger_pass), _as_words(request, arrays))


class _LedgerPassLaunch(Launch):
    def __init__(self, kernel: threads.Kernel, request: ctypes.Array[ctypes.c_int64]) -> None:
        self._kernel, self._request = kernel, request

    def run(self, tensors: Tensors) -> None:
        self._kernel(self._request)


def _compile(kernel: Pass | LedgerPass) -> threads.Kernel:
    source = passes.source(kernel, jit.register_lanes()) if isinstance(kernel, Pass) else ledger_passes.source(kernel)
    return threads.Kernel(jit.address_of(source))


def _as_words(request: tuple[int, ...], arrays: object) -> ctypes.Array[ctypes.c_int64]:
    """The request as an array of words, which keeps alive the `arrays` whose addresses it holds."""
    words = (ctypes.c_int64 * len(request))(*request)
    words.arrays = arrays  # type: ignore[attr-defined]
    return words
