"""What each kind of device can do. One that is not known gets plain torch operations, which assume none of it."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

_AMD_WITH_TESTED_PRODUCT = ("gfx942", "gfx950")
_AMD_THAT_FLUSH_FP16 = ("gfx90a",)  # the MI200 series


class Abilities(NamedTuple):
    has_addresses: bool = False  # whether `data_ptr()` is a place in memory. On Apple's GPUs it is a handle
    has_float64: bool = False
    has_tensor_cores: bool = False  # of a kind that Triton's matrix product uses
    has_fp16_products: bool = False  # that are fast, and keep subnormal numbers


def abilities_of(device: torch.device) -> Abilities:
    return _abilities_of(device)


@functools.cache
def _abilities_of(device: torch.device) -> Abilities:
    if device.type == "cpu":
        return Abilities(has_addresses=True, has_float64=True)
    if device.type == "xpu":
        return Abilities(has_float64=torch.xpu.is_available() and torch.xpu.get_device_properties(device).has_fp64)
    if device.type != "cuda":
        return Abilities()
    if not torch.cuda.is_available():  # the tensors are fake ones, so any card will do
        return Abilities(True, True, True, True)
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip is None:
        return Abilities(True, True, has_tensor_cores=properties.major >= 8, has_fp16_products=True)
    chip = properties.gcnArchName.partition(":")[0]
    return Abilities(True, True, chip in _AMD_WITH_TESTED_PRODUCT, chip not in _AMD_THAT_FLUSH_FP16)


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if abilities_of(device).has_float64 else torch.float32


def matrix_dtype(device: torch.device) -> torch.dtype:
    """The quickest in which products of matrices are sound. fp32 stands for that of the arithmetic."""
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if abilities_of(device).has_fp16_products else torch.bfloat16


def place_without_address(tensor: Tensor) -> int:
    """A number that serves as its address, to tell whether it has moved or overlaps another. It is no real one."""
    return -((id(tensor.untyped_storage()) // 16 % 2**26 + 1) << 36) + int(tensor.storage_offset()) * tensor.itemsize
