"""pi-limit's clipping wrapper and SGD."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .._errors import ConfigError
from .._numbers import FINITE, number
from ..groups.inventory import take_inventory
from ..groups.layers import end_layers
from ..hparams import ParamGroupsHparams, SGDHparams
from ..migrate import pickles
from ..optim import SGD, Clip
from ..optim.combined import Combined
from ..recipe import Recipe

_MULTIPLIERS = ("bias_lr_mult", "first_layer_lr_mult", "last_layer_lr_mult", "apply_lr_mult_to_wd")


def _threshold(gclip: float) -> float:
    """pi-limit turns clipping off with any number up to 0. Its own default is -1."""
    return max(number("gclip", gclip, FINITE), 0.0)


class _AssignableThreshold:
    clip: Any

    @property
    def gclip(self) -> float:
        """The clip threshold; 0 is off, and a negative one is taken as 0."""
        return self.clip.threshold

    @gclip.setter
    def gclip(self, threshold: float) -> None:
        self.clip = dataclasses.replace(self.clip, threshold=_threshold(threshold))


class GClipWrapper(_AssignableThreshold, Combined):
    """Clips, then steps `optimizer`. It is an optimizer itself, with the same groups and state.

    Args:
        optimizer: Any torch optimizer.
        model: The model that it trains.
        gclip: The threshold; 0 or less is off. It can be reassigned.
        gclip_per_param: Clip each tensor's norm instead of the global one.
        gclip_exclude_last_layer: Leave the last layer's weight out of the global norm, and unscaled.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module,
        gclip: float,
        gclip_per_param: bool,
        gclip_exclude_last_layer: bool = False,
    ) -> None:
        last = {id(entry.param) for entry in end_layers(take_inventory(model))[1]} if gclip_exclude_last_layer else ()
        exclude = [param for group in optimizer.param_groups for param in group["params"] if id(param) in last]
        clip = Clip("per_param" if gclip_per_param else "norm", _threshold(gclip), exclude)
        super().__init__([optimizer], clip, fuse=False)
        self.model = model

    @property
    def optimizer(self) -> Optimizer:
        """The wrapped optimizer. Another one can be assigned."""
        return self._members[0]

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        self._members, self.defaults = [optimizer], dict(optimizer.defaults)
        self._sync_members()


class InfSGD:
    """SGD with multipliers for the biases and the first and last layers, and clipping.

    On an ordinary module it is `optim_hparams.optim.SGD`. A model with a `step` method of its own (an
    infinite-width network) is asked to clip and step itself. Every argument is an attribute that can be reassigned.
    """

    model: Any
    lr: float
    wd: float
    momentum: float
    bias_lr_mult: float
    first_layer_lr_mult: float
    last_layer_lr_mult: float
    apply_lr_mult_to_wd: bool
    gclip: float
    gclip_per_param: bool

    def __new__(cls, model: Any = None, *args: Any, **kwargs: Any) -> InfSGD:
        is_ordinary = isinstance(model, nn.Module) and not callable(getattr(model, "step", None))
        return super().__new__(_ModuleSGD if cls is InfSGD and is_ordinary else cls)

    def __init__(
        self,
        model: Any,
        lr: float,
        wd: float = 0,
        momentum: float = 0,
        bias_lr_mult: float = 1,
        first_layer_lr_mult: float = 1,
        last_layer_lr_mult: float = 1,
        apply_lr_mult_to_wd: bool = True,
        gclip: float = 0,
        gclip_per_param: bool = False,
    ) -> None:
        groups = ParamGroupsHparams(
            bias_lr_mult=bias_lr_mult,
            first_layer_lr_mult=first_layer_lr_mult,
            last_layer_lr_mult=last_layer_lr_mult,
            apply_lr_mult_to_wd=apply_lr_mult_to_wd,
        )
        sgd = SGDHparams(lr=lr, momentum=momentum, weight_decay=wd)
        self._set_up(model, sgd, groups, Clip("per_param" if gclip_per_param else "norm", _threshold(gclip)))

    def _set_up(self, model: Any, sgd: SGDHparams, groups: ParamGroupsHparams, clip: Clip) -> None:
        self.model, self.lr, self.wd, self.momentum = model, sgd.lr, sgd.weight_decay, sgd.momentum
        self.gclip, self.gclip_per_param = clip.threshold, clip.type == "per_param"
        vars(self).update({name: getattr(groups, name) for name in _MULTIPLIERS})

    def step(self, buffer: Any = None) -> Any:
        if self.gclip > 0:
            is_last_held = self.last_layer_lr_mult == 0
            self.model.gclip(self.gclip, buffer=buffer, per_param=self.gclip_per_param, exclude_last_layer=is_last_held)
        multipliers = {name: getattr(self, name) for name in _MULTIPLIERS}
        self.model.step(self.lr, wd=self.wd, buffer=buffer, momentum=self.momentum, **multipliers)

    def zero_grad(self) -> None:
        self.model.zero_grad()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(pickles.of_inf_sgd(state))


class _ModuleSGD(_AssignableThreshold, SGD, InfSGD):
    __init__ = InfSGD.__init__

    def _set_up(self, model: Any, sgd: SGDHparams, groups: ParamGroupsHparams, clip: Clip) -> None:
        SGD.__init__(self, _planned(model, sgd, groups), clip=clip, **sgd._values())
        vars(self).update({name: getattr(groups, name) for name in _MULTIPLIERS})
        vars(self).update(model=model, wd=sgd.weight_decay, momentum=sgd.momentum)

    def __setattr__(self, name: str, value: Any) -> None:
        """The groups follow from the arguments, so assigning one plans them again."""
        if name in ("model", "wd", "momentum", *_MULTIPLIERS):
            if "model" not in vars(self):
                raise AttributeError(f"{name} cannot be assigned: this optimizer was pickled without its model")
            arguments = {**vars(self), name: value}
            sgd = SGDHparams(lr=self.lr, momentum=arguments["momentum"], weight_decay=arguments["wd"])
            planned = _planned(
                arguments["model"], sgd, ParamGroupsHparams(**{key: arguments[key] for key in _MULTIPLIERS})
            )
            self.defaults.update(momentum=sgd.momentum, weight_decay=sgd.weight_decay)
            if name == "model":
                self.param_groups.clear()
                self.state.clear()
                self.param_groups.extend(planned)
            for group, new in zip(self.param_groups, planned):
                group.update(new, momentum=sgd.momentum)
            self._groups()
        super().__setattr__(name, value)

    @property
    def gclip_per_param(self) -> bool:
        return self.clip.type == "per_param"

    @gclip_per_param.setter
    def gclip_per_param(self, per_param: bool) -> None:
        self.clip = dataclasses.replace(self.clip, type="per_param" if per_param else "norm")

    @property
    def lr(self) -> float:
        """The lr at multiplier 1."""
        scaled = (float(group["lr"]) / group["lr_mult"] for group in self.param_groups if group.get("lr_mult"))
        return next(scaled, self.defaults["lr"])

    @lr.setter
    def lr(self, lr: float) -> None:
        lr = number("lr", lr)
        for group in self.param_groups:
            group["lr"] = lr * group.get("lr_mult", 1.0)


def _planned(model: nn.Module, sgd: SGDHparams, groups: ParamGroupsHparams) -> list[dict[str, Any]]:
    if names := [name for name, param in model.named_parameters() if hasattr(param, "pi")]:
        raise ConfigError(
            f"{names[0]!r} keeps its gradient in `.pi.grad`, as pi-limit's infinite-width layers do, so it would never "
            "be trained. Use pi-limit's own optimizer for such a network"
        )
    return Recipe(sgd, groups).plan(model).param_groups()
