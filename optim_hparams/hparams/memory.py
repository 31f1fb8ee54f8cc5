"""How much state an optimizer will keep for a parameter, found by stepping one that has a shape and no memory."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ..groups.plan import GroupPlan, ParamPlan
from ..groups.spec import OptimizerSpec
from .kernel import KernelHparams
from .optimizer import OptimizerHparams


def state_bytes(
    optimizers: Mapping[OptimizerSpec, OptimizerHparams], kernel: KernelHparams
) -> Callable[[ParamPlan], int | None]:
    """The function gives None where another library's optimizer cannot step a meta tensor."""

    @functools.cache
    def measured(group: GroupPlan, shape: torch.Size, dtype: torch.dtype) -> int | None:
        hparams, param = optimizers[group.optimizer], torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)
        param.grad = torch.empty_like(param)
        options = {"rounding": kernel.rounding, "state_dtype": kernel.state_dtype} if hparams._is_fused() else {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # `build` gives them
            optimizer = hparams._construct([{**group.settings, "params": [param]}], options)
            try:
                optimizer.step()
            except Exception:  # a stranger's step can raise anything
                if hparams._is_fused():
                    raise
                return None
        return sum(value.nbytes for value in optimizer.state[param].values() if isinstance(value, Tensor))

    return lambda planned: measured(planned._group, planned.param.shape, planned.param.dtype)
