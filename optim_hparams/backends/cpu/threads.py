"""Running a kernel on several threads: torch's own OpenMP team where there is one, else a pool."""

from __future__ import annotations

import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..._torch import LIBRARY_PATH

Kernel: Any = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # calls through it release the GIL
_FORKED_WITHOUT_EXEC = 0x40  # among a Linux process's flags


@functools.cache
def _openmp_parallel() -> Any:
    """Sharing torch's team avoids a second set of threads that spin while the first one works."""
    try:
        parallel = ctypes.CDLL(LIBRARY_PATH).GOMP_parallel  # found through torch's own dependencies
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [Kernel, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


@functools.cache
def _was_forked(process: int) -> bool:
    """The system is asked, since the fork may have come before this module was imported."""
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return True  # the pool is safe either way
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool per process: threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="optim_hparams")


def run(kernel: Kernel, request: Any, threads: int) -> None:
    """Call `kernel(request)` on `threads` threads and wait for all of them."""
    if threads == 1:
        kernel(request)
    # After a fork, OpenMP would wait for ever for its parent's threads.
    elif not _was_forked(os.getpid()) and (parallel := _openmp_parallel()):
        parallel(kernel, request, threads, 0)
    else:
        helpers = [_pool(os.getpid()).submit(kernel, request) for _ in range(threads - 1)]
        try:
            kernel(request)
        finally:  # also on Ctrl-C: the request's memory must outlive its threads
            for helper in helpers:
                helper.result()
