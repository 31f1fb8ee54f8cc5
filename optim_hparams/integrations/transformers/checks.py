"""What is refused, or warned of, before the first step."""

from __future__ import annotations

import warnings
from typing import Any

import transformers

from ..._errors import ConfigError
from ...optim.base import ClippingOptimizer
from ...optim.in_backward import check_can_step_in_backward


def plateau_metric(args: Any) -> str:
    return "eval_" + (args.metric_for_best_model or "loss").removeprefix("eval_")


def check_plateau(trainer: Any, scheduler: Any) -> None:
    if not scheduler.needs_metric:
        return
    if trainer.args.eval_strategy == "no":
        raise ConfigError("the plateau schedule needs evaluations to feed it: set eval_strategy")
    if trainer.args.greater_is_better and any(plateau.mode == "min" for plateau in scheduler._plateaus):
        problem = f"a greater {plateau_metric(trainer.args)} is better, but the plateau schedule drops unless it falls"
        warnings.warn(f"{problem}. Give the schedule `mode: max`", stacklevel=2)
    names = list(trainer.eval_dataset) if isinstance(trainer.eval_dataset, dict) else []
    if names and not plateau_metric(trainer.args).startswith(tuple(f"eval_{name}_" for name in names)):
        raise ConfigError(
            f"the plateau schedule follows one metric, and there are several eval sets: set metric_for_best_model, "
            f"to 'eval_{names[0]}_loss' say"
        )


def check_averaged(ours: ClippingOptimizer | None) -> None:
    if ours is None:
        raise ConfigError("the trainer's optimizer is not ours, and has no ema_decay", ["averaged"])
    ours._require_averages()


def check_in_backward(trainer: Any, ours: ClippingOptimizer | None) -> None:
    args = trainer.args
    if ours is None:
        raise ConfigError("the trainer's optimizer is not ours, and cannot step inside backward", ["in_backward"])
    if args.fp16:
        raise ConfigError("with fp16, the gradients are still scaled inside backward. Use bf16", ["in_backward"])
    if trainer.recipe is None and args.max_grad_norm:
        raise ConfigError("the global norm is known only after backward. Set max_grad_norm=0", ["in_backward"])
    checkpointing = args.gradient_checkpointing and (args.gradient_checkpointing_kwargs or {})
    if checkpointing is not False and checkpointing.get("use_reentrant", transformers.__version__ < "5"):
        advice = "Set gradient_checkpointing_kwargs={'use_reentrant': False}"
        raise ConfigError(f"reentrant checkpointing runs several backwards for one step. {advice}", ["in_backward"])
    try:
        check_can_step_in_backward(ours._step_members(), ours._policy(), ours.param_groups)
    except ConfigError as error:
        raise ConfigError(error.problem.replace("step()", "in_backward=False"), ["in_backward", *error.path]) from None
