"""Working through a search, alone or beside other workers. Everything that they share is in the database."""

from __future__ import annotations

import math
import time
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import optuna
from optuna.trial import Trial, TrialState

from .._errors import ConfigError
from .candidates import Candidate
from .result import SearchRun, best_of
from .runs import Objective, choose_settings, ended_runs, loss_of, sweep_size
from .search import Search
from .store import give_up_dead_runs, slots_of, this_worker

_POLL_SECONDS = 0.5
_FRESH = "seeds of run "  # in a study's name, before the number of the trial that it repeats
_KEPT_PERCENT = 75  # a run is hopeless if it is worse than this share of the finished ones were at the same point


class _BudgetIsSpent(Exception):
    """Another worker has taken the last place."""


class _Phase(NamedTuple):
    """An optimizer's trials, or the fresh runs of its best."""

    candidate: Candidate
    study: optuna.Study
    budget: int
    repeats: SearchRun | None = None

    def ended(self) -> list[SearchRun]:
        return ended_runs(self.candidate.name, self.study.get_trials(deepcopy=False), self.repeats is not None)


class Worker:
    def __init__(self, search: Search, storage: optuna.storages.BaseStorage) -> None:
        self._search, self._storage = search, storage
        self._studies: dict[str, optuna.Study] = {}

    def _study(self, *names: object) -> optuna.Study:
        name = "/".join(map(str, (self._search.name, *names)))
        if name not in self._studies:
            self._studies[name] = optuna.create_study(storage=self._storage, study_name=name, load_if_exists=True)
        return self._studies[name]

    def _stages(self) -> list[_Phase]:
        """The stages that are known so far. An optimizer's fresh runs are known once all its trials have ended."""
        stages = []
        for candidate in self._search.candidates:
            stages.append(stage := _Phase(candidate, self._study(candidate.name), self._search.trials_of(candidate)))
            if len(runs := stage.ended()) >= stage.budget and (best := best_of(runs)):
                study = self._study(candidate.name, f"{_FRESH}{best.number}")
                stages.append(_Phase(candidate, study, self._search.seeds, best))
        return stages

    def ended_runs(self) -> list[SearchRun]:
        return [run for stage in self._stages() for run in stage.ended()]

    def superseded_runs(self) -> list[SearchRun]:
        """The fresh runs of settings that were the best only until `trials` was raised."""
        current = {stage.study.study_name for stage in self._stages()}
        others, runs = sorted(set(optuna.get_all_study_names(self._storage)) - current), []
        for candidate in self._search.candidates:
            for name in others:
                if name.startswith(f"{self._search.name}/{candidate.name}/{_FRESH}"):
                    trials = optuna.load_study(study_name=name, storage=self._storage).get_trials(deepcopy=False)
                    runs += ended_runs(candidate.name, trials, is_fresh=True)
        return runs

    def work(self, objective: Objective, after_each: Callable[[], bool]) -> None:
        """Until the search is complete, or `after_each` says to stop. The optimizers take turns."""
        while stages := [stage for stage in self._stages() if len(stage.ended()) < stage.budget]:
            for stage in stages:
                give_up_dead_runs(stage.study)
            begun = [(len(slots_of(stage.study.get_trials(deepcopy=False))), stage) for stage in stages]
            if open_stages := [(count, stage) for count, stage in begun if count < stage.budget]:
                self._run_one(min(open_stages, key=lambda pair: (pair[1].repeats is not None, pair[0]))[1], objective)
            else:
                time.sleep(_POLL_SECONDS)  # the last runs are other workers', who may yet be killed
            if after_each():
                return

    def _run_one(self, stage: _Phase, objective: Objective) -> None:
        search, study, sweep = self._search, stage.study, sweep_size(stage.budget)

        def run(trial: Trial) -> float:
            trial.set_user_attr("worker", this_worker())
            if (slot := slots_of(study.get_trials(deepcopy=False))[trial.number]) >= stage.budget:
                raise _BudgetIsSpent
            trial.set_user_attr("slot", slot)
            settings: dict[str, Any]
            if stage.repeats is None:
                settings, seed = choose_settings(stage.candidate, trial, slot, stage.budget), search.seed
            else:
                settings, seed = stage.repeats.settings, search.seed + 1 + slot
            trial.set_user_attr("settings", settings)
            trial.set_user_attr("seed", seed)
            try:
                recipe = stage.candidate.recipe(settings)
            except ConfigError as error:  # each setting has been checked alone, but they may not go together
                trial.set_user_attr("problem", error.problem)
                return math.inf
            return loss_of(objective, recipe, seed, trial)

        trials = study.get_trials(deepcopy=False)
        # By the runs that count, so that a search which was stopped goes on as it would have.
        seed = zlib.crc32(repr((search.seed, stage.candidate.name, len(slots_of(trials)))).encode())
        study.sampler = optuna.samplers.TPESampler(
            n_startup_trials=sweep, seed=seed, constant_liar=True, multivariate=False
        )
        length = max(
            (len(trial.intermediate_values) for trial in trials if trial.state == TrialState.COMPLETE), default=0
        )
        study.pruner = optuna.pruners.PercentilePruner(
            _KEPT_PERCENT, n_startup_trials=sweep, n_warmup_steps=length // 3
        )
        if stage.repeats is not None or length < 3:
            study.pruner = optuna.pruners.NopPruner()
        study.optimize(run, n_trials=1, catch=_BudgetIsSpent)
