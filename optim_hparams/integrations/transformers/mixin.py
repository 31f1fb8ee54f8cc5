"""The mixin. It overrides or wraps Trainer's public methods only, apart from one speed-up."""

from __future__ import annotations

import functools
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from ... import optim
from ..._errors import ConfigError
from ..._numbers import lr_in_effect
from ...groups.inventory import WithExtras
from ...optim.averaging import reshard
from ...optim.base import ClippingOptimizer
from ...optim.wrapped import unwrapped
from ...recipe import Recipe, as_recipe
from . import arguments, hosted, resumed
from .checks import check_averaged, check_in_backward, check_plateau, plateau_metric
from .extras import with_extras
from .files import describe_recipe, has_our_scheduler, load_optimizer, loads_on_host, read_scheduler, save_recipe

if TYPE_CHECKING:
    _Base = Trainer
else:
    _Base = object

# Subclasses often replace these without calling `super()`, so `_around_<name>` goes around whichever the trainer has.
_WRAPPED = ("training_step", "log", "evaluate", "predict", "save_model")


class RecipeMixin(_Base):
    """Put it before the trainer among your class's bases: `class SFT(RecipeMixin, trl.SFTTrainer)`.

    Args:
        recipe: A `Recipe`, or a file or mapping to load one from. It then decides the optimizer, the groups, the
            clipping and the schedule. Without it the trainer does, and only the step and the clipping become ours.
        resume: `"config"` lets the configured values win over a checkpoint's, and `"checkpoint"` the saved ones.
        tokens_per_sample: For times in `tok`.
        averaged: Evaluate and save the averages that `ema_decay` keeps. Checkpoints keep the live weights.
        in_backward: Step inside the backward of each step's last micro-batch.
    """

    optimizer: Any
    lr_scheduler: Any

    def __init__(
        self,
        *args: Any,
        recipe: Recipe | str | os.PathLike[str] | Mapping[str, Any] | None = None,
        resume: str | None = None,
        tokens_per_sample: int | None = None,
        averaged: bool = False,
        in_backward: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._set_up(None if recipe is None else as_recipe(recipe), resume, tokens_per_sample, averaged, in_backward)
        self._recipe_source = recipe

    def _set_up(
        self,
        recipe: Recipe | None = None,
        resume: str | None = None,
        tokens_per_sample: int | None = None,
        averaged: bool = False,
        in_backward: bool = False,
    ) -> None:
        self.recipe, self._resume, self._tokens_per_sample = recipe, resume, tokens_per_sample
        self._uses_averages, self._steps_in_backward = averaged, in_backward
        self._active_recipe = recipe  # what the latest run was built from, with a sweep's values
        self._trial_of_run: Any = None
        self._sizes: dict[str, Any] = {}
        self._recipe_scheduler: Any = None
        self._trained: Any = None  # the model, with whatever else the recipe trains
        self._is_resumed = False
        self._real_arguments: dict[str, float] = {}  # those that did not say what ran
        self._given_arguments: dict[str, Any] = {}  # those that stand changed during a run
        self._clips_in_step = self._is_evaluating = self._holds_averages = self._has_stand_in = False
        self._max_grad_norm = self.args.max_grad_norm  # which stands at 0 in `args` while Trainer would clip
        self._last_lr: float | None = None
        self._seen_optimizer: Any = None
        self._was_given_optimizers = self.optimizer is not None or self.lr_scheduler is not None
        for name in _WRAPPED:
            setattr(self, name, functools.partial(getattr(self, f"_around_{name}"), getattr(self, name)))
        # First, so that other callbacks find the arguments and the weights as they are meant.
        self.callback_handler.callbacks.insert(0, _RecipeCallback(self))
        if self.is_deepspeed_enabled:
            problem = "DeepSpeed steps and clips flattened copies of the weights"
            if recipe is not None or averaged or in_backward:
                raise ConfigError(f"{problem}, so `recipe`, `averaged` and `in_backward` cannot work. Use FSDP2")
            warnings.warn(f"{problem}, so its own optimizer is kept", stacklevel=3)
        if recipe is not None:
            if any(part is not None for part in (self.optimizer, self.lr_scheduler, self.optimizer_cls_and_kwargs)):
                raise ConfigError("the recipe makes the optimizer and the scheduler, so leave the trainer's own out")
            classes = type(self).__mro__
            arguments.warn_of_replaced(recipe, self.args, classes[classes.index(RecipeMixin) + 1 :])

    @property
    def _our_optimizer(self) -> ClippingOptimizer | None:
        inner = self.optimizer and unwrapped(self.optimizer)
        return inner if isinstance(inner, ClippingOptimizer) else None

    # Building

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._active_recipe, self._trial_of_run, self._holds_averages = self.recipe, trial, False
        folder = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        self._is_resumed = bool(folder)
        if self.recipe is None and not self._was_given_optimizers and folder and has_our_scheduler(folder):
            self._active_recipe = Recipe.load(self.args)
            arguments.warn_of_other_recipe(Path(folder) / "recipe.yaml", self.args)
        try:
            return super().train(resume_from_checkpoint, trial, *args, **kwargs)
        finally:
            self._restore_arguments()

    def set_initial_training_values(self, args: Any, dataloader: Any, *more: Any, **kwargs: Any) -> Any:
        """Trainer calls this at the start of each run, once a sweep has set its values."""
        values = super().set_initial_training_values(args, dataloader, *more, **kwargs)
        if self._active_recipe is None:
            return values
        if (trial := self._trial_of_run) is not None and self.hp_search_backend is not None:
            swept = trial if isinstance(trial, Mapping) else self.hp_space(trial)
            self._active_recipe = arguments.for_trial(self._active_recipe, self._recipe_source, args, swept)
            self._trial_of_run = None
        self._change_arguments(arguments.as_arguments(self._active_recipe))

        batch_size = self.get_total_train_batch_size(args)
        try:
            steps_per_epoch = max(math.ceil(len(dataloader) / args.gradient_accumulation_steps), 1)
        except TypeError:  # a stream has no length
            steps_per_epoch = None
        self._sizes = {"total_steps": values[-1], "steps_per_epoch": steps_per_epoch, "batch_size": batch_size}
        self._sizes["tokens_per_batch"] = self._tokens_per_sample and self._tokens_per_sample * batch_size
        self.optimizer = self.lr_scheduler = None  # each call of train() is a run of its own
        return values

    def _change_arguments(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self._given_arguments.setdefault(name, getattr(self.args, name))
            setattr(self.args, name, value)

    def _restore_arguments(self) -> None:
        while self._given_arguments:
            setattr(self.args, *self._given_arguments.popitem())

    def get_optimizer_cls_and_kwargs(self, args: Any, model: Any = None) -> Any:  # type: ignore[override]
        try:
            return super().get_optimizer_cls_and_kwargs(args, model)
        except (ImportError, ValueError) as error:  # transformers 4 raises the second for a missing library too
            if "install" not in str(error) or (stand_in := hosted.stand_in_for(args)) is None:
                raise
            self._has_stand_in = True
            return stand_in

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = next((given for given in (*args, kwargs.get("model")) if given is not None), self.model)
        if self._active_recipe is None:
            super().create_optimizer(*args, **kwargs)
            self._take_over(model)
        elif self.optimizer is None:
            if not self._sizes:
                raise RuntimeError("the optimizer is built by train(), which knows the run's length")
            self._trained = with_extras(self, model, functools.partial(self._hosts_optimizer, *args, **kwargs))
            built = self._active_recipe._build_for_trainer(self._trained, self._sizes, self._resume)
            self.optimizer, self._recipe_scheduler = built
        return self.optimizer

    def _hosts_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """The trainer's own optimizer, built only to see which parameters it trains. So it is a plain AdamW."""
        chosen, self.args.optim = self.args.optim, "adamw_torch"
        try:
            super().create_optimizer(*args, **kwargs)
            return self.optimizer
        finally:
            self.args.optim, self.optimizer = chosen, None

    def create_optimizer_and_scheduler(self, num_training_steps: int) -> None:
        if self._active_recipe is None:  # a subclass may make both here, without the two methods
            super().create_optimizer_and_scheduler(num_training_steps)
            self._take_over(self.model)
        else:
            self.create_scheduler(num_training_steps)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self._active_recipe is None:
            scheduler = super().create_scheduler(num_training_steps, optimizer)
            if self._resume == "config":
                for group in (optimizer or self.optimizer).param_groups:
                    group.setdefault("initial_lr", group["lr"])  # with it, the load keeps a plateau schedule's drops
            return scheduler
        self.create_optimizer()
        self.lr_scheduler = self._recipe_scheduler
        return self.lr_scheduler

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and self._recipe_scheduler is not None and has_our_scheduler(checkpoint):
            self._recipe_scheduler._begin_resume(read_scheduler(checkpoint))  # Trainer's own call swallows warnings
        # With several GPUs, Trainer would read the whole file onto each, though the state is to stay on the host.
        if checkpoint is None or self.is_fsdp_enabled or not loads_on_host(self._our_optimizer, checkpoint):
            return super()._load_optimizer_and_scheduler(checkpoint)
        load_optimizer(self, checkpoint)
        self.lr_scheduler.load_state_dict(read_scheduler(checkpoint))

    def _take_over(self, model: Any) -> None:
        if not self.is_deepspeed_enabled and unwrapped(self.optimizer) is not self._seen_optimizer:
            if self._has_stand_in:
                hosted.keep_embeddings_in_fp32(self.optimizer, model)
            self.optimizer = self._adopted(self.optimizer, model)
            self._seen_optimizer, self._clips_in_step = unwrapped(self.optimizer), False

    def _adopted(self, optimizer: Any, model: nn.Module) -> Any:
        return hosted.taken_over(optimizer, model, self._resume)

    def _begin_run(self) -> None:
        """The optimizer has been built, wrapped and loaded, and has not stepped."""
        ours = self._our_optimizer
        if self._active_recipe is not None:
            if self._recipe_scheduler is None:
                raise ConfigError(f"{type(self).__name__} makes its own optimizer, so leave `recipe` out")
            self._clips_in_step = True
            check_plateau(self, self._recipe_scheduler)
            if self._is_resumed:
                self._active_recipe = resumed.as_run(self._active_recipe, self._trained, self.optimizer.param_groups)
                self._change_arguments(arguments.as_arguments(self._active_recipe))
        elif ours is not None:
            self._fuse_clipping(ours)
            if self._resume == "config" and hasattr(self.lr_scheduler, "base_lrs"):  # it has loaded the saved ones
                self.lr_scheduler.base_lrs = [group["initial_lr"] for group in ours.param_groups]
        if self._active_recipe is None and not self.is_deepspeed_enabled:
            self._real_arguments = resumed.arguments_of(self.optimizer.param_groups, self.args)
            self._change_arguments(self._real_arguments)
        if self._uses_averages:
            check_averaged(ours)
        if self._steps_in_backward:
            check_in_backward(self, ours)
        if ours is not None:
            ours._reports_norm = self._clips_in_step and not self._steps_in_backward

    def _fuse_clipping(self, ours: ClippingOptimizer) -> None:
        """Trainer goes on clipping if the optimizer clips in a way of its own, or sees only flat shards."""
        clips_by_itself = ours.clip is not None and ours.clip is not ours._trainers_clip
        self._clips_in_step = not clips_by_itself and not ours._flat_shards.flattening(ours.param_groups)
        if self._clips_in_step:
            ours.clip = max(self.args.max_grad_norm or 0, 0) or None
            ours._trainers_clip = ours.clip

    # Stepping

    def _around_training_step(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_last = self.accelerator.sync_gradients
        if (
            self._active_recipe is None
            and self.args.max_grad_norm != self._max_grad_norm
            and (ours := self._our_optimizer)
        ):
            self._fuse_clipping(ours)  # a callback has changed it
        with optim.stepping_in_backward(self.optimizer) if is_last and self._steps_in_backward else nullcontext():
            loss = method(*args, **kwargs)
        if is_last and self._clips_in_step:  # until `_before_step`, so that Trainer leaves the gradients alone
            self._max_grad_norm, self.args.max_grad_norm = self.args.max_grad_norm, 0.0
            self._given_arguments.setdefault("max_grad_norm", self._max_grad_norm)
        return loss

    def _before_step(self) -> None:
        if self._clips_in_step:
            self.args.max_grad_norm = self._max_grad_norm
        if self._steps_in_backward:
            self.accelerator.sync_gradients = False  # the step has been taken, and Accelerate now takes no other

    def _after_step(self) -> None:
        self.accelerator.sync_gradients = True
        if self._active_recipe is not None:
            self._last_lr = self._recipe_scheduler.main_lr
        elif self._our_optimizer is not None:
            self._last_lr = lr_in_effect(self._our_optimizer.param_groups[0])

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        """The speed-up: from transformers 5.3 on, this reads and rewrites every gradient even with clipping off."""
        return None if self._clips_in_step else super()._get_grad_norm(model, grad_norm)

    def _around_log(self, method: Callable[..., Any], /, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "learning_rate" in logs and self._our_optimizer is not None and self._last_lr is not None:
            logs["learning_rate"] = self._last_lr
            if self._clips_in_step and (norm := self._our_optimizer.grad_norm) is not None:
                logs["grad_norm"] = norm.item()
        method(logs, *args, **kwargs)

    # Evaluating and saving

    def averaged(self) -> AbstractContextManager[None]:
        """The block in which the model holds the averages."""
        ours = self._our_optimizer
        if self.optimizer is None or self._holds_averages or (ours is not None and ours._shows_averages):
            return nullcontext()
        return optim.averaged(self.optimizer, self.model)

    @contextmanager
    def _with_weights_to_evaluate(self) -> Iterator[None]:
        """Trainer itself calls `eval()` of a schedule-free optimizer before it evaluates, but not before it saves."""
        if not self._uses_averages and (switch := getattr(self.optimizer, "eval", None)):
            switch()
        with self.averaged() if self._uses_averages else nullcontext():
            yield
        reshard(self.model)

    def _around_evaluate(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # It calls itself for each of several datasets. `eval_on_start` and users' own calls feed no plateau.
        was_evaluating, self._is_evaluating = self._is_evaluating, True
        is_scheduled = self.is_in_train and self.control.should_evaluate and not was_evaluating
        try:
            with self._with_weights_to_evaluate():
                metrics = method(*args, **kwargs)
        finally:
            self._is_evaluating = was_evaluating
        if is_scheduled and self._active_recipe is not None and self._recipe_scheduler.needs_metric:
            if (name := plateau_metric(self.args)) not in metrics:
                raise ConfigError(
                    f"the plateau schedule needs {name}. Set metric_for_best_model to one of {list(metrics)}"
                )
            self._recipe_scheduler.observe(metrics[name])
        return metrics

    def _around_predict(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._with_weights_to_evaluate():
            return method(*args, **kwargs)

    def _around_save_model(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(("output_dir", "_internal_call"), args), **kwargs)
        output_dir = given.get("output_dir")
        can_resume = given.get("_internal_call") and output_dir is not None and not self.args.save_only_model
        with nullcontext() if self._uses_averages and can_resume else self._with_weights_to_evaluate():
            method(*args, **kwargs)
        if self._active_recipe is not None and self.args.should_save:
            save_recipe(self._active_recipe, Path(output_dir or self.args.output_dir or ""))

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        configured = {name: getattr(self.args, name) for name in self._real_arguments}
        vars(self.args).update(self._real_arguments)
        try:
            super().create_model_card(*args, **kwargs)
        finally:
            vars(self.args).update(configured)
        card = Path(self.args.output_dir or "") / "README.md"
        if self._active_recipe is not None and self.is_world_process_zero() and card.is_file():
            describe_recipe(card, self._active_recipe)

    def _end_run(self) -> None:
        """With `load_best_model_at_end`, the weights are now an earlier step's, and the optimizer's state is not."""
        best, ours = self.state.best_model_checkpoint if self.args.load_best_model_at_end else None, self._our_optimizer
        if best is None and not self._uses_averages and (switch := getattr(self.optimizer, "eval", None)):
            switch()
        elif best is not None and self._uses_averages and not self.args.save_only_model:
            load_optimizer(self, best)
        elif best is not None and ours is not None:
            self._holds_averages = True
            for group in ours.param_groups:
                if "train_mode" in group:
                    group["train_mode"] = False


class _RecipeCallback(TrainerCallback):
    def __init__(self, trainer: RecipeMixin) -> None:
        self._trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._trainer._begin_run()

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._trainer._before_step()

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._trainer._after_step()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if isinstance(self._trainer._trained, WithExtras):  # Trainer clears only the model's gradients
            self._trainer.optimizer.zero_grad()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._trainer._end_run()


class RecipeTrainer(RecipeMixin, Trainer):
    """`transformers.Trainer`, with the arguments of `RecipeMixin` besides its own."""
