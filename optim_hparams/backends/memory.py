"""What must be true of a tensor before a kernel may walk its memory from an address."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter


def is_plain(tensor: Tensor) -> bool:
    """Whether it has memory of its own that holds its values. A subclass or a meta tensor may not."""
    return type(tensor) in (Tensor, Parameter) and tensor.layout == torch.strided and not tensor.is_meta


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    return in_memory_order([tensor], tensor)[0].is_contiguous()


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
    extent = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    storage = tensor.untyped_storage()
    return (tensor.storage_offset() + extent) * tensor.element_size() <= storage.nbytes() and storage.data_ptr() != 0


def overlapping(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """For each range of bytes, whether it shares any with another."""
    order = np.flatnonzero(sizes)
    order = order[np.argsort(starts[order])]
    shared = np.zeros(len(sizes), dtype=bool)
    starts, stops = starts[order], (starts + sizes)[order]
    shared[order[1:]] = starts[1:] < np.maximum.accumulate(stops)[:-1]
    shared[order[:-1]] |= stops[:-1] > starts[1:]
    return shared


def in_memory_order(tensors: Sequence[Tensor], model: Tensor) -> Sequence[Tensor]:
    """Views whose elements are numbered as the kernels number `model`'s."""
    if model.is_contiguous():
        return tensors
    order = sorted(range(model.ndim), key=model.stride, reverse=True)
    return [tensor.permute(order) for tensor in tensors]
