"""Adafactor (Shazeer and Stern, 2018, arXiv:1804.04235), as torch and as transformers define it.

For a matrix it averages the mean of `g²` over each row, `r`, and over each column, `c`, and takes `v = r c / mean(r)`.
For a vector it averages `v` itself. At step `t`, the newest gradient has the share `t^decay` in each average.

    u = g / √v            û = u / max(1, rms(u) / threshold)

torch's subtracts `min(lr, 1 / √t) max(eps[1], rms(p)) û`, and keeps `√v` and `mean(r)` at least `eps[0]`.
transformers' adds `eps[0]` to `g²`, and subtracts `lr û`, or a moving average of that. With `scale_parameter`, its lr
is first multiplied by `max(eps[1], rms(p))`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from .._errors import ConfigError
from .._numbers import BELOW_ONE, NOT_NEGATIVE, NOT_POSITIVE, Range
from ..compiler.decay import SCALED
from ..rules import Rule, State, Value, maximum, mean, sqrt
from ..rules.rule import Coefficients, Group
from .fused import FusedOptimizer
from .options import TorchOptions


def _rms(x: Value) -> Value:
    return sqrt(mean(x * x))


def _averaged(old: Value, new: Value, c: Any) -> Value:
    return (1 - c.share) * old + c.share * new


def _coefficients(group: Group, step: int) -> Coefficients:
    least_root, least_rms = group["eps"]
    return {
        "share": step ** group["beta2_decay"],
        "step_size": min(group["lr"], 1 / math.sqrt(step)),
        "threshold": group["d"],
        "least_rms": least_rms,
        "least_root": least_root or 0.0,
        "has_least_root": least_root is not None,
    }


def _direction(param: Any, grad: Value, state: Any, c: Any) -> Value:
    least = c.least_root if c.has_least_root else torch.finfo(torch.promote_types(param.dtype, torch.float32)).eps
    if param.ndim >= 2:
        state.row_var = _averaged(state.row_var, mean(grad * grad, "row"), c)
        state.col_var = _averaged(state.col_var, mean(grad * grad, "column"), c)
        variance = state.row_var / maximum(mean(state.row_var, "matrix"), least) * state.col_var
    else:
        variance = state.variance = _averaged(state.variance, grad * grad, c)
    update = grad / sqrt(maximum(variance, least * least))
    return c.step_size * maximum(c.least_rms, _rms(param)) / maximum(1.0, _rms(update) / c.threshold) * update


def _hf_coefficients(group: Group, step: int) -> Coefficients:
    return {
        "share": step ** group["decay_rate"],
        "lr": group["lr"],
        "weight_decay": group["weight_decay"],
        "threshold": group["clip_threshold"],
        "eps": group["eps"][0],
        "least_rms": group["eps"][1],
        "beta1": group["beta1"] or 0.0,
        "has_momentum": group["beta1"] is not None,
        "scale_parameter": bool(group["scale_parameter"]),
    }


def _hf_direction(param: Any, grad: Value, state: Any, c: Any) -> Value:
    if param.ndim >= 2:
        rows = state.exp_avg_sq_row = _averaged(state.exp_avg_sq_row, mean(grad * grad, "row") + c.eps, c)
        columns = state.exp_avg_sq_col = _averaged(state.exp_avg_sq_col, mean(grad * grad, "column") + c.eps, c)
        update = grad * (1 / sqrt(rows / mean(rows, "matrix"))) * (1 / sqrt(columns))
    else:
        state.exp_avg_sq = _averaged(state.exp_avg_sq, grad * grad + c.eps, c)
        update = grad / sqrt(state.exp_avg_sq)
    lr = c.lr * maximum(c.least_rms, _rms(param)) if c.scale_parameter else c.lr
    update = lr / maximum(1.0, _rms(update) / c.threshold) * update
    if c.has_momentum:
        update = state.exp_avg = c.beta1 * state.exp_avg + (1 - c.beta1) * update
    return c.with_decay(update, c.weight_decay * lr)


_STATES: dict[str, float | State] = {"row_var": State(per="row"), "col_var": State(per="column"), "variance": 0.0}
_HF_STATES: dict[str, float | State] = {
    "exp_avg": 0.0,
    "exp_avg_sq_row": State(per="row", keepdim=False),
    "exp_avg_sq_col": State(per="column", keepdim=False),
    "exp_avg_sq": 0.0,
}


class Adafactor(FusedOptimizer, torch.optim.Adafactor):
    """Adafactor as in torch: almost no state, and a step that is relative to the size of the weights.

    Args:
        params: Tensors, named tensors or group dicts.
        lr: The largest step, as a share of the weights' root mean square.
        beta2_decay: The power of the step count that gives the newest gradient's share in the averages.
        eps: The least root of the variance, and the least root mean square of the weights. Unset, they are the
            epsilon of the arithmetic, which is at least fp32, and 0.001.
        d: The largest root mean square of the update before lr.
        weight_decay: Each step multiplies the weights by 1 - lr * weight_decay.
        maximize: Ascend instead of descending.
        **options: Any of `Options`, such as `clip=1.0` to clip the gradients, or `state_dtype="8bit"` to save memory.

    Example:
        >>> optimizer = Adafactor(model.named_parameters(), lr=1e-2)
    """

    rule = Rule("adafactor", _STATES, _coefficients, direction=_direction)
    decay_style = SCALED
    _ranges: ClassVar = {"eps": [Range(optional=True), NOT_NEGATIVE], "beta2_decay": NOT_POSITIVE, "d": Range(1.0)}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        **options: Unpack[TorchOptions],
    ) -> None:
        defaults = {"lr": lr, "beta2_decay": beta2_decay, "eps": eps, "d": d, "weight_decay": weight_decay}
        super().__init__(params, defaults, **options)


class AdafactorHF(FusedOptimizer):
    """Adafactor as Hugging Face's Trainer uses it: with the lr that it is given.

    Args:
        params: Tensors, named tensors or group dicts.
        lr: Learning rate.
        eps: Added to the squared gradient, and the least root mean square of the weights.
        clip_threshold: The largest root mean square of the update before lr.
        decay_rate: The power of the step count that gives the newest gradient's share in the averages.
        beta1: If set, the decay rate of an average of the updates, which costs a full-size state.
        weight_decay: Each step multiplies the weights by 1 - lr * weight_decay.
        scale_parameter: Multiply lr by the weights' root mean square.
        **options: Any of `Options`, such as `clip=1.0` to clip the gradients, or `state_dtype="8bit"` to save memory.

    Example:
        >>> optimizer = AdafactorHF(model.named_parameters(), lr=1e-3, clip=1.0)
    """

    rule = Rule("adafactor_hf", _HF_STATES, _hf_coefficients, direction=_hf_direction, places_decay=True)
    decay_style = SCALED
    _ranges: ClassVar = {
        "eps": [NOT_NEGATIVE, NOT_NEGATIVE],
        "clip_threshold": NOT_NEGATIVE,
        "decay_rate": NOT_POSITIVE,
        "beta1": BELOW_ONE._replace(optional=True),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        defaults = {"lr": lr, "eps": eps, "clip_threshold": clip_threshold, "decay_rate": decay_rate, "beta1": beta1}
        scaling = {"weight_decay": weight_decay, "scale_parameter": scale_parameter}
        # transformers' class needs the last two, should it load this one's checkpoint.
        super().__init__(params, {**defaults, **scaling, "relative_step": False, "warmup_init": False}, **options)

    @classmethod
    def _validate(cls, group: Mapping[str, Any]) -> dict[str, Any]:
        for key in ("relative_step", "warmup_init"):
            if group.get(key):
                raise ConfigError("not supported: give an lr, and use the inv_sqrt schedule for a relative step", [key])
        if group["clip_threshold"] == 0:
            raise ConfigError("must be above 0, or there would be no update", ["clip_threshold"])
        return super()._validate(group)
