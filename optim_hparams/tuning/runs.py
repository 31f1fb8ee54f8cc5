"""One run of the objective: choosing its settings, and recording what became of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, SupportsFloat

import optuna
from optuna.trial import FrozenTrial, Trial, TrialState

from .._errors import brief
from ..optim import TooManySkipsError
from ..recipe import Recipe
from .candidates import LR, Candidate
from .result import SearchRun
from .section import SearchRange, Values

Objective = Callable[[Recipe, int], SupportsFloat | Iterator[SupportsFloat]]

MOST_IN_SWEEP = 5  # the first runs, which take evenly spaced lrs
_FINEST_GAP = 2.0  # a wider factor between the best lr and a neighbour is looked into


def ended_runs(name: str, trials: Sequence[FrozenTrial], is_fresh: bool) -> list[SearchRun]:
    runs = []
    for trial in (trial for trial in trials if trial.state in (TrialState.COMPLETE, TrialState.PRUNED)):
        loss, notes = math.inf if trial.value is None else trial.value, trial.user_attrs
        outcome = "pruned" if trial.state == TrialState.PRUNED else "finished" if loss < math.inf else "diverged"
        outcome = "invalid" if "problem" in notes else outcome
        seconds = trial.duration.total_seconds() if trial.duration else 0.0
        facts = notes["settings"], notes["seed"], is_fresh, outcome, loss, seconds, notes.get("problem")
        runs.append(SearchRun(name, trial.number, *facts))
    return runs


def sweep_size(trials: int) -> int:
    return min(MOST_IN_SWEEP, -(-trials // 2))


def choose_settings(candidate: Candidate, trial: Trial, slot: int, trials: int) -> dict[str, Any]:
    """`slot` is the run's place among the `trials` that its optimizer gets."""
    settings: dict[str, Any] = {}
    trial.study.sampler = optuna.samplers.PartialFixedSampler(_choices_due(candidate.space, slot), trial.study.sampler)
    for key, values in candidate.space.items():
        if isinstance(values, SearchRange):
            if key == LR and candidate.lr_may_grow:
                values = _lr_range(values, trial.study.get_trials(deepcopy=False), slot, sweep_size(trials))
            if values.low == values.high:
                settings[key] = float(f"{trial.suggest_float(key, values.low, values.high, log=True):.3g}")
            elif values.is_whole:
                settings[key] = values.written(
                    trial.suggest_int(key, int(values.low), int(values.high), log=values.is_log)
                )
            else:
                settings[key] = values.written(trial.suggest_float(key, values.low, values.high, log=values.is_log))
        else:  # by number, since a choice may be a list
            settings[key] = values[trial.suggest_categorical(key, range(len(values)))]
    return settings


def _choices_due(space: Mapping[str, Values], slot: int) -> dict[str, int]:
    """The numbers of the choices that are not left to the sampler, which would repeat some and never try others."""
    lists = {key: values for key, values in space.items() if isinstance(values, list)}
    if len(lists) < len(space):
        return {key: slot for key, values in lists.items() if slot < len(values)}
    # Along the grid's diagonals, so that the first runs have every choice, and all of them each combination once.
    due, shift = {}, 0
    for key in sorted(lists, key=lambda key: -len(lists[key])):
        slot, digit = divmod(slot, len(lists[key]))
        shift += digit
        due[key] = shift % len(lists[key])
    return due


def _lr_range(usual: SearchRange, trials: Sequence[FrozenTrial], slot: int, sweep: int) -> SearchRange:
    """First a sweep over the usual range. Then beyond its edge while the best lies there, or else beside the best."""
    if slot < sweep:
        lr = usual.low * (usual.high / usual.low) ** (slot / (sweep - 1) if sweep > 1 else 0.5)
        return usual._replace(low=lr, high=lr)
    tried = [trial.params[LR] for trial in trials if LR in trial.params and trial.state != TrialState.FAIL]
    finished = (trial for trial in trials if trial.state == TrialState.COMPLETE and math.isfinite(trial.value or 0))
    best = min(finished, key=lambda trial: trial.value or 0, default=None)
    if best is None:
        is_all_diverged = any(trial.state == TrialState.COMPLETE for trial in trials)
        return usual._replace(low=min(tried) / 20, high=min(tried) / 5) if is_all_diverged else usual
    lr = best.params[LR]
    below, above = [lr / other for other in tried if other < lr], [other / lr for other in tried if other > lr]
    if not (below and above):
        factors = (1 / 6, 1 / 3) if above else (3.0, 6.0)
    elif (gap := max(min(below), min(above))) > _FINEST_GAP:
        factors = (gap**0.4, gap**0.6) if min(above) * 1.1 > gap else (gap**-0.6, gap**-0.4)
    else:
        factors = 1 / _FINEST_GAP, _FINEST_GAP
    return usual._replace(low=float(f"{lr * factors[0]:.3g}"), high=float(f"{lr * factors[1]:.3g}"))


def loss_of(objective: Objective, recipe: Recipe, seed: int, trial: Trial) -> float:
    """Infinite if the run diverges. It raises `TrialPruned` if the run is hopeless."""
    loss, losses = None, _losses(objective, recipe, seed)
    try:
        for step, loss in enumerate(losses):
            if not math.isfinite(loss):
                return math.inf
            trial.report(loss, step)
            if trial.should_prune():
                raise optuna.TrialPruned
    except (FloatingPointError, TooManySkipsError):
        return math.inf
    finally:
        losses.close()
    if loss is None:
        raise TypeError("the objective must give a loss, but it yielded none")
    return loss


def _losses(objective: Objective, recipe: Recipe, seed: int) -> Generator[float, None, None]:
    for loss in _yielded_then_returned(objective(recipe, seed)):
        if not isinstance(loss, SupportsFloat):
            raise TypeError(f"the objective must return or yield a number, but gave {brief(loss)}")
        yield float(loss.detach() if hasattr(loss, "detach") else loss)


def _yielded_then_returned(result: Any) -> Iterator[Any]:
    if not isinstance(result, Iterator):
        yield result
    elif (returned := (yield from result)) is not None:  # type: ignore[func-returns-value]
        yield returned
