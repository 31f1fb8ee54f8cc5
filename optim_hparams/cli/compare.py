"""Compare recipes or finished runs: the settings that differ, the results, and the curves in one picture."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .._errors import ConfigError, printable
from .._tables import as_text
from ..trainer.folder import SavedRun, read_run
from ..trainer.task import require_extra
from .plots import plot_comparison

_ABSENT = "-"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="a recipe, or the folder of a run")
    parser.add_argument("--plot", default="compare.png", metavar="FILE", help="for the curves (default: compare.png)")


def run(args: argparse.Namespace) -> None:
    if len(args.paths) < 2:
        raise ConfigError("give two or more recipes or run folders. `show` prints one")
    runs, names = list(map(read_run, args.paths)), list(map(str, args.paths))
    settings = _rows([_flat_settings(run) for run in runs])
    differing = [row for row in settings if len(set(row[1:])) > 1]
    print(as_text(["setting", *names], differing) if differing else "The settings are the same.")
    if results := _rows([run.results for run in runs]):
        print("", as_text(["result", *names], results), sep="\n")
    if histories := {name: run.history for name, run in zip(names, runs) if run.history}:
        require_extra("matplotlib")
        plot_comparison(args.plot, histories)
        print(f"\nwrote {printable(args.plot)}")


def _flat_settings(run: SavedRun) -> dict[str, Any]:
    """An optimizer's fields go without its name, so that two optimizers' lrs share a row."""
    flat: dict[str, Any] = {}
    for key, value in run.recipe.to_flat().items():
        if key.startswith("optimizer."):
            _, flat["optimizer"], field = key.split(".", 2)
            key = f"optimizer.{field}"
        flat[key] = value
    task_args = {f"task_args.{name}": value for name, value in run.settings.get("task_args", {}).items()}
    return flat | {name: value for name, value in run.settings.items() if name != "task_args"} | task_args


def _rows(columns: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    keys = dict.fromkeys(key for column in columns for key in column)
    return [[key, *(str(column.get(key, _ABSENT)) for column in columns)] for key in keys]
