"""Where a step's numbers are, and how they get to a GPU and back."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..compiler.columns import PROCEED

_WORDS_APART = 2  # Triton compiles anew for a pointer that is off the 16-byte grid


class Ledger:
    """A row of numbers for each tensor, for kernels that run on the host. `compiler.columns` names the columns.

    Attributes:
        numbers: Where the host writes its part, before `upload`.
        tensor: What kernels read and write.
    """

    def __init__(self, numbers: np.ndarray) -> None:
        self.numbers = numbers

    @property
    def tensor(self) -> Tensor:
        return torch.from_numpy(self.numbers)

    def upload(self) -> None:
        """Hand over what the host has written."""

    def start_readback(self) -> Readback:
        return Readback(self.numbers.copy())

    def proceeds(self) -> bool | Tensor:
        """Whether the step goes ahead, without waiting for a device."""
        return bool(self.numbers[0, PROCEED])


class DeviceLedger(Ledger):
    """A ledger with a copy on a device. The kernels' tables travel with it, so that a step needs one upload."""

    def __init__(self, numbers: np.ndarray, device: torch.device) -> None:
        super().__init__(numbers)
        self.device = device
        self._arrays = [numbers.view(np.int64)]
        self._starts = [0]
        self._memory = torch.empty(0, device="cpu")  # made by the first upload, when all tables are known
        self._copies: list[Tensor] = []

    @property
    def tensor(self) -> Tensor:
        return self._copies[0]

    def attach(self, table: np.ndarray) -> int:
        """Upload `table` too, as it is at the time. The result is its number for `copy_of`."""
        self._starts.append(self._starts[-1] + -(-self._arrays[-1].size // _WORDS_APART) * _WORDS_APART)
        self._arrays.append(table)
        return len(self._arrays) - 1

    def copy_of(self, table: int) -> Tensor:
        return self._copies[table]

    def upload(self) -> None:
        size = self._starts[-1] + self._arrays[-1].size
        if not self._copies:
            with torch.inference_mode(False):  # later steps write to it in any mode
                self._memory = torch.empty(size, dtype=torch.int64, device=self.device)
                self._copies = [self._memory[at : at + array.size] for at, array in zip(self._starts, self._arrays)]
                self._copies[0] = self._copies[0].view(torch.float64).view(self.numbers.shape)
        # Fresh pinned memory each time: the last step's copy may still be in flight.
        message = torch.empty(size, dtype=torch.int64, device="cpu", pin_memory=self.device.type == "cuda")
        words = message.numpy()
        for start, array in zip(self._starts, self._arrays):
            words[start : start + array.size] = array.ravel()
        self._memory.copy_(message, non_blocking=True)

    def start_readback(self) -> Readback:
        is_gpu = self.device.type == "cuda"
        copy = torch.empty(self.numbers.shape, dtype=torch.float64, device="cpu", pin_memory=is_gpu)
        copy.copy_(self.tensor, non_blocking=True)
        if not is_gpu:
            return Readback(copy.numpy())
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self.device))
        return Readback(copy.numpy(), event)

    def proceeds(self) -> Tensor:
        return self.tensor[0, PROCEED] != 0


class Readback:
    """A ledger's numbers on their way to the host."""

    def __init__(self, numbers: np.ndarray, event: torch.cuda.Event | None = None) -> None:
        self._numbers, self._event = numbers, event

    @property
    def needs_waiting(self) -> bool:
        return self._event is not None

    def wait(self) -> np.ndarray:
        """The numbers. This waits for the work that the device had when the copy began, and for nothing later."""
        if self._event is not None:
            self._event.synchronize()
            self._event = None
        return self._numbers


def ledger_on(device: torch.device | None, numbers: np.ndarray) -> Ledger:
    return Ledger(numbers) if device is None else DeviceLedger(numbers, device)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy that does not wait for the work that is queued there."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
