"""Comparing a kernel with the `torch` back end on scratch tensors, before it touches a model."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from .batch import Batch
from .program import GRAD, HALF_DTYPES, Common, Program
from .torch_ops import TorchBatch

# (size, offset): whole blocks and a tail, then a tensor off the 16-byte grid.
_SHAPES = ((1024 + 37, 0), (67, 1))


def check(backend: type[Batch], program: Program, device: torch.device) -> None:
    """Raise if `backend` does not compile or run, or gives another result."""
    actual, expected = _run(backend, program, device), _run(TorchBatch, program, device)
    for ours, reference in zip(actual, expected):
        # Results that differ in fp32's last bit may round to neighbouring 16-bit numbers.
        tolerance = 2**-6 if any(dtype in HALF_DTYPES for dtype in program.dtypes) else 1e-4
        if not torch.allclose(ours, reference, rtol=tolerance, atol=tolerance, equal_nan=True):
            error = (ours - reference).abs().max().item()
            raise RuntimeError(f"its result on scratch tensors is {error:.3g} away from the torch back end's")


def _run(backend: type[Batch], program: Program, device: torch.device) -> list[Tensor]:
    random = np.random.default_rng(0)  # torch's generator belongs to the user
    buffers, columns = [], []
    for number, dtype in enumerate(program.dtypes):
        low, high = (-0.5, 0.5) if number == GRAD else (0.1, 0.3)
        # One spare element at the end shows a write out of bounds.
        wholes = [torch.from_numpy(random.uniform(low, high, offset + size + 1)) for size, offset in _SHAPES]
        wholes = [whole.to(dtype).to(device) for whole in wholes]
        columns.append([whole[offset:-1] for whole, (_, offset) in zip(wholes, _SHAPES)])
        buffers += wholes

    variant = program.variant
    batch = backend(program, columns, [0] * len(_SHAPES), [True] * len(_SHAPES))
    squares = batch.measure(columns[GRAD]) if variant.clip or variant.skip_nonfinite else None
    scalars = program.scalars([[0.5] * (len(Common._fields) + len(variant.coefficients))])
    batch.update(columns, scalars, np.arange(len(_SHAPES)) if program.is_stochastic else None, squares)
    return [result.cpu().double() for result in (buffers if squares is None else [*buffers, squares])]
