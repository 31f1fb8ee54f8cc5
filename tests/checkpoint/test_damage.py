"""A checkpoint with one entry removed or damaged loads rightly, or is refused by name with nothing changed."""

import copy
import functools
import math
import warnings

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from optim_hparams import optim
from tests.checkpoint.ways import Run, recipe_for
from tests.helpers import assert_identical, random_params, snapshot, train

pytestmark = pytest.mark.filterwarnings("ignore:skipped")

REMOVED = object()
DAMAGES = [REMOVED, None, "text", math.nan, ["text"], {"text": None}, torch.zeros(2, 3, 5)]
RECIPES = {
    "add-ons": {**recipe_for("8-bit", "add-ons"), "kernel": {"state_dtype": "8bit", "max_skips": 3}},
    "plateau": recipe_for("plain", "plateau"),
}


def is_another_runs(key, damage):
    """Whether the result is the sound checkpoint of a run that had a feature off, or that had not stepped."""
    if damage is REMOVED:
        return key in ("cautious", "ema_decay", "norm_window", "unscheduled")
    return (key == "ema_decay" and damage is None) or (key == "state" and isinstance(damage, dict))


@functools.cache
def saved_and_final(name):
    run = Run(RECIPES[name], spikes=True).train(range(5))
    return copy.deepcopy(run.dicts()), run.train(range(5, 9)).weights()


def entries(saved):
    """Paths to every entry. A parameter's whole state is not among them, since one that never stepped has none."""
    optimizer = saved["optimizer"]
    yield from (("scheduler", key) for key in saved["scheduler"])
    yield from (("optimizer", key) for key in optimizer)
    yield from (("optimizer", "param_groups", n, key) for n, own in enumerate(optimizer["param_groups"]) for key in own)
    yield from (("optimizer", "state", n, key) for n in (1, 4) for key in optimizer["state"][n])


def observable(run):
    return repr(run.scheduler.state_dict()), repr(run.optimizer.state_dict()["param_groups"])


def assert_right_or_refused(name, path, damage):
    saved, final = copy.deepcopy(saved_and_final(name))
    holder = functools.reduce(lambda inner, key: inner[key], path[:-1], saved)
    holder.pop(path[-1]) if damage is REMOVED else holder.update({path[-1]: damage})
    run = Run(RECIPES[name], spikes=True).train([0])
    for part in sorted(run.parts, key=lambda part: part != path[0]):  # the damaged one first
        before = snapshot(run.optimizer), observable(run)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                run.parts[part].load_state_dict(saved[part])
        except (ValueError, UserWarning) as refusal:
            assert part == path[0] and str(path[-1]).removesuffix("_codes").removesuffix("_scales") in str(refusal)
            assert_identical(snapshot(run.optimizer), before[0])
            assert observable(run) == before[1]
            return
    assert_identical(run.train(range(5, 9)).weights(), final)


@pytest.mark.parametrize("name", RECIPES)
def test_one_entry_removed_or_damaged(name):
    @settings(max_examples=settings.default.max_examples * 3 // 2)
    @given(st.sampled_from(list(entries(saved_and_final(name)[0]))), st.sampled_from(DAMAGES))
    @example(("optimizer", "param_groups", 0, "norm_window"), None)
    @example(("optimizer", "state", 4, "step"), REMOVED)
    def check(path, damage):
        if not is_another_runs(path[-1], damage):
            assert_right_or_refused(name, path, damage)

    check()


def test_torchs_adamw_without_its_count_is_refused():
    params = random_params()
    train(source := torch.optim.AdamW(params), params, 3)
    saved = copy.deepcopy(source.state_dict())
    del saved["state"][1]["step"]
    with pytest.raises(ValueError, match=r"parameter 1.*`step`"):
        optim.AdamW(params).load_state_dict(saved)


def test_an_average_that_has_fallen_behind_starts_afresh():
    weight, saved = torch.zeros(1), None
    for ema_decay, steps in ((0.999, 1), (None, 100), (0.999, 1)):
        optimizer = optim.SGD([weight], lr=1, ema_decay=ema_decay)
        if saved:
            optimizer.load_state_dict(saved, hparams="config")
        for _ in range(steps):
            weight.grad = torch.ones(1)
            optimizer.step()
        saved = optimizer.state_dict()
    with optimizer.averaged():
        assert weight.item() == pytest.approx(-101.001)
