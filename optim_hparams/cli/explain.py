"""Show which lr and decay each of a model's parameters gets, and why."""

from __future__ import annotations

import argparse
import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from .._errors import ConfigError, printable, under
from ..config.dialects.view import View
from ..recipe import Recipe, locating_errors
from ..schedules.time import Clock
from ..trainer.loop import DEFAULT_DURATION
from ..trainer.settings import Settings
from ..trainer.task import Task, call_named, require_extra
from .common import add_recipe_arguments, positive, read_recipe
from .plots import plot_schedules

_FLAG_OF_SIZE = {field.name: f"--{field.name.replace('_', '-')}" for field in dataclasses.fields(Clock)}
_MODEL_HELP = "hf:NAME or the folder of a transformers model, or package.module:function (default: the task's)"
_KEYS_OF_A_MODEL = ("model_name_or_path", "base_model")  # in TRL's and LLaMA-Factory's files, and in Axolotl's


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("--model", help=_MODEL_HELP)
    parser.add_argument(
        "--plot", metavar="OUT.png", help="draw every scheduled field and the clip threshold over the run"
    )
    for flag in _FLAG_OF_SIZE.values():
        parser.add_argument(flag, type=positive, metavar="N", help="converts times, for --plot")


def _make_model(args: argparse.Namespace, settings: Settings, file: View) -> tuple[Any, str]:
    """The model or the task, and words that say which it is."""
    if args.model is None:
        whose = "the file's task" if file.has("task") else "the default task"
        description = f"that of {whose}, {settings.task}"
        for key in filter(file.has, _KEYS_OF_A_MODEL):
            description += f". To plan the file's {key}, pass --model hf:{file.read(str, key)}"
        return settings.load_task(), description
    with under("--model"):
        if ":" not in args.model and not os.path.isdir(args.model):
            raise ConfigError(f"there is no folder {args.model}. Write hf:{args.model} for a model on the Hub")
        if not (args.model.startswith("hf:") or os.path.isdir(args.model)):
            return call_named(args.model, {}), args.model
        from ..integrations.hub_models import model_without_weights

        model = model_without_weights(args.model.removeprefix("hf:"))
        return model, f"{args.model}, a {type(model).__name__} without its weights"


@contextmanager
def _naming_flags() -> Iterator[None]:
    """An error asks for an argument of `build`, which here is a flag."""
    try:
        yield
    except ConfigError as error:
        for name, flag in _FLAG_OF_SIZE.items():
            error.problem = error.problem.replace(name, flag)
        raise


def run(args: argparse.Namespace) -> None:
    reading = read_recipe(args)
    recipe, settings = Recipe._from_reading(reading), Settings.read(reading.whole, args)
    made, description = _make_model(args, settings, reading.whole)
    model = made.model if isinstance(made, Task) else made
    if not isinstance(model, nn.Module):
        raise ConfigError(f"{args.model} returned a {type(model).__name__}, not a torch.nn.Module", ["--model"])
    print(printable(f"model: {description}"))
    plan = recipe.plan(model)
    print(plan)
    print(plan.memory())
    if recipe.clip is not None and recipe.clip.threshold:
        excluded = f", except {', '.join(map(repr, recipe.clip.exclude))}" if recipe.clip.exclude else ""
        print(f"clip: {recipe.clip.type} at {recipe.clip.threshold:g}{excluded}")
    if args.plot is None:
        return

    require_extra("matplotlib")
    sizes = {name: getattr(args, name) for name in _FLAG_OF_SIZE if getattr(args, name) is not None}
    if isinstance(made, Task):  # as `train` would run it
        sizes, recipe.max_duration = settings.sizes(made) | sizes, recipe.max_duration or DEFAULT_DURATION
    with locating_errors(recipe._written), _naming_flags():
        clock = recipe._clock(Clock(**sizes))
        if clock.total_steps is None:
            raise ConfigError("--plot needs the run's length: pass --total-steps, or set max_duration")
        plot_schedules(args.plot, plan, recipe.clip, recipe._timetable(clock))
    print(f"wrote {args.plot}")
