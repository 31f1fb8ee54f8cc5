"""How a parameter and its state will be held. The size is found by stepping one that has a shape and no memory."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler import storage
from ..compiler.program import HALF_DTYPES
from ..compiler.trace import state_layouts
from ..groups.plan import GroupPlan, ParamPlan
from ..groups.spec import OptimizerSpec
from ..optim.options import defaults_of
from ..params.coded_state import as_stored
from ..params.state import Storage
from ..rules.value import Per
from ..schedules import fields
from .kernel import KernelHparams
from .optimizer import OptimizerHparams
from .schedule import SchedulerHparams

Bytes = tuple[int | None, int]  # on the device and on the host


def precision_of(
    optimizers: Mapping[OptimizerSpec, OptimizerHparams], kernel: KernelHparams, planned: ParamPlan
) -> tuple[str, str, str]:
    """The parameter's dtype, its rounding and the dtype of its state, as a plan shows them."""
    param, group = planned.param, planned._group
    if planned.frozen:
        return _name_of(param.dtype), "", ""
    held = _storage_of(group, kernel)
    rounding, is_fused = held.rounding_for(param.dtype), optimizers[group.optimizer]._is_fused()
    state = held.dtype_for(param) if is_fused else _given_dtype(param.dtype, held)
    return _name_of(param.dtype), rounding if param.dtype in HALF_DTYPES else "-", _name_of(state)


def _storage_of(group: GroupPlan, kernel: KernelHparams) -> Storage:
    return Storage(*(group.settings.get(name, getattr(kernel, name)) for name in defaults_of("storage")))


def _given_dtype(dtype: torch.dtype, held: Storage) -> torch.dtype:
    """The dtype in which another library's optimizer is given a parameter."""
    return dtype if held.rounding_for(dtype) == "nearest" else torch.float32


def _name_of(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return name.replace("uint8", "8bit").replace("bfloat", "bf").replace("float", "fp")


def state_bytes(
    optimizers: Mapping[OptimizerSpec, OptimizerHparams], kernel: KernelHparams, schedules: Sequence[SchedulerHparams]
) -> Callable[[ParamPlan], Bytes]:
    """The function gives None where another library's optimizer cannot step a meta tensor."""

    @functools.cache
    def measured(group: GroupPlan, shape: torch.Size, dtype: torch.dtype) -> Bytes:
        hparams = optimizers[group.optimizer]
        dtype = dtype if hparams._is_fused() else _given_dtype(dtype, _storage_of(group, kernel))
        param = torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)
        param.grad = torch.empty_like(param)
        options = {name: getattr(kernel, name) for name in defaults_of("storage")} if hparams._is_fused() else {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # `build` gives them
            optimizer = hparams._construct([{**group.settings, "params": [param]}], options)
            try:
                _take_to_peaks(optimizer.param_groups[0], group.rules, schedules)
                optimizer.step()
            except Exception:  # a stranger's step can raise anything
                if hparams._is_fused():
                    raise
                return None, 0
        sizes = {
            key: value.nbytes for key, value in as_stored(optimizer.state[param]).items() if isinstance(value, Tensor)
        }
        on_host = sum(sizes.get(key, 0) for key in _offloaded_keys(optimizer)) if options else 0
        return sum(sizes.values()) - on_host, on_host

    return lambda planned: measured(planned._group, planned.param.shape, planned.param.dtype)


def _take_to_peaks(group: dict[str, Any], rules: Sequence[str], schedules: Sequence[SchedulerHparams]) -> None:
    """A momentum that is scheduled from 0 needs its state only later."""
    for schedule in schedules:
        field, values = fields.field_named(group, schedule.field), getattr(schedule, "values", None)
        if field and values and (not schedule.only or set(schedule.only) & set(rules)):
            fields.set_value(group, field, max(values))


def _offloaded_keys(optimizer: Any) -> list[str]:
    """The keys of the state that would be offloaded if the parameter were on a GPU."""
    (binding,) = optimizer._step_members()
    if not binding.settings[0]["storage"].offload:
        return []
    layouts = state_layouts(binding.sample_programs()[0].variant).items()
    return [storage.operands(name, layout.dtype)[0].name for name, layout in layouts if layout.per == Per.ELEMENT]
