"""A recipe in Hugging Face's `Trainer`, or in any trainer that derives from it."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import Trainer, TrainerCallback

from .._errors import ConfigError
from ..recipe import Recipe, as_recipe

__all__ = ["RecipeMixin", "RecipeTrainer"]

# What a recipe replaces.
_ARGUMENTS = (
    "learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "optim", "optim_args", "max_grad_norm",
    "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio",
)  # fmt: skip
# Trainer's private methods that are overridden. Without one, the run would be sized wrongly or clipped twice.
_HOOKS = ("_prepare_for_training", "_clip_grad_norm", "_get_grad_norm", "_maybe_log_save_evaluate")

if TYPE_CHECKING:
    _Base = Trainer
else:
    _Base = object


class RecipeMixin(_Base):
    """Put it before the trainer among your class's bases: `class SFT(RecipeMixin, trl.SFTTrainer)`.

    The trainer decides the run's length and the batch size. The recipe decides the optimizer, the groups, the clipping
    and the schedule.

    Args:
        recipe: A `Recipe`, or a file or mapping to load one from. Without it, the `TrainingArguments` are read.
        resume: `"config"` lets the recipe's values win over a checkpoint's, and `"checkpoint"` the saved ones.
        tokens_per_sample: For times in `tok`.
    """

    optimizer: Any
    lr_scheduler: Any

    def __init__(
        self,
        *args: Any,
        recipe: Recipe | str | os.PathLike[str] | Mapping[str, Any] | None = None,
        resume: str | None = None,
        tokens_per_sample: int | None = None,
        **kwargs: Any,
    ) -> None:
        if lacking := [name for name in _HOOKS if not hasattr(Trainer, name)]:
            raise ImportError(f"this Trainer lacks {', '.join(lacking)}. Install transformers 5.27, which has them")
        super().__init__(*args, **kwargs)
        if self.optimizer is not None or self.lr_scheduler is not None or self.optimizer_cls_and_kwargs is not None:
            raise ConfigError("the recipe makes the optimizer and the scheduler, so leave the trainer's own out")
        if self.is_deepspeed_enabled:
            raise ConfigError(
                "DeepSpeed steps and clips flattened copies of the weights, so a recipe cannot. Use FSDP2"
            )
        self.recipe = None if recipe is None else as_recipe(recipe)
        self._resume, self._tokens_per_sample = resume, tokens_per_sample
        self._sizes: dict[str, Any] = {}
        self._built: tuple[Any, Any] | None = None
        self.add_callback(_FeedPlateau())
        if self.recipe is not None:
            self._warn_of_replaced_arguments(self.recipe)

    def _warn_of_replaced_arguments(self, recipe: Recipe) -> None:
        """Unless they say what the recipe says, as when both come from one file."""
        fields = type(self.args).__dataclass_fields__
        given = {name: getattr(self.args, name) for name in _ARGUMENTS if name in fields}
        changed = [name for name, value in given.items() if value and value != fields[name].default]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                own = Recipe.load(self.args)
                is_same = (own.optimizer, own.clip, own.scheduler) == (recipe.optimizer, recipe.clip, recipe.scheduler)
            except ConfigError:
                is_same = False
        if changed and not is_same:
            warnings.warn(f"the recipe replaces these TrainingArguments: {', '.join(changed)}", stacklevel=3)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        batch_size = self.get_total_train_batch_size(self.args)
        try:
            steps_per_epoch = max(math.ceil(len(train_dataloader) / self.args.gradient_accumulation_steps), 1)
        except TypeError:  # a stream has no length
            steps_per_epoch = None
        tokens = self._tokens_per_sample and self._tokens_per_sample * batch_size
        self._sizes = {"total_steps": max_steps, "steps_per_epoch": steps_per_epoch, "batch_size": batch_size}
        self._sizes["tokens_per_batch"] = tokens
        self.optimizer = self.lr_scheduler = None  # each call of train() is a run of its own
        return super()._prepare_for_training(max_steps, train_dataloader, *args, **kwargs)

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        if not self._sizes:
            raise RuntimeError("the optimizer is built by train(), which knows the run's length")
        if self.optimizer is None:
            recipe = self.recipe or Recipe.load(self.args)
            model = self.model if model is None else model
            assert model is not None
            self._built = recipe._build_for_trainer(model, self._sizes, self._resume)
            if self._built[1].needs_metric and self.args.eval_strategy == "no":
                raise ConfigError("the plateau schedule needs evaluations to feed it: set eval_strategy")
            self.optimizer = self._built[0]
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        self.create_optimizer()
        assert self._built is not None
        self.lr_scheduler = self._built[1]
        return self.lr_scheduler

    def _clip_grad_norm(self, model: nn.Module) -> None:
        """The optimizer clips inside its step."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> None:
        """Trainer's own would read and rewrite every gradient at every step, even with clipping off."""

    def _get_learning_rate(self) -> float:
        assert self._built is not None
        return self._built[1].main_lr

    def _maybe_log_save_evaluate(self, tr_loss: Any, grad_norm: Any, *args: Any, **kwargs: Any) -> None:
        norm = self._built[0].grad_norm if self._built is not None and self.control.should_log else None
        super()._maybe_log_save_evaluate(tr_loss, norm, *args, **kwargs)


class _FeedPlateau(TrainerCallback):
    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        scheduler, metrics = kwargs.get("lr_scheduler"), kwargs["metrics"]
        name = "eval_" + (args.metric_for_best_model or "loss").removeprefix("eval_")
        if getattr(scheduler, "needs_metric", False) and name in metrics:
            scheduler.observe(metrics[name])  # type: ignore[union-attr]


class RecipeTrainer(RecipeMixin, Trainer):
    """`transformers.Trainer`, with the arguments of `RecipeMixin` besides its own."""
