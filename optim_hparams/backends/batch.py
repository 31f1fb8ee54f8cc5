"""What a back end is given, and what it provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compiler.program import Pass
from ..rules.value import Per

# A few float64 numbers for each tensor: an array on the host, where NumPy is quicker, or a tensor on a GPU.
Numbers = Any


class Batch(NamedTuple):
    """Tensors on one device that run a program together. They have been checked, and back ends trust them."""

    device: torch.device
    tensors: dict[str, Sequence[Tensor]]  # under each operand's name, one for every parameter
    shapes: np.ndarray  # for every parameter, the number of its matrices, and their rows and columns
    addresses: dict[str, np.ndarray]  # those that the checks have read already
    one_at_a_time: bool = False  # whether tensors may share memory, or be of kinds that do not mix

    def sizes(self, per: int) -> np.ndarray:
        """For every parameter, how many numbers a value with these axes has."""
        return axis_product(self.shapes, per)

    def addresses_of(self, name: str) -> np.ndarray:
        known = self.addresses.get(name)
        return np.fromiter(map(Tensor.data_ptr, self.tensors[name]), np.int64) if known is None else known

    def including(self, tensors: dict[str, Sequence[Tensor]]) -> Batch:
        return self._replace(tensors={**self.tensors, **tensors})

    def part(self, indices: list[int]) -> Batch:
        tensors = {name: [column[index] for index in indices] for name, column in self.tensors.items()}
        addresses = {name: column[indices] for name, column in self.addresses.items()}
        return Batch(self.device, dict(tensors), self.shapes[indices], addresses, self.one_at_a_time)


class Backend(ABC):
    name: ClassVar[str]
    keeps_numbers_on_device: ClassVar[bool] = False  # so that the host need not wait for a norm

    @abstractmethod
    def run(self, walk: Pass, batch: Batch, numbers: Numbers) -> list[Numbers]:
        """Run one pass, and give its sums. The result does not depend on the number of threads.

        `numbers` has a row for each tensor, or is None if the pass takes none. A tensor whose `PROCEED` is 0 is left
        alone. Sums per tensor are `Numbers`. Sums per row or column are one tensor, with all parameters end to end.
        """


def axis_product(shapes: np.ndarray, per: int) -> np.ndarray:
    return shapes[:, [axis for axis in range(3) if per >> (2 - axis) & 1]].prod(axis=1)


def matrix_shape(shape: Sequence[int]) -> tuple[int, int, int]:
    """A tensor as a stack of matrices. A vector is one row."""
    *leading, rows, columns = 1, 1, *shape
    return int(np.prod(leading, dtype=np.int64)), rows, columns


def reduced_shape(shape: Sequence[int], per: Per) -> list[int]:
    """The shape of a value `per` part of a tensor, such that it broadcasts against the tensor."""
    return [size if per.varies_along(dim, len(shape)) else 1 for dim, size in enumerate(shape)]


def ordered_sum(tensor: Tensor, dims: tuple[int, ...]) -> Tensor:
    """A sum that keeps its dimensions. On the CPU, torch's own would add in an order that depends on the threads."""
    if not dims:
        return tensor
    if not tensor.is_cpu or type(tensor) is not Tensor:
        return tensor.sum(dims, keepdim=True)
    with np.errstate(all="ignore"):
        return torch.from_numpy(tensor.numpy().sum(dims, dtype=np.float64, keepdims=True))


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to `device` without waiting for the work queued there."""
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor.to(device)
    # Fresh pinned memory each time: the last step's copy may still be in flight.
    return tensor.pin_memory().to(device, non_blocking=True)


def beside(numbers: Numbers, other: Numbers) -> Numbers:
    """`numbers` where `other` is. Moving them to the host waits for the device."""
    if isinstance(other, Tensor):
        return numbers.to(other.device) if isinstance(numbers, Tensor) else upload(numbers, other.device)
    return on_host(numbers)


def on_host(numbers: Numbers) -> np.ndarray:
    return numbers.cpu().numpy() if isinstance(numbers, Tensor) else numbers


def library_of(numbers: Numbers) -> Any:
    """torch or NumPy, for the functions that both spell alike."""
    return torch if isinstance(numbers, Tensor) else np
