"""The `torch` back end: a pass as multi-tensor torch operations, for any device, dtype and layout.

Its numbers are Python floats, so on an accelerator it waits for any norm that they depend on.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...compiler.columns import PROCEED, SEED
from ...compiler.program import Pass, columns_used
from ...rules.value import Per
from ..batch import Backend, Batch, Launch, Tensors, reduced_shape
from ..ledger import Ledger
from .calls import script_for
from .execute import Bundle, execute_on
from .pieces import bundles_of, cut, piece_limit
from .sums import Accumulator


class TorchBackend(Backend):
    name = "torch"

    def prepare_pass(self, kernel_pass: Pass, batch: Batch, ledger: Ledger) -> Launch:
        return _TorchLaunch(kernel_pass, batch, ledger.numbers)


class _TorchLaunch(Launch):
    def __init__(self, kernel_pass: Pass, batch: Batch, numbers: np.ndarray) -> None:
        self._pass, self._batch, self._numbers = kernel_pass, batch, numbers
        self._model = _model_operand(kernel_pass)
        self._sizes = batch.sizes(Per.ELEMENT).tolist()
        # Tensors go together if they agree in these columns.
        self._is_read = np.isin(
            np.arange(columns_used(kernel_pass)), [number for number in kernel_pass.reads_numbers if number != SEED]
        )

    def run(self, tensors: Tensors) -> None:
        kernel_pass, batch, numbers = self._pass, self._batch, self._numbers[self._batch.ledger_rows]
        columns = self._columns(tensors)
        accumulator = Accumulator(kernel_pass, tensors, columns[self._model])
        seeds = numbers[:, SEED].astype(np.int64).tolist() if SEED in kernel_pass.reads_numbers else []
        rows = np.where(self._is_read, numbers[:, : len(self._is_read)], 0.0).tolist()
        alike: dict[tuple[float, ...], list[int]] = defaultdict(list)
        for index, (row, proceeds) in enumerate(zip(rows, numbers[:, PROCEED].tolist())):
            if proceeds or not kernel_pass.stores:
                alike[tuple(row)].append(index)

        limit = piece_limit(batch.device)
        for key, indices in alike.items():
            script = script_for(kernel_pass, key)
            for members in bundles_of(indices, self._sizes, 0 if batch.one_at_a_time else limit):
                bundled = [[column[index] for index in members] for column in columns]
                bundled_seeds = [seeds[index] for index in members] if seeds else []
                bundle = Bundle(bundled, self._model, key, bundled_seeds, accumulator.targets(members))
                for piece in cut(bundle, script, limit):
                    accumulator.add(members, piece.sum_targets, execute_on(batch.device, script, piece))
        for column, sums in accumulator.wait_for_totals().items():
            self._numbers[batch.ledger_rows, column] = sums

    def _columns(self, tensors: Tensors) -> list[Sequence[Tensor]]:
        """Each operand's tensors, in the shapes of the pass's elements."""
        kernel_pass = self._pass
        columns = [tensors[operand.name] for operand in kernel_pass.operands]
        for n, operand in enumerate(kernel_pass.operands):
            if operand.per == Per.ELEMENT and kernel_pass.over != Per.ELEMENT:
                columns[n] = [
                    tensor.view(shape) for tensor, shape in zip(columns[n], self._batch.shapes[:, 1:].tolist())
                ]
        for n, operand in enumerate(kernel_pass.operands):
            if operand.per != Per.ELEMENT:
                columns[n] = [_spread(*pair, operand.per) for pair in zip(columns[n], columns[self._model])]
        return columns


def _model_operand(kernel_pass: Pass) -> int:
    """The operand that gives each parameter's shape, and the order in which its elements are numbered."""
    whole = [
        n for n, operand in enumerate(kernel_pass.operands) if operand.per == Per.ELEMENT and not operand.per_block
    ]
    # The blocks of 8-bit codes follow their own order in memory, which a matrix call's tensors need not share.
    codes = [n for n in whole if kernel_pass.operands[n].dtype == torch.uint8]
    return next(n for n in (*codes, *kernel_pass.stores, *whole) if n in whole)


def _spread(small: Tensor, model: Tensor, per: Per) -> Tensor:
    return torch.broadcast_to(small.view(reduced_shape(model.shape, per)), model.shape)
