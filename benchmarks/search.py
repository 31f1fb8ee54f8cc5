"""`tune` on the digits, against plain Optuna with the same number of runs, and against a dense grid of lrs."""

import contextlib
import io
import math
import statistics
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import optuna

from optim_hparams import Recipe, tune
from optim_hparams.cli.tune import TrainerObjective
from optim_hparams.trainer.settings import Settings
from optim_hparams.tuning.candidates import Candidate
from optim_hparams.tuning.search import read_search

from .report import table

OPTIMIZERS = ["adamw", "lion", "muon", "sgd"]
TRIALS, SEEDS, REPEATS = 8, 2, 5
TASKS = {"mlp": ({"width": 64}, "4ep"), "transformer": ({"width": 16}, "3ep")}  # their arguments and lengths
_JUDGING_SEEDS = range(1000, 1004)  # which neither search has seen


def searches(device: str, tasks: tuple[str, ...] = tuple(TASKS)) -> str:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    rows = [row for task in tasks for row in _rows(task, device)]
    return table("Searching", ["task", "", "each repeat", "median"], rows)


def _rows(task: str, device: str) -> Iterator[list[str]]:
    arguments, length = TASKS[task]
    objective = TrainerObjective(Settings(f"optim_hparams.trainer.digits:{task}", arguments), device)
    search = {
        "optimizers": OPTIMIZERS,
        "space": {"lr": "auto", "weight_decay": "auto"},
        "trials": TRIALS,
        "seeds": SEEDS,
    }
    source = {"scheduler": {"cosine_decay": {"t_warmup": "5%"}}, "max_duration": length, "search": search}
    candidates = {candidate.name: candidate for candidate in read_search(source).candidates}

    def loss(recipe: Recipe, seeds: Any) -> float:
        try:
            return statistics.fmean([*objective(recipe, seed)][-1] for seed in seeds)
        except FloatingPointError:
            return math.inf

    def row(title: str, figures: list[float]) -> list[str]:
        return [task, title, ", ".join(f"{figure:.3g}" for figure in figures), f"{statistics.median(figures):.3g}"]

    results = [_ours(source, objective, 10 * repeat) for repeat in range(REPEATS)]
    yield row("loss of `tune`'s recipe", [loss(result.best, _JUDGING_SEEDS) for result in results])
    theirs = [_plain_optuna(candidates, loss, 10 * repeat) for repeat in range(REPEATS)]
    yield row("loss of plain Optuna's", [loss(recipe, _JUDGING_SEEDS) for recipe in theirs])
    for name, candidate in candidates.items():
        usual = math.sqrt(math.prod(candidate.space["lr"][:2]))  # type: ignore[arg-type]
        grid = (usual * 10 ** np.arange(-1, 2.1, 0.25)).tolist()
        best = min(grid, key=lambda lr: loss(candidate.recipe({"lr": lr, "shrink": 1e-4}), _JUDGING_SEEDS[:2]))
        found = [next(each.settings["lr"] for each in result.ranking if each.optimizer == name) for result in results]
        yield row(f"{name}'s lr over the grid's best, {best:.2g}", [lr / best for lr in found])


def _ours(source: dict[str, Any], objective: TrainerObjective, seed: int) -> Any:
    quiet = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
            return tune(source, objective, folder, seed=seed)


def _plain_optuna(candidates: dict[str, Candidate], loss: Any, seed: int) -> Recipe:
    """One study with Optuna's default sampler, as a user would write it. Its best trial wins."""

    def recipe_of(trial: Any) -> Recipe:
        candidate = candidates[trial.suggest_categorical("optimizer", OPTIMIZERS)]
        sections = candidate.recipe({"lr": trial.suggest_float("lr", 1e-5, 1, log=True)}).to_dict()
        decay = trial.suggest_float("weight_decay", 1e-5, 1, log=True)
        for holder in (sections, *sections["param_groups"]["rules"].values()):
            next(iter(holder["optimizer"].values()))["weight_decay"] = decay
        return Recipe.load(sections)

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(lambda trial: loss(recipe_of(trial), [seed]), n_trials=len(OPTIMIZERS) * (TRIALS + SEEDS))
    return recipe_of(study.best_trial)
