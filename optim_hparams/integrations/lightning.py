"""A recipe in a `LightningModule`."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any

import lightning

from .._errors import ConfigError
from ..recipe import Recipe, as_recipe

__all__ = ["configure_optimizers"]


def configure_optimizers(
    module: lightning.LightningModule,
    recipe: Recipe | str | os.PathLike[str] | Mapping[str, Any],
    *,
    resume: str | None = None,
    tokens_per_sample: int | None = None,
    monitor: str = "val_loss",
) -> Any:
    """What the module's own `configure_optimizers` returns. The trainer decides the run's length and the sizes.

    Args:
        module: The module.
        recipe: A `Recipe`, or a file or mapping to load one from.
        resume: `"config"` lets the recipe's values win over a checkpoint's, and `"checkpoint"` the saved ones.
        tokens_per_sample: For times in `tok`.
        monitor: The logged metric that a `plateau` schedule is fed after each validation.
    """
    recipe, trainer = as_recipe(recipe), module.trainer
    if trainer.gradient_clip_val and recipe.clip is not None and recipe.clip.threshold:
        raise ConfigError("both the recipe and the Trainer's gradient_clip_val clip the gradients: keep one", ["clip"])
    optimizer, scheduler = recipe._build_for_trainer(module, _sizes(trainer, tokens_per_sample), resume)
    callbacks: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
    callbacks[:] = [_Companion(scheduler, monitor), *(own for own in callbacks if not isinstance(own, _Companion))]
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def _sizes(trainer: lightning.Trainer, tokens_per_sample: int | None) -> dict[str, Any]:
    total = trainer.estimated_stepping_batches  # which also sets the loader up
    batches, accumulated = trainer.num_training_batches, trainer.accumulate_grad_batches
    per_rank = getattr(trainer.train_dataloader, "batch_size", None)
    batch_size = per_rank and per_rank * accumulated * trainer.world_size
    return {
        "total_steps": int(total) if 0 < total < math.inf else None,
        "steps_per_epoch": math.ceil(batches / accumulated) if 0 < batches < math.inf else None,
        "batch_size": batch_size,
        "tokens_per_batch": batch_size and tokens_per_sample and batch_size * tokens_per_sample,
    }


class _Companion(lightning.Callback):
    """Logs the main lr and the gradient norm, and feeds a plateau schedule."""

    def __init__(self, scheduler: Any, monitor: str) -> None:
        self._scheduler, self._monitor = scheduler, monitor
        self._lr: float | None = None  # of the step that this batch has taken, if it has

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._scheduler.needs_metric and not trainer.enable_validation:
            raise ConfigError("the plateau schedule needs validation to feed it: add a validation_step and its loader")

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._lr = self._scheduler.main_lr

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any) -> None:
        if self._lr is not None:
            figures = {"lr": self._lr, "grad_norm": self._scheduler.optimizer.grad_norm}
            pl_module.log_dict({name: value for name, value in figures.items() if value is not None})
        self._lr = None

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._scheduler.needs_metric and trainer.state.fn == "fit" and not trainer.sanity_checking:
            if self._monitor not in trainer.callback_metrics:
                raise ConfigError(f"the plateau schedule needs the metric {self._monitor!r}: log it, or pass monitor=")
            self._scheduler.observe(trainer.strategy.reduce(trainer.callback_metrics[self._monitor]))
