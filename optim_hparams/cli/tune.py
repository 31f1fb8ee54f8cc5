"""Compare optimizers, and find their lr and other settings, with the built-in trainer."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from .._errors import ConfigError, printable, under
from ..recipe import Recipe
from ..trainer.folder import BEST
from ..trainer.loop import Trainer
from ..trainer.processes import World, device_named
from ..trainer.settings import Settings
from ..tuning.api import require_optuna
from ..tuning.candidates import extremes
from ..tuning.search import Search, read_search
from .common import add_recipe_arguments, add_task_arguments, name_of_run, overrides_of, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    add_task_arguments(parser)
    parser.add_argument("--optimizers", nargs="+", metavar="NAME", help="those to compare (default: the recipe's own)")
    parser.add_argument("--trials", type=positive, metavar="N", help="settings to try for each optimizer (default: 12)")
    parser.add_argument("--seeds", type=positive, metavar="N", help="fresh runs of each one's best (default: 3)")
    parser.add_argument("-j", "--jobs", type=positive, default=1, metavar="N", help="processes (default: 1)")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="default: runs/<file>-tuning")
    parser.add_argument("--storage", metavar="URL", help="a database that workers on several machines share")


@dataclasses.dataclass
class TrainerObjective:
    """A run of the built-in trainer, which yields its held-out loss after each epoch."""

    settings: Settings
    device: str | None

    def trainer(self, recipe: Recipe, seed: int) -> Trainer:
        return Trainer(recipe, dataclasses.replace(self.settings, seed=seed), World(device_named(self.device), 0, 1))

    def __call__(self, recipe: Recipe, seed: int) -> Iterator[float]:
        return self.trainer(recipe, seed).losses()


def run(args: argparse.Namespace) -> int:
    require_optuna()
    from ..tuning.folder import PICTURE, TABLE
    from ..tuning.running import run_search

    changes = {name: value for name in ("optimizers", "trials", "seeds") if (value := getattr(args, name))}
    options = args.recipe_section, args.recipe_dialect, args.ignore
    search = read_search(args.recipe_file or {}, overrides_of(args), changes, *options)
    objective = TrainerObjective(Settings.read(search.source.read({}).whole, args), args.device)
    search.seed, search.beside_recipes = objective.settings.seed, objective.settings.to_dict()
    _check_with_the_task(search, objective, args)
    folder = args.output or Path("runs", f"{name_of_run(args)}-tuning")
    result = run_search(search, objective, folder, args.jobs, args.storage)
    if result.best is None:
        print(printable(f"wrote {TABLE} and {PICTURE} to {folder}"))
        return 2
    seed, loss = next(iter(result.ranking[0].losses.items()))
    print(printable(f"wrote {BEST}, {TABLE} and {PICTURE} to {folder}"))
    print(
        printable(f"`optim-hparams train -f {folder / BEST}` repeats seed {seed}, with a held-out loss of {loss:.4f}")
    )
    return 0


def _check_with_the_task(search: Search, objective: TrainerObjective, args: argparse.Namespace) -> None:
    """Before the first run, each optimizer must build for the model, and no setting may change the task."""
    for candidate in search.candidates:
        objective.trainer(candidate.recipe({}), search.seed)
        for settings in extremes(candidate):
            if overrides := candidate.of_the_file(settings):
                with under("search", "space", *settings):
                    if Settings.read(search.source.read(overrides).whole, args) != objective.settings:
                        raise ConfigError("it would change the task or the batch size, which this command keeps fixed")
