"""pi-limit's clipping wrapper and SGD."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.optim import Optimizer

from .._numbers import number
from ..groups.inventory import take_inventory
from ..groups.layers import end_layers
from ..hparams import ParamGroupsHparams, SGDHparams
from ..optim import SGD, Clip
from ..optim.combined import Combined
from ..recipe import Recipe


class _AssignableThreshold:
    clip: Any

    @property
    def gclip(self) -> float:
        """The clip threshold; 0 is off."""
        return self.clip.threshold

    @gclip.setter
    def gclip(self, threshold: float) -> None:
        self.clip = Clip(self.clip.type, threshold, self.clip.exclude)


class GClipWrapper(_AssignableThreshold, Combined):
    """Clips, then steps `optimizer`. It is an optimizer itself, with the same groups and state.

    Args:
        optimizer: Any torch optimizer.
        model: The model that it trains.
        gclip: The threshold; 0 is off. It can be reassigned.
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
        super().__init__([optimizer], Clip("per_param" if gclip_per_param else "norm", gclip, exclude), fuse=False)


class InfSGD:
    """SGD with multipliers for the biases and the first and last layers, and clipping.

    On an ordinary module it is `optim_hparams.optim.SGD`. A model with a `step` method of its own (an
    infinite-width network) is asked to clip and step itself. `lr` and `gclip` can be reassigned.
    """

    lr: float
    gclip: float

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
        self._set_up(model, sgd, groups, Clip("per_param" if gclip_per_param else "norm", gclip))

    def _set_up(self, model: Any, sgd: SGDHparams, groups: ParamGroupsHparams, clip: Clip) -> None:
        self._model, self._sgd, self._groups, self._per_param = model, sgd, groups, clip.type == "per_param"
        self.lr, self.gclip = sgd.lr, clip.threshold

    def step(self, buffer: Any = None) -> Any:
        groups = self._groups
        if self.gclip > 0:
            is_last_held = groups.last_layer_lr_mult == 0
            self._model.gclip(self.gclip, buffer=buffer, per_param=self._per_param, exclude_last_layer=is_last_held)
        self._model.step(
            self.lr,
            wd=self._sgd.weight_decay,
            buffer=buffer,
            momentum=self._sgd.momentum,
            bias_lr_mult=groups.bias_lr_mult,
            first_layer_lr_mult=groups.first_layer_lr_mult,
            last_layer_lr_mult=groups.last_layer_lr_mult,
            apply_lr_mult_to_wd=groups.apply_lr_mult_to_wd,
        )

    def zero_grad(self) -> None:
        self._model.zero_grad()


class _ModuleSGD(_AssignableThreshold, SGD, InfSGD):
    __init__ = InfSGD.__init__

    def _set_up(self, model: Any, sgd: SGDHparams, groups: ParamGroupsHparams, clip: Clip) -> None:
        SGD.__init__(self, Recipe(sgd, groups).plan(model).param_groups(), clip=clip, **sgd._values())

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
