"""Starting a Triton kernel on the device that its first argument is on."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

THREADS = 128
IS_AMD = torch.version.hip is not None


def launch_options(is_amd: bool) -> dict[str, int | bool]:
    """Triton's options. Fused multiply-adds are off, so a GPU rounds as the CPU kernel and the interpreter do."""
    return {"num_warps": THREADS // (64 if is_amd else 32), "enable_fp_fusion": False}


_OPTIONS = launch_options(IS_AMD)


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *args: Any, options: Any = _OPTIONS) -> None:
    with torch.cuda.device(first.device) if first.is_cuda else contextlib.nullcontext():
        kernel[grid](first, *args, **options)
