"""The `torch` back end: a program as multi-tensor torch operations, for any device, dtype and layout."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..batch import TOTAL, Batch, Columns, with_totals
from ..program import GRAD, Program
from .execute import Bundle, execute
from .norms import tensor_squares
from .pieces import bundle_indices, cut, piece_limit
from .plan import plan_for


def _host_can_read(squares: Tensor) -> bool:
    return squares.is_cpu


class TorchBatch(Batch):
    name = "torch"

    def __init__(self, program: Program, columns: Columns, rows: Sequence[int], clipped: Sequence[bool]) -> None:
        super().__init__(program, columns, rows, clipped)
        self._limit = piece_limit(self.device)
        self._bundles = bundle_indices(columns[GRAD], self._limit, rows)

    def measure(self, grads: Sequence[Tensor]) -> Tensor:
        return with_totals(tensor_squares(grads), self.clipped)

    def update(self, columns: Columns, scalars: np.ndarray, seeds: np.ndarray | None, squares: Tensor | None) -> None:
        program = self.program
        proceed = factors = None
        if squares is not None and program.variant.skip_nonfinite:
            if not _host_can_read(squares):
                proceed = squares[TOTAL].isfinite()  # decided on the device, so that the host does not wait
            elif not math.isfinite(squares[TOTAL]):
                return
        if squares is not None and program.scales_gradient:
            factors = self._clip_factors(scalars, squares).to(program.compute_dtype).to(self.device)

        numbers = scalars.tolist()
        plans = [plan_for(program, row, gated=proceed is not None) for row in numbers]
        for indices in self._bundles:
            row = self.rows[indices[0]]
            bundle = Bundle([[column[i] for i in indices] for column in columns], numbers[row], proceed)
            if factors is not None:  # under a global norm, one row means one factor
                shared = program.variant.clip == "norm"
                bundle.clip_factor = factors[indices[0]] if shared else [factors[i] for i in indices]
            if seeds is not None:
                bundle.seeds = seeds[indices].tolist()
            for piece in cut(bundle, self._limit, touched_rows_only=plans[row].ignores_zero_gradient):
                execute(plans[row], piece)
