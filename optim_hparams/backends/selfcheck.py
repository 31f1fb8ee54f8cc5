"""Comparing a kernel with the NumPy reference on scratch tensors, before it touches a model.

The scratch tensors take every path through a kernel, and no two of their numbers are alike, so that any mix-up shows.
"""

from __future__ import annotations

import numpy as np
import torch

from ..compiler.program import BLOCK, GRAD, PARAM, PROCEED, SEED, Operand, Pass
from . import reference
from .addresses import TILE_ROWS, KernelBackend
from .batch import Batch, axis_product, on_host

_GUARD = 16  # elements before and after each tensor, which show a write out of bounds
_TOLERANCE = 1e-5


def check(backend: KernelBackend, walk: Pass, device: torch.device) -> None:
    """Raise if the kernel for `walk` does not compile or run, or gives another result."""
    random = np.random.default_rng(0)  # torch's generator belongs to the user
    shapes = _shapes(backend, walk)
    numbers = _numbers(walk, len(shapes), random)
    expected = [[_noise(walk, operand, shape, random) for shape in shapes] for operand in walk.operands]
    actual = [[torch.from_numpy(array.copy()).to(device) for array in column] for column in expected]

    def inner(memory: np.ndarray | torch.Tensor, operand: int, tensor: int) -> np.ndarray | torch.Tensor:
        # Every tensor but the first has some operands off the 16-byte grid.
        return memory[_GUARD + (tensor > 0 and (tensor + operand) % 3 > 0) :][: len(memory) - 2 * _GUARD - 1]

    tensors = {
        operand.name: [inner(memory, n, t).view(operand.dtype) for t, memory in enumerate(actual[n])]
        for n, operand in enumerate(walk.operands)
    }
    placed = torch.from_numpy(numbers).to(device) if backend.keeps_numbers_on_device else numbers
    sums = backend.run(walk, Batch(device, tensors, shapes, {}), placed if walk.number_count else None)  # type: ignore[arg-type]
    with np.errstate(all="ignore"):
        right_sums = [
            reference.run(walk, [inner(column[t], n, t) for n, column in enumerate(expected)], shape, numbers[t])  # type: ignore[misc]
            for t, shape in enumerate(shapes)
        ]
        for operand, ours, theirs in zip(walk.operands, actual, expected):
            found, right = np.concatenate(list(map(on_host, ours))), np.concatenate(theirs)
            _compare(reference.widened(found, operand.dtype), reference.widened(right, operand.dtype), 0.0)
        for found, right in zip(sums, map(np.concatenate, zip(*right_sums))):
            _compare(on_host(found), right, 1e-3)  # terms of both signs may cancel


def _shapes(backend: KernelBackend, walk: Pass) -> np.ndarray:
    """More than one chunk or tile, with a tail; then smaller tensors, of which the third is skipped."""
    if walk.is_tiled:
        return np.array([(1, TILE_ROWS + 3, 5), (2, 3, backend.tile_columns + 5), (3, 2, 7)])
    return np.array([(2, 3, backend.chunk_size(walk) // 6 + 231), (1, 37, 29), (1, 1, 67), (3, 2, 7)])


def _numbers(walk: Pass, tensors: int, random: np.random.Generator) -> np.ndarray:
    numbers = random.uniform(0.1, 0.9, (tensors, max(walk.number_count, 1)))
    numbers[:, PROCEED] = np.arange(tensors) != 2
    for op, args, *_ in walk.instructions:
        if op == "seed":
            numbers[:, SEED] = random.integers(2**32, size=tensors)
        if op == "truth" and (flag := walk.instructions[args[0]]).op == "number":
            numbers[:, flag.detail] = (np.arange(tensors) + flag.detail) % 2
    return numbers


def _noise(walk: Pass, operand: Operand, shape: np.ndarray, random: np.random.Generator) -> np.ndarray:
    size = int(axis_product(shape[None], operand.per)[0])
    size = (-(-size // BLOCK) if operand.per_block else size) + 2 * _GUARD + 1
    # A rule may take the root of a state, and one NaN would hide every fault in a sum. So states are seldom negative.
    if operand.per_block:  # blocks of values up to about 1
        return random.choice(np.array([96, 97] if walk.sums else [96, 97, 256 + 112], np.int16), size)
    if operand.dtype == torch.uint8:
        return random.choice(np.array([0x00, 0x05, 0x61, 0x6A, 0x73, 0x77, 0xE4, 0xEF, 0xF2], np.uint8), size)
    signs = random.choice([-1, 1], size) if operand.name in (GRAD, PARAM) else 1
    return reference.narrowed(random.uniform(0.1, 0.9, size) * signs, operand.dtype)


def _compare(found: np.ndarray, right: np.ndarray, slack: float) -> None:
    is_close = np.isclose(found.astype(float), right.astype(float), _TOLERANCE, slack + _TOLERANCE / 10, equal_nan=True)
    if not is_close.all():
        raise RuntimeError(f"on scratch tensors, {np.sum(~is_close)} of its {is_close.size} results are wrong")
