"""Phase 2: measure the gradients' norms, and decide to clip or to skip. The arithmetic is in `compiler.decision`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..backends.batch import as_one_row
from ..backends.choice import TORCH
from ..compiler import columns
from ..compiler.program import GRAD
from ..compiler.stages import gradient_norm_pass
from ..params.operands import has_values
from .jobs import Job, Policy
from .plan import Plan


def measure(plan: Plan, jobs: Sequence[Job], params: Sequence[Tensor], policy: Policy) -> None:
    if policy.measures:
        for job in jobs:
            job.measure()
        plan.add_up(columns.MEASURED, params)
        if plan.span is not None:
            plan.span.add_up_squares(plan.home.tensor[:, columns.MEASURED])
    plan.decide(policy)


def wait_for_record(
    plan: Plan, jobs: Sequence[Job], params: Sequence[Tensor], has_run: bool
) -> tuple[np.ndarray, float]:
    """For each slot, the norms of the gradient, the weights and the update. And the global norm."""
    for job in () if has_run else jobs:  # the update would have measured the weights
        weights = plan.home.tensor[:, columns.WEIGHT_SQUARES]
        weights[job.slots] = torch.from_numpy(squares_of(job.local_weights())[:, 0]).to(weights.device)
    plan.add_up(columns.RECORDED, params)
    numbers = plan.home.start_reading().wait()
    norms = np.column_stack([numbers[:, columns.NORM], np.sqrt(numbers[:, columns.RECORDED])])
    return norms, float(numbers[0, columns.GRAD_NORM])


def squares_of(tensors: Sequence[Tensor]) -> np.ndarray:
    """The `MEASURED` columns for any tensors, outside a plan. It waits for their devices."""
    alike: dict[object, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if has_values(tensor):
            alike[tensor.device, tensor.dtype, tensor.layout].append(index)
    squares = np.zeros((len(tensors), 2))
    for indices in alike.values():
        own, numbers = [tensors[index] for index in indices], np.zeros((len(indices), columns.FIRST_OWN))
        TORCH.run_once(gradient_norm_pass(own[0].dtype), {GRAD: own}, as_one_row(own), numbers)
        squares[indices] = numbers[:, columns.MEASURED]
    return squares
