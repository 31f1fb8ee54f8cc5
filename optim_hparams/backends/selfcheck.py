"""Comparing a kernel with the NumPy reference on scratch tensors, before it touches a model.

The scratch tensors take every path through a kernel, and no two of their numbers are alike, so that any mix-up shows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compiler.columns import PROCEED, SEED
from ..compiler.program import BLOCK, GRAD, PARAM, Instruction, LedgerPass, Operand, Pass, columns_used
from . import reference
from .addresses import TILE_ROWS, KernelBackend
from .batch import Batch, Scratch, axis_product
from .ledger import ledger_on

WRONG_RESULTS = "it gives wrong results on scratch tensors"

_GUARD = 16  # elements before and after each tensor, which show a write out of bounds
_TOLERANCE = 1e-5
_PRODUCT_ELEMENTS = 2**22  # that are compared at a time
_LEDGER_ROWS = 150  # more than one program takes


class Product(NamedTuple):
    """A symmetric product of fp16 matrices, whose kernel is compiled for each shape."""

    function: Callable[..., Tensor]
    rows: int
    columns: int


Checked = Pass | LedgerPass | Product


def check(backend: KernelBackend, kernel: Checked, device: torch.device) -> None:
    """Raise if `kernel` does not compile or run, or gives another result. It waits for the device."""
    random = np.random.default_rng(0)  # torch's generator belongs to the user
    if isinstance(kernel, LedgerPass):
        _check_ledger_pass(backend, kernel, device, random)
    elif isinstance(kernel, Pass):
        _check_pass(backend, kernel, device, random)
    else:
        _check_product(kernel, device, random)


def _check_product(kernel: Product, device: torch.device, random: np.random.Generator) -> None:
    """Sums of these terms are whole numbers, which fp16 holds exactly or nearly so. A single wrong term shows."""
    product, rows, columns = kernel
    count = 2 if rows * columns < _PRODUCT_ELEMENTS else 1
    x = torch.from_numpy(random.integers(-1, 2, (count, rows, columns), np.int8)).to(device).half()
    gram = x.new_empty(count, rows, rows)
    torch.bmm(x, x.mT, out=gram)  # with `out`, autocast leaves a product alone
    # A normalised matrix is largely subnormal in fp16, and some cards take such numbers for 0.
    _compare_on_device(product(x * 2**-20, x * -(2**10)).mul_(-(2**10)), gram)
    signs = gram.sign()
    added = torch.baddbmm(signs, signs, signs, beta=2.0, alpha=-0.5, out=gram)
    _compare_on_device(product(signs, -signs, signs, 0.5, 2.0), added)


def _compare_on_device(found: Tensor, right: Tensor) -> None:
    pieces = zip(found.view(-1).split(_PRODUCT_ELEMENTS), right.view(-1).split(_PRODUCT_ELEMENTS))
    if wrong := int(sum((~torch.isclose(ours.float(), theirs.float(), 4e-3, 1e-6)).sum() for ours, theirs in pieces)):
        raise RuntimeError(f"{WRONG_RESULTS}: {wrong} of {found.numel()}")


def _check_ledger_pass(
    backend: KernelBackend, ledger_pass: LedgerPass, device: torch.device, random: np.random.Generator
) -> None:
    expected = _numbers(
        [ledger_pass.instructions, ledger_pass.terms], (_LEDGER_ROWS + 2, columns_used(ledger_pass)), random
    )
    ledger_rows = random.permutation(len(expected))[:_LEDGER_ROWS]
    # Large and small numbers, and none at all, take both branches of what compares them.
    expected *= random.choice([0.0, 1.0, 1.0, 100.0], expected.shape)
    ledger = ledger_on(backend.ledger_device(device), expected.copy())
    launch = backend.prepare_ledger_pass(ledger_pass, ledger_rows, ledger)
    ledger.upload()
    launch.run({})
    reference.run_ledger_pass(ledger_pass, expected, ledger_rows)
    _compare(ledger.start_readback().wait(), expected, 0.0)


def _check_pass(backend: KernelBackend, kernel_pass: Pass, device: torch.device, random: np.random.Generator) -> None:
    shapes = _shapes(backend, kernel_pass)
    batch = Batch(device, shapes, np.arange(len(shapes))[::-1], {})
    numbers = _numbers([kernel_pass.instructions], (len(shapes), columns_used(kernel_pass)), random)
    numbers[batch.ledger_rows, PROCEED] = np.arange(len(shapes)) != 2
    expected = [[_noise(kernel_pass, operand, shape, random) for shape in shapes] for operand in kernel_pass.operands]
    actual = [[torch.from_numpy(array.copy()).to(device) for array in column] for column in expected]

    def inner(memory: Any, operand: int, tensor: int) -> Any:
        # Every tensor but the first has some operands off the 16-byte grid.
        return memory[_GUARD + (tensor > 0 and (tensor + operand) % 3 > 0) :][: len(memory) - 2 * _GUARD - 1]

    tensors = {
        operand.name: [inner(memory, n, t).view(operand.dtype) for t, memory in enumerate(actual[n])]
        for n, operand in enumerate(kernel_pass.operands)
    }
    scratch = {
        summed.into: Scratch(batch.sizes(summed.per), kernel_pass.real, device)
        for summed in kernel_pass.sums
        if kernel_pass.is_tiled
    }
    batch = batch._replace(addresses={name: memory.addresses for name, memory in scratch.items()})
    ledger = backend.run_once(kernel_pass, tensors, batch, numbers.copy()).start_readback().wait()
    with np.errstate(all="ignore"):
        right_sums = [
            reference.run(
                kernel_pass, [inner(column[t], n, t) for n, column in enumerate(expected)], shape, numbers[ledger_row]
            )
            for t, (shape, ledger_row) in enumerate(zip(shapes, batch.ledger_rows))
        ]
        for operand, ours, theirs in zip(kernel_pass.operands, actual, expected):
            found, right = _joined(ours), np.concatenate(theirs)
            _compare(reference.widened(found, operand.dtype), reference.widened(right, operand.dtype), 0.0)
        for (*_, into), right in zip(kernel_pass.sums, map(np.concatenate, zip(*right_sums))):
            found = _joined(scratch[into].split()) if scratch else ledger[batch.ledger_rows, into]
            _compare(found, right, 1e-3)  # terms of both signs may cancel


def _joined(tensors: Sequence[Tensor]) -> np.ndarray:
    """The tensors end to end. NumPy joins them, since torch's threads would never return in a forked process."""
    return np.concatenate([tensor.cpu().numpy() for tensor in tensors])


def _shapes(backend: KernelBackend, kernel_pass: Pass) -> np.ndarray:
    """More than one chunk or tile, with a tail; then smaller tensors, of which the third is skipped."""
    if kernel_pass.is_tiled:
        return np.array([(1, TILE_ROWS + 3, 5), (2, 3, backend.tile_columns + 5), (3, 2, 7)])
    return np.array([(2, 3, backend.chunk_size(kernel_pass) // 6 + 231), (1, 37, 29), (1, 1, 67), (3, 2, 7)])


def _numbers(code: Sequence[Sequence[Instruction]], shape: tuple[int, int], random: np.random.Generator) -> np.ndarray:
    numbers = random.uniform(0.1, 0.9, shape)
    numbers[:, SEED] = random.integers(2**32, size=len(numbers))
    for instructions in code:
        for op, args, *_ in instructions:
            if op == "truth" and (flag := instructions[args[0]]).op == "number":
                numbers[:, flag.detail] = (np.arange(len(numbers)) + flag.detail) % 2
    return numbers


def _noise(kernel_pass: Pass, operand: Operand, shape: np.ndarray, random: np.random.Generator) -> np.ndarray:
    size = int(axis_product(shape[None], operand.per)[0])
    size = (-(-size // BLOCK) if operand.per_block else size) + 2 * _GUARD + 1
    # A rule may take the root of a state, and one NaN would hide every fault in a sum. So states are seldom negative.
    if operand.per_block:  # blocks of values up to about 1
        return random.choice(np.array([96, 97] if kernel_pass.sums else [96, 97, 256 + 112], np.int16), size)
    if operand.dtype == torch.uint8:
        return random.choice(np.array([0x00, 0x05, 0x61, 0x6A, 0x73, 0x77, 0xE4, 0xEF, 0xF2], np.uint8), size)
    signs = random.choice([-1, 1], size) if operand.name in (GRAD, PARAM) else 1
    return reference.narrowed(random.uniform(0.1, 0.9, size) * signs, operand.dtype)


def _compare(found: np.ndarray, right: np.ndarray, slack: float) -> None:
    is_close = np.isclose(found.astype(float), right.astype(float), _TOLERANCE, slack + _TOLERANCE / 10, equal_nan=True)
    if not is_close.all():
        raise RuntimeError(f"{WRONG_RESULTS}: {np.sum(~is_close)} of {is_close.size}")
