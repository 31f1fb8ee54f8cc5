"""The `torch` back end: a pass as multi-tensor torch operations, for any device, dtype and layout.

Its numbers are Python floats, so on an accelerator it waits for any norm that they depend on.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from ...compiler.program import PROCEED, SEED, Pass
from ...rules.value import Per
from ..batch import Backend, Batch, Numbers, reduced_shape
from .calls import script_for
from .execute import Bundle, execute
from .pieces import bundles_of, cut, piece_limit
from .sums import Accumulator


class TorchBackend(Backend):
    name = "torch"

    def run(self, walk: Pass, batch: Batch, numbers: np.ndarray | None) -> list[Numbers]:
        columns = [batch.tensors[operand.name] for operand in walk.operands]
        whole = _model_operand(walk)
        for n, operand in enumerate(walk.operands):
            if operand.per != Per.ELEMENT:
                columns[n] = [_spread(*pair, operand.per) for pair in zip(columns[n], columns[whole])]
        accumulator = Accumulator(walk, batch, columns[whole])

        rows = [[]] * len(batch.shapes) if numbers is None else numbers.tolist()
        is_stochastic = any(instruction.op == "seed" for instruction in walk.instructions)
        seeds = [int(row[SEED]) for row in rows] if is_stochastic else []
        alike: dict[tuple[float, ...], list[int]] = defaultdict(list)
        for index, row in enumerate(rows):
            if is_stochastic:
                row[SEED] = 0.0
            if not walk.stores or row[PROCEED]:
                alike[tuple(row)].append(index)

        limit = piece_limit(batch.device)
        sizes = batch.sizes(Per.ELEMENT).tolist()
        for row, indices in alike.items():
            script = script_for(walk, row)
            for members in bundles_of(indices, sizes, 0 if batch.one_at_a_time else limit):
                tensors = [[column[index] for index in members] for column in columns]
                own_seeds = [seeds[index] for index in members] if seeds else []
                bundle = Bundle(tensors, whole, row, own_seeds, accumulator.targets(members))
                for piece in cut(bundle, script, limit):
                    accumulator.add(members, piece.sum_targets, execute(script, piece))
        return accumulator.results()


def _model_operand(walk: Pass) -> int:
    """The operand that gives each parameter's shape, and the order in which its elements are numbered."""
    whole = [n for n, own in enumerate(walk.operands) if own.per == Per.ELEMENT and not own.per_block]
    # The blocks of 8-bit codes follow their own order in memory, which a matrix call's tensors need not share.
    codes = [n for n in whole if walk.operands[n].dtype == torch.uint8]
    return next(n for n in (*codes, *walk.stores, *whole) if n in whole)


def _spread(small: Tensor, model: Tensor, per: Per) -> Tensor:
    return torch.broadcast_to(small.view(reduced_shape(model.shape, per)), model.shape)
