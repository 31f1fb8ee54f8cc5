"""From a plan to one optimizer."""

from __future__ import annotations

import dataclasses
import glob
import json
import warnings
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from .._errors import under
from ..groups import Plan
from ..groups.inventory import Modules, take_inventory
from ..groups.selection import by_glob
from ..groups.spec import OptimizerSpec
from ..optim import Clip, FusedOptimizer
from ..optim.combined import Combined
from ..optim.options import defaults_of
from ..params.naming import PLANNED_FOR
from .base import default_of
from .clip import ClipHparams
from .kernel import KernelHparams
from .optimizer import KERNEL_OPTIONS, OptimizerHparams, only_for_fused, refuse_kernel_options


def clip_for(model: Modules, plan: Plan, hparams: ClipHparams | None, across: Any = None) -> Clip | None:
    """`across` stands in for the recipe's, which cannot name a process group."""
    if hparams is None and across is None:
        return None
    hparams = hparams or ClipHparams(threshold=0)

    def names(key: str) -> list[str]:
        """The recipe's globs reach a tied parameter under all its names. The optimizer knows only the first."""
        globs = getattr(hparams, key)
        found = {id(entry.param) for entry in by_glob(take_inventory(model).entries, globs, key)} if globs else set()
        return [
            glob.escape(name) for name, planned in plan.items() if not planned.frozen and id(planned.param) in found
        ]

    with under("clip"):
        spikes, split = (hparams.spike_sigma, hparams.spike_window), names("split") if hparams.split else None
        return Clip(hparams.type, hparams.threshold, names("exclude"), *spikes, across or hparams.across, split)


def assemble(
    plan: Plan, optimizers: Mapping[OptimizerSpec, OptimizerHparams], clip: Clip | None, kernel: KernelHparams
) -> Optimizer:
    planned = list(zip(plan._groups, plan.param_groups()))
    for _, data in planned:
        data.pop(PLANNED_FOR, None)
    groups_of = {}
    for spec, hparams in optimizers.items():
        if assigned := [(group, data) for group, data in planned if group.optimizer is spec]:
            hparams._warn_if_overridden([group.replaced for group, _ in assigned])
            groups_of[spec] = [data for _, data in assigned]
        else:
            warnings.warn(f"{spec.name} has no parameter to step: rules give them all to others", stacklevel=3)

    options = {name: getattr(kernel, name) for name in KERNEL_OPTIONS}
    if not any(optimizers[spec]._is_fused() for spec in groups_of):
        with under("kernel"):
            refuse_kernel_options(" + ".join(spec.name for spec in groups_of), options)
    unfused = " + ".join(spec.name for spec in groups_of if not optimizers[spec]._is_fused())
    ignored = " or ".join(only_for_fused({name: options[name] for name in defaults_of("storage")}))
    if unfused and ignored:
        warnings.warn(f"{unfused} is not fused, so its parameters do not get the kernel's {ignored}", stacklevel=3)
    if len(groups_of) == 1:
        ((spec, groups),) = groups_of.items()
        limit: dict[str, Any] = {} if kernel.max_skips is None else {"max_skips": kernel.max_skips}
        return optimizers[spec].initialize_object(groups, clip=clip, nonfinite=kernel.nonfinite, **options, **limit)
    members = [
        optimizers[spec]._construct(groups, options if optimizers[spec]._is_fused() else {})
        for spec, groups in groups_of.items()
    ]
    return Combined(members, clip, kernel.nonfinite, max_skips=kernel.max_skips, rounding=kernel.rounding)


def as_in_a_rule(optimizers: Mapping[OptimizerSpec, OptimizerHparams]) -> dict[str, str]:
    """Under the tag that its checkpoints have, each optimizer as a group rule would name it."""
    written = {}
    for spec, hparams in optimizers.items():
        defaults = {field.name: default_of(field) for field in dataclasses.fields(hparams)}
        changed = {name: value for name, value in hparams._values().items() if value != defaults[name]}
        cls = hparams.optimizer_cls
        tag = cls.rule.name if issubclass(cls, FusedOptimizer) else cls.__name__
        written[tag] = json.dumps({spec.name: changed}, default=repr)
    return written
