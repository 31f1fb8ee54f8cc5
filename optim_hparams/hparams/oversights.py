"""Warnings about what leaves part of a recipe without effect, where only the user knows what was meant."""

from __future__ import annotations

import warnings
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._torch import disable_dynamo
from ..groups import Plan
from ..params.naming import listing
from ..params.widening import to_widen


def warn_if_lr_reaches_few(flag: str, plan: Plan, main: object) -> None:
    """`flag` has set the lr of the `main` optimizer, which rules may have left with few of the parameters."""
    trained = [planned for planned in plan.values() if not planned.frozen]
    reached = (
        planned for planned in trained if planned._group.optimizer is main and "lr" not in planned._group.replaced
    )
    share = sum(planned.param.numel() for planned in reached) / max(sum(each.param.numel() for each in trained), 1)
    if 0 < share < 0.5:  # at 0, there is a warning already
        warnings.warn(
            f"{flag} reaches only {share:.0%} of the parameters, since group rules give the others an lr or an "
            "optimizer of their own. To scale every lr, set param_groups.lr_mult",
            stacklevel=4,
        )


def watch_for_oversights(optimizer: Optimizer, plan: Plan) -> None:
    left_out = {entry.name: entry.param for entry in plan._everything if not entry.param.requires_grad}
    has_ratios = len({group.get("lr") for group in plan.param_groups()}) > 1
    if left_out or has_ratios:
        optimizer.register_step_pre_hook(_Watcher(left_out, has_ratios))


class _Watcher:
    """A step hook that warns of parameters unfrozen too late, and of a OneCycleLR that undoes the lr ratios."""

    def __init__(self, left_out: dict[str, Tensor], has_ratios: bool) -> None:
        self._left_out, self._has_ratios = left_out, has_ratios

    @disable_dynamo
    def __call__(self, optimizer: Optimizer, *_: Any) -> None:
        groups = optimizer.param_groups
        if self._has_ratios and "max_lr" in groups[0]:
            self._has_ratios = False
            if len({group.get("max_lr") for group in groups}) == 1:
                message = "OneCycleLR has one max_lr for all groups, which undoes the ratios that the recipe gave them"
                warnings.warn(f"{message}. Give it a list, with one for each group", stacklevel=2)
        if thawed := [name for name, param in self._left_out.items() if param.requires_grad and param.grad is not None]:
            stepped = {id(param) for group in groups for param in group["params"]}
            if idle := [name for name in thawed if id(self._left_out.pop(name)) not in stepped]:
                self._left_out = {}
                warnings.warn(
                    f"{listing(idle)} were frozen when the optimizer was built, so it does not train them. Unless "
                    "another optimizer does, call optimizer.add_param_group({'params': [...]}) with what you unfreeze",
                    stacklevel=2,
                )


class LateCastWatcher:
    """A step hook for another library's own object, which rounds to nearest if its weights later get 16 bits."""

    _has_warned = False

    @disable_dynamo
    def __call__(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._has_warned and to_widen(optimizer, "auto"):
            self._has_warned = True
            warnings.warn(
                f"{type(optimizer).__name__} was built before it had 16-bit weights, so their small updates are "
                "rounded away. Build it after casting the model, or accept that with rounding='nearest'",
                stacklevel=2,
            )
