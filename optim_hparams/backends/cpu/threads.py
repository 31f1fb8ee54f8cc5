"""Running a kernel on several threads: torch's own OpenMP team where there is one, else a pool."""

from __future__ import annotations

import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

_Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # calls through it release the GIL
_FORKED_WITHOUT_EXEC = 0x40  # among a Linux process's flags


@functools.cache
def _openmp_parallel() -> Any:
    """Sharing torch's team avoids a second set of threads that spin while the first one works."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel  # found through torch's own dependencies
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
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


def run(kernel: int, job: int, threads: int) -> None:
    """Call `kernel(job)` on `threads` threads and wait for all of them."""
    process = os.getpid()
    # After a fork, OpenMP would wait for ever for its parent's threads.
    if threads > 1 and not _was_forked(process) and (parallel := _openmp_parallel()):
        parallel(kernel, job, threads, 0)
        return
    worker = _Worker(kernel)
    helpers = [_pool(process).submit(worker, job) for _ in range(threads - 1)]
    try:
        worker(job)
    finally:  # also on Ctrl-C: the job's memory must outlive its threads
        for helper in helpers:
            helper.result()
