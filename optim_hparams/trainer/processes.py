"""The device, and the other processes under torchrun."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

from .._errors import ConfigError


class World(NamedTuple):
    """This process's device and place among the others."""

    device: torch.device
    rank: int
    size: int

    def mean(self, value: torch.Tensor) -> float:
        if self.size > 1:
            value = value.clone()
            dist.all_reduce(value)
        return value.item() / self.size


def device_named(name: str | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ConfigError(f"cannot use the device {name}: {str(error).splitlines()[0]}") from None
    return device


@contextmanager
def joined(device_name: str | None) -> Iterator[World]:
    device = device_named(device_name)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World(device, 0, 1)
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield World(device, dist.get_rank(), dist.get_world_size())
        dist.barrier()
    finally:
        dist.destroy_process_group()
