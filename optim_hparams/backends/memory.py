"""What must be true of a tensor before a kernel may walk its memory from an address."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()


def same_order(tensor: Tensor, model: Tensor) -> bool:
    """Whether two tensors of one shape lay their elements out alike."""
    if tensor.stride() == model.stride() or model.numel() == 0:
        return True
    return all(size == 1 or a == b for size, a, b in zip(model.shape, tensor.stride(), model.stride()))


def repeats_elements(tensor: Tensor) -> bool:
    """Whether it is an expanded view, which cannot be written."""
    return not tensor.is_contiguous() and any(n > 1 and step == 0 for n, step in zip(tensor.shape, tensor.stride()))


def is_backed(tensor: Tensor) -> bool:
    """Whether the storage still holds every element; sharding libraries shrink storages to free them."""
    if tensor.numel() == 0:
        return True
    if tensor.is_contiguous():
        extent = tensor.numel()
    else:
        extent = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    return (tensor.storage_offset() + extent) * tensor.element_size() <= tensor.untyped_storage().nbytes()


def overlapping(tensors: Sequence[Tensor]) -> np.ndarray:
    """For each dense tensor, whether it shares memory with another. Threads would race on those."""
    starts = np.array([tensor.data_ptr() for tensor in tensors], dtype=np.int64)
    sizes = np.array([tensor.nbytes for tensor in tensors], dtype=np.int64)
    order = np.flatnonzero(sizes)
    order = order[np.argsort(starts[order])]
    starts, stops = starts[order], (starts + sizes)[order]
    shared = np.zeros(len(tensors), dtype=bool)
    shared[order[1:]] = starts[1:] < np.maximum.accumulate(stops)[:-1]
    shared[order[:-1]] |= stops[:-1] > starts[1:]
    return shared
