"""Show which lr and decay each of a model's parameters gets, and why."""

from __future__ import annotations

import argparse
import dataclasses
from typing import Any

from torch import nn

from .._errors import ConfigError, under
from ..recipe import _placed
from ..schedules.time import Clock
from ..trainer.loop import DEFAULT_DURATION
from ..trainer.task import Task, call_named, require_extra
from .common import add_recipe_arguments, positive, read_with_settings
from .plots import plot_schedules

_SIZES = [field.name for field in dataclasses.fields(Clock)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument(
        "--model", metavar="PKG:FACTORY", help="a function that returns the model (default: the task's)"
    )
    parser.add_argument(
        "--plot", metavar="OUT.png", help="draw every scheduled field and the clip threshold over the run"
    )
    for name in _SIZES:
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=positive, metavar="N", help="converts times, for --plot"
        )


def run(args: argparse.Namespace) -> None:
    recipe, settings = read_with_settings(args)
    if args.model is None:
        made: Any = settings.load_task()
    else:
        with under("--model"):
            made = call_named(args.model, {})
    model = made.model if isinstance(made, Task) else made
    if not isinstance(model, nn.Module):
        raise ConfigError(f"{args.model} returned a {type(model).__name__}, not a torch.nn.Module", ["--model"])
    plan = recipe.plan(model)
    print(plan)
    print(plan.memory())
    if recipe.clip is not None and recipe.clip.threshold:
        excluded = f", except {', '.join(map(repr, recipe.clip.exclude))}" if recipe.clip.exclude else ""
        print(f"clip: {recipe.clip.type} at {recipe.clip.threshold:g}{excluded}")
    if args.plot is None:
        return

    require_extra("matplotlib")
    sizes = {name: getattr(args, name) for name in _SIZES if getattr(args, name) is not None}
    if isinstance(made, Task):  # as `train` would run it
        sizes, recipe.max_duration = settings.sizes(made) | sizes, recipe.max_duration or DEFAULT_DURATION
    with _placed(recipe._written):
        clock = recipe._clock(Clock(**sizes))
        if clock.total_steps is None:
            raise ConfigError("--plot needs the run's length: pass --total-steps, or set max_duration")
        plot_schedules(args.plot, plan, recipe.clip, recipe._timetable(clock))
    print(f"wrote {args.plot}")
