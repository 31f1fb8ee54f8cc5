"""The two-group split of what decays, and checks for torch's own fast modes."""

from __future__ import annotations

from typing import Any

from torch import nn

from .._errors import ConfigError
from .._numbers import number
from ..groups.inventory import Entry, take_inventory
from ..groups.kinds import Exemptions, is_embedding, is_matrix_layer


def separate_decayable_params(
    model: nn.Module, default_decay: bool = True, weight_decay: float | None = None
) -> list[dict[str, Any]]:
    """Two groups, each sorted by name: the parameters that decay, then those that do not.

    Biases, anything under 2 dimensions, norms and embeddings never decay. Linear, convolution and attention
    weights always do.

    Args:
        model: Bare or wrapped. Parameters that need no gradient are left out.
        default_decay: Whether the remaining parameters decay.
        weight_decay: For the first group. With None, the optimizer's own value applies.
    """
    inventory = take_inventory(model)
    exemptions = Exemptions(inventory, ("bias", "norm", "1d"))
    trainable = sorted((entry for entry in inventory.entries if entry.param.requires_grad), key=lambda e: e.name)
    if not trainable:
        raise ConfigError("the model has nothing to train: no parameter requires a gradient")

    def decays(entry: Entry) -> bool:
        is_weight = any(is_matrix_layer(alias.owner) for alias in entry.aliases)
        is_exempt = exemptions.reason(entry) is not None or any(map(is_embedding, entry.aliases))
        return not is_exempt and (is_weight or default_decay)

    decayed: dict[str, Any] = {"params": [], "param_names": []}
    exempt: dict[str, Any] = {"params": [], "param_names": [], "weight_decay": 0.0}
    if weight_decay is not None:
        decayed["weight_decay"] = number("weight_decay", weight_decay)
    for entry in trainable:
        group = decayed if decays(entry) else exempt
        group["params"].append(entry.param)
        group["param_names"].append(entry.name)
    return [decayed, exempt]


def can_use_fused(model: nn.Module) -> bool:
    """Whether all parameters are floating point and on CUDA. This is about torch's `fused=True`, not our kernels."""
    return all(param.is_floating_point() and param.is_cuda for param in model.parameters())


def can_use_foreach(model: nn.Module) -> bool:
    """Whether all parameters are floating point and on the CPU or CUDA, as torch's `foreach=True` wants."""
    return all(param.is_floating_point() and (param.is_cpu or param.is_cuda) for param in model.parameters())
