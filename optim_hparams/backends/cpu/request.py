"""What the host hands to a compiled kernel: an array of 64-bit words."""

from __future__ import annotations

from typing import NamedTuple

TILE_COLUMNS = 4096


class PassRequest(NamedTuple):
    """A pass's arguments. Threads share them, and count in the first two words. From `table` on, all are addresses."""

    next_chunk: int
    finished_chunks: int
    chunks: int
    tensors: int
    table: int
    ledger: int
    chunk_sums: int
    get_modes: int  # the C library's functions for a thread's floating-point modes
    set_modes: int
    modes: int  # those of the calling thread


class LedgerPassRequest(NamedTuple):
    ledger: int  # its address
    height: int
    width: int
    rows: int  # the address of the numbers of the rows to update
    row_count: int
