"""Checking an optimizer's kernels against the `torch` back end."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.choice import triton_is_interpreted
from .fused import FusedOptimizer

# Around the widths of vectors, blocks and chunks.
_SHAPES = ((), (0,), (7,), (64,), (5, 13), (1025,), (4099,), (3, 20, 70))
_STEPS = 7
_TOLERANCE = 1e-5


def available_kernels() -> list[tuple[str, str]]:
    """The kernels that this process is set up to run, each with its device."""
    if triton_is_interpreted():
        return [("cpu", "cpu"), ("triton", "cpu")]
    return [("cpu", "cpu"), ("triton", "cuda")] if torch.cuda.is_available() else [("cpu", "cpu")]


def check_backends(
    optimizer_class: Callable[..., FusedOptimizer], *, backends: Sequence[str] | None = None, **arguments: Any
) -> dict[str, float]:
    """Run a few fp32 steps on each kernel, and compare weights and state with the `torch` back end's.

    Args:
        optimizer_class: The optimizer to check.
        backends: The kernels to check. By default `cpu`, and `triton` with a GPU or under `TRITON_INTERPRET=1`.
        arguments: For the optimizer's constructor.

    Returns:
        Each kernel's largest error, relative to the size of the values.

    Raises:
        AssertionError: If one is above 1e-5.
    """
    devices = dict(available_kernels())
    errors = {}
    # An iteration in 16 bits would magnify the last bits in which two right results differ.
    arguments = {**getattr(optimizer_class, "_exact_arguments", {}), **arguments}
    for backend in devices if backends is None else backends:
        device = devices.get(backend, "cpu")
        actual, expected = (_train(optimizer_class, name, device, arguments) for name in (backend, "torch"))
        gaps = (actual - expected).abs() / expected.abs().clamp(min=1.0)
        errors[backend] = gaps.max().item()
        if not errors[backend] <= _TOLERANCE:
            name = getattr(optimizer_class, "__name__", "the optimizer")
            raise AssertionError(f"{name}'s {backend} kernel is {errors[backend]:.3g} away from the torch back end")
    return errors


def _train(make: Callable[..., FusedOptimizer], backend: str, device: str, arguments: dict[str, Any]) -> Tensor:
    generator = torch.Generator().manual_seed(0)

    def random(shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    # An optimizer that takes only matrices gets each shape as one.
    refuses = getattr(make, "_shape_problem", lambda group, shape: None)({"matrices": "stack", "split": None}, ())
    params = [random((5, math.prod(shape) // 5 + 1) if refuses else shape) for shape in _SHAPES]
    optimizer = make(params, backend=backend, **arguments)
    for _ in range(_STEPS):
        for param in params:
            param.grad = random(param.shape)
        optimizer.step()
    states = [value for param in params for value in optimizer.state[param].values() if value.is_floating_point()]
    return torch.cat([tensor.cpu().double().flatten() for tensor in (*params, *states)])
