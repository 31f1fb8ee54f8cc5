"""Which back end runs which tensors."""

from __future__ import annotations

import importlib.util
import os
import warnings
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..compiler.program import LedgerPass, Pass
from . import selfcheck
from .addresses import KernelBackend
from .batch import Backend
from .devices import abilities_of
from .selfcheck import Checked
from .torch_ops import TorchBackend

TORCH = TorchBackend()

_KERNEL_FOR_DEVICE = {"cpu": "cpu", "cuda": "triton"}
_LIBRARIES = {"cpu": "llvmlite", "triton": "triton"}

_kernels: dict[str, KernelBackend] = {}
_faults: dict[tuple[str, torch.device, Checked], str | None] = {}  # of every kernel that has been tried
_warned: set[str] = set()


class BackendError(RuntimeError):
    """The back end that was asked for by name cannot do the step."""


def triton_is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")  # as Triton reads it


def choose_backend(
    requested: str, kernels: Iterable[Pass | LedgerPass], device: torch.device, obstacle: str | None
) -> Backend:
    """The back end for tensors on `device`. `auto` falls back on `torch`, where a kernel that was named raises.

    `obstacle` says why no kernel can take the tensors, if none can.
    """
    name = _named(requested, device)
    if name == "torch" or (obstacle and requested == "auto"):
        return TORCH
    fault = obstacle or next(filter(None, (_fault(name, device, kernel) for kernel in kernels)), None)
    if fault is None:
        return _kernels[name]
    _refuse_or_warn(requested, fault, f"the {name} kernel is not used on {device}", "The slower torch back end steps")
    return TORCH


def choose_product(requested: str, rows: int, columns: int, device: torch.device) -> Callable[..., Tensor] | None:
    """Triton's symmetric product for fp16 matrices of this shape, if it is to be used."""
    # Rows that do not start on the 16-byte grid take so many registers that the kernel spills.
    if _named(requested, device) != "triton" or not abilities_of(device).has_tensor_cores or rows % 8 or columns % 8:
        return None
    fault = _missing("triton")
    if fault is None:
        from .triton.products import symmetric_product

        if not (fault := _fault("triton", device, selfcheck.Product(symmetric_product, rows, columns))):
            return symmetric_product
    _refuse_or_warn(requested, fault, f"Triton's matrix product is not used on {device}", "torch's is taken")
    return None


def _missing(name: str) -> str | None:
    return f"{_LIBRARIES[name]} is not installed" if importlib.util.find_spec(_LIBRARIES[name]) is None else None


def _named(requested: str, device: torch.device) -> str:
    if requested != "auto":
        return requested
    return _KERNEL_FOR_DEVICE.get(device.type, "torch") if abilities_of(device).has_addresses else "torch"


def _refuse_or_warn(requested: str, fault: str, what: str, replacement: str) -> None:
    if requested != "auto":
        raise BackendError(fault)
    message = f"{what}: {fault}. {replacement} instead"
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=3)


def _fault(name: str, device: torch.device, kernel: Checked) -> str | None:
    """Why this one kernel cannot be used, if it cannot. It is built and checked the first time."""
    key = name, device, kernel
    if key not in _faults:
        try:
            selfcheck.check(_load(name, device, kernel), kernel, device)
            _faults[key] = None
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers and drivers raise anything
            _faults[key] = str(error) if isinstance(error, BackendError) else f"{type(error).__name__}: {error}"
    return _faults[key]


def _load(name: str, device: torch.device, kernel: Checked) -> KernelBackend:
    if missing := _missing(name):
        raise BackendError(missing)
    if name == "cpu":
        if device.type != "cpu":
            raise BackendError(f"it takes CPU tensors, not {device.type}")
        from .cpu import CpuBackend, jit

        operands = kernel.operands if isinstance(kernel, Pass) else ()
        if any(operand.dtype == torch.float16 for operand in operands) and not jit.converts_float16():
            raise BackendError("this processor has no fp16 conversion instructions")
        return _kernels.setdefault(name, CpuBackend())
    # The interpreter follows the table's addresses on the host, so it cannot take GPU tensors.
    if device.type != ("cpu" if triton_is_interpreted() else "cuda"):
        raise BackendError(f"it takes GPU tensors, or CPU tensors under TRITON_INTERPRET=1, not {device.type}")
    from .triton import TritonBackend

    return _kernels.setdefault(name, TritonBackend())
