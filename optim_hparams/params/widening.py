"""Stochastic rounding for another library's optimizer, which is handed fp32 copies of the 16-bit weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from ..backends.batch import as_one_row
from ..backends.choice import choose_backend
from ..backends.memory import is_dense, is_plain
from ..compiler.columns import FIRST_FREE, SEED
from ..compiler.program import HALF_DTYPES, PARAM
from ..compiler.stages import EXACT, rounding_pass
from .operands import has_values, local


def to_widen(optimizer: Optimizer, rounding: str) -> list[Tensor]:
    """The optimizer's 16-bit parameters, but for those that the library itself is to round to nearest."""
    groups = (group for group in optimizer.param_groups if group.get("rounding", rounding) != "nearest")
    return [param for group in groups for param in group["params"] if param.dtype in HALF_DTYPES]


@contextmanager
def widened(optimizer: Optimizer, params: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """A block in which the optimizer's groups and state have fp32 copies in place of `params`."""
    copies = [param.detach().float().requires_grad_(param.requires_grad) for param in params]
    for param in params:
        state = optimizer.state.get(param, {})
        for key, value in state.items():  # some classes create their state in the constructor
            if type(value) is type(param.data) and value.dtype == param.dtype:
                state[key] = value.float()
    _replace_params(optimizer, dict(zip(params, copies)))
    try:
        yield copies
    finally:
        _replace_params(optimizer, dict(zip(copies, params)))


def _replace_params(optimizer: Optimizer, replacements: Mapping[Tensor, Tensor]) -> None:
    if not replacements:
        return
    for group in optimizer.param_groups:
        group["params"][:] = [replacements.get(param, param) for param in group["params"]]
    for old, new in replacements.items():
        if old in optimizer.state:
            optimizer.state[new] = optimizer.state.pop(old)


def round_into(params: Sequence[Tensor], copies: Sequence[Tensor], seeds: np.ndarray) -> None:
    """Round each copy stochastically into its parameter."""
    weights, alike = list(map(local, params)), defaultdict(list)
    for index, weight in enumerate(weights):
        if has_values(weight):
            alike[weight.device, weight.dtype, is_plain(weight) and is_dense(weight)].append(index)
    for (device, dtype, suits_a_kernel), indices in alike.items():
        tensors = {PARAM: [weights[index] for index in indices], EXACT: [local(copies[index]) for index in indices]}
        numbers = np.ones((len(indices), FIRST_FREE))
        numbers[:, SEED] = seeds[indices]
        obstacle = None if suits_a_kernel else "it is no plain tensor without gaps"
        backend = choose_backend("auto", [rounding_pass(dtype)], device, obstacle)
        batch = as_one_row(tensors[PARAM])._replace(one_at_a_time=not suits_a_kernel)
        backend.run_once(rounding_pass(dtype), tensors, batch, numbers)
    torch.autograd.graph.increment_version(params)
