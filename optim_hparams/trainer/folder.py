"""A run's output folder."""

from __future__ import annotations

import argparse
import io
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._errors import ConfigError
from .._files import atomic_write, write_text
from .._nested import map_leaves
from ..config.reading import read
from ..hparams.catalog import RegistryCatalog
from ..recipe import Recipe
from .settings import Settings

RECIPE, CHECKPOINT, METRICS, PLOT = "recipe.yaml", "checkpoint.pt", "metrics.json", "training.png"
BEST = "best.yaml"  # in the folder of a search


def _numbered(base: Path) -> Iterator[Path]:
    return itertools.chain([base], (base.with_name(f"{base.name}-{number}") for number in itertools.count(2)))


def create(base: Path) -> Path:
    """`base` if it is free, else the first of `base-2`, `base-3`, ... that is."""
    for folder in _numbered(base if base.name else base.resolve()):
        if folder.exists() and not (folder.is_dir() and next(folder.iterdir(), None) is None):
            continue
        folder.mkdir(parents=True, exist_ok=True)
        try:
            (folder / RECIPE).touch(exist_ok=False)  # claims it, should two runs start at once
        except FileExistsError:
            continue
        return folder
    raise AssertionError("the numbers do not run out")


def latest(base: Path) -> Path:
    return [base, *itertools.takewhile(Path.exists, _numbered(base))][-1]


def write_metrics(folder: Path, metrics: dict[str, Any]) -> None:
    def finite(value: Any) -> Any:  # JSON has no NaN
        return None if isinstance(value, float) and not math.isfinite(value) else value

    write_text(folder / METRICS, json.dumps(map_leaves(finite, metrics), indent=1) + "\n")


def save_checkpoint(folder: Path, checkpoint: dict[str, Any]) -> None:
    # torch.save would turn a full disk or Ctrl-C into an error of its own about the archive.
    torch.save(checkpoint, archive := io.BytesIO())
    with atomic_write(folder / CHECKPOINT) as stream:
        stream.write(archive.getbuffer())


def remove_partial_files(folder: Path) -> None:
    """What a run that was killed while saving has left."""
    for path in folder.glob(".*.partial"):
        path.unlink(missing_ok=True)


def load_checkpoint(folder: Path) -> dict[str, Any]:
    try:
        return torch.load(folder / CHECKPOINT, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged archive or pickle can raise anything
        is_empty = (folder / CHECKPOINT).stat().st_size == 0
        cause = ("" if is_empty else str(error).partition("\n")[0]) or "the file is empty or cut short"
        raise ConfigError(f"cannot resume from {folder / CHECKPOINT}: {cause}") from None


class SavedRun(NamedTuple):
    """What a run's folder holds. A recipe by itself has no results and no history."""

    recipe: Recipe
    settings: dict[str, Any]  # the trainer's
    results: dict[str, Any]
    history: dict[str, Any]


def recipe_file_in(folder: Path) -> Path | None:
    """The recipe file of a run's folder, or the best one of a search's."""
    return next(filter(Path.is_file, (folder / RECIPE, folder / BEST)), None)


def read_record(file: Path) -> tuple[Recipe, Settings]:
    """What a run's recipe file holds."""
    reading = read(file, (), RegistryCatalog())
    return Recipe._from_reading(reading), Settings.read(reading.whole, argparse.Namespace())


def read_run(path: Path) -> SavedRun:
    """`path` is a recipe's file, or a folder that holds one."""
    file = recipe_file_in(path) if path.is_dir() else path
    if file is None:
        raise ConfigError(f"{path} is no run's folder: it has no {RECIPE}")
    recipe, settings = read_record(file)
    run = SavedRun(recipe, settings.to_dict(), {}, {})
    if (path / METRICS).is_file():
        try:
            metrics = json.loads((path / METRICS).read_bytes())
            run.history.update(metrics["history"], loss=list(metrics["history"]["loss"]))
        except (ValueError, KeyError, TypeError) as error:
            raise ConfigError(f"{path / METRICS} is damaged: {type(error).__name__}: {error}") from None
        figures = {key: value for key, value in metrics.items() if isinstance(value, int | float)}
        run.results.update({key: float(f"{v:.4g}") if isinstance(v, float) else v for key, v in figures.items()})
    elif (path / CHECKPOINT).is_file():
        run.history.update(load_checkpoint(path).get("history", {}))
        run.results.update(steps=len(run.history.get("loss", ())), unfinished=True)
    return run
