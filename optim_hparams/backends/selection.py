"""Which back end runs which tensors."""

from __future__ import annotations

import importlib.util
import os
import warnings

import torch
from torch import Tensor

from . import selfcheck
from .batch import Batch
from .cpu import CpuBatch, cache
from .memory import is_dense
from .program import Program
from .torch_ops import TorchBatch

BACKENDS = ("auto", "torch", "cpu", "triton")
_KERNEL_FOR_DEVICE = {"cpu": "cpu", "cuda": "triton"}
_LIBRARIES = {"cpu": "numba", "triton": "triton"}

_checked: dict[tuple[str, torch.device, Program], type[Batch]] = {}
_given_up: set[torch.device] = set()


class BackendError(RuntimeError):
    """The back end that was asked for by name cannot do the step."""


def triton_is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def layout_obstacle(param: Tensor, grad: Tensor) -> str | None:
    """Why no kernel can step this parameter, if none can."""
    if grad.is_sparse:
        return "its gradient is sparse"
    for tensor in (param, grad):
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            return f"it is a {type(tensor).__name__}, whose memory only its own operations understand"
    if not is_dense(param) or param.is_neg():
        return "it is a view with gaps between its elements"
    return None


def select(requested: str, program: Program, device: torch.device, obstacle: str | None) -> type[Batch]:
    """The back end for tensors on `device`. `auto` falls back on `torch`, where a named kernel raises."""
    if requested == "torch":
        return TorchBatch
    if requested != "auto":
        if obstacle:
            raise BackendError(obstacle)
        return _checked_kernel(requested, program, device)
    name = _KERNEL_FOR_DEVICE.get(device.type)
    if name is None or obstacle or device in _given_up:
        return TorchBatch
    try:
        return _checked_kernel(name, program, device)
    except BackendError as error:
        _given_up.add(device)
        message = f"the {name} kernel is not used on {device}: {error}. The slower torch back end steps instead"
        warnings.warn(message, stacklevel=2)
        return TorchBatch


def _checked_kernel(name: str, program: Program, device: torch.device) -> type[Batch]:
    key = name, device, program
    if key not in _checked:
        try:
            backend = _load(name, program, device)
            selfcheck.check(backend, program, device)
        except (BackendError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # compilers and drivers raise anything
            raise BackendError(f"{type(error).__name__}: {error}") from error
        _checked[key] = backend
    return _checked[key]


def _load(name: str, program: Program, device: torch.device) -> type[Batch]:
    if importlib.util.find_spec(_LIBRARIES[name]) is None:
        raise BackendError(f"{_LIBRARIES[name]} is not installed")
    if name == "cpu":
        if device.type != "cpu":
            raise BackendError(f"it takes CPU tensors, not {device.type}")
        if torch.float16 in program.dtypes and not cache.converts_float16():
            raise BackendError("this processor has no fp16 conversion instructions")
        return CpuBatch
    # The interpreter follows the table's addresses on the host, so it cannot take GPU tensors.
    if device.type != ("cpu" if triton_is_interpreted() else "cuda"):
        raise BackendError(f"it takes GPU tensors, or CPU tensors under TRITON_INTERPRET=1, not {device.type}")
    from .triton import TritonBatch

    return TritonBatch
