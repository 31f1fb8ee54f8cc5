"""The codes and scales of 8-bit state: their keys, and converting them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends.batch import as_one_row
from ..backends.choice import choose_backend
from ..backends.memory import is_dense, is_plain
from ..compiler import storage
from ..compiler.columns import SEED
from ..compiler.program import BLOCK, columns_used
from ..compiler.stages import conversion
from .operands import has_values, local

LEAST_FOR_8_BITS = 4096  # elements. Smaller tensors, such as biases and norms, are few and sensitive
_CODES, _SCALES = (operand.name for operand in storage.operands("", torch.uint8))


def eight_bit_keys(name: str) -> list[str]:
    return [name + _CODES, name + _SCALES]


def eight_bit_names(state: Mapping[Any, Any]) -> list[str]:
    """The names of the states that have codes and scales."""
    names = (key.removesuffix(_CODES) for key in state if isinstance(key, str) and key.endswith(_CODES))
    return [name for name in names if name + _SCALES in state]


def are_sound(codes: Any, scales: Any) -> bool:
    codes, scales = local(codes), local(scales)
    are_tensors = isinstance(codes, Tensor) and isinstance(scales, Tensor)
    is_right = are_tensors and (codes.dtype, scales.dtype) == (torch.uint8, torch.int16)
    return is_right and is_dense(codes) and scales.shape == (-(-codes.numel() // BLOCK),)


def check_eight_bit(name: str, state: Mapping[str, Any]) -> None:
    keys = eight_bit_keys(name)
    if not are_sound(*map(state.get, keys)):
        needed = f"uint8 {keys[0]!r}, and an int16 {keys[1]!r} for every 64"
        raise ValueError(f"its 8-bit state {name!r} is damaged: it needs {needed}")


def decode(codes: Tensor, scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values that the codes stand for. They are exact in bf16 too."""
    floats = torch.empty_like(codes, dtype=dtype)
    _convert([local(codes), scales.to(local(codes).device).contiguous()], [local(floats)])
    return floats


def encode(floats: Tensor, codes: Tensor, scales: Tensor, seed: int | None = None) -> None:
    """Fill the codes and scales. With a `seed` it rounds stochastically. `floats` lie in memory as `codes` do."""
    beside_the_codes = scales.to(local(codes).device)  # offloaded codes are on the host, and their scales are not
    _convert([local(floats)], [local(codes), beside_the_codes], seed)
    if beside_the_codes is not scales:
        scales.copy_(beside_the_codes)


def encoded_exactly(floats: Tensor) -> tuple[Tensor, Tensor] | None:
    """The codes and scales of values that were 8-bit state once. Others give None."""
    if (floats.view(torch.int16) & 0xF).any():  # bf16 has four more mantissa bits
        return None
    codes, scales = torch.empty_like(floats, dtype=torch.uint8), new_scales(floats)
    encode(floats.float(), codes, scales)
    return codes, scales


def new_scales(codes: Tensor) -> Tensor:
    """Scales under which codes of 0 stand for 0."""
    return codes.new_ones(-(-codes.numel() // BLOCK), dtype=torch.int16)


def _convert(source: list[Tensor], target: list[Tensor], seed: int | None = None) -> None:
    if not has_values(source[0]):
        return
    kernel_pass = conversion(source[0].dtype, target[0].dtype, is_stochastic=seed is not None)
    operands = (*storage.operands("source", source[0].dtype), *storage.operands("target", target[0].dtype))
    tensors = {operand.name: [tensor] for operand, tensor in zip(operands, source + target)}
    obstacle = None if all(map(is_plain, source + target)) else "a subclass"
    backend = choose_backend("auto", [kernel_pass], source[0].device, obstacle)
    numbers = np.ones((1, max(columns_used(kernel_pass), SEED + 1)))
    numbers[:, SEED] = seed or 0
    backend.run_once(kernel_pass, tensors, as_one_row(source[:1]), numbers)


Decoded = decode  # pickles name this: see `migrate/pickles.py`
