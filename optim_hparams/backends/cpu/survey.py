"""Reading many tensors' addresses and layouts in one native call, through torch's stable C interface.

From Python, those attributes cost more than the update itself when tensors are small.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.util
from collections.abc import Sequence
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from . import cache

HANDLE, ADDRESS, FINGERPRINT = range(3)  # the rows of a survey

# Each is `int32 aoti_torch_get_<name>(Tensor*, out*)`. The first fails for a tensor that has no plain storage.
_FACTS = ("storage_size", "storage_offset", "dtype", "device_type", "device_index", "dim")
_GETTERS = (*_FACTS, "sizes", "strides", "data_ptr")
_FIRST_GETTER = 3

# The job holds a word for the getters to write to, the count, the survey's address, and then the getters.
# `dim` is the last fact, so the word still holds it when the loop over the facts ends.
_SOURCE = f"""
def kernel(address):
    job = pointer(address, int64)
    count, survey = job[1], pointer(job[2], int64)
    for tensor in range(count):
        if tensor + 8 < count:
            for line in range(3):
                prefetch(survey[tensor + 8] + 64 * line)
            storage = pointer(survey[tensor + 4], int64)[2]  # a guess, which costs nothing if it is wrong
            prefetch(storage)
            prefetch(storage + 64)
        handle = job[2] + 8 * tensor
        fingerprint = 0
        for getter in range({_FIRST_GETTER}, {_FIRST_GETTER + len(_FACTS)}):
            job[0] = 0
            if call(job[getter], handle, address) != 0:
                job[1] = -1
                return
            fingerprint = (fingerprint ^ (fingerprint >> 29) ^ job[0]) * 0x2545F4914F6CDD1D + 1
        dimensions = job[0]
        for getter in range({_FIRST_GETTER + len(_FACTS)}, {_FIRST_GETTER + len(_GETTERS)}):
            if call(job[getter], handle, address) != 0:
                job[1] = -1
                return
            if getter < {_FIRST_GETTER + len(_GETTERS) - 1}:
                for dimension in range(dimensions):
                    extent = pointer(job[0], int64)[dimension]
                    fingerprint = (fingerprint ^ (fingerprint >> 29) ^ extent) * 0x2545F4914F6CDD1D + 1
        survey[{ADDRESS} * count + tensor] = job[0]
        survey[{FINGERPRINT} * count + tensor] = fingerprint
"""

_PLAIN = {Tensor, torch.nn.Parameter}
_get_implementation = attrgetter("_cdata")  # a C++ Tensor is this one pointer


class Surveyor:
    def __init__(self) -> None:
        library = ctypes.CDLL(torch._C.__file__)
        getters = (getattr(library, f"aoti_torch_get_{name}") for name in _GETTERS)
        self._job = np.array([0, 0, 0, *(ctypes.cast(getter, ctypes.c_void_p).value for getter in getters)], np.int64)
        # It keeps the GIL, so no other thread edits a tensor meanwhile.
        self._kernel = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(cache.kernel(_SOURCE))

    def __call__(self, tensors: Sequence[Tensor]) -> np.ndarray | None:
        """Each tensor's address, and a 64-bit hash of everything else. None unless all are plain, strided tensors."""
        if not _PLAIN.issuperset(map(type, tensors)):
            return None
        survey = np.empty((3, len(tensors)), np.int64)
        survey[HANDLE] = np.fromiter(map(_get_implementation, tensors), np.int64, len(tensors))
        job = self._job.copy()
        job[1:_FIRST_GETTER] = len(tensors), survey.ctypes.data
        self._kernel(job.ctypes.data)
        return survey if job[1] >= 0 else None


@functools.cache
def surveyor() -> Surveyor | None:
    """None where it cannot be had (on Windows, say) or does not give what Python reads."""
    if importlib.util.find_spec("numba") is None:
        return None
    try:
        survey = Surveyor()
    except Exception:  # checks from Python take over: slower, and as strict
        return None
    base = torch.zeros(3, 4, dtype=torch.float32, device="cpu")
    samples = [base, base.view(torch.int32), base.view(4, 3), base.view(4, 3).t(), base[:2], base[1:], base.clone()]
    found = survey(samples)
    if found is None or found[ADDRESS].tolist() != [sample.data_ptr() for sample in samples]:
        return None
    fingerprints = found[FINGERPRINT].tolist()
    return survey if fingerprints[0] == fingerprints[-1] and len(set(fingerprints)) == len(samples) - 1 else None
