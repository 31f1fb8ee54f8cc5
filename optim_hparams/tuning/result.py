"""What a search has found: the ranking, and what to be wary of."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .._tables import as_text
from ..recipe import Recipe
from .candidates import LR, SHRINK, Candidate
from .section import SearchRange

_EDGE = 0.1  # of a range


class SearchRun(NamedTuple):
    """One call of the objective that has ended.

    Attributes:
        settings: Those that the search chose. `shrink` stands for an automatic weight decay.
        is_fresh: Whether it repeats the optimizer's best settings on a new seed.
        outcome: `finished`, `diverged`, `pruned` if it was stopped early as hopeless, or `invalid`.
        loss: The last one. It is infinite if the run diverged.
        problem: For an invalid one, why its settings do not go together. The objective was not called.
    """

    optimizer: str
    number: int
    settings: dict[str, Any]
    seed: int
    is_fresh: bool
    outcome: str
    loss: float
    seconds: float
    problem: str | None = None


def best_of(runs: Sequence[SearchRun]) -> SearchRun | None:
    return min((run for run in runs if run.outcome == "finished"), key=lambda run: run.loss, default=None)


class Standing(NamedTuple):
    """One optimizer's best settings, with their losses on fresh seeds.

    Attributes:
        losses: By seed. It is empty if every trial diverged.
    """

    optimizer: str
    recipe: Recipe | None
    settings: dict[str, Any]
    losses: dict[int, float]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.losses.values()) if self.losses else math.inf

    def overlaps(self, other: Standing) -> bool:
        ours, theirs = self.losses.values(), other.losses.values()
        return max(self.mean, other.mean) < math.inf and max(min(ours), min(theirs)) <= min(max(ours), max(theirs))


@dataclass(repr=False)
class SearchResult:
    """What `tune` returns. Printed, it is the ranking.

    Attributes:
        ranking: The optimizers, by their mean loss on fresh seeds.
        runs: Every run that has ended.
        warnings: Such as that a best value lies at the edge of its range.
    """

    ranking: list[Standing]
    runs: list[SearchRun]
    folder: Path
    warnings: list[str] = field(default_factory=list)

    @property
    def best_by_optimizer(self) -> dict[str, Recipe]:
        """Each optimizer's best recipe. One that diverged in all trials, or on a fresh seed, is left out."""
        return {each.optimizer: each.recipe for each in self.ranking if each.recipe and each.mean < math.inf}

    @property
    def best(self) -> Recipe | None:
        """The winner's recipe, or None if all have diverged."""
        return next(iter(self.best_by_optimizer.values()), None)

    @property
    def ties(self) -> list[str]:
        """The other optimizers whose spread of losses overlaps the winner's."""
        return [other.optimizer for other in self.ranking[1:] if other.overlaps(self.ranking[0])]

    def __repr__(self) -> str:
        rows = []
        for standing in self.ranking:
            losses = " ".join(map(_loss_text, standing.losses.values()))
            rows.append([standing.optimizer, _loss_text(standing.mean), losses, settings_text(standing.settings)])
        table = as_text(["optimizer", "mean loss", "on fresh seeds", "best settings"], rows)
        return "\n".join([table, "", self._verdict()])

    def _verdict(self) -> str:
        if self.best is None:
            how = "in all its trials, or on a fresh seed"
            return f"There is no winner: each optimizer diverged {how}. Search lower lrs, or add a warm-up or clipping."
        winner = self.ranking[0].optimizer
        if self.ties:
            return f"A tie: {winner} has the lowest mean, but its spread overlaps that of {' and '.join(self.ties)}."
        return f"{winner} wins." if len(self.ranking) > 1 else f"These are {winner}'s best settings."


def _loss_text(loss: float) -> str:
    return f"{loss:.4g}" if loss < math.inf else "diverged"


def settings_text(settings: dict[str, Any]) -> str:
    return ", ".join(
        f"{key} {value:g}" if isinstance(value, float) else f"{key} {value}" for key, value in settings.items()
    )


def result_of(candidates: Sequence[Candidate], runs: list[SearchRun], folder: Path) -> SearchResult:
    result = SearchResult([], runs, folder)
    for candidate in candidates:
        trials = [run for run in runs if run.optimizer == candidate.name and not run.is_fresh]
        fresh = [run for run in runs if run.optimizer == candidate.name and run.is_fresh]
        for problem in dict.fromkeys(run.problem for run in trials if run.problem):
            result.warnings.append(f"some of {candidate.name}'s settings do not go together: {problem}")
        if (best := best_of(trials)) is None:
            result.ranking.append(Standing(candidate.name, None, {}, {}))
            continue
        # Should the best diverge on a fresh seed, that of an earlier and smaller budget may still stand.
        repeated = (trial for trial in trials if trial is best or any(run.settings == trial.settings for run in fresh))
        by_loss = sorted(repeated, key=lambda trial: (trial is not best, trial.loss))
        standings = [_standing(candidate, trial.settings, fresh) for trial in by_loss]
        result.ranking.append(next((each for each in standings if each.mean < math.inf), standings[0]))
        result.warnings += _edge_warnings(candidate, result.ranking[-1].settings, trials)
    result.ranking.sort(key=lambda standing: standing.mean)
    return result


def _standing(candidate: Candidate, settings: dict[str, Any], fresh: Sequence[SearchRun]) -> Standing:
    losses = dict(sorted((run.seed, run.loss) for run in fresh if run.settings == settings))
    return Standing(candidate.name, candidate.recipe(settings), settings, losses)


def _edge_warnings(candidate: Candidate, best: dict[str, Any], trials: Sequence[SearchRun]) -> Iterator[str]:
    for key, values in candidate.space.items():
        value, advice = as_number(best[key]), "Widen it"
        if key == LR and candidate.lr_may_grow:
            values, advice = [run.settings[LR] for run in trials], "Raise `trials`"
        if value is None or key == SHRINK:
            continue
        if isinstance(values, SearchRange):  # nothing lies below 0
            is_at_edge = values.share(value) > 1 - _EDGE or (values.share(value) < _EDGE and values.low != 0)
        else:
            numbers = [number for number in map(as_number, values) if number is not None]
            is_at_edge = len(set(numbers)) > 2 and value in (min(numbers), max(numbers)) and value != 0
        if is_at_edge:
            found = settings_text({key: best[key]})
            yield f"{candidate.name}'s best {found} lies at the edge of its range, so a better may lie beyond. {advice}"


def as_number(value: Any) -> float | None:
    """The value as a number without its unit, or None if it is no number."""
    try:
        return None if isinstance(value, bool) else float(str(value).rstrip("%abcdefghijklmnopqrstuvwxyz"))
    except ValueError:
        return None
