"""From a plan to one optimizer."""

from __future__ import annotations

import glob
import warnings
from collections.abc import Mapping

from torch.optim import Optimizer

from .._errors import under
from ..groups import Plan
from ..groups.inventory import Modules, take_inventory
from ..groups.selection import by_glob
from ..groups.spec import OptimizerSpec
from ..optim import Clip
from ..optim.combined import Combined
from ..optim.options import DEFAULTS, OF_STORAGE
from .clip import ClipHparams
from .kernel import KernelHparams
from .optimizer import KERNEL_OPTIONS, OptimizerHparams, refuse_kernel_options


def clip_for(model: Modules, plan: Plan, hparams: ClipHparams | None) -> Clip | None:
    """The recipe's globs reach a tied parameter under all its names. The optimizer knows only the first."""
    if hparams is None:
        return None
    with under("clip"):
        found = by_glob(take_inventory(model).entries, hparams.exclude, "exclude") if hparams.exclude else set()
    excluded = {id(entry.param) for entry in found}
    names = [planned.name for planned in plan.values() if not planned.frozen and id(planned.param) in excluded]
    return Clip(
        hparams.type, hparams.threshold, list(map(glob.escape, names)), hparams.spike_sigma, hparams.spike_window
    )


def assemble(
    plan: Plan, optimizers: Mapping[OptimizerSpec, OptimizerHparams], clip: Clip | None, kernel: KernelHparams
) -> Optimizer:
    planned = list(zip(plan._groups, plan.param_groups()))
    groups_of = {}
    for spec, hparams in optimizers.items():
        if own := [(group, data) for group, data in planned if group.optimizer is spec]:
            hparams._warn_if_overridden([group.replaced for group, _ in own])
            groups_of[spec] = [data for _, data in own]
        else:
            warnings.warn(f"{spec.name} has no parameter to step: rules give them all to others", stacklevel=3)

    options = {name: getattr(kernel, name) for name in KERNEL_OPTIONS}
    if not any(optimizers[spec]._is_fused() for spec in groups_of):
        with under("kernel"):
            refuse_kernel_options(" + ".join(spec.name for spec in groups_of), options)
    unfused = " + ".join(spec.name for spec in groups_of if not optimizers[spec]._is_fused())
    ignored = " or ".join(name for name in OF_STORAGE if options[name] != DEFAULTS[name])
    if unfused and ignored:
        message = f"{unfused} is not fused, so its parameters do not get the kernel's {ignored}"
        warnings.warn(f"{message}. In 16-bit weights, most of its updates may be rounded away", stacklevel=3)
    if len(groups_of) == 1:
        ((spec, groups),) = groups_of.items()
        limit = {} if kernel.max_skips is None else {"max_skips": kernel.max_skips}
        return optimizers[spec].initialize_object(groups, clip=clip, nonfinite=kernel.nonfinite, **options, **limit)
    members = [
        optimizers[spec]._construct(groups, options if optimizers[spec]._is_fused() else {})
        for spec, groups in groups_of.items()
    ]
    return Combined(members, clip, kernel.nonfinite, max_skips=kernel.max_skips)
