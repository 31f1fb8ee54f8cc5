"""Reading many tensors' addresses and layouts in one native call, through torch's stable C interface.

From Python, those attributes cost more than the update itself when tensors are small.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.util
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from . import cache

ADDRESS, FINGERPRINT = range(2)  # the rows of a survey

# Each is `int32 aoti_torch_get_<name>(Tensor*, out*)`. The first fails for a tensor that has no plain storage.
_FACTS = ("storage_size", "storage_offset", "dtype", "device_type", "device_index", "dim")
_GETTERS = (*_FACTS, "sizes", "strides", "data_ptr")

# The words of a job. Getters write to _OUT; the _AT words are positions within a Python object.
_OUT, _COUNT, _OBJECTS, _SURVEY, _TYPE_AT, _HANDLE_AT, _TENSOR, _PARAMETER, _FIRST_GETTER = range(9)
_SIZES, _DATA_PTR = (_FIRST_GETTER + _GETTERS.index(name) for name in ("sizes", "data_ptr"))

# `dim` is the last fact, so _OUT still holds it when the loop over the facts ends. _COUNT ends as 0 on success.
_SOURCE = f"""
def kernel(address):
    job = pointer(address, int64)
    count, objects, survey = job[{_COUNT}], pointer(job[{_OBJECTS}], int64), pointer(job[{_SURVEY}], int64)
    for tensor in range(count):
        kind = pointer(objects[tensor], int64)[job[{_TYPE_AT}]]
        if kind != job[{_TENSOR}] and kind != job[{_PARAMETER}]:
            return
        survey[tensor] = pointer(objects[tensor], int64)[job[{_HANDLE_AT}]]
    for tensor in range(count):
        if tensor + 8 < count:
            for line in range(3):
                prefetch(survey[tensor + 8] + 64 * line)
            storage = pointer(survey[tensor + 4], int64)[2]  # a guess, which costs nothing if it is wrong
            prefetch(storage)
            prefetch(storage + 64)
        handle = job[{_SURVEY}] + 8 * tensor
        fingerprint = 0
        for getter in range({_FIRST_GETTER}, {_SIZES}):
            job[{_OUT}] = 0
            if call(job[getter], handle, address) != 0:
                return
            fingerprint = (fingerprint ^ (fingerprint >> 29) ^ job[{_OUT}]) * 0x2545F4914F6CDD1D + 1
        dimensions = job[{_OUT}]
        for getter in range({_SIZES}, {_DATA_PTR}):
            if call(job[getter], handle, address) != 0:
                return
            for dimension in range(dimensions):
                extent = pointer(job[{_OUT}], int64)[dimension]
                fingerprint = (fingerprint ^ (fingerprint >> 29) ^ extent) * 0x2545F4914F6CDD1D + 1
        if call(job[{_DATA_PTR}], handle, address) != 0:
            return
        survey[{ADDRESS} * count + tensor] = job[{_OUT}]
        survey[{FINGERPRINT} * count + tensor] = fingerprint
    job[{_COUNT}] = 0
"""


def _position_in(sample: Tensor, word: int) -> int:
    """Where the Python object holds `word`. It varies with the versions of Python and torch."""
    return list((ctypes.c_int64 * (Tensor.__basicsize__ // 8)).from_address(id(sample))).index(word)


class Surveyor:
    def __init__(self, sample: Tensor) -> None:
        library = ctypes.CDLL(torch._C.__file__)
        getters = (getattr(library, f"aoti_torch_get_{name}") for name in _GETTERS)
        self._job = np.zeros(_FIRST_GETTER + len(_GETTERS), np.int64)
        self._job[_TYPE_AT] = _position_in(sample, id(Tensor))
        self._job[_HANDLE_AT] = _position_in(sample, sample._cdata)  # a C++ Tensor is this one pointer
        self._job[[_TENSOR, _PARAMETER]] = id(Tensor), id(torch.nn.Parameter)
        self._job[_FIRST_GETTER:] = [ctypes.cast(getter, ctypes.c_void_p).value or 0 for getter in getters]
        # It keeps the GIL, so no other thread edits a tensor meanwhile.
        self._kernel = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(cache.kernel(_SOURCE))

    def __call__(self, tensors: Iterable[Tensor], count: int) -> np.ndarray | None:
        """Each tensor's address, and a 64-bit hash of everything else. None unless all are plain, strided tensors."""
        objects, survey = np.fromiter(tensors, object, count), np.empty((2, count), np.int64)
        job = self._job.copy()
        job[_COUNT:_TYPE_AT] = count, objects.ctypes.data, survey.ctypes.data
        self._kernel(job.ctypes.data)
        return None if job[_COUNT] else survey


@functools.cache
def surveyor() -> Surveyor | None:
    """None where it cannot be had (on Windows, say) or does not give what Python reads."""
    if importlib.util.find_spec("numba") is None:
        return None
    base = torch.zeros(3, 4, dtype=torch.float32, device="cpu")
    try:
        survey = Surveyor(base)
    except Exception:  # checks from Python take over: slower, and as strict
        return None
    samples = [base, base.view(torch.int32), base.view(4, 3), base.view(4, 3).t(), base[:2], base[1:], base.clone()]
    found = survey(samples, len(samples))
    if found is None or found[ADDRESS].tolist() != [sample.data_ptr() for sample in samples]:
        return None
    fingerprints = found[FINGERPRINT].tolist()
    return survey if fingerprints[0] == fingerprints[-1] and len(set(fingerprints)) == len(samples) - 1 else None
