"""LAMB and LARS, which scale each tensor's step by the norm of its weights. Both follow torch-optimizer.

LAMB (You et al., 2020, arXiv:1904.00962) takes Adam's `m` and `v`, and subtracts `lr t u`:

    u = m / (√v + eps) + weight_decay p            t = min(‖p‖, clamp_value) / ‖u‖

LARS (You et al., 2017, arXiv:1708.03888) is SGD on the gradient `t (g + weight_decay p)`:

    t = trust_coefficient ‖p‖ / (‖g‖ + weight_decay ‖p‖ + eps)

If either norm is 0, LAMB's `t` is 1, and LARS takes the plain gradient. So does LARS where there is no decay.
"""

from __future__ import annotations

import math
from typing import Any, ClassVar

import torch_optimizer
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from .._numbers import NOT_NEGATIVE, Range
from ..compiler.decay import SCALED
from ..rules import Rule, Value, minimum, norm, sqrt, where
from ..rules.rule import Coefficients, Group
from . import sgd
from .adam import MOMENTS, update_moments
from .fused import FusedOptimizer
from .options import TorchOptions


def _lamb_coefficients(group: Group, step: int) -> Coefficients:
    beta1, beta2 = group["betas"]
    root = math.sqrt(1 - beta2**step) if group["debias"] else 1.0
    correction = root / (1 - beta1**step) if group["debias"] else 1.0
    # torch-optimizer corrects the step size. timm corrects the moments, and any of its own settings asks for its way.
    as_timm = group["trust_clip"] or not group["always_adapt"] or group["clamp_value"] == math.inf
    return {
        "beta1": beta1,
        "beta2": beta2,
        "eps": group["eps"] * (root if as_timm else 1.0),
        "correction": correction if as_timm else 1.0,
        "step_size": group["lr"] * (1.0 if as_timm else correction),
        "weight_decay": group["weight_decay"],
        "largest_norm": group["clamp_value"],
        "largest_trust": 1.0 if group["trust_clip"] else math.inf,
        "adapts": float(not group["adam"] and (group["always_adapt"] or group["weight_decay"] != 0)),
    }


def _lamb_direction(param: Value, grad: Value, state: Any, c: Any) -> Value:
    update_moments(grad, state, c)
    update = c.with_decay(c.correction * state.exp_avg / (sqrt(state.exp_avg_sq) + c.eps), c.weight_decay)
    weight_norm, update_norm = minimum(norm(param), c.largest_norm), norm(update)
    trust = where(minimum(weight_norm, update_norm) == 0, 1.0, weight_norm / update_norm)
    return c.step_size * where(c.adapts, minimum(trust, c.largest_trust), 1.0) * update


def _lars_coefficients(group: Group, step: int) -> Coefficients:
    return {
        **sgd.coefficients(group, step),
        **{key: group[key] for key in ("weight_decay", "trust_coefficient", "eps")},
    }


def _lars_direction(param: Value, grad: Value, state: Any, c: Any) -> Value:
    weight_norm, grad_norm = norm(param), norm(grad)
    trust = c.trust_coefficient * weight_norm / (grad_norm + c.weight_decay * weight_norm + c.eps)
    adapts = minimum(c.weight_decay, minimum(weight_norm, grad_norm)) > 0
    return sgd.direction(param, where(adapts, trust * (grad + c.weight_decay * param), grad), state, c)


class Lamb(FusedOptimizer, torch_optimizer.Lamb):
    """LAMB: Adam with a step that is proportional to each tensor's norm.

    Args:
        params: Tensors, named tensors or group dicts.
        lr: Learning rate.
        betas: Decay rates of the averages of the gradient and of its square.
        eps: Added to the root of the square average.
        weight_decay: This times the weight joins Adam's step, before that is scaled.
        clamp_value: The largest weight norm that counts. It may be infinite.
        adam: Do not scale the step at all.
        debias: Correct the averages' bias towards 0.
        always_adapt: If false, scale the step only in groups that have weight decay.
        trust_clip: Never scale the step up.
        **options: Any of `Options`, such as `clip=1.0` to clip the gradients, or `state_dtype="8bit"` to save memory.

    Example:
        >>> optimizer = Lamb(model.named_parameters(), lr=2e-3, weight_decay=0.01, clip=1.0)
    """

    rule = Rule("lamb", MOMENTS, _lamb_coefficients, direction=_lamb_direction, places_decay=True)
    decay_style = SCALED
    _ranges: ClassVar = {"clamp_value": Range(most=math.inf)}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        clamp_value: float = 10.0,
        adam: bool = False,
        debias: bool = False,
        *,
        always_adapt: bool = True,
        trust_clip: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "clamp_value": clamp_value}
        switches = {"adam": adam, "debias": debias, "always_adapt": always_adapt, "trust_clip": trust_clip}
        super().__init__(params, {**defaults, **switches}, **options)


class LARS(sgd.WithMomentum, torch_optimizer.LARS):
    """LARS: SGD with a step that is proportional to each tensor's norm.

    Args:
        params: Tensors, named tensors or group dicts.
        lr: Learning rate.
        momentum: Share of the momentum buffer that each step keeps.
        dampening: Share of the gradient that is kept out of the buffer.
        weight_decay: L2 penalty. A group without one gets plain SGD.
        nesterov: Use Nesterov momentum.
        trust_coefficient: The scaled gradient's norm, as a share of the weights' norm.
        eps: Added to the gradient's norm.
        **options: Any of `Options`, such as `clip=1.0` to clip the gradients, or `state_dtype="8bit"` to save memory.

    Example:
        >>> optimizer = LARS(model.named_parameters(), lr=1.0, momentum=0.9, weight_decay=1e-4)
    """

    rule = Rule("lars", {"momentum_buffer": 0.0}, _lars_coefficients, direction=_lars_direction, places_decay=True)
    _ranges: ClassVar = {**sgd.WithMomentum._ranges, "dampening": NOT_NEGATIVE, "trust_coefficient": NOT_NEGATIVE}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        trust_coefficient: float = 0.01,
        eps: float = 1e-8,
        **options: Unpack[TorchOptions],
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        trust = {"nesterov": nesterov, "trust_coefficient": trust_coefficient, "eps": eps}
        super().__init__(params, {**defaults, **trust}, **options)
