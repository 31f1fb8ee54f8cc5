"""Without a recipe: taking over the optimizer that the trainer has built."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ..._errors import ConfigError
from ...checkpoint.restorer import read_resume_policy
from ...groups.inventory import take_inventory
from ...hparams.optimizers import BUILT_IN
from ...optim import FusedOptimizer, adopt
from ...optim.base import ClippingOptimizer
from ...optim.wrapped import unwrapped
from ...params.state import IN_FP32
from ...recipe import Recipe
from ...schedules.time import Clock
from .arguments import quietly_read


def taken_over(optimizer: Optimizer, model: nn.Module, resume: str | None) -> Optimizer:
    """Our equivalent, or else the trainer's own."""
    try:
        adopted = adopt(optimizer)
    except ConfigError as error:
        warnings.warn(f"the trainer's own optimizer steps and is not fused: {error}", stacklevel=2)
        return optimizer
    ours: Any = unwrapped(adopted)
    ours._hparams_keyword = "resume"
    if resume is not None:
        ours._resume_policy = read_resume_policy("resume", resume)
    _give_names(ours, model)
    ours._attach_model(model)
    return adopted


def _give_names(optimizer: Optimizer, model: nn.Module) -> None:
    """Add `param_names`, for messages and so that a checkpoint is matched by name."""
    try:
        names = {id(entry.param): entry.name for entry in take_inventory(model).entries}
    except ConfigError:  # FSDP1 has flattened them
        return
    groups = optimizer.param_groups
    if all("param_names" not in group and names.keys() >= set(map(id, group["params"])) for group in groups):
        for group in groups:
            group["param_names"] = [names[id(param)] for param in group["params"]]


def regrouped(optimizer: FusedOptimizer, model: nn.Module, sections: Mapping[str, Any]) -> ClippingOptimizer:
    """A new optimizer, whose groups are those of `optimizer` as a recipe's `param_groups` divide and change them."""
    key = next(key for key, cls in BUILT_IN.items() if cls.optimizer_cls is type(optimizer))
    hparams = BUILT_IN[key](**{name: optimizer.defaults[name] for name in _fields(key) if name in optimizer.defaults})
    kernel = {name: getattr(optimizer, name) for name in ("rounding", "state_dtype")} | sections.get("kernel", {})
    given = []
    for group in optimizer.param_groups:
        settings = {name: group[name] for name in (*_fields(key), "decoupled_weight_decay") if name in group}
        exempt = {id(group["params"][n]) for n in group.get(IN_FP32, ())}
        given.append({**settings, "params": [param for param in group["params"] if id(param) not in exempt]})
        given.append(
            {**settings, "params": [param for param in group["params"] if id(param) in exempt], "state_dtype": "fp32"}
        )
    recipe = Recipe(hparams, **{**sections, "kernel": kernel})
    return recipe._build(model, Clock(), None, always_ours=True, given_groups=given)[0]


def _fields(key: str) -> list[str]:
    return list(BUILT_IN[key].__dataclass_fields__)


def stand_in_for(args: Any) -> tuple[Any, dict[str, Any]] | None:
    """Our class and its arguments, for an `optim` whose library is not installed."""
    try:
        recipe = quietly_read(args, ["--scheduler", "constant"])
    except ConfigError:
        return None
    arguments = recipe.optimizer._arguments(recipe.optimizer._values())
    del arguments["weight_decay"]  # the groups bring it
    return recipe.optimizer.optimizer_cls, {**arguments, "state_dtype": recipe.kernel.state_dtype}


def keep_embeddings_in_fp32(optimizer: Optimizer, model: nn.Module) -> None:
    """Exempt embeddings from 8-bit state, as Trainer does for bitsandbytes' optimizers."""
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    for group in optimizer.param_groups:
        group[IN_FP32] = [n for n, param in enumerate(group["params"]) if id(param) in embeddings]
