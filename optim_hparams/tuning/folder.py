"""A search's output folder."""

from __future__ import annotations

import csv
import io
import json
import os
from pathlib import Path
from typing import Any

from .._errors import ConfigError, printable
from .._files import write_text
from ..config import interpolation, yaml_io
from ..trainer.folder import BEST
from .picture import plot_search
from .result import SearchResult, Standing, as_number
from .search import Search

DESCRIPTION, TABLE, PICTURE = "search.json", "runs.csv", "search.png"


def check(folder: Path, description: dict[str, Any]) -> None:
    """Refuse a folder that holds anything but this search."""
    names = os.listdir(folder) if folder.exists() else []
    if DESCRIPTION not in names:
        if any(not name.startswith(".") for name in names):
            raise ConfigError(f"{folder} holds other files, and no search. Choose another output folder")
        return
    try:
        recorded = json.loads((folder / DESCRIPTION).read_bytes())
    except ValueError as error:
        raise ConfigError(f"{folder / DESCRIPTION} is damaged: {error}") from None
    if (path := _first_difference(recorded, description)) is not None:
        where = ".".join(path) or "everything"
        raise ConfigError(f"{folder} belongs to another search, which differs in {where}. Choose another output folder")


def _first_difference(old: Any, new: Any) -> list[str] | None:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return None if old == new else []
    differences = ((key, _first_difference(old.get(key), new.get(key))) for key in {**new, **old})
    return next(([key, *path] for key, path in differences if path is not None), None)


def claim(folder: Path, description: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_text(folder / DESCRIPTION, json.dumps(description, indent=1) + "\n")


def write_table(result: SearchResult) -> None:
    keys = list(dict.fromkeys(key for run in result.runs for key in run.settings))
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(map(_cell, ["optimizer", "stage", "run", "seed", "outcome", "loss", "seconds", *keys]))
    for run in result.runs:
        facts = run.optimizer, "fresh seed" if run.is_fresh else "trial", run.number, run.seed, run.outcome, run.loss
        writer.writerow(map(_cell, [*facts, round(run.seconds, 1), *(run.settings.get(key, "") for key in keys)]))
    write_text(result.folder / TABLE, text.getvalue())


def _cell(value: Any) -> str:
    """A spreadsheet would run text that begins like a formula."""
    text = printable(str(value))
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) and as_number(value) is None else text


def write_results(result: SearchResult, search: Search) -> None:
    write_table(result)
    for standing in result.ranking:
        _write_recipe(result, f"best-{standing.optimizer}.yaml", standing, search)
    _write_recipe(result, BEST, result.ranking[0], search)
    plot_search(result.folder / PICTURE, result, search.candidates)


def _write_recipe(result: SearchResult, name: str, standing: Standing, search: Search) -> None:
    if (recipe := result.best_by_optimizer.get(standing.optimizer)) is None:
        return (result.folder / name).unlink(missing_ok=True)  # an earlier, smaller budget may have left one
    seed, loss = next(iter(standing.losses.items()))
    text = (
        f"# Its loss was {loss:.4g} with seed {seed}, and {standing.mean:.4g} over all fresh seeds.\n{recipe.to_yaml()}"
    )
    if search.beside_recipes:
        text += yaml_io.dump(interpolation.escape({**search.beside_recipes, "seed": seed}))
    write_text(result.folder / name, text)
