"""How a recipe and a trainer's own arguments bear on each other."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import Trainer

from ..._errors import ConfigError
from ...recipe import Recipe

# The arguments that a recipe replaces, each with the key of the recipe that means the same, if one does.
_REPLACED = {
    "learning_rate": "lr", "weight_decay": "weight_decay", "adam_beta1": "beta1", "adam_beta2": "beta2",
    "adam_epsilon": "eps", "optim": None, "optim_args": None, "max_grad_norm": "clip.threshold",
    "lr_scheduler_type": None, "lr_scheduler_kwargs": None, "warmup_steps": "scheduler.t_warmup",
    "warmup_ratio": "scheduler.t_warmup",
}  # fmt: skip
_REPLACED_METHODS = (
    "create_optimizer",
    "create_scheduler",
    "get_decay_parameter_names",
    "get_optimizer_cls_and_kwargs",
)


def warn_of_replaced(recipe: Recipe, args: Any, host_classes: Iterable[type]) -> None:
    fields = type(args).__dataclass_fields__
    given = {name: getattr(args, name) for name in _REPLACED if name in fields}
    changed = [name for name, value in given.items() if value and value != fields[name].default]
    changed += ["max_grad_norm"] if given.get("max_grad_norm") == 0 and recipe.clip and recipe.clip.threshold else []
    if changed and not _say_the_same(recipe, args):
        warnings.warn(f"the recipe replaces these TrainingArguments: {', '.join(changed)}", stacklevel=4)
    derived = [cls for cls in host_classes if cls not in Trainer.__mro__]
    if methods := [f"{cls.__name__}.{name}" for cls in derived for name in _REPLACED_METHODS if name in vars(cls)]:
        warnings.warn(f"the recipe replaces {', '.join(methods)}. Without `recipe`, they would be kept", stacklevel=4)


def warn_of_other_recipe(saved: Path, args: Any) -> None:
    """Warn if a run is resumed without its recipe, and the arguments say something else."""
    with suppress(ConfigError, OSError):
        if not _say_the_same(quietly_read(saved), args):
            message = "the checkpoint was trained with other settings than the TrainingArguments, which now decide"
            warnings.warn(f"{message}. To go on as it began, pass recipe={str(saved)!r}", stacklevel=3)


def _say_the_same(recipe: Recipe, args: Any) -> bool:
    """Whether the recipe and the arguments agree, as they do when both come from one file."""
    try:
        implied = quietly_read(args)
    except ConfigError:
        return False
    return (implied.optimizer, implied.clip, implied.scheduler) == (recipe.optimizer, recipe.clip, recipe.scheduler)


def quietly_read(source: Any, overrides: Iterable[str] | Mapping[str, Any] = ()) -> Recipe:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return Recipe.load(source, overrides)


def for_trial(recipe: Recipe, source: Any, args: Any, swept: Iterable[str]) -> Recipe:
    """The recipe with the values that a sweep has put into `args`. Its `source` still has the references."""
    source, overrides = source if source is not None and quietly_read(source) == recipe else recipe, {}
    for name in _REPLACED.keys() & set(swept):
        key, value = _REPLACED[name], getattr(args, name)
        try:
            if key is None:
                raise ConfigError("no key of a recipe means the same")
            if key == "scheduler.t_warmup":
                value = f"{value!r}dur" if name == "warmup_ratio" or 0 < value < 1 else int(value)
            overrides[key] = value
            recipe = quietly_read(source, overrides)
        except ConfigError as error:
            raise ConfigError(f"the sweep sets {name}, which this recipe cannot follow: {error.problem}") from None
    return recipe


def as_arguments(recipe: Recipe) -> dict[str, float]:
    """What loggers, which read the arguments, are to find there."""
    fields = recipe.optimizer._values()
    fields |= dict(zip(("beta1", "beta2"), fields.get("betas") or ()))
    fields["clip.threshold"] = recipe.clip.threshold if recipe.clip and recipe.clip.type == "norm" else 0.0
    return {name: fields[key] for name, key in _REPLACED.items() if key and isinstance(fields.get(key), float)}
