"""Running a search to its end, in this process or in several, while showing its progress."""

from __future__ import annotations

import math
import multiprocessing
import os
import pickle
import warnings
from collections.abc import Callable
from concurrent import futures
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from .._errors import ConfigError, printable
from .._numbers import whole_number
from . import folder as files
from .result import SearchResult, result_of, settings_text
from .runs import Objective
from .search import Search
from .store import connected, optuna_is_quiet, url_for
from .worker import Worker

_must_stop: Any = None  # in a worker's process, the event that says so


def run_search(search: Search, objective: Objective, folder: Path, jobs: int, storage: str | None) -> SearchResult:
    if not callable(objective):
        raise TypeError(f"the objective is a function of a recipe and a seed, got a {type(objective).__name__}")
    if whole_number("jobs", jobs, least=1) > 1:
        _require_picklable(objective)
    description = {**search.description, "has_shared_storage": storage is not None}
    files.check(folder, description)
    search.name_after(folder.resolve().name if storage else "search")
    with optuna_is_quiet(), ExitStack() as stack:
        shared = storage and stack.enter_context(connected(storage))  # first, so that a wrong URL leaves no folder
        files.claim(folder, description)
        url = storage or url_for(folder)
        worker = Worker(search, shared or stack.enter_context(connected(url)))
        try:
            with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as bar:
                show = _showing(bar, worker, search.runs)
                worker.work(objective, show) if jobs == 1 else _in_processes(search, objective, url, jobs, show)
        finally:
            result = result_of(search.candidates, worker.ended_runs() + worker.superseded_runs(), folder)
            files.write_table(result)
    files.write_results(result, search)
    print(result)
    for warning in result.warnings:
        warnings.warn(warning, stacklevel=3)
    return result


def _showing(progress: Progress, worker: Worker, total: int) -> Callable[[], bool]:
    """A function that prints the runs which have ended since its last call. It never asks to stop."""
    seen = {(run.optimizer, run.is_fresh, run.number) for run in worker.ended_runs()}
    if ended := len(seen) + len(worker.superseded_runs()):
        progress.console.print(f"resuming, with {ended} of the runs ended already", highlight=False)
    bar = progress.add_task("searching", total=total, completed=len(seen))

    def show() -> bool:
        for run in worker.ended_runs():
            if (key := (run.optimizer, run.is_fresh, run.number)) not in seen:
                seen.add(key)
                what = f"seed {run.seed}" if run.is_fresh else settings_text(run.settings) or "as it is"
                loss = (
                    f"{run.loss:.4g}{', stopped early' * (run.outcome == 'pruned')}"
                    if run.loss < math.inf
                    else run.outcome
                )
                progress.console.print(printable(f"{run.optimizer}, {what}: {loss}"), markup=False, highlight=False)
        progress.update(bar, completed=len(seen))
        return False

    return show


def _require_picklable(objective: Objective) -> None:
    try:
        pickle.dumps(objective)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ConfigError(f"the objective must be a function at the top of a module: {error}", ["jobs"]) from None


def _in_processes(search: Search, objective: Objective, url: str, jobs: int, show: Callable[[], bool]) -> None:
    context, threads = multiprocessing.get_context("spawn"), max(torch.get_num_threads() // jobs, 1)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = (visible.split(",") if visible else list(map(str, range(64))))[: torch.cuda.device_count()]
    must_stop = context.Event()
    with futures.ProcessPoolExecutor(jobs, context, _keep, (must_stop,)) as pool:
        shares = [gpus[number % len(gpus)] if gpus else None for number in range(jobs)]
        running = {pool.submit(_work, pickle.dumps((search, objective)), url, threads, gpu) for gpu in shares}
        try:
            while running:
                done, running = futures.wait(running, 1.0, futures.FIRST_EXCEPTION)
                show()
                for future in done:
                    future.result()  # which raises the objective's error, with its traceback
        finally:
            must_stop.set()  # the others finish the runs that they are in


def _keep(must_stop: Any) -> None:
    global _must_stop
    _must_stop = must_stop


def _work(pickled: bytes, url: str, threads: int, gpu: str | None) -> None:
    """The objective is unpickled only once its GPU has been chosen, since importing its module may start CUDA."""
    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    torch.set_num_threads(threads)
    search, objective = pickle.loads(pickled)
    parent: Any = multiprocessing.parent_process()
    with optuna_is_quiet(), connected(url) as storage:
        Worker(search, storage).work(objective, lambda: _must_stop.is_set() or not parent.is_alive())
    if not parent.is_alive():
        os._exit(1)  # or it would wait for ever for its next task
