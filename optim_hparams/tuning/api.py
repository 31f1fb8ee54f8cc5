"""`optim_hparams.tune`."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._errors import ConfigError
from .._numbers import whole_number
from .search import read_search

if TYPE_CHECKING:
    from ..config.reading import Source
    from ..recipe import Recipe
    from .result import SearchResult
    from .runs import Objective


def require_optuna() -> None:
    if missing := [name for name in ("optuna", "matplotlib") if importlib.util.find_spec(name) is None]:
        raise ConfigError(f"tuning needs {' and '.join(missing)}. In the clone, run: pip install '.[tune]'")


def tune(
    source: Recipe | Source,
    objective: Objective,
    output: str | os.PathLike[str] = "runs/search",
    *,
    search: Mapping[str, Any] | None = None,
    overrides: Iterable[str] | Mapping[str, Any] = (),
    jobs: int = 1,
    storage: str | None = None,
    seed: int = 0,
) -> SearchResult:
    """Find the optimizer and the settings that give the lowest loss. The same call again resumes the search.

    Args:
        source: A file, a mapping or a `Recipe`, as for `Recipe.load`. Its `search` section says what to vary.
        objective: From a recipe and a seed to a loss. If it yields its losses as it goes, hopeless runs are stopped.
        output: The folder for `best.yaml`, the table of runs and the picture.
        search: Keys that replace those of the `search` section.
        overrides: As for `Recipe.load`.
        jobs: How many processes run the objective. They share this machine's threads or GPUs.
        storage: The URL of a database that workers on several machines share. By default, a file in `output`.
        seed: That of the trials. The fresh runs of the best settings take the following ones.

    Raises:
        ConfigError: Before the first run, for a mistake in `search`, or a folder that belongs to another search.
    """
    require_optuna()
    from .running import run_search

    planned = read_search(source, overrides, search)
    planned.seed = whole_number("seed", seed, least=0)
    return run_search(planned, objective, Path(output), jobs, storage)
