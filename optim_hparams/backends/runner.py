"""Taking a batch through a program's stages."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..compiler.program import Program
from ..rules.value import Per
from .batch import Addresses, Backend, Batch, Scratch, Tensors
from .ledger import Ledger


class LocalSum(NamedTuple):
    """A sum over this process's shards. Whoever runs the program adds the other ranks' to it, in place."""

    pieces: Sequence[Tensor]  # each parameter's
    kept: Per
    summed: Per  # what the terms had one number for


class Runner:
    """A program's launches and scratch for one batch. It is made once, and runs at every step."""

    def __init__(
        self, program: Program, backend: Backend, batch: Batch, whole_shapes: Sequence[Sequence[int]], ledger: Ledger
    ) -> None:
        self._program, self._ledger, self._ledger_rows = program, ledger, batch.ledger_rows
        real, self._takes_tensors = program.variant.real, backend.name == "torch"
        self._scratch = {name: Scratch(batch.sizes(per), real, batch.device) for name, per in program.scratch.items()}
        addresses = {name: scratch.addresses for name, scratch in self._scratch.items()}
        batch = batch._replace(addresses={**batch.addresses, **addresses})
        self._stages = [
            [backend.prepare(kernel, batch, ledger) for kernel in stage.kernels] for stage in program.stages
        ]
        for column, function in program.shape_numbers.items():
            ledger.numbers[batch.ledger_rows, column] = np.fromiter(map(function, whole_shapes), np.float64)

    def locate(self, addresses: Addresses) -> None:
        for launches in self._stages:
            for launch in launches:
                launch.locate(addresses)

    def run_stage(self, number: int, tensors: Tensors) -> None:
        """Run one stage's kernels. Any matrix calls are left to the caller."""
        tensors = {**tensors, **self._scratch_pieces} if self._takes_tensors else tensors
        for launch in self._stages[number]:
            launch.run(tensors)

    def local_sums(self, stage: int) -> list[LocalSum]:
        sums = []
        for into, kept, summed in self._program.stages[stage].partials:
            pieces = self._scratch_pieces[into] if kept != Per.TENSOR else self._cells(into)
            sums.append(LocalSum(pieces, kept, summed))
        return sums

    def _cells(self, column: int) -> list[Tensor]:
        cells = self._ledger.tensor[:, column].split(1)
        return [cells[ledger_row] for ledger_row in self._ledger_rows.tolist()]

    @cached_property
    def _scratch_pieces(self) -> Tensors:
        return {name: scratch.split() for name, scratch in self._scratch.items()}
