"""A recipe in a `LightningModule`."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import lightning
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from .._errors import ConfigError
from ..groups.inventory import Modules
from ..optim.averaging import reshard
from ..recipe import Recipe, as_recipe
from .lr_finder import LrRatios

__all__ = ["configure_optimizers"]


def configure_optimizers(
    module: lightning.LightningModule,
    recipe: Recipe | str | os.PathLike[str] | Mapping[str, Any],
    *,
    resume: str | None = None,
    tokens_per_sample: int | None = None,
    monitor: str = "val_loss",
    model: Modules | None = None,
    total_steps: int | None = None,
    averaged: bool = False,
) -> Any:
    """What the module's own `configure_optimizers` returns. The trainer decides the run's length and the sizes.

    Args:
        module: The module.
        recipe: A `Recipe`, or a file or mapping to load one from.
        resume: `"config"` lets the recipe's values win over a checkpoint's, and `"checkpoint"` the saved ones.
        tokens_per_sample: For times in `tok`.
        monitor: The logged metric that a `plateau` schedule is fed after each validation.
        model: The submodule that the recipe is for, or a mapping of some. Return a list of such results for several.
        total_steps: How often this optimizer will step, where the trainer cannot know.
        averaged: Validate on the averages that `ema_decay` keeps. Checkpoints keep the live weights.
    """
    recipe, trainer = as_recipe(recipe), module.trainer
    if trainer.gradient_clip_val and recipe.clip is not None and recipe.clip.threshold:
        raise ConfigError("both the recipe and the Trainer's gradient_clip_val clip the gradients: keep one", ["clip"])
    sizes = _sizes(trainer, tokens_per_sample)
    estimate = sizes["total_steps"] if total_steps is None else None
    sizes["total_steps"] = total_steps or estimate
    optimizer, scheduler = recipe._build_for_trainer(module if model is None else model, sizes, resume)
    companion = _RecipeCallback(scheduler, monitor, _prefix(module, model), estimate, averaged)
    callbacks: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
    earlier = next((callback.lr_ratios for callback in callbacks if companion.replaces(callback)), None)
    companion.lr_ratios = LrRatios(trainer, scheduler, earlier)
    callbacks[:] = [companion, *(other for other in callbacks if not companion.replaces(other))]
    stepped = {"scheduler": scheduler, "interval": "step"} if module.automatic_optimization else scheduler
    return {"optimizer": optimizer, "lr_scheduler": stepped}


def _prefix(module: lightning.LightningModule, model: Any) -> str:
    """What goes before the logged names, so that two optimizers do not overwrite each other's figures."""
    if model is None or model is module:
        return ""
    if isinstance(model, Mapping):
        return f"{'+'.join(model)}/"
    names = {part: name for name, part in module.named_modules()}
    # A slice of a Sequential, say, has no name, but its parts have.
    parts = [model] if model in names else [part for part in model.children() if list(part.parameters())]
    return f"{'+'.join(names.get(part, type(part).__name__) for part in parts) or type(model).__name__}/"


def _sizes(trainer: lightning.Trainer, tokens_per_sample: int | None) -> dict[str, Any]:
    """A size that changes from epoch to epoch is left unknown."""
    total = trainer.estimated_stepping_batches  # which also sets the loader up
    batches, accumulations = trainer.num_training_batches, [trainer.accumulate_grad_batches]
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, GradientAccumulationScheduler):
            epochs = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else None
            accumulations = list(map(callback.get_accumulate_grad_batches, range(epochs or max(callback.epochs) + 1)))
            total = sum(math.ceil(batches / n) for n in accumulations) if epochs and batches < math.inf else math.inf
            total = min(total, trainer.max_steps) if trainer.max_steps > 0 else total
    accumulated = accumulations[0] if len(set(accumulations)) == 1 else None
    per_rank = getattr(trainer.train_dataloader, "batch_size", None)
    batch_size = per_rank and accumulated and per_rank * accumulated * trainer.world_size
    return {
        "total_steps": int(total) if 0 < total < math.inf else None,
        "steps_per_epoch": math.ceil(batches / accumulated) if accumulated and 0 < batches < math.inf else None,
        "batch_size": batch_size,
        "tokens_per_batch": batch_size and tokens_per_sample and batch_size * tokens_per_sample,
    }


class _Hook:
    """A module's hook that does nothing in a copy or a pickle of the module."""

    def __init__(self, call: Callable[[], None] | None = None) -> None:
        self._call = call

    def __call__(self, *args: Any) -> None:
        if self._call is not None:
            self._call()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class _RecipeCallback(lightning.Callback):
    """Logs the main lr and the gradient norm, feeds a plateau schedule, and sets a schedule-free optimizer's mode."""

    lr_ratios: LrRatios

    def __init__(self, scheduler: Any, monitor: str, prefix: str, estimated_steps: int | None, averaged: bool) -> None:
        if averaged:
            scheduler.optimizer._require_averages()
        self._validates_averages, self._validation = averaged, ExitStack()
        self._scheduler, self._optimizer, self._monitor, self._prefix = scheduler, scheduler.optimizer, monitor, prefix
        self._estimated_steps = estimated_steps
        self._lr: float | None = None  # of the step that this batch has taken, if it has
        self._position: int | None = None  # the scheduler's, at the first step
        self._is_in_batch = self._has_checked_stepping = False
        self._saving_hook: Any = None

    @property
    def state_key(self) -> str:
        return f"optim_hparams {self._prefix}"

    def replaces(self, other: object) -> bool:
        """An earlier call's for the same part of the model, or for the whole."""
        if not isinstance(other, _RecipeCallback):
            return False
        is_same_part = other._prefix == self._prefix and not other._params().isdisjoint(self._params())
        return is_same_part or "" in (other._prefix, self._prefix)

    def _params(self) -> set[Any]:
        return {param for group in self._optimizer.param_groups for param in group["params"]}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.lr_ratios.take_suggestion()
        if self._scheduler.needs_metric and not trainer.enable_validation:
            raise ConfigError("the plateau schedule needs validation to feed it: add a validation_step and its loader")
        if self._follows_estimate and trainer.max_steps == self._estimated_steps and len(trainer.optimizers) > 1:
            message = "max_steps counts the steps of all optimizers together, so this schedule would not reach its end"
            warnings.warn(f"{message}. Give `configure_optimizers` its own total_steps", stacklevel=2)
        savers = trainer.checkpoint_callbacks
        if self._validates_averages and any(getattr(saver, "save_weights_only", False) for saver in savers):
            message = "the averages are validated, but with save_weights_only a checkpoint has just the live weights"
            warnings.warn(f"{message}. Turn it off, since the averages are in the optimizer's state", stacklevel=2)
        if hasattr(self._optimizer, "eval"):  # callbacks are not told of every way of saving
            self._saving_hook = pl_module.register_state_dict_pre_hook(_Hook(self._show_average))

    @property
    def _follows_estimate(self) -> bool:
        return self._estimated_steps is not None and self._scheduler._is_scheduling

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._follows_estimate and (now := _sizes(trainer, None)["total_steps"]) != self._estimated_steps:
            message = f"the schedule was made for {self._estimated_steps} steps, but the run now has {now}"
            warnings.warn(f"{message}. Give `configure_optimizers` the right total_steps", stacklevel=2)
            self._estimated_steps = None

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *args: Any) -> None:
        self._is_in_batch = True
        if hasattr(self._optimizer, "train"):
            if not all(group.get("train_mode", True) for group in self._optimizer.param_groups):
                reshard(pl_module)
            self._optimizer.train()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if optimizer is self._optimizer:
            self._lr = self._scheduler.main_lr
            self._position = self._scheduler.last_epoch

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any) -> None:
        self._is_in_batch = False
        if self._lr is None:
            return
        figures = {"lr": self._lr, "grad_norm": self._optimizer.grad_norm}
        pl_module.log_dict({self._prefix + name: value for name, value in figures.items() if value is not None})
        self._lr = None
        if not pl_module.automatic_optimization and not self._has_checked_stepping:
            self._has_checked_stepping = True
            if self._scheduler._is_scheduling and self._scheduler.last_epoch == self._position:
                message = "with manual optimization, Lightning does not step the schedule, so the lr stands still"
                warnings.warn(f"{message}. Call self.lr_schedulers().step() after each optimizer step", stacklevel=2)

    def _show_average(self) -> None:
        if hasattr(self._optimizer, "eval") and not self._is_in_batch:
            self._optimizer.eval()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._show_average()
        if self._validates_averages:
            self._validation.enter_context(self._optimizer.averaged(pl_module))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._validation.close()
        if self._scheduler.needs_metric and trainer.state.fn == "fit" and not trainer.sanity_checking:
            if self._monitor not in trainer.callback_metrics:
                raise ConfigError(f"the plateau schedule needs the metric {self._monitor!r}: log it, or pass monitor=")
            self._scheduler.observe(trainer.strategy.reduce(trainer.callback_metrics[self._monitor]))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._is_in_batch = False
        self._validation.close()
        self._show_average()
        if self._saving_hook is not None:
            self._saving_hook.remove()
        # A later fit may have another optimizer. The list is a new one, since Lightning is going through the old.
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)
