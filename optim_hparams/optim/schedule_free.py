"""Schedule-free AdamW (Defazio et al., 2024, arXiv:2405.15682), which averages where others decay the lr.

`z` takes Adam's steps without momentum, `x` is a weighted average of `z`, and gradients are taken between the two:

    z = z - lr (g / (√v̂ + eps) + weight_decay y)        x = (1 - c) x + c z        y = β1 x + (1 - β1) z

`c` is this step's share of the weights `t^r lr_max^weight_lr_power`. The parameter holds `y` in training and `x` in
evaluation, and either follows from the other and `z`.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from .._errors import ConfigError
from .._numbers import BELOW_ONE, BETWEEN_0_AND_1, FINITE, NOT_NEGATIVE
from .._signals import uninterrupted
from ..params.wrappers import Wrappers
from ..rules import Rule, State, Value, sqrt
from ..rules.rule import Coefficients, Group
from ..step.plan import Member
from .averaging import Average
from .fused import FusedOptimizer
from .options import TorchOptions

_TRAINED = "train_weight"  # `y`, kept in evaluation because the way back from `x` would round it


def _coefficients(group: Group, step: int) -> Coefficients:
    (beta1, beta2), k = group["betas"], group["k"] + 1
    lr = group["lr"] * min(k / (group["warmup_steps"] or 1), 1)
    lr_max = max(lr, group["lr_max"])
    weight = k ** group["r"] * lr_max ** group["weight_lr_power"]
    weight_sum = group["weight_sum"] + weight
    return {
        **{name: group[name] for name in ("eps", "weight_decay")},
        **{"lr": lr, "lr_max": lr_max, "weight_sum": weight_sum, "share": weight / weight_sum if weight_sum else 0.0},
        **{"beta1": beta1, "beta2": beta2, "correction": 1 / (1 - beta2 ** min(step, k))},
    }


def _direction(param: Value, grad: Value, state: Any, c: Any) -> Value:
    state.k, state.scheduled_lr, state.lr_max, state.weight_sum = state.k + 1, c.lr, c.lr_max, c.weight_sum
    state.exp_avg_sq = c.beta2 * state.exp_avg_sq + (1 - c.beta2) * grad * grad
    heading = c.with_decay(grad / (sqrt(state.exp_avg_sq * c.correction) + c.eps), c.weight_decay)
    towards_z = c.share * (param - state.z)
    state.z = state.z - c.lr * heading
    return towards_z + c.lr * (1 - c.beta1 * (1 - c.share)) * heading


def _between(weight: Tensor, z: Tensor, share: float) -> Tensor:
    return weight.detach().to(z.dtype).lerp(z.to(weight.device), share)


def _average_of(trained: Tensor, z: Tensor, group: Group) -> Tensor:
    return _between(trained, z, 1 - 1 / group["betas"][0])


class AdamWScheduleFree(FusedOptimizer):
    """Schedule-free AdamW, as in schedulefree. Evaluate and save inside `averaged()`, or after `eval()`.

    Args:
        params: Tensors, named tensors or group dicts.
        lr: Learning rate.
        betas: How near to the average the gradient is taken, and the decay rate of the average of its square.
        eps: Added to the root of the square average.
        weight_decay: Each step subtracts lr * weight_decay times the weights.
        warmup_steps: The length of a linear warm-up.
        r: The power of the step number in the average's weights.
        weight_lr_power: The power of the lr in those weights.
        **options: Any of `Options`, such as `clip=1.0` to clip the gradients, or `state_dtype="8bit"` to save memory.

    Example:
        >>> optimizer = AdamWScheduleFree(model.named_parameters(), lr=2.5e-3, warmup_steps=100)
    """

    rule = Rule(
        "adamw_schedule_free",
        {"z": State(None, exact=True), "exp_avg_sq": 0.0},
        _coefficients,
        direction=_direction,
        places_decay=True,
        per_group={"k": 0, "weight_sum": 0.0, "lr_max": -1.0, "scheduled_lr": 0.0, "train_mode": True},
    )
    decay_style = "scaled"
    _ranges = {  # noqa: RUF012
        "betas": [BETWEEN_0_AND_1, BELOW_ONE], "warmup_steps": NOT_NEGATIVE, "r": FINITE,
        "weight_lr_power": NOT_NEGATIVE, "k": NOT_NEGATIVE, "weight_sum": NOT_NEGATIVE,
    }  # fmt: skip

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        **options: Unpack[TorchOptions],
    ) -> None:
        adam = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "warmup_steps": warmup_steps}
        super().__init__(params, {**adam, "r": r, "weight_lr_power": weight_lr_power}, **options)

    @classmethod
    def _read(cls, group: Mapping[str, Any]) -> dict[str, Any]:
        if group.get("cautious"):
            raise ConfigError("it would have no effect: without momentum, each step follows its gradient", ["cautious"])
        return super()._read(group)

    def train(self, model: nn.Module | None = None) -> None:
        """Put the weights that are trained into the parameters. A new optimizer is in this mode.

        Under FSDP2, pass the `model` unless a recipe has built this for it, so that its gathered weights are dropped.
        """
        self._switch(model, train_mode=True)

    def eval(self, model: nn.Module | None = None) -> None:
        """Put their average there, to be evaluated or saved. `model` is as for `train`."""
        self._switch(model, train_mode=False)

    def _reshard(self, model: nn.Module | None) -> None:
        self._wrappers = self._wrappers if model is None else Wrappers(model)
        if self._wrappers is not None and self._wrappers.reshard():
            return
        # FSDP2 shards the rows of every parameter, and tensor parallelism alone does not.
        layouts = (getattr(param, "placements", ()) for group in self.param_groups for param in group["params"])
        if all(any(getattr(placement, "dim", None) == 0 for placement in layout) for layout in layouts):
            problem = "FSDP2 may keep using its gathered copies of the weights"
            warnings.warn(f"{problem}: give this optimizer's eval() and train() the whole model", stacklevel=4)

    def _switch(self, model: nn.Module | None, train_mode: bool) -> None:
        groups = [group for group in self._groups() if group["train_mode"] != train_mode]
        # Trainers call these two unasked. Inside `averaged()`, the right weights are in place already.
        if not groups or self._shows_averages:
            return
        self._reshard(model)
        for group in groups:
            with uninterrupted(), torch.no_grad():
                for param in group["params"]:
                    if self.state.get(param, {}).get("z") is not None:
                        (self._to_train_mode if train_mode else self._to_eval_mode)(group, param)
                group["train_mode"] = train_mode

    def _to_eval_mode(self, group: Group, param: Tensor) -> None:
        state = self.state[param]
        state[_TRAINED] = param.detach().clone()
        param.copy_(_average_of(param, state["z"], group))

    def _to_train_mode(self, group: Group, param: Tensor) -> None:
        z, kept = self.state[param]["z"], self.state[param].pop(_TRAINED, None)
        trained = _between(param, z, 1 - group["betas"][0])
        if kept is not None and kept.shape == param.shape:  # it holds, unless other weights have been loaded since
            kept = kept.to(param.device, param.dtype)
            trained = torch.where(_average_of(kept, z, group).to(param.dtype) == param, kept, trained)
        param.copy_(trained)

    def _averages(self) -> list[Average]:
        def x_of(group: Group, param: Tensor) -> Tensor | None:
            z = self.state.get(param, {}).get("z")
            return _average_of(param, z, group) if group["train_mode"] and z is not None else None

        others = (group for group in self._groups() if group["ema_decay"] is None)
        return [*super()._averages(), *(Average(group, functools.partial(x_of, group)) for group in others)]

    def _step_members(self) -> list[Member]:
        if not all(group["train_mode"] for group in self._groups()):
            raise RuntimeError("the parameters hold the average, which is not the one to train: call train() first")
        return super()._step_members()
