"""Whole searches, on objectives whose best settings are known."""

import csv
import importlib.util
import itertools
import math

import numpy as np
import pytest

from optim_hparams import ConfigError, Recipe, tune
from optim_hparams.tuning import folder
from tests.tuning.objectives import BEST_LRS, bowl, broken, name_of

ADAMW = {"optimizer": "adamw", "search": {"trials": 6, "seeds": 2}}
PLOT = folder.plot_search


@pytest.fixture(autouse=True)
def _undrawn(monkeypatch):
    monkeypatch.setattr(folder, "plot_search", lambda *_: None)


def rows_of(output):
    return list(csv.DictReader((output / "runs.csv").read_text().splitlines()))


def test_it_finds_each_best_lr_also_beyond_the_usual_range_with_equal_budgets(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(folder, "plot_search", PLOT)
    result = tune({"search": {"optimizers": list(BEST_LRS)}}, bowl, tmp_path)
    for name, recipe in result.best_by_optimizer.items():
        assert 1 / 3 < recipe.optimizer.lr / BEST_LRS[name] < 3
        assert [run.seed for run in result.runs if run.optimizer == name] == [0] * 12 + [1, 2, 3]
    assert result.best == result.best_by_optimizer["adamw"] == Recipe.load(tmp_path / "best.yaml")
    assert "adamw wins" in capsys.readouterr().out and len(rows_of(tmp_path)) == 45
    assert (tmp_path / "search.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("spread", "ties"), [(0.01, []), (0.5, ["adamw"])])
def test_fresh_seeds_choose_the_winner_and_overlapping_spreads_tie(spread, ties, tmp_path):
    def lucky_adamw(recipe, seed):
        return (seed > 0) * 1.2 + spread * seed if name_of(recipe) == "adamw" else 1 + spread * seed

    search = {"optimizers": ["adamw", "lion"], "space": {"beta1": [0.8, 0.9]}, "trials": 1}
    result = tune(ADAMW, lucky_adamw, tmp_path, search=search)
    assert (name_of(result.best), result.ties, "A tie" in str(result)) == ("lion", ties, bool(ties))


@pytest.mark.parametrize("values", [{"log_range": [1e-5, 1e-4]}, [1e-5, 1e-4, 2e-4]])
def test_a_best_value_at_the_edge_of_a_given_range_is_warned_of(values, tmp_path):
    with pytest.warns(UserWarning, match="adamw's best lr .* lies at the edge of its range"):
        tune(ADAMW, bowl, tmp_path, search={"space": {"lr": values}, "trials": 12})


@pytest.mark.parametrize("failure", [math.nan, math.inf, -math.inf, FloatingPointError()])
def test_runs_that_diverge_steer_the_search_away(failure, tmp_path):
    def fragile(recipe, seed):
        if recipe.optimizer.lr < 5e-5:
            return 1 + abs(math.log(recipe.optimizer.lr / 1e-5))
        if isinstance(failure, Exception):
            raise failure
        return failure

    result = tune(ADAMW, fragile, tmp_path, search={"trials": 7, "seeds": 1})
    assert [run.outcome for run in result.runs[:5]] == ["diverged"] * 4 + ["finished"]
    assert 1 / 3 < result.best.optimizer.lr / 1e-5 < 3


def test_if_all_diverge_there_is_no_winner(tmp_path, capsys):
    result = tune(ADAMW, lambda recipe, seed: math.nan, tmp_path)
    assert (result.best, result.best_by_optimizer, (tmp_path / "best.yaml").exists()) == (None, {}, False)
    assert "no winner" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:.*edge of its range")
def test_hopeless_runs_are_stopped_early_but_never_the_fresh_ones(tmp_path):
    lengths = []

    def curve(recipe, seed):
        lengths.append(0)
        for epoch in range(9):
            lengths[-1] += 1
            yield (len(lengths) > 3) * 10 + 1 / (epoch + 1)

    result = tune(ADAMW, curve, tmp_path, search={"space": {"beta1": {"range": [0.8, 0.9]}}})
    assert lengths == [9, 9, 9, 4, 4, 4, 9, 9]
    assert [run.outcome for run in result.runs].count("pruned") == 3


@pytest.mark.parametrize("stop", [KeyboardInterrupt, ZeroDivisionError])
def test_a_search_that_was_stopped_goes_on_with_nothing_lost_or_repeated(stop, tmp_path):
    calls = []

    def stopping(recipe, seed):
        calls.append((recipe.optimizer.lr, seed))
        if len(calls) == 5:
            raise stop
        return bowl(recipe, seed)

    with pytest.raises(stop) as raised:
        tune(ADAMW, stopping, tmp_path / "stopped")
    assert raised.traceback[-1].name == "stopping" and len(rows_of(tmp_path / "stopped")) == 4
    resumed, whole = tune(ADAMW, stopping, tmp_path / "stopped"), tune(ADAMW, bowl, tmp_path / "whole")
    assert calls[:4] + calls[5:] == [(run.settings["lr"], run.seed) for run in whole.runs]
    assert resumed.best == whole.best == tune(ADAMW, broken, tmp_path / "stopped").best
    assert len(tune(ADAMW, bowl, tmp_path / "whole", search={"trials": 7, "seeds": 3}).runs) == 10


def test_a_folder_that_belongs_to_something_else_is_refused(tmp_path):
    tune(ADAMW, bowl, tmp_path / "search")
    before = {path: path.read_bytes() for path in tmp_path.glob("search/*")}
    with pytest.raises(ConfigError, match=r"another search, which differs in optimizers\.adamw\.recipe\.clip"):
        tune({**ADAMW, "clip": 1}, bowl, tmp_path / "search")
    with pytest.raises(ConfigError, match="holds other files"):
        tune(ADAMW, bowl, tmp_path)
    assert before == {path: path.read_bytes() for path in tmp_path.glob("search/*")}


@pytest.mark.parametrize("objective", [lambda *_: None, lambda *_: iter([]), lambda *_: "1", lambda *_: [0.3, 0.9]])
def test_an_objective_that_gives_no_loss(objective, tmp_path):
    with pytest.raises(TypeError, match="the objective must"):
        tune(ADAMW, objective, tmp_path)


def test_what_a_generator_returns_is_its_result(tmp_path):
    def curve(recipe, seed):
        yield 5.0
        return 2.0

    assert {run.loss for run in tune(ADAMW, curve, tmp_path, search={"space": {"beta1": [0.9]}}).runs} == {2.0}


def trials_in(result, *keys):
    return [tuple(run.settings[key] for key in keys) for run in result.runs if not run.is_fresh]


def test_every_combination_of_choices_runs_once_however_the_budget_grows(tmp_path):
    space = {"lr": [1e-4, 2e-3, 1e-2, 0.1], "beta1": [0.8, 0.9]}
    first = trials_in(tune(ADAMW, bowl, tmp_path, search={"space": space, "trials": 4}), "lr", "beta1")
    assert len(set(first)) == 4 and {lr for lr, _ in first} == set(space["lr"])
    whole = trials_in(tune(ADAMW, bowl, tmp_path, search={"space": space, "trials": 12}), "lr", "beta1")
    assert sorted(whole) == list(itertools.product(*space.values()))


@pytest.mark.filterwarnings("ignore:.*edge of its range")
def test_beside_a_range_each_choice_is_tried(tmp_path):
    space = {"lr": "auto", "beta1": [0.5, 0.6, 0.7, 0.8, 0.85, 0.9]}
    assert sorted(trials_in(tune(ADAMW, bowl, tmp_path, search={"space": space}), "beta1")) == [*zip(space["beta1"])]


def test_choices_may_be_tuples_and_numpys_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "plot_search", PLOT)
    space = {"betas": [(0.9, 0.99), (0.9, 0.95)], "clip": list(np.arange(1, 2))}
    result = tune(ADAMW, lambda recipe, seed: recipe.optimizer.betas[1], tmp_path, search={"space": space})
    assert (list(result.best.optimizer.betas), result.best.clip.threshold) == ([0.9, 0.95], 1)


def test_settings_that_do_not_go_together_are_passed_over_with_a_warning(tmp_path):
    search = {"optimizers": ["sgd"], "space": {"nesterov": [True, False], "momentum": [0, 0.9]}}
    with pytest.warns(UserWarning, match="sgd's settings do not go together.*momentum"):
        result = tune(ADAMW, bowl, tmp_path, search=search)
    assert [run.settings for run in result.runs if run.outcome == "invalid"] == [{"nesterov": True, "momentum": 0}]
    assert len(rows_of(tmp_path)) == 4 + 2 and result.best is not None


@pytest.mark.filterwarnings("ignore:.*edge of its range")
def test_a_larger_budget_loses_neither_earlier_runs_nor_a_sound_winner(tmp_path, capsys):
    def unsteady_beyond_the_sweep(recipe, seed):
        return math.nan if seed and recipe.optimizer.lr != 1e-3 else bowl(recipe, seed)

    before = tune(ADAMW, unsteady_beyond_the_sweep, tmp_path, search={"trials": 1})
    after = tune(ADAMW, unsteady_beyond_the_sweep, tmp_path, search={"trials": 12})
    assert after.best == before.best == Recipe.load(tmp_path / "best.yaml")
    fresh = [row["outcome"] for row in rows_of(tmp_path) if row["stage"] == "fresh seed"]
    assert sorted(fresh) == ["diverged"] * 2 + ["finished"] * 2
    assert "resuming, with 3 of the runs ended already" in capsys.readouterr().err


def test_text_stays_text_in_the_table(tmp_path):
    source = {**ADAMW, "note": "a", "clip": {"exclude": "${note}"}}
    tune(source, bowl, tmp_path, search={"space": {"note": ["=1+1"]}, "trials": 1})
    assert rows_of(tmp_path)[0]["note"] == "'=1+1"


def test_without_optuna_the_message_has_the_command(tmp_path, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "optuna" else find(name, *rest)
    )
    with pytest.raises(ConfigError, match=r"needs optuna.*pip install '\.\[tune\]'"):
        tune(ADAMW, bowl, tmp_path)
