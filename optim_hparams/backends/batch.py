"""What a back end is given, and what it provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compiler.program import LedgerPass, Pass
from ..rules.value import Per
from . import reference
from .devices import abilities_of
from .ledger import Ledger, ledger_on

# Under each operand's name, one for every parameter.
Tensors = Mapping[str, Sequence[Tensor]]
Addresses = Mapping[str, Any]  # in an array or a list


class Batch(NamedTuple):
    """Parameters on one device that run a program together. They have been checked, and back ends trust them.

    It holds no tensor, so that a plan keeps no gradient or state alive.
    """

    device: torch.device
    shapes: np.ndarray  # for every parameter, the number of its matrices, and their rows and columns
    ledger_rows: np.ndarray  # each one's row in the ledger
    addresses: Addresses  # of the operands that stay where they are from step to step
    one_at_a_time: bool = False  # whether tensors may share memory, or be of kinds that do not mix

    def sizes(self, per: int) -> np.ndarray:
        """For every parameter, how many numbers a value with these axes has."""
        return axis_product(self.shapes, per)

    def part(self, indices: list[int]) -> Batch:
        addresses = {name: column[indices] for name, column in self.addresses.items()}
        return self._replace(shapes=self.shapes[indices], ledger_rows=self.ledger_rows[indices], addresses=addresses)

    def over(self, per: Per) -> Batch:
        """This batch, with the shapes that a pass over rows, columns or matrices sees."""
        if per == Per.ELEMENT:
            return self
        matrices, within = self.sizes(per & Per.MATRIX), self.sizes(per & ~Per.MATRIX)
        return self._replace(shapes=np.column_stack([np.ones_like(matrices), matrices, within]))


class Scratch:
    """Memory for some numbers of each parameter, end to end."""

    def __init__(self, sizes: np.ndarray, dtype: torch.dtype, device: torch.device) -> None:
        self._sizes, self._has_addresses = sizes, abilities_of(device).has_addresses
        with torch.inference_mode(False):  # later steps write to it in any mode
            self._memory = torch.empty(int(sizes.sum()) * self._has_addresses, dtype=dtype, device=device)
        start = self._memory.data_ptr() if self._has_addresses else 0
        self.addresses = start + (np.cumsum(sizes) - sizes) * dtype.itemsize

    def split(self) -> Sequence[Tensor]:
        """Each parameter's piece. Call it once: on a device without addresses, it makes new tensors and not views."""
        with torch.inference_mode(False):
            sizes = self._sizes.tolist()
            return self._memory.split(sizes) if self._has_addresses else list(map(self._memory.new_empty, sizes))


class Launch(ABC):
    """A pass, prepared for one batch and run at every step."""

    def locate(self, addresses: Addresses) -> None:  # noqa: B027
        """Before the ledger's upload, take this step's addresses of the operands that the batch has none for."""

    @abstractmethod
    def run(self, tensors: Tensors) -> None:
        """The result does not depend on the number of threads. A tensor whose `PROCEED` is 0 is not written."""


class Backend(ABC):
    """A way to run passes: the CPU kernel, Triton, or plain torch operations."""

    name: ClassVar[str]

    def ledger_device(self, device: torch.device) -> torch.device | None:
        """Where it needs the numbers of tensors that are on `device`. None is the host."""
        return None

    @abstractmethod
    def prepare_pass(self, kernel_pass: Pass, batch: Batch, ledger: Ledger) -> Launch: ...

    def prepare_ledger_pass(self, ledger_pass: LedgerPass, ledger_rows: np.ndarray, ledger: Ledger) -> Launch:
        return _LedgerPassOnHost(ledger_pass, ledger_rows, ledger)

    def prepare(self, kernel: Pass | LedgerPass, batch: Batch, ledger: Ledger) -> Launch:
        if isinstance(kernel, LedgerPass):
            return self.prepare_ledger_pass(kernel, batch.ledger_rows, ledger)
        return self.prepare_pass(kernel, batch.over(kernel.over), ledger)

    def run_once(self, kernel_pass: Pass, tensors: Tensors, batch: Batch, numbers: np.ndarray) -> Ledger:
        """Run a pass outside any plan."""
        ledger = ledger_on(self.ledger_device(batch.device), numbers)
        launch = self.prepare_pass(kernel_pass, batch, ledger)
        launch.locate(AddressesOf(tensors))
        ledger.upload()
        launch.run(tensors)
        return ledger


class AddressesOf(dict[str, np.ndarray]):
    """Read only on demand, since tensors that the `torch` back end takes may have none."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors

    def __missing__(self, name: str) -> np.ndarray:
        self[name] = np.fromiter(map(Tensor.data_ptr, self._tensors[name]), np.int64)
        return self[name]


class _LedgerPassOnHost(Launch):
    def __init__(self, ledger_pass: LedgerPass, ledger_rows: np.ndarray, ledger: Ledger) -> None:
        self._ledger_pass, self._numbers = ledger_pass, ledger.numbers
        self._rows = as_index(ledger_rows)

    def run(self, tensors: Tensors) -> None:
        reference.run_ledger_pass(self._ledger_pass, self._numbers, self._rows)


def as_index(ledger_rows: np.ndarray) -> np.ndarray | slice:
    """A slice, which NumPy is much quicker with, if the ledger_rows follow each other."""
    is_run = len(ledger_rows) and (np.diff(ledger_rows) == 1).all()
    return slice(int(ledger_rows[0]), int(ledger_rows[-1]) + 1) if is_run else ledger_rows


def as_one_row(tensors: Sequence[Tensor]) -> Batch:
    """A batch for a pass that need not know the tensors' shapes."""
    shapes = np.array([(1, 1, tensor.numel()) for tensor in tensors])
    return Batch(tensors[0].device, shapes, np.arange(len(tensors)), {}, tensors[0].is_sparse)


def axis_product(shapes: np.ndarray, per: int) -> np.ndarray:
    return shapes[:, [axis for axis in range(3) if per >> (2 - axis) & 1]].prod(axis=1)


def matrix_shape(shape: Sequence[int]) -> tuple[int, int, int]:
    """A tensor as a stack of matrices. A vector is one row."""
    *leading, rows, columns = 1, 1, *shape
    return int(np.prod(leading, dtype=np.int64)), rows, columns


def reduced_shape(shape: Sequence[int], per: Per) -> list[int]:
    """The shape of a value `per` part of a tensor, such that it broadcasts against the tensor."""
    return [size if per.varies_along(dim, len(shape)) else 1 for dim, size in enumerate(shape)]
